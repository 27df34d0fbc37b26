"""`ShardDataset`: a stand-in for the datasets of CALVIN, HULC, FLOWER and MDT, in their own data modules."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

import numpy as np

from playshards.pipeline.arguments import at_least, check_choice
from playshards.pipeline.datasets.local_files import local_files
from playshards.pipeline.datasets.settings import LANGUAGE_DEFAULTS, read_only
from playshards.pipeline.datasets.window_dataset import WindowDataset
from playshards.pipeline.loading.planner import check_fits
from playshards.pipeline.transforms.base import Transforms
from playshards.pipeline.windows.offsets import Goal, Windows
from playshards.pipeline.windows.outputs import ObsSpace, listed_fields
from playshards.shard_tools.format.annotations import DEFAULT_SET, Annotations
from playshards.shard_tools.sizes import parse_size
from playshards.shard_tools.storage.locations import Location

__all__ = ["ShardDataset"]

_FUTURE_CAMERAS = {"gen_static": "rgb_static", "gen_gripper": "rgb_gripper"}


@dataclass(frozen=True)
class _ActionChunks:
    """FLOWER's windows, as offsets: some observed frames, and the actions from the last of them on.

    MDT's windows, which have a `frame_diff`, add a goal frame and future images.
    """

    observed: int
    actions: int
    frame_diff: int | None

    @classmethod
    def parse(
        cls, obs_seq_len: Any, action_seq_len: Any, img_gen_frame_diff: Any, cameras: Sequence[str]
    ) -> "_ActionChunks":
        if img_gen_frame_diff is None and set(cameras) & set(_FUTURE_CAMERAS):
            img_gen_frame_diff = 3  # MDT's default
        if img_gen_frame_diff is not None:
            img_gen_frame_diff = at_least(-1, "img_gen_frame_diff", img_gen_frame_diff)
        observed = at_least(1, "obs_seq_len", obs_seq_len)
        return cls(observed, at_least(1, "action_seq_len", action_seq_len), img_gen_frame_diff)

    @property
    def _future(self) -> Goal:
        """Where MDT's future images are."""
        assert self.frame_diff is not None
        now = self.observed - 1
        if self.frame_diff < 0:
            return Goal(0, self.actions - 1, origin=now)
        return Goal(self.frame_diff, self.frame_diff, origin=now)

    def offsets(self, aliases: Mapping[str, str]) -> dict[str, Any]:
        seen: list[int | Goal] = [*range(self.observed)]
        now = self.observed - 1
        if self.frame_diff is not None:
            # MDT's goal lies the window's size beyond the frame that follows the last action.
            seen.append(Goal(now + self.actions + 1, now + self.actions + 1, origin="end"))
        chunk = [*range(now, now + self.actions)]
        offsets = {**dict.fromkeys(("rgb_obs", "depth_obs", "state_obs"), seen), "actions": chunk}
        return offsets | {name: [self._future] for name in aliases}

    def future_frame_diff(self, windows: Windows) -> np.ndarray:
        offsets = windows.goals.get(self._future)
        if offsets is None:  # no camera shows the future
            return self._future.draw(windows.keys, self._future.farthest_for(windows.caps))
        return offsets - (self.observed - 1)


class ShardDataset(WindowDataset):
    """A `WindowDataset` that takes the arguments of CALVIN's `DiskDataset`, in its order.

    Given `obs_seq_len` and `action_seq_len`, it is FLOWER's `ExtendedDiskDataset`: every observation has
    `obs_seq_len` frames, and the actions are (action_seq_len, A), from the last observed frame on. Given
    `img_gen_frame_diff` too, or the cameras "gen_static" and "gen_gripper", it is MDT's: observations end
    with a goal frame, those cameras are (1, C, H, W) from the future, and `future_frame_diff` says how far.
    Both hash validation sizes with "fnv1_32" by default, as the originals do.

    `datasets_dir`, `obs_space`, `proprio_state`, `key`, `lang_folder`, `transforms`, `min_window_size`,
    `max_window_size`, `pad` and `aux_lang_loss_window` are as for `WindowDataset`. Two things follow the
    originals instead, since their configurations rely on them. With `key="vis"` the settings of language
    windows are passed over. A `NormalizeVector` without arguments under a state field's name does nothing.

    Args:
        num_workers: Kept for the data module, which builds the DataLoader.
        batch_size: The same.
        save_format: The source's format, "npz" or "pkl". Shards read the same either way.
        decoded_bytes: Memory for decoded frames. The frame cache, which all workers and ranks share, may
            hold at least this much, and a `WindowLoader` takes it as its own `decoded_bytes`.
        obs_seq_len: The number of observed frames.
        action_seq_len: The number of actions.
        img_gen_frame_diff: How many frames after the last observed one the future images are. With -1 it is
            drawn for each window, from 0 to `action_seq_len - 1`.
        window_sampling_strategy: "random" draws training sizes uniformly, and "geometric" prefers small ones.
        geometric_p_value: With "geometric", each size is `1 - p` times as likely as the one below it.
        future_range: Kept as an attribute. The originals do not use it either.
        use_extracted_rel_actions: The originals' shortcut for reading actions. Shards give the same actions
            without it, and need no extracted files.
        extracted_dir: Where those files would be.
        **keywords: Any other keywords of `WindowDataset`.

    Raises:
        ValueError: As for `WindowDataset`. Also if `decoded_bytes` holds no window or exceeds the memory, or
            if action chunks come with `offsets`, or with `pad=True` and another `max_window_size`.

    Example:
        >>> ShardDataset("shards/training", key="lang", batch_size=32, decoded_bytes=1 << 30)
    """

    decoded_bytes = read_only("_decoded_bytes")
    save_format = read_only("_save_format")
    obs_seq_len = read_only("_chunks.observed")
    action_seq_len = read_only("_chunks.actions")

    _like_calvin = True

    def __init__(
        self,
        datasets_dir: Location,
        obs_space: ObsSpace | None = None,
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
        decoded_bytes: int | str | None = None,
        obs_seq_len: int | None = None,
        action_seq_len: int | None = None,
        img_gen_frame_diff: int | None = None,
        window_sampling_strategy: Literal["random", "geometric"] = "random",
        geometric_p_value: float = 0.1,
        future_range: int | None = None,
        use_extracted_rel_actions: bool = False,
        extracted_dir: str = "extracted/",
        **keywords: Any,
    ) -> None:
        check_choice("save_format", save_format, ("npz", "pkl"))
        check_choice("window_sampling_strategy", window_sampling_strategy, ("random", "geometric"))
        if not 0 < geometric_p_value < 1:
            raise ValueError(f"geometric_p_value={geometric_p_value} must be above 0 and below 1")
        if window_sampling_strategy == "geometric":
            self._size_decay = 1 - geometric_p_value
        keywords["aux_lang_loss_window"] = aux_lang_loss_window
        if key == "vis":
            keywords |= LANGUAGE_DEFAULTS

        chunks = None
        if (obs_seq_len, action_seq_len, img_gen_frame_diff) != (None, None, None):
            cameras = listed_fields(obs_space or {}, "rgb_obs")
            chunks = _ActionChunks.parse(obs_seq_len, action_seq_len, img_gen_frame_diff, cameras)
            if "offsets" in keywords or (pad and max_window_size != action_seq_len):
                raise ValueError(
                    "obs_seq_len and action_seq_len fix the shapes: give pad=False, and no offsets"
                )
            self._aliases = {name: _FUTURE_CAMERAS[name] for name in cameras if name in _FUTURE_CAMERAS}
            keywords = {"window_hash": "fnv1_32", "offsets": chunks.offsets(self._aliases), **keywords}
            pad = True  # all windows have one shape
        super().__init__(
            datasets_dir,
            obs_space,
            proprio_state,
            key,
            lang_folder,
            transforms=transforms,
            min_window_size=min_window_size,
            max_window_size=max_window_size,
            pad=pad,
            **keywords,
        )
        self._chunks = chunks
        if chunks and chunks.frame_diff is not None:
            self._labels.more["future_frame_diff"] = chunks.future_frame_diff
        self.num_workers = num_workers
        self.batch_size = batch_size
        self.future_range = future_range
        self._save_format = save_format

        self._decoded_bytes = None
        if decoded_bytes is not None:
            self._decoded_bytes = parse_size(decoded_bytes, "decoded_bytes")
            frame = sum(field.frame_bytes for field in self.stored_frames.fields.values())
            check_fits(at_least(frame * max_window_size, "decoded_bytes", self.decoded_bytes))
            self.frame_cache = self.frame_cache.with_at_least(self._decoded_bytes)

    def _reads_in_groups(self) -> bool:
        """Window by window, FLOWER's augmentations draw from torch's generator in the original's order."""
        return super()._reads_in_groups() and not (self._chunks and self.transforms)

    @property
    def abs_datasets_dir(self) -> Path:
        """A local folder with the files that CALVIN's models and callbacks open, made on first use."""
        return local_files(self.split, self.lang_folder)

    @property
    def lang_ann(self) -> np.ndarray:
        """The embeddings, (N, 1, E), indexed by `lang_lookup`."""
        return self._annotations().embeddings

    @cached_property
    def lang_text(self) -> list[str]:
        """The sentences, indexed by `lang_lookup`."""
        return self._annotations().texts

    def _annotations(self) -> Annotations:
        if not self._labels.annotations:
            raise AttributeError('only a dataset with key="lang" has lang_ann and lang_text')
        return self._labels.annotations
