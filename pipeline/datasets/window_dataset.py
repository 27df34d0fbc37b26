"""`WindowDataset`: what a window is."""

import copy
import operator
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch.utils.data
from numpy.typing import ArrayLike
from zlib_ng.zlib_ng import crc32

from playshards.pipeline.arguments import at_least, check_choice, whole_numbers
from playshards.pipeline.batching.assembly import read_now
from playshards.pipeline.batching.batch_spec import BatchSpec
from playshards.pipeline.batching.casts import check_casts, pixel_ranges, proprio_settings
from playshards.pipeline.batching.collation import separated
from playshards.pipeline.buffers import SPARE_GROUPS, BufferPool
from playshards.pipeline.datasets import settings
from playshards.pipeline.datasets.identity import data_checksum
from playshards.pipeline.datasets.local_files import local_files
from playshards.pipeline.datasets.settings import read_only
from playshards.pipeline.devices import PLAIN, Workspace
from playshards.pipeline.reading.frame_cache import FrameCache
from playshards.pipeline.reading.frames import ShardFrames
from playshards.pipeline.transforms.base import Transforms
from playshards.pipeline.transforms.fitting import fitted_transforms
from playshards.pipeline.windows import indexing, subsets
from playshards.pipeline.windows.episodes import EpisodeChoice, chosen_episodes, held_out_episodes
from playshards.pipeline.windows.labels import Labels
from playshards.pipeline.windows.outputs import (
    PIXEL_RANGES,
    ObsSpace,
    Outputs,
    check_action_fields,
    checked_names,
    column_names,
)
from playshards.pipeline.windows.spec import WindowSpec
from playshards.pipeline.windows.weights import window_weights
from playshards.shard_tools.errors import listed
from playshards.shard_tools.format.annotations import DEFAULT_SET
from playshards.shard_tools.format.field_roles import obs_space_of
from playshards.shard_tools.format.split import Split
from playshards.shard_tools.format.window_table import WINDOW_HASHES
from playshards.shard_tools.sizes import parse_size
from playshards.shard_tools.storage.locations import Location

Index = int | tuple[int, int]


class WindowDataset(torch.utils.data.Dataset[dict[str, Any]]):
    """Random access to the windows of one split: `dataset[idx]`, or `dataset[idx, size]` for a given size.

    A window is a run of frames from one range, which is an episode or an annotation. There is one for
    every start at which `min_window_size` frames fit, unless it would hold an excluded frame or its action
    would be all padding. On CALVIN's data the tensors equal those of its `DiskDataset`, bit for bit.
    A window of T frames is a dict of:

    - `rgb_obs[name]`: uint8 (T, C, H, W). Float cameras are scaled from the split's range to 0..255.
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
            state and actions are judged by their names and shapes. "state_info" may list other fields for
            that key, and "pixel_ranges" may give a float camera's `[black, white]`.
        proprio_state: "keep_indices" lists the column slices of `robot_obs` to keep. "normalize": False skips
            the state's transforms, and "normalize_robot_orientation": False skips them for the columns in the
            slice "robot_orientation_idx".
        key: "vis" for windows over episodes, or "lang" for windows over annotations.
        lang_folder: The annotation set.
        transforms: Callables by field name, by group name, and under "language". They run before padding.
            One under "actions" gets the NumPy pair `(actions, robot_obs)`, unless it is one of ours.
        min_window_size: The fewest frames in a window. By default 16, or 1 if `offsets` leaves nothing that
            depends on the size.
        max_window_size: The most frames in a window. By default 32, or 1 if the fewest is 1 by default.
        pad: Whether to pad every window to `max_window_size`.
        aux_lang_loss_window: This many windows at the end of each annotation have `use_for_aux_lang_loss`.
        skip_frames: Keep every n-th start of each annotation.
        pretrain: Keep only the windows that have `use_for_aux_lang_loss`.
        validation: Whether sizes and goals are fixed by the index instead of random. By default, whether the
            split has a name such as "validation", "val" or "test". With `holdout` it also chooses the side.
        window_hash: The hash that fixes validation sizes. The official CALVIN repository uses "fnv1_32".
        relative_actions: Whether the actions are deltas, which are padded with zero motion while the gripper
            holds. By default, what the split says.
        include_last_frame: Whether windows hold each range's last frame. By default they do, except in data
            from CALVIN's layout, whose own loader leaves it out.
        fps: The rate of the windows. Sizes and offsets then count steps of this rate. A step takes the
            nearest frame, and deltas are summed or divided so that their path is kept.
        stored_fps: The rate of a split that records none.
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
        trim: Whether `frames` cuts an annotation that it only partly holds, instead of leaving it out.
            By default it does in episodes that are annotated from end to end.
        weights: Loaders and streams draw windows in proportion to these, and never one of weight 0. It names
            a field, whose value at the window's start counts, or of an episode value, or a number per window.
        resident_bytes: The memory per process for keeping vector fields decoded, such as "256MiB".
        storage_options: Passed to fsspec for a URL, such as an endpoint or credentials.
        timeout: The seconds to wait for a remote read.
        retries: How often a failed remote read is tried again.
        cache_dir: A local folder in which to keep remote bytes.
        cache_bytes: The most to keep there.
        frame_cache_bytes: The most that the machine's cache of decoded frames may hold, or 0 for no cache.
            By default it is half of the job's memory. A loader follows it, unless it has its own.
        frame_cache_dir: A local folder in which that cache lasts from run to run. A loader follows it too.

    Attributes:
        split: The open `Split`.
        observation_space: `obs_space`, or the default that was used, with the ranges of any float cameras.
        transforms: As given, except that normalisers without arguments have been fitted.
        given_transforms: As given.
        window_weights: The weight of each window, or None.
        fps: The rate of the windows, or None if it is not known.
        robot_type: The robot that the source named, or None.
        state_names: The source's name, or None, for each column of the joined state.
        action_names: The same for the action.

    `transforms`, `pad`, `pad_with`, `validation` and `relative_actions` can be assigned to. The other
    settings decide which windows exist, and are read-only.

    Raises:
        ShardError: The split is missing or damaged, or lacks a field, annotation set, episode, task or scene.
            Reading a window raises it too, if a chunk is damaged or cannot be fetched.
        ValueError: An argument is out of range, has an unknown key or can have no effect, or a given size
            does not fit. `fps` is refused if the split's rate or the kind of its actions is unknown.
        TypeError: An argument has the wrong type, such as a transform that is not callable.
        IndexError: There is no window of that index.

    Warns:
        UserWarning: Some episodes or starts give no window, or a cast to float32 would lose whole numbers.

    Example:
        >>> windows = WindowDataset("shards/training", key="lang", min_window_size=20)
        >>> windows[0]["actions"].shape
        torch.Size([32, 7])
    """

    split = read_only("_split")
    observation_space = read_only("_observation_space")
    proprio_state = read_only("_proprio_state")
    key = read_only("_key")
    with_lang = read_only("_with_lang")
    lang_folder = read_only("_lang_folder")
    min_window_size = read_only("_spec.table.min_size")
    max_window_size = read_only("_spec.table.max_size")
    aux_lang_loss_window = read_only("_aux_lang_loss_window")
    skip_frames = read_only("_skip_frames")
    pretrain = read_only("_pretrain")
    window_hash = read_only("_spec.window_hash")
    include_last_frame = read_only("_include_last_frame")
    fps = read_only("_fps")
    offsets = read_only("_offsets")
    holdout = read_only("_holdout")
    given_transforms = read_only("_given_transforms")
    window_weights = read_only("_window_weights")

    # For the stand-ins of other projects' classes.
    _aliases: Mapping[str, str] = {}
    _size_decay = 1.0
    _like_calvin = False

    def __init__(
        self,
        datasets_dir: Location,
        obs_space: ObsSpace | None = None,
        proprio_state: Mapping[str, Any] | None = None,
        key: Literal["vis", "lang"] = "vis",
        lang_folder: str = DEFAULT_SET,
        *,
        transforms: Transforms | None = None,
        min_window_size: int | None = None,
        max_window_size: int | None = None,
        pad: bool = True,
        aux_lang_loss_window: int = 1,
        skip_frames: int = 1,
        pretrain: bool = False,
        validation: bool | None = None,
        window_hash: Literal["mmh3", "fnv1_32"] = "mmh3",
        relative_actions: bool | None = None,
        include_last_frame: bool | None = None,
        fps: float | None = None,
        stored_fps: float | None = None,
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
        trim: bool | None = None,
        weights: str | ArrayLike | None = None,
        resident_bytes: int | str = 256 << 20,
        storage_options: Mapping[str, Any] | None = None,
        timeout: float = 60.0,
        retries: int = 4,
        cache_dir: Location | None = None,
        cache_bytes: int | str = 50 << 30,
        frame_cache_bytes: int | str | None = None,
        frame_cache_dir: Location | None = None,
    ) -> None:
        check_choice("key", key, ("vis", "lang"))
        check_choice("window_hash", window_hash, tuple(WINDOW_HASHES))
        settings.check_subset(key, holdout, holdout_seed, frames, fraction, unannotated, trim)
        settings.check_language_settings(
            key, skip_frames=skip_frames, pretrain=pretrain, aux_lang_loss_window=aux_lang_loss_window
        )
        self._key = key
        self._with_lang = key == "lang"
        self._lang_folder = lang_folder
        self._skip_frames = at_least(1, "skip_frames", skip_frames)
        self._aux_lang_loss_window = at_least(0, "aux_lang_loss_window", aux_lang_loss_window)
        self._pretrain = pretrain
        self._offsets = offsets
        self._holdout = holdout
        self._proprio_state = proprio_state or {}
        self._proprio = proprio_settings(self._proprio_state)
        self._buffers: BufferPool | None = None
        if not isinstance(resident_bytes, str):
            resident_bytes = int(resident_bytes)
        resident_bytes = at_least(0, "resident_bytes", parse_size(resident_bytes, "resident_bytes"))

        # What the data means.
        split = self._split = Split(
            datasets_dir,
            storage_options=storage_options,
            timeout=timeout,
            retries=retries,
            cache_dir=cache_dir,
            cache_bytes=cache_bytes,
        )
        if validation is None:
            validation = settings.is_for_validation(split)
        if include_last_frame is None:
            include_last_frame = split.meaning.include_last_frame
        self._include_last_frame = bool(include_last_frame)
        self._fps, self._pace = settings.rate_and_pace(split, fps, stored_fps)

        # What a window holds.
        self._choose_fields(obs_space, relative_actions)
        usual = self._outputs_for(transforms, settings.USUAL_MAX_SIZE)
        min_size, max_size = settings.window_sizes(min_window_size, max_window_size, usual.depend_on_size())
        outputs = self._outputs_for(transforms, max_size)
        settings.check_padding(pad, pad_with, outputs)
        self._pad_with = pad_with
        self._prepare_casts(outputs)
        self.stored_frames = ShardFrames(split, outputs.fields, resident_bytes)
        self.frame_cache = FrameCache(frame_cache_bytes, frame_cache_dir)

        # The ranges that windows lie in.
        chosen = chosen_episodes(split, episodes, lang_folder)
        if holdout:
            chosen &= held_out_episodes(split, holdout, holdout_seed) == bool(validation)
        annotations = None
        rows = np.empty(0, np.int64)
        if self._with_lang:
            annotations = split.annotations(lang_folder)
            spans, rows = subsets.annotation_ranges(
                split,
                chosen,
                annotations,
                tasks=tasks,
                scenes=scenes,
                frames=frames,
                fraction=fraction,
                trim=trim,
            )
        else:
            spans = subsets.episode_ranges(
                split, chosen, lang_folder, tasks=tasks, scenes=scenes, frames=frames, unannotated=unannotated
            )
        bounds = indexing.bounds_of(split, spans, outputs)
        indexing.name_short_episodes(bounds, outputs, min_size, self._include_last_frame)
        if fraction < 1 and not self._with_lang:
            windowless = int((min_size - self._include_last_frame) * self._pace)
            bounds = indexing.bounds_of(split, subsets.beginnings(spans, fraction, windowless), outputs)

        # The windows in them.
        last_starts = indexing.last_starts(bounds, outputs, min_size, self._include_last_frame)
        first_starts = np.zeros_like(last_starts)
        if pretrain:
            first_starts = np.maximum(0, last_starts + 1 - self._aux_lang_loss_window)
        table = indexing.window_table(
            bounds, outputs, first_starts, min_size, max_size, self._skip_frames, self._include_last_frame
        )
        if starts is not None:
            starts = whole_numbers("starts", starts, "frame ids")
            table = indexing.starting_at(split, starts, table, bounds, outputs)
        offered = WindowSpec(
            table, table, bounds, outputs, pad, validation, window_hash, self._size_decay, starts is not None
        )
        self._spec = self._without_excluded(offered)
        aux_steps = last_starts + 1 - self._aux_lang_loss_window * self._skip_frames
        self._labels = Labels(split.scenes, annotations, rows, aux_steps)

        # What follows from those windows.
        self._weights_name = weights if isinstance(weights, str) else None
        self._window_weights = None if weights is None else window_weights(weights, self._spec, split)
        self._fit(transforms, self._spec)

    def _choose_fields(self, obs_space: ObsSpace | None, relative_actions: bool | None) -> None:
        if obs_space is None:
            obs_space = obs_space_of(self._split.manifest)
            self._names = checked_names(self._split, obs_space, self._aliases)
        else:
            self._names = checked_names(self._split, obs_space, self._aliases)
            check_action_fields(self._names["actions"])
        self._observation_space: ObsSpace = obs_space
        actions = self._names["actions"]
        self._relative_actions = settings.actions_are_deltas(
            self._split, actions, relative_actions, self._pace
        )
        wants_state_info = self._like_calvin or "state_info" in (self._offsets or ())
        self._state_info = settings.state_info_fields(self._split, self._observation_space, wants_state_info)

    def _outputs_for(self, transforms: Transforms | None, max_size: int) -> Outputs:
        return Outputs(
            self._split,
            self._names,
            self._state_info,
            self._offsets or {},
            max_size,
            settings.action_needs(transforms or {}, self._names["actions"]),
            self._aliases,
            self._pace,
            self._relative_actions,
        )

    def _prepare_casts(self, outputs: Outputs) -> None:
        check_casts(self._split, outputs)
        stated: Mapping[str, Any] = self._observation_space.get(PIXEL_RANGES) or {}
        self._pixel_ranges = pixel_ranges(self._split, outputs, stated)
        if self._pixel_ranges:  # so that `process_rgb` gives the same pictures
            self._observation_space = {**self._observation_space, PIXEL_RANGES: self._pixel_ranges}

    def _fit(self, transforms: Transforms | None, spec: WindowSpec) -> None:
        given = {} if transforms is None else transforms
        held_out = spec.validation and (self._holdout > 0 or settings.is_for_validation(self._split))
        self._transforms = fitted_transforms(
            given, spec, self._split, self._window_weights, held_out=held_out, like_calvin=self._like_calvin
        )
        self._given_transforms = given

    def __repr__(self) -> str:
        sizes = " to ".join(dict.fromkeys([str(self.min_window_size), str(self.max_window_size)]))
        windows = f"{len(self):,} windows of {sizes} frames"
        if self._pace != 1:
            windows += f" at {self._fps:g} fps"
        if self._with_lang:
            windows += " with sentences"
        fields = listed(self._spec.outputs.fields)
        return f"<{type(self).__name__} {self._split.store.where('')}: {windows}; {fields}>"

    @property
    def transforms(self) -> Any:
        return self._transforms

    @transforms.setter
    def transforms(self, transforms: Transforms | None) -> None:
        outputs = self._outputs_for(transforms, self.max_window_size)
        if outputs.fields != self._spec.outputs.fields:
            raise ValueError("these transforms need fields that the dataset does not read: make a new one")
        bounds = indexing.bounds_of(self._split, self._spec.bounds.spans, outputs)
        spec = self._without_excluded(replace(self._spec, outputs=outputs, bounds=bounds))
        if not np.array_equal(spec.table.kept, self._spec.table.kept):
            raise ValueError(
                "these transforms read other frames, some of which are excluded: make a new dataset"
            )
        self._fit(transforms, spec)
        self._spec = spec

    @property
    def pad(self) -> bool:
        return self._spec.pad

    @pad.setter
    def pad(self, pad: bool) -> None:
        settings.check_padding(pad, self._pad_with, self._spec.outputs)
        self._spec = replace(self._spec, pad=pad)

    @property
    def pad_with(self) -> str:
        return self._pad_with

    @pad_with.setter
    def pad_with(self, pad_with: Literal["repeat", "zeros"]) -> None:
        settings.check_padding(self.pad, pad_with, self._spec.outputs)
        self._pad_with = pad_with

    @property
    def validation(self) -> bool:
        return self._spec.validation

    @validation.setter
    def validation(self, validation: bool) -> None:
        if self._holdout and bool(validation) != bool(self.validation):
            raise AttributeError("with holdout, validation chooses the episodes: make a new dataset")
        self._spec = replace(self._spec, validation=validation)

    @property
    def relative_actions(self) -> bool:
        return self._relative_actions

    @relative_actions.setter
    def relative_actions(self, relative: bool) -> None:
        if self._pace != 1 and bool(relative) != self._relative_actions:
            raise AttributeError(
                "with fps, relative_actions decides which frames are read: make a new dataset"
            )
        self._relative_actions = bool(relative)

    @property
    def robot_type(self) -> str | None:
        """The robot that the source named, if any."""
        return self._split.metadata.get("robot_type")

    @property
    def state_names(self) -> list[str | None]:
        """The source's name for each column of the joined state, or None, before transforms and slicing."""
        return column_names(self._split, self._names["state_obs"])

    @property
    def action_names(self) -> list[str | None]:
        """The source's name for each column of the joined action, or None, before transforms."""
        return column_names(self._split, self._names["actions"])

    @property
    def drawn_windows(self) -> int:
        """How many windows an epoch has: all but those of weight 0."""
        if self._window_weights is None:
            return len(self)
        return int(np.count_nonzero(self._window_weights))

    @property
    def abs_datasets_dir(self) -> Path:
        """The shard folder. For a URL, a local folder with its side files."""
        return self._split.store.folder or local_files(self._split, self._lang_folder)

    @property
    def episode_lookup(self) -> np.ndarray:
        """Each window's first frame id. The array is made on first use."""
        return self._start_frames

    @property
    def lang_lookup(self) -> np.ndarray:
        """Each language window's row in the annotation set. The array is made on first use."""
        if not self._with_lang:
            raise AttributeError('only a dataset with key="lang" has lang_lookup')
        return self._annotation_rows

    @cached_property
    def _start_frames(self) -> np.ndarray:
        return self._spec.start_frames(np.arange(len(self)))

    @cached_property
    def _annotation_rows(self) -> np.ndarray:
        return np.repeat(self._labels.rows, self._spec.table.counts())

    def batch_spec(self) -> BatchSpec:
        """How this dataset's windows are made. Streams and loaders go by it."""
        return BatchSpec(
            self._spec,
            self.stored_frames,
            self._labels,
            self.transforms,
            self._proprio,
            self._relative_actions,
            self._pad_with,
            self._offsets,
            self._pixel_ranges,
        )

    def with_blank_cameras(self) -> "WindowDataset":
        """The dataset for a mixture, which masks a camera that is excluded as blank for a whole episode.

        It has the windows of those episodes too, unless `weights` has a number for each of the others only.
        """
        cameras = [output.field for output in self._spec.outputs.all_images]
        blank = {camera: indexing.blank_episodes(self._split, camera) for camera in cameras}
        blank = {camera: episodes for camera, episodes in blank.items() if episodes.any()}
        if not blank or (self._window_weights is not None and self._weights_name is None):
            return self
        return copy.copy(self)._masking(blank)  # noqa: SLF001

    def _masking(self, blank: Mapping[str, np.ndarray]) -> "WindowDataset":
        self._spec = self._without_excluded(replace(self._spec, blank_episodes=blank))
        vars(self).pop("_start_frames", None)
        vars(self).pop("_annotation_rows", None)
        if self._weights_name is not None:
            self._window_weights = window_weights(self._weights_name, self._spec, self._split)
        self._fit(self._given_transforms, self._spec)
        return self

    def _without_excluded(self, spec: WindowSpec) -> WindowSpec:
        return spec.leaving_out(
            indexing.excluded_frames(self._split, spec.outputs.fields, spec.blank_episodes)
        )

    def identity(self, saved_data: object = None) -> dict[str, Any]:
        """What a saved state must agree on. `saved_data` is its checksum of the frames, if there is one."""
        manifest = self._split.manifest
        identity: dict[str, Any] = {
            "data": data_checksum(manifest, self._spec.outputs.fields, saved_data),
            "key": self._key,
            "include_last_frame": self._include_last_frame,
        }
        if self._pace != 1:
            identity["fps"] = float(self.fps)
        if self._window_weights is not None:
            identity["weights"] = crc32(self._window_weights.astype("<f8", copy=False).data)
        if self._with_lang:
            identity["annotations"] = manifest.annotations[
                self._split.annotation_set(self._lang_folder)
            ].content
            identity["skip_frames"] = self._skip_frames
            identity["pretrain"] = bool(self._pretrain)
            identity["aux_lang_loss_window"] = self._aux_lang_loss_window
        return {**identity, **self._spec.settings(), "pad_with": self._pad_with}

    def __len__(self) -> int:
        return len(self._spec)

    def __getitem__(self, index: Index) -> dict[str, Any]:
        """Training sizes and other draws follow NumPy's global generator, as CALVIN's sizes do."""
        return self._read([index], PLAIN)[0]

    def __getitems__(self, indices: Sequence[Index]) -> list[dict[str, Any]]:
        """The DataLoader asks for a batch's windows at once, which saves planning and allocating for each."""
        if self._window_weights is not None:
            raise ValueError(
                "a DataLoader's sampler knows nothing of the dataset's weights. Use WindowLoader(windows), "
                "or DataLoader(WindowStream(windows)). For a sampler of your own, leave out weights="
            )
        if not self._reads_in_groups():
            return [self[index] for index in indices]
        group = self.batch_spec().windows_at_once()
        self._buffers = self._buffers or BufferPool(group, spare=SPARE_GROUPS)
        workspace = Workspace(self._buffers.lease) if self.pad else PLAIN
        windows = []
        for begin in range(0, len(indices), group):
            windows += self._read(indices[begin : begin + group], workspace)
        return windows

    def _reads_in_groups(self) -> bool:
        """A subclass that changes its windows in `__getitem__` must be asked for each."""
        return type(self).__getitem__ is WindowDataset.__getitem__

    def _read(self, indices: Sequence[Index], workspace: Workspace) -> list[dict[str, Any]]:
        idx, sizes = np.array([self._checked_index(index) for index in indices]).T
        keys = np.random.randint(1 << 63, size=len(idx), dtype=np.uint64)
        spec = self._spec
        windows = spec.windows(idx, keys, sizes)
        if sizes.any():
            indexing.check_given_sizes(self._split, spec, windows)
        batch_spec = self.batch_spec().resizing_early(self.stored_frames)
        return separated(read_now(batch_spec, windows, workspace, self.frame_cache))

    def _checked_index(self, index: Index) -> tuple[int, int]:
        """The window and its size, or 0 for a size that is to be drawn."""
        size = 0
        if isinstance(index, tuple):
            index, size = map(operator.index, index)
            if not 1 <= size <= self.max_window_size:
                raise ValueError(f"size {size} must be from 1 to max_window_size={self.max_window_size}")
        idx = operator.index(index)
        count = len(self._spec)
        if not -count <= idx < count:
            raise IndexError(f"window {idx} does not exist: there are {count}")
        return idx % count, size
