"""`WindowStream`: the order of the windows, and who gets which."""

import operator
import warnings
from collections.abc import Iterator
from typing import Any, Literal

from torch.utils.data import IterableDataset

from playshards.pipeline.arguments import at_least, check_choice
from playshards.pipeline.datasets.mixture import Mixture
from playshards.pipeline.datasets.window_dataset import WindowDataset
from playshards.pipeline.loading.dataset_feed import DatasetFeed
from playshards.pipeline.loading.mixture_feed import MixtureFeed
from playshards.pipeline.loading.resources import Kept
from playshards.pipeline.loading.schedule import POOL_BYTES, Feed, Schedule
from playshards.pipeline.loading.stream_iterator import StreamIterator
from playshards.pipeline.ordering.epoch_clock import EpochClock
from playshards.pipeline.ordering.epoch_order import share_length


class WindowStream(IterableDataset[dict[str, Any]]):
    """This rank's windows, in order. Give it to a `WindowLoader`, or to torch's `DataLoader`.

    Every rank gets the same number of windows, and every window comes once per epoch, apart from the few
    repeats that even out the ranks. Each pass is the next epoch, unless `set_epoch` says otherwise. Order,
    sizes, goals and the draws of our own transforms follow from `seed` and the epoch. A window is the
    dataset's, with the added bool `is_repeat`.

    Args:
        dataset: A `WindowDataset` or a `Mixture`.
        shuffle: `"global"` permutes all windows. `"streaming"` shuffles clips, and then the windows within
            waves of them, so that it reads long runs of bytes. `None` keeps the dataset's order.
        seed: The same on all ranks.
        rank: This process's number. By default it comes from `torch.distributed` or the launcher.
        world_size: The number of ranks, found in the same way.
        decoded_bytes: The memory for decoded frames, per rank, on the loader's device if it has one. With
            `"streaming"` or `None` it holds two waves, and each frame is decoded about once per epoch.
            With `"global"` it is a cache. Without it, every window decodes its own frames.
        pool_bytes: The memory for compressed clips, per rank, for `"streaming"` without `decoded_bytes`.
        batch_size: What DataLoader workers take turns in. It is needed only if something other than the
            DataLoader makes the batches.

    Raises:
        TypeError: If `dataset` is something else, or a number is not an integer.
        ValueError: If there are no windows, the rank is not one of the job's, or a budget is too small or
            exceeds the memory. The message then gives a figure that would do.

    Example:
        >>> stream = WindowStream(WindowDataset("shards/training"), "streaming", decoded_bytes=2 << 30)
        >>> batch = next(iter(WindowLoader(stream, batch_size=32)))
    """

    def __init__(
        self,
        dataset: WindowDataset | Mixture,
        shuffle: Literal["global", "streaming"] | None = "global",
        seed: int = 0,
        rank: int | None = None,
        world_size: int | None = None,
        *,
        decoded_bytes: int | None = None,
        pool_bytes: int = POOL_BYTES,
        batch_size: int | None = None,
    ) -> None:
        check_choice("shuffle", shuffle, ("global", "streaming", None))
        self.dataset, self.shuffle = dataset, shuffle
        self.batch_size = None if batch_size is None else at_least(1, "batch_size", batch_size)
        if decoded_bytes is None:  # the CALVIN drop-in takes its own
            decoded_bytes = getattr(dataset, "decoded_bytes", None)
        self.schedule = Schedule(
            _feed(dataset, shuffle), shuffle, seed, (rank, world_size), pool_bytes, decoded_bytes
        )
        self._clock = EpochClock()
        self._shelf: list[Kept] = []

    @property
    def seed(self) -> int:
        """The seed of the passes to come."""
        return self.schedule.seed

    @seed.setter
    def seed(self, seed: int) -> None:
        self.schedule.seed = operator.index(seed)

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch of the next pass, from 0. It reaches loaders and persistent workers too."""
        self.schedule.epoch_request = [at_least(0, "epoch", epoch)]
        self._clock.set(self.schedule.epoch_request[0])

    def __len__(self) -> int:
        return share_length(len(self.dataset), [self.schedule.leg()])

    def __iter__(self) -> Iterator[dict[str, Any]]:
        return StreamIterator(self.schedule, self._clock, self.batch_size, self._shelf)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_shelf": []}


def _feed(dataset: WindowDataset | Mixture, shuffle: str | None) -> Feed:
    if not isinstance(dataset, WindowDataset | Mixture):
        raise TypeError(f"WindowStream takes a WindowDataset or a Mixture, not a {type(dataset).__name__}")
    if isinstance(dataset, Mixture):
        feed: Feed = MixtureFeed(dataset, shuffle)
    elif len(dataset):
        feed = DatasetFeed(dataset, dataset.stored_frames, shuffle)
    else:
        raise ValueError(
            f"{dataset.split.store.where('')} has no windows: no range that was chosen is longer than "
            f"min_window_size={dataset.min_window_size}"
        )
    for kind in {type(dataset), *(type(part.dataset) for part in feed.parts)}:
        if kind.__getitem__ not in (WindowDataset.__getitem__, Mixture.__getitem__):
            warnings.warn(
                f"a stream makes whole batches, and does not call {kind.__name__}.__getitem__: change them "
                "with WindowLoader(on_batch=...) or the DataLoader's collate_fn, or use transforms=",
                stacklevel=3,
            )
    return feed
