"""Which fields are the cameras, the state and the action: those the user named, or else the usual ones."""

import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from playshards.shard_tools.codecs.images import height_axis
from playshards.shard_tools.errors import listed
from playshards.shard_tools.fields import Field
from playshards.shard_tools.format import conventions
from playshards.shard_tools.format.conventions import ACTION_NAMES, has_word
from playshards.shard_tools.format.manifest import Manifest

ObsSpace = dict[str, list[str]]

_ACTION = re.compile(r"(rel_)?actions?[/._]")
_NO_ACTION = re.compile(r"(?<![a-z])(is_pad|masks?|valid)(?![a-z])", re.IGNORECASE)


def obs_space_of(manifest: Manifest) -> ObsSpace:
    """What a dataset's windows hold unless the user gives an `obs_space`."""
    return chosen_fields(manifest.fields, manifest.choices, manifest.metadata)


def chosen_fields(
    fields: Sequence[Field], choices: Mapping[str, Any], metadata: Mapping[str, Any]
) -> ObsSpace:
    """The fields that the user chose for each role, or else those that the conventions choose."""
    declared = metadata.get("depth") or ()  # by LeRobot, for its videos of depth
    depths = [field.name for field in fields if field.codec == "video" and field.name in declared]
    space = default_obs_space({field.name: field for field in fields}, depths)
    if "cameras" in choices:
        cameras = choices["cameras"]
        space["depth_obs"] = [name for name in cameras if _is_depth(name, depths)]
        space["rgb_obs"] = [name for name in cameras if not _is_depth(name, depths)]
    if "state" in choices:
        space["state_obs"] = list(choices["state"])
    if "action" in choices:
        space["actions"] = list(choices["action"])
    return space


def action_fields(manifest: Manifest) -> list[str]:
    """The fields that hold an action or a part of one, whether or not windows have them by default."""
    chosen = obs_space_of(manifest)["actions"]
    names = [field.name for field in manifest.fields]
    return [name for name in names if name in chosen or is_named_as_action(name)]


def is_named_as_action(name: str) -> bool:
    if has_word(_NO_ACTION, name):
        return False
    return conventions.is_action(name) or bool(_ACTION.match(name))


def default_obs_space(fields: Mapping[str, Field], depths: Collection[str] = ()) -> ObsSpace:
    """The fields that the conventions choose."""
    inputs = [field for field in fields.values() if not has_word(conventions.NO_INPUT, field.name)]
    pictures = [field for field in inputs if _is_picture(field, depths)]
    # Tactile sensors and stacks of frames have channels that no transform for cameras expects.
    ordinary = [field for field in pictures if _channels(field) in (1, 3, 4)]
    names = [field.name for field in ordinary or pictures]
    measured = [field for field in inputs if not has_word(conventions.COMMAND, field.name)]
    return {
        "rgb_obs": [name for name in names if not _is_depth(name, depths)],
        "depth_obs": [name for name in names if _is_depth(name, depths)],
        "state_obs": _state(measured) or _first_row(conventions.LAST_STATES, fields),
        "actions": _action(fields) or _first_row(conventions.LAST_ACTIONS, fields),
    }


def _is_depth(name: str, depths: Collection[str]) -> bool:
    return "depth" in name.lower() or name in depths


def _is_picture(field: Field, depths: Collection[str] = ()) -> bool:
    shape = field.shape
    if len(shape) not in (2, 3):
        return False
    if _is_depth(field.name, depths) or field.name.startswith("rgb"):
        return True
    if field.dtype == np.uint8 and len(shape) == 3:
        return True
    if not conventions.CAMERA.search(field.name) or conventions.NOT_COLOUR.search(field.name):
        return False
    if len(shape) == 2:
        return field.dtype == np.uint8 and min(shape) > 4  # grey, and no camera's matrix
    return 3 in (shape[0], shape[2]) and sorted(shape)[1] > 4


def _channels(field: Field) -> int:
    if len(field.shape) == 2:
        return 1
    if has_channels_first(field.shape):
        return field.shape[0]
    return field.shape[2]


def _state(fields: list[Field]) -> list[str]:
    vectors = [field.name for field in fields if len(field.shape) <= 1]
    own = _first_row([("robot_obs",), ("state",)], [field.name for field in fields])
    if known := own or _first_row(conventions.STATES, vectors):
        return known
    observed = [name for name in vectors if not name.startswith(("next", "act", "goal"))]
    for ending in conventions.STATE_NAMES:
        for name in sorted(observed, key=len):
            if re.split("[/.]", name)[-1] == ending:
                return [name]
    return []


def _action(names: Collection[str]) -> list[str]:
    for name in ACTION_NAMES:
        if name in names:
            return [name]
    parts = [name for name in names if re.match(r"actions?[/.]", name)]
    if len(parts) > 1:  # then none of them is the whole action
        return []
    return parts


def _first_row(rows: Iterable[tuple[str, ...]], names: Iterable[str]) -> list[str]:
    """The first row whose names are all present."""
    present = set(names)
    for row in rows:
        if present.issuperset(row):
            return list(row)
    return []


def choice_lines(manifest: Manifest) -> list[str]:
    """What was chosen, as `convert` and `info` print it."""
    space = obs_space_of(manifest)
    found = manifest.choices.get("found", {})
    state = " + ".join(space["state_obs"]) or "none, so windows have no state. --state names one"
    action = " + ".join(space["actions"]) or "none, so windows have no actions. --action names one"
    sentences = listed(manifest.sentence_sets)
    if not manifest.sentence_sets:
        sentences = "none. --sentences names their text"
    elif "sentences" in found:
        sentences += f", from {found['sentences']}"
    lines = [
        f"cameras: {_described_cameras(manifest, space)}",
        f"state: {state}",
        f"action: {action}",
        f"sentences: {sentences}",
    ]
    if "episodes" in found:
        lines.append(f"episodes: {found['episodes']}")
    return lines


def _described_cameras(manifest: Manifest, space: ObsSpace) -> str:
    fields = {field.name: field for field in manifest.fields}
    cameras = [f"{name} ({_channel_order(fields[name], manifest.choices)})" for name in space["rgb_obs"]]
    cameras += [f"{name} (depth)" for name in space["depth_obs"]]
    chosen = {name for names in space.values() for name in names}
    others = [name for name, field in fields.items() if name not in chosen and _is_picture(field)]
    if others:
        return f"{listed(cameras)}; not chosen: {listed(others)}"
    return listed(cameras)


def _channel_order(field: Field, choices: Mapping[str, dict[str, str]]) -> str:
    if _channels(field) == 1:
        return "grey"
    if not is_colour(field):
        return "not colour"
    if field.codec.endswith("_bgr") or field.name in choices.get("found", {}).get("bgr", ()):
        return "BGR in the source, read as RGB"
    return "RGB"


def is_colour(field: Field) -> bool:
    return len(field.shape) == 3 and _channels(field) in (3, 4)


def has_channels_first(shape: tuple[int, ...]) -> bool:
    return bool(height_axis(shape))


def channels_last(frames: np.ndarray) -> np.ndarray:
    """Frames of any image field as (T, H, W, C)."""
    if frames.ndim == 3:
        return frames[..., None]
    if has_channels_first(frames.shape[1:]):
        return np.moveaxis(frames, 1, 3)
    return frames
