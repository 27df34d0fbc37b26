"""From the ranges that were chosen to the table of their windows, and what the split says to leave out."""

import warnings
from collections.abc import Mapping, Sequence

import numpy as np

from playshards.pipeline.windows import rates
from playshards.pipeline.windows.offsets import Bounds, Windows, Within
from playshards.pipeline.windows.outputs import Outputs
from playshards.pipeline.windows.spec import WindowSpec
from playshards.pipeline.windows.subsets import overlaps
from playshards.shard_tools import ranges
from playshards.shard_tools.errors import ShardError, listed
from playshards.shard_tools.format.exclusion_table import BLANK_CAMERA
from playshards.shard_tools.format.split import Split
from playshards.shard_tools.format.window_table import WindowTable


def bounds_of(split: Split, spans: np.ndarray, outputs: Outputs) -> Bounds:
    """What the split says of these ranges. Each belongs to the episode that has its last frame."""
    if split.manifest.language_only:
        leaves_range = any(layout.leaves_range for layout in outputs.layouts)
        if leaves_range or not ranges.covered(spans, split.clips.ranges).all():
            raise ShardError(
                f"{split.store.where('')} holds only annotated frames: "
                'use key="lang", and goals with within="range"'
            )
    firsts = spans[:, 0].copy()
    lasts = spans[:, 1].copy()
    merged = ranges.union(split.episodes, join_adjacent=False)
    episode_lasts = merged[merged[:, 1].searchsorted(lasts), 1]
    episodes = _episodes_ending_at(split, episode_lasts)
    last_valid = {
        layout.short: np.min([split.last_valid(field)[episodes] for field in layout.short], axis=0)
        for layout in outputs.layouts
        if layout.short
    }
    return Bounds(firsts, lasts, episodes, episode_lasts, split.clips.rows(firsts) - firsts, last_valid)


def _episodes_ending_at(split: Split, frames: np.ndarray) -> np.ndarray:
    """The episodes that end first, from each of these frames on."""
    by_last = np.argsort(split.episodes[:, 1])
    return by_last[split.episodes[by_last, 1].searchsorted(frames)]


def window_table(
    bounds: Bounds,
    outputs: Outputs,
    first_starts: np.ndarray,
    min_size: int,
    max_size: int,
    stride: int,
    include_last_frame: bool,
) -> WindowTable:
    """Every window that fits into a range, from these steps of the ranges on."""
    last_steps = rates.last_step(bounds.lasts - bounds.firsts, outputs.pace)
    ends = bounds.firsts + last_steps + include_last_frame
    return WindowTable(np.stack([bounds.firsts + first_starts, ends], axis=1), min_size, max_size, stride)


def last_starts(bounds: Bounds, outputs: Outputs, min_size: int, include_last_frame: bool) -> np.ndarray:
    """Per range, the last step at which a window fits and has an action."""
    last_steps = rates.last_step(bounds.lasts - bounds.firsts, outputs.pace)
    fitting = last_steps + include_last_frame - min_size
    layout = outputs.action_layout
    if layout is None or layout.goals:
        return fitting
    last_actions = rates.last_step(layout.last_frames(bounds, "range") - bounds.firsts, outputs.pace)
    offsets = layout.certain_offsets(min_size)
    if offsets[-1] >= 0:
        fitting = np.minimum(fitting, last_actions)
    return np.minimum(fitting, last_actions - offsets[0])


def name_short_episodes(bounds: Bounds, outputs: Outputs, min_size: int, include_last_frame: bool) -> None:
    """Warn of the episodes that have ranges, but none that holds a window."""
    holds_window = last_starts(bounds, outputs, min_size, include_last_frame) >= 0
    lost = np.setdiff1d(bounds.episodes, bounds.episodes[holds_window])
    if len(lost):
        warnings.warn(
            f"episodes {listed(lost, 10)} are too short for a window of min_window_size={min_size}, or their "
            "chosen parts are, so they are left out. Lower that, or choose the others with episodes=",
            stacklevel=3,
        )


def starting_at(
    split: Split, starts: np.ndarray, table: WindowTable, bounds: Bounds, outputs: Outputs
) -> WindowTable:
    """The windows of the table that start at these frame ids."""
    starts, counts = np.unique(starts, return_counts=True)
    if (counts > 1).any():
        warnings.warn(
            f"starts has {listed(starts[counts > 1], 10)} more than once, but a start gives its windows only "
            "once. To draw some windows more often, use weights=",
            stacklevel=3,
        )
    frames = np.stack([starts, starts], axis=1)
    outside = starts[(starts < 0) | ~ranges.covered(frames, split.episodes)]
    if len(outside):
        raise ShardError(
            f"starts has {listed(outside, 10)}, outside every episode of {split.store.where('')}"
        )

    owners, pieces = overlaps(bounds.spans, ranges.runs(starts))
    firsts = bounds.firsts[owners]
    steps = rates.steps_nearest_to(pieces - firsts[:, None], bounds.lasts[owners] - firsts, outputs.pace)
    table = table.only(table.numbers_between(owners, firsts + steps[:, 0], firsts + steps[:, 1]))

    # Starts outside the chosen ranges are simply not in the subset, nor are those that another rate skips.
    unused = starts[ranges.covered(frames, bounds.spans) & ~np.isin(starts, table.starts)]
    if len(unused) and outputs.pace == 1:
        warnings.warn(
            f"no window starts at {listed(unused, 10)}, so these starts are left out. "
            f"A start needs min_window_size={table.min_size} frames before its range ends: lower that",
            stacklevel=3,
        )
    return table


def check_given_sizes(split: Split, spec: WindowSpec, windows: Windows) -> None:
    """A size that the user gave may exceed a window's cap, if its frames exist and are not excluded."""
    bounds = spec.bounds
    owners = windows.owners
    within: Within = "episode" if spec.outputs.pace == 1 else "range"
    ends = bounds.last_frames(within)[owners]
    room = rates.last_step(ends - bounds.firsts[owners], spec.outputs.pace) + 1 - windows.steps
    for size, start, end, fitting in zip(windows.sizes, windows.starts, ends, room):
        if size > fitting:
            raise ValueError(
                f"{size} frames from frame {start} leave the {within}, which ends at frame {end}"
            )
        if split.manifest.language_only and spec.outputs.pace == 1:
            span = ranges.as_ranges([start, start + size - 1])
            if not ranges.covered(span, split.clips.ranges)[0]:
                raise ValueError(
                    f"{size} frames from frame {start} leave the annotated frames, which alone are stored"
                )
    if spec.excluded:
        spec.excluded.check(spec.outputs, windows, spec.positions(windows), bounds)


def excluded_frames(
    split: Split, fields: Sequence[str], blank: Mapping[str, np.ndarray]
) -> dict[str, np.ndarray]:
    """Each field's excluded frames, except a camera's in the episodes in which it is only `blank`."""
    frames = {field: split.excluded(field) for field in fields}
    for camera, episodes in blank.items():
        otherwise = [
            (row.first, row.last)
            for row in split.exclusions
            if row.field is None or (row.field == camera and row.cause != BLANK_CAMERA)
        ]
        elsewhere = ranges.subtract(frames[camera], split.episodes[episodes])
        frames[camera] = ranges.union(np.concatenate([elsewhere, ranges.as_ranges(otherwise)]))
    return frames


def blank_episodes(split: Split, camera: str) -> np.ndarray:
    """Whether the camera is excluded as blank for all of each episode."""
    blank = [
        (row.first, row.last) for row in split.exclusions if row.field == camera and row.cause == BLANK_CAMERA
    ]
    return ranges.covered(split.episodes, ranges.as_ranges(blank))
