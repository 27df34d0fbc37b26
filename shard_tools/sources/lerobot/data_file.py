"""What a plan needs to know of one Parquet file: its fields, and each episode's rows, tasks and times."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import pyarrow as pa

from playshards.shard_tools.errors import ShardError
from playshards.shard_tools.fields import Field, fields_of
from playshards.shard_tools.sources.lerobot.description import Description
from playshards.shard_tools.sources.lerobot.parquet_rows import Rows, as_array, holds_frames, open_parquet
from playshards.shard_tools.sources.tree import Tree
from playshards.shard_tools.sources.zip_format import Member


@dataclass(frozen=True)
class EpisodeRows:
    index: int | None  # None in a file of one episode, which its name identifies
    file: Member
    rows: range
    fields: tuple[Field, ...]
    columns: list[str]  # all that could be fields
    task_indices: list[int]  # one for the episode, or one for each step
    timestamps: np.ndarray | None  # None for the usual ones, a frame apart from 0
    texts: dict[str, str]  # the columns of text that does not change in the episode
    unread: list[str]  # the columns that are neither such text nor fields, or are declared but absent


def survey(
    tree: Tree, member: Member, description: Description, wanted: Sequence[str] | None
) -> list[EpisodeRows]:
    """The episodes in a file. Fields have the dtype and shape of its first row, whatever was declared."""
    where = tree.where(member.name)
    with open_parquet(tree, member) as file:
        schema, count = file.schema_arrow, file.metadata.num_rows
        if not count:
            raise ShardError(f"{where} has no rows")
        if description.shared_files and "episode_index" not in schema.names:
            raise ShardError(f"{where} lacks the column 'episode_index'")
        usable = [column.name for column in schema if holds_frames(column.type)]
        texts = [column.name for column in schema if column.type in (pa.string(), pa.large_string())]
        numbers = [name for name in ("episode_index", "task_index", "timestamp") if name in usable]
        table = file.read(numbers + texts, use_threads=False)
        chosen = [name for name in usable if not wanted or name in wanted]
        fields = tuple(fields_of(next(Rows(file, chosen, where).read(0, 1)), where)) if chosen else ()
    columns = {name: one_number_a_row(table[name], f"{where}: column {name!r}") for name in numbers}
    cuts = np.flatnonzero(np.diff(columns["episode_index"] if description.shared_files else [0])) + 1
    declared = [name for name, feature in description.features.items() if feature["dtype"] != "video"]
    others = {*schema.names, *declared} - set(usable)
    episodes = []
    for first, stop in pairwise([0, *cuts.tolist(), count]):
        own = {name: column[first:stop] for name, column in columns.items()}
        tasks, seconds = own.get("task_index", np.empty(0, int)), own.get("timestamp")
        if seconds is not None and np.abs(seconds * description.fps - np.arange(stop - first)).max() < 0.1:
            seconds = None
        distinct = {name: table[name][first:stop].unique().to_pylist() for name in texts}
        steady = {name: found[0] for name, found in distinct.items() if len(found) == 1}
        episodes.append(
            EpisodeRows(
                int(own["episode_index"][0]) if description.shared_files else None,
                member,
                range(first, stop),
                fields,
                usable,
                (tasks if np.diff(tasks).any() else tasks[:1]).tolist(),
                seconds if seconds is None else seconds.astype(np.float64),
                steady,
                [name for name in others if name not in steady],
            )
        )
    return episodes


def one_number_a_row(column: pa.ChunkedArray, where: str) -> np.ndarray:
    """Some recorders put each number in a list of its own."""
    values = as_array(column.combine_chunks(), where)
    if values.size != len(values):
        raise ShardError(f"{where} must have one number in each row")
    return values.ravel()
