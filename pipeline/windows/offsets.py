"""Which frames each output of a window holds. Pure arithmetic.

Every output is a list of offsets from the window's start, clamped to a limit, with a mask for those that
were not clamped. The classic window, `"window"`, is the offsets 0 .. max-1, limited by its size.
"""

import json
import operator
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import numpy as np

from playshards.pipeline import draws

WINDOW = "window"


@dataclass(frozen=True)
class Goal:
    """An offset drawn for each window, for use in `offsets`: `origin + w`.

    Equal goals give the same frame in every field of a window. A goal is never padding.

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
    within: Literal["episode", "range"] = "episode"

    def __post_init__(self) -> None:
        if self.nearest < 0 or (self.farthest is not None and self.farthest < self.nearest):
            raise ValueError(f"{self} needs 0 <= nearest <= farthest")
        if not 0 < self.decay <= 1:
            raise ValueError(f"{self} needs a decay above 0 and at most 1")
        if self.within not in ("episode", "range") or (
            self.origin != "end" and operator.index(self.origin) < 0
        ):
            raise ValueError(f'{self} needs within="episode" or "range", and an origin of "end" or from 0')

    def __str__(self) -> str:
        return f"Goal({self.nearest}, {self.farthest}, {float(self.decay)}, {self.origin}, {self.within})"

    def reach(self, max_size: int) -> int:
        farthest = max(self.nearest, max_size if self.farthest is None else self.farthest)
        return (max_size - 1 if self.origin == "end" else self.origin) + farthest

    def offsets(self, windows: "Windows") -> np.ndarray:
        fraction = draws.uniform(draws.mix(windows.goal_keys, draws.label(str(self))))
        farthest = windows.caps if self.farthest is None else self.farthest
        choices = np.maximum(1, farthest - self.nearest + 1)
        if self.decay == 1:
            steps = fraction * choices
        else:
            steps = np.log1p(-fraction * (1 - self.decay**choices)) / np.log(self.decay)
        origin = windows.sizes - 1 if self.origin == "end" else self.origin
        return origin + self.nearest + np.minimum(steps, choices - 1).astype(np.int64)


@dataclass(frozen=True)
class Bounds:
    """Per range: its frames, its episode's last frame, and what to add to a frame id to get its row."""

    firsts: np.ndarray
    lasts: np.ndarray
    episode_lasts: np.ndarray
    row_shifts: np.ndarray


@dataclass(frozen=True)
class Windows:
    """Some windows with everything about them decided."""

    idx: np.ndarray
    starts: np.ndarray
    owners: np.ndarray
    caps: np.ndarray
    sizes: np.ndarray
    keys: np.ndarray  # seed the transforms
    goal_keys: np.ndarray

    def __getitem__(self, part: slice) -> "Windows":
        return Windows(*(values[part] for values in vars(self).values()))


@dataclass(frozen=True)
class Positions:
    offsets: np.ndarray  # (windows, positions), clamped
    real: np.ndarray
    rows: np.ndarray
    shape: tuple[int, ...]  # of the positions in the output

    def __getitem__(self, part: slice) -> "Positions":
        return Positions(self.offsets[part], self.real[part], self.rows[part], self.shape)

    def distinct(self, window: int) -> tuple[np.ndarray, np.ndarray]:
        """Where each of a window's frames first occurs, in time order, and each position's frame."""
        _, first, inverse = np.unique(self.offsets[window], return_index=True, return_inverse=True)
        return first, inverse


def _plain(value: Any) -> Any:
    """Configuration containers as lists, with a mapping standing for a `Goal`."""
    if isinstance(value, Mapping):
        return Goal(**value)
    return (
        [_plain(item) for item in value]
        if isinstance(value, Iterable) and not isinstance(value, str)
        else value
    )


@dataclass(frozen=True)
class Layout:
    """The offsets of one output. `sized` ones stop at the window's size, the others at its range."""

    entries: tuple[int | Goal, ...]
    sized: tuple[bool, ...]
    shape: tuple[int, ...]
    short: bool = False  # the field has no value for an episode's last frame

    @classmethod
    def parse(cls, value: Any, name: str, max_size: int) -> "Layout":
        entries: list[int | Goal] = []
        sized: list[bool] = []
        try:
            grid = np.array(_plain(value), dtype=object)
            for item in grid.ravel():
                whole = item == WINDOW and grid.ndim <= 1
                entries += (
                    range(max_size) if whole else [item if isinstance(item, Goal) else operator.index(item)]
                )
                sized += [whole] * (len(entries) - len(sized))
        except TypeError:
            entries = []
        if not entries:
            raise ValueError(
                f'offsets[{name!r}] must be a list of integers, Goals and "window", or a full grid: {value!r}'
            )
        return cls(tuple(entries), tuple(sized), (len(entries),) if any(sized) else grid.shape)

    @cached_property
    def goals(self) -> dict[int, Goal]:
        return {column: entry for column, entry in enumerate(self.entries) if isinstance(entry, Goal)}

    @property
    def leaves_range(self) -> bool:
        return any(goal.within == "episode" for goal in self.goals.values())

    @cached_property
    def _fixed(self) -> np.ndarray:
        return np.array([0 if isinstance(entry, Goal) else entry for entry in self.entries])

    @cached_property
    def _only_window(self) -> bool:
        return all(self.sized) and self.entries.count(0) == 1

    def describe(self) -> str:
        return json.dumps([self.shape, list(map(str, self.entries)), self.sized])

    def positions(self, windows: Windows, bounds: Bounds, pad: bool) -> Positions:
        """Without `pad`, the windows must be of one size."""
        owners, starts, shape = windows.owners, windows.starts, self.shape
        wanted, limits = self._fixed, windows.sizes[:, None] - 1
        if not self._only_window:
            limits = np.where(self.sized, limits, (bounds.lasts[owners] - starts)[:, None])
        elif not pad:
            wanted = wanted[: windows.sizes[0]]
            shape = wanted.shape
        if self.goals:
            wanted = np.tile(wanted, (len(starts), 1))
        for column, goal in self.goals.items():
            if goal.within == "episode":
                limits[:, column] = bounds.episode_lasts[owners] - starts
            wanted[:, column] = np.minimum(goal.offsets(windows), limits[:, column])
        if self.short:
            limits = np.minimum(limits, (bounds.episode_lasts[owners] - starts - 1)[:, None])
        offsets, real = np.minimum(wanted, limits), wanted <= limits
        if self.short or not self._only_window:
            earliest = (bounds.firsts[owners] - starts)[:, None]
            offsets, real = np.maximum(offsets, earliest), real & (wanted >= earliest)
        return Positions(offsets, real, offsets + (starts + bounds.row_shifts[owners])[:, None], shape)

    def extent(self, max_size: int) -> tuple[int, int]:
        """The lowest and highest offset that any window could ask for."""
        reaches = [goal.reach(max_size) for goal in self.goals.values()]
        return int(self._fixed.min()), max([int(self._fixed.max()), *reaches])

    def reach(self, starts: np.ndarray, owners: np.ndarray, bounds: Bounds, max_size: int) -> np.ndarray:
        """The first and last row that each window could read, whatever is drawn for it."""
        limits = (bounds.episode_lasts if self.leaves_range else bounds.lasts)[owners]
        lowest, highest = self.extent(max_size)
        ids = np.stack(
            [np.minimum(starts + lowest, bounds.lasts[owners] - self.short), starts + highest], axis=1
        )
        return np.clip(ids, bounds.firsts[owners, None], limits[:, None]) + bounds.row_shifts[owners, None]
