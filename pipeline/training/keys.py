"""Which stored fields make each of LeRobot's keys."""

import re
from collections.abc import Iterable, Sequence

from playshards.pipeline.training.mixture_file import Entry
from playshards.shard_tools.errors import ShardError, listed
from playshards.shard_tools.format.field_roles import is_colour, obs_space_of
from playshards.shard_tools.format.split import Split

STATE = "observation.state"
ACTION = "action"
COUNTERS = ("timestamp", "frame_index", "episode_index", "index", "task_index")

KeyedFields = dict[str, list[str]]


def keys_of_lerobot_data(split: Split, features: Iterable[str]) -> KeyedFields:
    """Each feature is its own key, except where `convert` was told the state, the action or the cameras."""
    keyed = {name: [name] for name in features}
    choices = split.manifest.choices
    for flag, key in (("state", STATE), ("action", ACTION)):
        if flag in choices:
            _join(keyed, key, choices[flag])
    if "cameras" in choices:
        for name, field in split.fields.items():
            is_picture = field.codec == "video" or (len(field.shape) == 3 and not field.low_dimensional)
            if (is_picture or name.startswith("observation.image")) and name not in choices["cameras"]:
                keyed.pop(name, None)
    return keyed


def keys_of_other_data(split: Split) -> KeyedFields:
    """The state, the action and the colour cameras that a `WindowDataset` would load."""
    space = obs_space_of(split.manifest)
    keyed = {STATE: space["state_obs"], ACTION: space["actions"]}
    cameras = [name for name in space["rgb_obs"] if is_colour(split.fields[name])]
    for name in cameras:
        keyed[_camera_key(name, cameras)] = [name]
    return keyed


def with_entry_applied(keyed: KeyedFields, entry: Entry, split: Split) -> KeyedFields:
    """The keys after the `state`, `action` and `rename` of a mixture's file."""
    keyed = dict(keyed)
    for key, names in ((STATE, entry.state), (ACTION, entry.action)):
        if names is not None:
            _join(keyed, key, names)

    new_keys = {}
    for old, new in entry.rename.items():
        key = _key_that_answers_to(old, keyed)
        if key not in keyed and old not in split.fields:
            known = listed(dict.fromkeys([*keyed, *split.fields]))
            raise ShardError(f"rename has {old!r}, but {entry.name} has only {known}")
        keyed.setdefault(key, [old])
        new_keys[key] = new

    renamed = {}
    for old, names in keyed.items():
        new = new_keys.get(old, old)
        if not (new and names) or (new in COUNTERS and names[0] not in split.fields):
            continue
        if new in renamed:
            raise ShardError(f"rename gives two features of {entry.name} one name: {new}")
        renamed[new] = names
    return renamed


def usual_keys(keyed: KeyedFields, split: Split) -> dict[str, str]:
    """For a LeRobot dataset with keys of its own, such as openpi's, the key that policies know for each."""
    space = obs_space_of(split.manifest)
    own_keys = {names[0]: key for key, names in keyed.items() if names == [key]}
    usual = {}
    if ACTION not in keyed and len(space["actions"]) == 1 and space["actions"][0] in own_keys:
        usual[space["actions"][0]] = ACTION
    if STATE not in keyed and "state" in own_keys:
        usual["state"] = STATE
    cameras = [name for name in space["rgb_obs"] if name in own_keys and not name.startswith("observation.")]
    for name in cameras:
        if (key := _camera_key(name, cameras)) not in keyed:
            usual[name] = key
    return usual


def _join(keyed: KeyedFields, key: str, names: Sequence[str]) -> None:
    """Makes the state or the action of these fields. Only the state's stay under their LeRobot keys too."""
    for name in names:
        if name not in (STATE, key) and (key == ACTION or name in ("state", "robot_obs")):
            keyed.pop(name, None)
    keyed[key] = list(names)


def _key_that_answers_to(name: str, keyed: KeyedFields) -> str:
    if name in keyed:
        return name
    return next((key for key, names in keyed.items() if names == [name]), name)


def _camera_key(name: str, cameras: list[str]) -> str:
    """Policies know a camera by this prefix."""
    if name.startswith("observation.image"):
        return name
    endings = {camera.rpartition("/")[2] for camera in cameras}
    if len(endings) == len(cameras):
        name = name.rpartition("/")[2]
    return "observation.images." + re.sub(r"\W", "_", name)
