"""From `obs_space` and `offsets` to the list of tensors that a window has."""

import math
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import Any

import numpy as np

from playshards.pipeline.windows.offsets import WINDOW, Layout
from playshards.shard_tools.errors import ShardError, listed
from playshards.shard_tools.format.conventions import ACTION_NAMES
from playshards.shard_tools.format.field_roles import obs_space_of
from playshards.shard_tools.format.split import Split

ObsSpace = Mapping[str, Any]

STATE_INFO = ("robot_obs", "scene_obs")
IMAGE_GROUPS = ("rgb_obs", "depth_obs")
GROUPS = (*IMAGE_GROUPS, "state_obs", "actions", "extra")
PIXEL_RANGES = "pixel_ranges"

_OBS_SPACE_KEYS = (*GROUPS, "state_info", "language", PIXEL_RANGES)
_AXIS = re.compile(r"(^|[._/ ])[drvw]?(x|y|z|roll|pitch|yaw)$")  # as in "z", "dz" or "delta_yaw"


@dataclass(frozen=True)
class Output:
    """One field, read at one layout's offsets. `layout` is a position in `Outputs.layouts`."""

    field: str
    layout: int
    alias: str = ""  # the name in the window, if it is not the field's
    apart: bool = False  # it shares no memory with another output of the same frames

    @property
    def name(self) -> str:
        return self.alias or self.field


class Outputs:
    """What to read for each part of a window. A field needed twice at the same offsets is read once.

    Args:
        names: The fields of each group, from `checked_names`.
        state_info: The fields under `state_info`.
        action_needs: What the actions' transforms get. "pair" is CALVIN's, with the state at every step, and
            "start" is the state at the window's start. Any transform under "actions" gives "pose".
        aliases: The stored field of each camera that is only another name for one.
        pace: The number of frames in a step.
        relative_actions: Whether the actions are deltas.

    Attributes:
        reads: All that is read, each once.
        held: The reads whose values reach the window or its transforms.
        actions: The parts of the action, `action_parts`, and then the `pose` at the same steps.
        goals: The goals of all layouts, each once.
        grippers: The columns of the joined action that hold their value while the robot stands still.
        motion: Whether each column of the joined action is no gripper.
    """

    def __init__(
        self,
        split: Split,
        names: Mapping[str, list[str]],
        state_info: Sequence[str],
        offsets: Mapping[str, Any],
        max_size: int,
        action_needs: Collection[str],
        aliases: Mapping[str, str],
        pace: Fraction,
        relative_actions: bool,
    ) -> None:
        self.names = names
        self.pace = pace
        self.layouts: list[Layout] = []
        self.reads: list[Output] = []
        self._split = split
        self._aliases = aliases
        self._given = _parsed_offsets(offsets, names, max_size)
        self._whole_window = Layout.parse(WINDOW, "", max_size)

        self.images: dict[str, list[Output]] = {group: [] for group in IMAGE_GROUPS}
        for group, images in self.images.items():
            for name in names[group]:
                images += self._add([name], self._layout([name], name, group))
        self.state = self._add(names["state_obs"], self._layout(names["state_obs"], "robot_obs", "state_obs"))
        self.state_info = self._add(
            state_info, self._layout(state_info, "state_info", "robot_obs", "state_obs")
        )

        pose = []
        if "pose" in action_needs and names["actions"] and "robot_obs" in split.fields:
            pose = ["robot_obs"]
        action_steps = self._layout([*names["actions"], *pose], *names["actions"], "actions")
        self.motion = ~_is_gripper(split, names["actions"])
        self.grippers = tuple(np.flatnonzero(~self.motion).tolist())
        if relative_actions and pace != 1:
            summed = replace(action_steps, summed=True, grippers=self.grippers)
            self.action_parts = self._add(names["actions"], summed)
        else:
            self.action_parts = self._add(names["actions"], action_steps)
        self.pose = self._add(pose, action_steps)

        self.extra: list[Output] = []
        for name in names["extra"]:
            self.extra += self._add([name], self._layout([name], name, "extra"), apart=True)

        # A saved loader state names only these, and not the fields that a transform may need below.
        self.fields_in_state = self.fields
        self.start_state: list[Output] = []
        if names["actions"] and "pair" in action_needs and not pose:
            self.pose = self._add(self._state_fields(), action_steps)
        if names["actions"] and "start" in action_needs:
            state = self._state_fields()
            self.start_state = self._add(state, self._for_fields(Layout.parse([0], "", max_size), state))
        self.actions = [*self.action_parts, *self.pose]

        held = [*self.all_images, *self.state, *self.state_info, *self.action_parts, *self.extra]
        held += self.start_state
        if "pair" in action_needs:
            held += self.pose
        self.held = list(dict.fromkeys(held))
        self.goals = list(dict.fromkeys(goal for layout in self.layouts for goal in layout.goals.values()))

    def _layout(self, named: Sequence[str], *keys: str) -> Layout:
        """The layout that these fields share, which is the first that was given under one of the keys."""
        given = [self._given[key] for key in keys if key in self._given]
        return self._for_fields([*given, self._whole_window][0], named)

    def _for_fields(self, layout: Layout, named: Sequence[str]) -> Layout:
        fields = [self._aliases.get(name, name) for name in named]
        episode_lasts = self._split.episodes[:, 1]
        short = tuple(field for field in fields if (self._split.last_valid(field) < episode_lasts).any())
        return replace(layout, short=short, pace=self.pace)

    def _add(self, named: Sequence[str], layout: Layout, apart: bool = False) -> list[Output]:
        if named and layout not in self.layouts:
            self.layouts.append(layout)
        outputs = []
        for name in named:
            output = Output(name, self.layouts.index(layout), apart=apart)
            if name in self._aliases:
                output = replace(output, field=self._aliases[name], alias=name)
            if output not in self.reads:
                self.reads.append(output)
            outputs.append(output)
        return outputs

    def _state_fields(self) -> list[str]:
        return self.names["state_obs"] or obs_space_of(self._split.manifest)["state_obs"]

    @property
    def fields(self) -> list[str]:
        return sorted({output.field for output in self.reads})

    @property
    def all_images(self) -> list[Output]:
        return [output for outputs in self.images.values() for output in outputs]

    @property
    def vectors(self) -> list[Output]:
        """All that is not an image."""
        return [*self.state, *self.state_info, *self.actions, *self.extra, *self.start_state]

    @property
    def action_layout(self) -> Layout | None:
        if not self.action_parts:
            return None
        return self.layouts[self.action_parts[0].layout]

    def depend_on_size(self) -> bool:
        """Whether anything that was asked for changes with a window's size."""
        asked = [*self.all_images, *self.state, *self.action_parts, *self.extra]
        if "state_info" in self._given:
            asked += self.state_info
        return any(self.layouts[output.layout].depends_on_size for output in asked)

    def by_mask_name(self) -> dict[str, Output]:
        """An output for each key of a window's `mask`."""
        named = {output.name: output for output in self.all_images}
        groups = {"robot_obs": self.state, "actions": self.actions, "state_info": self.state_info}
        named |= {name: outputs[0] for name, outputs in groups.items() if outputs}
        taken = set(named)
        for output in self.extra:
            name = f"extra/{output.field}" if output.field in taken else output.field
            named[name] = output
        return named


def checked_names(split: Split, obs_space: ObsSpace, aliases: Mapping[str, str]) -> dict[str, list[str]]:
    """The fields of each group, all of which the split has."""
    if unknown := [repr(key) for key in obs_space if key not in _OBS_SPACE_KEYS]:
        raise ValueError(f"obs_space has {listed(unknown)}, but can only have {listed(_OBS_SPACE_KEYS)}")
    if listed_fields(obs_space, "language") not in ([], ["language"]):  # CALVIN's configurations have that
        raise ValueError(
            'obs_space["language"] chooses nothing. For sentences use key="lang", and lang_folder for a set'
        )
    names = {group: listed_fields(obs_space, group) for group in GROUPS}
    for group in GROUPS:
        for name in names[group]:
            field = split.field(aliases.get(name, name))
            if group in IMAGE_GROUPS and len(field.shape) not in (2, 3):
                raise ShardError(f"{field} is not an image, so it cannot be under {group}")
    return names


def listed_fields(obs_space: ObsSpace, group: str) -> list[str]:
    fields = obs_space.get(group)
    if isinstance(fields, str):
        raise ValueError(f"obs_space[{group!r}] must be a list of field names, not {fields!r}")
    return list(fields or ())


def check_action_fields(names: Sequence[str]) -> None:
    """Several fields are joined, which makes sense for the parts of an action but not for two whole ones."""
    if not names or len(set(names) & set(ACTION_NAMES)) > 1:
        raise ValueError(
            f"obs_space needs exactly one action under 'actions', whole or in parts, not {list(names)}"
        )


def column_names(split: Split, fields: Sequence[str]) -> list[str | None]:
    """The name of each column of these fields, flattened and joined, or None where the source gave none."""
    columns: list[str | None] = []
    for field in fields:
        width = math.prod(split.field(field).shape)
        recorded = (split.metadata.get("names") or {}).get(field) or ()
        if len(recorded) == width:
            columns += map(str, recorded)
        else:
            columns += [None] * width
    return columns


def _is_gripper(split: Split, fields: Sequence[str]) -> np.ndarray:
    """Whether each column of a joined action is a gripper, by its name or by that of its part.

    If no name says so, it is the last column, unless that is named as an axis or the action is planar.
    """
    names = []
    for field in fields:
        part = field if len(fields) > 1 else ""
        names += [(name or part).lower() for name in column_names(split, [field])]
    is_gripper = np.array(["grip" in name for name in names], bool)
    if len(names) > 2 and not is_gripper.any():
        is_gripper[-1] = not _AXIS.search(names[-1])
    return is_gripper


def _parsed_offsets(
    offsets: Mapping[str, Any], names: Mapping[str, list[str]], max_size: int
) -> dict[str, Layout]:
    fields = [name for group in GROUPS if group != "state_obs" for name in names[group]]
    allowed = list(dict.fromkeys([*GROUPS, "robot_obs", "state_info", *fields]))
    if unknown := [repr(key) for key in offsets if key not in allowed]:
        raise ValueError(f"offsets has {listed(unknown)}, but can only have {listed(allowed)}")
    if "robot_obs" in offsets and "state_obs" in offsets:
        raise ValueError('offsets["state_obs"] and offsets["robot_obs"] mean the same: give one of them')
    parts = [name for name in names["actions"] if name in offsets]
    if parts and len(names["actions"]) > 1:
        raise ValueError(
            f'the parts of an action share their offsets: move those of {listed(parts)} to "actions"'
        )
    return {key: Layout.parse(value, key, max_size) for key, value in offsets.items()}
