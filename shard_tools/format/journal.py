"""The journal: rows that `ShardWriter` has added since the tables were written, a line for each episode.

Rewriting the tables for every episode would take ever longer. A line costs the same however many came before.
"""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from playshards.shard_tools.errors import ShardError
from playshards.shard_tools.format.statistics import Moments
from playshards.shard_tools.format.tables import TABLES
from playshards.shard_tools.storage.store import Store, StoredFile


def journal_name(first_episode: int) -> str:
    return f"{TABLES}/journal-{first_episode:09d}.jsonl"


def journal_line(rows: Sequence[np.ndarray], moments: Mapping[str, Moments]) -> bytes:
    """`rows` are for the episodes table, the clips table and each index. `moments` cover the whole split."""
    line = {"rows": [table.tolist() for table in rows], "statistics": moments}
    return json.dumps(line, separators=(",", ":"), default=vars).encode() + b"\n"


@dataclass(frozen=True)
class Journal:
    rows: list[np.ndarray]  # as in `journal_line`
    moments: dict[str, Moments]

    @classmethod
    def read(cls, store: Store, file: StoredFile) -> "Journal":
        try:
            lines = list(map(json.loads, store.read_file(file).splitlines()))
            tables = zip(*(line["rows"] for line in lines), strict=True)
            rows = [np.array([row for part in parts for row in part], np.int64) for parts in tables]
            return cls(rows, {name: Moments(**value) for name, value in lines[-1]["statistics"].items()})
        except (ValueError, KeyError, TypeError, IndexError, RecursionError, OverflowError) as error:
            raise ShardError(f"{store.where(file.name)} is not a readable journal ({error!r})") from None

    def extended(self, table: int, columns: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        pairs = zip(columns.items(), self.rows[table].T, strict=True)
        return {name: np.concatenate([column, more.astype(column.dtype)]) for (name, column), more in pairs}
