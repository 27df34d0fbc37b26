"""What a stream has been told, in the form that its own iterators and a loader both go by."""

import operator
import warnings
from collections.abc import Sequence
from typing import Any, Protocol

import torch
from torch.utils.data import get_worker_info

from playshards.pipeline.arguments import at_least
from playshards.pipeline.loading.dataset_feed import DatasetFeed
from playshards.pipeline.loading.epoch_pass import Pass, Route
from playshards.pipeline.loading.resources import Resources
from playshards.pipeline.ordering.epoch_order import ALONE, Leg, Worker
from playshards.pipeline.ordering.ranks import resolve_rank
from playshards.pipeline.reading.budget import check_fits, host_bytes

POOL_BYTES = 4 << 30


class Feed(Protocol):
    """A dataset or a mixture. See `DatasetFeed`."""

    @property
    def parts(self) -> Sequence[DatasetFeed]: ...

    def __len__(self) -> int: ...

    def least_bytes(self, decoded: bool) -> int: ...

    def share_cache(self, decoded_bytes: int) -> None: ...

    def settings(self) -> dict[str, Any]: ...

    def open_pass(self, route: Route, resources: Resources) -> Pass: ...


class Schedule:
    def __init__(
        self,
        feed: Feed,
        shuffle: str | None,
        seed: int,
        given_rank: tuple[int | None, int | None],
        pool_bytes: int,
        decoded_bytes: int | None,
    ) -> None:
        self.feed, self.shuffle, self.seed = feed, shuffle, operator.index(seed)
        self.epoch_request = [0]  # a new list for each call of set_epoch, which loaders watch for
        self._given_rank, self._owners_rank = given_rank, resolve_rank(*given_rank)
        pooled = shuffle == "streaming" and decoded_bytes is None
        self.pool_bytes = at_least(1, "pool_bytes", pool_bytes) if pooled else 0
        self.decoded_bytes = 0
        if not pooled and pool_bytes != POOL_BYTES:
            warnings.warn(
                'pool_bytes has an effect only with shuffle="streaming" and no decoded_bytes: leave it out',
                stacklevel=3,
            )
        if decoded_bytes is not None:
            self.decoded_bytes = max(1, at_least(0, "decoded_bytes", decoded_bytes))
            check_fits(self.decoded_bytes, None)
        self.check_budget(workers=1)
        if shuffle == "global" and 0 < self.decoded_bytes <= host_bytes():
            feed.share_cache(self.decoded_bytes)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_owners_rank": self.rank()}

    def rank(self) -> tuple[int, int]:
        # Asked late, since frameworks build datasets before the process group. A spawned worker has no
        # group, and goes by what its owner knew.
        if get_worker_info() and self._owners_rank[1] > 1:
            return self._owners_rank
        return resolve_rank(*self._given_rank)

    def leg(self) -> Leg:
        """A fresh leg for this job. It names only a budget that the order depends on."""
        return Leg(
            self.rank()[1], self.pool_bytes, 0, self.decoded_bytes if self.shuffle == "streaming" else 0
        )

    def settings(self) -> dict[str, Any]:
        return {**self.feed.settings(), "shuffle": self.shuffle, "seed": self.seed}

    def check_budget(self, workers: int, device: torch.device | None = None) -> None:
        least = workers * self.feed.least_bytes(decoded=bool(self.decoded_bytes))
        if 0 < self.pool_bytes < least:
            raise ValueError(
                f"pool_bytes={self.pool_bytes} must hold two clips per worker: give at least {least}"
            )
        if 0 < self.decoded_bytes < least:
            raise ValueError(
                "decoded_bytes is in bytes, and must hold the frames of four windows per worker and dataset: "
                f"give at least {least}"
            )
        if self.decoded_bytes and device:
            check_fits(self.decoded_bytes, device)

    def route(
        self, epoch: int, legs: Sequence[Leg], begin: int, end: int | None, worker: Worker = ALONE
    ) -> Route:
        return Route(self.seed, epoch, legs, self.rank()[0], worker, begin, end, self.decoded_bytes)
