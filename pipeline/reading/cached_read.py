"""Reading windows from the frame cache, and putting in the frames that they lack.

A window that lacks a frame decodes that frame's piece into the file, and is then read like any other. Where
that fails, for whatever reason, the window is decoded from the shards, which also name any damage of theirs.
"""

from collections.abc import Iterator
from contextlib import suppress

import numpy as np

from playshards.pipeline.reading.frame_cache import CachedFrames
from playshards.pipeline.reading.frames import ShardFrames
from playshards.shard_tools.codecs.interface import Scratch
from playshards.shard_tools.codecs.video_planes import Planes
from playshards.shard_tools.errors import ShardError
from playshards.shard_tools.format.field_reader import Fetcher, FrameRequest

_LONGEST_READ = 4 << 20  # so that the bytes are still in the CPU's cache when they are checked
_scratch = Scratch()


class CachedRead:
    """Windows whose rows all have `slots` in a field's file. With a fetcher, absent ones start to arrive."""

    def __init__(
        self,
        cached: CachedFrames,
        stored: ShardFrames,
        name: str,
        rows: np.ndarray,
        slots: np.ndarray,
        fetcher: Fetcher | None,
    ) -> None:
        self._name = name
        self._file = cached.files[name]
        self._planes = cached.planes.get(name)
        self._stored = stored
        self._field = stored.fields[name]
        self._steps = stored.steps.get(name)
        self._rows = rows
        self._slots = slots
        longest = 1 if self._planes else max(1, _LONGEST_READ // self._field.frame_bytes)
        self._runs, self._first_runs = _runs_of(slots, longest)

        absent = self._file.absent_pieces(slots.ravel())
        self._is_complete = not absent
        self._is_announced = False
        self._fetched: dict[int, FrameRequest] = {}
        if fetcher:
            for piece in absent:
                if not self._file.is_filled(piece):
                    self._fetched[piece] = self._request(piece, fetcher)

    def result(self, windows: slice) -> np.ndarray:
        out = np.empty((*self._slots[windows].shape, *self._field.shape), self._field.dtype)
        self.fill(out, windows.start)
        return out

    def fill(self, out: np.ndarray, first_window: int) -> None:
        end_window = first_window + len(out)
        if not self._is_complete:
            absent = self._file.absent_pieces(self._slots[first_window:end_window].ravel())
            self._file.fill(absent, self._decoded)
        elif not self._is_announced:  # not when the read is planned, which the training loop's thread does
            self._is_announced = True
            self._file.announce([(slot, count) for _, slot, count, _ in self._runs])

        width = self._slots.shape[1]
        frames = out.reshape(len(out) * width, *self._field.shape)
        runs = self._runs[self._first_runs[first_window] : self._first_runs[end_window]]
        if self._planes:
            missed = self._read_planes(self._planes, runs, frames, first_window * width)
        else:
            missed = self._read_frames(runs, frames, first_window * width)
        for window in {place // width for place in missed}:
            rows = self._rows[first_window + window]
            self._stored.decode(self._name, rows[None]).fill(out[window : window + 1], 0)

    def _read_frames(self, runs: list[list[int]], frames: np.ndarray, first_place: int) -> list[int]:
        """Read straight into the batch. Returns the places in `frames` at which a run could not be read."""
        size = self._field.frame_bytes
        memory = frames.reshape(-1).view(np.uint8).data
        missed = []
        for place, slot, count, repeats in runs:
            begin = place - first_place
            end = begin + count
            if not self._file.read(slot, count, [memory[begin * size : end * size]]):
                missed.append(begin)
            elif repeats:
                frames[end : end + repeats] = frames[end - 1]
        return missed

    def _read_planes(
        self, planes: Planes, runs: list[list[int]], frames: np.ndarray, first_place: int
    ) -> list[int]:
        """Like `_read_frames`, for runs of one frame."""
        missed = []
        for place, slot, _, repeats in runs:
            begin = place - first_place
            if not (self._file.read(slot, 1, planes.buffers) and self._convert(planes, frames, begin)):
                missed.append(begin)
            elif repeats:
                frames[begin + 1 : begin + 1 + repeats] = frames[begin]
        return missed

    def _convert(self, planes: Planes, frames: np.ndarray, place: int) -> bool:
        """The RGB is freed on return. With two such frames alive, malloc keeps faulting in new pages."""
        pixels = planes.pixels()
        if pixels is None:
            return False
        self._put(pixels, frames[place : place + 1])
        return True

    def _put(self, pixels: np.ndarray, out: np.ndarray) -> None:
        if self._steps:
            self._steps.apply(pixels[None], out)
        else:
            out[0] = pixels

    def _request(self, piece: int, fetcher: Fetcher | None = None) -> FrameRequest:
        rows = self._file.rows_of_piece(piece)
        return self._stored.readers[self._name].request(rows[None], fetcher, self._steps)

    def _decoded(self, piece: int) -> Iterator[tuple[int, memoryview]]:
        """A piece's rows for the file. It stops at a damaged frame, which may be one that no window reads."""
        request = self._fetched.pop(piece, None) or self._request(piece)
        self._stored.decoded[self._name] += request.decoded_frames
        with suppress(ShardError):
            if self._field.codec == "video":
                yield from self._decoded_video(request)
            else:
                frames = _scratch.array(request.shape, self._field.dtype)
                request.fill(frames, 0)
                yield 0, frames.reshape(-1).view(np.uint8).data

    def _decoded_video(self, request: FrameRequest) -> Iterator[tuple[int, memoryview]]:
        """Frame by frame, since key frames may be thousands of frames apart."""
        for places, picture in request.pictures():
            if self._planes:
                content = self._planes.pack(picture)
            else:
                frame = _scratch.array((1, *self._field.shape), self._field.dtype)
                self._put(picture.pixels(), frame)
                content = frame.reshape(-1).view(np.uint8).data
            for place in places:
                yield place, content


def _runs_of(slots: np.ndarray, longest: int) -> tuple[list[list[int]], list[int]]:
    """Cut (windows, positions) slots into runs that one read each can fill.

    A run is (place, slot, count, repeats): `count` consecutive slots belong at this place among all
    positions, and the last of them then repeats. The second list has each window's first run, and the end.
    """
    width = slots.shape[1]
    flat = slots.ravel()
    step = np.diff(flat, prepend=0)
    step[::width] = -1
    repeated = step == 0
    continues = step == 1
    continues[1:] &= ~repeated[:-1]
    continues.reshape(-1, width)[:, ::longest] = False
    places = np.flatnonzero(~(repeated | continues))
    counts = np.add.reduceat(continues, places, dtype=np.int64) + 1
    repeats = np.add.reduceat(repeated, places, dtype=np.int64)
    runs = np.stack([places, flat[places], counts, repeats], axis=1)
    first_runs = places.searchsorted(np.arange(0, flat.size + 1, width))
    return runs.tolist(), first_runs.tolist()
