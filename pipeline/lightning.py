"""A data module for `lightning.pytorch` and for `pytorch_lightning`. It needs one of them."""

import importlib
import inspect
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from typing import TYPE_CHECKING, Any, Literal

import torch

from playshards.pipeline.arguments import check_choice
from playshards.pipeline.datasets.mixture import Mixture
from playshards.pipeline.datasets.settings import LANGUAGE_DEFAULTS
from playshards.pipeline.datasets.window_dataset import WindowDataset
from playshards.pipeline.loading.joint_loader import JointLoader
from playshards.pipeline.loading.loader import WindowLoader
from playshards.pipeline.ordering.part import Shuffle
from playshards.pipeline.transforms import build_transforms
from playshards.shard_tools.format.split import Split
from playshards.shard_tools.sizes import parse_size
from playshards.shard_tools.storage.locations import Location, join, shown
from playshards.shard_tools.storage.store import MissingFileError

__all__ = ["WindowDataModule"]

Key = Literal["vis", "lang"]

_STORAGE_KEYWORDS = ("storage_options", "timeout", "retries", "cache_dir", "cache_bytes")
_TRAINING_NAMES = ("training", "train", "")
_VALIDATION_NAMES = ("validation", "val", "valid")


def _installed_lightnings() -> list[Any]:
    packages = []
    for name in ("lightning.pytorch", "pytorch_lightning"):
        with suppress(ModuleNotFoundError):
            packages.append(importlib.import_module(name))
    if not packages:
        raise ModuleNotFoundError(
            "WindowDataModule needs Lightning: run pip install '.[lightning]' in the playshards checkout",
            name="lightning",
        )
    return packages


_LIGHTNINGS = _installed_lightnings()

if TYPE_CHECKING:
    from lightning.pytorch import LightningDataModule as _DataModules
else:
    # Each package's Trainer accepts only its own class.
    _DataModules = type("_DataModules", tuple(package.LightningDataModule for package in _LIGHTNINGS), {})


class WindowDataModule(_DataModules):
    """Lightning loaders that reshuffle each epoch, and resume exactly on any number of ranks.

    Args:
        root: A folder or URL with the splits `training` and `validation`, which may be named `train` and
            `val`, or a single split. Or the training data itself, as a `WindowDataset` or a `Mixture`, which
            then has its own key, transforms and so on.
        val_dataset: The validation data, if `root` is a dataset.
        key: "vis" or "lang". With both, a batch is `{"vis": ..., "lang": ...}`.
        batch_size: Windows per batch, for each rank and key.
        shuffle: The order of training, as for `WindowLoader`. Validation is in order.
        seed: As for `WindowLoader`.
        decoded_bytes: As for `WindowLoader`, for each rank. Several keys share it equally. Validation takes
            as much again, but on the host.
        frame_cache_bytes: As for `WindowLoader`. All keys, training and validation share the one cache.
        frame_cache_dir: As for `WindowLoader`.
        batches_per_epoch: As for `WindowLoader`, for training only.
        drop_last: As for `WindowLoader`, for training only.
        threads: As for `WindowLoader`.
        prefetch: As for `WindowLoader`.
        on_batch: As for `WindowLoader`. It gets each key's batch on its own, in training and validation.
        transforms: The sections "train" and "val", as for `build_transforms`. Both are normalised with the
            statistics of the training windows.
        **dataset_keywords: These go to `WindowDataset`. With `holdout`, validation uses the episodes held
            out of the training split. Otherwise `starts` and a list of `episodes` apply to training only,
            and `weights` always does.

    Attributes:
        modalities: The keys, as CALVIN's models and callbacks expect them.
        train_datasets: The training dataset of each key.
        val_datasets: The validation dataset of each key.

    Raises:
        TypeError: A keyword is unknown.
        ValueError: A key or a section is unknown, or a keyword cannot apply to this `root`.

    Example:
        >>> data = WindowDataModule("shards", key=("vis", "lang"), batch_size=32, min_window_size=20)
        >>> trainer.fit(model, datamodule=data)
    """

    def __init__(
        self,
        root: Location | WindowDataset | Mixture,
        *,
        val_dataset: WindowDataset | Mixture | None = None,
        key: Key | Sequence[Key] = "vis",
        batch_size: int = 32,
        shuffle: Shuffle = "auto",
        seed: int = 0,
        decoded_bytes: int | str | None = None,
        frame_cache_bytes: int | str | None = None,
        frame_cache_dir: Location | None = None,
        batches_per_epoch: int | None = None,
        drop_last: bool = False,
        threads: int | None = None,
        prefetch: int = 3,
        on_batch: Callable[[dict[str, Any]], Any] | None = None,
        transforms: Mapping[str, Any] | None = None,
        **dataset_keywords: Any,
    ) -> None:
        super().__init__()
        inspect.signature(WindowDataset).bind(root, **dataset_keywords)
        if transforms and not set(transforms) <= {"train", "val"}:
            raise ValueError(f"transforms needs the sections 'train' and 'val', not {sorted(transforms)}")
        self.modalities: list[Key] = [key] if isinstance(key, str) else list(key)
        for name in self.modalities:
            check_choice("key", name, ("vis", "lang"))
        if isinstance(root, str | os.PathLike):
            if val_dataset is not None:
                raise ValueError("val_dataset needs a dataset as root. A folder has its own validation split")
        elif key != "vis" or transforms or dataset_keywords:
            raise ValueError("root is a dataset already: give key, transforms and its other keywords to it")
        elif getattr(root, "with_lang", False):
            self.modalities = ["lang"]

        self.batch_size = batch_size
        self._root = root
        self._val_dataset = val_dataset
        self._joint = not isinstance(key, str)
        self._transforms = transforms or {}
        self._dataset_keywords = dataset_keywords
        self._first_dataset: WindowDataset | None = None
        if decoded_bytes is not None:
            decoded_bytes = parse_size(decoded_bytes, "decoded_bytes") // len(self.modalities)
        self._loader_keywords: dict[str, Any] = {
            "seed": seed,
            "decoded_bytes": decoded_bytes,
            "frame_cache_bytes": frame_cache_bytes,
            "frame_cache_dir": frame_cache_dir,
            "threads": threads,
            "prefetch": prefetch,
            "on_batch": on_batch,
        }
        self._train_keywords: dict[str, Any] = {
            "shuffle": shuffle,
            "batches_per_epoch": batches_per_epoch,
            "drop_last": drop_last,
        }

    @cached_property
    def train_datasets(self) -> dict[str, Any]:
        return self._open_training()

    @cached_property
    def val_datasets(self) -> dict[str, Any]:
        return self._open_validation()

    def train_dataloader(self) -> "_LightningLoader":
        self.train_datasets = self._open_training()  # anew, so that a reload sees added episodes
        return self._loader(self.train_datasets, self._train_keywords)

    def val_dataloader(self) -> "_LightningLoader":
        self.val_datasets = self._open_validation()
        return self._loader(self.val_datasets, {"shuffle": None, "frames_on_host": True})

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name == "trainer" and len(_LIGHTNINGS) > 1 and isinstance(value, _LIGHTNINGS[1].Trainer):
            # It would take the other package's default hooks for ours, and call them instead of the model's.
            other, own = (package.LightningDataModule for package in _LIGHTNINGS)
            for hook in ("on_before_batch_transfer", "transfer_batch_to_device", "on_after_batch_transfer"):
                if getattr(self, hook) == getattr(other, hook).__get__(self):
                    setattr(self, hook, getattr(own, hook).__get__(self))

    def _open_training(self) -> dict[str, Any]:
        if not isinstance(self._root, str | os.PathLike):
            return {self.modalities[0]: self._root}
        folder, split = self._find_split(self._root, _TRAINING_NAMES)
        keywords = dict(self._dataset_keywords)
        if keywords.get("holdout"):
            keywords["validation"] = False
        datasets: dict[str, Any] = {}
        for key in self.modalities:
            # One model sees every key and every reload, so all get the first dataset's statistics.
            statistics = split if self._first_dataset is None else self._first_dataset
            datasets[key] = self._dataset(folder, key, self._transforms.get("train"), statistics, keywords)
            if self._first_dataset is None:
                self._first_dataset = datasets[key]
        return datasets

    def _open_validation(self) -> dict[str, Any]:
        if not isinstance(self._root, str | os.PathLike):
            if self._val_dataset is None:
                raise ValueError("validation needs val_dataset, since root is a dataset")
            return {self.modalities[0]: self._val_dataset}
        keywords = dict(self._dataset_keywords)
        keywords.pop("weights", None)
        if keywords.get("holdout"):
            folder, _ = self._find_split(self._root, _TRAINING_NAMES)
            keywords["validation"] = True
        else:
            folder, _ = self._find_split(self._root, _VALIDATION_NAMES)
            keywords.pop("starts", None)
            if not callable(keywords.get("episodes")):
                keywords.pop("episodes", None)
        training = self.train_datasets[self.modalities[0]]
        section = self._transforms.get("val")
        return {key: self._dataset(folder, key, section, training, keywords) for key in self.modalities}

    def _dataset(
        self,
        folder: Location,
        key: Key,
        section: Any,
        training: Split | WindowDataset,
        keywords: dict[str, Any],
    ) -> WindowDataset:
        if key == "vis" and "lang" in self.modalities:
            keywords = {name: value for name, value in keywords.items() if name not in LANGUAGE_DEFAULTS}
        return WindowDataset(folder, key=key, transforms=build_transforms(section, training), **keywords)

    def _find_split(self, root: Location, names: Sequence[str]) -> tuple[Location, Split]:
        """The first of these splits that exists. The empty name stands for the root itself."""
        storage = {name: value for name, value in self._dataset_keywords.items() if name in _STORAGE_KEYWORDS}
        errors = []
        for name in names:
            folder = join(root, name) if name else root
            try:
                return folder, Split(folder, **storage)
            except MissingFileError as error:
                errors.append(error)
        if names == _VALIDATION_NAMES:
            raise MissingFileError(f"{shown(root)} has no validation split: give holdout=0.1 to make one")
        raise errors[0]

    def _loader(self, datasets: dict[str, Any], keywords: dict[str, Any]) -> "_LightningLoader":
        device = torch.device("cpu")
        if self.trainer:
            device = self.trainer.strategy.root_device
        keywords = self._loader_keywords | keywords
        if device.type == "cuda":  # Lightning moves batches to other devices itself
            keywords["device"] = device
        loaders = {
            key: WindowLoader(dataset, self.batch_size, **keywords) for key, dataset in datasets.items()
        }
        loader = JointLoader(loaders) if self._joint else loaders[self.modalities[0]]
        return _LightningLoader(loader, datasets, self.trainer, narrow=device.type == "mps")


class _LightningLoader:
    """A loader as Lightning and the rollout callbacks of CALVIN's descendants expect one."""

    def __init__(
        self, loader: WindowLoader | JointLoader, datasets: dict[str, Any], trainer: Any, *, narrow: bool
    ) -> None:
        self.loader = loader
        self.sampler = loader  # Lightning calls `set_epoch` on samplers only
        self.batch_sampler = None
        self.dataset = datasets.get("lang", next(iter(datasets.values())))
        self._trainer = trainer
        self._length = len(loader)
        self._narrow = narrow

    def __len__(self) -> int:
        return self._length  # Lightning asks once, and applies the answer to every epoch

    def __iter__(self) -> Iterator[Any]:
        if self._narrow:
            return map(_without_float64, self.loader)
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


def _without_float64(value: Any) -> Any:
    """Lightning moves every tensor to the device, and MPS has no float64. It leaves arrays alone."""
    if isinstance(value, dict):
        return {name: _without_float64(item) for name, item in value.items()}
    if isinstance(value, torch.Tensor) and value.dtype == torch.float64:
        return value.numpy()
    return value
