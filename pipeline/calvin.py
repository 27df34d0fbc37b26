"""`ShardDataset`: a stand-in for CALVIN's `DiskDataset`, in CALVIN's own data module."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

import numpy as np

from playshards.pipeline.batching.processing import Transforms
from playshards.pipeline.datasets.local_files import local_files
from playshards.pipeline.datasets.window_dataset import WindowDataset
from playshards.shard_tools.format.annotations import DEFAULT_SET
from playshards.shard_tools.storage.store import Location

__all__ = ["ShardDataset"]


class ShardDataset(WindowDataset):
    """Takes `DiskDataset`'s arguments, in its order, and any further keyword of `WindowDataset`."""

    def __init__(
        self,
        datasets_dir: Location,
        obs_space: Mapping[str, Sequence[str]] | None = None,
        proprio_state: Mapping[str, Any] | None = None,
        key: Literal["vis", "lang"] = "vis",
        lang_folder: str = DEFAULT_SET,
        num_workers: int = 0,
        transforms: Transforms | None = None,
        batch_size: int = 32,
        min_window_size: int = 16,
        max_window_size: int = 32,
        pad: bool = True,
        aux_lang_loss_window: int = 1,
        *,
        save_format: str = "npz",
        **keywords: Any,
    ) -> None:
        super().__init__(
            datasets_dir, obs_space, proprio_state, key, lang_folder,
            transforms=transforms, min_window_size=min_window_size, max_window_size=max_window_size,
            pad=pad, aux_lang_loss_window=aux_lang_loss_window, **keywords,
        )  # fmt: skip
        # The data module reads the first two to build its DataLoader. The third describes the source.
        self.num_workers, self.batch_size, self.save_format = num_workers, batch_size, save_format

    @property
    def abs_datasets_dir(self) -> Path:
        """A local folder with the files that CALVIN's models and callbacks open, made on first use."""
        return local_files(self.split, self.lang_folder)

    @property
    def lang_ann(self) -> np.ndarray:
        """The embeddings, indexed by `lang_lookup`."""
        if not self._labels.annotations:
            raise AttributeError('only a dataset with key="lang" has lang_ann')
        return self._labels.annotations.embeddings
