"""What a source says of each episode, such as its success or its goal: a table with a JSON text per cell."""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow as pa

from playshards.shard_tools.errors import ShardError
from playshards.shard_tools.format.tables import Files, add_table
from playshards.shard_tools.storage.store import StoredFile

EpisodeValues = Mapping[str, Sequence[Any] | np.ndarray]


def add_episode_values(files: Files, values: EpisodeValues, episodes: int) -> StoredFile | None:
    """Serialise a value per episode under each name into `files`. None stands for a value that is absent."""
    columns = {}
    for name, cells in sorted(values.items()):
        if len(cells) != episodes:
            raise ShardError(f"{name!r} has {len(cells):,} values for {episodes:,} episodes")
        try:
            columns[name] = pa.array([json.dumps(cell, default=lambda x: x.tolist()) for cell in cells])
        except (AttributeError, TypeError, ValueError):
            raise ShardError(f"the values of {name!r} must be numbers, text, lists or dicts") from None
    if not columns:
        return None
    return add_table(files, "values", columns)


def values_of(table: pa.Table, episodes: int) -> dict[str, np.ndarray]:
    """Episodes past the table's end, which only the journal has, have no values."""
    absent = [None] * (episodes - len(table))
    return {name: _array([*map(json.loads, table[name].to_pylist()), *absent]) for name in table.column_names}


def _array(cells: list[Any]) -> np.ndarray:
    """Numbers of one shape as an array of numbers, and anything else as an array of objects."""
    if not isinstance(cells[0], str):  # NumPy would pad every text to the longest
        with suppress(ValueError):
            if (numbers := np.array(cells)).dtype.kind in "biuf":
                return numbers
    return np.fromiter(cells, object, len(cells))
