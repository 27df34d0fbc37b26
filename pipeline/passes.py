"""One consumer's pass through its share of an epoch: the step between the order and the batches."""

from collections.abc import Callable
from typing import Any

from pipeline.batch import Batch, BatchRequest, Workbench
from pipeline.clip_pool import ClipPool
from pipeline.dataset import WindowDataset
from pipeline.fetching import RangeFetcher
from pipeline.order import EpochOrder, Share


class Pass:
    """Covers positions `begin` to `end`. It owns the fetching threads until it is closed."""

    def __init__(self, dataset: WindowDataset, order: EpochOrder, share: Share, begin: int, end: int) -> None:
        self._dataset, self._order, self._share = dataset, order, share
        split, streaming = dataset.split, order.shuffle == "streaming"
        self._fetcher = (
            RangeFetcher(split.store, split.manifest.shards) if streaming or not split.store.direct else None
        )
        self._pool = (
            ClipPool(dataset, share, begin, end, self._fetcher) if streaming and self._fetcher else None
        )

    def request(self, begin: int, end: int) -> Callable[[Workbench], Batch]:
        """Start fetching these positions. The result makes their batch, on any thread."""
        idx, laps = self._share.idx[begin:end], self._share.laps[begin:end]
        windows = self._dataset._windows(idx, self._order.keys(idx, laps))
        fetcher: Any = self._pool.fetcher_for(begin, end) if self._pool else self._fetcher

        request = BatchRequest(self._dataset, windows, fetcher)
        return lambda bench: request.result(bench, is_repeat=laps != 0)

    def done_before(self, position: int) -> None:
        if self._pool:
            self._pool.done_before(position)

    def close(self) -> None:
        if self._fetcher:
            self._fetcher.close()
        self._pool = None
