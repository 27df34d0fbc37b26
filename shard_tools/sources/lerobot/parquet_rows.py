"""A LeRobot Parquet file: which episodes it holds, and its rows as frames, a few at a time."""

import io
import re
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from PIL import Image

from playshards.shard_tools import limits
from playshards.shard_tools.codecs.images import StoredImage, is_image
from playshards.shard_tools.errors import ShardError
from playshards.shard_tools.fields import Field, Value, fields_of
from playshards.shard_tools.format.conventions import sentence_names
from playshards.shard_tools.sources.archives import SourceFile
from playshards.shard_tools.sources.source import Source
from playshards.shard_tools.sources.tree import Tree

_BATCH_BYTES = 8 * limits.MIB
_LFS_POINTER = b"version https://git-lfs"
# GR00T keeps other annotations, such as "valid", among the tasks, and task_index may point at those.
_GROOT_SENTENCE = re.compile(r"annotation\..*(task_description|instruction)")


@contextmanager
def open_file(tree: Tree, member: SourceFile) -> Iterator[Any]:
    """A file of the dataset, unless it is the stand-in that a clone without Git LFS leaves."""
    with tree.open(member) as file:
        if file.read(len(_LFS_POINTER)) == _LFS_POINTER:
            raise ShardError(f"{tree.where(member.name)} is only a Git LFS pointer: run `git lfs pull`")
        file.seek(0)
        yield file


@contextmanager
def open_parquet(tree: Tree, member: SourceFile) -> Iterator[pq.ParquetFile]:
    with open_file(tree, member) as file, _decoding(tree.where(member.name)):
        yield pq.ParquetFile(file, buffer_size=limits.MIB, pre_buffer=False)


@contextmanager
def open_rows(tree: Tree, member: SourceFile, columns: tuple[str, ...]) -> Iterator["ParquetRows"]:
    with open_parquet(tree, member) as file:
        yield ParquetRows(file, columns, tree.where(member.name))


def holds_frames(kind: pa.DataType) -> bool:
    """Whether a column of this type holds numbers, arrays of them, or pictures."""
    if _is_picture(kind):
        return True
    while _is_list(kind := getattr(kind, "storage_type", kind)):
        kind = kind.value_type
    return pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_boolean(kind)


class ParquetRows:
    """Remembers its place, so that episodes read in order cost one pass over a file that they share."""

    def __init__(self, file: pq.ParquetFile, columns: Sequence[str], where: str) -> None:
        self._file, self._columns, self._where = file, list(columns), where
        groups = [file.metadata.row_group(number) for number in range(file.num_row_groups)]
        self._group_starts = np.cumsum([0, *(group.num_rows for group in groups)])
        row_bytes = max((group.total_byte_size // max(group.num_rows, 1) for group in groups), default=0)
        self._size = int(np.clip(_BATCH_BYTES // max(row_bytes, 1), 1, 4096))  # of a batch, in rows
        self._batches: Iterator[pa.RecordBatch] = iter(())
        self._batch: Any = None
        self._first = self._stop = -1  # the rows of that batch

    def read(self, start: int, stop: int) -> Iterator[dict[str, Any]]:
        while start < stop:
            with _decoding(self._where):
                self._reach(start)
                part = self._batch.slice(start - self._first, stop - start)
                columns = {name: self._values(name, part.column(name), start) for name in self._columns}
            count = min(stop, self._stop) - start
            yield from ({name: values[row] for name, values in columns.items()} for row in range(count))
            start += count

    def _reach(self, row: int) -> None:
        group = int(np.searchsorted(self._group_starts, row, side="right")) - 1
        if row < self._first or self._group_starts[group] > self._stop:
            groups = range(group, self._file.num_row_groups)
            self._batches = self._file.iter_batches(self._size, groups, self._columns, use_threads=False)
            self._first = self._stop = int(self._group_starts[group])
        while row >= self._stop:
            if (batch := next(self._batches, None)) is None:
                raise ShardError(f"{self._where} ends before row {row}")
            self._batch, self._first, self._stop = batch, self._stop, self._stop + batch.num_rows

    def _values(self, name: str, column: pa.Array, first_row: int) -> Sequence[Any]:
        where = f"{self._where}: column {name!r}"
        if not _is_picture(column.type):
            array = as_array(column, where)
            return [array[row, ...] for row in range(len(array))]  # the dots keep a scalar an array
        pictures = [cell and cell["bytes"] for cell in column.to_pylist()]
        if None in pictures:
            raise ShardError(f"{where} holds no picture in row {first_row + pictures.index(None)}")
        return [_picture(data, f"{where}, row {row}") for row, data in enumerate(pictures, first_row)]


def _picture(data: bytes, where: str) -> Value:
    """JPEG and PNG stay as they are. LeRobot writes depth as TIFF, which becomes an array."""
    if is_image(data):
        return StoredImage(data, where)
    try:
        with Image.open(io.BytesIO(data), formats=("TIFF", "BMP", "WEBP")) as image:
            limits.check_size(image.width * image.height, limits.FRAME_BYTES, f"{where}: a picture")
            return np.asarray(image)
    except (OSError, ValueError, Image.DecompressionBombError):
        raise ShardError(f"{where} is not a whole PNG, JPEG, TIFF, BMP or WebP picture") from None


def as_array(column: pa.Array, where: str) -> np.ndarray:
    shape = [len(column)]
    while True:
        column = getattr(column, "storage", column)
        if column.null_count:
            raise ShardError(f"{where} has empty cells")
        if not _is_list(column.type):
            return column.to_numpy(zero_copy_only=False).reshape(shape)
        lengths = np.unique(pc.list_value_length(column))
        if len(lengths) > 1:
            raise ShardError(
                f"{where} has rows of {lengths[0]} and of {lengths[-1]} values. "
                "To convert without it, name the other fields with --fields"
            )
        shape.append(int(lengths.sum()))
        column = column.flatten()


def _is_list(kind: pa.DataType) -> bool:
    return isinstance(kind, pa.ListType | pa.LargeListType | pa.FixedSizeListType)


def _is_picture(kind: pa.DataType) -> bool:
    return pa.types.is_struct(kind) and kind.get_field_index("bytes") >= 0


@contextmanager
def _decoding(where: str) -> Iterator[None]:
    try:
        yield
    except (pa.ArrowException, OSError) as error:
        raise ShardError(f"{where} is truncated or damaged: {error}") from None


@dataclass(frozen=True)
class EpisodeRows:
    index: int | None  # None in a file of one episode, which its name identifies
    file: SourceFile
    rows: range
    fields: tuple[Field, ...]
    columns: list[str]  # all that could be fields
    tasks: list[Any]  # sentences, or their indices among the tasks: one for the episode, or one for each step
    tasks_from: str  # their column
    timestamps: np.ndarray | None  # None for the usual ones, a frame apart from 0
    texts: dict[str, str]  # the columns of text that does not change in the episode
    unread: list[str]  # the columns that are neither such text nor fields
    fault: ShardError | None = None


def episodes_in(source: Source, member: SourceFile, shared: bool, fps: float) -> list[EpisodeRows]:
    """Fields have the dtype and shape of the file's first row, whatever was declared."""
    where, wanted, episodes = source.browser.tree.where(member.name), source.wanted, []
    with open_parquet(source.browser.tree, member) as file:
        schema, count = file.schema_arrow, file.metadata.num_rows
        usable = [column.name for column in schema if holds_frames(column.type)]
        if not count:
            raise ShardError(f"{where} has no rows")
        if shared and "episode_index" not in usable:
            raise ShardError(f"{where} lacks the column 'episode_index'")
        texts = [column.name for column in schema if column.type in (pa.string(), pa.large_string())]
        origin = _sentence_column(usable, texts, source.sentences)
        numbers = [name for name in ("episode_index", "timestamp", origin) if name in usable]
        table = file.read(list(dict.fromkeys(numbers + texts)), use_threads=False)
        indices = _one_number_a_row(table, "episode_index", where, empty=-1) if shared else np.zeros(count)
        chosen, fields = [name for name in usable if not wanted or name in wanted], tuple[Field, ...]()
        for first, stop in pairwise([0, *(np.flatnonzero(np.diff(indices)) + 1).tolist(), count]):
            own, fault, seconds = table.slice(first, stop - first), None, None
            tasks: list[Any] = []
            try:
                if chosen and not fields:
                    frame = next(ParquetRows(file, chosen, where).read(first, first + 1))
                    fields = tuple(fields_of(frame, where))
                if origin in texts:
                    tasks = [text or "" for text in own[origin].to_pylist()]
                elif origin:
                    tasks = _one_number_a_row(own, origin, where).tolist()
                if "timestamp" in numbers:
                    seconds = _one_number_a_row(own, "timestamp", where).astype(np.float64)
                    seconds = None if np.abs(seconds - np.arange(len(own)) / fps).max() < 1e-4 else seconds
            except ShardError as error:
                fault = error
            distinct = {name: own[name].unique().to_pylist() for name in texts}
            steady = {name: found[0] for name, found in distinct.items() if len(found) == 1}
            unread = [name for name in schema.names if name not in (*usable, *steady, origin)]
            index = int(indices[first]) if shared else None
            tasks = tasks if len(set(tasks)) > 1 else tasks[:1]
            episodes.append(
                EpisodeRows(
                    index,
                    member,
                    range(first, stop),
                    fields,
                    usable,
                    tasks,
                    origin,
                    seconds,
                    steady,
                    unread,
                    fault,
                )
            )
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
