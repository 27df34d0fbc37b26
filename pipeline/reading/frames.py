"""The seam between windows and storage: "put these rows of this field into that buffer"."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import partial
from typing import Protocol, TypeGuard

import numpy as np
import torch

from playshards.pipeline.batching.workbench import Workbench
from playshards.pipeline.threads import Task
from playshards.shard_tools.format.field_reader import FrameRequest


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
    def device_result(self, windows: slice, bench: Workbench) -> torch.Tensor: ...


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


class Supply(Protocol):
    """The frames for one pass, whose positions are asked for in order."""

    def horizon(self, begin: int, wanted: int) -> int:
        """Up to which position, at most `wanted`, windows may be planned together with the one at `begin`."""

    def frames_for(self, begin: int, end: int) -> Frames: ...

    def done_before(self, position: int) -> None:
        """All batches before this position have been made."""
