"""`WindowSpec`: which windows a dataset has, and which rows each of their tensors holds. Pure NumPy."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from zlib_ng.zlib_ng import crc32

from playshards.pipeline import draws
from playshards.pipeline.windows.offsets import Bounds, Goal, Positions, Windows
from playshards.pipeline.windows.outputs import Outputs
from playshards.shard_tools.format.manifest import checksum_of
from playshards.shard_tools.format.window_table import WindowTable, hashed

_VALIDATION_GOALS = draws.key_of("validation goals")


@dataclass(frozen=True)
class WindowSpec:
    """One definition of a window, which random access, the stream and the loader all go by."""

    table: WindowTable
    bounds: Bounds
    outputs: Outputs
    pad: bool
    validation: bool
    window_hash: str
    size_decay: float = 1.0  # each training size is this many times as likely as the one below it
    chosen_starts: bool = False  # the table has only some of its ranges' windows

    def __len__(self) -> int:
        return len(self.table)

    def windows(self, idx: np.ndarray, keys: np.ndarray) -> Windows:
        """Decide these windows, from one random key each. Validation fixes sizes and goals by index."""
        table = self.table
        drawn = hashed(idx, self.window_hash) if self.validation else (keys >> np.uint64(1)).view(np.int64)
        sizes = table.sizes(idx, drawn)
        goal_keys = draws.mix(_VALIDATION_GOALS, idx) if self.validation else keys
        windows = Windows(idx, table.starts[idx], table.owners[idx], table.caps[idx], sizes, keys, goal_keys)
        if self.size_decay == 1 or self.validation:
            return windows
        return replace(windows, sizes=Goal(table.min_size, decay=self.size_decay).offsets(windows))

    def positions(self, windows: Windows) -> list[Positions]:
        """Per layout, the frames that these windows hold."""
        return [layout.positions(windows, self.bounds, self.pad) for layout in self.outputs.layouts]

    def start_rows(self, idx: np.ndarray) -> np.ndarray:
        return self.table.starts[idx] + self.bounds.row_shifts[self.table.owners[idx]]

    def reaches(self, idx: np.ndarray) -> dict[str, np.ndarray]:
        """Per field, the first and last row that each window could read, whatever is drawn for it."""
        starts, owners, longest = self.table.starts[idx], self.table.owners[idx], self.table.max_size
        by_layout = [layout.reach(starts, owners, self.bounds, longest) for layout in self.outputs.layouts]
        reaches = {}
        for field in self.outputs.fields:
            own = np.stack([by_layout[read.layout] for read in self.outputs.reads if read.field == field])
            reaches[field] = np.stack([own[..., 0].min(axis=0), own[..., 1].max(axis=0)], axis=1)
        return reaches

    def settings(self) -> dict[str, Any]:
        """What a saved state must agree on."""
        outputs = self.outputs
        layouts = {name: outputs.layouts[o.layout].describe() for name, o in outputs.by_mask_name().items()}
        spans = np.stack([self.bounds.firsts, self.bounds.lasts])
        subset = np.append(spans, self.table.starts) if self.chosen_starts else spans
        return {
            "fields": outputs.fields,
            "min_window_size": self.table.min_size,
            "max_window_size": self.table.max_size,
            "validation": bool(self.validation),
            "window_hash": self.window_hash,
            "pad": bool(self.pad),
            "offsets": checksum_of(layouts),
            "subset": crc32(subset.astype("<i8").tobytes()),
            **({} if self.size_decay == 1 else {"size_decay": self.size_decay}),
        }
