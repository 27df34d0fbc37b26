"""`WindowDataset`: what a window is."""

import operator
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch.utils.data
from numpy.typing import ArrayLike

from playshards.pipeline.arguments import at_least, check_choice
from playshards.pipeline.batching.assembly import separated
from playshards.pipeline.batching.blueprint import Blueprint
from playshards.pipeline.batching.buffers import SPARE_GROUPS, BufferPool
from playshards.pipeline.batching.processing import Transforms
from playshards.pipeline.batching.workbench import PLAIN, Workbench
from playshards.pipeline.datasets.local_files import local_files
from playshards.pipeline.reading.batch_request import read_now
from playshards.pipeline.reading.stored_frames import StoredFrames
from playshards.pipeline.windows.labels import Labels
from playshards.pipeline.windows.offsets import Bounds
from playshards.pipeline.windows.outputs import Outputs
from playshards.pipeline.windows.spec import WindowSpec
from playshards.pipeline.windows.subsets import Subset
from playshards.shard_tools import ranges
from playshards.shard_tools.errors import ShardError
from playshards.shard_tools.format.annotations import DEFAULT_SET
from playshards.shard_tools.format.field_roles import default_obs_space, is_relative
from playshards.shard_tools.format.manifest import checksum_of
from playshards.shard_tools.format.split import Split
from playshards.shard_tools.format.window_table import WINDOW_HASHES, WindowTable
from playshards.shard_tools.storage.store import Location


class WindowDataset(torch.utils.data.Dataset[dict[str, Any]]):
    """Random access to the windows of one split: `dataset[idx]` or `dataset[idx, size]`.

    The tensors equal those of CALVIN's `DiskDataset`, bit for bit. docs/loading.md describes the keywords.
    """

    def __init__(
        self,
        datasets_dir: Location,
        obs_space: Mapping[str, Sequence[str]] | None = None,
        proprio_state: Mapping[str, Any] | None = None,
        key: Literal["vis", "lang"] = "vis",
        lang_folder: str = DEFAULT_SET,
        *,
        transforms: Transforms | None = None,
        min_window_size: int = 16,
        max_window_size: int = 32,
        pad: bool = True,
        aux_lang_loss_window: int = 1,
        skip_frames: int = 1,
        pretrain: bool = False,
        validation: bool | None = None,
        window_hash: Literal["mmh3", "fnv1_32"] = "mmh3",
        relative_actions: bool | None = None,
        include_last_frame: bool = False,
        offsets: Mapping[str, Any] | None = None,
        pad_with: Literal["repeat", "zeros"] = "repeat",
        tasks: Sequence[str] | None = None,
        scenes: Sequence[str] | None = None,
        frames: ArrayLike | None = None,
        fraction: float = 1.0,
        unannotated: bool = False,
        resident_bytes: int = 256 << 20,
        storage_options: Mapping[str, Any] | None = None,
        timeout: float = 60.0,
        retries: int = 4,
        cache_dir: Location | None = None,
        cache_bytes: int = 50 << 30,
    ) -> None:
        check_choice("key", key, ("vis", "lang"))
        check_choice("window_hash", window_hash, tuple(WINDOW_HASHES))
        check_choice("pad_with", pad_with, ("repeat", "zeros"))
        self.min_window_size = at_least(1, "min_window_size", min_window_size)
        self.max_window_size = at_least(self.min_window_size, "max_window_size", max_window_size)
        self.skip_frames = at_least(1, "skip_frames", skip_frames)
        self.aux_lang_loss_window = at_least(0, "aux_lang_loss_window", aux_lang_loss_window)
        self.with_lang, self.lang_folder, self.pretrain = key == "lang", lang_folder, pretrain
        self.pad, self.pad_with, self.offsets = pad, pad_with, offsets
        self._window_hash = window_hash

        self.split = split = Split(
            datasets_dir, storage_options=storage_options, timeout=timeout, retries=retries,
            cache_dir=cache_dir, cache_bytes=cache_bytes,
        )  # fmt: skip
        self.validation = split.manifest.split == "validation" if validation is None else validation
        self.observation_space = default_obs_space(split.fields) if obs_space is None else obs_space
        actions = self.observation_space.get("actions") or ()
        self.transforms = {} if transforms is None else transforms
        self._outputs = Outputs(
            split, self.observation_space, offsets or {}, self.max_window_size, "actions" in self.transforms
        )
        if obs_space is not None and len(actions) != 1:
            raise ValueError(f"obs_space needs exactly one field under 'actions', not {list(actions)}")
        self.relative_actions = (
            any(map(is_relative, actions)) if relative_actions is None else relative_actions
        )
        self.proprio_state = {} if proprio_state is None else proprio_state
        self._proprio = _plain_settings(self.proprio_state)

        self._index_windows(Subset(tasks, scenes, frames, fraction, unannotated), int(include_last_frame))
        self.stored_frames = StoredFrames(split, self._outputs.fields, resident_bytes)
        self._settings = self._identity()
        self._buffers: BufferPool | None = None

    def blueprint(self) -> Blueprint:
        """How this dataset's windows are made from `stored_frames`. Streams and loaders go by it."""
        spec = WindowSpec(
            self._table, self._bounds, self._outputs, self.pad, self.validation, self._window_hash
        )
        return Blueprint(
            spec, self.split.fields, self._labels, self.transforms, self._proprio, self.relative_actions,
            self.pad_with, self.offsets, self._settings,
        )  # fmt: skip

    def _index_windows(self, subset: Subset, last_frame: int) -> None:
        split, shortest = self.split, self.min_window_size
        needed = self.with_lang or subset.needs_annotations
        annotations = split.annotations(self.lang_folder) if needed else None
        if annotations and self.with_lang:
            rows = subset.annotation_rows(split, annotations)
            spans = annotations.ranges[rows]
        else:
            rows = np.empty(0, np.int64)
            spans = subset.episode_ranges(split, annotations, shortest - last_frame)
        self._bounds = self._bounds_of(spans)

        usable = spans + np.array([0, last_frame])
        if self.with_lang and self.pretrain:
            usable[:, 0] = np.maximum(usable[:, 0], usable[:, 1] + 1 - shortest - self.aux_lang_loss_window)
        self._table = WindowTable(
            usable, shortest, self.max_window_size, self.skip_frames if self.with_lang else 1
        )
        self._labels = Labels(
            self._table,
            split.scenes,
            annotations if self.with_lang else None,
            rows,
            self.aux_lang_loss_window,
        )
        self._include_last_frame = bool(last_frame)

    def _bounds_of(self, spans: np.ndarray) -> Bounds:
        split = self.split
        if split.manifest.language_only:
            leaves_range = any(layout.leaves_range for layout in self._outputs.layouts)
            if leaves_range or not ranges.covered(spans, split.clips.ranges).all():
                raise ShardError(
                    f"{split.store.where('')} holds only annotated frames: "
                    'use key="lang", and goals with within="range"'
                )
        episodes = ranges.union(split.episodes, join_adjacent=False)
        episode_lasts = episodes[np.searchsorted(episodes[:, 1], spans[:, 1]), 1]
        firsts = spans[:, 0].copy()
        return Bounds(firsts, spans[:, 1].copy(), episode_lasts, split.clips.rows(firsts) - firsts)

    @property
    def abs_datasets_dir(self) -> Path:
        """The shard folder. For a URL, a local folder with its side files."""
        return self.split.store.folder or local_files(self.split, self.lang_folder)

    @property
    def episode_lookup(self) -> np.ndarray:
        """Each window's first frame id."""
        return self._table.starts

    @property
    def lang_lookup(self) -> np.ndarray:
        """Each language window's row in the annotation set."""
        if not self.with_lang:
            raise AttributeError('only a dataset with key="lang" has lang_lookup')
        if "_lang_lookup" not in vars(self):
            self._lang_lookup = self._labels.rows[self._table.owners]
        return self._lang_lookup

    def __len__(self) -> int:
        return len(self._table)

    def __getitem__(self, index: int | tuple[int, int]) -> dict[str, Any]:
        """Training sizes and other draws follow NumPy's global generator, as CALVIN's sizes do."""
        return self._read([index], PLAIN)[0]

    def __getitems__(self, indices: Sequence[int | tuple[int, int]]) -> list[dict[str, Any]]:
        """The DataLoader asks for a batch's windows at once, which saves planning and allocating for each."""
        if type(self).__getitem__ is not WindowDataset.__getitem__:
            return [self[index] for index in indices]  # a subclass changes its windows there
        group = self.blueprint().windows_at_once()
        self._buffers = self._buffers or BufferPool(group, spare=SPARE_GROUPS)
        bench = Workbench(self._buffers.lease) if self.pad else PLAIN
        groups = (indices[begin : begin + group] for begin in range(0, len(indices), group))
        return [window for chosen in groups for window in self._read(chosen, bench)]

    def _read(self, indices: Sequence[int | tuple[int, int]], bench: Workbench) -> list[dict[str, Any]]:
        idx, sizes = np.array([self._checked_index(index) for index in indices]).T
        blueprint = self.blueprint()
        windows = blueprint.spec.windows(idx, np.random.randint(1 << 63, size=len(idx), dtype=np.uint64))
        windows = replace(windows, sizes=np.where(sizes, sizes, windows.sizes))
        return separated(read_now(blueprint, windows, self.stored_frames, bench))

    def _checked_index(self, index: int | tuple[int, int]) -> tuple[int, int]:
        """The window and its size, or 0 for a size that is to be drawn."""
        idx, size = index if isinstance(index, tuple) else (index, None)
        idx = operator.index(idx)
        if not -len(self) <= idx < len(self):
            raise IndexError(f"window {idx} does not exist: there are {len(self)}")
        idx %= len(self)
        return idx, 0 if size is None else self._checked_size(idx, operator.index(size))

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_buffers": None}

    def _checked_size(self, idx: int, size: int) -> int:
        start = int(self._table.starts[idx])
        if not 1 <= size <= self.max_window_size:
            raise ValueError(f"size {size} must be from 1 to max_window_size={self.max_window_size}")
        last = self._bounds.episode_lasts[self._table.owners[idx]]
        if start + size - 1 > last:
            raise ValueError(
                f"{size} frames from frame {start} leave the episode, which ends at frame {last}"
            )
        span = np.array([[start, start + size - 1]])
        if self.split.manifest.language_only and not ranges.covered(span, self.split.clips.ranges)[0]:
            raise ValueError(
                f"{size} frames from frame {start} leave the annotated frames, which alone are stored"
            )
        return size

    def _identity(self) -> dict[str, Any]:
        """What decides the windows besides their spec, for saved states."""
        manifest = self.split.manifest
        settings: dict[str, Any] = {
            "data": checksum_of([manifest.episodes_content, [shard.content for shard in manifest.shards]]),
            "key": "lang" if self.with_lang else "vis",
            "include_last_frame": self._include_last_frame,
        }
        if self.with_lang:
            settings |= {
                "annotations": manifest.annotations[self.split.annotation_set(self.lang_folder)].content,
                "skip_frames": self.skip_frames,
                "pretrain": bool(self.pretrain),
                "aux_lang_loss_window": self.aux_lang_loss_window,
            }
        return settings


def _plain_settings(proprio_state: Mapping[str, Any]) -> dict[str, Any]:
    """A DictConfig takes microseconds per look-up, too slow for every batch."""
    names = ("keep_indices", "robot_orientation_idx", "normalize", "normalize_robot_orientation")
    given = {name: proprio_state[name] for name in names if proprio_state.get(name) is not None}
    return {name: np.array(value, dtype=object).tolist() for name, value in given.items()}
