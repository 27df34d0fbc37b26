"""What shards keep of a LeRobot dataset's meta folder, so that they train as the folder does."""

import json
from collections import defaultdict
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

import numpy as np

from playshards.shard_tools import limits
from playshards.shard_tools.errors import ShardError
from playshards.shard_tools.sources.browser import Browser, find_file, read_json
from playshards.shard_tools.sources.lerobot.description import Description
from playshards.shard_tools.sources.tree import reading

_STATISTICS = "meta/stats.json"
_EPISODE_STATISTICS = "meta/episodes_stats.jsonl"  # version 2.1 has these in their place
_OUR_FILE = "meta/playshards.json"  # an export's; LeRobot drops what it does not know from info.json
_MOST_NUMBERS = limits.MANIFEST_VALUES // 10  # of the statistics, which must leave the manifest room


def metadata_of(
    browser: Browser,
    root: str,
    description: Description,
    videos: Mapping[str, Any],
    note: Callable[[str], None],
) -> dict[str, Any]:
    """A split's metadata. `videos` has what was found in each camera's files."""
    cameras = {*description.features_of("image"), *description.cameras}
    vectors = {name: feature for name, feature in description.features.items() if name not in cameras}
    metadata = {
        "fps": description.fps,
        "names": {name: _flat(feature["names"]) for name, feature in vectors.items() if feature.get("names")},
        "robot_type": description.info.get("robot_type"),
    }
    if isinstance(description.info["fps"], int):
        metadata["fps"] = description.info["fps"]
    depth = {name: description.depth_settings(name) for name in sorted(cameras)}
    if depth := {name: settings for name, settings in depth.items() if settings is not None}:
        metadata["depth"] = depth
    if relative := _relative_actions(browser, root, description):
        metadata["relative_actions"] = relative
    try:
        statistics = _statistics(browser, root, description)
    except ShardError as error:
        note(f"{error}; so the dataset's own statistics are not kept")
        statistics = {}
    declared = {"info": description.info, "statistics": statistics, "videos": videos}
    # NaN is no JSON, and would make a manifest unequal to itself.
    metadata["lerobot"] = json.loads(json.dumps(declared), parse_constant=lambda _: None)
    return metadata


def declared_dtypes(description: Description) -> dict[str, np.dtype]:
    """Of the features that are numbers."""
    dtypes = {}
    for name, feature in description.features.items():
        with suppress(KeyError, TypeError):
            dtypes[name] = np.dtype(np.sctypeDict[feature["dtype"]])
    return {name: dtype for name, dtype in dtypes.items() if dtype.kind in "biuf"}


def _relative_actions(browser: Browser, root: str, description: Description) -> dict[str, bool]:
    if not find_file(browser, root + _OUR_FILE):
        return {}
    description.files.append(root + _OUR_FILE)
    with reading(browser.tree.where(root + _OUR_FILE)):
        stated = read_json(browser, root + _OUR_FILE).get("relative_actions", {})
        if not all(isinstance(value, bool) for value in stated.values()):
            raise ValueError("relative_actions must give true or false for each feature that it names")
    return stated


def _statistics(browser: Browser, root: str, description: Description) -> dict[str, dict[str, Any]]:
    """What LeRobot would load, or what its migration would make of version 2.1's."""
    by_episode = find_file(browser, root + _EPISODE_STATISTICS)
    member = find_file(browser, root + _STATISTICS)
    if by_episode and description.version == "v2.1":
        member = by_episode
    if not member:
        return {}
    where = browser.tree.where(member.name)
    content = browser.tree.read_metadata(member)
    with reading(where):
        found = _pooled(content.splitlines()) if member is by_episode else json.loads(content)
        arrays = {
            name: {kind: np.array(values) for kind, values in own.items()}
            for name, own in found.items()
            if name in description.features
        }
        count = sum(array.size for own in arrays.values() for array in own.values())
        limits.check_count(count, _MOST_NUMBERS, "numbers", where)
    description.files.append(member.name)
    return {name: {kind: array.tolist() for kind, array in own.items()} for name, own in arrays.items()}


def _pooled(lines: list[bytes]) -> dict[str, dict[str, np.ndarray]]:
    """The statistics of all episodes together, from a line of JSON for each."""
    columns: dict[str, dict[str, list[Any]]] = defaultdict(lambda: defaultdict(list))
    for line in filter(bytes.strip, lines):
        for name, own in json.loads(line)["stats"].items():
            for kind in ("min", "max", "mean", "std", "count"):
                columns[name][kind].append(np.array(own[kind]))
    pooled = {}
    for name, kinds in columns.items():
        means = np.array(kinds["mean"])
        counts = np.array(kinds["count"])
        with np.errstate(all="ignore"):
            mean = np.average(means, 0, counts.ravel())
            variance = np.average(np.square(kinds["std"]) + (means - mean) ** 2, 0, counts.ravel())
        pooled[name] = {
            "min": np.min(kinds["min"], 0),
            "max": np.max(kinds["max"], 0),
            "mean": mean,
            "std": np.sqrt(variance),
            "count": counts.sum(0),
        }
    return pooled


def _flat(names: Any) -> list[Any]:
    """Joint names come as a list, a list in a list, or lists by group such as {"motors": [...]}."""
    if isinstance(names, dict):
        if all(isinstance(place, int) for place in names.values()):
            return sorted(names, key=names.__getitem__)
        names = list(names.values())
    if not isinstance(names, list):
        return [names]
    return [name for part in names for name in _flat(part)]
