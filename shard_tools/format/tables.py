"""The Parquet tables of a shard folder. A table's name holds its checksum, so updates never clash."""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from zlib_ng.zlib_ng import crc32

from playshards.shard_tools import limits, ranges
from playshards.shard_tools.errors import ShardError
from playshards.shard_tools.storage.destination import Destination
from playshards.shard_tools.storage.store import Store, StoredFile

TABLES = "tables"
_HELD_BYTES = 32 * limits.MIB
_EMPTY_VALUES = 1 << 20  # how many may take less than four bytes, as empty lists do

Files = dict[StoredFile, bytes]


def add_table(files: Files, kind: str, columns: Mapping[str, Any]) -> StoredFile:
    """Serialise a table into `files`, and return its manifest entry."""
    table = pa.table(dict(columns))
    sink = pa.BufferOutputStream()
    pq.write_table(table, sink, compression="zstd", use_dictionary=False, write_statistics=False)
    content = sink.getvalue().to_pybytes()
    file = StoredFile.of(f"{TABLES}/{kind}-{crc32(content):08x}.parquet", content)
    limits.check_size(file.size, limits.METADATA_BYTES, file.name)
    _check_bounded(pq.read_metadata(pa.BufferReader(content)), file.name)
    files[file] = content
    return file


def stored_tables(folder: Destination, kind: str) -> Iterator[StoredFile]:
    """The tables of one kind that lie in a folder, whether or not a manifest lists them."""
    for entry in folder.names(TABLES):
        if match := re.fullmatch(rf"{kind}-([0-9a-f]{{8}})\.parquet", entry):
            yield StoredFile(f"{TABLES}/{entry}", folder.size(f"{TABLES}/{entry}"), int(match[1], 16))


def _check_bounded(metadata: pq.FileMetaData, where: str) -> None:
    """Refuse, from its footer alone, a small file that would unpack to a huge table."""
    groups = list(map(metadata.row_group, range(metadata.num_row_groups)))
    columns = [group.column(number) for group in groups for number in range(group.num_columns)]
    size = sum(group.total_byte_size for group in groups)
    limits.check_size(size, limits.METADATA_BYTES, where)
    # Other encodings, and nulls, take memory out of all proportion to that size.
    values = max(metadata.num_rows, sum(column.num_values for column in columns))
    encodings = {encoding for column in columns for encoding in column.encodings}
    if values > size // 4 + _EMPTY_VALUES or encodings - {"PLAIN", "RLE"}:
        raise ShardError(f"{where} is not a playshards table: its {values:,} values are not plainly encoded")


@contextmanager
def _opened(store: Store, file: StoredFile, on_disk: bool = False) -> Iterator[pq.ParquetFile]:
    where = store.where(file.name)
    try:
        source = pa.OSFile(where) if on_disk else pa.BufferReader(store.read_file(file))
        with source, pq.ParquetFile(source, buffer_size=limits.MIB, pre_buffer=False) as parquet:
            _check_bounded(parquet.metadata, where)
            yield parquet
    except (pa.ArrowException, OSError) as error:
        raise ShardError(f"{where} is not a readable table: {error}") from None


def read_table(store: Store, file: StoredFile) -> pa.Table:
    with _opened(store, file) as parquet:
        return parquet.read(use_threads=False)


def read_columns(store: Store, file: StoredFile) -> dict[str, np.ndarray]:
    """A table of numbers, as arrays of NumPy's own so that Arrow can hand its memory back."""
    table = read_table(store, file)
    columns = {name: table[name].to_numpy().copy() for name in table.column_names}
    del table
    pa.default_memory_pool().release_unused()
    return columns


def read_in_parts(store: Store, file: StoredFile) -> Iterator[dict[str, np.ndarray]]:
    """A table of numbers, some rows at a time. A large local file is not held in memory either."""
    with _opened(store, file, store.direct and file.size > _HELD_BYTES and not store.fault(file)) as parquet:
        for part in parquet.iter_batches(use_threads=False):
            yield {name: column.to_numpy() for name, column in zip(part.schema.names, part.columns)}
    pa.default_memory_pool().release_unused()


def frame_ranges(columns: Mapping[str, np.ndarray], where: str) -> np.ndarray:
    """The (first, last) rows of a table, checked before anything is made for each of their frames."""
    if not columns.keys() >= {"first", "last"}:
        raise ShardError(f"{where} is not a playshards table: it has no frame ids")
    spans = ranges.parse_ranges(np.stack([columns["first"], columns["last"]], axis=1), where)
    limits.check_count(int(ranges.lengths(spans).sum(dtype=np.float64)), limits.FRAMES, "frames", where)
    return spans
