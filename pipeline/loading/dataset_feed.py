"""One dataset as a stream sees it: its orders, and the way that a pass gets its frames."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import numpy as np
from zlib_ng.zlib_ng import crc32

from playshards.pipeline.datasets.window_dataset import WindowDataset
from playshards.pipeline.loading.epoch_pass import DatasetPass, Pass, Route
from playshards.pipeline.loading.resources import Resources
from playshards.pipeline.ordering.epoch_order import EpochOrder
from playshards.pipeline.ordering.itinerary import Itinerary
from playshards.pipeline.ordering.stretches import Stretches
from playshards.pipeline.reading.compressed_waves import CompressedWaves, clip_costs
from playshards.pipeline.reading.decoded_cache import CacheSupply, DecodedCache
from playshards.pipeline.reading.decoded_waves import DecodedWaves, WaveMemory
from playshards.pipeline.reading.fetching import RangeFetcher
from playshards.pipeline.reading.frames import Supply
from playshards.pipeline.reading.stored_frames import DirectSupply, StoredFrames


class DatasetFeed:
    def __init__(self, dataset: WindowDataset, stored: StoredFrames, shuffle: str | None) -> None:
        self.dataset, self.stored, self._shuffle = dataset, stored, shuffle
        self.clips = clip_costs(dataset.blueprint().spec, stored) if shuffle == "streaming" else None
        self._shared_cache: DecodedCache | None = None

    def __len__(self) -> int:
        return len(self.dataset)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_shared_cache": None}

    @property
    def parts(self) -> Sequence["DatasetFeed"]:
        return [self]

    @cached_property
    def stretches(self) -> Stretches:
        readers = self.stored.readers
        sizes = {name: reader.field.frame_bytes for name, reader in readers.items()}
        step = int(np.median(np.diff(readers[max(sizes, key=sizes.__getitem__)].starts))) if sizes else 1
        return Stretches(self.dataset.blueprint().spec, sizes, self.stored.split.clips.first_rows, step)

    def least_bytes(self, decoded: bool) -> int:
        """The smallest budget for one worker, of decoded frames or else of compressed clips."""
        if decoded:
            return self.stretches.least_budget
        return 2 * int(self.clips.bytes.max()) if self.clips else 0

    def share_cache(self, decoded_bytes: int) -> None:
        """Make the cache now, so that workers which are forked later all use the one."""
        self._shared_cache = DecodedCache(
            self.dataset.blueprint().spec, self.stored, decoded_bytes, shared=True
        )

    def settings(self) -> dict[str, Any]:
        blueprint = self.dataset.blueprint()
        settings = {**blueprint.settings, **blueprint.spec.settings(), "pad_with": blueprint.pad_with}
        if self.clips:
            settings["clip_bytes"] = crc32(self.clips.bytes.astype("<i8").tobytes())
        return settings

    def order(self, seed: int, epoch: int) -> EpochOrder:
        return EpochOrder(
            len(self), self._shuffle, seed, epoch, self.clips, self.stretches if self.clips else None
        )

    def open_pass(self, route: Route, resources: Resources) -> Pass:
        order = self.order(route.seed, route.epoch)
        share = order.share(route.legs, route.rank, route.end or 0, route.worker)
        itinerary = Itinerary(self.dataset.blueprint().spec, order, share)
        end = len(share) if route.end is None else route.end
        return self.follow(itinerary, route.begin, end, route.decoded_bytes // route.worker.count, resources)

    def follow(
        self, itinerary: Itinerary, begin: int, end: int, decoded_bytes: int, resources: Resources
    ) -> DatasetPass:
        """A pass over these positions. `decoded_bytes` is this worker's and this part's own."""
        supply = self._supply(itinerary, begin, end, decoded_bytes if begin < end else 0, resources)
        return DatasetPass(self.dataset.blueprint(), itinerary, end, supply)

    def _supply(
        self, itinerary: Itinerary, begin: int, end: int, budget: int, resources: Resources
    ) -> Supply:
        stored, threads, device = self.stored, resources.threads, resources.device
        fetcher = RangeFetcher(stored.split, resources.fetching)
        remote = None if stored.split.store.direct else fetcher
        if not budget:
            if self.clips:
                return CompressedWaves(itinerary.spec, stored, itinerary.share, begin, end, fetcher)
            return DirectSupply(stored, remote)
        on_device = frozenset(() if device.is_cpu else self.dataset.blueprint().device_fields())
        # What fits whole is decoded once for all epochs, whatever the order.
        if self._shuffle == "global" or self.stretches.all_bytes <= budget:
            if self._shared_cache and not on_device:
                return CacheSupply(self._shared_cache, stored, threads, remote)
            make: Any = partial(DecodedCache, itinerary.spec, stored, budget, device, on_device)
            return CacheSupply(resources.keep(self, (budget, on_device), make), stored, threads, remote)
        if self._shuffle is None:
            waves = self.stretches.waves_in_order(itinerary.share.idx, budget)
            itinerary = replace(itinerary, share=replace(itinerary.share, waves=waves))
        memory = resources.keep(self, (budget, on_device), partial(WaveMemory, budget, device, on_device))
        return DecodedWaves(itinerary, stored, begin, end, memory, threads, remote)
