"""Which windows a dataset has, and which rows each of their tensors holds. Pure NumPy."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from zlib_ng.zlib_ng import crc32

from playshards.pipeline import draws
from playshards.pipeline.windows import rates
from playshards.pipeline.windows.exclusions import ExcludedSteps, with_action
from playshards.pipeline.windows.offsets import Bounds, Goal, Positions, Windows
from playshards.pipeline.windows.outputs import Outputs
from playshards.shard_tools import ranges
from playshards.shard_tools.format.manifest import checksum_of
from playshards.shard_tools.format.window_table import WindowTable, drawn_sizes, hashed

_VALIDATION_GOALS = draws.key_of("validation goals")
_BLOCK = 1 << 11  # windows handled at once, which bounds temporary memory


@dataclass(frozen=True)
class WindowSpec:
    """The one definition of a dataset's windows, which every way of loading and every statistic goes by.

    The tables count steps: a window's start there is its range's first frame id plus its steps from it.
    """

    table: WindowTable
    offered: WindowTable  # the windows that the arguments choose, before `leaving_out` takes any away
    bounds: Bounds
    outputs: Outputs
    pad: bool
    validation: bool
    window_hash: str
    size_decay: float = 1.0  # each training size is this many times as likely as the one below it
    chosen_starts: bool = False  # only some of the ranges' windows are offered
    excluded: ExcludedSteps | None = None
    blank_episodes: Mapping[str, np.ndarray] = field(default_factory=dict)  # by camera, for a mixture to mask

    def __len__(self) -> int:
        return len(self.table)

    def leaving_out(self, frames: Mapping[str, np.ndarray]) -> "WindowSpec":
        """The offered windows that have an action, and hold none of these excluded frames of each field."""
        table = with_action(self.offered, self.outputs, self.bounds)
        if not any(len(frames[output.field]) for output in self.outputs.held):
            return replace(self, table=table, excluded=None)
        excluded = ExcludedSteps(frames, self.outputs, self.bounds, table)
        return replace(self, table=table.without(excluded.numbers), excluded=excluded)

    def before_leaving_out(self) -> "WindowSpec":
        """All offered windows, which is how loader states of version 1 count them."""
        return replace(self, table=self.offered, excluded=None)

    def renumbered(self, idx: np.ndarray) -> np.ndarray:
        """Our idx for each of those of `before_leaving_out()`, or -1 if that window is left out."""
        return self.table.find(self.offered.numbers(idx))

    def windows(self, idx: np.ndarray, keys: np.ndarray, sizes: np.ndarray | None = None) -> Windows:
        """Decide these windows, from one random key each. Validation fixes sizes and goals by index.

        `sizes` gives sizes instead of drawing them, except where it is 0.
        """
        owners, table_starts, caps = self.table.look_up(idx)
        steps = table_starts - self.bounds.firsts[owners]
        if self.excluded:
            caps = self.excluded.capped(caps, owners, steps)
        drawn = self._drawn_sizes(idx, keys, caps)
        if sizes is not None:
            drawn = np.where(sizes, sizes, drawn)
        starts = self._start_frames(owners, table_starts)
        windows = Windows(idx, owners, steps, starts, caps, drawn, keys, {})
        if self.outputs.goals:
            return replace(windows, goals=self._drawn_goals(windows))
        return windows

    def positions(self, windows: Windows) -> list[Positions]:
        """Per layout, the frames that these windows hold."""
        return [layout.positions(windows, self.bounds, self.pad) for layout in self.outputs.layouts]

    def start_frames(self, idx: np.ndarray) -> np.ndarray:
        """The frame id at which each of these windows starts."""
        return self._start_frames(*self.table.locate(idx))

    def start_rows(self, idx: np.ndarray) -> np.ndarray:
        """The row at which each of these windows starts."""
        owners, table_starts = self.table.locate(idx)
        return self._start_frames(owners, table_starts) + self.bounds.row_shifts[owners]

    def episodes(self, idx: np.ndarray) -> np.ndarray:
        """The episode of each of these windows, as a row of `split.episodes`."""
        owners, _ = self.table.locate(idx)
        return self.bounds.episodes[owners]

    def episode_counts(self) -> np.ndarray:
        """How many windows each episode has, up to the last episode that has a range."""
        return np.bincount(self.bounds.episodes, self.table.counts()).astype(np.int64)

    def _reaches(self, idx: np.ndarray) -> dict[str, np.ndarray]:
        """Per field, the first and last row that each window could read, whatever is drawn for it."""
        owners, table_starts = self.table.locate(idx)
        starts = self._start_frames(owners, table_starts)
        by_layout = [
            layout.reach(starts, owners, self.bounds, self.table.max_size) for layout in self.outputs.layouts
        ]
        reaches = {}
        for name, found in self._by_field(by_layout).items():
            stacked = np.stack(found)
            reaches[name] = np.stack([stacked[..., 0].min(axis=0), stacked[..., 1].max(axis=0)], axis=1)
        return reaches

    def rows_read(self, idx: np.ndarray, keys: np.ndarray) -> dict[str, np.ndarray]:
        """Per field, the rows that these windows hold, as sorted, disjoint ranges."""
        order = np.argsort(idx)
        found: list[list[np.ndarray]] = [[] for _ in self.outputs.layouts]
        for begin in range(0, len(order), _BLOCK):
            block = order[begin : begin + _BLOCK]
            windows = self.windows(idx[block], keys[block])
            for pieces, layout in zip(found, self.outputs.layouts):
                # Padding only repeats rows, and lets windows of any sizes be worked out together.
                pieces.append(_as_ranges(layout.positions(windows, self.bounds, True).rows.ravel()))
        by_field = self._by_field([np.concatenate(pieces) for pieces in found])
        return {name: ranges.union(np.concatenate(pieces)) for name, pieces in by_field.items()}

    def reached_rows(self) -> dict[str, np.ndarray]:
        """Per field, sorted, disjoint ranges that cover every row that any window could read."""
        runs = self.table.runs()
        firsts = self._reaches(runs[:, 0])
        lasts = self._reaches(runs[:, 1])
        return {name: ranges.union(np.stack([firsts[name][:, 0], lasts[name][:, 1]], 1)) for name in firsts}

    def settings(self) -> dict[str, Any]:
        """What a saved state must agree on."""
        outputs = self.outputs
        layouts = {
            name: outputs.layouts[output.layout].describe() for name, output in outputs.by_mask_name().items()
        }
        subset = np.stack([self.bounds.firsts, self.bounds.lasts])
        if self.chosen_starts:
            subset = np.append(subset, self.offered.starts)
        settings = {
            "fields": outputs.fields_in_state,
            "min_window_size": self.table.min_size,
            "max_window_size": self.table.max_size,
            "validation": bool(self.validation),
            "window_hash": self.window_hash,
            "pad": bool(self.pad),
            "offsets": checksum_of(layouts),
            "subset": crc32(subset.astype("<i8").tobytes()),
        }
        if self.size_decay != 1:
            settings["size_decay"] = self.size_decay
        if len(self.table) < len(self.offered):
            settings["left_out"] = crc32(self.table.kept.astype("<i8").tobytes())
        return settings

    def _start_frames(self, owners: np.ndarray, table_starts: np.ndarray) -> np.ndarray:
        if self.outputs.pace == 1:
            return table_starts
        firsts = self.bounds.firsts[owners]
        nearest = firsts + rates.nearest_frame(table_starts - firsts, self.outputs.pace)
        return np.minimum(nearest, self.bounds.lasts[owners])

    def _drawn_sizes(self, idx: np.ndarray, keys: np.ndarray, caps: np.ndarray) -> np.ndarray:
        min_size = self.table.min_size
        if self.validation:
            return drawn_sizes(hashed(idx, self.window_hash), min_size, caps)
        if self.size_decay != 1:
            return Goal(min_size, decay=self.size_decay).draw(keys, caps)
        return drawn_sizes((keys >> np.uint64(1)).view(np.int64), min_size, caps)

    def _drawn_goals(self, windows: Windows) -> dict[Goal, np.ndarray]:
        """Each goal's offset in each window, which stops at the end of its episode or range."""
        keys = windows.keys
        if self.validation:
            keys = draws.mix(_VALIDATION_GOALS, windows.idx)
        owners = windows.owners
        offsets = {}
        for goal in self.outputs.goals:
            origins = goal.origin_for(windows.sizes)
            farthest = goal.farthest_for(windows.caps)
            if self.excluded:
                farthest = np.minimum(farthest, self.excluded.farthest(goal, owners, windows.steps + origins))
            last_frames = self.bounds.last_frames(goal.within)[owners] - self.bounds.firsts[owners]
            latest = rates.last_step(last_frames, self.outputs.pace) - windows.steps
            offsets[goal] = np.minimum(origins + goal.draw(keys, farthest), latest)
        return offsets

    def _by_field(self, by_layout: list[np.ndarray]) -> dict[str, list[np.ndarray]]:
        """For each field, the entries of the layouts at which it is read."""
        by_field: dict[str, list[np.ndarray]] = {name: [] for name in self.outputs.fields}
        for output in self.outputs.reads:
            by_field[output.field].append(by_layout[output.layout])
        return by_field


def _as_ranges(rows: np.ndarray) -> np.ndarray:
    """Sorted, disjoint ranges of these rows, which mostly follow one another."""
    steps = np.diff(rows)
    ends = np.flatnonzero((steps < 0) | (steps > 1))
    firsts = rows[np.r_[0, ends + 1]]
    lasts = rows[np.r_[ends, -1]]
    return ranges.union(np.stack([firsts, lasts], axis=1))
