"""The numbers by which users know a split's episodes.

In shards, an episode's number is its row. A source keeps its own numbers, although the cache may hold only
some of its episodes.
"""

from collections.abc import Iterable

import numpy as np

from playshards.shard_tools import ranges
from playshards.shard_tools.conversion.cache import is_cached
from playshards.shard_tools.errors import ShardError, listed
from playshards.shard_tools.format.split import Split


class EpisodeNumbers:
    def __init__(self, split: Split) -> None:
        self._where = split.store.where("")
        self._numbers = np.arange(len(split.episodes))
        self._indices = split.episode_values.get("episode_index")
        if is_cached(split.store.location):
            if self._indices is not None and "lerobot" in split.metadata:
                self._numbers = self._indices
            else:
                self._numbers = np.array(split.manifest.choices.get("episodes", self._numbers))

    def __getitem__(self, row: int) -> int:
        return int(self._numbers[row])

    def has_any(self, numbers: list[int]) -> bool:
        return bool(np.isin(numbers, self._numbers).any())

    def name(self, row: int) -> str:
        """Such as "episode 3". LeRobot's own number is added where it is another."""
        number = self[row]
        if self._indices is None or str(self._indices[row]) in (str(number), "None"):
            return f"episode {number}"
        return f"episode {number} (episode_index {self._indices[row]})"

    def rows(self, numbers: Iterable[int]) -> list[int]:
        rows = {number: row for row, number in enumerate(self._numbers.tolist())}
        try:
            return [rows[number] for number in numbers]
        except KeyError as absent:
            runs = ranges.runs(np.sort(self._numbers)).tolist()
            present = listed(f"{first} to {last}" if first < last else first for first, last in runs)
            raise ShardError(
                f"{self._where} has no episode {absent}. It has the episodes {present}"
            ) from None
