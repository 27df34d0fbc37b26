"""`WindowLoader`: the fast path from a stream to batches.

The consumer's thread plans each batch. A thread of the pool reads it, helped by those that are idle, then
moves it to the device and transforms it. The threads belong to one pass, and have ended when it does,
however it ends. Buffers belong to the loader: see buffers.py.
"""

import atexit
import os
import signal
import threading
import time
import warnings
from collections import deque
from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch

from playshards.pipeline.arguments import Settled, at_least
from playshards.pipeline.batching.assembly import Batch
from playshards.pipeline.buffers import BufferPool
from playshards.pipeline.devices import HOST, Workspace, open_device, with_tensors
from playshards.pipeline.loading.epoch_pass import EpochPass, Shelf
from playshards.pipeline.loading.explanation import Explanation, PassRecord, explained
from playshards.pipeline.loading.planner import check_fits
from playshards.pipeline.loading.position import Cursor, Position
from playshards.pipeline.loading.stream import WindowStream
from playshards.pipeline.ordering.ranks import ranks_on_node
from playshards.pipeline.threads import ThreadPool
from playshards.shard_tools.limits import available_cores
from playshards.shard_tools.sizes import describe_size

_MOST_THREADS = 16  # by default; memory bandwidth runs out before that
_TOGETHER_BYTES, _TOGETHER_WINDOWS = 40 << 20, 256
_TOGETHER_PER_BUDGET = 12  # so that the groups in flight span less than a wave, and add little to the budget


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


class WindowLoader(Settled):
    """Batches that equal the default collation of the stream's windows, made on threads.

    A batch, or any view of one, is never overwritten while it is held. Each pass is the next epoch, unless
    `set_epoch` or `load_state_dict` says otherwise.

    Args:
        stream: A `WindowStream`.
        batch_size: Windows per batch and rank.
        threads: By default, this rank's share of the cores, up to 16. With 0, the caller does all the work.
        device: Where the batches are wanted. They are moved and transformed there beside the training step.
        drop_last: Whether to leave out a short last batch.
        batches_per_epoch: Cuts an epoch short, or lengthens it with further shuffles, whose windows have
            `is_repeat`.
        prefetch: How many batches are made ahead. With `decoded_bytes`, light batches are made in groups of
            up to 40 MiB, and this counts groups.
        on_batch: A function that gets each batch and returns what the loop should get, such as the batch
            with tokens added. It runs on a loader thread, for one batch at a time but not always in their
            order. Tensors that it returns are moved to `device`.
        numpy: Whether batches hold NumPy arrays in place of tensors, for JAX. `on_batch` then gets arrays.
        frames_on_host: Keep the stream's decoded frames on the host, and leave the device's memory alone.

    Attributes:
        wait_seconds: How long the training loop has waited for batches in the current or latest pass.
        wait_fraction: The same, as a share of the pass's time so far.

    Raises:
        TypeError: If `stream` is not a `WindowStream`, or a number is not an integer.
        ValueError: If windows of different sizes would share a batch, the device is missing, or the
            stream's `decoded_bytes` fit neither on the device nor on the host.
        ShardError: During a pass, if a shard is missing or damaged.
        RuntimeError: If an iterator is continued in a forked process.

    Example:
        >>> loader = WindowLoader(WindowStream(WindowDataset("shards/training"), "auto"), batch_size=32)
        >>> for batch in loader:
        ...     images = batch["rgb_obs"]["rgb_static"]  # uint8 (32, 32, 3, 200, 200)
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
        on_batch: Callable[[Batch], Any] | None = None,
        numpy: bool = False,
        frames_on_host: bool = False,
    ) -> None:
        if not isinstance(stream, WindowStream):
            raise TypeError(f"WindowLoader takes a WindowStream, not a {type(stream).__name__}")
        if not (on_batch is None or callable(on_batch)):
            raise TypeError(f"on_batch={on_batch!r} must be a function of the batch")
        self.stream, self.dataset, self.drop_last = stream, stream.dataset, drop_last
        self.batch_size = at_least(1, "batch_size", batch_size)
        self.cursor = Cursor(stream.planner)
        self.wait_seconds = self.wait_fraction = 0.0
        self._fixed = (
            None if batches_per_epoch is None else at_least(1, "batches_per_epoch", batches_per_epoch)
        )
        self._prefetch = at_least(1, "prefetch", prefetch)
        self._on_batch, self._numpy, self._device = on_batch, numpy, open_device(device)
        self._check_stream()
        self._frames_on_host = (
            frames_on_host or not stream.planner.budget_given or not self._frames_fit_on_device()
        )
        if stream.planner.budget_given and (self._frames_on_host or self._device.is_cpu):
            check_fits(stream.planner.decoded_bytes)
        parts = stream.planner.parts
        self._splits = [part.stored.split for part in parts]
        large = max(sum(not r.field.low_dimensional for r in part.stored.readers.values()) for part in parts)
        self._threads = self._default_threads(large) if threads is None else at_least(0, "threads", threads)
        self._together = self._batches_at_once()
        # A part of a mixture has only some of a batch's windows.
        block = self._together * self.batch_size if len(parts) == 1 else None
        self._buffers = BufferPool(block, (self._prefetch + 2) * large, pinned=self._device.pinned)
        self._shelf: Shelf = []
        self._record: PassRecord | None = None
        self._held_bytes: Callable[[], int] = int
        self.settle(WindowLoader, "dataset", adjustable=["drop_last", "batch_size"])

    def __repr__(self) -> str:
        return (
            f"<WindowLoader of {len(self):,} batches of {self.batch_size} in epoch {self.epoch}, on "
            f"{self._device.device} with {self._threads} threads, from {self.stream!r}>"
        )

    @property
    def epoch(self) -> int:
        """The epoch under way, or else the one that comes next."""
        return self.cursor.position().epoch

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch of the next pass, from 0. A position just restored in that epoch is kept."""
        self.cursor.set_epoch(epoch)

    def __len__(self) -> int:
        """Batches in the current epoch, counting those before a restored position. The same on all ranks."""
        return self._length(self.cursor.position())

    def __iter__(self) -> Iterator[Batch]:
        return self.batches()

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_shelf": [], "_record": None, "_held_bytes": int}

    def state_dict(self) -> dict[str, Any]:
        """The position after the batches handed out so far: plain JSON, the same on every rank."""
        return self.cursor.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next pass carry on from a saved position, with any ranks, batch size and budget.

        Raises:
            ValueError: If the state is damaged, or was saved with other data or settings, which it names.
        """
        self.cursor.move_to(self.cursor.saved_position(state))

    def explain(self) -> Explanation:
        """How the current or latest pass went, and the one change that would help most. Print it.

        Raises:
            RuntimeError: If no pass has begun.
        """
        if self._record is None:
            raise RuntimeError("there is nothing to explain yet: take some batches first")
        return explained(self.stream.planner, self._record, self.batch_size, self._held_bytes())

    def batches(self, total: int | None = None) -> Generator[Batch, None, None]:
        """One pass, as `iter` gives it, or one that is lengthened to `total` batches by further shuffles."""
        began = asked = time.perf_counter()
        at, planner = self.cursor.next_position(), self.stream.planner
        legs, natural = self.cursor.legs(at), self._length(at)
        total = natural if total is None else total
        begin = legs[-1].taken
        end = begin + max(0, total - at.batches) * self.batch_size
        if self._fixed is None and total == natural:
            end = min(end, max(begin, self.cursor.share_length(at)))
        at.started, self.wait_seconds, self._record, self._held_bytes = True, 0.0, None, int

        step = self._together * self.batch_size
        spans = (range(first, min(first + step, end)) for first in range(begin, end, step))
        with _closing_pass() as stack:
            holder = HOST if self._frames_on_host else self._device
            walk = EpochPass(stack, planner, at.epoch, legs, begin, end, self._shelf, self._threads, holder)
            planner.check_mixing(walk.plan, self.batch_size)
            record = self._record = PassRecord(walk.plan, [each.stored for each in walk.batch_specs])
            self._held_bytes, first_wait = walk.held_bytes, 0.0
            stack.callback(lambda: setattr(self, "_held_bytes", partial(int, walk.held_bytes())))
            make = partial(self._make, walk.threads, threading.Lock())
            in_flight: deque[tuple[range, Callable[[], deque[Batch]]]] = deque()

            def top_up() -> None:
                while len(in_flight) < self._prefetch and (span := next(spans, None)):
                    maker = walk.request(span.start, span.stop)
                    in_flight.append((span, walk.threads.start(partial(make, maker))))

            top_up()
            while in_flight:
                span, result = in_flight.popleft()
                made = result()
                del result  # with it go the host buffers, and its hold on a wave
                walk.done_before(span.stop)
                top_up()
                for first in span[:: self.batch_size]:
                    self._device.hand_over(made[0])
                    at.batches += 1
                    at.legs = [*legs[:-1], replace(legs[-1], taken=min(first + self.batch_size, end))]
                    now = time.perf_counter()
                    self.wait_seconds += now - asked
                    self.wait_fraction = self.wait_seconds / (now - began)
                    first_wait = first_wait or self.wait_seconds
                    record.waited, record.seconds = self.wait_seconds - first_wait, now - began - first_wait
                    yield made.popleft()
                    asked = time.perf_counter()
        self.cursor.finish(at)

    def _check_stream(self) -> None:
        specs = [part.batch_spec().spec for part in self.stream.planner.parts]
        if self.batch_size != 1 and any(not s.pad and s.table.min_size < s.table.max_size for s in specs):
            raise ValueError("windows of different sizes cannot share a batch: use pad=True or batch_size=1")
        if self._numpy and not self._device.is_cpu:
            raise ValueError(f"NumPy batches cannot be on {self._device.device}: leave out device or numpy")
        if self.stream.batch_size not in (None, self.batch_size):
            warnings.warn(
                f"the stream's batch_size={self.stream.batch_size} is for DataLoader workers, and these "
                f"batches have {self.batch_size} windows: give batch_size to the WindowLoader alone",
                stacklevel=3,
            )

    def _frames_fit_on_device(self) -> bool:
        planner, free = self.stream.planner, self._device.free_bytes()
        if planner.decoded_bytes > free and sum(part.all_bytes() for part in planner.parts) > free:
            warnings.warn(
                f"only {describe_size(int(free), binary=True)} of {self._device.device} are free, so the "
                "decoded frames stay on the host: lower decoded_bytes, or give frames_on_host=True",
                stacklevel=3,
            )
            return False
        return True

    def _default_threads(self, large_fields: int) -> int:
        local = all(split.store.direct for split in self._splits) and self.stream.shuffle != "streaming"
        if local and self._device.is_cpu and not large_fields and not self._on_batch:
            return 0  # such a batch takes less time than handing it between threads
        return max(1, min(_MOST_THREADS, available_cores() // ranks_on_node()))

    def _batches_at_once(self) -> int:
        """Gathering a light batch takes less time than the Python around it, so several are made as one."""
        planner = self.stream.planner
        batch_specs = [part.batch_spec() for part in planner.parts]
        if any(each.transform(*camera) for each in batch_specs for camera in each.cameras().items()):
            return 1
        waves = [leg.decoded_bytes for leg in planner.own_legs(planner.leg(), 1) if leg.stretch]
        room = min(_TOGETHER_BYTES, (sum(waves) or planner.decoded_bytes) // _TOGETHER_PER_BUDGET)
        windows = min(_TOGETHER_WINDOWS, room // max(1, *(each.window_bytes() for each in batch_specs)))
        return max(1, windows // self.batch_size) if batch_specs[0].spec.pad else 1

    def _length(self, at: Position) -> int:
        if self._fixed is not None:
            return self._fixed
        left = max(0, self.cursor.share_length(at) - self.cursor.legs(at)[-1].taken)
        return at.batches + (left // self.batch_size if self.drop_last else -(-left // self.batch_size))

    def _make(self, threads: ThreadPool, hook_lock: Any, maker: Callable[[Workspace], Batch]) -> deque[Batch]:
        leased: list[np.ndarray] = []  # outlives the copies to the device, so no buffer is reused under one

        def allocate(shape: tuple[int, ...], dtype: Any) -> np.ndarray:
            leased.append(self._buffers.lease(shape, dtype))
            return leased[-1]

        with self._device.preparing():
            made = maker(Workspace(allocate, threads, self._device))
            batches = [made] if len(made["idx"]) <= self.batch_size else _cut(made, self.batch_size)
            return deque(self._finished(batch, hook_lock) for batch in batches)

    def _finished(self, batch: Batch, hook_lock: Any) -> Any:
        if self._numpy:
            batch = with_tensors(batch, _array)
        if self._on_batch is None:
            return batch
        with hook_lock:  # tokenizers, for one, fail when two threads call them
            result = self._on_batch(batch)
        if result is None:
            raise TypeError("on_batch returned None: it must return the batch")
        return with_tensors(result, _array if self._numpy else self._device.move)


def _cut(value: Any, size: int, count: int = 0) -> Any:
    """A group of batches as views. Every torch call may hand the GIL over, so each tensor takes only one."""
    if isinstance(value, dict):
        count = count or -(-len(value["idx"]) // size)
        columns = {name: _cut(item, size, count) for name, item in value.items()}
        return [{name: column[n] for name, column in columns.items()} for n in range(count)]
    if isinstance(value, list):
        return [value[n : n + size] for n in range(0, len(value), size)]
    return value.unsafe_split(size)


def _array(tensor: torch.Tensor) -> Any:
    return tensor.detach().numpy()
