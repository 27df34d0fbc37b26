"""A stream's windows one at a time, as a DataLoader and each of its workers take them."""

from collections import deque
from collections.abc import Generator, Mapping
from contextlib import ExitStack
from dataclasses import astuple
from typing import Any

from torch.utils.data import get_worker_info

from playshards.pipeline.batching.buffers import SPARE_GROUPS, BufferPool
from playshards.pipeline.batching.devices import HOST
from playshards.pipeline.batching.single_windows import separated
from playshards.pipeline.batching.workbench import PLAIN, Workbench
from playshards.pipeline.loading.batch_size_probe import callers_batch_size
from playshards.pipeline.loading.epoch_pass import Maker
from playshards.pipeline.loading.resources import Kept, open_resources
from playshards.pipeline.loading.schedule import Schedule
from playshards.pipeline.ordering.epoch_clock import EpochClock
from playshards.pipeline.ordering.epoch_order import ALONE, Worker
from playshards.pipeline.ordering.saved_state import STATE_VERSION, check_state

_REMOTE_LOOKAHEAD = 32


class StreamIterator:
    """One worker's pass. torchdata's `StatefulDataLoader` saves and restores it."""

    def __init__(
        self, schedule: Schedule, clock: EpochClock, batch_size: int | None, shelf: list[Kept]
    ) -> None:
        self._schedule, self._clock, self._batch_size, self._shelf = schedule, clock, batch_size, shelf
        self._epoch, self._taken = clock.begin_pass(), 0
        self._worker: Worker | None = None
        self._windows: Generator[dict[str, Any], None, None] | None = None
        self._settings: dict[str, Any] = {}

    def __iter__(self) -> "StreamIterator":
        return self

    def __next__(self) -> dict[str, Any]:
        if self._windows is None:
            info = get_worker_info()
            if self._worker is None:
                batch_size = self._batch_size or callers_batch_size()
                self._worker = Worker(info.id, info.num_workers, batch_size) if info else ALONE
            self._windows = _windows(self._schedule, self._epoch, self._worker, self._taken, self._shelf)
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
        self._clock.set(self._epoch + 1)

    def _own_settings(self) -> dict[str, Any]:
        if not self._settings:  # torchdata asks at every step
            leg = self._schedule.leg()
            self._settings = {
                **self._schedule.settings(),
                "world_size": leg.world_size,
                "pool_bytes": leg.pool_bytes,
            }
            if leg.decoded_bytes:
                self._settings["decoded_bytes"] = leg.decoded_bytes
        return self._settings


def _windows(
    schedule: Schedule, epoch: int, worker: Worker, taken: int, shelf: list[Kept]
) -> Generator[dict[str, Any], None, None]:
    schedule.check_budget(worker.count, HOST.device)
    parts, requests = schedule.feed.parts, deque[Maker]()
    splits, blueprints = [part.stored.split for part in parts], [part.dataset.blueprint() for part in parts]
    group = min(blueprint.windows_at_once() for blueprint in blueprints)
    lookahead = group if all(split.store.direct for split in splits) else max(2 * group, _REMOTE_LOOKAHEAD)
    with ExitStack() as stack:
        resources = open_resources(stack, splits, 0, HOST, shelf)
        buffers = resources.keep(None, group, lambda: BufferPool(group, SPARE_GROUPS))
        bench = (
            Workbench(buffers.lease) if blueprints[0].spec.pad else PLAIN
        )  # varying sizes rarely fit again
        walk = schedule.feed.open_pass(
            schedule.route(epoch, [schedule.leg()], taken, None, worker), resources
        )
        for begin in range(taken, walk.end, group):
            walk.done_before(begin)
            for ahead in range(begin + group * len(requests), min(begin + lookahead, walk.end), group):
                requests.append(walk.request(ahead, min(ahead + group, walk.end)))
            yield from separated(requests.popleft()(bench))
