"""`WindowStream`: a rank's windows one at a time, for torch's DataLoader."""

from collections import deque
from collections.abc import Callable, Generator, Iterator
from contextlib import ExitStack
from typing import Any

import numpy as np
from torch.utils.data import IterableDataset, get_worker_info

from playshards.pipeline.arguments import at_least
from playshards.pipeline.batching.assembly import Batch
from playshards.pipeline.batching.collation import separated
from playshards.pipeline.buffers import SPARE_GROUPS, BufferPool
from playshards.pipeline.datasets.mixture import Mixture
from playshards.pipeline.datasets.window_dataset import WindowDataset
from playshards.pipeline.devices import PLAIN, Workspace
from playshards.pipeline.loading import migrations, states
from playshards.pipeline.loading.epoch_clock import EpochClock
from playshards.pipeline.loading.epoch_pass import EpochPass, Shelf
from playshards.pipeline.loading.planner import Planner, check_fits
from playshards.pipeline.loading.states import STATE_VERSION, State
from playshards.pipeline.ordering.order import Order
from playshards.pipeline.ordering.part import Shuffle
from playshards.pipeline.ordering.plan import Plan, Share
from playshards.shard_tools.sizes import describe_size
from playshards.shard_tools.storage.locations import Location

_REMOTE_LOOKAHEAD = 32  # windows


class WindowStream(IterableDataset[dict[str, Any]]):
    """The windows that a `WindowLoader` would give this rank, as an `IterableDataset` for a `DataLoader`.

    Each pass is the next epoch, unless `set_epoch` says otherwise. A window is the dataset's, with the
    added bool `is_repeat`.

    Args:
        dataset: A `WindowDataset` or a `Mixture`.
        shuffle: As for `WindowLoader`.
        seed: As for `WindowLoader`.
        rank: As for `WindowLoader`.
        world_size: As for `WindowLoader`.
        decoded_bytes: As for `WindowLoader`. A rank's workers divide it among them.
        frame_cache_bytes: As for `WindowLoader`. All workers share the one cache.
        frame_cache_dir: As for `WindowLoader`.
        batch_size: The size of the batches that are made of the windows. Several workers need it, since
            they take turns a batch at a time, and torch does not tell them.

    Raises:
        TypeError: `dataset` is something else or overrides `__getitem__`, or a number is not an integer.
        ValueError: There are no windows, the rank is not one of the job's, or `decoded_bytes` exceeds the
            memory. During a pass, if several workers lack `batch_size`.

    Example:
        >>> stream = WindowStream(WindowDataset("shards/training"), batch_size=32)
        >>> batch = next(iter(DataLoader(stream, batch_size=32, num_workers=2)))
    """

    def __init__(
        self,
        dataset: WindowDataset | Mixture,
        shuffle: Shuffle = "auto",
        seed: int = 0,
        rank: int | None = None,
        world_size: int | None = None,
        *,
        decoded_bytes: int | str | None = None,
        frame_cache_bytes: int | str | None = None,
        frame_cache_dir: Location | None = None,
        batch_size: int | None = None,
    ) -> None:
        self.planner = Planner(
            dataset, shuffle, seed, rank, world_size, decoded_bytes, frame_cache_bytes, frame_cache_dir
        )
        self.batch_size = None if batch_size is None else at_least(1, "batch_size", batch_size)
        self.clock = EpochClock()
        self._shelf: Shelf = []
        self._buffers = BufferPool(None, SPARE_GROUPS)

    def __repr__(self) -> str:
        rank, ranks = self.planner.rank()
        return (
            f"<WindowStream of {len(self):,} windows for rank {rank} of {ranks}, shuffle={self.shuffle!r}, "
            f"seed={self.seed}, {describe_size(self.decoded_bytes, binary=True)} decoded, "
            f"from {self.dataset!r}>"
        )

    @property
    def dataset(self) -> WindowDataset | Mixture:
        """The dataset or mixture."""
        return self.planner.data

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

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch of the next pass, from 0. It reaches loaders and persistent workers too."""
        epoch = at_least(0, "epoch", epoch)
        self.planner.epoch_requests.append(epoch)
        self.clock.set(epoch)

    def __len__(self) -> int:
        return self.planner.order().epoch_steps

    def __iter__(self) -> Iterator[dict[str, Any]]:
        return StreamIterator(self)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_shelf": []}

    def windows(self, order: Order, plan: Plan) -> Generator[dict[str, Any], None, None]:
        """A plan's windows. They are made a few at a time, and are views of those small batches."""
        if self.planner.budget_given:
            check_fits(self.decoded_bytes)
        batch_specs = self.planner.batch_specs()
        group = min(batch_spec.windows_at_once() for batch_spec in batch_specs)
        lookahead = group
        if not all(stored.split.store.direct for stored in self.planner.stored):
            lookahead = max(2 * group, _REMOTE_LOOKAHEAD)
        # Windows of varying sizes would rarely fit a buffer again.
        workspace = Workspace(self._buffers.lease) if batch_specs[0].spec.pad else PLAIN

        requests: deque[Callable[[Workspace], Batch]] = deque()
        with ExitStack() as stack:
            walk = EpochPass(stack, self.planner, order, plan, self._shelf)
            for begin in range(0, len(plan), group):
                walk.done_before(begin)
                for ahead in range(begin + group * len(requests), min(begin + lookahead, len(plan)), group):
                    requests.append(walk.request(ahead, min(ahead + group, len(plan))))
                yield from separated(requests.popleft()(workspace))


class StreamIterator:
    """One worker's pass. torchdata's `StatefulDataLoader` saves and restores it.

    A restored pass keeps the order that it was saved in, whatever the stream's shuffle and budget are now.
    """

    def __init__(self, stream: WindowStream) -> None:
        self._stream = stream
        self._planner = stream.planner
        self._windows: Generator[dict[str, Any], None, None] | None = None
        info = get_worker_info()
        if info and info.num_workers > 1 and stream.batch_size is None:
            raise ValueError(
                "DataLoader workers take turns a batch at a time, and torch does not tell them its size: "
                "give the WindowStream the same batch_size as the DataLoader"
            )
        self._state: dict[str, Any] = {
            "version": STATE_VERSION,
            "epoch": stream.clock.begin_pass(),
            "taken": 0,
            "worker": [info.id, info.num_workers, stream.batch_size or 1] if info else [0, 1, 1],
            "seed": stream.seed,
            "shuffle": stream.shuffle,
            "decoded_bytes": stream.decoded_bytes,
            "world_size": self._planner.rank()[1],
        }

    def __iter__(self) -> "StreamIterator":
        return self

    def __next__(self) -> dict[str, Any]:
        if self._windows is None:
            self._windows = self._stream.windows(*self._order_and_plan())
        window = next(self._windows)
        self._state["taken"] += 1
        return window

    def state_dict(self) -> dict[str, Any]:
        if "parts" not in self._state and self._state["version"] == STATE_VERSION:  # it is asked every step
            datasets = self._planner.datasets.items()
            self._state["parts"] = {name: states.settings_of(dataset) for name, dataset in datasets}
            self._state["weights"] = [part.quota for part in self._planner.parts()]
        return dict(self._state)

    def load_state_dict(self, state: State) -> None:
        states.check_version(state)
        if "worker" not in state:
            raise ValueError("this is a WindowLoader's state, and not a stream's")
        if state["version"] == 1:
            states.migrated_parts(self._planner, state)
            world_size = state["settings"]["world_size"]
        else:
            self._check_parts(state)
            world_size = state["world_size"]
        if world_size != self._planner.rank()[1]:
            raise ValueError(
                f"the state was saved with world_size={world_size}. Only a WindowLoader takes other ranks"
            )
        if state["worker"] is None:  # it was saved before its first window
            self._state["epoch"] = state["epoch"]
        else:
            self._state = dict(state)
        self._windows = None
        self._stream.clock.set(state["epoch"] + 1)

    def _check_parts(self, state: State) -> None:
        names, _ = states.matched_parts(self._planner, state["seed"], state["parts"])
        same_parts = names == {name: name for name in self._planner.datasets}
        if not same_parts or state["weights"] != [part.quota for part in self._planner.parts()]:
            raise ValueError(
                "the state was saved with other parts or weights. Only a WindowLoader resumes so"
            )

    def _order_and_plan(self) -> tuple[Order, Plan]:
        state = self._state
        rank, ranks = self._planner.rank()
        worker, workers, batch_size = state["worker"]
        order = self._planner.order(workers)
        if state["version"] == 1:
            return order, self._migrated_plan(order, rank)
        if (state["shuffle"], state["decoded_bytes"]) != (self._planner.shuffle, self._planner.decoded_bytes):
            order = Order(
                order.parts, state["shuffle"], state["seed"], ranks, state["decoded_bytes"], workers
            )
        return order, order.worker_plan(state["epoch"], rank, worker, batch_size, state["taken"])

    def _migrated_plan(self, order: Order, rank: int) -> Plan:
        parts, splits = states.migrated_parts(self._planner, self._state)
        sources, windows = migrations.worker_windows(self._state, parts, splits, rank)
        taken = np.bincount(sources[: self._state["taken"]], minlength=len(parts))
        nothing = np.empty(0, np.int64)
        shares = dict.fromkeys(order.parts, Share(nothing, nothing, nothing, nothing))
        for part, (idx, copies), count in zip(parts, windows, taken):
            keys = order.window_keys(part, self._state["epoch"], idx, copies)
            shares[part] = Share(idx[count:], keys[count:], copies[count:] != 0, nothing)
        numbers = np.array([order.parts.index(part) for part in parts])
        return Plan(numbers[sources[self._state["taken"] :]], list(shares.values()))
