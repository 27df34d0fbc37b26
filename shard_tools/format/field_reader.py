"""Putting rows of a field into the caller's array: the index plans, bytes are checked, the codec decodes.

Reading, checksums, decoding and copying all release the GIL. A `FrameRequest` is immutable, so threads
share its windows out.
"""

import io
import shlex
import tarfile
from collections.abc import Callable, Iterable, Iterator
from itertools import groupby
from operator import itemgetter

import numpy as np
from zlib_ng.zlib_ng import crc32

from playshards.shard_tools import limits
from playshards.shard_tools.codecs.images import StoredImage, height_axis
from playshards.shard_tools.codecs.interface import FrameSteps, Piece, Scratch, Slots
from playshards.shard_tools.codecs.table import CODECS
from playshards.shard_tools.codecs.video import pictures_in
from playshards.shard_tools.codecs.video_decoding import Picture
from playshards.shard_tools.codecs.video_file import VideoFile, VideoFrame
from playshards.shard_tools.errors import ShardError, UndecodableError, UndecodableFrameError
from playshards.shard_tools.fields import LOSSLESS, Field, Value
from playshards.shard_tools.format.chunk_index import OFFSET_BITS, OFFSET_MASK, ChunkIndex, Clips, ReadPlan
from playshards.shard_tools.format.manifest import Manifest, Shard
from playshards.shard_tools.format.packet_index import Columns, PacketIndex
from playshards.shard_tools.storage import kept
from playshards.shard_tools.storage.store import Buffer, Store

_COPIED_BYTES = 32 * limits.MIB  # of frames, read at once
_LONG_RUN = 64  # rows; shorter runs are read at once
_LOCAL_READ_BYTES = limits.MIB  # still in the CPU's cache when it is checked and decoded
_BYTE = np.dtype(np.uint8)
_scratch = Scratch()

Pending = Callable[[], Buffer]
Fetcher = Callable[[int, int], Pending]
"""Starts getting the bytes at an address, of a size, and returns a function that waits for them."""


def locate(shards: list[Shard], address: int) -> tuple[Shard, int]:
    """The shard that an address lies in, and the offset there."""
    return shards[address >> OFFSET_BITS], address & OFFSET_MASK


class FieldReader:
    """One field of a split. *Rows* number the stored frames in order of id, without gaps."""

    def __init__(
        self,
        store: Store,
        manifest: Manifest,
        field: Field,
        parts: Iterable[Columns],
        clips: Clips,
        name_row: Callable[[int], str],
    ) -> None:
        self.name_row = name_row  # gives a row's episode and frame, for messages
        self.store = store
        self.shards = manifest.shards
        self.field = field
        self.decoder = CODECS[field.codec].decoder(field)
        self._clips = clips
        self.index: PacketIndex | ChunkIndex
        try:
            if field.codec == "video":
                self.index = PacketIndex(parts, clips, manifest.streams)
            else:
                self.index = ChunkIndex(next(iter(parts)), clips, join_chunks=self.decoder.joins_chunks)
        except (ValueError, KeyError, IndexError):
            raise ShardError(
                f"{store.where('')} is damaged: the index of {field.name!r} does not fit the clips"
            ) from None
        except OSError as error:
            raise ShardError(f"the index of {field.name!r} needs room in $TMPDIR: {error}") from None

    @property
    def step(self) -> int:
        """The median number of frames in a chunk, or from one key frame of a video to the next."""
        return self.index.step

    def starts_within(self, spans: np.ndarray) -> np.ndarray:
        """The rows in these (first, last) spans at which chunks start, or a video's key frames.

        Reading from one of these up to another decodes nothing in vain. In an open GOP the GOP before is
        decoded too.
        """
        return self.index.starts_within(spans)

    def read_into(self, rows: np.ndarray, out: np.ndarray, fetcher: Fetcher | None = None) -> None:
        """Put these rows, in any order, into a contiguous array of shape (len(rows), *field shape)."""
        fits = (out.dtype, out.shape) == (self.field.dtype, (len(rows), *self.field.shape))
        if not (fits and out.flags.carray):
            raise ValueError(f"{len(rows)} rows of {self.field} need a contiguous array of just that kind")
        if len(rows):
            self.request(np.asarray(rows)[None], fetcher).fill(out[None], 0)

    def request(
        self, rows: np.ndarray, fetcher: Fetcher | None = None, steps: FrameSteps | None = None
    ) -> "FrameRequest":
        """Prepare to read (windows, positions) rows. With a fetcher, their bytes start to arrive now."""
        return FrameRequest(self, rows, fetcher, steps)

    def stored(self, rows: np.ndarray) -> Iterator[Value]:
        """These rows as a source would give them: pictures and video still compressed, the rest as arrays."""
        if isinstance(self.index, PacketIndex):
            clips = self._clips.first_rows.searchsorted(rows, "right") - 1
            for clip, own in groupby(zip(clips.tolist(), rows.tolist()), itemgetter(0)):
                read, settings, packets = self.index.clip_packets(clip)
                video = self._member(read, settings)
                first = self._clips.first_rows[clip]
                yield from (VideoFrame(video, int(packets[row - first])) for _, row in own)
            return
        step = max(8, _COPIED_BYTES // max(1, self.field.frame_bytes) // 8 * 8)
        for begin in range(0, len(rows), step):
            part = rows[None, begin : begin + step]
            if self.field.codec == LOSSLESS or height_axis(self.field.shape):
                frames = self.request(part).result()[0]
                yield from (frames[row, ...] for row in range(len(frames)))  # the dots keep a scalar an array
            else:
                yield from self._pictures(self.index.plan(part))

    def _pictures(self, plan: ReadPlan) -> Iterator[StoredImage]:
        channels = next(iter(self.field.shape[2:]), None)
        bgr = self.field.codec.endswith("_bgr")
        for address, size, seed, checksum, first_piece, end_piece in plan.reads:
            shard, offset = locate(self.shards, address)
            data = bytes(self.store.read_checked(shard, offset, size, seed, checksum))
            for begin, end, *_, repeats in plan.pieces[first_piece:end_piece]:
                picture = StoredImage(data[begin:end], self.store.where(""), channels, bgr, upright=False)
                yield from [picture] * (1 + repeats)

    def _member(self, read: list[int], settings: dict) -> VideoFile:
        """The MP4 that holds a clip's packets. They begin within its first block, after its tar header."""
        address, size, _, checksum = read
        shard, offset = locate(self.shards, address)
        where = f"{self.store.where(shard.name)}: field {self.field.name!r}"
        inner = offset % tarfile.BLOCKSIZE
        try:
            header = self.store.read(shard, offset - inner - tarfile.BLOCKSIZE, tarfile.BLOCKSIZE)
            length = tarfile.TarInfo.frombuf(bytes(header), "utf-8", "replace").size
        except tarfile.HeaderError:
            raise ShardError(f"{where} is damaged: its tar header cannot be read") from None
        content = bytearray(self.store.read(shard, offset - inner, length))
        if crc32(content[inner : inner + size]) != checksum:
            content[inner : inner + size] = self.store.read_again(shard, offset, size, 0, checksum)
        video = VideoFile(io.BytesIO(content), where, settings=settings)
        if video.packets.table["size"].sum() != size:
            raise ShardError(f"{where} is damaged: its MP4 does not list its packets")
        return video


class FrameRequest:
    """With `steps`, it gives frames after them. `decoded_frames` also counts those decoded in passing."""

    def __init__(
        self, reader: FieldReader, rows: np.ndarray, fetcher: Fetcher | None, steps: FrameSteps | None = None
    ) -> None:
        # Not the index, so that a request is small enough to send to another process.
        self._store = reader.store
        self._shards = reader.shards
        self._decoder = reader.decoder
        self._name_row = reader.name_row
        self._rows = rows
        self._steps = steps
        self.shape = (*rows.shape, *(steps or reader.field).shape)
        if rows.shape[1] > _LONG_RUN and reader.store.direct and not fetcher:
            self._plan = reader.index.plan(rows, _LOCAL_READ_BYTES)
        else:
            self._plan = reader.index.plan(rows)
        self.decoded_frames = self._plan.decoded_frames
        self._pending: list[Pending] = []
        if fetcher:
            self._pending = [fetcher(address, size) for address, size, *_ in self._plan.reads]

    def result(self, windows: slice | None = None) -> np.ndarray:
        """All windows, or a slice of them, in a new array."""
        first, end, _ = (windows or slice(None)).indices(self.shape[0])
        frames = np.empty((end - first, *self.shape[1:]), self._decoder.field.dtype)
        self.fill(frames, first)
        return frames

    def fill(self, out: np.ndarray, first_window: int, spare: int = 0) -> None:
        """Fill a contiguous array with as many windows as it holds, from this one on. It fills backwards.

        The first `spare` places of `out` get no window, but may be scribbled on, which saves a copy.
        """
        if not out.size:
            return
        plan = self._plan
        store = self._store
        decoder = self._decoder
        memory = out.reshape(-1).view(np.uint8).data
        frames = np.frombuffer(memory, decoder.field.dtype).reshape(-1, *self.shape[2:])
        first_slot = (first_window - spare) * self.shape[1]
        slots = Slots(frames, memory, decoder.field.frame_bytes, first_slot, self._steps)
        numbers = range(plan.window_reads[first_window], plan.window_reads[first_window + len(out) - spare])
        scratch = _scratch.array((0 if self._pending else plan.largest_read,), _BYTE).data
        cold = False  # whether the page cache has missed
        for number in reversed(numbers):
            address, size, seed, checksum, first_piece, end_piece = plan.reads[number]
            shard, offset = locate(self._shards, address)
            pieces = plan.pieces[first_piece:end_piece]
            data: memoryview | None
            if self._pending:
                data = memoryview(self._pending[number]())
            elif (
                (in_place := decoder.in_place(size, pieces, slots))
                and store.read_into(shard, offset, size, in_place.buffers, cold)
                and in_place.checksum(seed) == checksum
            ):
                data = None
            else:
                data = scratch[:size]
                if not (cold or store.read_into(shard, offset, size, [data], wait=False)):
                    cold = True
                    for later, length, *_ in reversed(plan.reads[numbers.start : number + 1]):
                        store.announce(*locate(self._shards, later), length)
                if cold and not store.read_into(shard, offset, size, [data], wait=True):
                    data = memoryview(store.read(shard, offset, size))
            if data is not None and crc32(data, seed) != checksum:
                data = memoryview(store.read_again(shard, offset, size, seed, checksum))
            try:
                decoder.decode(data, pieces, slots)
            except UndecodableError as error:
                raise self._undecodable(shard.name, pieces, error) from None

    def pictures(self) -> Iterator[tuple[list[int], Picture]]:
        """A video's frames one at a time, without the `steps`, each with its places among the rows."""
        for number, (address, size, seed, checksum, first_piece, end_piece) in enumerate(self._plan.reads):
            shard, offset = locate(self._shards, address)
            pieces = self._plan.pieces[first_piece:end_piece]
            if self._pending:
                data = self._pending[number]()
            else:
                data = self._store.read(shard, offset, size)
            if crc32(data, seed) != checksum:
                data = self._store.read_again(shard, offset, size, seed, checksum)
            try:
                yield from pictures_in(memoryview(data), pieces)
            except UndecodableError as error:
                raise self._undecodable(shard.name, pieces, error) from None

    def _undecodable(self, shard: str, pieces: list[Piece], cause: UndecodableError) -> UndecodableFrameError:
        slot = pieces[0][5] if cause.slot is None else cause.slot
        frame = self._name_row(int(self._rows.flat[slot]))
        return UndecodableFrameError(
            f"{self._store.where(shard)} cannot be decoded: field {self._decoder.field.name!r}, {frame}: "
            f"{cause}. To train without such frames, {_way_on(self._store)}."
        )


def _way_on(store: Store) -> str:
    """Shards in the cache of conversions take no exclusions, which would be lost when they are made anew."""
    if store.folder and any((parent / kept.NOTE).is_file() for parent in store.folder.resolve().parents):
        return (
            "leave that episode out, or run `playshards convert SOURCE SHARDS` and "
            "`playshards check SHARDS --exclude`, and train on those shards"
        )
    return f"run `playshards check {shlex.quote(store.where('')[:-1])} --exclude`"
