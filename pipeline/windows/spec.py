"""Which windows a dataset has, which rows each of their tensors holds, and their labels. Pure NumPy."""

import copy
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from zlib_ng.zlib_ng import crc32

from playshards.pipeline import draws
from playshards.pipeline.windows.offsets import Bounds, Goal, Positions, Windows
from playshards.pipeline.windows.outputs import Outputs
from playshards.pipeline.windows.subsets import Subset
from playshards.shard_tools import ranges
from playshards.shard_tools.errors import ShardError, listed
from playshards.shard_tools.format.annotations import Annotations
from playshards.shard_tools.format.manifest import checksum_of
from playshards.shard_tools.format.split import Split
from playshards.shard_tools.format.window_table import WindowTable, hashed

_VALIDATION_GOALS = draws.key_of("validation goals")
_BLOCK = 1 << 11  # windows handled at once, which bounds temporary memory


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

    def rows_read(self, idx: np.ndarray, keys: np.ndarray) -> dict[str, np.ndarray]:
        """Per field, the rows that these windows hold, as sorted, disjoint ranges."""
        outputs, order = self.outputs, np.argsort(idx)
        by_layout: list[list[np.ndarray]] = [[] for _ in outputs.layouts]
        for first in range(0, len(order), _BLOCK):
            windows = self.windows(idx[order[first : first + _BLOCK]], keys[order[first : first + _BLOCK]])
            for found, layout in zip(by_layout, outputs.layouts):
                # Padding only repeats rows, and lets windows of any sizes be worked out together.
                rows = layout.positions(windows, self.bounds, True).rows.ravel()
                steps = np.diff(rows)
                ends = np.flatnonzero((steps < 0) | (steps > 1))
                found.append(ranges.union(np.stack([rows[np.r_[0, ends + 1]], rows[np.r_[ends, -1]]], 1)))
        return {
            field: ranges.union(
                np.concatenate([s for o in outputs.reads if o.field == field for s in by_layout[o.layout]])
            )
            for field in outputs.fields
        }

    def reached_rows(self) -> dict[str, np.ndarray]:
        """Per field, the rows that any window could read, as sorted, disjoint ranges."""
        starts = self.table.starts
        cuts = np.flatnonzero((starts[1:] != starts[:-1] + 1) | (np.diff(self.table.owners) != 0))
        firsts, lasts = self.reaches(np.r_[0, cuts + 1]), self.reaches(np.r_[cuts, len(self) - 1])
        return {name: ranges.union(np.stack([firsts[name][:, 0], lasts[name][:, 1]], 1)) for name in firsts}

    def settings(self) -> dict[str, Any]:
        """What a saved state must agree on."""
        outputs = self.outputs
        layouts = {name: outputs.layouts[o.layout].describe() for name, o in outputs.by_mask_name().items()}
        spans = np.stack([self.bounds.firsts, self.bounds.lasts])
        subset = np.append(spans, self.table.starts) if self.chosen_starts else spans
        return {
            "fields": outputs.counted_fields,
            "min_window_size": self.table.min_size,
            "max_window_size": self.table.max_size,
            "validation": bool(self.validation),
            "window_hash": self.window_hash,
            "pad": bool(self.pad),
            "offsets": checksum_of(layouts),
            "subset": crc32(subset.astype("<i8").tobytes()),
            **({} if self.size_decay == 1 else {"size_decay": self.size_decay}),
        }


class Labels:
    """What a window says about itself besides its frames. `annotations` is given for language windows only.

    `rows` is then the annotation of each range, and `near_end` marks each window that is among the last few
    of its annotation. `more` computes further labels, by name.
    """

    def __init__(
        self,
        scenes: Mapping[str, Sequence[int]],
        annotations: Annotations | None,
        rows: np.ndarray,
        near_end: np.ndarray,
    ) -> None:
        self.annotations, self.rows, self._near_end = annotations, rows, near_end
        self.more: dict[str, Callable[[Windows], np.ndarray]] = {}
        self._scene_names = np.array([*scenes, ""], dtype=object)
        self._scene_ranges = ranges.as_ranges(list(scenes.values()))

    def embeddings(self, windows: Windows) -> np.ndarray:
        if not self.annotations:
            return np.empty((len(windows.idx), 0), np.float32)
        return self.annotations.embeddings[self.rows[windows.owners], 0].astype(np.float32)

    def of(self, windows: Windows) -> dict[str, np.ndarray | list[str]]:
        labels: dict[str, np.ndarray | list[str]] = {
            "idx": windows.idx.astype(np.int64),
            "window_size": windows.sizes,
        }
        if self.annotations:
            labels["use_for_aux_lang_loss"] = self._near_end[windows.idx]
            rows = self.rows[windows.owners].tolist()
            labels["lang_text"] = [self.annotations.texts[row] for row in rows]
            labels["task"] = [self.annotations.tasks[row] for row in rows]
        if len(self._scene_ranges):
            starts = windows.starts[:, None]
            inside = (self._scene_ranges[:, 0] <= starts) & (starts <= self._scene_ranges[:, 1])
            scenes = np.where(inside.any(axis=1), inside.argmax(axis=1), -1)
            labels["scene"] = self._scene_names[scenes].tolist()
        return labels | {name: compute(windows) for name, compute in self.more.items()}


@dataclass(frozen=True)
class StartRules:
    """The keywords of `WindowDataset` that say where the windows of a range start."""

    with_lang: bool
    min_window_size: int
    max_window_size: int
    include_last_frame: bool
    skip_frames: int
    pretrain: bool
    aux_lang_loss_window: int
    starts: np.ndarray | None

    def table(self, spans: np.ndarray) -> WindowTable:
        usable, shortest = spans + np.array([0, self.include_last_frame]), self.min_window_size
        if self.with_lang and self.pretrain:
            usable[:, 0] = np.maximum(usable[:, 0], usable[:, 1] + 1 - shortest - self.aux_lang_loss_window)
        return WindowTable(usable, shortest, self.max_window_size, self.skip_frames if self.with_lang else 1)


def index_windows(
    split: Split, lang_folder: str, subset: Subset, rules: StartRules, outputs: Outputs
) -> tuple[WindowTable, Bounds, Labels]:
    annotations = split.annotations(lang_folder) if rules.with_lang or subset.needs_annotations else None
    if annotations and rules.with_lang:
        spans, rows = subset.annotation_ranges(split, annotations)
        _warn_of_unannotated_episodes(split, subset.episodes, annotations)
    else:
        rows = np.empty(0, np.int64)
        spans = subset.episode_ranges(split, annotations, rules.min_window_size - rules.include_last_frame)
    bounds, table = _bounds(split, spans, outputs), rules.table(spans)

    near_end, ahead = np.ones(len(table), bool), rules.aux_lang_loss_window
    if rules.with_lang:
        later = table.owners[ahead:]
        near_end[: len(later)] = later > table.owners[: len(later)]
    if rules.starts is not None:
        keep = _kept_starts(split, spans, table, rules.starts)
        table, near_end = copy.copy(table), near_end[keep]
        table.starts, table.owners, table.caps = table.starts[keep], table.owners[keep], table.caps[keep]
    return table, bounds, Labels(split.scenes, annotations if rules.with_lang else None, rows, near_end)


def _warn_of_unannotated_episodes(split: Split, episodes: np.ndarray, annotations: Annotations) -> None:
    """Play data is annotated only here and there. Where sentences span whole episodes, a gap is a loss."""
    whole = ranges.covered(split.episodes, annotations.ranges)
    if not whole.any() or not ranges.covered(annotations.ranges, split.episodes[whole]).all():
        return
    if len(lacking := np.flatnonzero(~whole & np.isin(split.episodes[:, 0], episodes[:, 0]))):
        warnings.warn(
            f'episodes {listed(lacking, 10)} have no sentence, so key="lang" leaves them out. Give them '
            "one with `playshards annotate`, or choose the others with episodes=",
            stacklevel=4,
        )


def _bounds(split: Split, spans: np.ndarray, outputs: Outputs) -> Bounds:
    if split.manifest.language_only:
        leaves_range = any(layout.leaves_range for layout in outputs.layouts)
        if leaves_range or not ranges.covered(spans, split.clips.ranges).all():
            raise ShardError(
                f"{split.store.where('')} holds only annotated frames: "
                'use key="lang", and goals with within="range"'
            )
    episodes = ranges.union(split.episodes, join_adjacent=False)
    episode_lasts = episodes[np.searchsorted(episodes[:, 1], spans[:, 1]), 1]
    firsts = spans[:, 0].copy()
    return Bounds(firsts, spans[:, 1].copy(), episode_lasts, split.clips.rows(firsts) - firsts)


def _kept_starts(split: Split, spans: np.ndarray, table: WindowTable, starts: np.ndarray) -> np.ndarray:
    starts, counts = np.unique(starts, return_counts=True)
    if (counts > 1).any():
        warnings.warn(
            f"starts has {listed(starts[counts > 1], 10)} more than once, but a start gives its windows only "
            "once. To draw some windows more often, use weights=",
            stacklevel=4,
        )
    frames = np.stack([starts, starts], axis=1)
    if len(outside := starts[(starts < 0) | ~ranges.covered(frames, split.episodes)]):
        raise ShardError(
            f"starts has {listed(outside, 10)}, outside every episode of {split.store.where('')}"
        )
    # Starts outside the chosen ranges are simply not in the subset.
    if len(unused := starts[ranges.covered(frames, spans) & ~np.isin(starts, table.starts)]):
        warnings.warn(
            f"no window starts at {listed(unused, 10)}, so these starts are left out. "
            f"A start needs min_window_size={table.min_size} frames before its range's last: lower that",
            stacklevel=4,
        )
    return np.isin(table.starts, starts)
