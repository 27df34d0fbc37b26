"""One consumer's pass through its plan: where an epoch's plan, the sources of frames and the assembly meet.

The pass owns its threads, which end with it. The memory for decoded frames is kept from pass to pass on its
owner's shelf, since fresh memory costs more than decoding. It is off the shelf meanwhile, so two passes at
once never share it.
"""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from torch.utils.data import get_worker_info

from playshards.pipeline.batching.assembly import Batch, BatchRequest, BatchSpec
from playshards.pipeline.batching.mixed_request import MixedRequest, shared_cameras
from playshards.pipeline.devices import HOST, Device, Workspace
from playshards.pipeline.loading.planner import Planner
from playshards.pipeline.ordering.epoch_plan import ALONE, EpochOrder, Leg, Share, Worker
from playshards.pipeline.reading.compressed_waves import CompressedWaves
from playshards.pipeline.reading.decoded_cache import CachedSource, DecodedCache
from playshards.pipeline.reading.decoded_waves import DecodedWaves, WaveMemory
from playshards.pipeline.reading.frames import FrameSource, fetching_threads
from playshards.pipeline.threads import ThreadPool

Shelf = list[dict[object, tuple[object, Any]]]

# Planning costs the same few array operations for one batch or for many, all under the GIL.
_PLANNED_WINDOWS, _PLANNED_BATCHES = 256, 4


class EpochPass:
    """Positions `begin` to `end` of a consumer's plan, or to its end. It lasts until the stack closes.

    `device` is where the decoded frames are to be held.
    """

    def __init__(
        self,
        stack: ExitStack,
        planner: Planner,
        epoch: int,
        legs: Sequence[Leg],
        begin: int,
        end: int | None,
        shelf: Shelf,
        threads: int = 0,
        device: Device = HOST,
        worker: Worker = ALONE,
    ) -> None:
        self._planner, self._device, self._kept = planner, device, shelf.pop() if shelf else {}
        self.threads = ThreadPool("playshards-assemble", threads)
        self._fetching = fetching_threads([part.stored.split for part in planner.parts])
        stack.callback(shelf.__setitem__, slice(None), [self._kept])
        for step in (self.threads.join, self.threads.close, self._fetching.close):
            stack.callback(step)

        self.plan, self._orders = planner.plan(epoch, legs, end or 0, worker), planner.orders(epoch)
        self.end = len(self.plan) if end is None else end
        self.batch_specs = [part.batch_spec() for part in planner.parts]
        self._cameras = shared_cameras(planner.layout, self.batch_specs) if planner.layout else {}
        self._requested, self._done = self.plan.counts(0, begin), self.plan.counts(0, begin)
        self._done_before = begin
        ends, budgets = self.plan.counts(0, self.end), planner.divided(planner.decoded_bytes // worker.count)
        own_legs = planner.own_legs(legs[-1], worker.count)
        if planner.shuffle == "auto":
            budgets = [budget // worker.count for budget in planner.divided(planner.decoded_bytes)]
        self._sources = [
            self._source(n, *own) for n, own in enumerate(zip(self._done, ends, budgets, own_legs))
        ]
        self._planned: tuple[slice, BatchRequest | MixedRequest] | None = None

    def request(self, begin: int, end: int) -> Callable[[Workspace], Batch]:
        """Start on the next positions. The result makes their batch, on any thread."""
        if self._planned is None or end > self._planned[0].stop:
            span = slice(begin, self._horizon(begin, end))
            self._planned = span, self._request(span)
        span, request = self._planned
        return partial(request.batch, slice(begin - span.start, end - span.start))

    def done_before(self, position: int) -> None:
        """All batches before this position have been made."""
        for part, count in enumerate(self.plan.counts(self._done_before, position)):
            if count:
                self._done[part] += count
                self._sources[part].done_before(self._done[part])
        self._done_before = position

    def _horizon(self, begin: int, end: int) -> int:
        """The end of as many batches like this one as every part can plan now."""
        size, plan = end - begin, self.plan
        batches = max(_PLANNED_BATCHES, -(-_PLANNED_WINDOWS * min(2, len(plan.parts)) // size))
        stop = min(self.end, begin + size * (batches if self.batch_specs[0].spec.pad else 1))
        for part, wanted in enumerate(plan.counts(begin, stop)):
            first = self._requested[part]
            if wanted and (possible := self._sources[part].horizon(first, first + wanted) - first) < wanted:
                later = np.flatnonzero(plan.sources[begin:stop] == part)[possible:]
                stop = begin + int(later[0]) // size * size if len(later) else stop
        return max(end, stop)

    def _request(self, span: slice) -> BatchRequest | MixedRequest:
        layout, requests = self._planner.layout, {}
        for part, count in enumerate(self.plan.counts(span.start, span.stop)):
            if count:
                first, self._requested[part] = self._requested[part], self._requested[part] + count
                share, batch_spec = self.plan.parts[part], self.batch_specs[part]
                idx, laps = share.idx[first : first + count], share.laps[first : first + count]
                windows = batch_spec.spec.windows(idx, self._orders[part].keys(idx, laps))
                frames = self._sources[part].frames_for(first, first + count)
                requests[part] = BatchRequest(batch_spec, windows, frames, laps != 0)
        return (
            MixedRequest(layout, self._cameras, self.plan.sources[span], requests) if layout else requests[0]
        )

    def _source(self, number: int, begin: int, end: int, budget: int, leg: Leg) -> FrameSource:
        """Where a part's frames come from. `budget` and `leg` are this worker's and this part's own."""
        part, share, shuffle = self._planner.parts[number], self.plan.parts[number], self._planner.shuffle
        batch_spec, device = self.batch_specs[number], self._device
        spec, stored = batch_spec.spec, batch_spec.stored
        if begin == end or not (budget or part.clips):
            return FrameSource(stored, self._fetching)
        if not budget:
            return CompressedWaves(stored, self._fetching, share.wave_edges(begin, end), spec, share.idx)

        # The budget is for waves, for a cache, or for both. What fits whole is decoded once for all epochs.
        for_waves = budget if shuffle in ("streaming", None) and part.all_bytes() > budget else 0
        for_waves = leg.decoded_bytes if shuffle == "auto" else for_waves
        on_device = frozenset(() if device.is_cpu else batch_spec.device_fields())
        shared = part.shared_cache if shuffle == "global" or get_worker_info() else None
        if shared and not on_device and not for_waves and shared.steps == stored.steps:
            return CachedSource(stored, self._fetching, shared, self.threads)
        cache, memory = self._keep(
            number,
            (budget, for_waves, on_device, stored.steps),
            lambda: (
                DecodedCache(spec, stored, budget - for_waves, device, on_device),
                WaveMemory(for_waves, device, on_device),
            ),
        )
        if not for_waves:
            return CachedSource(stored, self._fetching, cache, self.threads)
        if shuffle is None:
            share = replace(share, waves=part.stretches().waves_in_order(share.idx, budget))
        edges = share.wave_edges(begin, end)
        rows_read = partial(_rows_read, batch_spec, self._orders[number], share)
        return DecodedWaves(
            stored, self._fetching, cache, self.threads, memory, edges, rows_read, shuffle == "auto"
        )

    def held_bytes(self) -> int:
        """The decoded frames in memory."""
        shared = [
            source.cache
            for source in self._sources
            if isinstance(source, CachedSource) and source.cache.shared
        ]
        return sum(
            memory.held_bytes() for memory in (*shared, *(m for _, own in self._kept.values() for m in own))
        )

    def _keep(self, owner: object, purpose: object, make: Callable[[], Any]) -> Any:
        """Memory that outlives the pass. It is made anew if its purpose has changed."""
        if owner not in self._kept or self._kept[owner][0] != purpose:
            self._kept.pop(owner, None)
            self._kept[owner] = purpose, make()
        return self._kept[owner][1]


def _rows_read(
    batch_spec: BatchSpec, order: EpochOrder, share: Share, begin: int, end: int
) -> dict[str, np.ndarray]:
    idx = share.idx[begin:end]
    return batch_spec.spec.rows_read(idx, order.keys(idx, share.laps[begin:end]))
