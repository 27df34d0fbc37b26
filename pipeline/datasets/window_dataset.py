"""`WindowDataset`: what a window is."""

import operator
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch.utils.data
from numpy.typing import ArrayLike
from zlib_ng.zlib_ng import crc32

from playshards.pipeline.arguments import Settled, at_least, check_choice, whole_numbers
from playshards.pipeline.batching.assembly import BatchSpec, read_now
from playshards.pipeline.batching.collation import separated
from playshards.pipeline.batching.processing import PROPRIO_KEYS, check_casts, plain_settings
from playshards.pipeline.buffers import SPARE_GROUPS, BufferPool
from playshards.pipeline.datasets.local_files import local_files
from playshards.pipeline.devices import PLAIN, Workspace
from playshards.pipeline.reading.decoded_cache import DecodedCache
from playshards.pipeline.reading.frames import ShardFrames
from playshards.pipeline.transforms.base import Transforms, needs_state, runs_on_batches
from playshards.pipeline.transforms.fitting import bound_transforms, fitted_to_windows
from playshards.pipeline.windows.outputs import Outputs, check_action_fields
from playshards.pipeline.windows.spec import StartRules, WindowSpec, index_windows
from playshards.pipeline.windows.subsets import EpisodeChoice, Subset, chosen_episodes, held_out_episodes
from playshards.pipeline.windows.weights import window_weights
from playshards.shard_tools import ranges
from playshards.shard_tools.errors import listed
from playshards.shard_tools.format.annotations import DEFAULT_SET
from playshards.shard_tools.format.field_roles import is_relative, obs_space_of
from playshards.shard_tools.format.manifest import checksum_of
from playshards.shard_tools.format.split import Split
from playshards.shard_tools.format.window_table import WINDOW_HASHES
from playshards.shard_tools.sizes import parse_size
from playshards.shard_tools.storage.locations import Location

LANGUAGE_DEFAULTS = {"skip_frames": 1, "pretrain": False, "aux_lang_loss_window": 1}
ADJUSTABLE = ("transforms", "pad", "pad_with", "validation", "relative_actions")


class WindowDataset(Settled, torch.utils.data.Dataset[dict[str, Any]]):
    """Random access to the windows of one split: `dataset[idx]`, or `dataset[idx, size]` for a given size.

    A window is a run of frames from one range, which is an episode or an annotation. A range `(first, last)`
    has the starts `first .. last - min_window_size`. The tensors equal those of CALVIN's `DiskDataset`, bit
    for bit. A window of T frames is a dict of:

    - `rgb_obs[name]`: uint8 (T, C, H, W). Float cameras in 0..1 are scaled to 0..255.
    - `depth_obs[name]`: float32 (T, H, W), or (T, C, H, W) if it was stored with channels.
    - `robot_obs`: float32 (T, D), the `state_obs` fields joined.
    - `actions`: float32 (T, A).
    - `extra[name]`: (T, ...) in the stored dtype, if `obs_space` lists any.
    - `state_info`: `robot_obs` and `scene_obs` as stored, where the split has them.
    - `lang`: the sentence's embedding, float32 (E,). It is empty with `key="vis"`.
    - `idx` and `window_size`: ints, the window's index and its size before padding.
    - `lang_text`, `task` and `use_for_aux_lang_loss`: two strs and a bool, with `key="lang"`.
    - `scene`: a str, if the split names scenes.
    - `mask[name]`: bool (T,), true for real frames, with `offsets`.

    Args:
        datasets_dir: A split's shard folder or URL, such as "shards/training".
        obs_space: Lists of fields under "rgb_obs", "depth_obs", "state_obs", "actions" and "extra".
            "actions" has one field, or the parts of one action, which are joined. By default the cameras,
            state and actions are judged by their names and shapes.
        proprio_state: "keep_indices" lists the column slices of `robot_obs` to keep. "normalize": False skips
            the state's transforms, and "normalize_robot_orientation": False skips them for the columns in the
            slice "robot_orientation_idx".
        key: "vis" for windows over episodes, or "lang" for windows over annotations.
        lang_folder: The annotation set.
        transforms: Callables by field name, by group name, and under "language". They run before padding.
            One under "actions" gets the NumPy pair `(actions, robot_obs)`, unless it is one of ours.
        min_window_size: The fewest frames in a window.
        max_window_size: The most frames in a window.
        pad: Whether to pad every window to `max_window_size`.
        aux_lang_loss_window: This many windows at the end of each annotation have `use_for_aux_lang_loss`.
        skip_frames: Keep every n-th start of each annotation.
        pretrain: Keep only the windows that have `use_for_aux_lang_loss`.
        validation: Whether sizes and goals are fixed by the index instead of random. By default, whether the
            split was named "validation". With `holdout` it also chooses the side.
        window_hash: The hash that fixes validation sizes. The official CALVIN repository uses "fnv1_32".
        relative_actions: Whether to pad actions with zero motion, repeating only the last column, the
            gripper. By default, whether the field is "rel_actions".
        include_last_frame: Let windows hold each range's last frame, which CALVIN's never do.
        offsets: Which frames each part holds, counted from the start: a list of ints, `Goal`s and "window",
            or a grid of them. Keys are groups, cameras, extra fields and "state_info".
        pad_with: "repeat" repeats the last frame, and "zeros" pads everything with zeros.
        episodes: The episodes to keep: their numbers from 0, or a predicate that gets an `Episode`.
        holdout: The share of the split's episodes to leave out or, with `validation=True`, to keep.
        holdout_seed: Decides which episodes those are.
        starts: Keep only the windows that start at these frame ids.
        tasks: Keep only the frames or annotations of these tasks, or with these sentences.
        scenes: Keep only what lies in these scenes.
        frames: Keep only what lies in these ranges, (N, 2) with both ends included.
        fraction: Keep this share of each episode's windows, or of the annotations.
        unannotated: Keep only the frames outside every annotation. It needs `key="vis"`.
        trim: With `key="lang"`, `frames` cuts an annotation, where it would otherwise leave it out whole.
        weights: A stream draws windows in proportion to these, and never one of weight 0. It is the name of
            a field, whose value at the window's start counts, or of an episode value, or a number per window.
        resident_bytes: The memory per process for keeping vector fields decoded, such as "256MiB".
        storage_options: Passed to fsspec for a URL, such as an endpoint or credentials.
        timeout: The seconds to wait for a remote read.
        retries: How often a failed remote read is tried again.
        cache_dir: A local folder in which to keep remote bytes.
        cache_bytes: The most to keep there.

    Attributes:
        split: The open `Split`.
        observation_space: `obs_space`, or the default that was used.
        transforms: As given, except that normalisers without arguments have been fitted.
        window_weights: The weight of each window, or None.

    Raises:
        ShardError: The split is missing or damaged, or lacks a field, annotation set, episode, task or scene.
            Reading a window raises it too, if a chunk is damaged or cannot be fetched.
        ValueError: An argument is out of range or has an unknown key, or a given size does not fit.
        TypeError: An argument has the wrong type, such as a transform that is not callable.
        IndexError: There is no window of that index.

    Warns:
        UserWarning: A setting can have no effect, or a cast to float32 or uint8 would lose values.

    Example:
        >>> windows = WindowDataset("shards/training", key="lang", min_window_size=20)
        >>> windows[0]["actions"].shape
        torch.Size([32, 7])
    """

    # For the stand-ins of other projects' classes.
    _aliases: Mapping[str, str] = {}
    _size_decay = 1.0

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
        episodes: EpisodeChoice | None = None,
        holdout: float = 0.0,
        holdout_seed: int = 0,
        starts: ArrayLike | None = None,
        tasks: Sequence[str] | None = None,
        scenes: Sequence[str] | None = None,
        frames: ArrayLike | None = None,
        fraction: float = 1.0,
        unannotated: bool = False,
        trim: bool = False,
        weights: str | ArrayLike | None = None,
        resident_bytes: int | str = 256 << 20,
        storage_options: Mapping[str, Any] | None = None,
        timeout: float = 60.0,
        retries: int = 4,
        cache_dir: Location | None = None,
        cache_bytes: int | str = 50 << 30,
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
        resident_bytes = resident_bytes if isinstance(resident_bytes, str) else int(resident_bytes)
        resident_bytes = at_least(0, "resident_bytes", parse_size(resident_bytes, "resident_bytes"))
        if holdout_seed and not holdout:
            raise ValueError(f"holdout_seed={holdout_seed} needs holdout, the share of episodes to hold out")
        self._rules = StartRules(
            self.with_lang,
            self.min_window_size,
            self.max_window_size,
            bool(include_last_frame),
            self.skip_frames,
            pretrain,
            self.aux_lang_loss_window,
            None if starts is None else whole_numbers("starts", starts, "frame ids"),
        )

        self.split = split = Split(
            datasets_dir,
            storage_options=storage_options,
            timeout=timeout,
            retries=retries,
            cache_dir=cache_dir,
            cache_bytes=cache_bytes,
        )
        self.validation = split.manifest.split == "validation" if validation is None else validation
        self.observation_space = obs_space_of(split.manifest) if obs_space is None else obs_space
        actions = self.observation_space.get("actions") or ()
        transforms = {} if transforms is None else transforms
        self._outputs = outputs = self._outputs_for(transforms)
        if obs_space is not None:
            check_action_fields(actions)
        self.relative_actions = (
            any(map(is_relative, actions)) if relative_actions is None else relative_actions
        )
        self.proprio_state = {} if proprio_state is None else proprio_state
        self._proprio = plain_settings(self.proprio_state)
        self._transforms = self._bound(transforms)
        self._pixel_ranges = check_casts(split, outputs)
        for message in self._idle_settings():
            warnings.warn(message, stacklevel=2)

        chosen = chosen_episodes(split, episodes, lang_folder)
        if holdout:
            chosen &= held_out_episodes(split, holdout, holdout_seed) == bool(self.validation)
        subset = Subset(tasks, scenes, frames, fraction, unannotated, split.episodes[chosen], trim)
        self._table, self._bounds, self._labels = index_windows(
            split, lang_folder, subset, self._rules, outputs
        )
        self.stored_frames = ShardFrames(split, self._outputs.fields, resident_bytes)
        self.window_weights = None if weights is None else window_weights(weights, self._spec(), split)
        self._transforms = self._fitted(self._transforms)
        self._buffers: BufferPool | None = None
        self.settle(
            WindowDataset, "observation_space", "with_lang", "split", "window_weights", adjustable=ADJUSTABLE
        )

    def __repr__(self) -> str:
        sizes = dict.fromkeys(map(str, (self.min_window_size, self.max_window_size)))
        return (
            f"<{type(self).__name__} {self.split.store.where('')}: {len(self):,} windows of "
            f"{' to '.join(sizes)} frames{' with sentences' * self.with_lang}; "
            f"{listed(self._outputs.fields)}>"
        )

    @property
    def transforms(self) -> dict[str, Any]:
        return self._transforms

    @transforms.setter
    def transforms(self, transforms: Transforms | None) -> None:
        outputs = self._outputs_for(transforms or {})
        if outputs.fields != self._outputs.fields:
            raise ValueError("these transforms need fields that the dataset does not read: make a new one")
        self._outputs = outputs
        self._transforms = self._fitted(self._bound({} if transforms is None else transforms))

    def _outputs_for(self, transforms: Transforms) -> Outputs:
        own = [transforms.get(key) for key in ("actions", *(self.observation_space.get("actions") or ()))]
        needs = {
            "pose": "actions" in transforms,
            "pair": own[0] is not None and not runs_on_batches(own[0]),
            "start": any(map(needs_state, filter(None, own))),
        }
        return Outputs(
            self.split,
            self.observation_space,
            self.offsets or {},
            self.max_window_size,
            [need for need, wanted in needs.items() if wanted],
            self._aliases,
        )

    def _bound(self, transforms: Transforms) -> Any:
        return bound_transforms(transforms, self._outputs.names, self.split) if transforms else transforms

    def _fitted(self, transforms: Transforms) -> Any:
        return transforms and fitted_to_windows(transforms, self._spec(), self.split, self.window_weights)

    @property
    def drawn_windows(self) -> int:
        """How many windows an epoch has: all but those of weight 0."""
        return len(self) if self.window_weights is None else int(np.count_nonzero(self.window_weights))

    def _spec(self) -> WindowSpec:
        return WindowSpec(
            self._table,
            self._bounds,
            self._outputs,
            self.pad,
            self.validation,
            self._window_hash,
            self._size_decay,
            self._rules.starts is not None,
        )

    def batch_spec(self) -> BatchSpec:
        """How this dataset's windows are made. Streams and loaders go by it."""
        return BatchSpec(
            self._spec(),
            self.stored_frames,
            self._labels,
            self.transforms,
            self._proprio,
            self.relative_actions,
            self.pad_with,
            self.offsets,
            self._pixel_ranges,
        )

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
        group = self.batch_spec().windows_at_once()
        if self.window_weights is not None:
            warnings.warn(
                "a DataLoader's sampler knows nothing of the weights: give it a WindowStream", stacklevel=2
            )
        self._buffers = self._buffers or BufferPool(group, spare=SPARE_GROUPS)
        workspace = Workspace(self._buffers.lease) if self.pad else PLAIN
        groups = (indices[begin : begin + group] for begin in range(0, len(indices), group))
        return [window for chosen in groups for window in self._read(chosen, workspace)]

    def _read(self, indices: Sequence[int | tuple[int, int]], workspace: Workspace) -> list[dict[str, Any]]:
        idx, sizes = np.array([self._checked_index(index) for index in indices]).T
        batch_spec = self.batch_spec().resizing_early(self.stored_frames)
        windows = batch_spec.spec.windows(idx, np.random.randint(1 << 63, size=len(idx), dtype=np.uint64))
        windows = replace(windows, sizes=np.where(sizes, sizes, windows.sizes))
        return separated(read_now(batch_spec, windows, workspace, self._decoded_cache()))

    def _decoded_cache(self) -> DecodedCache | None:
        return None

    def _checked_index(self, index: int | tuple[int, int]) -> tuple[int, int]:
        """The window and its size, or 0 for a size that is to be drawn."""
        idx, size = index if isinstance(index, tuple) else (index, None)
        idx = operator.index(idx)
        if not -len(self) <= idx < len(self):
            raise IndexError(f"window {idx} does not exist: there are {len(self)}")
        idx %= len(self)
        return idx, 0 if size is None else self._checked_size(idx, operator.index(size))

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

    def identity(self, saved_data: object = None) -> dict[str, Any]:
        """What a saved state must agree on. `saved_data` is its checksum of the frames, if there is one."""
        manifest = self.split.manifest
        read = {
            n for name in (manifest.fields[0].name, *self._outputs.fields) for n in manifest.shards_of(name)
        }
        # Only the tars that are read count. Older states also counted the other fields added by then.
        ends = {max(numbers, default=0) + 1 for numbers in manifest.field_shards.values()}
        checksums = [
            checksum_of([manifest.episodes_content, [manifest.shards[n].content for n in numbers]])
            for numbers in (sorted(read), *(range(end) for end in ends if end > max(read, default=0)))
        ]
        settings: dict[str, Any] = {
            "data": saved_data if saved_data in checksums else checksums[0],
            "key": "lang" if self.with_lang else "vis",
            "include_last_frame": self._rules.include_last_frame,
        }
        if self.window_weights is not None:
            settings["weights"] = crc32(self.window_weights.astype("<f8", copy=False).data)
        if self.with_lang:
            settings |= {
                "annotations": manifest.annotations[self.split.annotation_set(self.lang_folder)].content,
                "skip_frames": self.skip_frames,
                "pretrain": bool(self.pretrain),
                "aux_lang_loss_window": self.aux_lang_loss_window,
            }
        return {**settings, **self._spec().settings(), "pad_with": self.pad_with}

    def _idle_settings(self) -> Iterator[str]:
        """A sentence for each setting that can have no effect, which says what to do instead."""
        for name, default in LANGUAGE_DEFAULTS.items():
            if not self.with_lang and getattr(self, name) != default:
                yield f'{name} has no effect without key="lang". For fewer episode windows, use starts='
        if self.pad_with == "zeros" and not self.pad and not self.offsets:
            yield 'pad_with="zeros" has no effect with pad=False. Drop one of them'
        if not self.pad and any(len(set(layout.sized)) > 1 for layout in self._outputs.layouts):
            yield (
                'pad=False has no effect on offsets that add frames to "window". Use the mask to find padding'
            )
        if {"robot_obs", "state_obs"} <= set(self.offsets or ()):
            yield 'offsets["state_obs"] has no effect beside offsets["robot_obs"]. Give one of them'
        if self.observation_space.get("language") not in (None, [], (), ["language"], ("language",)):
            yield (
                'obs_space["language"] chooses nothing. '
                'For sentences use key="lang", and lang_folder for a set'
            )
        settings = self.proprio_state  # CALVIN's models read n_state_obs from the same configuration
        if unknown := [repr(key) for key in settings if key not in (*PROPRIO_KEYS, "n_state_obs")]:
            yield f"proprio_state has {listed(unknown)}, which has no effect. Use {listed(PROPRIO_KEYS)}"
        exempt = settings.get("normalize", True) and settings.get("normalize_robot_orientation") is False
        if exempt and settings.get("robot_orientation_idx") is None:
            yield (
                "normalize_robot_orientation=False has no effect until robot_orientation_idx "
                "gives the columns"
            )
