"""`WindowDataset`: what a window is."""

import operator
from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch.utils.data
from numpy.typing import ArrayLike
from zlib_ng.zlib_ng import crc32

from playshards.pipeline import draws
from playshards.pipeline.arguments import at_least, check_choice
from playshards.pipeline.batching.assembly import PLAIN, BatchRequest, Workbench, separated
from playshards.pipeline.batching.buffers import BufferPool
from playshards.pipeline.batching.processing import Transforms
from playshards.pipeline.datasets.local_files import local_files
from playshards.pipeline.reading.fetching import RangeFetcher
from playshards.pipeline.reading.resident import ResidentField
from playshards.pipeline.windows.offsets import Bounds, Windows
from playshards.pipeline.windows.outputs import Outputs
from playshards.pipeline.windows.subsets import Subset
from playshards.shard_tools import ranges
from playshards.shard_tools.errors import ShardError
from playshards.shard_tools.format.annotations import DEFAULT_SET
from playshards.shard_tools.format.field_reader import FieldReader
from playshards.shard_tools.format.field_roles import default_obs_space, is_relative
from playshards.shard_tools.format.manifest import checksum_of
from playshards.shard_tools.format.split import Split
from playshards.shard_tools.format.window_table import WINDOW_HASHES, WindowTable, hashed
from playshards.shard_tools.storage.store import Location

_VALIDATION_GOALS = draws.key_of("validation goals")
_GROUP_BYTES = 20 << 20
_SPARE_GROUPS = 32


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
        self._window_hash, self._resident_bytes = window_hash, resident_bytes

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
        self._sources: dict[str, FieldReader | ResidentField] = {}
        self._buffers: BufferPool | None = None
        self._readers = {name: split.reader(name) for name in self._outputs.fields}
        self._scene_names = np.array([*split.scenes, ""], dtype=object)
        self._scene_ranges = ranges.as_ranges(list(split.scenes.values()))

    def _index_windows(self, subset: Subset, last_frame: int) -> None:
        split, shortest = self.split, self.min_window_size
        needed = self.with_lang or subset.needs_annotations
        self._annotations = annotations = split.annotations(self.lang_folder) if needed else None
        if annotations and self.with_lang:
            self._annotation_rows = subset.annotation_rows(split, annotations)
            spans = annotations.ranges[self._annotation_rows]
        else:
            spans = subset.episode_ranges(split, annotations, shortest - last_frame)
        self._bounds = self._bounds_of(spans)

        usable = spans + np.array([0, last_frame])
        if self.with_lang and self.pretrain:
            usable[:, 0] = np.maximum(usable[:, 0], usable[:, 1] + 1 - shortest - self.aux_lang_loss_window)
        self._table = WindowTable(
            usable, shortest, self.max_window_size, self.skip_frames if self.with_lang else 1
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
            self._lang_lookup = self._annotation_rows[self._table.owners]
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
        group, bench = self._grouping()
        groups = (indices[begin : begin + group] for begin in range(0, len(indices), group))
        return [window for chosen in groups for window in self._read(chosen, bench)]

    def _read(self, indices: Sequence[int | tuple[int, int]], bench: Workbench) -> list[dict[str, Any]]:
        idx, sizes = np.array([self._checked_index(index) for index in indices]).T
        windows = self._windows(idx, np.random.randint(1 << 63, size=len(idx), dtype=np.uint64))
        windows = replace(windows, sizes=np.where(sizes, sizes, windows.sizes))
        if self.split.store.direct:
            return separated(BatchRequest(self, windows).result(bench))
        with closing(RangeFetcher(self.split.store, self.split.manifest.shards)) as fetcher:
            return separated(BatchRequest(self, windows, fetcher).result(bench))

    def _checked_index(self, index: int | tuple[int, int]) -> tuple[int, int]:
        """The window and its size, or 0 for a size that is to be drawn."""
        idx, size = index if isinstance(index, tuple) else (index, None)
        idx = operator.index(idx)
        if not -len(self) <= idx < len(self):
            raise IndexError(f"window {idx} does not exist: there are {len(self)}")
        idx %= len(self)
        return idx, 0 if size is None else self._checked_size(idx, operator.index(size))

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_sources": {}, "_buffers": None}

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

    # What follows is shared with the stream, the loader and batch.py, and is not public.

    def _windows(self, idx: np.ndarray, keys: np.ndarray) -> Windows:
        """Decide these windows, from one random key each. Validation fixes sizes and goals by index."""
        table = self._table
        drawn = hashed(idx, self._window_hash) if self.validation else (keys >> np.uint64(1)).view(np.int64)
        sizes = table.sizes(idx, drawn)
        goal_keys = draws.mix(_VALIDATION_GOALS, idx) if self.validation else keys
        return Windows(idx, table.starts[idx], table.owners[idx], table.caps[idx], sizes, keys, goal_keys)

    def _grouping(self) -> tuple[int, Workbench]:
        """How many single windows to make at once, and reused memory for them, which they are views of."""
        layouts, fields = self._outputs.layouts, self.split.fields
        size = sum(len(layouts[o.layout].entries) * fields[o.field].frame_bytes for o in self._outputs.reads)
        group = max(1, min(32, _GROUP_BYTES // max(1, size)))
        if not self.pad:  # sizes vary, so buffers would rarely fit again
            return 1, PLAIN
        self._buffers = self._buffers or BufferPool(group, spare=_SPARE_GROUPS)
        return group, Workbench(self._buffers.lease)

    def _source(self, field: str) -> FieldReader | ResidentField:
        if not self._sources:
            sources: dict[str, FieldReader | ResidentField] = dict(self._readers)
            room = self._resident_bytes // int(self.split.clips.first_rows[-1])
            for name, reader in sorted(self._readers.items(), key=lambda item: item[1].field.frame_bytes):
                if reader.field.low_dimensional and reader.field.frame_bytes <= room:
                    sources[name], room = ResidentField(reader), room - reader.field.frame_bytes
            self._sources = sources
        return self._sources[field]

    def _embeddings(self, windows: Windows) -> np.ndarray:
        if not (self.with_lang and self._annotations):
            return np.empty((len(windows.idx), 0), np.float32)
        return self._annotations.embeddings[self._annotation_rows[windows.owners], 0].astype(np.float32)

    def _labels(self, windows: Windows) -> dict[str, np.ndarray | list[str]]:
        labels: dict[str, np.ndarray | list[str]] = {
            "idx": windows.idx.astype(np.int64),
            "window_size": windows.sizes,
        }
        if self.with_lang and self._annotations:
            later = windows.idx + self.aux_lang_loss_window
            in_later_annotation = self._table.owners[np.minimum(later, len(self) - 1)] > windows.owners
            labels["use_for_aux_lang_loss"] = (later >= len(self)) | in_later_annotation
            rows = self._annotation_rows[windows.owners].tolist()
            labels["lang_text"] = [self._annotations.texts[row] for row in rows]
            labels["task"] = [self._annotations.tasks[row] for row in rows]
        if len(self._scene_ranges):
            starts = windows.starts[:, None]
            inside = (self._scene_ranges[:, 0] <= starts) & (starts <= self._scene_ranges[:, 1])
            scenes = np.where(inside.any(axis=1), inside.argmax(axis=1), -1)
            labels["scene"] = self._scene_names[scenes].tolist()
        return labels

    def _settings(self) -> dict[str, Any]:
        """All that decides which windows there are and which frames they hold, for saved states."""
        manifest, outputs = self.split.manifest, self._outputs
        layouts = {name: outputs.layouts[o.layout].describe() for name, o in outputs.by_mask_name().items()}
        settings: dict[str, Any] = {
            "data": checksum_of([manifest.episodes_content, [shard.content for shard in manifest.shards]]),
            "key": "lang" if self.with_lang else "vis",
            "fields": self._outputs.fields,
            "min_window_size": self.min_window_size,
            "max_window_size": self.max_window_size,
            "validation": bool(self.validation),
            "window_hash": self._window_hash,
            "include_last_frame": self._include_last_frame,
            "pad": bool(self.pad),
            "pad_with": self.pad_with,
            "offsets": checksum_of(layouts),
            "subset": crc32(np.stack([self._bounds.firsts, self._bounds.lasts]).astype("<i8").tobytes()),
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
