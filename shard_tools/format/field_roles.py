"""Which fields are the cameras, the state and the action: those the user named, or else the usual ones."""

import re
import warnings
from collections.abc import Collection, Iterable, Mapping

import numpy as np

from playshards.shard_tools.codecs.images import height_axis
from playshards.shard_tools.errors import listed
from playshards.shard_tools.fields import Field
from playshards.shard_tools.format import conventions
from playshards.shard_tools.format.conventions import ACTION_NAMES, EDITION, has_word
from playshards.shard_tools.format.manifest import Manifest

ObsSpace = dict[str, list[str]]

_ACTION = re.compile(r"(rel_)?actions?[/._]")


def obs_space_of(manifest: Manifest, *, warn: bool = True) -> ObsSpace:
    """What a dataset's windows hold unless the user gives an `obs_space`."""
    fields = {field.name: field for field in manifest.fields}
    choices = manifest.choices
    declared = manifest.metadata.get("depth")  # by LeRobot, for its videos of depth
    depths = [name for name, f in fields.items() if f.codec == "video" and name in (declared or ())]
    space, today = (default_obs_space(fields, e, depths) for e in (choices.get("edition", 1), EDITION))
    for flag, group in (("cameras", "rgb_obs"), ("state", "state_obs"), ("action", "actions")):
        if flag in choices:
            named = {group: list(choices[flag])}
            if flag == "cameras":
                depth = [name for name in choices[flag] if "depth" in name.lower() or name in depths]
                named = {group: [name for name in choices[flag] if name not in depth], "depth_obs": depth}
            space = space | named
            today = today | named
    fit = {name for names in today.values() for name in names}
    if warn and (unfit := [name for names in space.values() for name in names if name not in fit]):
        warnings.warn(
            f"an earlier playshards wrote this dataset, so its default inputs still hold {listed(unfit)}, "
            "which a policy should not see. Pass an obs_space, or convert again with --cameras and --state",
            stacklevel=3,
        )
    return space


def action_fields(manifest: Manifest) -> list[str]:
    """The fields that hold an action or a part of one, whether or not windows have them by default."""
    chosen = obs_space_of(manifest, warn=False)["actions"]
    names = [field.name for field in manifest.fields]
    return [name for name in names if name in chosen or conventions.is_action(name) or _ACTION.match(name)]


def default_obs_space(
    fields: Mapping[str, Field], edition: int = EDITION, depths: Collection[str] = ()
) -> ObsSpace:
    """The fields that the conventions choose."""
    inputs = [f for name, f in fields.items() if edition < 2 or not has_word(conventions.NO_INPUT, name)]
    images = [field for field in inputs if len(field.shape) in (2, 3)]
    spelt = str.lower if edition > 1 else str
    depth = [f.name for f in images if "depth" in spelt(f.name) or f.name in depths]
    state = _state([f for f in inputs if edition < 2 or not has_word(conventions.COMMAND, f.name)])
    parts = [name for name in fields if re.match(r"actions?[/.]", name)]
    # Of several parts, none is the whole action.
    actions = [name for name in ACTION_NAMES if name in fields][:1] or parts * (len(parts) == 1)
    if edition > 1:
        state = state or _first_row(conventions.LAST_STATES, fields)
        actions = actions or _first_row(conventions.LAST_ACTIONS, fields)
    cameras = [field.name for field in images if field.name not in depth and _is_camera(field)]
    return {"rgb_obs": cameras, "depth_obs": depth, "state_obs": state, "actions": actions}


def _is_camera(field: Field) -> bool:
    shape = field.shape
    if field.name.startswith("rgb") or (field.dtype == np.uint8 and len(shape) == 3):
        return True
    if not conventions.CAMERA.search(field.name) or conventions.NOT_COLOUR.search(field.name):
        return False
    if len(shape) == 2:
        return field.dtype == np.uint8 and min(shape) > 4  # grey, and no camera's matrix
    return 3 in (shape[0], shape[2]) and sorted(shape)[1] > 4


def _state(fields: list[Field]) -> list[str]:
    vectors = [field.name for field in fields if len(field.shape) <= 1]
    observed = sorted((name for name in vectors if not name.startswith(("next", "act", "goal"))), key=len)
    usual = (n for end in conventions.STATE_NAMES for n in observed if re.split("[/.]", n)[-1] == end)
    own = _first_row([("robot_obs",), ("state",)], [field.name for field in fields])
    return own or _first_row(conventions.STATES, vectors) or list(usual)[:1]


def _first_row(rows: Iterable[tuple[str, ...]], names: Iterable[str]) -> list[str]:
    return next((list(row) for row in rows if set(row) <= set(names)), [])


def choice_lines(manifest: Manifest) -> list[str]:
    """What was chosen, as `convert` and `info` print it."""
    space = obs_space_of(manifest, warn=False)
    choices = manifest.choices
    fields = {field.name: field for field in manifest.fields}
    found = choices.get("found", {})
    cameras = [f"{name} ({_channel_order(fields[name], choices)})" for name in space["rgb_obs"]]
    cameras += [f"{name} (depth)" for name in space["depth_obs"]]
    pictures = [name for name, field in fields.items() if len(field.shape) in (2, 3) and _is_camera(field)]
    passed_over = [name for name in pictures if not any(name in names for names in space.values())]
    sets = [name for name, entry in manifest.annotations.items() if entry.sentences]
    origin = f", from {found['sentences']}" if "sentences" in found else ""
    return [
        f"cameras: {listed(cameras)}" + f"; not chosen: {listed(passed_over)}" * bool(passed_over),
        f"state: {' + '.join(space['state_obs']) or 'none, so windows have no state. --state names one'}",
        f"action: {' + '.join(space['actions']) or 'none, so windows have no actions. --action names one'}",
        f"sentences: {listed(sets) + origin if sets else 'none. --sentences names their text'}",
        *([f"episodes: {found['episodes']}"] if "episodes" in found else []),
    ]


def _channel_order(field: Field, choices: Mapping[str, dict[str, str]]) -> str:
    if not is_colour(field):
        if len(field.shape) == 3 and min(field.shape) > 1:
            return "not colour"
        return "grey"
    swapped = field.codec.endswith("_bgr") or field.name in choices.get("found", {}).get("bgr", ())
    if not swapped:
        return "RGB"
    return "BGR in the source, read as RGB"


def is_colour(field: Field) -> bool:
    return len(field.shape) == 3 and field.shape[0 if has_channels_first(field.shape) else 2] in (3, 4)


def is_relative(action_field: str) -> bool:
    return action_field == "rel_actions"


def has_channels_first(shape: tuple[int, ...]) -> bool:
    return bool(height_axis(shape))


def channels_last(frames: np.ndarray) -> np.ndarray:
    """Frames of any image field as (T, H, W, C)."""
    if frames.ndim == 3:
        return frames[..., None]
    if has_channels_first(frames.shape[1:]):
        return np.moveaxis(frames, 1, 3)
    return frames
