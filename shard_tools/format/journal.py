"""The journal: rows that `ShardWriter` has added since the tables were written, a line for each episode.

Rewriting the tables for every episode would take ever longer. A line costs the same however many came before.
"""

import json
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from playshards.shard_tools.errors import MALFORMED, ShardError
from playshards.shard_tools.format.annotations import Annotations
from playshards.shard_tools.format.statistics import Moments
from playshards.shard_tools.format.tables import TABLES
from playshards.shard_tools.storage.store import Store, StoredFile


def journal_name(first_episode: int) -> str:
    return f"{TABLES}/journal-{first_episode:09d}.jsonl"


def journal_line(
    rows: Sequence[np.ndarray],
    moments: Mapping[str, Moments],
    sets: Mapping[str, Annotations],
    values: Mapping[str, Any],
) -> bytes:
    """`rows` are for the episodes table, the clips table and each index. `moments` cover the whole split."""
    sentences = {name: vars(found) for name, found in sets.items()}
    line = {"rows": rows, "statistics": {name: vars(found) for name, found in moments.items()}}
    line |= {key: dict(found) for key, found in (("sentences", sentences), ("values", values)) if found}
    return json.dumps(line, separators=(",", ":"), default=lambda array: array.tolist()).encode() + b"\n"


@dataclass(frozen=True)
class Journal:
    rows: list[np.ndarray]  # as in `journal_line`
    moments: dict[str, Moments]
    sentences: dict[str, list[dict[str, list]]]  # by set, the columns of each episode's annotations
    values: list[dict[str, Any]]  # of each episode

    @classmethod
    def read(cls, store: Store, file: StoredFile) -> "Journal":
        try:
            lines = list(map(json.loads, store.read_file(file).splitlines()))
            sentences = defaultdict(list)
            tables = zip(*(line["rows"] for line in lines), strict=True)
            rows = [np.array([row for part in parts for row in part], np.int64) for parts in tables]
            moments = {name: Moments(**value) for name, value in lines[-1]["statistics"].items()}
            for name, columns in (item for line in lines for item in line.get("sentences", {}).items()):
                sentences[name].append(columns)
            return cls(rows, moments, dict(sentences), [line.get("values", {}) for line in lines])
        except MALFORMED as error:
            raise ShardError(f"{store.where(file.name)} is not a readable journal ({error!r})") from None

    def extended(self, table: int, columns: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        pairs = zip(columns.items(), self.rows[table].T, strict=True)
        return {name: np.concatenate([column, more.astype(column.dtype)]) for (name, column), more in pairs}

    def with_sentences(self, name: str, found: Annotations) -> Annotations:
        """A set's table, followed by its sentences here."""
        columns = dict(vars(found))
        for key, column in columns.items():
            if more := [row for line in self.sentences.get(name, ()) for row in line[key]]:
                if isinstance(column, list):
                    columns[key] = column + more
                else:
                    columns[key] = np.r_[column, np.array(more, column.dtype)]
        return Annotations(**columns)

    def with_values(self, table: pa.Table) -> pa.Table:
        """The table of values, followed by a row for each episode here."""
        more = {name: [json.dumps(row.get(name)) for row in self.values] for name in table.column_names}
        return pa.concat_tables([table, pa.table(more, table.schema)])
