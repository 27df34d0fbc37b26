"""`Planner`: a loader's or a stream's data and settings, and the order that follows from them."""

import operator
from typing import Any

import torch
from torch.utils.data import get_worker_info

from playshards.pipeline.arguments import check_choice
from playshards.pipeline.batching.batch_spec import BatchSpec
from playshards.pipeline.batching.mixed_layout import MixedLayout
from playshards.pipeline.datasets.mixture import Mixture
from playshards.pipeline.datasets.window_dataset import WindowDataset
from playshards.pipeline.ordering.order import Order
from playshards.pipeline.ordering.part import SHUFFLES, Part, Shuffle
from playshards.pipeline.ordering.ranks import host_bytes, resolve_rank
from playshards.pipeline.reading.frames import ShardFrames
from playshards.shard_tools.sizes import parse_size
from playshards.shard_tools.storage.locations import Location

DECODED_BYTES = 2 << 30  # the order depends on it, so the default is the same on every machine


def check_fits(decoded_bytes: int, or_on_gpu: bool = False) -> None:
    """Refuse a budget that exceeds this rank's memory, and name one that would do."""
    room = host_bytes()
    where = "the memory that this rank may use"
    if or_on_gpu and decoded_bytes > room and torch.cuda.is_available():
        room = torch.cuda.get_device_properties("cuda").total_memory
        where = "the GPU's memory"
    if decoded_bytes > room:
        raise ValueError(
            f"decoded_bytes={decoded_bytes} is more than {where}, which is {room / 2**30:.1f} GiB: "
            f"half of that would do, decoded_bytes={room // 2}"
        )


class Planner:
    """The arguments are those of `WindowStream`. A lone dataset is the one part "" of a mixture.

    Attributes:
        datasets: Each part's dataset, by name.
        stored: Each part's frames in the shards.
        frame_caches: Each part's way into the machine's frame cache.
        layout: What a mixture's batch holds, or None for a lone dataset.
        epoch_requests: The epochs that a stream's `set_epoch` has asked for, which its loaders follow.
    """

    def __init__(
        self,
        data: WindowDataset | Mixture,
        shuffle: Shuffle,
        seed: int,
        rank: int | None,
        world_size: int | None,
        decoded_bytes: int | str | None,
        frame_cache_bytes: int | str | None = None,
        frame_cache_dir: Location | None = None,
    ) -> None:
        check_choice("shuffle", shuffle, SHUFFLES)
        _check_data(data)
        self.data = data
        self.shuffle = shuffle
        self.seed = operator.index(seed)
        if isinstance(data, Mixture):
            self.datasets = dict(data.parts)
            self.layout: MixedLayout | None = data.layout
            self._quotas = list(data.draws.values())
            self.stored = _sharing_resident_bytes([part.stored_frames for part in data.parts.values()])
        else:
            self.datasets = {"": data}
            self.layout = None
            self._quotas = [data.drawn_windows]
            self.stored = [data.stored_frames]
        self.frame_caches = [
            dataset.frame_cache.with_settings(frame_cache_bytes, frame_cache_dir)
            for dataset in self.datasets.values()
        ]

        self._given_rank = (rank, world_size)
        self._owners_rank = resolve_rank(rank, world_size)
        self.epoch_requests: list[int] = []
        self._parts: list[Part] = []
        self._orders: dict[tuple[Any, ...], Order] = {}

        if decoded_bytes is None:
            decoded_bytes = getattr(data, "decoded_bytes", None)  # CALVIN's drop-in has its own
        self.budget_given = decoded_bytes is not None
        self.decoded_bytes = DECODED_BYTES
        if decoded_bytes is not None:
            self.decoded_bytes = parse_size(decoded_bytes, "decoded_bytes")
            self._check_budget()

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_owners_rank": self.rank(), "_orders": {}}

    def rank(self) -> tuple[int, int]:
        """This process's rank, and the number of ranks.

        They are looked up late, since frameworks build their datasets before the process group. A spawned
        worker has no group, and goes by what its owner knew.
        """
        if get_worker_info() and self._owners_rank[1] > 1:
            return self._owners_rank
        return resolve_rank(*self._given_rank)

    def batch_specs(self) -> list[BatchSpec]:
        """How each part's batches are made now. Each call gives frames that count their decodes anew."""
        return [
            dataset.batch_spec().resizing_early(stored, enlarging=True)
            for dataset, stored in zip(self.datasets.values(), self.stored)
        ]

    def parts(self) -> list[Part]:
        """The datasets as the order sees them. They are made anew if a transform has resized a camera."""
        batch_specs = self.batch_specs()
        if [part.fields for part in self._parts] != [each.stored.fields for each in batch_specs]:
            migrated = {part.name: part.migrated for part in self._parts}
            self._parts = list(map(self._part, self.datasets, batch_specs, self._quotas))
            for part in self._parts:
                part.migrated = migrated.get(part.name)
            self._orders = {}
        return self._parts

    def order(self, workers: int = 1, fixed_length: bool = False) -> Order:
        """This job's order."""
        parts = self.parts()
        job = (self.shuffle, self.seed, self.rank()[1], self.decoded_bytes, workers, fixed_length)
        if job not in self._orders:
            self._orders[job] = Order(parts, *job)
        return self._orders[job]

    def _part(self, name: str, batch_spec: BatchSpec, quota: int) -> Part:
        fields = batch_spec.stored.fields
        split = batch_spec.stored.split
        key_step = 1
        if fields:
            largest = max(fields.values(), key=lambda field: field.frame_bytes)
            key_step = int(split.reader(largest.name).step)
        weights = self.datasets[name].window_weights
        return Part(name, batch_spec.spec, weights, quota, fields, split.clips.first_rows, key_step)

    def _check_budget(self) -> None:
        """Any budget will do, but one below a frame was meant in another unit."""
        frame_bytes = max(sum(field.frame_bytes for field in part.fields.values()) for part in self.parts())
        if self.decoded_bytes < frame_bytes:
            raise ValueError(
                f'decoded_bytes is in bytes, or a size such as "8GiB": give at least {frame_bytes}'
            )
        check_fits(self.decoded_bytes, or_on_gpu=True)


def _check_data(data: WindowDataset | Mixture) -> None:
    if not isinstance(data, WindowDataset | Mixture):
        raise TypeError(f"give a WindowDataset or a Mixture, not a {type(data).__name__}")
    if isinstance(data, WindowDataset) and not len(data):
        raise ValueError(
            f"{data.split.store.where('')} has no windows: no range that was chosen is longer than "
            f"min_window_size={data.min_window_size}"
        )
    kinds = [type(data)]
    if isinstance(data, Mixture):
        kinds += map(type, data.parts.values())
    for kind in kinds:
        if kind.__getitem__ not in (WindowDataset.__getitem__, Mixture.__getitem__):
            raise TypeError(
                f"loaders and streams make whole batches, and would not call {kind.__name__}.__getitem__: do "
                "its work in WindowLoader(on_batch=...), in the DataLoader's collate_fn, or in transforms="
            )


def _sharing_resident_bytes(frames: list[ShardFrames]) -> list[ShardFrames]:
    """The largest `resident_bytes` among the parts is their one budget for vectors."""
    budget = max(stored.resident_bytes for stored in frames)
    needs = [stored.resident_needs() for stored in frames]
    shared = []
    for stored, need in zip(frames, needs):
        own_bytes = min(stored.resident_bytes, budget * need // max(1, sum(needs)))
        shared.append(ShardFrames(stored.split, list(stored.readers), own_bytes))
    return shared
