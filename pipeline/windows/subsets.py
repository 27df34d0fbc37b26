"""Choosing part of a split at load time: whole episodes first, and then the ranges that windows lie in."""

import operator
import warnings
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from playshards.pipeline import draws
from playshards.pipeline.arguments import whole_numbers
from playshards.shard_tools import ranges
from playshards.shard_tools.errors import ShardError, listed
from playshards.shard_tools.format.annotations import Annotations
from playshards.shard_tools.format.split import Split


class _Catalogue:
    """What the episodes of one split share. The annotations are read only if a predicate asks for them."""

    def __init__(self, split: Split, lang_folder: str) -> None:
        self.split, self._lang_folder = split, lang_folder

    @cached_property
    def annotations(self) -> Annotations:
        return self.split.annotations(self._lang_folder)

    @cached_property
    def _by_first_frame(self) -> tuple[np.ndarray, np.ndarray]:
        order = np.argsort(self.annotations.ranges[:, 0], kind="stable")
        return order, self.annotations.ranges[order, 0]

    def rows_within(self, first: int, last: int) -> list[int]:
        order, firsts = self._by_first_frame
        return order[slice(*np.searchsorted(firsts, [first, last + 1]))].tolist()


@dataclass(frozen=True)
class Episode:
    """What a predicate given as `WindowDataset(..., episodes=predicate)` is asked about.

    Attributes:
        number: Its row in `split.episodes`, from 0.
        first: Its first frame id.
        last: Its last frame id. `len(episode)` is the number of frames.
        values: What the source recorded once per episode, by name, such as a success flag.
        sentences: The sentences of its annotations in `lang_folder`, in time order.
        tasks: The tasks of those annotations.
        catalogue: Where it looks these up. The dataset makes episodes, so you never need it.

    Example:
        >>> WindowDataset(folder, episodes=lambda e: e.read("reward").sum() > 0 and len(e) < 500)
    """

    number: int
    first: int
    last: int
    catalogue: _Catalogue = field(repr=False)

    def __len__(self) -> int:
        return self.last - self.first + 1

    @property
    def values(self) -> dict[str, Any]:
        return {name: column[self.number] for name, column in self.catalogue.split.episode_values.items()}

    @property
    def sentences(self) -> list[str]:
        texts = self.catalogue.annotations.texts
        return [texts[row] for row in self.catalogue.rows_within(self.first, self.last)]

    @property
    def tasks(self) -> list[str]:
        tasks = self.catalogue.annotations.tasks
        return [tasks[row] for row in self.catalogue.rows_within(self.first, self.last)]

    def read(self, name: str) -> np.ndarray:
        """A field's stored values, with a row for each frame that has one.

        Raises:
            ShardError: The split has no such field, or does not hold all of the episode's frames.
        """
        split = self.catalogue.split
        return split.read(name, np.arange(self.first, self.last + 1 - split.field(name).short))


EpisodeChoice = Iterable[int] | Callable[[Episode], Any]


def chosen_episodes(split: Split, choice: EpisodeChoice | None, lang_folder: str) -> np.ndarray:
    """Whether each episode is chosen."""
    count = len(split.episodes)
    if choice is None:
        return np.ones(count, bool)
    if callable(choice):
        catalogue = _Catalogue(split, lang_folder)
        episodes = (Episode(n, a, b, catalogue) for n, (a, b) in enumerate(split.episodes.tolist()))
        return np.array([_answer(choice, episode) for episode in episodes], bool)
    numbers = whole_numbers("episodes", choice, "episode numbers, or a function of an episode")
    if len(unknown := numbers[(numbers < 0) | (numbers >= count)]):
        raise ShardError(f"{split.store.where('')} has no episode {listed(unknown)}. It has 0 to {count - 1}")
    return np.isin(np.arange(count), numbers)


def _answer(predicate: Callable[[Episode], Any], episode: Episode) -> bool:
    try:
        answer = predicate(episode)
    except KeyError as error:
        raise ShardError(
            f"the predicate looked for {error} in episode {episode.number}, "
            f"whose values are: {listed(episode.values)}. For a field, use episode.read(name)"
        ) from error
    return bool(answer)


def held_out_episodes(split: Split, share: float, seed: int) -> np.ndarray:
    """Whether each episode is held out. Each draws its own lot, so new episodes move few of the others."""
    count = len(split.episodes)
    if not 0 < share < 1:
        raise ValueError(f"holdout={share!r} must be a share of the episodes, from 0 to below 1")
    if count < 2:
        raise ShardError(f"holdout needs two or more episodes, but {split.store.where('')} has {count}")
    lots = draws.mix(draws.key_of("holdout", operator.index(seed)), split.episodes[:, 0])
    return np.isin(np.arange(count), np.argsort(lots)[: min(max(1, round(share * count)), count - 1)])


@dataclass(frozen=True)
class Subset:
    tasks: Sequence[str] | None
    scenes: Sequence[str] | None
    frames: ArrayLike | None
    fraction: float
    unannotated: bool
    episodes: np.ndarray  # the ranges of the episodes that were chosen
    trim: bool = False  # `frames` cuts annotations too

    def __post_init__(self) -> None:
        if not 0 < self.fraction <= 1:
            raise ValueError(f"fraction={self.fraction} must be above 0 and at most 1")
        if self.trim and self.frames is None:
            raise ValueError("trim=True needs frames=, the ranges to keep")

    @property
    def needs_annotations(self) -> bool:
        return self.tasks is not None or self.unannotated

    def annotation_ranges(self, split: Split, annotations: Annotations) -> tuple[np.ndarray, np.ndarray]:
        """The ranges to keep, and the annotation of each, which gives it its sentence."""
        if self.unannotated:
            raise ValueError('unannotated=True needs key="vis"')
        keep = self._of_tasks(annotations)
        if len(self.episodes) < len(split.episodes):
            keep &= ranges.covered(annotations.ranges, self.episodes)
        regions = self._regions(split)
        cut = ranges.union(regions.pop()) if self.trim else None
        for region in regions:
            keep &= ranges.covered(annotations.ranges, region)
        rows = np.flatnonzero(keep)
        # The same order for every fraction, so a smaller one is part of a larger one.
        places = np.arange(len(rows))[: max(1, round(self.fraction * len(rows)))]
        rows = np.sort(rows[draws.permuted(draws.key_of("fraction"), len(rows), places)])
        spans = annotations.ranges[rows]
        if cut is None:
            self._warn_of_cut_episodes(split, annotations)
            return spans, rows
        pieces = cut[:, 0].searchsorted(spans[:, 1], "right") - cut[:, 1].searchsorted(spans[:, 0])
        return ranges.intersect(spans, cut), np.repeat(rows, pieces)

    def _warn_of_cut_episodes(self, split: Split, annotations: Annotations) -> None:
        if self.frames is not None:
            region = ranges.union(self._regions(split)[-1])
            spanned = self.episodes[ranges.covered(self.episodes, annotations.ranges)]
            if len(ranges.intersect(spanned[~ranges.covered(spanned, region)], region)):
                warnings.warn(
                    "frames= cuts episodes that one sentence spans, which leaves them out whole. To keep "
                    "the rest of them, give trim=True",
                    stacklevel=5,
                )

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
        tasks = set(annotations.tasks)
        known = [*sorted(tasks), *sorted(set(annotations.texts) - tasks)]
        wanted = set(_known(self.tasks, known, "task"))
        sentences = wanted - tasks  # a task's name never stands for another task's sentence
        pairs = zip(annotations.tasks, annotations.texts)
        return np.array([task in wanted or text in sentences for task, text in pairs], bool)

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
