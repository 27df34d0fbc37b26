"""The rows of a LeRobot Parquet file as frames, a few at a time."""

import io
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from PIL import Image

from playshards.shard_tools import limits
from playshards.shard_tools.codecs.images import StoredImage, is_image
from playshards.shard_tools.errors import ShardError
from playshards.shard_tools.fields import Value
from playshards.shard_tools.sources.archives import SourceFile
from playshards.shard_tools.sources.tree import Piece, Tree

_BATCH_BYTES = 8 * limits.MIB


@contextmanager
def open_parquet(tree: Tree, member: SourceFile, whole: bool = True) -> Iterator[pq.ParquetFile]:
    """Unless the `whole` file is needed, a remote one is read by ranges."""
    opened = tree.open_piece(Piece(member)) if whole else tree.open(member)
    with opened as file, _decoding(tree.where(member.name)):
        yield pq.ParquetFile(file, buffer_size=limits.MIB, pre_buffer=False)


@contextmanager
def open_rows(tree: Tree, member: SourceFile, columns: tuple[str, ...]) -> Iterator["ParquetRows"]:
    with open_parquet(tree, member) as file:
        yield ParquetRows(file, columns, tree.where(member.name))


def holds_frames(kind: pa.DataType) -> bool:
    """Whether a column of this type holds numbers, arrays of them, or pictures."""
    if is_picture(kind):
        return True
    while _is_list(kind := getattr(kind, "storage_type", kind)):
        kind = kind.value_type
    return pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_boolean(kind)


class ParquetRows:
    """Remembers its place, so that episodes read in order cost one pass over a file that they share."""

    def __init__(self, file: pq.ParquetFile, columns: Sequence[str], where: str) -> None:
        self._file = file
        self._columns = list(columns)
        self._where = where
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
            batch = next(self._batches, None)
            if batch is None:
                raise ShardError(f"{self._where} ends before row {row}")
            self._batch = batch
            self._first = self._stop
            self._stop += batch.num_rows

    def _values(self, name: str, column: pa.Array, first_row: int) -> Sequence[Any]:
        where = f"{self._where}: column {name!r}"
        if not is_picture(column.type):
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


def is_picture(kind: pa.DataType) -> bool:
    return pa.types.is_struct(kind) and kind.get_field_index("bytes") >= 0


@contextmanager
def _decoding(where: str) -> Iterator[None]:
    try:
        yield
    except (pa.ArrowException, OSError) as error:
        raise ShardError(f"{where} is truncated or damaged: {error}") from None
