"""The streaming shuffle's storage: long reads of whole clips, kept compressed until their wave is over.

The consumer's thread starts and drops waves. Batches in flight hold their own references to the waves
they read from, so dropping one here never takes bytes from under them.
"""

from bisect import bisect_right
from dataclasses import dataclass
from functools import partial

import numpy as np

from playshards.pipeline.ordering.waves import ClipCosts
from playshards.pipeline.reading.frames import Frames, FrameSource, ShardFrames
from playshards.pipeline.threads import ThreadPool
from playshards.pipeline.windows.spec import WindowSpec
from playshards.shard_tools import ranges
from playshards.shard_tools.format.field_reader import Fetcher, Pending

_BLOCK = 1 << 16


def clip_costs(spec: WindowSpec, stored: ShardFrames) -> ClipCosts:
    clips, starts = stored.split.clips, spec.table.starts
    of_window = np.empty(len(starts), np.int32)
    for begin in range(0, len(starts), _BLOCK):
        of_window[begin : begin + _BLOCK] = clips.holding(starts[begin : begin + _BLOCK])
    lowest, highest = zip(*(layout.extent(spec.table.max_size) for layout in spec.outputs.layouts))
    rows = np.stack([clips.first_rows[:-1] + min(lowest), clips.first_rows[1:] - 1 + max(highest)], axis=1)
    rows = np.clip(rows, 0, clips.first_rows[-1] - 1)
    costs = np.zeros(len(rows), np.int64)
    for name in spec.outputs.counted_fields:
        costs += stored.readers[name].index.stored_bytes(rows)
    return ClipCosts(of_window, costs)


def wave_reads(spec: WindowSpec, stored: ShardFrames, idx: np.ndarray) -> np.ndarray:
    """(address, size) of the reads that cover these windows, the ones needed first at the top."""
    clip_rows, reaches = stored.split.clips.first_rows, spec.reaches(idx)
    reads = []
    for field, reader in stored.readers.items():
        rows = reaches[field]
        first_rows, begins, sizes = reader.index.chunks_of(ranges.union(rows)).T
        ends = begins + sizes
        opens = np.r_[True, begins[1:] != ends[:-1]]
        first_use = np.full(len(clip_rows), len(idx))
        np.minimum.at(first_use, clip_rows.searchsorted(rows, "right"), np.arange(len(idx))[:, None])
        urgency = first_use[clip_rows.searchsorted(first_rows[opens], "right")]
        reads.append(np.stack([urgency, begins[opens], ends[np.r_[opens[1:], True]] - begins[opens]], axis=1))
    together = np.concatenate(reads)
    return together[np.argsort(together[:, 0], kind="stable"), 1:]


class _FetchedWave:
    def __init__(self, reads: np.ndarray, fetcher: Fetcher) -> None:
        self._reads = {address: (size, fetcher.fetch(address, size)) for address, size in reads.tolist()}
        self._addresses = sorted(self._reads)

    def find(self, address: int, size: int) -> Pending | None:
        begin = self._addresses[max(0, bisect_right(self._addresses, address) - 1)]
        length, pending = self._reads[begin]
        if begin <= address and address + size <= begin + length:
            return lambda: memoryview(pending())[address - begin : address - begin + size]
        return None


@dataclass(frozen=True)
class _FromWaves:
    waves: list[_FetchedWave]
    direct: Fetcher

    def fetch(self, address: int, size: int) -> Pending:
        # A read that joins chunks of two waves is in neither.
        found = (wave.find(address, size) for wave in self.waves)
        return next(filter(None, found), None) or self.direct.fetch(address, size)


class CompressedWaves(FrameSource):
    """Wave n serves the windows `idx[edges[n] : edges[n + 1]]`."""

    def __init__(
        self, stored: ShardFrames, fetching: ThreadPool, edges: list[int], spec: WindowSpec, idx: np.ndarray
    ) -> None:
        super().__init__(stored, fetching)
        self._spec, self._idx, self._begins, self._ends = spec, idx, edges[:-1], edges[1:]
        self._waves: dict[int, _FetchedWave] = {}

    def horizon(self, begin: int, wanted: int) -> int:
        return begin

    def frames_for(self, begin: int, end: int) -> Frames:
        self.stored.windows += end - begin
        numbers = range(self._wave_at(begin), self._wave_at(end - 1) + 1)
        fetcher = _FromWaves([self._wave(number) for number in numbers], self)
        return partial(self.stored.request, fetcher=fetcher)

    def done_before(self, position: int) -> None:
        """Drop the waves that are over, and start the one after the current."""
        current = self._wave_at(position)
        self._waves = {number: wave for number, wave in self._waves.items() if number >= current}
        if current + 1 < len(self._begins):
            self._wave(current + 1)

    def _wave_at(self, position: int) -> int:
        return bisect_right(self._begins, position) - 1

    def _wave(self, number: int) -> _FetchedWave:
        if number not in self._waves:
            reads = wave_reads(self._spec, self.stored, self._idx[self._begins[number] : self._ends[number]])
            self._waves[number] = _FetchedWave(reads, self)
        return self._waves[number]
