"""A read whose windows come from several places, such as two waves, or the frame cache and the shards."""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np
import torch

from playshards.pipeline.devices import Workspace
from playshards.pipeline.reading.frames import DeviceRead, Frames, Read, fill_end, filling, is_on_device
from playshards.shard_tools.fields import Field


def divided(field: Field, rows: np.ndarray, places: np.ndarray, ways: Sequence[Frames]) -> Read:
    """Window n is read by `ways[places[n]]`."""
    if (places == places[0]).all():
        return ways[places[0]](field.name, rows)
    reads = {place: ways[place](field.name, rows[places == place]) for place in np.unique(places).tolist()}
    return _DividedRead(field, rows.shape[1], places, reads)


class _DividedRead(DeviceRead):
    def __init__(self, field: Field, positions: int, places: np.ndarray, reads: dict[int, Read]) -> None:
        self._window_shape = (positions, *field.shape)
        self._dtype = field.dtype
        self._places = places
        self._reads = reads
        self._numbers = np.empty(len(places), np.int64)  # of each window within its own read
        for place in reads:
            self._numbers[places == place] = np.arange(np.count_nonzero(places == place))

    @property
    def on_device(self) -> bool:
        return any(map(is_on_device, self._reads.values()))

    def result(self, windows: slice) -> np.ndarray:
        out = np.empty((len(self._places[windows]), *self._window_shape), self._dtype)
        self.fill(out, windows.start)
        return out

    def fill(self, out: np.ndarray, first_window: int) -> None:
        places = self._places[first_window : first_window + len(out)]
        changes = np.flatnonzero(places[1:] != places[:-1]) + 1
        runs = list(pairwise([0, *changes.tolist(), len(places)]))
        for begin, end in reversed(runs):
            fill_end(self._reads[places[begin]], out[:end], begin, int(self._numbers[first_window + begin]))

    def device_result(self, windows: slice, workspace: Workspace) -> torch.Tensor:
        places = self._places[windows]
        parts = []
        for place in np.unique(places).tolist():
            own = self._numbers[windows][places == place].tolist()
            parts.append(self._on_device(self._reads[place], slice(own[0], own[-1] + 1), workspace))
        original_order = np.argsort(np.argsort(places, kind="stable"))
        return torch.cat(parts).index_select(0, workspace.device.move(torch.from_numpy(original_order)))

    def _on_device(self, read: Read, windows: slice, workspace: Workspace) -> torch.Tensor:
        if is_on_device(read):
            return read.device_result(windows, workspace)
        out = workspace.allocate((windows.stop - windows.start, *self._window_shape), self._dtype)
        workspace.threads.run(filling(read, out, windows.start, workspace.threads.shares))
        return workspace.device.move(torch.from_numpy(out))
