"""`WindowStream`: the order of the windows and who gets which, and its windows one at a time."""

import inspect
import operator
import warnings
from collections import deque
from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import ExitStack
from dataclasses import astuple
from typing import Any, Literal

from torch.utils.data import IterableDataset, get_worker_info

from playshards.pipeline.arguments import Settled, at_least, check_choice
from playshards.pipeline.batching.assembly import Batch
from playshards.pipeline.batching.collation import separated
from playshards.pipeline.buffers import SPARE_GROUPS, BufferPool
from playshards.pipeline.datasets.mixture import Mixture
from playshards.pipeline.datasets.window_dataset import WindowDataset
from playshards.pipeline.devices import PLAIN, Workspace
from playshards.pipeline.loading.epoch_clock import EpochClock
from playshards.pipeline.loading.epoch_pass import EpochPass, Shelf
from playshards.pipeline.loading.planner import POOL_BYTES, Planner, check_fits
from playshards.pipeline.loading.position import STATE_VERSION, check_state
from playshards.pipeline.ordering.epoch_plan import ALONE, Worker, share_length
from playshards.shard_tools.sizes import describe_size

_REMOTE_LOOKAHEAD = 32


class WindowStream(Settled, IterableDataset[dict[str, Any]]):
    """This rank's windows, in order. Give it to a `WindowLoader`, or to torch's `DataLoader`.

    Every rank gets the same number of windows, and every window comes once per epoch, apart from the few
    repeats that even out the ranks. Each pass is the next epoch, unless `set_epoch` says otherwise. Order,
    sizes, goals and the draws of our own transforms follow from `seed` and the epoch. A window is the
    dataset's, with the added bool `is_repeat`.

    Args:
        dataset: A `WindowDataset` or a `Mixture`.
        shuffle: `"auto"` mixes about as a global shuffle does, and decodes each frame once as far as that
            allows. `"global"` permutes all windows. `"streaming"` shuffles clips, and then the windows within
            waves of them, so that it reads long runs of bytes. `None` keeps the dataset's order.
        seed: The same on all ranks.
        rank: This process's number. By default it comes from `torch.distributed` or the launcher.
        world_size: The number of ranks, found in the same way.
        decoded_bytes: The memory for decoded frames per rank, such as "8GiB", on the loader's device if it
            has one. Give all ranks the same. `"auto"` takes 2 GiB of the host's by default. Under the other
            shuffles, every window decodes its own frames without it.
        pool_bytes: The memory for compressed clips, per rank, for `"streaming"` without `decoded_bytes`.
        batch_size: What DataLoader workers take turns in. It is needed only if something other than the
            DataLoader makes the batches.

    Raises:
        TypeError: If `dataset` is something else, or a number is not an integer.
        ValueError: If there are no windows, the rank is not one of the job's, or a budget is too small or
            exceeds the memory. The message then gives a figure that would do. Also if a dataset has
            weights and the shuffle is `"streaming"` or `None`.

    Warns:
        UserWarning: During a pass, if `"streaming"` mixes its batches badly.

    Example:
        >>> stream = WindowStream(WindowDataset("shards/training"), "auto", decoded_bytes="8GiB")
        >>> batch = next(iter(WindowLoader(stream, batch_size=32)))
    """

    def __init__(
        self,
        dataset: WindowDataset | Mixture,
        shuffle: Literal["auto", "global", "streaming"] | None = "global",
        seed: int = 0,
        rank: int | None = None,
        world_size: int | None = None,
        *,
        decoded_bytes: int | str | None = None,
        pool_bytes: int | str = POOL_BYTES,
        batch_size: int | None = None,
    ) -> None:
        check_choice("shuffle", shuffle, ("auto", "global", "streaming", None))
        _check_data(dataset)
        self.dataset, self.shuffle = dataset, shuffle
        self.batch_size = None if batch_size is None else at_least(1, "batch_size", batch_size)
        if decoded_bytes is None:  # the CALVIN drop-in takes its own
            decoded_bytes = getattr(dataset, "decoded_bytes", None)
        self.planner = Planner(dataset, shuffle, seed, (rank, world_size), pool_bytes, decoded_bytes)
        self._clock = EpochClock()
        self._shelf: Shelf = []
        self._buffers = BufferPool(None, SPARE_GROUPS)
        self.settle(WindowStream, adjustable=("seed", "batch_size"))

    def __repr__(self) -> str:
        (rank, ranks), budget = self.planner.rank(), self.planner.decoded_bytes
        decoded = f", {describe_size(budget, binary=True)} decoded" if budget else ""
        return (
            f"<WindowStream of {len(self):,} windows for rank {rank} of {ranks}, shuffle={self.shuffle!r}, "
            f"seed={self.seed}{decoded}, from {self.dataset!r}>"
        )

    @property
    def seed(self) -> int:
        """The seed of the passes to come."""
        return self.planner.seed

    @seed.setter
    def seed(self, seed: int) -> None:
        self.planner.seed = operator.index(seed)

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch of the next pass, from 0. It reaches loaders and persistent workers too."""
        self.planner.epoch_request = [at_least(0, "epoch", epoch)]
        self._clock.set(self.planner.epoch_request[0])

    def __len__(self) -> int:
        return share_length(len(self.planner), [self.planner.leg()])

    def __iter__(self) -> Iterator[dict[str, Any]]:
        return StreamIterator(self.planner, self._clock, self.batch_size, self._shelf, self._buffers)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_shelf": []}


def _check_data(data: WindowDataset | Mixture) -> None:
    if not isinstance(data, WindowDataset | Mixture):
        raise TypeError(f"WindowStream takes a WindowDataset or a Mixture, not a {type(data).__name__}")
    if isinstance(data, WindowDataset) and not len(data):
        raise ValueError(
            f"{data.split.store.where('')} has no windows: no range that was chosen is longer than "
            f"min_window_size={data.min_window_size}"
        )
    parts = data.parts.values() if isinstance(data, Mixture) else ()
    for kind in {type(data), *(type(part) for part in parts)}:
        if kind.__getitem__ not in (WindowDataset.__getitem__, Mixture.__getitem__):
            warnings.warn(
                f"a stream makes whole batches, and does not call {kind.__name__}.__getitem__: change them "
                "with WindowLoader(on_batch=...) or the DataLoader's collate_fn, or use transforms=",
                stacklevel=3,
            )


class StreamIterator:
    """One worker's pass. torchdata's `StatefulDataLoader` saves and restores it."""

    def __init__(
        self, planner: Planner, clock: EpochClock, batch_size: int | None, shelf: Shelf, buffers: BufferPool
    ) -> None:
        self._planner, self._clock, self._batch_size, self._shelf = planner, clock, batch_size, shelf
        self._buffers, self._epoch, self._taken = buffers, clock.begin_pass(), 0
        self._worker: Worker | None = None
        self._windows: Generator[dict[str, Any], None, None] | None = None
        self._settings: dict[str, Any] = {}

    def __iter__(self) -> "StreamIterator":
        return self

    def __next__(self) -> dict[str, Any]:
        if self._windows is None:
            info = get_worker_info()
            if self._worker is None:
                batch_size = self._batch_size or _callers_batch_size()
                self._worker = Worker(info.id, info.num_workers, batch_size) if info else ALONE
            self._windows = _windows(
                self._planner, self._epoch, self._worker, self._taken, self._shelf, self._buffers
            )
        window = next(self._windows)
        self._taken += 1
        return window

    def state_dict(self) -> dict[str, Any]:
        worker = list(astuple(self._worker)) if self._worker else None
        state = {"epoch": self._epoch, "taken": self._taken, "worker": worker}
        self._settings = self._settings or self._own_settings()  # torchdata asks at every step
        return {"version": STATE_VERSION, **state, "settings": self._settings}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        check_state(state, self._own_settings, "epoch", "taken", "worker")
        self._epoch, self._taken, self._windows = state["epoch"], state["taken"], None
        self._worker = Worker(*state["worker"]) if state["worker"] else None
        self._clock.set(self._epoch + 1)

    def _own_settings(self, saved: Mapping[str, Any] | None = None) -> dict[str, Any]:
        leg = self._planner.leg()
        settings = {
            **self._planner.settings(saved),
            "world_size": leg.world_size,
            "pool_bytes": leg.pool_bytes,
        }
        return {**settings, "decoded_bytes": leg.decoded_bytes} if leg.decoded_bytes else settings


def _windows(
    planner: Planner, epoch: int, worker: Worker, taken: int, shelf: Shelf, buffers: BufferPool
) -> Generator[dict[str, Any], None, None]:
    planner.check_budget(worker.count)
    check_fits(planner.decoded_bytes * planner.budget_given)
    batch_specs, requests = (
        [part.batch_spec() for part in planner.parts],
        deque[Callable[[Workspace], Batch]](),
    )
    group = min(batch_spec.windows_at_once() for batch_spec in batch_specs)
    local = all(part.stored.split.store.direct for part in planner.parts)
    lookahead = group if local else max(2 * group, _REMOTE_LOOKAHEAD)
    workspace = (
        Workspace(buffers.lease) if batch_specs[0].spec.pad else PLAIN
    )  # varying sizes rarely fit again
    with ExitStack() as stack:
        walk = EpochPass(stack, planner, epoch, [planner.leg()], taken, None, shelf, worker=worker)
        planner.check_mixing(walk.plan, worker.batch_size)
        for begin in range(taken, walk.end, group):
            walk.done_before(begin)
            for ahead in range(begin + group * len(requests), min(begin + lookahead, walk.end), group):
                requests.append(walk.request(ahead, min(ahead + group, walk.end)))
            yield from separated(requests.popleft()(workspace))


def _callers_batch_size() -> int:
    """The batch size of the DataLoader that is asking for a window, found on the call stack.

    Workers must take turns in whole batches, or each would end on a short one and `len()` would be wrong.
    torch does not tell a dataset the batch size, but its fetcher holds the batch's indices in a local
    variable. If a later torch renames that, windows still come once each, and ranks take equally many steps.
    """
    frame = inspect.currentframe()
    while frame and "possibly_batched_index" not in frame.f_code.co_varnames:
        frame = frame.f_back
    indices = frame.f_locals["possibly_batched_index"] if frame else None
    return len(indices) if isinstance(indices, list) else 1
