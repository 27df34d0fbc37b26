"""A read whose windows come from several places, such as two waves, or a cache and the shards."""

from collections.abc import Callable, Sequence

import numpy as np
import torch

from playshards.pipeline.devices import Workspace
from playshards.pipeline.ordering.waves import runs
from playshards.pipeline.reading.frames import DeviceRead, Read, fill_end, filling, is_on_device
from playshards.shard_tools.fields import Field


def divided(
    field: Field, rows: np.ndarray, places: np.ndarray, ask: Sequence[Callable[[np.ndarray], Read]]
) -> Read:
    """Window n is read by `ask[places[n]]`."""
    if (places == places[0]).all():
        return ask[places[0]](rows)
    reads = {place: ask[place](rows[places == place]) for place in np.unique(places).tolist()}
    return _DividedRead(field, rows.shape[1], places, reads)


class _DividedRead(DeviceRead):
    def __init__(self, field: Field, positions: int, places: np.ndarray, reads: dict[int, Read]) -> None:
        self._shape, self._dtype = (positions, *field.shape), field.dtype
        self._places, self._reads = places, reads
        self._numbers = np.empty(len(places), np.int64)  # of each window within its own read
        for place in reads:
            self._numbers[places == place] = np.arange(np.count_nonzero(places == place))

    @property
    def on_device(self) -> bool:
        return any(map(is_on_device, self._reads.values()))

    def result(self, windows: slice) -> np.ndarray:
        out = np.empty((len(self._places[windows]), *self._shape), self._dtype)
        self.fill(out, windows.start)
        return out

    def fill(self, out: np.ndarray, first_window: int) -> None:
        places = self._places[first_window : first_window + len(out)]
        for begin, count in np.transpose(runs(places))[::-1].tolist():
            read = self._reads[places[begin]]
            fill_end(read, out[: begin + count], begin, int(self._numbers[first_window + begin]))

    def device_result(self, windows: slice, workspace: Workspace) -> torch.Tensor:
        places, numbers, parts = self._places[windows], self._numbers[windows], []
        for place in np.unique(places).tolist():
            own, read = numbers[places == place].tolist(), self._reads[place]
            if is_on_device(read):
                parts.append(read.device_result(slice(own[0], own[-1] + 1), workspace))
                continue
            out = workspace.allocate((len(own), *self._shape), self._dtype)
            workspace.threads.run(filling(read, out, own[0], workspace.threads.shares))
            parts.append(workspace.device.move(torch.from_numpy(out)))
        back = np.argsort(np.argsort(places, kind="stable"))
        return torch.cat(parts).index_select(0, workspace.device.move(torch.from_numpy(back)))
