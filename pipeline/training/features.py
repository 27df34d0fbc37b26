"""What each key holds, described as in LeRobot's info.json, for one dataset and for several together."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from playshards.shard_tools.errors import ShardError
from playshards.shard_tools.fields import LOSSLESS
from playshards.shard_tools.format.field_roles import channels_last, obs_space_of
from playshards.shard_tools.format.split import Split

Feature = dict[str, Any]  # "dtype", "shape" and "names", and for a camera perhaps "info"
Size = str | Sequence[int]


def is_camera(feature: Feature) -> bool:
    return feature["dtype"] in ("video", "image")


def is_depth(feature: Feature) -> bool:
    info = {**(feature.get("video_info") or {}), **(feature.get("info") or {})}
    return bool(info.get("is_depth_map") or info.get("video.is_depth_map"))


def is_text(feature: Feature) -> bool:
    return feature["dtype"] in ("string", "language")


def holds_pictures(split: Split, name: str) -> bool:
    """Whether a field that no info.json describes is a camera."""
    space = obs_space_of(split.manifest)
    depths = split.metadata.get("depth") or {}
    return split.field(name).codec != LOSSLESS or name in (*space["rgb_obs"], *space["depth_obs"], *depths)


def camera_feature(split: Split, name: str, declared: Feature, from_lerobot: bool) -> Feature:
    """The files decide the shape, since recorders often declare it wrongly."""
    field = split.field(name)
    feature: Feature = {"dtype": "video"}  # which comes as uint8
    if from_lerobot and field.codec != "video" and not field.lossy:
        feature["dtype"] = "image"
    depths = split.metadata.get("depth") or {}
    if not declared and name in (*depths, *obs_space_of(split.manifest)["depth_obs"]):
        feature["info"] = {**depths.get(name, {}), "is_depth_map": True}
    shape = channels_last(np.empty((0, *field.shape))).shape[1:]
    return {**feature, **declared, "shape": shape, "names": ["height", "width", "channels"]}


def stored_feature(split: Split, name: str, declared: Feature) -> Feature:
    """One field of numbers, in its own shape."""
    field = split.field(name)
    dtype = field.dtype.name
    if field.dtype.kind == "f" or str(declared.get("dtype")).startswith("float"):
        dtype = "float32"
    labels = (split.metadata.get("names") or {}).get(name)
    return {"names": labels, **declared, "dtype": dtype, "shape": field.shape or (1,)}


def joined_feature(split: Split, names: Sequence[str]) -> Feature:
    """A state or an action, whose fields are flattened and put side by side."""
    known_labels = split.metadata.get("names") or {}
    labels = []
    for name in names:
        width = int(np.prod(split.field(name).shape))
        own = known_labels.get(name)
        if not (isinstance(own, list) and len(own) == width):
            own = [f"{name}.{column}" for column in range(width)]
        labels += own
    feature: Feature = {"dtype": "float32", "shape": (len(labels),), "names": labels}
    if len(names) == 1 and names[0] not in known_labels:
        feature["names"] = None
    return feature


def met(known: Feature, feature: Feature, key: str, dataset: str) -> Feature:
    """The feature that holds both. A camera keeps the known size, and a vector takes the greater width."""
    if _kind(known) != _kind(feature):
        raise ShardError(
            f"{key} is {feature['dtype']} {feature['shape']} in {dataset}, but {known['dtype']} "
            f"{known['shape']} before it. Keep them apart with `rename`"
        )
    if is_camera(known):
        return known
    dtype = known["dtype"]
    if feature["dtype"] == "float32":
        dtype = "float32"
    widest = max(known, feature, key=lambda each: each["shape"])
    return {**widest, "dtype": dtype}


def _kind(feature: Feature) -> tuple[Any, ...]:
    """What features must have in common to share a key."""
    if is_camera(feature):
        return "camera", is_depth(feature), feature["shape"][2]
    if is_text(feature):
        return (feature["dtype"],)
    if len(feature["shape"]) == 1:
        return ("vector",)
    return "array", feature["shape"]


def is_of_the_robot(key: str, feature: Feature) -> bool:
    """Whether a policy takes the key for a state or an action, whose scale differs from robot to robot."""
    return feature["dtype"] == "float32" and key.startswith(("observation", "action"))


def column_names(feature: Feature) -> list[str] | None:
    """The names of a vector's columns. LeRobot lists them, or groups them in a dict of lists."""
    names = feature.get("names")
    if isinstance(names, Mapping) and all(isinstance(group, list | tuple) for group in names.values()):
        return [name for group in names.values() for name in group]
    if names:
        return list(names)
    return None


def parse_picture_size(size: Size) -> tuple[int, int]:
    text = size
    if not isinstance(text, str):
        text = "x".join(map(str, np.ravel(size)))
    found = re.fullmatch(r"([1-9]\d{0,3})[xX]([1-9]\d{0,3})", text)
    if not found:
        raise ValueError(f"resize={size!r} must be a height and a width, such as 224x224")
    return int(found[1]), int(found[2])
