"""`WindowLoader`: the fast path from windows to batches.

The training loop's thread requests each batch. A thread of the pool reads it, helped by those that are idle,
then moves it to a CUDA device and transforms it. Any other device is used from the loop's thread alone. The
threads belong to one pass, and have ended when it does, however it ends. Buffers belong to the loader.
"""

import atexit
import os
import signal
import threading
import time
import warnings
from collections import deque
from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import ExitStack, closing
from functools import partial
from typing import Any

import numpy as np
import torch

from playshards.pipeline.arguments import at_least
from playshards.pipeline.batching.assembly import Batch
from playshards.pipeline.buffers import BufferPool
from playshards.pipeline.datasets.mixture import Mixture
from playshards.pipeline.datasets.window_dataset import WindowDataset
from playshards.pipeline.devices import HOST, Device, Workspace, open_device, with_tensors
from playshards.pipeline.loading import advice, progress
from playshards.pipeline.loading.cursor import Cursor
from playshards.pipeline.loading.epoch_pass import EpochPass, Shelf
from playshards.pipeline.loading.explanation import Explanation, explained
from playshards.pipeline.loading.planner import Planner, check_fits
from playshards.pipeline.loading.stream import WindowStream
from playshards.pipeline.ordering.order import Order
from playshards.pipeline.ordering.part import Shuffle
from playshards.pipeline.ordering.plan import Plan
from playshards.pipeline.ordering.ranks import ranks_on_node
from playshards.pipeline.reading.source import FrameSource
from playshards.pipeline.threads import ThreadPool
from playshards.shard_tools.limits import available_cores
from playshards.shard_tools.sizes import ceil_div, describe_size
from playshards.shard_tools.storage.locations import Location

_MOST_THREADS = 16  # by default; memory bandwidth runs out before that
_MOSTLY_WAITING = 0.5  # of a pass's time

# Light batches are made several at once, as a group.
_GROUP_BYTES = 40 << 20
_GROUP_WINDOWS = 256
_GROUPS_PER_BUDGET = 12  # so that the groups in flight span less than a wave, and add little to the budget

# A long pass is planned piece by piece, and its first piece is short, so that it starts at once.
_FIRST_PLANNED_STEPS = 1 << 15
_MOST_PLANNED_STEPS = 1 << 21

_Made = tuple[Any, ...]
"""A batch, and then what `on_batch` made of it, if that has run. The loop may reach the tensors of both."""


class WindowLoader:
    """This rank's batches of a dataset or a mixture, made on threads.

    Every rank takes the same number of steps, and each window comes once per epoch, apart from the few
    repeats that even out the ranks. Each pass is the next epoch, unless `set_epoch` or `load_state_dict`
    says otherwise. The order, the sizes, the goals and the draws of our transforms follow from `seed` and
    the epoch. A batch is the default collation of its windows, with the added bools `is_repeat`. A batch,
    or any view of one, is never overwritten while it is held.

    Args:
        windows: A `WindowDataset` or a `Mixture`. It may also be a `WindowStream`, which then has the
            keywords from `shuffle` to `frame_cache_dir`.
        batch_size: Windows per batch and rank.
        threads: By default, this rank's share of the cores, up to 16. With 0, the caller does all the work.
        device: Where the batches are wanted. On CUDA they are moved and transformed beside the training step.
            For any other device they are transformed on the CPU, and moved as the loop takes them.
        drop_last: Whether to leave out a short last batch.
        shuffle: `"auto"` mixes about as a global shuffle does, and decodes each frame once as far as that
            allows. `"global"` permutes single windows. `"streaming"` keeps long stretches together, and so
            mixes less. `None` keeps the dataset's order.
        seed: The same on all ranks.
        rank: This process's number. By default it comes from `torch.distributed` or the launcher.
        world_size: The number of ranks, found in the same way.
        decoded_bytes: A rank's own memory, such as "8GiB", for frames that the frame cache does not hold. By
            default it is 2 GiB of the host's. If it is given, it is on the CUDA device if there is one. It
            shapes the order, so give all ranks the same.
        frame_cache_bytes: The most that the machine's cache of decoded frames may hold, or 0 for no cache.
            All ranks share it, and it changes no batch. By default it is the dataset's setting, or else half
            of the job's memory and half of the free space.
        frame_cache_dir: A local folder in which that cache lasts from run to run. By default it is the
            dataset's setting, or else the cache lies in the temporary folder and ends with the job.
        batches_per_epoch: Gives every epoch this length. Each goes on where the one before has ended.
        prefetch: How many batches are made ahead. Small batches count as one per 40 MiB.
        on_batch: A function that gets each batch and returns what the loop should get, such as the batch
            with tokens added. It gets one batch at a time, but not always in their order, and on a loader
            thread if the device is the CPU or CUDA. Tensors that it returns are moved to `device`.
        numpy: Whether batches hold NumPy arrays in place of tensors, for JAX. `on_batch` then gets arrays.
        frames_on_host: Keep the decoded frames on the host, and leave the device's memory alone.

    Attributes:
        wait_seconds: How long the training loop has waited for batches in the current or latest pass.
        wait_fraction: The same, as a share of the pass's time so far.

    Raises:
        TypeError: `windows` is something else or overrides `__getitem__`, or a number is not an integer.
        ValueError: There are no windows, the rank is not one of the job's, windows of different sizes would
            share a batch, the device is missing, or `decoded_bytes` exceeds the memory.
        ShardError: During a pass, if a shard is missing or damaged.
        RuntimeError: An iterator is continued in a forked process.

    Example:
        >>> loader = WindowLoader(WindowDataset("shards/training"), 32)
        >>> for batch in loader:
        ...     images = batch["rgb_obs"]["rgb_static"]  # uint8 (32, 32, 3, 200, 200)
    """

    def __init__(
        self,
        windows: WindowDataset | Mixture | WindowStream,
        batch_size: int = 32,
        threads: int | None = None,
        device: str | int | torch.device | None = None,
        drop_last: bool = False,
        *,
        shuffle: Shuffle = "auto",
        seed: int = 0,
        rank: int | None = None,
        world_size: int | None = None,
        decoded_bytes: int | str | None = None,
        frame_cache_bytes: int | str | None = None,
        frame_cache_dir: Location | None = None,
        batches_per_epoch: int | None = None,
        prefetch: int = 3,
        on_batch: Callable[[Batch], Any] | None = None,
        numpy: bool = False,
        frames_on_host: bool = False,
    ) -> None:
        batch_size = at_least(1, "batch_size", batch_size)
        settings = (shuffle, seed, rank, world_size, decoded_bytes, frame_cache_bytes, frame_cache_dir)
        if isinstance(windows, WindowStream):
            if settings != ("auto", 0, None, None, None, None, None):
                raise TypeError(
                    "a stream has its own shuffle, seed, ranks, budget and cache: give the dataset itself"
                )
            if windows.batch_size not in (None, batch_size):
                raise ValueError(
                    f"the stream has batch_size={windows.batch_size}, and the loader {batch_size}"
                )
            self.planner = windows.planner
        else:
            self.planner = Planner(windows, *settings)
        if batches_per_epoch is not None:
            batches_per_epoch = at_least(1, "batches_per_epoch", batches_per_epoch)
        if on_batch is not None and not callable(on_batch):
            raise TypeError(f"on_batch={on_batch!r} must be a function of the batch")

        self.cursor = Cursor(self.planner, batch_size, drop_last, batches_per_epoch)
        self.wait_seconds = 0.0
        self.wait_fraction = 0.0
        self._prefetch = at_least(1, "prefetch", prefetch)
        self._on_batch = on_batch
        self._numpy = numpy
        self._device = open_device(device)
        self._check_batches()
        self._frames_on_host = frames_on_host or not self._frames_fit_on_device()
        if self.planner.budget_given and (self._frames_on_host or self._device.is_cpu):
            check_fits(self.planner.decoded_bytes)

        large_fields = max(
            sum(not field.low_dimensional for field in stored.fields.values())
            for stored in self.planner.stored
        )
        if threads is None:
            threads = self._default_threads(large_fields)
        self._threads = at_least(0, "threads", threads)
        self._group = self._batches_at_once() * batch_size
        # A part of a mixture has only some of a batch's windows.
        block = None if self.planner.layout else self._group
        self._buffers = BufferPool(block, (self._prefetch + 2) * large_fields, pinned=self._device.pinned)
        self._shelf: Shelf = []
        self._latest: tuple[Plan, list[FrameSource]] | None = None  # of the current or latest pass
        self._first_wait = 0.0
        self._pass_seconds = 0.0
        self._has_spoken = False
        self._cache_is_too_slow = False

    def __repr__(self) -> str:
        rank, ranks = self.planner.rank()
        return (
            f"<WindowLoader of {len(self):,} batches of {self.batch_size} in epoch {self.epoch}, for rank "
            f"{rank} of {ranks}, shuffle={self.shuffle!r}, seed={self.seed}, "
            f"{describe_size(self.decoded_bytes, binary=True)} decoded, on {self._device.device} with "
            f"{self._threads} threads, from {self.dataset!r}>"
        )

    @property
    def dataset(self) -> WindowDataset | Mixture:
        """The dataset or mixture."""
        return self.planner.data

    @property
    def batch_size(self) -> int:
        """Windows per batch and rank."""
        return self.cursor.batch_size

    @property
    def drop_last(self) -> bool:
        """Whether a short last batch is left out."""
        return self.cursor.drop_last

    @property
    def shuffle(self) -> Shuffle:
        """The shuffle."""
        return self.planner.shuffle

    @property
    def seed(self) -> int:
        """The seed."""
        return self.planner.seed

    @property
    def decoded_bytes(self) -> int:
        """This rank's own memory for decoded frames."""
        return self.planner.decoded_bytes

    @property
    def prefetch(self) -> int:
        """How many batches are made ahead."""
        return self._prefetch

    @property
    def threads(self) -> int:
        """How many threads make the batches."""
        return self._threads

    @property
    def epoch(self) -> int:
        """The epoch under way, or else the one that comes next."""
        return self.cursor.position().epoch

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch of the next pass, from 0. A position just restored in that epoch is kept."""
        self.cursor.set_epoch(epoch)

    def __len__(self) -> int:
        """Batches in the current epoch, counting those before a restored position. The same on all ranks."""
        return self.cursor.batch_count(self.cursor.position())

    def __iter__(self) -> Iterator[Batch]:
        return self.batches()

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_shelf": [], "_latest": None}

    def state_dict(self) -> dict[str, Any]:
        """The position after the batches handed out so far: plain JSON, the same on every rank."""
        return self.cursor.state_dict()

    def load_state_dict(self, state: Mapping[str, Any], *, restart_changed: bool = False) -> list[str]:
        """Make the next pass carry on from a saved position, with each remaining window once.

        The ranks, the batch size, the budget and the shuffle may have changed. A mixture may have other
        weights, and parts may have been added or removed.

        Args:
            state: What `state_dict` gave.
            restart_changed: Whether a dataset whose data or settings have changed begins a new shuffle.
                By default the state is refused.

        Returns:
            For each dataset that begins anew, what has changed.

        Raises:
            ValueError: The state is damaged, or was saved with other data or settings, which it names.
        """
        return self.cursor.load_state_dict(state, restart_changed)

    def explain(self) -> Explanation:
        """How the current or latest pass went, and the one change that would help most. Print it.

        Raises:
            RuntimeError: No pass has begun.
        """
        if self._latest is None:
            raise RuntimeError("there is nothing to explain yet: take some batches first")
        waited = self.wait_seconds - self._first_wait
        return explained(
            self.planner, *self._latest, self.batch_size, waited, self._pass_seconds - self._first_wait
        )

    def batches(self, total: int | None = None) -> Generator[Batch, None, None]:
        """One pass, as `iter` gives it, or one that is lengthened to `total` batches by further shuffles."""
        began = time.perf_counter()
        asked = began
        self._cache_is_too_slow |= self._has_waited_without_decoding()
        self.wait_seconds = 0.0
        self._first_wait = 0.0
        self._latest = None
        with ExitStack() as until_first_batch:
            until_first_batch.enter_context(progress.explaining_the_wait(self._cause_of_wait))
            position = self.cursor.begin_pass()
            order = self.cursor.order()
            rank = self.planner.rank()[0]
            for steps in self._pieces(self.cursor.steps_left(position, total), order):
                with closing(self._batches_of(order, order.plan(position, steps, rank))) as batches:
                    for batch in batches:
                        if not self._first_wait:
                            until_first_batch.close()
                        position.step = min(position.step + self.batch_size, steps.stop)
                        position.batches += 1
                        self._count_wait(began, asked)
                        yield batch
                        del batch  # its buffer is free as soon as the loop lets go of it
                        asked = time.perf_counter()
        self.cursor.finish_pass(position)

    def _has_waited_without_decoding(self) -> bool:
        """Whether the loop spent most of the latest pass waiting for frames that were all held."""
        if self._latest is None or self.wait_fraction < _MOSTLY_WAITING:
            return False
        return not any(any(part.stored.decoded.values()) for part in self._latest[1])

    def _count_wait(self, began: float, asked: float) -> None:
        """The loop gets its batch now. These are the times at which it began the pass, and asked."""
        now = time.perf_counter()
        self._pass_seconds = now - began
        self.wait_seconds += now - asked
        self.wait_fraction = self.wait_seconds / self._pass_seconds
        self._first_wait = self._first_wait or self.wait_seconds

    def _cause_of_wait(self) -> str:
        return advice.cause_of_wait(self._latest and self._latest[1])

    def _say_what_fits(self, parts: list[FrameSource]) -> None:
        """Once, on the first rank, and only if there are frames to decode."""
        has_frames = any(part.stored.large_fields() for part in parts)
        if has_frames and not self._has_spoken and self.planner.rank()[0] == 0:
            progress.say(advice.opening_line(self.planner, parts))
        self._has_spoken = True

    def _pieces(self, steps: range, order: Order) -> Iterator[range]:
        """The steps in pieces of whole batches. Each cut splits a wave, so a usual epoch stays whole."""
        length = _FIRST_PLANNED_STEPS
        if len(steps) <= order.epoch_steps:
            length = _MOST_PLANNED_STEPS
        while steps:
            length = ceil_div(length, self._group) * self._group
            yield steps[:length]
            steps = steps[length:]
            length = _MOST_PLANNED_STEPS

    def _batches_of(self, order: Order, plan: Plan) -> Generator[Batch, None, None]:
        groups = (
            range(begin, min(begin + self._group, len(plan))) for begin in range(0, len(plan), self._group)
        )
        holder = HOST if self._frames_on_host else self._device_of_threads
        with _ClosingPass() as stack:
            walk = EpochPass(
                stack, self.planner, order, plan, self._shelf, self._threads, holder, self._cache_is_too_slow
            )
            self._latest = (plan, walk.sources)
            self._say_what_fits(walk.sources)
            make = partial(self._make, walk.threads, threading.Lock())
            in_flight: deque[tuple[range, Callable[[], deque[_Made]]]] = deque()

            def top_up() -> None:
                while len(in_flight) < self._prefetch and (group := next(groups, None)):
                    maker = walk.request(group.start, group.stop)
                    in_flight.append((group, walk.threads.start(partial(make, maker))))

            top_up()
            while in_flight:
                group, result = in_flight.popleft()
                made = result()
                del result  # with it go the host buffers, and its hold on a wave
                walk.done_before(group.stop)
                top_up()
                while made:
                    yield self._handed_over(made.popleft())

    @property
    def _device_of_threads(self) -> Device:
        return self._device if self._device.suits_threads else HOST

    def _handed_over(self, made: _Made) -> Any:
        """What the loop gets. This runs on its thread."""
        if not self._device.suits_threads:
            return self._finished(with_tensors(made[0], self._device.move))
        self._device.hand_over(made)
        return made[-1]

    def _check_batches(self) -> None:
        specs = [each.spec for each in self.planner.batch_specs()]
        sizes_vary = any(not spec.pad and spec.table.min_size < spec.table.max_size for spec in specs)
        if sizes_vary and self.batch_size != 1:
            raise ValueError("windows of different sizes cannot share a batch: use pad=True or batch_size=1")
        if self._numpy and not self._device.is_cpu:
            raise ValueError(f"NumPy batches cannot be on {self._device.device}: leave out device or numpy")

    def _frames_fit_on_device(self) -> bool:
        """The default budget is the host's, so that a model keeps all of the device's memory."""
        if not self.planner.budget_given or not self._device.suits_threads:
            return False
        free = self._device.free_bytes()
        needed = min(self.decoded_bytes, sum(part.all_bytes for part in self.planner.parts()))
        if needed > free:
            warnings.warn(
                f"only {describe_size(int(free), binary=True)} of {self._device.device} are free, so the "
                "decoded frames stay on the host: lower decoded_bytes, or give frames_on_host=True",
                stacklevel=3,
            )
        return needed <= free

    def _default_threads(self, large_fields: int) -> int:
        local = all(stored.split.store.direct for stored in self.planner.stored)
        if local and self._device.is_cpu and not large_fields and not self._on_batch:
            return 0  # such a batch takes less time than handing it between threads
        return max(1, min(_MOST_THREADS, available_cores() // ranks_on_node()))

    def _batches_at_once(self) -> int:
        """Gathering a light batch takes less time than the Python around it, so several are made as one."""
        batch_specs = self.planner.batch_specs()
        transformed = any(each.transforms_cameras() for each in batch_specs)
        if transformed or not batch_specs[0].spec.pad:
            return 1
        order = self.cursor.order()
        wave_bytes = sum(map(order.wave_bytes, range(len(batch_specs))))
        room = min(_GROUP_BYTES, (wave_bytes or self.decoded_bytes) // _GROUPS_PER_BUDGET)
        window_bytes = max(1, *(each.window_bytes() for each in batch_specs))
        return max(1, min(_GROUP_WINDOWS, room // window_bytes) // self.batch_size)

    def _make(self, threads: ThreadPool, hook_lock: Any, maker: Callable[[Workspace], Batch]) -> deque[_Made]:
        """A group's batches. This runs on one of the pool's threads."""
        leased: list[np.ndarray] = []  # outlives the copies to the device, so no buffer is reused under one

        def allocate(shape: tuple[int, ...], dtype: Any) -> np.ndarray:
            leased.append(self._buffers.lease(shape, dtype))
            return leased[-1]

        device = self._device_of_threads
        with device.preparing():
            group = maker(Workspace(allocate, threads, device))
            count = ceil_div(len(group["idx"]), self.batch_size)
            batches = [group] if count == 1 else _cut(group, self.batch_size, count)
            if not self._device.suits_threads or not (self._numpy or self._on_batch):
                return deque((batch,) for batch in batches)
            with hook_lock:  # tokenizers, for one, fail when two threads call them
                return deque((batch, self._finished(batch)) for batch in batches)

    def _finished(self, batch: Batch) -> Any:
        if self._numpy:
            batch = with_tensors(batch, _array)
        if self._on_batch is None:
            return batch
        result = self._on_batch(batch)
        if result is None:
            raise TypeError("on_batch returned None: it must return the batch")
        return with_tensors(result, _array if self._numpy else self._device.move)


class _ClosingPass(ExitStack):
    """What must be stopped when a pass ends, when it is abandoned, or at the latest before Python exits.

    On Python 3.10, a `contextmanager` would keep an abandoned pass's frames until the garbage collector runs.
    """

    def __init__(self) -> None:
        super().__init__()
        self.callback(atexit.unregister, atexit.register(self.close))

    def __exit__(self, kind: type[BaseException] | None, *details: Any) -> bool | None:
        try:
            return super().__exit__(kind, *details)
        except KeyboardInterrupt:
            if kind is not GeneratorExit:
                raise
            # After a `break` this runs in a finalizer, whose errors Python discards.
            threading.Timer(0.05, os.kill, (os.getpid(), signal.SIGINT)).start()
            return False


def _cut(value: Any, size: int, count: int) -> Any:
    """A group's `count` batches, as views. Every torch call may hand the GIL over, so a tensor takes one."""
    if isinstance(value, dict):
        columns = {name: _cut(item, size, count) for name, item in value.items()}
        return [{name: column[number] for name, column in columns.items()} for number in range(count)]
    if isinstance(value, list):
        return [value[begin : begin + size] for begin in range(0, len(value), size)]
    return value.unsafe_split(size)


def _array(tensor: torch.Tensor) -> Any:
    return tensor.detach().numpy()
