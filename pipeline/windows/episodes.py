"""Choosing whole episodes at load time: by number, by a predicate, or as one side of a holdout."""

import operator
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from playshards.pipeline import draws
from playshards.pipeline.arguments import whole_numbers
from playshards.shard_tools.errors import ShardError, listed
from playshards.shard_tools.format.annotations import Annotations
from playshards.shard_tools.format.split import Split

_GOLDEN_TURN = np.uint64(0x9E3779B97F4A7C15)  # the golden ratio's share of 2**64


class _Catalogue:
    """What the episodes of one split share. The annotations are read only if a predicate asks for them."""

    def __init__(self, split: Split, lang_folder: str) -> None:
        self.split = split
        self._lang_folder = lang_folder

    @cached_property
    def annotations(self) -> Annotations:
        return self.split.annotations(self._lang_folder)

    @cached_property
    def _by_first_frame(self) -> tuple[np.ndarray, np.ndarray]:
        order = np.argsort(self.annotations.ranges[:, 0], kind="stable")
        return order, self.annotations.ranges[order, 0]

    def rows_within(self, first: int, last: int) -> list[int]:
        """The annotations that begin at one of these frames, in time order."""
        order, firsts = self._by_first_frame
        begin, end = np.searchsorted(firsts, [first, last + 1])
        return order[begin:end].tolist()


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
        """A field's stored values, with a row for each frame that has a valid one.

        Raises:
            ShardError: The split has no such field, or does not hold all of the episode's frames.
        """
        split = self.catalogue.split
        return split.read(name, np.arange(self.first, split.last_valid(name)[self.number] + 1))


EpisodeChoice = Iterable[int] | Callable[[Episode], Any]


def chosen_episodes(split: Split, choice: EpisodeChoice | None, lang_folder: str) -> np.ndarray:
    """Whether each episode is chosen."""
    count = len(split.episodes)
    if choice is None:
        return np.ones(count, bool)
    if callable(choice):
        catalogue = _Catalogue(split, lang_folder)
        answers = [
            _answer(choice, Episode(number, first, last, catalogue))
            for number, (first, last) in enumerate(split.episodes.tolist())
        ]
        return np.array(answers, bool)
    numbers = whole_numbers("episodes", choice, "episode numbers, or a function of an episode")
    unknown = numbers[(numbers < 0) | (numbers >= count)]
    if len(unknown):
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
    """Whether each episode is held out. No episode that is added later changes the side of another.

    Of the split's original episodes, exactly the share is held out, and at least one is on each side.
    """
    count = len(split.episodes)
    if not 0 < share < 1:
        raise ValueError(f"holdout={share!r} must be a share of the episodes, from 0 to below 1")
    if count < 2:
        raise ShardError(f"holdout needs two or more episodes, but {split.store.where('')} has {count}")
    key = draws.key_of("holdout", operator.index(seed))

    # Turning a wheel by the golden ratio keeps any run of added episodes close to the share.
    turns = np.arange(count, dtype=np.uint64) * _GOLDEN_TURN + np.uint64(key)
    held_out = draws.uniform(turns) < share

    original = min(count, max(2, split.meaning.original_episodes))
    wanted = min(max(1, round(share * original)), original - 1)
    lots = draws.mix(key, split.episodes[:original, 0])
    held_out[:original] = False
    held_out[np.argsort(lots)[:wanted]] = True
    return held_out
