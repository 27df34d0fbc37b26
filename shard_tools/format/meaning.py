"""What a split's data means: its rate, its kind of actions, its last steps and its cameras' ranges.

What the user stated comes first, and then what the manifest records. Whatever it does not record, as in
formats 1 to 3, is worked out from the rest of the manifest and a sample of the frames.
"""

import math
import shlex
from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any, Protocol

import numpy as np
from numpy.typing import ArrayLike

from playshards.shard_tools import limits, ranges
from playshards.shard_tools.errors import ShardError
from playshards.shard_tools.fields import Field
from playshards.shard_tools.format import pixel_scales
from playshards.shard_tools.format.action_kind import is_named_as_delta, moves_by_deltas
from playshards.shard_tools.format.chunk_index import Clips
from playshards.shard_tools.format.field_roles import action_fields, obs_space_of
from playshards.shard_tools.format.manifest import VERSION, Manifest
from playshards.shard_tools.format.pixel_scales import PixelRange, ScaleCounts
from playshards.shard_tools.format.statistics import Moments, has_statistics
from playshards.shard_tools.sizes import ceil_div
from playshards.shard_tools.storage.store import Store

STATED = "stated"  # in a manifest's meaning: see statement.py
ACTION_KINDS = {True: "deltas", False: "absolute", None: "unknown"}

_RLDS_CUT = "one for each record"  # how a manifest says that its episodes came from RLDS
_CALVIN_FIELDS = ("robot_obs", "rel_actions", "rgb_static")
_CALVIN_CUTS = ("as ep_start_end_ids.npy lists them", "as split.json lists them")
_SAMPLED_CLIPS = 16
_SAMPLED_RUNS = 64
_SAMPLED_PICTURE_BYTES = 128 * limits.MIB


class StoredFrames(Protocol):
    """What this module asks of a `Split`."""

    store: Store
    manifest: Manifest
    fields: dict[str, Field]

    @property
    def episodes(self) -> np.ndarray: ...

    @property
    def clips(self) -> Clips: ...

    @property
    def moments(self) -> dict[str, Moments]: ...

    def field(self, name: str) -> Field: ...

    def read(self, field: str, frame_ids: ArrayLike) -> np.ndarray: ...


class Meaning:
    """What a split's data means. `Split.meaning` gives it."""

    def __init__(self, split: StoredFrames, measured: dict[tuple[str, str], Any]) -> None:
        self._split = split
        self._manifest = split.manifest
        self._recorded = split.manifest.meaning
        self._stated = self._recorded.get(STATED, {})
        self._measured = measured  # the split keeps it, so that each sample is read once

    @property
    def fps(self) -> float | None:
        """Frames a second, or None if neither the source nor the user has said."""
        return self._stated.get("fps") or self._manifest.metadata.get("fps") or None

    @property
    def original_episodes(self) -> int:
        """How many episodes the split had when it was first written in format 4. The others came later."""
        return self._recorded.get("original_episodes") or len(self._split.episodes)

    @property
    def include_last_frame(self) -> bool:
        """Whether windows hold an episode's last frame. Only in CALVIN's own layout do they not."""
        if "include_last_frame" in self._recorded:
            return self._recorded["include_last_frame"]
        return not self._came_from_calvin()

    @property
    def last_action_valid(self) -> bool:
        """False under RLDS's rule, by which the step that `is_last` marks has no action."""
        if "last_action_valid" in self._recorded:
            return self._recorded["last_action_valid"]
        if "robot_type" in self._manifest.metadata:  # LeRobot trains on every row, whatever its columns
            return True
        cut = self._manifest.choices.get("found", {}).get("episodes")
        return cut != _RLDS_CUT and "is_last" not in self._split.fields

    def relative_actions(self, fields: Iterable[str]) -> bool | None:
        """Whether the action that these fields make up is a delta. None if that is not known."""
        names = list(fields)
        # A part of one column is usually the gripper, which holds its value under either kind.
        wide = [name for name in names if math.prod(self._split.field(name).shape) > 1]
        verdicts = {self._is_delta(name) for name in wide or names} - {None}
        if len(verdicts) != 1:
            return None
        return verdicts.pop()

    def pixel_range(self, field: str) -> PixelRange:
        """The values of a camera that are black and white. Whole numbers run from 0 to 255 by default.

        Raises:
            ShardError: The camera holds floats, and its frames do not show their range.
        """
        if stated := self._stated.get("pixel_ranges", {}).get(field):
            black, white = stated
            return black, white
        if self._split.field(field).dtype.kind != "f":
            return pixel_scales.BYTES
        counts = self.scale_counts(field)
        if decided := pixel_scales.decide(counts):
            return decided
        folder = self._split.store.where("")[:-1]
        command = shlex.join(["playshards", "convert", folder, folder, "--pixel-range", f"{field}=0:1"])
        raise ShardError(
            f"{folder}: {pixel_scales.doubt(field, counts)}. Say which, as in `{command}`, which rewrites no "
            "shard."
        )

    def scale_counts(self, field: str) -> ScaleCounts:
        """How many frames of a float camera suggest each range."""
        if field in self._manifest.pixel_scales:
            return self._manifest.pixel_scales[field]
        if ("scales", field) not in self._measured:
            self._measured["scales", field] = self._sampled_scales(field)
        return self._measured["scales", field]

    def of_episodes(self) -> dict[str, Any]:
        """The entries of the manifest's `meaning` that are settled when a split is first written."""
        return {
            "include_last_frame": self.include_last_frame,
            "last_action_valid": self.last_action_valid,
            "original_episodes": self.original_episodes,
        }

    def recorded(self) -> Manifest:
        """The split's manifest with all of this in it, so that no reader has to work anything out."""
        manifest = self._manifest
        known = self._recorded.get("relative_actions", {})
        kinds = {name: kind for name, kind in known.items() if name in self._split.fields}
        counts = dict(manifest.pixel_scales)
        # A damaged shard must not hold up an edit. Readers then work out what is missing here.
        with suppress(ShardError):
            for name in action_fields(manifest):
                if kinds.get(name) is None:  # further episodes, or another state, may show it now
                    kinds[name] = self._shown_as_delta(name)
            for name in float_cameras(manifest):
                counts[name] = dict(self.scale_counts(name))
        meaning = self._recorded | self.of_episodes() | {"relative_actions": kinds}
        return replace(manifest, version=VERSION, meaning=meaning, pixel_scales=counts)

    def _came_from_calvin(self) -> bool:
        manifest = self._manifest
        found = manifest.choices.get("found")
        if found and "episodes" in found:
            return found["episodes"] in _CALVIN_CUTS
        if manifest.scenes:
            return True
        if manifest.metadata or manifest.episode_values:
            return False
        if manifest.choices:
            return found is not None  # a recording has found nothing
        return any(name in self._split.fields for name in _CALVIN_FIELDS)

    def _is_delta(self, name: str) -> bool | None:
        for entries in (self._stated, self._recorded):
            if name in entries.get("relative_actions", {}):
                return entries["relative_actions"][name]
        return self._shown_as_delta(name)

    def _shown_as_delta(self, name: str) -> bool | None:
        """Going by what the source declares, by the field's name, or by its values."""
        declared = declared_action_kinds(self._manifest.metadata)
        if name in declared:
            return declared[name]
        if is_named_as_delta(name):
            return True
        if ("delta", name) not in self._measured:
            self._measured["delta", name] = self._sampled_action_kind(name)
        return self._measured["delta", name]

    def _sampled_action_kind(self, name: str) -> bool | None:
        split = self._split
        state = [other for other in obs_space_of(self._manifest)["state_obs"] if other != name]
        if not state or not all(has_statistics(split.field(each)) for each in (name, *state)):
            return None
        clips = _evenly_spaced(split.clips.ranges, _SAMPLED_CLIPS)
        runs = _evenly_spaced(ranges.intersect(split.episodes, clips), _SAMPLED_RUNS)
        if any(split.field(each).short for each in state):
            runs = ranges.subtract(runs, split.episodes[:, [1, 1]])
        if not len(runs):
            return None
        with np.errstate(all="ignore"):  # the data may hold infinities
            return moves_by_deltas(_read_runs(split, [name], runs), _read_runs(split, state, runs))

    def _sampled_scales(self, name: str) -> ScaleCounts:
        most = ceil_div(_SAMPLED_PICTURE_BYTES, max(1, self._split.field(name).frame_bytes))
        ids = _evenly_spaced(ranges.frame_ids(self._split.clips.ranges), most)
        return Counter(pixel_scales.scale_of(self._split.read(name, frame_id)) for frame_id in ids)


def _evenly_spaced(rows: np.ndarray, most: int) -> np.ndarray:
    return rows[:: max(1, ceil_div(len(rows), most))]


def _read_runs(split: StoredFrames, names: list[str], runs: np.ndarray) -> list[np.ndarray]:
    """For each range of frames, these fields side by side."""
    ids = ranges.frame_ids(runs)
    columns = [split.read(name, ids).reshape(len(ids), -1) for name in names]
    values = np.concatenate(columns, axis=1, dtype=np.float64)
    return np.split(values, np.cumsum(ranges.lengths(runs))[:-1])


def declared_action_kinds(metadata: Mapping[str, Any]) -> dict[str, bool]:
    """For each field of which a source says so, whether it holds deltas."""
    declared = metadata.get("relative_actions")
    if not isinstance(declared, Mapping):
        return {}
    return {name: kind for name, kind in declared.items() if isinstance(kind, bool)}


def float_cameras(manifest: Manifest) -> list[str]:
    """Those of the default cameras that hold floats."""
    cameras = obs_space_of(manifest)["rgb_obs"]
    return [field.name for field in manifest.fields if field.name in cameras and field.dtype.kind == "f"]


def stated_of(meaning: Mapping[str, Any], fields: Collection[str]) -> dict[str, Any]:
    """What a manifest's `meaning` has as stated, for a dataset that keeps only these fields."""
    stated = dict(meaning.get(STATED, {}))
    for key in ("relative_actions", "pixel_ranges"):
        stated[key] = {name: value for name, value in stated.get(key, {}).items() if name in fields}
    return {key: value for key, value in stated.items() if value}


def check_ranges_are_clear(manifest: Manifest, where: str) -> None:
    """Refuse a conversion with a default camera that windows could only guess the range of."""
    stated = manifest.meaning.get(STATED, {}).get("pixel_ranges", {})
    for name in float_cameras(manifest):
        counts = manifest.pixel_scales.get(name, {})
        if name not in stated and not pixel_scales.decide(counts):
            raise ShardError(
                f"{where}: {pixel_scales.doubt(name, counts)}. Convert with "
                f"--pixel-range {name}=BLACK:WHITE, or choose other cameras with --cameras. "
                "The shards that are done are kept."
            )


def check_same_scale(manifest: Manifest, added: Mapping[str, ScaleCounts], where: str) -> None:
    """Refuse new frames that run to 255 in a camera that runs to 1, or the other way round."""
    if not added:
        return
    for name in float_cameras(manifest):
        stored = manifest.pixel_scales.get(name, {})
        if pixel_scales.contradict(stored, added.get(name, {})):
            raise ShardError(
                f"{where}: the camera {name} has new {pixel_scales.described(added[name])}, but stored "
                f"{pixel_scales.described(stored)}. Scale the new ones as the others are."
            )


def last_valid_frames(split: StoredFrames, meaning: Meaning, name: str) -> np.ndarray:
    """For each episode, the id of the last frame at which a field has a valid value."""
    lasts = split.episodes[:, 1]
    if split.field(name).short:
        return lasts - 1
    stored = ranges.covered(split.episodes[:, [1, 1]], split.clips.ranges)  # not all are, if language-only
    if not stored.any():
        return lasts.copy()

    def last_values(field: str) -> np.ndarray:
        return split.read(field, lasts[stored]).reshape(stored.sum(), -1)

    invalid = np.zeros(len(lasts), bool)
    if not meaning.last_action_valid and name in action_fields(split.manifest):
        if "is_last" in split.fields:
            invalid[stored] = last_values("is_last").any(axis=1)
        else:
            invalid[:] = True
    # A row of NaN shows in the mean of every column, so most fields need not be read.
    means = split.moments[name].mean if name in split.moments else []
    if means and np.isnan(means).all():
        invalid[stored] |= np.isnan(last_values(name)).all(axis=1)
    return lasts - invalid
