"""Whether the statistics that a LeRobot dataset brings along may serve."""

from functools import reduce
from typing import Any

import numpy as np

from playshards.pipeline.training.cameras import in_unit
from playshards.pipeline.training.features import is_camera, is_depth
from playshards.pipeline.training.keys import COUNTERS
from playshards.pipeline.training.samples import Samples
from playshards.shard_tools.format.statistics import Moments

Stats = dict[str, np.ndarray]  # of one key, by kind

_BASIC_KINDS = ("min", "max", "mean", "std")
_TOLERANCE = 0.02  # of a column's range
_ROUNDING = 1e-3  # of its magnitude: LeRobot takes a variance as the difference of two float32 squares


def declared_statistics(samples: Samples) -> dict[str, Stats]:
    """What LeRobot would load for each key, or what its migration would make of version 2.1's."""
    dataset = samples.data.datasets[0]
    declared = dataset.declared.get("statistics", {})
    found: dict[str, Stats] = {}
    for key, names in dataset.fields.items():
        if len(names) > 1 or names[0] not in declared or key not in samples.data.features:
            continue
        found[key] = {}
        for kind, values in declared[names[0]].items():
            array = _numbers(values)
            if kind != "count" and is_depth(dataset.features[key]):
                array = in_unit(array, dataset.features[key], samples.depth_unit)
            found[key][kind] = array
    return found


def _numbers(values: Any) -> np.ndarray:
    """NaN stands for a null, and for whatever else is no number."""
    try:
        array = np.array(values, ndmin=1)
        if array.dtype.kind in "biuf":
            return array
        return array.astype(float)
    except (TypeError, ValueError):
        return np.array([np.nan])


def why_not_whole(samples: Samples) -> str | None:
    """Why the samples are not all of one LeRobot dataset, as it was recorded. None if they are."""
    data = samples.data
    dataset = data.datasets[0]
    if data.mixed:
        return "several datasets are mixed"
    frames = sum(dataset.episodes[number].length for number in samples.episodes[0])
    if len(samples.episodes[0]) != dataset.total_episodes:
        return "not every episode is trained on"
    if frames != dataset.info.get("total_frames", frames):
        return f"{frames:,} frames are used, and the dataset declares {dataset.info['total_frames']:,}"
    fields = {name for key in data.features for name in dataset.fields.get(key, ())}
    for split in dataset.splits:
        if any(exclusion.field in (None, *fields) for exclusion in split.exclusions):
            return "some frames are excluded"
    if dataset.entry.weights:
        return "the samples have weights"
    if data.rates[0].sampled != data.rates[0].stored:
        return "the samples have another rate"
    return None


def stored_statistics(samples: Samples, key: str) -> Stats:
    """The bounds, mean and deviation that the shards keep of a key's one field, over all its frames."""
    dataset = samples.data.datasets[0]
    name = dataset.fields[key][0]
    if not all(name in split.moments for split in dataset.splits):
        return {}
    total = reduce(Moments.merged, (split.moments[name] for split in dataset.splits))
    return {kind: np.array(values) for kind, values in total.summary().items()}


def may_serve(samples: Samples, key: str, declared: Stats, actual: Stats) -> bool:
    """Whether declared statistics are complete and finite, and near the actual ones if those are known."""
    if key in COUNTERS:
        return True  # nothing is normalised with these
    if not all(kind in declared for kind in _BASIC_KINDS):
        return False
    if not all(np.isfinite(values).all() for values in declared.values()):
        return False
    feature = samples.data.features[key]
    if is_camera(feature):
        is_in_range = declared["max"].max() <= 1 or feature["shape"][2] == 1
        return is_in_range and (declared["std"].max() > 0 or declared["max"].max() == declared["min"].min())
    if not actual:
        return True

    low = actual["min"].ravel()
    high = actual["max"].ravel()
    slack = _TOLERANCE * (high - low) + _ROUNDING * np.maximum(abs(low), abs(high)) + 1e-8
    for kind, values in declared.items():
        values = values.ravel().astype(float)
        if kind == "count":
            continue
        if values.shape != low.shape:
            return len(feature["shape"]) > 1  # of a matrix, LeRobot pools the rows
        if kind in _BASIC_KINDS:
            near = abs(values - actual[kind].ravel()) <= slack
        else:  # quantiles, which LeRobot only estimates
            near = (low - slack <= values) & (values <= high + slack)
        if not near.all():
            return False
    return True
