"""A rank's own memory for decoded frames, `decoded_bytes`. It is for what the frame cache does not hold.

Two waves take turns in a part of it, and the rest *keeps* some rows for all epochs. It keeps rows that the
frame cache has too on a device, where they then cross the bus only once, and in a lone process that can hold
them all. Memory is taken only when it is needed.
"""

from collections.abc import Collection

import numpy as np
import torch

from playshards.pipeline.devices import HOST, Device
from playshards.pipeline.reading.frame_table import FrameTable
from playshards.pipeline.reading.frames import ShardFrames
from playshards.shard_tools import ranges
from playshards.shard_tools.sizes import ceil_div
from playshards.shard_tools.storage.slot_map import first_rows

_ALIGNMENT = 64
_KEPT_PIECE_BYTES = 4 << 20


class RankMemory:
    """The `device_fields` are held on the device, and all others on the host.

    Attributes:
        kept: For some fields, a table that fills piece by piece as windows touch it.
        keeps_all: Whether those tables have all the rows that `keep` was given.
    """

    def __init__(self, wave_bytes: int, device: Device = HOST, device_fields: Collection[str] = ()) -> None:
        self.wave_bytes = wave_bytes
        self.device_fields = device_fields
        self.kept: dict[str, FrameTable] = {}
        self.keeps_all = True
        self._device = device
        self._wave_blocks: dict[tuple[int, Device], torch.Tensor] = {}

    def keep(self, stored: ShardFrames, rows: dict[str, np.ndarray], budget: int) -> None:
        """Make tables for as many of these rows as the budget holds, the same share of each field's."""
        counts = {name: int(ranges.lengths(spans).sum()) for name, spans in rows.items()}
        total = sum(stored.fields[name].frame_bytes * count for name, count in counts.items())
        self.keeps_all = total <= budget
        for name, count in counts.items():
            kept_count = min(count, count * budget // max(1, total))
            if kept_count > 0:
                table = FrameTable(stored, name, first_rows(rows[name], kept_count), _KEPT_PIECE_BYTES)
                device = self._device_of(name)
                table.place(device.empty(table.bytes), device)
                self.kept[name] = table

    def place_wave(self, number: int, tables: dict[str, FrameTable]) -> None:
        """Give a wave's tables the memory of the wave before last."""
        for device in set(map(self._device_of, tables)):
            own = [table for name, table in tables.items() if self._device_of(name) is device]
            sizes = [ceil_div(table.bytes, _ALIGNMENT) * _ALIGNMENT for table in own]
            block = self._wave_block(number % 2, device, sum(sizes))
            for table, size in zip(own, sizes):
                table.place(block, device)
                block = block[size:]

    def held_bytes(self) -> int:
        in_waves = sum(map(len, self._wave_blocks.values()))
        return in_waves + sum(table.decoded_bytes() for table in self.kept.values())

    def _device_of(self, field: str) -> Device:
        return self._device if field in self.device_fields else HOST

    def _wave_block(self, turn: int, device: Device, size: int) -> torch.Tensor:
        key = (turn, device)
        if key not in self._wave_blocks or len(self._wave_blocks[key]) < size:
            self._wave_blocks.pop(key, None)
            with_spare = min(size + size // 4, self.wave_bytes // 2)  # a later wave may be a little larger
            self._wave_blocks[key] = device.empty(max(size, with_spare))
        return self._wave_blocks[key]
