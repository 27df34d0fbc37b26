"""The frames that must not be trained on, and the table that lists them."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from playshards.shard_tools import ranges
from playshards.shard_tools.errors import ShardError
from playshards.shard_tools.format.tables import Files, add_table, read_table
from playshards.shard_tools.storage.store import Store, StoredFile

BLANK_CAMERA = "black: for the whole episode"  # the cause by which mixtures know a camera that they can mask


class Exclusion(NamedTuple):
    """Frames that no window may hold.

    Attributes:
        field: The field that is at fault, or None for all. Windows that do not read it are kept.
        first: The id of the first frame.
        last: The id of the last frame, which is excluded too.
        cause: Why, in words for whoever lists the exclusions later.

    Example:
        exclude("shards/training", [Exclusion("rgb_static", 1000, 1004, "a hand covers the camera")])
    """

    field: str | None
    first: int
    last: int
    cause: str = ""

    @property
    def span(self) -> np.ndarray:
        """Its frames, as ranges with one row."""
        return ranges.as_ranges([self.first, self.last])

    def over(self, spans: np.ndarray) -> list["Exclusion"]:
        """The same exclusion of each of these ranges of frames."""
        return [self._replace(first=first, last=last) for first, last in spans.tolist()]


def moved(exclusions: Iterable[Exclusion], episodes: np.ndarray, places: np.ndarray) -> list[Exclusion]:
    """The parts of the exclusions within these episodes, once each episode lies at its row of `places`."""
    order = np.argsort(episodes[:, 0])
    episodes = episodes[order]
    shifts = places[order, 0] - episodes[:, 0]
    found = []
    for row in exclusions:
        parts = ranges.intersect(row.span, episodes)
        holders = np.searchsorted(episodes[:, 0], parts[:, :1], side="right") - 1
        found += row.over(ranges.union(parts + shifts[holders]))
    return found


def add_exclusions(files: Files, exclusions: Sequence[Exclusion]) -> StoredFile | None:
    """Serialise the table into `files`, and return its manifest entry. None if there is nothing to list."""
    if not exclusions:
        return None
    rows = sorted(set(exclusions), key=lambda row: (row.first, row.last, row.field or "", row.cause))
    columns = {
        "field": [row.field or "" for row in rows],
        "first": [row.first for row in rows],
        "last": [row.last for row in rows],
        "cause": [row.cause for row in rows],
    }
    return add_table(files, "exclusions", columns)


def read_exclusions(store: Store, file: StoredFile) -> list[Exclusion]:
    table = read_table(store, file)
    if table.column_names != list(Exclusion._fields):
        raise ShardError(f"{store.where(file.name)} is not a table of exclusions")
    rows = zip(*table.to_pydict().values())
    return [Exclusion(field or None, first, last, cause) for field, first, last, cause in rows]
