"""What a user states about a dataset's meaning, which overrules whatever its source or its frames suggest."""

import math
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from numbers import Real
from typing import Any

import numpy as np

from playshards.shard_tools.errors import ShardError, listed
from playshards.shard_tools.fields import Field
from playshards.shard_tools.format.field_roles import ObsSpace, is_named_as_action, obs_space_of
from playshards.shard_tools.format.manifest import Manifest
from playshards.shard_tools.format.meaning import ACTION_KINDS, STATED
from playshards.shard_tools.format.split import Split

GivenRanges = Mapping[str, str | Sequence[float]]


@dataclass(frozen=True)
class Statement:
    """The keywords `fps`, `relative_actions` and `pixel_range`. It is false if none was given."""

    fps: float | None = None
    relative_actions: bool | None = None
    pixel_ranges: Mapping[str, list[float]] = field(default_factory=dict)

    @classmethod
    def checked(
        cls, fps: float | None, relative_actions: bool | None, pixel_range: GivenRanges | None
    ) -> "Statement":
        if fps is not None:
            if isinstance(fps, bool) or not isinstance(fps, Real) or not 0 < fps < math.inf:
                raise ValueError(f"fps={fps!r} must be a number above 0")
            fps = float(fps)
            if fps.is_integer():
                fps = int(fps)
        if relative_actions is not None:
            if not isinstance(relative_actions, bool | np.bool_):
                raise ValueError(f"relative_actions={relative_actions!r} must be True or False")
            relative_actions = bool(relative_actions)
        if not isinstance(pixel_range, Mapping | None):
            raise ValueError(f"pixel_range={pixel_range!r} must be a dict with a camera's name as each key")
        pixel_ranges = {name: _black_and_white(name, given) for name, given in (pixel_range or {}).items()}
        return cls(fps, relative_actions, pixel_ranges)

    def __bool__(self) -> bool:
        return self != Statement()

    def check_fits(self, fields: Sequence[Field], space: ObsSpace, where: str) -> None:
        """Refuse a statement about a camera or an action that the dataset does not have."""
        if self.relative_actions is not None and not _action_of(fields, space):
            raise ShardError(
                f"{where} has no action that could be {ACTION_KINDS[self.relative_actions]}. "
                "Name it with --action."
            )
        pictures = [each.name for each in fields if len(each.shape) in (2, 3) and each.dtype != np.uint8]
        for name in self.pixel_ranges:
            if name not in pictures:
                raise ShardError(
                    f"--pixel-range names {name!r}, but is for pictures that are not uint8. "
                    f"{where} has: {listed(pictures)}"
                )

    def check_agrees(self, split: Split) -> None:
        """Refuse new episodes that are said to differ from the split's."""
        meaning = split.meaning
        conflicts = []
        if self.fps and meaning.fps not in (None, self.fps):
            conflicts.append(f"it has {meaning.fps:g} frames a second, not {self.fps:g}")
        if self.relative_actions is not None:
            action = _action_of(split.manifest.fields, obs_space_of(split.manifest))
            relative = meaning.relative_actions(action)
            if relative not in (None, self.relative_actions):
                conflicts.append(f"its actions are {ACTION_KINDS[relative]}")
        stated_ranges = split.manifest.meaning.get(STATED, {}).get("pixel_ranges", {})
        for name, (black, white) in stated_ranges.items():
            if self.pixel_ranges.get(name) not in (None, [black, white]):
                conflicts.append(f"its camera {name} runs from {black:g} to {white:g}")
        if conflicts:
            folder = split.store.where("")[:-1]
            command = shlex.join(["playshards", "convert", folder, folder])
            raise ShardError(
                f"the new episodes do not fit {folder}: {'; '.join(conflicts)}. Choose another destination. "
                f"If the dataset is wrong about itself, run `{command}` with "
                "--fps, --relative-actions, --absolute-actions or --pixel-range first."
            )

    def applied(self, manifest: Manifest, where: str) -> Manifest:
        """The manifest with this statement over any earlier one."""
        if not self:
            return manifest
        space = obs_space_of(manifest)
        self.check_fits(manifest.fields, space, where)
        stated = dict(manifest.meaning.get(STATED, {}))
        if self.fps:
            stated["fps"] = self.fps
        if self.relative_actions is not None:
            kinds = dict.fromkeys(_action_of(manifest.fields, space), self.relative_actions)
            stated["relative_actions"] = stated.get("relative_actions", {}) | kinds
        if self.pixel_ranges:
            stated["pixel_ranges"] = stated.get("pixel_ranges", {}) | dict(self.pixel_ranges)
        return replace(manifest, meaning=manifest.meaning | {STATED: stated})


NOTHING_STATED = Statement()


def _action_of(fields: Sequence[Field], space: ObsSpace) -> list[str]:
    """The fields that a statement on actions is about: the chosen action, or else all its possible parts."""
    return space["actions"] or [each.name for each in fields if is_named_as_action(each.name)]


def _black_and_white(name: str, given: Any) -> list[float]:
    ends = given.split(":") if isinstance(given, str) else given
    try:
        black, white = map(float, ends)
    except (TypeError, ValueError):
        black = white = math.nan
    if not -math.inf < black < white < math.inf:
        raise ValueError(f"the range {given!r} for {name!r} must be black and then white, such as -1:1")
    return [black, white]
