"""`WindowStream`: the order of the windows, and who gets which."""

import inspect
import operator
from collections import deque
from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import closing
from dataclasses import astuple
from typing import Any, Literal

from torch.utils.data import IterableDataset, get_worker_info
from zlib_ng.zlib_ng import crc32

from playshards.pipeline.arguments import at_least, check_choice
from playshards.pipeline.batching.assembly import Batch, Workbench, separated
from playshards.pipeline.datasets.window_dataset import WindowDataset
from playshards.pipeline.loading.epoch_pass import Pass
from playshards.pipeline.ordering.epoch_clock import EpochClock
from playshards.pipeline.ordering.epoch_order import ALONE, EpochOrder, Leg, Worker, share_length
from playshards.pipeline.ordering.ranks import resolve_rank
from playshards.pipeline.ordering.saved_state import STATE_VERSION, check_state
from playshards.pipeline.reading.compressed_waves import clip_costs

_REMOTE_LOOKAHEAD = 32


class WindowStream(IterableDataset[dict[str, Any]]):
    """This rank's windows, one at a time. Each pass is the next epoch, unless `set_epoch` says otherwise.

    Every rank gets the same number of windows, and every window comes once per epoch, apart from the few
    repeats that even out the ranks, which have `is_repeat`. Order, sizes, goals and the draws of our own
    transforms follow from `seed` and the epoch.

    `pool_bytes` bounds the compressed clips that `shuffle="streaming"` holds, per rank. `batch_size` is
    what DataLoader workers take turns in; it is needed only if something else than the DataLoader batches.
    """

    def __init__(
        self,
        dataset: WindowDataset,
        shuffle: Literal["global", "streaming"] | None = "global",
        seed: int = 0,
        rank: int | None = None,
        world_size: int | None = None,
        *,
        pool_bytes: int = 4 << 30,
        batch_size: int | None = None,
    ) -> None:
        check_choice("shuffle", shuffle, ("global", "streaming", None))
        if not len(dataset):
            raise ValueError(
                f"{dataset.split.store.where('')} has no windows: no range that was chosen is longer than "
                f"min_window_size={dataset.min_window_size}"
            )
        self.dataset, self.shuffle, self.seed = dataset, shuffle, operator.index(seed)
        self._clips = clip_costs(dataset) if shuffle == "streaming" else None
        self._pool_bytes = at_least(1, "pool_bytes", pool_bytes) if self._clips else 0
        self._check_pool(workers=1)
        self._batch_size = None if batch_size is None else at_least(1, "batch_size", batch_size)
        self._given_rank = rank, world_size
        self._owners_rank = resolve_rank(rank, world_size)
        self._clock = EpochClock()
        self._epoch_request = [0]  # a new list for each call of set_epoch, which loaders watch for

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch of the next pass. It reaches persistent workers too."""
        self._epoch_request = [at_least(0, "epoch", epoch)]
        self._clock.set(self._epoch_request[0])

    def __len__(self) -> int:
        return share_length(len(self.dataset), [self._leg()])

    def __iter__(self) -> Iterator[dict[str, Any]]:
        return _StreamIterator(self)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_owners_rank": self._rank()}

    def _rank(self) -> tuple[int, int]:
        # Asked late, since frameworks build datasets before the process group. A spawned worker has no
        # group, and goes by what its owner knew.
        if get_worker_info() and self._owners_rank[1] > 1:
            return self._owners_rank
        return resolve_rank(*self._given_rank)

    def _leg(self) -> Leg:
        return Leg(self._rank()[1], self._pool_bytes)

    def _order(self, epoch: int) -> EpochOrder:
        return EpochOrder(len(self.dataset), self.shuffle, self.seed, epoch, self._clips)

    def _settings(self) -> dict[str, Any]:
        settings = {**self.dataset._settings(), "shuffle": self.shuffle, "seed": self.seed}
        if self._clips:
            settings["clip_bytes"] = crc32(self._clips.bytes.astype("<i8").tobytes())
        return settings

    def _check_pool(self, workers: int) -> None:
        if self._clips and self._pool_bytes < (least := 2 * workers * int(self._clips.bytes.max())):
            raise ValueError(
                f"pool_bytes={self._pool_bytes} must hold two clips per worker: give at least {least}"
            )


def _callers_batch_size() -> int:
    """The batch size of the DataLoader that is asking, which torch does not tell a dataset.

    Workers must take turns in whole batches, or each would end on a short one and `len()` would be wrong.
    If this finds nothing, windows still come once each, and ranks still take equally many steps.
    """
    frame = inspect.currentframe()
    while frame and "possibly_batched_index" not in frame.f_code.co_varnames:
        frame = frame.f_back
    indices = frame.f_locals["possibly_batched_index"] if frame else None
    return len(indices) if isinstance(indices, list) else 1


class _StreamIterator:
    """One worker's pass. torchdata's `StatefulDataLoader` saves and restores it."""

    def __init__(self, stream: WindowStream) -> None:
        self._stream, self._epoch, self._taken = stream, stream._clock.begin_pass(), 0
        self._worker: Worker | None = None
        self._windows: Generator[dict[str, Any], None, None] | None = None
        self._settings: dict[str, Any] = {}

    def __iter__(self) -> "_StreamIterator":
        return self

    def __next__(self) -> dict[str, Any]:
        if self._windows is None:
            info = get_worker_info()
            if self._worker is None:
                batch_size = self._stream._batch_size or _callers_batch_size()
                self._worker = Worker(info.id, info.num_workers, batch_size) if info else ALONE
            self._windows = _windows(self._stream, self._epoch, self._worker, self._taken)
        window = next(self._windows)
        self._taken += 1
        return window

    def state_dict(self) -> dict[str, Any]:
        worker = list(astuple(self._worker)) if self._worker else None
        state = {"epoch": self._epoch, "taken": self._taken, "worker": worker}
        return {"version": STATE_VERSION, **state, "settings": self._own_settings()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        check_state(state, self._own_settings(), "epoch", "taken", "worker")
        self._epoch, self._taken, self._windows = state["epoch"], state["taken"], None
        self._worker = Worker(*state["worker"]) if state["worker"] else None
        self._stream._clock.set(self._epoch + 1)

    def _own_settings(self) -> dict[str, Any]:
        if not self._settings:  # torchdata asks at every step
            leg = self._stream._leg()
            self._settings = {
                **self._stream._settings(),
                "world_size": leg.world_size,
                "pool_bytes": leg.pool_bytes,
            }
        return self._settings


def _windows(
    stream: WindowStream, epoch: int, worker: Worker, taken: int
) -> Generator[dict[str, Any], None, None]:
    stream._check_pool(worker.count)
    order = stream._order(epoch)
    share = order.share([stream._leg()], stream._rank()[0], worker=worker)
    dataset, requests = stream.dataset, deque[Callable[[Workbench], Batch]]()
    group, bench = dataset._grouping()
    lookahead = group if dataset.split.store.direct else max(2 * group, _REMOTE_LOOKAHEAD)
    with closing(Pass(dataset, order, share, taken, len(share))) as walk:
        for begin in range(taken, len(share), group):
            for ahead in range(begin + group * len(requests), min(begin + lookahead, len(share)), group):
                requests.append(walk.request(ahead, min(ahead + group, len(share))))
            walk.done_before(begin)
            yield from separated(requests.popleft()(bench))
