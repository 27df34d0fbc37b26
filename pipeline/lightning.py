"""A Lightning data module. It needs the `lightning` extra."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal

from lightning.pytorch import LightningDataModule, Trainer

from playshards.pipeline.datasets.window_dataset import WindowDataset
from playshards.pipeline.loading.joint_loader import JointLoader
from playshards.pipeline.loading.loader import WindowLoader
from playshards.pipeline.loading.stream import WindowStream
from playshards.pipeline.transforms import build_transforms
from playshards.shard_tools.format.split import Split
from playshards.shard_tools.storage.store import Location, join

__all__ = ["WindowDataModule"]

Key = Literal["vis", "lang"]


class WindowDataModule(LightningDataModule):
    """Loaders over `root/training` and `root/validation` that reshuffle each epoch and resume exactly.

    With several keys, a batch is `{"vis": ..., "lang": ...}`. `transforms` has `train` and `val` sections,
    as for `build_transforms`; both use the training split's statistics. Other keywords go to `WindowDataset`.
    """

    def __init__(
        self,
        root: Location,
        *,
        key: Key | Sequence[Key] = "vis",
        batch_size: int = 32,
        shuffle: Literal["global", "streaming"] | None = "global",
        seed: int = 0,
        pool_bytes: int = 4 << 30,
        batches_per_epoch: int | None = None,
        drop_last: bool = False,
        threads: int | None = None,
        transforms: Mapping[str, Any] | None = None,
        **dataset_keywords: Any,
    ) -> None:
        super().__init__()
        if transforms and not set(transforms) <= {"train", "val"}:
            raise ValueError(f"transforms needs the sections 'train' and 'val', not {sorted(transforms)}")
        self._root, self._key = root, key
        self._transforms, self._dataset_keywords = transforms or {}, dataset_keywords
        self._shuffle, self._seed, self._pool_bytes = shuffle, seed, pool_bytes
        self._threads, self.batch_size = threads, batch_size
        self._train_keywords: dict[str, Any] = {
            "batches_per_epoch": batches_per_epoch,
            "drop_last": drop_last,
        }

    def train_dataloader(self) -> "_LightningLoader":
        return self._loader("training", "train", self._shuffle, self._train_keywords)

    def val_dataloader(self) -> "_LightningLoader":
        return self._loader("validation", "val", "streaming" if self._shuffle == "streaming" else None, {})

    def _loader(self, split: str, section: str, shuffle: Any, keywords: dict[str, Any]) -> "_LightningLoader":
        training = Split(
            join(self._root, "training"), storage_options=self._dataset_keywords.get("storage_options")
        )
        transforms = build_transforms(self._transforms.get(section), training)
        device = self.trainer.strategy.root_device if self.trainer else None

        def loader(key: Key) -> WindowLoader:
            dataset = WindowDataset(
                join(self._root, split), key=key, transforms=transforms, **self._dataset_keywords
            )
            stream = WindowStream(dataset, shuffle, self._seed, pool_bytes=self._pool_bytes)
            on_gpu = device if device and device.type == "cuda" else None
            return WindowLoader(stream, self.batch_size, self._threads, on_gpu, **keywords)

        if self._key == "vis" or self._key == "lang":
            return _LightningLoader(loader(self._key), self.trainer)
        keys: Any = self._key
        return _LightningLoader(JointLoader({key: loader(key) for key in keys}), self.trainer)


class _LightningLoader:
    def __init__(self, loader: WindowLoader | JointLoader, trainer: Trainer | None) -> None:
        self.sampler = self.loader = loader  # Lightning calls `set_epoch` on samplers only
        self.batch_sampler = None
        self._trainer, self._length = trainer, len(loader)

    def __len__(self) -> int:
        return self._length  # Lightning asks once, and applies the answer to every epoch

    def __iter__(self) -> Iterator[Any]:
        return iter(self.loader)

    def state_dict(self) -> dict[str, Any]:
        return self.loader.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.loader.load_state_dict(state)
        # After a change of ranks, this one epoch has another length. Lightning ends an epoch by counting,
        # so its count is moved to where the remaining batches end exactly at the usual length.
        if self._trainer and (shift := self._length - len(self.loader)):
            progress = self._trainer.fit_loop.epoch_loop.batch_progress.current
            for counter in ("ready", "started", "processed", "completed"):
                setattr(progress, counter, getattr(progress, counter) + shift)
