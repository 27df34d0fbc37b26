"""A low-dimensional field that a process keeps decoded, so that a batch of it is one gather."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np

from playshards.shard_tools import ranges
from playshards.shard_tools.format.chunk_index import ChunkIndex
from playshards.shard_tools.format.field_reader import Fetcher, FieldReader, FrameRequest


class ResidentField:
    """It fills chunk by chunk, as windows touch it.

    Threads share it without a lock: a chunk is marked only after it is written, and two threads that load
    the same chunk write the same bytes.
    """

    def __init__(self, reader: FieldReader) -> None:
        assert isinstance(reader.index, ChunkIndex)  # only video has another
        self._reader = reader
        self._index = reader.index
        self._table = np.empty((self._index.first_rows[-1], *reader.field.shape), reader.field.dtype)
        self._loaded = np.zeros(len(self._index.sizes), bool)
        self._complete = False

    def request(self, rows: np.ndarray, fetcher: Fetcher | None = None) -> "ResidentRead":
        if self._complete:
            return ResidentRead(self._table, rows)
        chunks = self._index.holding(rows.ravel())
        absent = np.unique(chunks[~self._loaded[chunks]])
        if not len(absent):
            return ResidentRead(self._table, rows)
        first_rows = self._index.first_rows
        absent_rows = ranges.frame_ids(np.stack([first_rows[absent], first_rows[absent + 1] - 1], axis=1))
        request = self._reader.request(absent_rows[None], fetcher)
        return ResidentRead(self._table, rows, partial(self._load, absent, absent_rows, request))

    def _load(self, chunks: np.ndarray, rows: np.ndarray, request: FrameRequest) -> None:
        if self._loaded[chunks].all():
            return
        self._table[rows] = request.result()[0]
        self._loaded[chunks] = True
        self._complete = bool(self._loaded.all())


@dataclass(frozen=True)
class ResidentRead:
    """Rows of a resident table. `load` puts in those that it lacks."""

    table: np.ndarray
    rows: np.ndarray
    load: Callable[[], None] | None = None

    def result(self, windows: slice) -> np.ndarray:
        if self.load:
            self.load()
        return self.table.take(self.rows[windows], axis=0)

    def fill(self, out: np.ndarray, first_window: int) -> None:
        out[:] = self.result(slice(first_window, first_window + len(out)))
