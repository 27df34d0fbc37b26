"""The streaming shuffle's storage: long reads of whole clips, kept compressed until their wave is over.

The consumer's thread starts and drops waves. Batches in flight hold their own references to the waves
they read from, so dropping one here never takes bytes from under them.
"""

from bisect import bisect_right
from dataclasses import dataclass

import numpy as np

from playshards.pipeline.datasets.window_dataset import WindowDataset
from playshards.pipeline.ordering.epoch_order import ClipCosts, Share
from playshards.shard_tools import ranges
from playshards.shard_tools.format.field_reader import Fetcher, Pending

_BLOCK = 1 << 16


def _reaches(dataset: WindowDataset, idx: np.ndarray) -> list[np.ndarray]:
    """Per layout, the rows that each window could read."""
    starts, owners, longest = dataset._table.starts[idx], dataset._table.owners[idx], dataset.max_window_size
    return [layout.reach(starts, owners, dataset._bounds, longest) for layout in dataset._outputs.layouts]


def _field_reach(dataset: WindowDataset, reaches: list[np.ndarray], field: str) -> np.ndarray:
    own = np.stack([reaches[output.layout] for output in dataset._outputs.reads if output.field == field])
    return np.stack([own[..., 0].min(axis=0), own[..., 1].max(axis=0)], axis=1)


def clip_costs(dataset: WindowDataset) -> ClipCosts:
    clips, starts = dataset.split.clips, dataset._table.starts
    of_window = np.empty(len(starts), np.int32)
    for begin in range(0, len(starts), _BLOCK):
        of_window[begin : begin + _BLOCK] = clips.holding(starts[begin : begin + _BLOCK])
    lowest, highest = zip(*(layout.extent(dataset.max_window_size) for layout in dataset._outputs.layouts))
    rows = np.stack([clips.first_rows[:-1] + min(lowest), clips.first_rows[1:] - 1 + max(highest)], axis=1)
    rows = np.clip(rows, 0, clips.first_rows[-1] - 1)
    costs = np.zeros(len(rows), np.int64)
    for reader in dataset._readers.values():
        costs += reader.index.stored_bytes(rows)
    return ClipCosts(of_window, costs)


def wave_reads(dataset: WindowDataset, idx: np.ndarray) -> np.ndarray:
    """(address, size) of the reads that cover these windows, the ones needed first at the top."""
    clip_rows, reaches = dataset.split.clips.first_rows, _reaches(dataset, idx)
    reads = []
    for field, reader in dataset._readers.items():
        index, rows = reader.index, _field_reach(dataset, reaches, field)
        chunks = ranges.frame_ids(ranges.union(index.holding(ranges.union(rows))))
        begins, ends = index.addresses[chunks], index.addresses[chunks] + index.sizes[chunks]
        opens = np.r_[True, begins[1:] != ends[:-1]]
        first_use = np.full(len(clip_rows), len(idx))
        np.minimum.at(first_use, clip_rows.searchsorted(rows, "right"), np.arange(len(idx))[:, None])
        urgency = first_use[clip_rows.searchsorted(index.first_rows[chunks[opens]], "right")]
        reads.append(np.stack([urgency, begins[opens], ends[np.r_[opens[1:], True]] - begins[opens]], axis=1))
    together = np.concatenate(reads)
    return together[np.argsort(together[:, 0], kind="stable"), 1:]


class _Wave:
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
    waves: list[_Wave]
    direct: Fetcher

    def fetch(self, address: int, size: int) -> Pending:
        # A read that joins chunks of two waves is in neither.
        found = (wave.find(address, size) for wave in self.waves)
        return next(filter(None, found), None) or self.direct.fetch(address, size)


class ClipPool:
    """Serves positions `begin` to `end` of a share, which must be asked for in order."""

    def __init__(self, dataset: WindowDataset, share: Share, begin: int, end: int, fetcher: Fetcher) -> None:
        self._dataset, self._idx, self._fetcher = dataset, share.idx, fetcher
        self._begins = [begin, *(place for place in np.unique(share.waves).tolist() if begin < place < end)]
        self._ends = [*self._begins[1:], end]
        self._waves: dict[int, _Wave] = {}

    def fetcher_for(self, begin: int, end: int) -> Fetcher:
        numbers = range(self._wave_at(begin), self._wave_at(end - 1) + 1)
        return _FromWaves([self._wave(number) for number in numbers], self._fetcher)

    def done_before(self, position: int) -> None:
        """Drop the waves that are over, and start the one after the current."""
        current = self._wave_at(position)
        self._waves = {number: wave for number, wave in self._waves.items() if number >= current}
        if current + 1 < len(self._begins):
            self._wave(current + 1)

    def _wave_at(self, position: int) -> int:
        return bisect_right(self._begins, position) - 1

    def _wave(self, number: int) -> _Wave:
        if number not in self._waves:
            reads = wave_reads(self._dataset, self._idx[self._begins[number] : self._ends[number]])
            self._waves[number] = _Wave(reads, self._fetcher)
        return self._waves[number]
