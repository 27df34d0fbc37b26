"""Some rows of one field, decoded once and side by side in memory, so that a batch of them is one gather."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch

from playshards.pipeline.devices import Device, Workspace
from playshards.pipeline.ordering.waves import runs
from playshards.pipeline.reading.frames import DeviceRead, Read, ShardFrames
from playshards.shard_tools import ranges
from playshards.shard_tools.fields import Field
from playshards.shard_tools.format.field_reader import Fetcher

_PIECE_FRAMES = 16, 1024  # fewer would keep restarting a video decoder, and more would hold the GIL long


class SlotMap:
    """Where each row of some sorted, disjoint spans lies in a table, and the pieces that fill it."""

    def __init__(self, spans: np.ndarray, stored: ShardFrames, name: str, piece_bytes: int) -> None:
        self._firsts, self._lasts = np.ascontiguousarray(spans.T)
        self.last_row = int(self._lasts[-1])
        self._begins = np.r_[0, np.cumsum(ranges.lengths(spans))]
        self.count = int(self._begins[-1])
        self.bytes = self.count * stored.fields[name].frame_bytes
        cuts = np.union1d(self._begins[:-1], self.of(stored.readers[name].starts_within(spans)))
        frames = np.clip(piece_bytes // max(1, stored.readers[name].field.frame_bytes), *_PIECE_FRAMES)
        self.cuts = np.r_[cuts[runs(cuts // frames)[0]], self.count]
        """Piece k fills the slots from cuts[k] to before cuts[k + 1]. None begins between key frames."""

    def of(self, rows: np.ndarray) -> np.ndarray:
        span = self._firsts.searchsorted(rows, "right") - 1
        return rows - self._firsts[span] + self._begins[span]

    def rows_of_piece(self, piece: int) -> np.ndarray:
        slots = np.arange(self.cuts[piece], self.cuts[piece + 1])
        span = self._begins.searchsorted(slots, "right") - 1
        return slots - self._begins[span] + self._firsts[span]


class DecodedField:
    """`memory` is a flat uint8 tensor on `device`, with room for the slots."""

    def __init__(self, field: Field, slots: SlotMap, memory: torch.Tensor, device: Device) -> None:
        self.field, self.slots, self.device = field, slots, device
        self._table = memory[: slots.bytes].view(slots.count, self.field.frame_bytes)
        if device.is_cpu:
            self._frames = self._as_frames(self._table.numpy())

    def request(self, piece: int, stored: ShardFrames, fetcher: Fetcher | None = None) -> Read:
        return stored.decode(self.field.name, self.slots.rows_of_piece(piece)[None], fetcher)

    def decode(self, piece: int, read: Read, in_place: bool = True) -> None:
        """Decoding scribbles on its target as it goes, so it cannot be in place if others read there."""
        begin, end = self.slots.cuts[piece : piece + 2]
        if self.device.is_cpu and in_place:
            read.fill(self._frames[None, begin:end], 0)
            return
        staged = self.device.staging.lease((end - begin, self.field.frame_bytes), np.uint8)
        read.fill(self._as_frames(staged)[None], 0)
        self.device.copy(staged, self._table[begin:end])

    def gather_into(self, slots: np.ndarray, out: np.ndarray) -> None:
        # On the host, torch would start threads of its own beside ours. Any mode but "raise" is unbuffered.
        self._frames.take(slots, axis=0, out=out, mode="clip")

    def gather(self, slots: np.ndarray) -> torch.Tensor:
        # A GPU moves one element per thread, so the widest are quickest.
        words = self._table if self.field.frame_bytes % 8 else self._table.view(torch.int64)
        frames = words.index_select(0, self.device.move(torch.from_numpy(slots.ravel())))
        dtype = torch.from_numpy(np.empty(0, self.field.dtype)).dtype
        return frames.view(dtype).view(*slots.shape, *self.field.shape)

    def _as_frames(self, table: np.ndarray) -> np.ndarray:
        return table.view(self.field.dtype).reshape(len(table), *self.field.shape)


@dataclass(frozen=True)
class Gather(DeviceRead):
    """Windows whose rows a table holds, once `wait` has returned."""

    table: DecodedField
    slots: np.ndarray
    wait: Callable[[], None]

    @property
    def on_device(self) -> bool:
        return not self.table.device.is_cpu

    def result(self, windows: slice) -> np.ndarray:
        out = np.empty((*self.slots[windows].shape, *self.table.field.shape), self.table.field.dtype)
        self.fill(out, windows.start)
        return out

    def fill(self, out: np.ndarray, first_window: int) -> None:
        self.wait()
        self.table.gather_into(self.slots[first_window : first_window + len(out)], out)

    def device_result(self, windows: slice, workspace: Workspace) -> torch.Tensor:
        self.wait()
        return self.table.gather(self.slots[windows])
