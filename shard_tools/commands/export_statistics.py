"""The statistics of an export's features, in the shapes that LeRobot's own writer gives them.

LeRobot opens all tables of episodes as one, so an episode that it records later must find its columns here.
"""

from typing import Any

import numpy as np

from playshards.shard_tools import ranges
from playshards.shard_tools.commands.export_contents import Feature
from playshards.shard_tools.format.feature_statistics import (
    feature_statistics,
    sampled_frames,
    sampled_pixels,
)
from playshards.shard_tools.format.split import Split

Statistics = dict[str, list[Any]]  # "min", "mean", "q01" and so on

_OF_CHANNELS = (-1, 1, 1)  # the shape of a camera's statistics


def of_rows(rows: np.ndarray, frames: int, shape: tuple[int, ...] = (-1,)) -> Statistics:
    """The statistics of each column of a sample that stands for this many frames."""
    with np.errstate(invalid="ignore"):  # the summary names the features that hold NaN or infinity
        found = feature_statistics([rows], [1])
    return {name: values.reshape(shape).tolist() for name, values in found.items()} | {"count": [frames]}


def of_feature(
    split: Split, feature: Feature, spans: np.ndarray, origins: list[int], pictures: int
) -> Statistics:
    """Over the valid steps of these parts of the episodes `origins`. Only some `pictures` are looked at."""
    valid = spans.copy()
    for name in feature.names:
        valid[:, 1] = np.minimum(valid[:, 1], split.last_valid(name)[origins])
    valid = valid[ranges.lengths(valid) > 0]
    if not len(valid):  # only a placeholder, but the column must not be empty
        if feature.is_camera:
            return of_rows(np.zeros((1, 1)), 0, _OF_CHANNELS)
        return of_rows(np.zeros((1, feature.entry["shape"][-1])), 0)
    frames = int(ranges.lengths(valid).sum())
    if len(feature.entry["shape"]) == 1:
        return of_rows(sampled_frames(split, feature.names, valid), frames)

    ids = ranges.frame_ids(valid)[np.linspace(0, frames - 1, pictures, dtype=int)]
    if not feature.is_camera:  # LeRobot takes the last axis of an array for its columns
        return of_rows(split.read(feature.names[0], ids).reshape(-1, feature.entry["shape"][-1]), frames)
    pixels = sampled_pixels(split, feature.names[0], np.c_[ids, ids]).astype(np.float64)
    if not feature.is_depth:
        black, white = split.meaning.pixel_range(feature.names[0])
        pixels = ((pixels - black) / (white - black)).clip(0, 1)
    return of_rows(pixels, frames, _OF_CHANNELS)


def typed_as_declared(split: Split, key: str, found: Statistics) -> Statistics:
    """Some versions of LeRobot give bounds as whole numbers or booleans, and it merges only equal types."""
    declared = split.metadata.get("lerobot", {}).get("statistics", {}).get(key, {})
    for bound in ("min", "max"):
        dtype = np.array(declared.get(bound, 0.0)).dtype
        values = np.array(found[bound])
        if dtype.kind in "bi" and key in split.fields and split.fields[key].dtype.kind in "biu":
            found = found | {bound: values.astype(dtype).tolist()}
    return found
