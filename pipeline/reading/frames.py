"""A source of frames: "put these rows of this field into that buffer". The plain one reads the shards."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, Protocol, TypeGuard

import numpy as np
import torch

from playshards.pipeline.devices import Workspace
from playshards.pipeline.threads import Task, ThreadPool
from playshards.shard_tools import ranges
from playshards.shard_tools.format.chunk_index import OFFSET_BITS, OFFSET_MASK, ChunkIndex
from playshards.shard_tools.format.field_reader import Fetcher, FieldReader, FrameRequest, Pending
from playshards.shard_tools.format.split import Split

_REMOTE_REQUESTS = 32
_LOCAL_REQUESTS = 4  # more would only make a disk seek


class Read(Protocol):
    """A field's frames at (windows, positions) rows. Threads may share its windows out among them."""

    def result(self, windows: slice) -> np.ndarray:
        """These windows, in a new array."""

    def fill(self, out: np.ndarray, first_window: int) -> None:
        """Fill a contiguous array with as many windows as it holds, from this one on."""


class DeviceRead(ABC):
    """A read whose frames may be on the device already. If they are, only `device_result` gives them."""

    @property
    @abstractmethod
    def on_device(self) -> bool: ...

    @abstractmethod
    def device_result(self, windows: slice, workspace: Workspace) -> torch.Tensor: ...


def is_on_device(read: object) -> TypeGuard[DeviceRead]:
    return isinstance(read, DeviceRead) and read.on_device


def filling(read: Read, out: np.ndarray, first_window: int, shares: int) -> list[Task]:
    """At most `shares` tasks that together fill `out`."""
    step = -(-len(out) // shares)
    return [partial(read.fill, out[n : n + step], first_window + n) for n in range(0, len(out), step)]


def fill_end(read: Read, out: np.ndarray, begin: int, first_window: int) -> None:
    """Fill `out[begin:]`. A decoder saves a copy by scribbling on the places before, so fill those later."""
    if isinstance(read, FrameRequest):
        read.fill(out, first_window, spare=begin)
    else:
        read.fill(out[begin:], first_window)


Frames = Callable[[str, np.ndarray], Read]
"""Takes a field and its rows. Any fetching starts at once."""


class ResidentField:
    """A low-dimensional field kept decoded, so that a batch of it is one gather.

    It fills chunk by chunk as windows touch it. Threads share it without a lock: a chunk is marked only
    after it is written, and two threads that load the same chunk write the same bytes.
    """

    def __init__(self, reader: FieldReader) -> None:
        assert isinstance(reader.index, ChunkIndex)  # only video has another
        self._reader, self._index = reader, reader.index
        self._table = np.empty((self._index.first_rows[-1], *reader.field.shape), reader.field.dtype)
        self._loaded = np.zeros(len(self._index.sizes), bool)
        self._complete = False

    def request(self, rows: np.ndarray, fetcher: Fetcher | None = None) -> "ResidentRequest":
        if not self._complete:
            index = self._index
            chunks = index.holding(rows.ravel())
            if len(chunks := np.unique(chunks[~self._loaded[chunks]])):
                spans = np.stack([index.first_rows[chunks], index.first_rows[chunks + 1] - 1], axis=1)
                absent = ranges.frame_ids(spans)
                return ResidentRequest(
                    self, rows, (chunks, absent, self._reader.request(absent[None], fetcher))
                )
        return ResidentRequest(self, rows, None)

    def keep(self, chunks: np.ndarray, rows: np.ndarray, request: FrameRequest) -> None:
        if self._loaded[chunks].all():
            return
        self._table[rows] = request.result()[0]
        self._loaded[chunks] = True
        self._complete = bool(self._loaded.all())

    def gather(self, rows: np.ndarray) -> np.ndarray:
        return self._table.take(rows, axis=0)


@dataclass(frozen=True)
class ResidentRequest:
    field: ResidentField
    rows: np.ndarray
    absent: tuple[np.ndarray, np.ndarray, FrameRequest] | None

    def result(self, windows: slice) -> np.ndarray:
        if self.absent:
            self.field.keep(*self.absent)
        return self.field.gather(self.rows[windows])

    def fill(self, out: np.ndarray, first_window: int) -> None:
        out[:] = self.result(slice(first_window, first_window + len(out)))


@dataclass(frozen=True)
class Resized:
    """The fixed steps at the head of a camera's transform, and the shape of the frames that they give."""

    shape: tuple[int, ...]
    steps: Any

    def apply(self, frames: np.ndarray, out: np.ndarray) -> None:
        self.steps.apply(frames, out)


class ShardFrames:
    """Some fields of a split. The narrowest stay decoded in memory, as far as `resident_bytes` allows.

    `fields` describes the frames as they are given out. `decoded` counts those decoded for `windows` windows.
    """

    def __init__(self, split: Split, fields: Sequence[str], resident_bytes: int) -> None:
        self.split, self.resident_bytes = split, resident_bytes
        self.readers = {name: split.reader(name) for name in fields}
        self.fields = {name: reader.field for name, reader in self.readers.items()}
        self.steps: Mapping[str, Resized] = {}
        self.decoded, self.windows = dict.fromkeys(fields, 0), 0.0

    def resized(self, steps: Mapping[str, Resized]) -> "ShardFrames":
        """The same frames, with these cameras resized as they are decoded. It counts for itself."""
        view = copy.copy(self)
        view.resident, view.steps, view.decoded = self.resident, steps, dict.fromkeys(self.fields, 0)
        view.fields = self.fields | {n: replace(self.fields[n], shape=own.shape) for n, own in steps.items()}
        return view

    @cached_property
    def resident(self) -> dict[str, ResidentField]:
        resident = {}
        room = self.resident_bytes // int(self.split.clips.first_rows[-1])
        for name, reader in sorted(self.readers.items(), key=lambda item: item[1].field.frame_bytes):
            if reader.field.low_dimensional and reader.field.frame_bytes <= room:
                resident[name], room = ResidentField(reader), room - reader.field.frame_bytes
        return resident

    def resident_needs(self) -> int:
        """The bytes that would keep every low-dimensional field in memory."""
        fields = [reader.field for reader in self.readers.values() if reader.field.low_dimensional]
        return sum(field.frame_bytes for field in fields) * int(self.split.clips.first_rows[-1])

    def request(self, field: str, rows: np.ndarray, fetcher: Fetcher | None = None) -> Read:
        resident = self.resident.get(field)
        return resident.request(rows, fetcher) if resident else self.decode(field, rows, fetcher)

    def decode(self, field: str, rows: np.ndarray, fetcher: Fetcher | None = None) -> FrameRequest:
        request = self.readers[field].request(rows, fetcher, self.steps.get(field))
        self.decoded[field] += request.decoded_frames
        return request

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "resident"}


def fetching_threads(splits: Sequence[Split]) -> ThreadPool:
    """Close them without `join`, so that a stalled server holds up nothing."""
    local = all(split.store.folder for split in splits)
    return ThreadPool("playshards-fetch", _LOCAL_REQUESTS if local else _REMOTE_REQUESTS)


class FrameSource:
    """One dataset's frames for one pass, whose positions are asked for in order.

    Here each window decodes its own frames. The subclasses hold frames for several windows.
    """

    def __init__(self, stored: ShardFrames, fetching: ThreadPool) -> None:
        self.stored, self._fetching = stored, fetching
        self.remote = not stored.split.store.direct

    @property
    def fetcher(self) -> Fetcher | None:
        """For storage where a read has to be waited for."""
        return self if self.remote else None

    def fetch(self, address: int, size: int) -> Pending:
        split = self.stored.split
        shard, offset = split.manifest.shards[address >> OFFSET_BITS], address & OFFSET_MASK
        return self._fetching.start(partial(split.store.read, shard, offset, size, self._fetching.closed))

    def request(self, field: str, rows: np.ndarray) -> Read:
        return self.stored.request(field, rows, self.fetcher)

    def horizon(self, begin: int, wanted: int) -> int:
        """Up to which position, at most `wanted`, windows may be planned together with the one at `begin`."""
        return begin if self.remote else wanted  # planning starts the fetching

    def frames_for(self, begin: int, end: int) -> Frames:
        self.stored.windows += end - begin
        return self.request

    def done_before(self, position: int) -> None:
        """All batches before this position have been made."""
