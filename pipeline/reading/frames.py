"""Reading frames from the shards: "put these rows of this field into that buffer"."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, Protocol, TypeGuard

import numpy as np
import torch

from playshards.pipeline.devices import Workspace
from playshards.pipeline.reading.resident import ResidentField
from playshards.pipeline.threads import Task
from playshards.pipeline.windows.spec import WindowSpec
from playshards.shard_tools import ranges
from playshards.shard_tools.format.field_reader import Fetcher, FrameRequest
from playshards.shard_tools.format.split import Split
from playshards.shard_tools.sizes import ceil_div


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


Frames = Callable[[str, np.ndarray], Read]
"""Takes a field and its rows. Any fetching starts at once."""


def is_on_device(read: object) -> TypeGuard[DeviceRead]:
    return isinstance(read, DeviceRead) and read.on_device


def filling(read: Read, out: np.ndarray, first_window: int, shares: int) -> list[Task]:
    """At most `shares` tasks that together fill `out`."""
    step = ceil_div(len(out), shares)
    return [partial(read.fill, out[n : n + step], first_window + n) for n in range(0, len(out), step)]


def fill_end(read: Read, out: np.ndarray, begin: int, first_window: int) -> None:
    """Fill `out[begin:]`. A decoder saves a copy by scribbling on the places before, so fill those later."""
    if isinstance(read, FrameRequest):
        read.fill(out, first_window, spare=begin)
    else:
        read.fill(out[begin:], first_window)


@dataclass(frozen=True)
class Resized:
    """The fixed steps at the head of a camera's transform, and the shape of the frames that they give."""

    shape: tuple[int, ...]
    steps: Any

    def apply(self, frames: np.ndarray, out: np.ndarray) -> None:
        self.steps.apply(frames, out)


class ShardFrames:
    """Some fields of a split. The narrowest are *resident*: they stay decoded, within `resident_bytes`.

    Attributes:
        fields: The frames as they are given out, which is after any `steps`.
        decoded: For each field, how many frames have been decoded for `windows` windows.
    """

    def __init__(self, split: Split, fields: Sequence[str], resident_bytes: int) -> None:
        self.split = split
        self.resident_bytes = resident_bytes
        self.readers = {name: split.reader(name) for name in fields}
        self.fields = {name: reader.field for name, reader in self.readers.items()}
        self.steps: Mapping[str, Resized] = {}
        self.decoded = dict.fromkeys(fields, 0)
        self.windows = 0.0

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "resident"}

    def resized(self, steps: Mapping[str, Resized]) -> "ShardFrames":
        """The same frames, with these cameras resized as they are decoded. It counts for itself."""
        view = copy.copy(self)
        view.resident = self.resident
        view.steps = steps
        view.decoded = dict.fromkeys(self.fields, 0)
        view.fields = dict(self.fields)
        for name, resized in steps.items():
            view.fields[name] = replace(self.fields[name], shape=resized.shape)
        return view

    @cached_property
    def resident(self) -> dict[str, ResidentField]:
        resident = {}
        room_per_row = self.resident_bytes // int(self.split.clips.first_rows[-1])
        for name, reader in sorted(self.readers.items(), key=lambda item: item[1].field.frame_bytes):
            if reader.field.low_dimensional and reader.field.frame_bytes <= room_per_row:
                resident[name] = ResidentField(reader)
                room_per_row -= reader.field.frame_bytes
        return resident

    def resident_needs(self) -> int:
        """The bytes that would keep every low-dimensional field in memory."""
        fields = [reader.field for reader in self.readers.values() if reader.field.low_dimensional]
        return sum(field.frame_bytes for field in fields) * int(self.split.clips.first_rows[-1])

    def large_fields(self) -> list[str]:
        """The fields that are not resident. These are what the frame cache and the waves hold."""
        return [
            name for name, field in self.fields.items() if field.frame_bytes and name not in self.resident
        ]

    def rows_reached(self, spec: WindowSpec) -> dict[str, np.ndarray]:
        """For each field, the rows that these windows can read. Excluded ones may not even decode."""
        clips = self.split.clips
        reached = spec.reached_rows()
        for name, spans in reached.items():
            excluded = ranges.intersect(self.split.excluded(name), clips.ranges)
            reached[name] = ranges.subtract(spans, clips.rows(excluded))
        return reached

    def request(self, field: str, rows: np.ndarray, fetcher: Fetcher | None = None) -> Read:
        if field in self.resident:
            return self.resident[field].request(rows, fetcher)
        return self.decode(field, rows, fetcher)

    def decode(self, field: str, rows: np.ndarray, fetcher: Fetcher | None = None) -> FrameRequest:
        """A request to the shards, which is counted."""
        request = self.readers[field].request(rows, fetcher, self.steps.get(field))
        self.decoded[field] += request.decoded_frames
        return request
