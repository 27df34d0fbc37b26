"""Which frames each output of a window holds. Pure arithmetic.

Every output is a list of offsets from the window's start, clamped to a limit, with a mask for those that
were not clamped. The classic window, `"window"`, is the offsets 0 .. max-1, limited by its size.
Offsets count steps, and a step is a frame unless the dataset has another rate than its split.
"""

import json
import math
import operator
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property
from typing import Any, Literal

import numpy as np

from playshards.pipeline import draws
from playshards.pipeline.windows import rates

WINDOW = "window"

Within = Literal["episode", "range"]


@dataclass(frozen=True)
class Goal:
    """An offset drawn for each window, for use in `offsets`: `origin + w`.

    Equal goals give the same frame in every field of a window. A goal is never padding, and is drawn from
    the frames before the first excluded one.

    Args:
        nearest: The least w.
        farthest: The greatest w. None is the largest size that the window can have.
        decay: The probability of w is proportional to `decay ** w`, so 1 is uniform and less is geometric.
        origin: An offset from the window's start, or "end" for its last real frame.
        within: The goal stops at the last frame of the "episode", or of the window's "range".

    Raises:
        ValueError: An argument is out of range.

    Example:
        >>> WindowDataset("shards/training", offsets={"rgb_obs": [0, Goal(1, 50, decay=0.9)]})
    """

    nearest: int
    farthest: int | None = None
    decay: float = 1.0
    origin: int | Literal["end"] = 0
    within: Within = "episode"

    def __post_init__(self) -> None:
        if self.nearest < 0 or (self.farthest is not None and self.farthest < self.nearest):
            raise ValueError(f"{self} needs 0 <= nearest <= farthest")
        if not 0 < self.decay <= 1:
            raise ValueError(f"{self} needs a decay above 0 and at most 1")
        if self.within not in ("episode", "range"):
            raise ValueError(f'{self} needs within="episode" or "range"')
        if self.origin != "end" and operator.index(self.origin) < 0:
            raise ValueError(f'{self} needs an origin of "end" or from 0')

    def __str__(self) -> str:
        return f"Goal({self.nearest}, {self.farthest}, {float(self.decay)}, {self.origin}, {self.within})"

    def origin_for(self, size: Any) -> Any:
        """The offset that w counts from, in windows of this size or these sizes."""
        if self.origin == "end":
            return size - 1
        return self.origin

    def farthest_for(self, cap: Any) -> Any:
        """The greatest w, in windows that can be so long."""
        if self.farthest is None:
            return cap
        return self.farthest

    def draw(self, keys: np.ndarray, farthest: np.ndarray | int) -> np.ndarray:
        """A w for each random key, from `nearest` to this `farthest`."""
        fraction = draws.uniform(draws.mix(keys, draws.label(str(self))))
        choices = np.maximum(1, farthest - self.nearest + 1)
        if self.decay == 1:
            choice = fraction * choices
        else:
            choice = np.log1p(-fraction * (1 - self.decay**choices)) / np.log(self.decay)
        return self.nearest + np.minimum(choice, choices - 1).astype(np.int64)


@dataclass(frozen=True)
class Bounds:
    """What is known of each range that windows lie in. Every array has an entry per range."""

    firsts: np.ndarray
    lasts: np.ndarray
    episodes: np.ndarray  # rows of `split.episodes`
    episode_lasts: np.ndarray
    row_shifts: np.ndarray  # what to add to a frame id to get its row
    last_valid: Mapping[
        tuple[str, ...], np.ndarray
    ]  # by `Layout.short`: the last frame where all have values

    @property
    def spans(self) -> np.ndarray:
        return np.stack([self.firsts, self.lasts], axis=1)

    def last_frames(self, within: Within) -> np.ndarray:
        if within == "episode":
            return self.episode_lasts
        return self.lasts


@dataclass(frozen=True)
class Windows:
    """Some windows with everything about them decided. Every array has an entry per window."""

    idx: np.ndarray
    owners: np.ndarray  # their ranges
    steps: np.ndarray  # how far into its range each starts
    starts: np.ndarray  # frame ids
    caps: np.ndarray  # the largest sizes that they can have
    sizes: np.ndarray
    keys: np.ndarray  # seed the transforms
    goals: Mapping[Goal, np.ndarray]  # offsets

    def __getitem__(self, part: slice) -> "Windows":
        return Windows(
            self.idx[part],
            self.owners[part],
            self.steps[part],
            self.starts[part],
            self.caps[part],
            self.sizes[part],
            self.keys[part],
            {goal: offsets[part] for goal, offsets in self.goals.items()},
        )


@dataclass(frozen=True)
class Positions:
    """What some windows hold at one layout. `rows` are read, and `values` makes steps of them."""

    offsets: np.ndarray  # (windows, positions), clamped
    real: np.ndarray  # (windows, positions), false for padding
    rows: np.ndarray  # (windows, positions), or several for each position if there are `shares`
    shape: tuple[int, ...]  # of the positions in the output
    shares: np.ndarray | None = None  # (windows, positions, rows): how much of each row's delta counts
    grippers: tuple[int, ...] = ()  # the columns that are no deltas

    def __getitem__(self, part: slice) -> "Positions":
        shares = None if self.shares is None else self.shares[part]
        return Positions(
            self.offsets[part], self.real[part], self.rows[part], self.shape, shares, self.grippers
        )

    def values(self, stored: np.ndarray) -> np.ndarray:
        """The values at the positions, (windows, positions, ...), from those that are stored at `rows`."""
        if self.shares is None:
            return stored
        deltas = stored.reshape(*self.shares.shape, -1)
        summed = np.einsum("wpr,wprc->wpc", self.shares, deltas)
        grippers = list(self.grippers)
        summed[..., grippers] = deltas[:, :, 0, grippers]
        return summed.reshape(*self.real.shape, *stored.shape[2:])

    def distinct(self, window: int) -> tuple[np.ndarray, np.ndarray]:
        """Where each of a window's frames first occurs, in time order, and each position's frame."""
        _, first, inverse = np.unique(self.offsets[window], return_index=True, return_inverse=True)
        return first, inverse


@dataclass(frozen=True)
class Layout:
    """The offsets of one output. `sized` ones stop at the window's size, the others at its range's end."""

    entries: tuple[int | Goal, ...]
    sized: tuple[bool, ...]
    shape: tuple[int, ...]
    short: tuple[str, ...] = ()  # its fields that lack a valid value at the end of some episode
    pace: Fraction = rates.OWN_RATE
    summed: bool = False  # it holds deltas at another rate, which a step adds up
    grippers: tuple[int, ...] = ()  # the columns of those that are no deltas

    @classmethod
    def parse(cls, value: Any, name: str, max_size: int) -> "Layout":
        """The layout that a user wrote as `offsets[name]`."""
        fault = f'offsets[{name!r}] must be a list of integers, Goals and "window", or a full grid: {value!r}'
        entries: list[int | Goal] = []
        sized: list[bool] = []
        try:
            grid = np.array(_as_lists(value), dtype=object)
            for item in grid.ravel():
                if item == WINDOW and grid.ndim <= 1:
                    entries += range(max_size)
                    sized += [True] * max_size
                else:
                    entries.append(item if isinstance(item, Goal) else operator.index(item))
                    sized.append(False)
        except TypeError:
            raise ValueError(fault) from None
        if not entries:
            raise ValueError(fault)
        shape = (len(entries),) if any(sized) else grid.shape
        return cls(tuple(entries), tuple(sized), shape)

    @cached_property
    def goals(self) -> dict[int, Goal]:
        """The goals, by their places among the entries."""
        return {place: entry for place, entry in enumerate(self.entries) if isinstance(entry, Goal)}

    @property
    def leaves_range(self) -> bool:
        return any(goal.within == "episode" for goal in self.goals.values())

    @property
    def depends_on_size(self) -> bool:
        return any(self.sized) or any(g.origin == "end" or g.farthest is None for g in self.goals.values())

    def certain_offsets(self, min_size: int) -> np.ndarray:
        """The offsets that every window asks for, whatever is drawn for it, sorted."""
        certain = {
            entry
            for entry, sized in zip(self.entries, self.sized)
            if not isinstance(entry, Goal) and (not sized or entry < min_size)
        }
        return np.array(sorted(certain), np.int64)

    def last_frames(self, bounds: Bounds, within: Within) -> np.ndarray:
        """Per range, the last frame that an offset can hold."""
        if self.short:
            return np.minimum(bounds.last_frames(within), bounds.last_valid[self.short])
        return bounds.last_frames(within)

    def describe(self) -> str:
        return json.dumps([self.shape, list(map(str, self.entries)), self.sized])

    def positions(self, windows: Windows, bounds: Bounds, pad: bool) -> Positions:
        """What these windows hold. Without `pad`, they must be of one size."""
        wanted = self._fixed
        shape = self.shape
        if self._only_window and not pad:
            wanted = wanted[: windows.sizes[0]]
            shape = wanted.shape
        if self.goals:
            wanted = np.tile(wanted, (len(windows.idx), 1))
            for place, goal in self.goals.items():
                wanted[:, place] = windows.goals[goal]

        latest = self._latest_offsets(windows, bounds)
        offsets = np.minimum(wanted, latest)
        real = wanted <= latest
        if not self._only_window:
            earliest = -windows.steps[:, None]
            offsets = np.maximum(offsets, earliest)
            real &= wanted >= earliest

        if self.pace != 1:
            rows, shares = self._resampled(offsets, windows, bounds)
            return Positions(offsets, real, rows, shape, shares, self.grippers)
        start_rows = windows.starts + bounds.row_shifts[windows.owners]
        return Positions(offsets, real, start_rows[:, None] + offsets, shape)

    def extent(self, max_size: int) -> tuple[int, int]:
        """The lowest and the highest frame that any window could ask for, counted from its start."""
        lowest = int(self._fixed.min())
        highest = int(self._fixed.max())
        for goal in self.goals.values():
            highest = max(highest, goal.origin_for(max_size) + max(goal.nearest, goal.farthest_for(max_size)))
        if self.pace == 1:
            return lowest, highest
        # The start was rounded to a frame, and a delta lasts until the next step.
        return math.floor(lowest * self.pace) - 1, math.ceil((highest + self.summed) * self.pace) + 1

    def reach(self, starts: np.ndarray, owners: np.ndarray, bounds: Bounds, max_size: int) -> np.ndarray:
        """The first and last row that each window could read, whatever is drawn for it."""
        lowest, highest = self.extent(max_size)
        earliest = bounds.firsts[owners]
        latest = bounds.last_frames("episode" if self.leaves_range else "range")[owners]
        # Offsets beyond the range repeat its last step, which begins this far from its last frame at most.
        last_step_frames = self.last_frames(bounds, "range")[owners] - (math.ceil(self.pace) - 1)
        firsts = np.minimum(starts + lowest, last_step_frames)
        frames = np.stack([firsts, starts + highest], axis=1).clip(earliest[:, None], latest[:, None])
        return frames + bounds.row_shifts[owners, None]

    @cached_property
    def _fixed(self) -> np.ndarray:
        """The entries, with 0 in the place of each goal."""
        return np.array([0 if isinstance(entry, Goal) else entry for entry in self.entries])

    @cached_property
    def _only_window(self) -> bool:
        return all(self.sized) and self.entries.count(0) == 1

    @cached_property
    def _within_episode(self) -> np.ndarray:
        return np.array([isinstance(entry, Goal) and entry.within == "episode" for entry in self.entries])

    def _ends(self, owners: np.ndarray, bounds: Bounds) -> np.ndarray:
        """For each window and entry, the last frame of the range or episode that it must stay in."""
        ends = bounds.lasts[owners, None]
        if self.leaves_range:
            return np.where(self._within_episode, bounds.episode_lasts[owners, None], ends)
        return ends

    def _latest_offsets(self, windows: Windows, bounds: Bounds) -> np.ndarray:
        """For each window and entry, the highest offset that is no padding."""

        def offsets_of(frames: np.ndarray) -> np.ndarray:
            firsts = bounds.firsts[windows.owners, None]
            return rates.last_step(frames - firsts, self.pace) - windows.steps[:, None]

        latest = windows.sizes[:, None] - 1
        if not self._only_window:
            latest = np.where(self.sized, latest, offsets_of(self._ends(windows.owners, bounds)))
        if self.short:
            latest = np.minimum(latest, offsets_of(bounds.last_valid[self.short][windows.owners, None]))
        return latest

    def _resampled(
        self, offsets: np.ndarray, windows: Windows, bounds: Bounds
    ) -> tuple[np.ndarray, np.ndarray | None]:
        """The rows to read for these offsets at another rate and, for deltas, the share of each."""
        owners = windows.owners
        ends = self._ends(owners, bounds)
        if self.short:
            ends = np.minimum(ends, bounds.last_valid[self.short][owners, None])
        firsts = bounds.firsts[owners, None]
        first_rows = firsts + bounds.row_shifts[owners, None]
        steps = windows.steps[:, None] + offsets
        if not self.summed:
            return first_rows + np.minimum(rates.nearest_frame(steps, self.pace), ends - firsts), None
        frames, shares = rates.frames_during(steps, ends - firsts, self.pace)
        return first_rows + frames.reshape(len(frames), math.prod(frames.shape[1:])), shares


def _as_lists(value: Any) -> Any:
    """Configuration containers as lists, with a mapping standing for a `Goal`."""
    if isinstance(value, Mapping):
        return Goal(**value)
    if isinstance(value, Iterable) and not isinstance(value, str):
        return [_as_lists(item) for item in value]
    return value
