"""One reader's pass through a plan: where the plan, the sources of frames and the assembly meet.

The pass owns its threads, which end with it. The memory for decoded frames is kept from pass to pass on its
owner's shelf, since fresh memory costs more than decoding. It is off the shelf meanwhile, so two passes at
once never share it.
"""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial

import numpy as np
from torch.utils.data import get_worker_info

from playshards.pipeline.batching.assembly import Batch, BatchRequest
from playshards.pipeline.batching.batch_spec import BatchSpec
from playshards.pipeline.batching.mixed_request import MixedRequest, shared_cameras
from playshards.pipeline.devices import HOST, Device, Workspace
from playshards.pipeline.loading.planner import Planner
from playshards.pipeline.ordering.order import Order
from playshards.pipeline.ordering.plan import Plan, Share
from playshards.pipeline.ordering.ranks import host_bytes, ranks_on_node
from playshards.pipeline.reading.fetching import fetching_threads
from playshards.pipeline.reading.frame_cache import CachedFrames
from playshards.pipeline.reading.rank_memory import RankMemory
from playshards.pipeline.reading.source import FrameSource
from playshards.pipeline.threads import ThreadPool
from playshards.shard_tools.sizes import ceil_div
from playshards.shard_tools.storage.machine import unused_memory

Shelf = list[dict[int, tuple[object, RankMemory]]]
"""Empty, or one item: for each part, its memory and what that was made for."""

# Requesting costs the same few array operations for one batch or for many, all under the GIL.
_REQUESTED_WINDOWS = 256
_REQUESTED_BATCHES = 4


class EpochPass:
    """The steps of a plan, which are asked for in order. It lasts until the stack closes.

    `device` is where the rank's own decoded frames are to be held. `cache_is_too_slow` says that the training
    loop has had to wait for an earlier pass, although that decoded nothing.

    Attributes:
        sources: Each part's source of frames.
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
        cache_is_too_slow: bool = False,
    ) -> None:
        self.plan = plan
        self.batch_specs = planner.batch_specs()
        self._layout = planner.layout
        self._cameras = shared_cameras(planner.layout, self.batch_specs) if planner.layout else {}
        self._device = device
        self._cache_is_too_slow = cache_is_too_slow

        self._shelved = shelf.pop() if shelf else {}
        self.threads = ThreadPool("playshards-assemble", threads)
        self._fetching = fetching_threads([stored.split for stored in planner.stored])
        stack.callback(shelf.__setitem__, slice(None), [self._shelved])
        for step in (self.threads.join, self.threads.close, self._fetching.close):
            stack.callback(step)

        self.sources = [
            self._source(part, cached, self._memory(planner, order, part, cached))
            for part, cached in enumerate(self._open_caches(planner))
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
                self.sources[part].done_before(self._done[part])
        self._done_steps = step

    def _horizon(self, begin: int, end: int) -> int:
        """The end of as many batches like this one as every part can request now."""
        size = end - begin
        batches = 1
        if self.batch_specs[0].spec.pad:
            windows = _REQUESTED_WINDOWS * min(2, len(self.sources))
            batches = max(_REQUESTED_BATCHES, ceil_div(windows, size))
        stop = min(len(self.plan), begin + size * batches)
        for part, wanted in enumerate(self.plan.counts(begin, stop)):
            if not wanted:
                continue
            first = self._requested[part]
            possible = self.sources[part].horizon(first, first + wanted) - first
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
            frames = self.sources[part].frames_for(own.start, own.stop)
            requests[part] = BatchRequest(batch_spec, windows, frames, share.is_repeat[own].copy())
        if self._layout is None:
            return requests[0]
        return MixedRequest(self._layout, self._cameras, self.plan.sources[steps], requests)

    def _open_caches(self, planner: Planner) -> list[CachedFrames]:
        """The parts whose windows come most often get their room first."""
        parts = planner.parts()
        draws_per_window = [part.quota / max(1, len(part.spec)) for part in parts]
        cached = [CachedFrames() for _ in parts]
        for part in np.argsort(np.negative(draws_per_window), kind="stable"):
            if len(self.plan.shares[part]):
                batch_spec = self.batch_specs[part]
                cached[part] = planner.frame_caches[part].open(batch_spec.stored, batch_spec.spec)
        return cached

    def _memory(self, planner: Planner, order: Order, part: int, cached: CachedFrames) -> RankMemory:
        """A part's memory from the shelf. It is made anew if its purpose has changed."""
        if not len(self.plan.shares[part]):
            return RankMemory(0)
        batch_spec = self.batch_specs[part]
        stored = batch_spec.stored
        wave_bytes, kept_bytes = _own_bytes(planner, order, part)
        device_fields = set() if self._device.is_cpu else batch_spec.device_fields()
        copied_fields = device_fields
        if cached.files and self._copying_pays(planner, order, part, kept_bytes):
            copied_fields = set(stored.large_fields())
        cached_rows = [file.usable for file in cached.files.values()]
        purpose = (wave_bytes, kept_bytes, device_fields, copied_fields, stored.steps, cached_rows)
        if part in self._shelved and self._shelved[part][0] == purpose:
            return self._shelved[part][1]

        self._shelved.pop(part, None)
        if not planner.budget_given:
            wave_bytes, kept_bytes = _affordable(order, part, wave_bytes, kept_bytes)
        memory = RankMemory(wave_bytes, self._device, device_fields)
        names = [
            name for name in stored.large_fields() if name in copied_fields or not cached.holds_all(name)
        ]
        if names:
            reached = stored.rows_reached(batch_spec.spec)
            rows = {name: reached[name] for name in names}
            for name in rows.keys() - copied_fields:
                rows[name] = cached.lacking(name, rows[name])
            memory.keep(stored, rows, kept_bytes)
        self._shelved[part] = (purpose, memory)
        return memory

    def _copying_pays(self, planner: Planner, order: Order, part: int, kept_bytes: int) -> bool:
        """Whether to hold a part's cached frames in the rank's own memory too.

        That is quicker than reading and checking a file, unless transforms take most of the time. It costs
        a second copy, so only a lone rank does it, and only for a loop that would gain.
        """
        if not self._cache_is_too_slow or planner.rank()[1] > 1:
            return False
        only_gathers = self._device.is_cpu and not self.batch_specs[part].transforms_cameras()
        return only_gathers and order.parts[part].all_bytes <= kept_bytes

    def _source(self, part: int, cached: CachedFrames, memory: RankMemory) -> FrameSource:
        share = self.plan.shares[part]
        batch_spec = self.batch_specs[part]
        source = FrameSource(batch_spec.stored, cached, memory, self._fetching, self.threads)
        if len(share.waves) and memory.wave_bytes:
            source.use_waves(batch_spec.spec, share.wave_edges(), partial(_rows_read, batch_spec, share))
        return source


def _own_bytes(planner: Planner, order: Order, part: int) -> tuple[int, int]:
    """A reader's memory for a part's waves, and for the frames that it keeps.

    The default budget is the same on every machine, because it shapes the order. A small machine leaves some
    of it unused: waves get at most half of the rank's memory, and no frames are kept beyond a quarter.
    """
    budget = order.budgets[part]
    wave_bytes = order.wave_bytes(part)
    if not planner.budget_given:
        share_of_memory = _share_of(host_bytes(), order, part)
        budget = min(budget, share_of_memory // 4)
        if wave_bytes > share_of_memory // 2:
            wave_bytes = 0
    return wave_bytes, max(0, budget - wave_bytes)


def _affordable(order: Order, part: int, wave_bytes: int, kept_bytes: int) -> tuple[int, int]:
    """These bytes for waves and kept frames, cut to half of the unused memory, which a model may need."""
    spare = _share_of(unused_memory() // ranks_on_node(), order, part) // 2
    if wave_bytes > spare:
        wave_bytes = 0
    return wave_bytes, min(kept_bytes, spare - wave_bytes)


def _share_of(rank_bytes: int, order: Order, part: int) -> int:
    """How much of a rank's bytes falls to one reader of one part."""
    worker = get_worker_info()
    readers = worker.num_workers if worker else 1
    return rank_bytes // readers * order.budgets[part] // max(1, sum(order.budgets))


def _rows_read(batch_spec: BatchSpec, share: Share, begin: int, end: int) -> dict[str, np.ndarray]:
    return batch_spec.spec.rows_read(share.idx[begin:end], share.keys[begin:end])
