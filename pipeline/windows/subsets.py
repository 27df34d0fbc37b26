"""Choosing part of a split at load time, by cutting or dropping its ranges before windows are counted."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from playshards.pipeline import draws
from playshards.shard_tools import ranges
from playshards.shard_tools.errors import ShardError, listed
from playshards.shard_tools.format.annotations import Annotations
from playshards.shard_tools.format.split import Split


@dataclass(frozen=True)
class Subset:
    tasks: Sequence[str] | None
    scenes: Sequence[str] | None
    frames: ArrayLike | None
    fraction: float
    unannotated: bool
    episodes: np.ndarray  # the ranges of the episodes that were chosen

    def __post_init__(self) -> None:
        if not 0 < self.fraction <= 1:
            raise ValueError(f"fraction={self.fraction} must be above 0 and at most 1")

    @property
    def needs_annotations(self) -> bool:
        return self.tasks is not None or self.unannotated

    def annotation_rows(self, split: Split, annotations: Annotations) -> np.ndarray:
        """The annotations to keep. They stay whole, and keep their numbers and so their sentences."""
        if self.unannotated:
            raise ValueError('unannotated=True needs key="vis"')
        keep = self._of_tasks(annotations)
        if len(self.episodes) < len(split.episodes):
            keep &= ranges.covered(annotations.ranges, self.episodes)
        for region in self._regions(split):
            keep &= ranges.covered(annotations.ranges, region)
        rows = np.flatnonzero(keep)
        # The same order for every fraction, so a smaller one is part of a larger one.
        places = np.arange(len(rows))[: max(1, round(self.fraction * len(rows)))]
        return np.sort(rows[draws.permuted(draws.key_of("fraction"), len(rows), places)])

    def episode_ranges(self, split: Split, annotations: Annotations | None, span: int) -> np.ndarray:
        """The stretches of episodes to keep. `span` is the length of a range that has no window yet."""
        kept = self.episodes
        for region in self._regions(split):
            kept = ranges.intersect(kept, ranges.union(region))
        if annotations and self.tasks is not None:
            kept = ranges.intersect(kept, ranges.union(annotations.ranges[self._of_tasks(annotations)]))
        if annotations and self.unannotated:
            kept = ranges.subtract(kept, annotations.ranges)
        if self.fraction < 1:
            # Episodes are few and long, so each gives its share from its beginning.
            counts = np.maximum(0, ranges.lengths(kept) - span)
            shares = np.diff(np.round(self.fraction * np.cumsum(counts)).astype(np.int64), prepend=0)
            kept = np.stack([kept[:, 0], kept[:, 0] + span + shares - 1], axis=1)[shares > 0]
        return kept

    def _of_tasks(self, annotations: Annotations) -> np.ndarray:
        if self.tasks is None:
            return np.ones(len(annotations.tasks), bool)
        wanted = set(_known(self.tasks, sorted(set(annotations.tasks)), "task"))
        return np.array([task in wanted for task in annotations.tasks], bool)

    def _regions(self, split: Split) -> list[np.ndarray]:
        regions = []
        if self.scenes is not None:
            names = _known(self.scenes, list(split.scenes), "scene")
            regions.append(ranges.as_ranges([split.scenes[name] for name in names]))
        if self.frames is not None:
            regions.append(ranges.parse_ranges(self.frames, "frames"))
        return regions


def _known(wanted: Sequence[str], present: list[str], kind: str) -> list[str]:
    names = [wanted] if isinstance(wanted, str) else list(wanted)
    if unknown := [repr(name) for name in names if name not in present]:
        raise ShardError(f"the split has no {kind} {listed(unknown)}. It has: {listed(present)}")
    return names
