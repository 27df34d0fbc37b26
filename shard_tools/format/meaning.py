"""What a split's data means: its rate, its kind of actions, its last steps and its cameras' ranges.

The manifest records this. Whatever it does not record, as in formats 1 to 3, is worked out from the rest of
the manifest and a sample of the frames.
"""

from collections import Counter
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import numpy as np

from playshards.shard_tools import limits, ranges
from playshards.shard_tools.errors import ShardError
from playshards.shard_tools.format import pixel_scales
from playshards.shard_tools.format.action_kind import is_named_as_delta, moves_by_deltas
from playshards.shard_tools.format.field_roles import action_fields, obs_space_of
from playshards.shard_tools.format.pixel_scales import PixelRange, ScaleCounts
from playshards.shard_tools.format.statistics import has_statistics
from playshards.shard_tools.sizes import ceil_div

if TYPE_CHECKING:
    from playshards.shard_tools.format.split import Split

RLDS_CUT = "one for each record"  # how the manifest says that episodes came from RLDS
_CALVIN_CUTS = ("as ep_start_end_ids.npy lists them", "as split.json lists them")
_SAMPLED_CLIPS = 16
_SAMPLED_PICTURE_BYTES = 128 * limits.MIB


class Meaning:
    """What a split's data means. `Split.meaning` gives it."""

    def __init__(self, split: "Split", measured: dict[tuple[str, str], Any]) -> None:
        self._split = split
        self._manifest = split.manifest
        self._recorded = split.manifest.meaning
        self._measured = measured  # the split keeps it, so that each sample is read once

    @property
    def fps(self) -> float | None:
        """Frames a second, or None if neither the source nor the user has said."""
        return self._recorded.get("fps") or self._manifest.metadata.get("fps") or None

    @property
    def original_episodes(self) -> int:
        """How many episodes the split had when it was first written in format 4. Later ones came after."""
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
        return cut != RLDS_CUT and "is_last" not in self._split.fields

    def relative_actions(self, fields: Iterable[str]) -> bool | None:
        """Whether the action that these fields make up is a delta. None if that is not known."""
        names = list(fields)
        # A part of one column is usually the gripper, which holds its value under either kind.
        wide = [name for name in names if np.prod(self._split.field(name).shape) > 1]
        verdicts = {self._is_delta(name) for name in wide or names} - {None}
        if len(verdicts) == 1:
            return verdicts.pop()
        return None

    def pixel_range(self, field: str) -> PixelRange:
        """The values of a camera that are black and white. Whole numbers run from 0 to 255.

        Raises:
            ShardError: The camera holds floats, and its frames do not show their range.
        """
        if stated := self._recorded.get("pixel_ranges", {}).get(field):
            black, white = stated
            return black, white
        if self._split.field(field).dtype.kind != "f":
            return pixel_scales.BYTES
        counts = self.scale_counts(field)
        if decided := pixel_scales.decide(counts):
            return decided[0]
        folder = self._split.store.where("")[:-1]
        raise ShardError(
            f"{folder}: it is unclear which values of the camera {field} are black and white "
            f"({pixel_scales.described(counts)}). Say so, as in `playshards convert {folder} {folder} "
            f"--pixel-range {field}=0:1`, which rewrites no shard."
        )

    def scale_counts(self, field: str) -> ScaleCounts:
        """How many frames of a float camera suggest each range."""
        if field in self._manifest.pixel_scales:
            return self._manifest.pixel_scales[field]
        if ("scales", field) not in self._measured:
            self._measured["scales", field] = self._sampled_scales(field)
        return self._measured["scales", field]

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
        return not self._split.fields.keys().isdisjoint({"robot_obs", "rel_actions", "rgb_static"})

    def _is_delta(self, name: str) -> bool | None:
        recorded = self._recorded.get("relative_actions", {})
        if name in recorded:
            return recorded[name]
        if is_named_as_delta(name):
            return True
        if ("delta", name) not in self._measured:
            self._measured["delta", name] = self._sampled_action_kind(name)
        return self._measured["delta", name]

    def _sampled_action_kind(self, name: str) -> bool | None:
        split = self._split
        state = [other for other in obs_space_of(self._manifest, warn=False)["state_obs"] if other != name]
        if not state or not all(has_statistics(split.field(each)) for each in (name, *state)):
            return None
        clips = split.clips.ranges[:: ceil_div(len(split.clips.ranges), _SAMPLED_CLIPS)]
        runs = ranges.intersect(split.episodes, clips)
        runs = runs[:: max(1, ceil_div(len(runs), 4 * _SAMPLED_CLIPS))]
        if any(split.field(each).short for each in state):
            runs = ranges.subtract(runs, split.episodes[:, [1, 1]])
        if not len(runs):
            return None

        def in_runs(names: list[str]) -> list[np.ndarray]:
            ids = ranges.frame_ids(runs)
            columns = [split.read(each, ids).reshape(len(ids), -1) for each in names]
            values = np.concatenate(columns, axis=1, dtype=np.float64)
            return np.split(values, np.cumsum(ranges.lengths(runs))[:-1])

        with np.errstate(all="ignore"):  # the data may hold infinities
            return moves_by_deltas(in_runs([name]), in_runs(state))

    def _sampled_scales(self, name: str) -> ScaleCounts:
        ids = ranges.frame_ids(self._split.clips.ranges)
        step = ceil_div(len(ids) * self._split.field(name).frame_bytes, _SAMPLED_PICTURE_BYTES)
        frames = (self._split.read(name, frame_id) for frame_id in ids[:: max(1, step)])
        return Counter(map(pixel_scales.scale_of, frames))


def last_valid_frames(split: "Split", name: str) -> np.ndarray:
    """For each episode, the id of the last frame at which a field has a valid value."""
    field = split.field(name)
    lasts = split.episodes[:, 1]
    if field.short:
        return lasts - 1
    stored = ranges.covered(split.episodes[:, [1, 1]], split.clips.ranges)

    def last_values(of: str) -> np.ndarray:
        return split.read(of, lasts[stored]).reshape(stored.sum(), -1)

    invalid = np.zeros(len(lasts), bool)
    if not stored.any():
        return lasts.copy()
    if not split.meaning.last_action_valid and name in action_fields(split.manifest):
        if "is_last" in split.fields:
            invalid[stored] = last_values("is_last").any(axis=1)
        else:
            invalid[:] = True
    if name in split.moments and np.isnan(split.moments[name].mean).all():  # else no row can be all NaN
        invalid[stored] |= np.isnan(last_values(name)).all(axis=1)
    return lasts - invalid
