"""Some rows of one field, decoded and side by side in memory, so that a batch of them is one gather."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch

from playshards.pipeline.devices import HOST, Device, Workspace
from playshards.pipeline.reading.frames import DeviceRead, Read, ShardFrames
from playshards.shard_tools.storage.slot_map import SlotMap, first_in_each_block

_FEWEST_PIECE_FRAMES = 16  # fewer would keep restarting a video decoder
_MOST_PIECE_FRAMES = 1024  # more would hold the GIL long


class FrameTable:
    """The rows of some sorted, disjoint spans. It is planned first, and gets its memory from `place`.

    Attributes:
        cuts: Piece k fills the slots from `cuts[k]` to before `cuts[k + 1]`. None begins between key frames.
    """

    def __init__(self, stored: ShardFrames, name: str, spans: np.ndarray, piece_bytes: int) -> None:
        reader = stored.readers[name]
        self.field = stored.fields[name]
        self.slots = SlotMap(spans)
        self.bytes = self.slots.count * self.field.frame_bytes
        self.device = HOST
        starts = np.union1d(self.slots.first_slots, self.slots.slots_of(reader.starts_within(spans)))
        frames = np.clip(piece_bytes // reader.field.frame_bytes, _FEWEST_PIECE_FRAMES, _MOST_PIECE_FRAMES)
        self.cuts = np.append(first_in_each_block(starts, frames), self.slots.count)
        self._is_decoded = np.zeros(len(self.cuts) - 1, bool)

    def place(self, memory: torch.Tensor, device: Device) -> None:
        """`memory` is a flat uint8 tensor on the device, of at least `bytes` bytes."""
        self.device = device
        self._table = memory[: self.bytes].view(self.slots.count, self.field.frame_bytes)
        if device.is_cpu:
            self._frames = self._as_frames(self._table.numpy())

    def rows_of_piece(self, piece: int) -> np.ndarray:
        return self.slots.rows_of(np.arange(self.cuts[piece], self.cuts[piece + 1]))

    def absent_pieces(self, slots: np.ndarray) -> list[int]:
        """The pieces that must be decoded before these slots can be read."""
        pieces = self.cuts.searchsorted(slots.ravel(), "right") - 1
        return np.unique(pieces[~self._is_decoded[pieces]]).tolist()

    def decoded_bytes(self) -> int:
        return int(np.diff(self.cuts) @ self._is_decoded) * self.field.frame_bytes

    def decode(self, piece: int, read: Read) -> None:
        """`read` has the piece's rows as one window."""
        begin, end = self.cuts[piece : piece + 2]
        if self.device.is_cpu:
            read.fill(self._frames[None, begin:end], 0)
        else:
            staged = self.device.staging.lease((end - begin, self.field.frame_bytes), np.uint8)
            read.fill(self._as_frames(staged)[None], 0)
            self.device.copy(staged, self._table[begin:end])
        self._is_decoded[piece] = True

    def gather_into(self, slots: np.ndarray, out: np.ndarray) -> None:
        # On the host, torch would start threads of its own beside ours. Any mode but "raise" is unbuffered.
        self._frames.take(slots, axis=0, out=out, mode="clip")

    def gather(self, slots: np.ndarray) -> torch.Tensor:
        words = self._table
        if self.field.frame_bytes % 8 == 0:  # a GPU moves one element per thread, so the widest are quickest
            words = words.view(torch.int64)
        frames = words.index_select(0, self.device.move(torch.from_numpy(slots.ravel())))
        dtype = torch.from_numpy(np.empty(0, self.field.dtype)).dtype
        return frames.view(dtype).view(*slots.shape, *self.field.shape)

    def _as_frames(self, table: np.ndarray) -> np.ndarray:
        return table.view(self.field.dtype).reshape(len(table), *self.field.shape)


@dataclass(frozen=True)
class TableRead(DeviceRead):
    """Windows whose rows a table holds, once `wait` has returned."""

    table: FrameTable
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
