"""What a LeRobot Parquet file says of the episodes in it, without reading their frames."""

import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from playshards.shard_tools.errors import ShardError
from playshards.shard_tools.fields import Field, check_fields, fields_of
from playshards.shard_tools.format.conventions import sentence_names
from playshards.shard_tools.sources.archives import SourceFile
from playshards.shard_tools.sources.frame_texts import LANGUAGE_COLUMNS, SUBTASKS, Runs
from playshards.shard_tools.sources.lerobot.description import Description
from playshards.shard_tools.sources.lerobot.parquet_rows import (
    ParquetRows,
    as_array,
    holds_frames,
    is_picture,
    open_parquet,
)
from playshards.shard_tools.sources.lerobot.text_columns import PERSISTENT, TextColumn, subtasks_of
from playshards.shard_tools.sources.source import Source

# GR00T keeps other annotations, such as "valid", among the tasks, and task_index may point at those.
_GROOT_SENTENCE = re.compile(r"annotation\..*(task_description|instruction)")


@dataclass
class EpisodeRows:
    index: int | None  # None in a file of one episode, which its name identifies
    file: SourceFile
    rows: range
    columns: list[str]  # all that could be fields
    unread: list[str]  # the columns that are neither those nor text
    tasks_from: str  # the column of the sentences
    texts: dict[str, Runs]
    fields: tuple[Field, ...] = ()
    # Sentences, or their indices among the tasks: one for the episode, or one for each step.
    tasks: list[Any] = field(default_factory=list)
    timestamps: np.ndarray | None = None  # None for the usual ones, a frame apart from 0
    fault: ShardError | None = None


class DataFiles:
    """Surveys the data files of one dataset."""

    def __init__(self, source: Source, description: Description) -> None:
        self._source = source
        self._tree = source.browser.tree
        self._description = description
        # To see a picture means fetching its episode's whole column, so at a URL one file speaks for all.
        self._pictures: dict[str, Field] = {}
        self._has_pictures = bool(description.features_of("image"))

    def surveyed(self, members: Sequence[SourceFile]) -> Iterator[list[EpisodeRows] | ShardError]:
        """The episodes of each file, or what is wrong with it."""
        if self._has_pictures:
            yield from map(self._episodes_in, members[:1])
            yield from self._tree.map(self._episodes_in, members[1:])
        else:
            largest = max((member.size for member in members), default=0)
            yield from self._tree.map(self._episodes_in, members, copied_bytes=largest)

    def _episodes_in(self, member: SourceFile) -> list[EpisodeRows] | ShardError:
        """Fields have the dtype and shape of the file's first row, whatever was declared."""
        try:
            with open_parquet(self._tree, member, whole=not self._has_pictures) as file:
                return list(self._episodes(file, member))
        except ShardError as error:
            return error

    def _episodes(self, file: pq.ParquetFile, member: SourceFile) -> Iterator[EpisodeRows]:
        where = self._tree.where(member.name)
        kinds = {column.name: column.type for column in file.schema_arrow}
        usable = [name for name in kinds if holds_frames(kinds[name])]
        if not file.metadata.num_rows:
            raise ShardError(f"{where} has no rows")
        if self._description.shared_files and "episode_index" not in usable:
            raise ShardError(f"{where} lacks the column 'episode_index'")
        strings = [name for name in kinds if kinds[name] in (pa.string(), pa.large_string())]
        language = [name for name in LANGUAGE_COLUMNS if name in kinds and name not in usable]
        texts = {name: TextColumn(file, name) for name in dict.fromkeys(strings + language)}
        unread = [name for name in kinds if name not in usable and name not in texts]
        origin = _sentence_column(usable, strings, self._source.sentences)
        numbers = [name for name in dict.fromkeys(("episode_index", "timestamp", origin)) if name in usable]
        table = file.read(numbers, use_threads=False)
        wanted = {name: kinds[name] for name in usable if self._source.wants(name)}

        fields: tuple[Field, ...] = ()
        for index, rows in self._stretches(table, file.metadata.num_rows, where):
            runs = {name: column.runs(rows) for name, column in texts.items()}
            episode = EpisodeRows(index, member, rows, usable, unread, origin, runs)
            try:
                if wanted and not fields:
                    fields = self._fields(file, wanted, rows.start, where)
                episode.fields = fields
                self._read_tasks_and_times(episode, table.slice(rows.start, len(rows)), where)
            except ShardError as error:
                episode.fault = error
            yield episode

    def _stretches(self, table: pa.Table, count: int, where: str) -> Iterator[tuple[int | None, range]]:
        """Each run of rows that have one episode_index."""
        if not self._description.shared_files:
            yield None, range(count)
            return
        indices = _one_number_a_row(table, "episode_index", where, empty=-1)
        changes = np.flatnonzero(np.diff(indices)) + 1
        for first, stop in pairwise([0, *changes.tolist(), count]):
            yield int(indices[first]), range(first, stop)

    def _fields(
        self, file: pq.ParquetFile, kinds: Mapping[str, pa.DataType], row: int, where: str
    ) -> tuple[Field, ...]:
        pictures = [name for name in kinds if is_picture(kinds[name])]
        fields = {name: self._pictures[name] for name in pictures if name in self._pictures}
        if unknown := [name for name in kinds if name not in fields]:
            frame = next(ParquetRows(file, unknown, where).read(row, row + 1))
            fields |= {field.name: field for field in fields_of(frame, where)}
        check_fields(list(fields.values()), where)
        if self._tree.is_remote:
            self._pictures.update((name, fields[name]) for name in pictures)
        return tuple(fields[name] for name in sorted(fields))

    def _read_tasks_and_times(self, episode: EpisodeRows, table: pa.Table, where: str) -> None:
        if episode.tasks_from in episode.texts:
            episode.tasks = [text for text, count in episode.texts[episode.tasks_from] for _ in range(count)]
        elif episode.tasks_from:
            episode.tasks = _one_number_a_row(table, episode.tasks_from, where).tolist()
        if len(set(episode.tasks)) == 1:
            episode.tasks = episode.tasks[:1]
        usual = np.arange(len(episode.rows)) / self._description.fps
        seconds = usual
        if "timestamp" in table.column_names:
            seconds = _one_number_a_row(table, "timestamp", where).astype(np.float64)
        if not np.abs(seconds - usual).max() < 1e-4:
            episode.timestamps = seconds
        if PERSISTENT in episode.texts:
            episode.texts.setdefault(SUBTASKS, subtasks_of(episode.texts[PERSISTENT], seconds))


def _sentence_column(numbers: Collection[str], texts: Collection[str], chosen: str | None) -> str:
    annotations = sorted(filter(_GROOT_SENTENCE.fullmatch, numbers), key=lambda name: "coarse" in name)
    candidates = (chosen, *annotations, "task_index", *sentence_names(texts))
    return next((name for name in candidates if name and name in (*numbers, *texts)), "")


def _one_number_a_row(table: pa.Table, name: str, where: str, empty: int | None = None) -> np.ndarray:
    """Some recorders put each number in a list of its own."""
    column = table[name].combine_chunks()
    if empty is not None and pa.types.is_signed_integer(column.type):
        column = column.fill_null(empty)
    if not pa.types.is_struct(column.type):
        values = as_array(column, f"{where}: column {name!r}")
        if values.size == len(values):
            return values.ravel()
    raise ShardError(f"{where}: column {name!r} must have one number in each row")
