"""`WindowLoader`: the fast path from a stream to batches.

The consumer's thread plans each batch. A *leading* thread decodes it, helped by all threads that lead
none, then moves it to the device and transforms it. These threads belong to one pass, and have ended when
it does, however it ends. Buffers belong to the loader: see buffers.py.
"""

import atexit
import os
import signal
import threading
import time
from collections import deque
from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import astuple, dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
import torch

from playshards.pipeline.arguments import at_least
from playshards.pipeline.batching.assembly import Batch, Workbench
from playshards.pipeline.batching.buffers import BufferPool
from playshards.pipeline.batching.devices import open_device
from playshards.pipeline.batching.teamwork import Team
from playshards.pipeline.loading.epoch_pass import Pass
from playshards.pipeline.loading.stream import WindowStream
from playshards.pipeline.ordering.epoch_order import Leg, share_length
from playshards.pipeline.ordering.ranks import ranks_on_node
from playshards.pipeline.ordering.saved_state import STATE_VERSION, check_state
from playshards.pipeline.threads import Background
from playshards.shard_tools.machine import available_cores

_LEADERS = 2  # batches worked on at once, so that one decodes while the other is finished
_MOST_THREADS = 16  # by default; memory bandwidth runs out before that


@dataclass
class _Position:
    """How far an epoch has been handed out."""

    epoch: int
    batches: int = 0
    legs: list[Leg] = field(default_factory=list)
    started: bool = False  # a pass has begun here, so the next pass belongs to the next epoch


@contextmanager
def _closing_pass() -> Iterator[ExitStack]:
    """What must be stopped when a pass ends, when it is abandoned, or at the latest before Python exits."""
    with ExitStack() as stack:
        stack.callback(atexit.unregister, atexit.register(stack.close))
        try:
            yield stack
        except GeneratorExit:
            try:
                stack.close()
            except KeyboardInterrupt:
                # After a `break` this runs in a finalizer, whose errors Python discards.
                threading.Timer(0.05, os.kill, (os.getpid(), signal.SIGINT)).start()
            raise


class WindowLoader:
    """Batches that equal the default collation of the stream's windows, decoded on threads.

    A batch, or any view of one, is never overwritten while it is held. Each pass is the next epoch, unless
    `set_epoch` or `load_state_dict` says otherwise. `batches_per_epoch` cuts an epoch short, or lengthens
    it with further shuffles, whose windows have `is_repeat`. `threads=0` does all work in the caller.
    """

    def __init__(
        self,
        stream: WindowStream,
        batch_size: int = 32,
        threads: int | None = None,
        device: str | int | torch.device | None = None,
        drop_last: bool = False,
        *,
        batches_per_epoch: int | None = None,
        prefetch: int = 3,
    ) -> None:
        if not isinstance(stream, WindowStream):
            raise TypeError(f"WindowLoader takes a WindowStream, not a {type(stream).__name__}")
        dataset = stream.dataset
        if not dataset.pad and dataset.min_window_size < dataset.max_window_size and batch_size != 1:
            raise ValueError("windows of different sizes cannot share a batch: use pad=True or batch_size=1")
        self.stream, self.drop_last = stream, drop_last
        self.batch_size = at_least(1, "batch_size", batch_size)
        self._fixed = (
            None if batches_per_epoch is None else at_least(1, "batches_per_epoch", batches_per_epoch)
        )
        self._prefetch = at_least(1, "prefetch", prefetch)
        self._device = open_device(device)
        self._threads = self._default_threads() if threads is None else at_least(0, "threads", threads)
        spare = (self._prefetch + 2) * sum(
            not reader.field.low_dimensional for reader in dataset._readers.values()
        )
        self._buffers = BufferPool(self.batch_size, spare, pinned=self._device.pinned)
        self._followed = stream._epoch_request
        self._at = _Position(self._followed[0])
        self.wait_seconds = 0.0
        """How long the training loop has waited for batches in the current or latest pass."""
        self.wait_fraction = 0.0
        """The same, as a share of the pass's time so far."""

    @property
    def epoch(self) -> int:
        """The epoch under way, or else the one that comes next."""
        return self._position().epoch

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch of the next pass. A position just restored in that epoch is kept."""
        self._followed, epoch = self.stream._epoch_request, at_least(0, "epoch", epoch)
        if self._at.started or self._at.epoch != epoch:
            self._at = _Position(epoch)

    def __len__(self) -> int:
        """Batches in the current epoch, counting those before a restored position. The same on all ranks."""
        return self._length(self._position())

    def __iter__(self) -> Iterator[Batch]:
        return self._batches()

    def state_dict(self) -> dict[str, Any]:
        """The position after the batches handed out so far: plain JSON, the same on every rank."""
        at = self._position()
        state = {
            "epoch": at.epoch,
            "batches": at.batches,
            "legs": [list(astuple(leg)) for leg in at.legs if leg.taken],
        }
        return {"version": STATE_VERSION, **state, "settings": self.stream._settings()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next pass carry on from a saved position, with any number of ranks and any batch size."""
        check_state(state, self.stream._settings(), "epoch", "batches", "legs")
        legs = [
            Leg(
                at_least(1, "world size", world),
                at_least(0, "pool", pool),
                at_least(0, "windows taken", taken),
            )
            for world, pool, taken in state["legs"]
        ]
        self._at = _Position(
            at_least(0, "epoch", state["epoch"]), at_least(0, "batches", state["batches"]), legs
        )
        self._followed = self.stream._epoch_request

    def _default_threads(self) -> int:
        dataset = self.stream.dataset
        small = all(reader.field.low_dimensional for reader in dataset._readers.values())
        if small and dataset.split.store.direct and self._device.is_cpu and not self.stream._clips:
            return 0  # such a batch takes less time than handing it between threads
        return max(1, min(_MOST_THREADS, available_cores() // ranks_on_node()))

    def _position(self) -> _Position:
        if self._followed is not self.stream._epoch_request:
            self.set_epoch(self.stream._epoch_request[0])
        return self._at

    def _next_position(self) -> _Position:
        if self._position().started:
            self._at = _Position(self._at.epoch + 1)
        return self._at

    def _legs(self, at: _Position) -> list[Leg]:
        """The legs so far, ending with one for this job's size."""
        fresh = self.stream._leg()
        return at.legs if at.legs and replace(at.legs[-1], taken=0) == fresh else [*at.legs, fresh]

    def _length(self, at: _Position) -> int:
        if self._fixed is not None:
            return self._fixed
        legs = self._legs(at)
        left = max(0, share_length(len(self.stream.dataset), legs) - legs[-1].taken)
        return at.batches + (left // self.batch_size if self.drop_last else -(-left // self.batch_size))

    def _batches(self, total: int | None = None) -> Generator[Batch, None, None]:
        """One pass, perhaps lengthened to `total` batches. Nothing happens until the first is asked for."""
        began = asked = time.perf_counter()
        at = self._next_position()
        legs, natural = self._legs(at), self._length(at)
        total = natural if total is None else total
        begin = legs[-1].taken
        end = begin + max(0, total - at.batches) * self.batch_size
        if self._fixed is None and total == natural:
            end = min(end, max(begin, share_length(len(self.stream.dataset), legs)))
        at.started, self.wait_seconds = True, 0.0

        order = self.stream._order(at.epoch)
        share = order.share(legs, self.stream._rank()[0], end)
        spans = (
            range(first, min(first + self.batch_size, end)) for first in range(begin, end, self.batch_size)
        )
        with _closing_pass() as stack:
            start = self._start_threads(stack)
            walk = Pass(self.stream.dataset, order, share, begin, end)
            stack.callback(walk.close)
            in_flight: deque[tuple[range, Callable[[], Batch]]] = deque()

            def top_up() -> None:
                while len(in_flight) < self._prefetch and (span := next(spans, None)):
                    in_flight.append((span, start(walk.request(span.start, span.stop))))

            top_up()
            while in_flight:
                span, result = in_flight.popleft()
                batch = result()
                del result  # with it go the host buffers, and its hold on a wave
                walk.done_before(span.stop)
                top_up()
                self._device.hand_over(batch)
                at.batches += 1
                at.legs = [*legs[:-1], Leg(legs[-1].world_size, legs[-1].pool_bytes, span.stop)]
                now = time.perf_counter()
                self.wait_seconds += now - asked
                self.wait_fraction = self.wait_seconds / (now - began)
                yield batch
                del batch
                asked = time.perf_counter()
        if self._at is at:
            self._at = _Position(at.epoch + 1)

    def _start_threads(
        self, stack: ExitStack
    ) -> Callable[[Callable[[Workbench], Batch]], Callable[[], Batch]]:
        """A function that starts making a batch, and returns one that waits for it."""
        if not self._threads:
            return lambda request: partial(self._make, request, Team(0))
        leaders = min(self._threads, self._prefetch, _LEADERS)
        assembling, team = Background("playshards-assemble", leaders), Team(self._threads - leaders)
        for step in (assembling.join, team.close, assembling.close):
            stack.callback(step)
        return lambda request: assembling.start(partial(self._make, request, team))

    def _make(self, request: Callable[[Workbench], Batch], team: Team) -> Batch:
        leased: list[np.ndarray] = []  # outlives the copies to the device, so no buffer is reused under one

        def allocate(shape: tuple[int, ...], dtype: Any) -> np.ndarray:
            leased.append(self._buffers.lease(shape, dtype))
            return leased[-1]

        with self._device.preparing():
            return request(Workbench(allocate, team.run, team.shares, self._device))
