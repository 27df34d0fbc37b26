"""Low-dimensional fields kept decoded in memory, so that a batch of them is one gather.

A table fills chunk by chunk as windows touch it. Threads share it without a lock: a chunk is marked only
after it is written, and two threads that load the same chunk write the same bytes.
"""

from dataclasses import dataclass

import numpy as np

from playshards.shard_tools import ranges
from playshards.shard_tools.format.field_reader import Fetcher, FieldReader, FrameRequest


class ResidentField:
    def __init__(self, reader: FieldReader) -> None:
        self._reader = reader
        self._table = np.empty((reader.index.first_rows[-1], *reader.field.shape), reader.field.dtype)
        self._loaded = np.zeros(len(reader.index.sizes), bool)
        self._complete = False

    def request(self, rows: np.ndarray, fetcher: Fetcher | None = None) -> "ResidentRequest":
        if not self._complete:
            index = self._reader.index
            chunks = index.holding(rows.ravel())
            if len(chunks := np.unique(chunks[~self._loaded[chunks]])):
                spans = np.stack([index.first_rows[chunks], index.first_rows[chunks + 1] - 1], axis=1)
                absent = ranges.frame_ids(spans)
                return ResidentRequest(
                    self, rows, (chunks, absent, self._reader.request(absent[None], fetcher))
                )
        return ResidentRequest(self, rows, None)

    def keep(self, chunks: np.ndarray, rows: np.ndarray, request: FrameRequest) -> None:
        if self._loaded[chunks].all():
            return
        self._table[rows] = request.result()[0]
        self._loaded[chunks] = True
        self._complete = bool(self._loaded.all())

    def gather(self, rows: np.ndarray) -> np.ndarray:
        return self._table.take(rows, axis=0)


@dataclass(frozen=True)
class ResidentRequest:
    field: ResidentField
    rows: np.ndarray
    absent: tuple[np.ndarray, np.ndarray, FrameRequest] | None

    def result(self, windows: slice) -> np.ndarray:
        if self.absent:
            self.field.keep(*self.absent)
        return self.field.gather(self.rows[windows])

    def fill(self, out: np.ndarray, first_window: int) -> None:
        out[:] = self.result(slice(first_window, first_window + len(out)))
