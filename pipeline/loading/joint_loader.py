"""`JointLoader`: a batch from each of several loaders per step."""

import copy
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing
from typing import Any

from playshards.pipeline.batching.assembly import Batch
from playshards.pipeline.loading.loader import WindowLoader


class JointLoader:
    """Yields `{"vis": batch, "lang": batch}`, as CALVIN trains.

    An epoch lasts as long as the longest loader's. The others go on with fresh shuffles, whose windows
    have `is_repeat`. Epochs and states work as for `WindowLoader`.

    Args:
        loaders: One or more `WindowLoader`s by name.

    Attributes:
        epoch: The epoch under way, or else the one that comes next.
        dataset: Each loader's dataset, by name.
        wait_seconds: How long the training loop has waited for batches in the current or latest pass.
        wait_fraction: The same, as a share of the pass's time so far.

    Raises:
        ValueError: If there is no loader, or one appears under two names.

    Example:
        >>> parts = {key: WindowDataset("shards/training", key=key) for key in ("vis", "lang")}
        >>> joint = JointLoader({key: WindowLoader(part, 32) for key, part in parts.items()})
        >>> sentences = next(iter(joint))["lang"]["lang_text"]
    """

    def __init__(self, loaders: Mapping[str, WindowLoader]) -> None:
        self.loaders = dict(loaders)
        if not loaders or len(set(map(id, loaders.values()))) < len(loaders):
            raise ValueError("JointLoader needs one or more loaders, each under one name")

    @property
    def dataset(self) -> dict[str, Any]:
        return {name: loader.dataset for name, loader in self.loaders.items()}

    @property
    def epoch(self) -> int:
        return max(loader.epoch for loader in self.loaders.values())

    @property
    def wait_seconds(self) -> float:
        return sum(loader.wait_seconds for loader in self.loaders.values())

    @property
    def wait_fraction(self) -> float:
        return min(1.0, sum(loader.wait_fraction for loader in self.loaders.values()))

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch of the next pass, for all loaders."""
        for loader in self.loaders.values():
            loader.set_epoch(epoch)

    def __len__(self) -> int:
        return max(map(len, self.loaders.values()))

    def __iter__(self) -> Iterator[dict[str, Batch]]:
        for loader in self.loaders.values():
            loader.cursor.next_position()
        total = len(self)
        with ExitStack() as stack:
            passes = [stack.enter_context(closing(loader.batches(total))) for loader in self.loaders.values()]
            # Being strict also runs every pass to its end, which moves each loader on to the next epoch.
            for batches in zip(*passes, strict=True):
                yield dict(zip(self.loaders, batches))

    def state_dict(self) -> dict[str, Any]:
        """Each loader's state, by name."""
        return {name: loader.state_dict() for name, loader in self.loaders.items()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restore all loaders, or raise `ValueError` and restore none."""
        if set(state) != set(self.loaders):
            raise ValueError(f"the state is for the loaders {sorted(state)}, not {sorted(self.loaders)}")
        cursors = {name: copy.copy(loader.cursor) for name, loader in self.loaders.items()}
        for name, cursor in cursors.items():
            cursor.load_state_dict(state[name], restart_changed=False)
        for name, loader in self.loaders.items():
            loader.cursor = cursors[name]
