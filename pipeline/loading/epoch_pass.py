"""One reader's pass through a plan: where the plan, the sources of frames and the assembly meet.

The pass owns its threads, which end with it. The memory for decoded frames is kept from pass to pass on its
owner's shelf, since fresh memory costs more than decoding. It is off the shelf meanwhile, so two passes at
once never share it.
"""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import numpy as np

from playshards.pipeline.batching.assembly import Batch, BatchRequest, BatchSpec
from playshards.pipeline.batching.mixed_request import MixedRequest, shared_cameras
from playshards.pipeline.devices import HOST, Device, Workspace
from playshards.pipeline.loading.planner import Planner
from playshards.pipeline.ordering.order import Order
from playshards.pipeline.ordering.plan import Plan, Share
from playshards.pipeline.reading.decoded_cache import CachedSource, DecodedCache
from playshards.pipeline.reading.decoded_waves import DecodedWaves, WaveMemory
from playshards.pipeline.reading.frames import FrameSource, fetching_threads
from playshards.pipeline.threads import ThreadPool
from playshards.shard_tools.sizes import ceil_div

Shelf = list[dict[object, tuple[object, Any]]]

# Requesting costs the same few array operations for one batch or for many, all under the GIL.
_REQUESTED_WINDOWS = 256
_REQUESTED_BATCHES = 4


class EpochPass:
    """The steps of a plan, which are asked for in order. It lasts until the stack closes.

    `device` is where the decoded frames are to be held.
    """

    def __init__(
        self,
        stack: ExitStack,
        planner: Planner,
        order: Order,
        plan: Plan,
        shelf: Shelf,
        threads: int = 0,
        device: Device = HOST,
    ) -> None:
        self.plan = plan
        self.batch_specs = planner.batch_specs()
        self._layout = planner.layout
        self._cameras = shared_cameras(planner.layout, self.batch_specs) if planner.layout else {}
        self._device = device

        self._kept = shelf.pop() if shelf else {}
        self.threads = ThreadPool("playshards-assemble", threads)
        self._fetching = fetching_threads([stored.split for stored in planner.stored])
        stack.callback(shelf.__setitem__, slice(None), [self._kept])
        for step in (self.threads.join, self.threads.close, self._fetching.close):
            stack.callback(step)

        self._sources = [
            self._source(number, budget, order.wave_bytes(number))
            for number, budget in enumerate(order.budgets)
        ]
        self._requested = [0] * len(plan.shares)  # of each part's windows
        self._done = [0] * len(plan.shares)
        self._done_steps = 0
        self._latest: tuple[slice, BatchRequest | MixedRequest] | None = None

    def request(self, begin: int, end: int) -> Callable[[Workspace], Batch]:
        """Start on the next steps. The result makes their batch, on any thread."""
        if self._latest is None or end > self._latest[0].stop:
            steps = slice(begin, self._horizon(begin, end))
            self._latest = (steps, self._request(steps))
        steps, request = self._latest
        return partial(request.batch, slice(begin - steps.start, end - steps.start))

    def done_before(self, step: int) -> None:
        """All batches before this step have been made."""
        for part, count in enumerate(self.plan.counts(self._done_steps, step)):
            if count:
                self._done[part] += count
                self._sources[part].done_before(self._done[part])
        self._done_steps = step

    def _horizon(self, begin: int, end: int) -> int:
        """The end of as many batches like this one as every part can request now."""
        size = end - begin
        batches = 1
        if self.batch_specs[0].spec.pad:
            windows = _REQUESTED_WINDOWS * min(2, len(self._sources))
            batches = max(_REQUESTED_BATCHES, ceil_div(windows, size))
        stop = min(len(self.plan), begin + size * batches)
        for part, wanted in enumerate(self.plan.counts(begin, stop)):
            if not wanted:
                continue
            first = self._requested[part]
            possible = self._sources[part].horizon(first, first + wanted) - first
            if possible < wanted:
                too_late = np.flatnonzero(self.plan.sources[begin:stop] == part)[possible:]
                if len(too_late):
                    stop = begin + int(too_late[0]) // size * size
        return max(end, stop)

    def _request(self, steps: slice) -> BatchRequest | MixedRequest:
        requests = {}
        for part, count in enumerate(self.plan.counts(steps.start, steps.stop)):
            if not count:
                continue
            own = slice(self._requested[part], self._requested[part] + count)
            self._requested[part] = own.stop
            share = self.plan.shares[part]
            batch_spec = self.batch_specs[part]
            windows = batch_spec.spec.windows(share.idx[own], share.keys[own])
            frames = self._sources[part].frames_for(own.start, own.stop)
            requests[part] = BatchRequest(batch_spec, windows, frames, share.is_repeat[own].copy())
        if self._layout is None:
            return requests[0]
        return MixedRequest(self._layout, self._cameras, self.plan.sources[steps], requests)

    def _source(self, number: int, budget: int, wave_bytes: int) -> FrameSource:
        """Where a part's frames come from. What its waves leave of the budget keeps frames for later."""
        share = self.plan.shares[number]
        batch_spec = self.batch_specs[number]
        stored = batch_spec.stored
        if not len(share) or not budget:
            return FrameSource(stored, self._fetching)
        on_device = frozenset(() if self._device.is_cpu else batch_spec.device_fields())
        cache, memory = self._keep(
            number,
            (budget, wave_bytes, on_device, stored.steps),
            lambda: (
                DecodedCache(batch_spec.spec, stored, budget - wave_bytes, self._device, on_device),
                WaveMemory(wave_bytes, self._device, on_device),
            ),
        )
        edges = share.wave_edges()
        if not edges or not wave_bytes:
            return CachedSource(stored, self._fetching, cache, self.threads)
        rows_read = partial(_rows_read, batch_spec, share)
        return DecodedWaves(stored, self._fetching, cache, self.threads, memory, edges, rows_read, True)

    def held_bytes(self) -> int:
        """The decoded frames in memory."""
        return sum(memory.held_bytes() for _, own in self._kept.values() for memory in own)

    def _keep(self, owner: object, purpose: object, make: Callable[[], Any]) -> Any:
        """Memory that outlives the pass. It is made anew if its purpose has changed."""
        if owner not in self._kept or self._kept[owner][0] != purpose:
            self._kept.pop(owner, None)
            self._kept[owner] = (purpose, make())
        return self._kept[owner][1]


def _rows_read(batch_spec: BatchSpec, share: Share, begin: int, end: int) -> dict[str, np.ndarray]:
    return batch_spec.spec.rows_read(share.idx[begin:end], share.keys[begin:end])
