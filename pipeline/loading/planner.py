"""`Planner`: what a stream has been told, and the plan of each epoch that follows from it.

One dataset is a mixture of one part. The stream's own iterators and its loaders all go by its planner.
"""

import operator
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch.utils.data import get_worker_info
from zlib_ng.zlib_ng import crc32

from playshards.pipeline import draws
from playshards.pipeline.arguments import at_least
from playshards.pipeline.batching.assembly import Blueprint
from playshards.pipeline.datasets.mixture import Mixture
from playshards.pipeline.datasets.window_dataset import WindowDataset
from playshards.pipeline.ordering.epoch_plan import ALONE, EpochOrder, EpochPlan, Leg, Worker
from playshards.pipeline.ordering.mixture_order import MixtureOrder, apportioned
from playshards.pipeline.ordering.ranks import host_bytes, resolve_rank
from playshards.pipeline.ordering.waves import Stretches
from playshards.pipeline.reading.compressed_waves import clip_costs
from playshards.pipeline.reading.decoded_cache import DecodedCache
from playshards.pipeline.reading.frames import ShardFrames
from playshards.shard_tools import ranges
from playshards.shard_tools.sizes import parse_size

POOL_BYTES = 4 << 30
PARTS = "draws per part"


def check_fits(decoded_bytes: int, or_on_gpu: bool = False) -> None:
    room, where = host_bytes(), "the memory that this rank may use"
    if or_on_gpu and decoded_bytes > room and torch.cuda.is_available():
        room, where = torch.cuda.get_device_properties("cuda").total_memory, "the GPU's memory"
    if decoded_bytes > room:
        raise ValueError(
            f"decoded_bytes={decoded_bytes} is more than {where}, which is {room / 2**30:.1f} GiB: "
            f"half of that would do, decoded_bytes={room // 2}"
        )


class Part:
    """One dataset of a stream, and what its windows cost. An epoch takes `quota` of them."""

    def __init__(
        self, name: str, dataset: WindowDataset, stored: ShardFrames, quota: int, by_clips: bool
    ) -> None:
        self.name, self.dataset, self.stored, self.quota = name, dataset, stored, quota
        self.clips = clip_costs(dataset.blueprint().spec, stored) if by_clips else None
        self.shared_cache: DecodedCache | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "shared_cache": None}

    def blueprint(self) -> Blueprint:
        return replace(self.dataset.blueprint(), stored=self.stored)

    @cached_property
    def stretches(self) -> Stretches:
        readers = self.stored.readers
        sizes = {name: reader.field.frame_bytes for name, reader in readers.items()}
        step = readers[max(sizes, key=sizes.__getitem__)].step if sizes else 1
        return Stretches(self.dataset.blueprint().spec, sizes, self.stored.split.clips.first_rows, step)

    @cached_property
    def frame_counts(self) -> dict[str, int]:
        """Per field, how many frames the windows can reach."""
        reached = self.dataset.blueprint().spec.reached_rows()
        return {name: int(ranges.lengths(rows).sum()) for name, rows in reached.items()}

    def all_bytes(self) -> int:
        """The size of all frames, once decoded. Beside cameras the vectors have memory of their own."""
        fields = list(self.blueprint().stored.fields.values())
        counted = [field for field in fields if not field.low_dimensional] or fields
        return sum(field.frame_bytes * self.frame_counts[field.name] for field in counted)

    def least_bytes(self, decoded: bool) -> int:
        """The smallest budget for one worker, of decoded frames or else of compressed clips."""
        if decoded:
            return self.stretches.least_budget
        return 2 * int(self.clips.bytes.max()) if self.clips else 0


class Planner:
    def __init__(
        self,
        data: WindowDataset | Mixture,
        shuffle: str | None,
        seed: int,
        given_rank: tuple[int | None, int | None],
        pool_bytes: int | str,
        decoded_bytes: int | str | None,
    ) -> None:
        self.shuffle, self.seed = shuffle, operator.index(seed)
        self.layout = data.layout if isinstance(data, Mixture) else None
        self.parts = _parts(data, shuffle)
        self.epoch_request = [0]  # a new list for each call of set_epoch, which loaders watch for
        self._given_rank, self._owners_rank = given_rank, resolve_rank(*given_rank)
        pooled, pool_bytes = (
            shuffle == "streaming" and decoded_bytes is None,
            parse_size(pool_bytes, "pool_bytes"),
        )
        self.pool_bytes = at_least(1, "pool_bytes", pool_bytes) if pooled else 0
        self.decoded_bytes = 0
        if not pooled and pool_bytes != POOL_BYTES:
            warnings.warn(
                'pool_bytes has an effect only with shuffle="streaming" and no decoded_bytes: leave it out',
                stacklevel=3,
            )
        if decoded_bytes is not None:
            self.decoded_bytes = max(
                1, at_least(0, "decoded_bytes", parse_size(decoded_bytes, "decoded_bytes"))
            )
            check_fits(self.decoded_bytes, or_on_gpu=True)
        self.check_budget(workers=1)
        if shuffle == "global" and 0 < self.decoded_bytes <= host_bytes():
            # Made now, so that the workers which are forked later all use the one.
            for part, budget in zip(self.parts, self.divided(self.decoded_bytes)):
                blueprint = part.blueprint()
                part.shared_cache = DecodedCache(blueprint.spec, blueprint.stored, budget, shared=True)

    def __len__(self) -> int:
        """The windows of an epoch, for all ranks together."""
        return sum(part.quota for part in self.parts)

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

    def orders(self, epoch: int) -> list[EpochOrder]:
        return [
            EpochOrder(
                len(part.dataset),
                self.shuffle,
                draws.key_of(self.seed, part.name) if self.layout else self.seed,
                epoch,
                part.clips,
                part.stretches if part.clips else None,
            )
            for part in self.parts
        ]

    def plan(self, epoch: int, legs: Sequence[Leg], length: int = 0, worker: Worker = ALONE) -> EpochPlan:
        """This rank's share of the last leg, lengthened to at least `length` windows by further shuffles."""
        orders, rank = self.orders(epoch), self.rank()[0]
        if self.layout:
            quotas, key = [part.quota for part in self.parts], draws.key_of("mixture", self.seed, epoch)
            return MixtureOrder(orders, quotas, self._own_legs, key).share(legs, rank, length, worker)
        share = orders[0].share(legs, rank, length, worker)
        return EpochPlan(np.broadcast_to(0, len(share)), [share])

    def settings(self, saved: Mapping[str, Any] | None = None) -> dict[str, Any]:
        """What a saved state must agree on. `saved` are its own settings, if there is one."""
        settings: dict[str, Any] = {PARTS: [[p.name, p.quota] for p in self.parts]} if self.layout else {}
        for part in self.parts:
            prefix = f"{part.name}/" if self.layout else ""
            own = part.dataset.identity((saved or {}).get(f"{prefix}data"))
            if part.clips:
                own["clip_bytes"] = crc32(part.clips.bytes.astype("<i8").tobytes())
            settings |= {prefix + key: value for key, value in own.items()}
        return {**settings, "shuffle": self.shuffle, "seed": self.seed}

    def check_budget(self, workers: int) -> None:
        least = workers * sum(part.least_bytes(bool(self.decoded_bytes)) for part in self.parts)
        if 0 < self.pool_bytes < least:
            raise ValueError(
                f"pool_bytes={self.pool_bytes} must hold two clips per worker: give at least {least}"
            )
        if 0 < self.decoded_bytes < least:
            raise ValueError(
                "decoded_bytes is in bytes, and must hold the frames of four windows per worker and dataset: "
                f"give at least {least}"
            )

    def divided(self, budget: int, decoded: bool = True) -> list[int]:
        """Each part gets the least it needs, and of the rest as much as it adds to the batches' bytes."""
        if not budget or len(self.parts) == 1:
            return [budget] * len(self.parts)
        least = [part.least_bytes(decoded) for part in self.parts]
        weights = [max(1, size) * part.quota for size, part in zip(least, self.parts)]
        return [size + more for size, more in zip(least, apportioned(max(0, budget - sum(least)), weights))]

    def _own_legs(self, leg: Leg) -> list[Leg]:
        budgets = zip(self.divided(leg.pool_bytes, decoded=False), self.divided(leg.decoded_bytes))
        return [replace(leg, pool_bytes=pool, decoded_bytes=decoded) for pool, decoded in budgets]


def _parts(data: WindowDataset | Mixture, shuffle: str | None) -> list[Part]:
    if not isinstance(data, Mixture):
        return [Part("", data, data.stored_frames, len(data), shuffle == "streaming")]
    # The largest `resident_bytes` among the parts is their one budget for vectors.
    frames = [dataset.stored_frames for dataset in data.parts.values()]
    needs = [stored.resident_needs() for stored in frames]
    budget, total = max(stored.resident_bytes for stored in frames), max(1, sum(needs))
    parts = []
    for (name, dataset), own, need in zip(data.parts.items(), frames, needs):
        stored = ShardFrames(own.split, list(own.readers), min(own.resident_bytes, budget * need // total))
        parts.append(Part(name, dataset, stored, data.draws[name], shuffle == "streaming"))
    return parts
