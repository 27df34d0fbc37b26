"""One consumer's pass through its share of an epoch: the step between the order and the batches."""

from collections.abc import Callable

from playshards.pipeline.batching.assembly import Batch, BatchRequest, Workbench
from playshards.pipeline.datasets.window_dataset import WindowDataset
from playshards.pipeline.ordering.epoch_order import EpochOrder, Share
from playshards.pipeline.reading.compressed_waves import ClipPool
from playshards.pipeline.reading.fetching import RangeFetcher

_PLANNED_WINDOWS = 256


class Pass:
    """Covers positions `begin` to `end`. It owns the fetching threads until it is closed."""

    def __init__(self, dataset: WindowDataset, order: EpochOrder, share: Share, begin: int, end: int) -> None:
        self._dataset, self._order, self._share, self._end = dataset, order, share, end
        self._planned: tuple[slice, BatchRequest] | None = None
        split, streaming = dataset.split, order.shuffle == "streaming"
        self._fetcher = (
            RangeFetcher(split.store, split.manifest.shards) if streaming or not split.store.direct else None
        )
        self._pool = (
            ClipPool(dataset, share, begin, end, self._fetcher) if streaming and self._fetcher else None
        )

    def request(self, begin: int, end: int) -> Callable[[Workbench], Batch]:
        """Start on the next positions. The result makes their batch, on any thread."""
        if self._planned is None or end > self._planned[0].stop:
            # Planning costs the same few array operations for one batch or for many, all under the GIL.
            # It also starts the fetching, though, so it looks ahead only where there is none.
            batches = -(-_PLANNED_WINDOWS // (end - begin)) if self._dataset.pad and not self._fetcher else 1
            span = slice(begin, min(self._end, begin + batches * (end - begin)))
            idx = self._share.idx[span]
            windows = self._dataset._windows(idx, self._order.keys(idx, self._share.laps[span]))
            fetcher = self._pool.fetcher_for(begin, end) if self._pool else self._fetcher
            self._planned = span, BatchRequest(self._dataset, windows, fetcher)
        span, request = self._planned
        part, is_repeat = slice(begin - span.start, end - span.start), self._share.laps[begin:end] != 0
        return lambda bench: request.result(bench, part, is_repeat=is_repeat)

    def done_before(self, position: int) -> None:
        if self._pool:
            self._pool.done_before(position)

    def close(self) -> None:
        if self._fetcher:
            self._fetcher.close()
        self._pool = self._planned = None
