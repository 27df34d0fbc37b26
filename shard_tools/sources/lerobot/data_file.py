"""What a plan needs to know of one Parquet file: its fields, and each episode's rows, tasks and times."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa

from playshards.shard_tools.errors import ShardError
from playshards.shard_tools.fields import Field, fields_of
from playshards.shard_tools.format.conventions import sentence_names
from playshards.shard_tools.sources.lerobot.parquet_rows import Rows, as_array, holds_frames, open_parquet
from playshards.shard_tools.sources.tree import Tree
from playshards.shard_tools.sources.zip_format import Member

# GR00T keeps other annotations, such as "valid", among the tasks, and task_index may point at those.
_GROOT_SENTENCE = re.compile(r"annotation\..*(task_description|instruction)")


@dataclass(frozen=True)
class EpisodeRows:
    index: int | None  # None in a file of one episode, which its name identifies
    file: Member
    rows: range
    fields: tuple[Field, ...]
    columns: list[str]  # all that could be fields
    tasks: list[Any]  # sentences, or their indices among the tasks: one for the episode, or one for each step
    tasks_from: str  # their column
    timestamps: np.ndarray | None  # None for the usual ones, a frame apart from 0
    texts: dict[str, str]  # the columns of text that does not change in the episode
    unread: list[str]  # the columns that are neither such text nor fields
    fault: ShardError | None = None


def survey(
    tree: Tree, member: Member, shared: bool, fps: float, wanted: Sequence[str] | None, sentences: str | None
) -> list[EpisodeRows]:
    """The episodes in a file. Fields have the dtype and shape of its first row, whatever was declared."""
    where, episodes = tree.where(member.name), []
    with open_parquet(tree, member) as file:
        schema, count = file.schema_arrow, file.metadata.num_rows
        usable = [column.name for column in schema if holds_frames(column.type)]
        if not count:
            raise ShardError(f"{where} has no rows")
        if shared and "episode_index" not in usable:
            raise ShardError(f"{where} lacks the column 'episode_index'")
        texts = [column.name for column in schema if column.type in (pa.string(), pa.large_string())]
        source = _sentence_column(usable, texts, sentences)
        numbers = [name for name in ("episode_index", "timestamp", source) if name in usable]
        table = file.read(list(dict.fromkeys(numbers + texts)), use_threads=False)
        indices = _one_number_a_row(table, "episode_index", where, empty=-1) if shared else np.zeros(count)
        chosen, fields = [name for name in usable if not wanted or name in wanted], tuple[Field, ...]()
        for first, stop in pairwise([0, *(np.flatnonzero(np.diff(indices)) + 1).tolist(), count]):
            own, fault = table.slice(first, stop - first), None
            tasks: list[Any] = []
            seconds = None
            try:
                if chosen and not fields:
                    fields = tuple(fields_of(next(Rows(file, chosen, where).read(first, first + 1)), where))
                if source in texts:
                    tasks = [text or "" for text in own[source].to_pylist()]
                elif source:
                    tasks = _one_number_a_row(own, source, where).tolist()
                if "timestamp" in numbers:
                    seconds = _one_number_a_row(own, "timestamp", where).astype(np.float64)
                    seconds = None if np.abs(seconds - np.arange(len(own)) / fps).max() < 1e-4 else seconds
            except ShardError as error:
                fault = error
            distinct = {name: own[name].unique().to_pylist() for name in texts}
            steady = {name: found[0] for name, found in distinct.items() if len(found) == 1}
            unread = [name for name in schema.names if name not in (*usable, *steady, source)]
            index, tasks = (
                int(indices[first]) if shared else None,
                tasks if len(set(tasks)) > 1 else tasks[:1],
            )
            episodes.append(EpisodeRows(
                index, member, range(first, stop), fields, usable,
                tasks, source, seconds, steady, unread, fault,
            ))  # fmt: skip
    return episodes


def _sentence_column(numbers: Collection[str], texts: Collection[str], chosen: str | None) -> str:
    annotations = sorted(filter(_GROOT_SENTENCE.fullmatch, numbers), key=lambda name: "coarse" in name)
    candidates = (chosen, *annotations, "task_index", *sentence_names(texts))
    return next((name for name in candidates if name and name in (*numbers, *texts)), "")


def _one_number_a_row(table: pa.Table, name: str, where: str, empty: int | None = None) -> np.ndarray:
    """Some recorders put each number in a list of its own."""
    column = table[name].combine_chunks()
    if empty is not None and pa.types.is_signed_integer(column.type):
        column = column.fill_null(empty)
    values = None if pa.types.is_struct(column.type) else as_array(column, f"{where}: column {name!r}")
    if values is None or values.size != len(values):
        raise ShardError(f"{where}: column {name!r} must have one number in each row")
    return values.ravel()
