"""`Planner`: what a stream has been told, and the plan of each epoch that follows from it.

One dataset is a mixture of one part. The stream's own iterators and its loaders all go by its planner.
"""

import operator
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from fractions import Fraction
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch.utils.data import get_worker_info
from zlib_ng.zlib_ng import crc32

from playshards.pipeline import draws
from playshards.pipeline.arguments import at_least
from playshards.pipeline.batching.assembly import BatchSpec
from playshards.pipeline.datasets.mixture import Mixture
from playshards.pipeline.datasets.window_dataset import WindowDataset
from playshards.pipeline.ordering.auto import AutoStretches
from playshards.pipeline.ordering.epoch_plan import ALONE, EpochOrder, EpochPlan, Leg, Worker
from playshards.pipeline.ordering.mixture_order import MixtureOrder, apportioned
from playshards.pipeline.ordering.ranks import host_bytes, resolve_rank
from playshards.pipeline.ordering.waves import Stretches
from playshards.pipeline.reading.compressed_waves import clip_costs
from playshards.pipeline.reading.decoded_cache import DecodedCache
from playshards.pipeline.reading.frames import ShardFrames
from playshards.shard_tools import ranges
from playshards.shard_tools.format.manifest import checksum_of
from playshards.shard_tools.sizes import parse_size

POOL_BYTES = 4 << 30
AUTO_BYTES = 2 << 30  # the order depends on it, so it is the same on every machine
POOR_MIXING = 0.75  # of a global shuffle's episodes per batch
_JUDGED_BATCHES = 100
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
        self, name: str, dataset: WindowDataset, stored: ShardFrames, quota: int, shuffle: str | None
    ) -> None:
        self.name, self.dataset, self.stored, self.quota = name, dataset, stored, quota
        self.clips = clip_costs(dataset.batch_spec().spec, stored) if shuffle == "streaming" else None
        self._auto = shuffle == "auto"
        if dataset.window_weights is not None and shuffle not in ("auto", "global"):
            raise ValueError(f'a dataset with weights needs shuffle="auto" or "global", not {shuffle!r}')
        self.shared_cache: DecodedCache | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "shared_cache": None}

    def batch_spec(self) -> BatchSpec:
        # The other shuffles count frames as they are stored, so larger ones would not fit their budgets.
        return self.dataset.batch_spec().resizing_early(self.stored, enlarging=self._auto)

    def stretches(self) -> Stretches:
        batch_spec, readers = self.batch_spec(), self.stored.readers
        fields = (batch_spec.stored if self._auto else self.stored).fields
        sizes = {name: fields[name].frame_bytes for name in batch_spec.spec.outputs.counted_fields}
        step = readers[max(sizes, key=sizes.__getitem__)].step if sizes else 1
        kind = AutoStretches if self._auto else Stretches
        return kind(batch_spec.spec, sizes, self.stored.split.clips.first_rows, step)

    @cached_property
    def frame_counts(self) -> dict[str, int]:
        """Per field, how many frames the windows can reach."""
        reached = self.dataset.batch_spec().spec.reached_rows()
        return {name: int(ranges.lengths(rows).sum()) for name, rows in reached.items()}

    def all_bytes(self) -> int:
        """The size of all frames, once decoded. Beside cameras the vectors have memory of their own."""
        fields = list(self.batch_spec().stored.fields.values())
        counted = [field for field in fields if not field.low_dimensional] or fields
        return sum(field.frame_bytes * self.frame_counts[field.name] for field in counted)

    def least_bytes(self, decoded: bool) -> int:
        """The smallest budget for one worker, of decoded frames or else of compressed clips."""
        if decoded:
            return self.stretches().least_budget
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
        self.shuffle, self.seed, self.budget_given = shuffle, operator.index(seed), decoded_bytes is not None
        self.layout = data.layout if isinstance(data, Mixture) else None
        self.parts = _parts(data, shuffle)
        self._mixing_checked = False
        self.epoch_request = [0]  # a new list for each call of set_epoch, which loaders watch for
        self._given_rank, self._owners_rank = given_rank, resolve_rank(*given_rank)
        pooled = shuffle == "streaming" and decoded_bytes is None
        pool_bytes = parse_size(pool_bytes, "pool_bytes")
        self.pool_bytes = at_least(1, "pool_bytes", pool_bytes) if pooled else 0
        self.decoded_bytes = AUTO_BYTES if shuffle == "auto" else 0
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
        if shuffle in ("global", "auto") and 0 < self.decoded_bytes <= host_bytes():
            # Made now, so that the workers which are forked later all use the one.
            for part, budget in zip(self.parts, self.divided(self.decoded_bytes)):
                if shuffle == "global" or part.all_bytes() <= budget:
                    batch_spec = part.batch_spec()
                    part.shared_cache = DecodedCache(batch_spec.spec, batch_spec.stored, budget, shared=True)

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
            self.rank()[1],
            self.pool_bytes,
            0,
            self.decoded_bytes if self.shuffle in ("streaming", "auto") else 0,
        )

    def orders(self, epoch: int) -> list[EpochOrder]:
        return [
            EpochOrder(
                len(part.dataset),
                self.shuffle,
                draws.key_of(self.seed, part.name) if self.layout else self.seed,
                epoch,
                part.clips,
                part.stretches() if self.shuffle in ("streaming", "auto") else None,
                part.dataset.window_weights,
            )
            for part in self.parts
        ]

    def plan(self, epoch: int, legs: Sequence[Leg], length: int = 0, worker: Worker = ALONE) -> EpochPlan:
        """This rank's share of the last leg, lengthened to at least `length` windows by further shuffles."""
        orders, rank = self.orders(epoch), self.rank()[0]
        if self.layout or self.shuffle == "auto" or orders[0].weights is not None:
            quotas, key = [part.quota for part in self.parts], draws.key_of("mixture", self.seed, epoch)
            return MixtureOrder(orders, quotas, self.own_legs, key).share(legs, rank, length, worker)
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
            if self.shuffle == "auto":
                sizes = [field.frame_bytes for field in part.batch_spec().stored.fields.values()]
                own["frame_bytes"] = checksum_of(
                    [sizes, part.stretches().step, crc32(part.stretches().clip_rows.astype("<i8").data)]
                )
            settings |= {prefix + key: value for key, value in own.items()}
        return {**settings, "shuffle": self.shuffle, "seed": self.seed}

    def check_budget(self, workers: int) -> None:
        if self.shuffle == "auto":  # any budget will do, but one below a frame was meant in another unit
            frame = max(
                sum(field.frame_bytes for field in part.batch_spec().stored.fields.values())
                for part in self.parts
            )
            if self.decoded_bytes < frame:
                raise ValueError(
                    f'decoded_bytes is in bytes, or a size such as "8GiB": give at least {frame}'
                )
            return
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
        if self.shuffle != "auto":
            return [
                size + more for size, more in zip(least, apportioned(max(0, budget - sum(least)), weights))
            ]
        # Here no part needs any, and one that fits whole leaves what it can spare to the others.
        whole, budgets = [part.all_bytes() for part in self.parts], [0] * len(weights)
        for n in sorted(
            np.flatnonzero(np.array(weights, object) > 0), key=lambda n: Fraction(whole[n], weights[n])
        ):
            budgets[n] = min(whole[n], budget * weights[n] // sum(weights))
            budget, weights[n] = budget - budgets[n], 0
        return budgets

    def own_legs(self, leg: Leg, workers: int) -> list[Leg]:
        """Each part's own leg, for one worker. Under "auto", its `decoded_bytes` are those for waves."""
        if self.shuffle != "auto":
            leg = leg.per_worker(workers)
            budgets = zip(self.divided(leg.pool_bytes, decoded=False), self.divided(leg.decoded_bytes))
            return [replace(leg, pool_bytes=pool, decoded_bytes=decoded) for pool, decoded in budgets]
        legs = []
        for part, budget in zip(self.parts, self.divided(leg.decoded_bytes)):
            stretches, weights, stretch, waves = part.stretches(), part.dataset.window_weights, 0, 0
            assert isinstance(stretches, AutoStretches)
            if part.all_bytes() > budget:
                # With repeats a stretch can have twice the windows, and so comes up twice as often.
                uneven = weights is not None and weights[weights > 0].min() < weights.max()
                repeats = uneven or part.quota > part.dataset.drawn_windows
                windows, share = part.quota // (leg.world_size * workers), part.quota / len(self)
                stretch, waves = stretches.choose(
                    windows, budget // workers, share * (1 + repeats), part.all_bytes()
                )
            legs.append(replace(leg, decoded_bytes=waves, stretch=stretch))
        return legs

    def check_mixing(self, plan: EpochPlan, batch_size: int) -> None:
        if self.shuffle == "streaming" and batch_size > 1 and not self._mixing_checked:
            self._mixing_checked, (found, expected) = True, self.mixing(plan, batch_size)
            if found < POOR_MIXING * expected:
                warnings.warn(
                    f'under shuffle="streaming", a batch has only {found:.1f} episodes, where a global '
                    f'shuffle gives {expected:.1f}: use shuffle="auto", or a larger budget',
                    stacklevel=3,
                )

    def mixing(self, plan: EpochPlan, batch_size: int) -> tuple[float, float]:
        """The distinct episodes in a batch of this plan, and in one of a global shuffle."""
        size = min(batch_size, len(plan))
        if not size:
            return 0.0, 0.0
        firsts = np.unique(np.linspace(0, len(plan) // size - 1, _JUDGED_BATCHES).astype(np.int64)) * size
        positions = (firsts[:, None] + np.arange(size)).ravel()
        episodes, expected = np.empty(len(positions), np.int64), 0.0
        for number, (part, share) in enumerate(zip(self.parts, plan.parts)):
            spec, own = part.dataset.batch_spec().spec, plan.sources[positions] == number
            places = (
                positions
                if len(self.parts) == 1
                else np.flatnonzero(plan.sources == number).searchsorted(positions[own])
            )
            of_range = np.unique(spec.bounds.episode_lasts, return_inverse=True)[1]
            episodes[own] = of_range[spec.table.owners[share.idx[places]]] * len(self.parts) + number
            mass = np.bincount(
                of_range, np.bincount(spec.table.owners, part.dataset.window_weights, len(of_range))
            )
            expected += float(np.sum(1 - (1 - mass / mass.sum() * part.quota / len(self)) ** size))
        return float(np.mean([len(set(batch)) for batch in episodes.reshape(-1, size).tolist()])), expected


def _parts(data: WindowDataset | Mixture, shuffle: str | None) -> list[Part]:
    if not isinstance(data, Mixture):
        return [Part("", data, data.stored_frames, data.drawn_windows, shuffle)]
    # The largest `resident_bytes` among the parts is their one budget for vectors.
    frames = [dataset.stored_frames for dataset in data.parts.values()]
    needs = [stored.resident_needs() for stored in frames]
    budget, total = max(stored.resident_bytes for stored in frames), max(1, sum(needs))
    parts = []
    for (name, dataset), own, need in zip(data.parts.items(), frames, needs):
        stored = ShardFrames(own.split, list(own.readers), min(own.resident_bytes, budget * need // total))
        parts.append(Part(name, dataset, stored, data.draws[name], shuffle))
    return parts
