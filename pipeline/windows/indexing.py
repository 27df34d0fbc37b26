"""From a split and a subset to the list of windows: their ranges, their starts and their labels."""

import copy
import warnings
from dataclasses import dataclass

import numpy as np

from playshards.pipeline.windows.labels import Labels
from playshards.pipeline.windows.offsets import Bounds
from playshards.pipeline.windows.outputs import Outputs
from playshards.pipeline.windows.subsets import Subset
from playshards.shard_tools import ranges
from playshards.shard_tools.errors import ShardError, listed
from playshards.shard_tools.format.split import Split
from playshards.shard_tools.format.window_table import WindowTable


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
        rows = subset.annotation_rows(split, annotations)
        spans = annotations.ranges[rows]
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
