"""Transforms from and to files, as CALVIN-style `{_target_: ..., arguments}`. Nothing is imported by name."""

import json
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

import numpy as np
import yaml

from playshards.pipeline.transforms import actions, color, geometry, normalizers, values
from playshards.pipeline.transforms.base import (
    GROUPS,
    Compose,
    Transforms,
    action_keys,
    steps_of,
    transform_for,
)
from playshards.pipeline.transforms.fitting import warn_if_changed_before
from playshards.pipeline.transforms.normalizers import Normalizer
from playshards.shard_tools import limits
from playshards.shard_tools.errors import ShardError, listed
from playshards.shard_tools.format.conventions import STATISTICS_FILE
from playshards.shard_tools.format.split import Split
from playshards.shard_tools.storage.locations import Location

_KNOWN: dict[str, Callable[..., Any]] = {
    transform.__name__: transform
    for transform in (
        values.ScaleImageTensor,
        normalizers.NormalizeVector,
        normalizers.NormalizeMinMax,
        normalizers.NormalizeQuantiles,
        color.ColorJitter,
        values.Normalize,
        values.AddGaussianNoise,
        values.AddDepthNoise,
        actions.RelativeActions,
        actions.RelativeToState,
        geometry.RandomShiftsAug,
        geometry.RandomCrop,
        geometry.Resize,
        geometry.Letterbox,
    )
}
_NUMBERS = ("mean", "std", "min", "max", "q01", "q99", "shape", "rate", "max_pos", "max_orn", "epsilon")
_OPENPI_EPSILON = 1e-6


def build_transforms(
    config: Mapping[str, Any] | None, datasets_dir: Location | Split | None = None
) -> dict[str, Compose]:
    """The `transforms` of a dataset, from the `train` or `val` section of a CALVIN-style configuration.

    Args:
        config: A list of steps for each field or group. A step is a ready callable, or a mapping with
            `_target_` and arguments. Only the last part of `_target_` counts, and it must name one of ours.
        datasets_dir: The training split. Each entry of its statistics.yaml replaces the field's entry of
            the same kind, or is appended, unless the field has a normaliser of another kind. Normalisers
            that still have no arguments then get the statistics computed at conversion.

    Returns:
        A `Compose` for each key of `config`.

    Raises:
        ValueError: A step is unknown or has bad arguments, or `config` is the whole configuration.
        ShardError: The split's statistics.yaml is malformed or names an unknown transform.

    Example:
        >>> build_transforms({"rgb_obs": [{"_target_": "ScaleImageTensor"}]})
        {'rgb_obs': Compose([ScaleImageTensor()])}
    """
    if config and set(config) <= {"train", "val"}:
        raise ValueError("give one section of the configuration: config['train'] or config['val']")
    split = datasets_dir if datasets_dir is None or isinstance(datasets_dir, Split) else Split(datasets_dir)
    recorded, origin = (_recorded_entries(split), split.store.where(STATISTICS_FILE)) if split else ({}, "")
    built = {}
    for field, entries in (config or {}).items():
        if callable(entries) or isinstance(entries, Mapping | str):
            raise ValueError(f"transforms of {field} must be a list of steps, not {entries!r}")
        steps = [
            entry if callable(entry) else _instance(entry, f"transforms of {field}")
            for entry in entries or ()
        ]
        for entry in recorded.get(field, ()):
            step = _instance(entry, origin, ShardError)
            place = next((n for n, other in enumerate(steps) if type(other) is type(step)), len(steps))
            normalised = isinstance(step, Normalizer) and any(isinstance(s, Normalizer) for s in steps)
            measures = place < len(steps) and getattr(steps[place], "fit", "") == "windows"
            if not measures and (place < len(steps) or not normalised):
                steps[place : place + 1] = [step]
        built[field] = Compose(
            _with_statistics(step, steps[:number], field, split) if split else step
            for number, step in enumerate(steps)
        )
    return built


def save_transforms(transforms: Transforms, path: str | os.PathLike[str]) -> None:
    """Write transforms and their statistics as JSON, for `load_transforms`.

    Args:
        transforms: A dataset's `transforms`, in which the normalisers are fitted.
        path: The file to write.

    Raises:
        TypeError: A step is not one of ours.
        ValueError: A normaliser has not been fitted yet.

    Example:
        >>> save_transforms(dataset.transforms, "transforms.json")
    """

    def entry(step: Any, key: str) -> Any:
        if isinstance(getattr(step, "transforms", None), list):
            return [entry(inner, key) for inner in step.transforms]
        if _KNOWN.get(type(step).__name__) is not type(step):
            raise TypeError(f"{step!r} under {key!r} is not one of our transforms, so it cannot be saved")
        # A group's normaliser is fitted under the name of each of its fields.
        if isinstance(step, Normalizer) and key not in ("state_obs", "extra"):
            step.centre_and_scale()
        given = {field.name: getattr(step, field.name) for field in fields(step) if field.init}
        return {
            "_target_": type(step).__name__,
            **{name: np.asarray(v).tolist() for name, v in given.items()},
        }

    entries = {key: entry(transform, key) for key, transform in transforms.items() if transform is not None}
    Path(path).write_text(json.dumps(entries, indent=1), "utf-8")


def load_transforms(path: str | os.PathLike[str]) -> dict[str, Any]:
    """The transforms that `save_transforms` wrote. They need no dataset.

    Args:
        path: The JSON file.

    Raises:
        ValueError: The file holds something else.

    Example:
        >>> targets = load_transforms("transforms.json")["actions"].inverse(predicted, state)
    """

    def built(entry: Any) -> Any:
        return Compose(map(built, entry)) if isinstance(entry, list) else _instance(entry, str(path))

    try:
        return {key: built(entry) for key, entry in json.loads(Path(path).read_bytes()).items()}
    except (json.JSONDecodeError, AttributeError) as error:
        raise ValueError(f"{path} is not a mapping in JSON: {error}") from None


def save_norm_stats(dataset: Any, path: str | os.PathLike[str]) -> None:
    """Write the statistics of a dataset's state and actions as openpi's `norm_stats.json`.

    Given the file, openpi normalises as the dataset does. Unless a normaliser has openpi's `epsilon`, its
    `std` or `q99` is moved by the difference, and a column that never changes gets a scale of 1.

    Args:
        dataset: A `WindowDataset` with one `NormalizeVector` or `NormalizeQuantiles` for each state field
            and for the actions.
        path: The file to write. Its folders are made.

    Raises:
        ValueError: The dataset lacks such a normaliser, or changes the state's columns with `proprio_state`.

    Example:
        >>> save_norm_stats(dataset, "assets/pi0_aloha/my_data/norm_stats.json")
    """
    transforms, space = dataset.transforms, dataset.observation_space
    if dataset.proprio_state:
        raise ValueError("openpi's statistics describe the whole state: leave out proprio_state")
    states = [_for_openpi(transform_for(transforms, name, "state_obs"), name) for name in space["state_obs"]]
    joined = Compose(transforms[key] for key in action_keys(transforms, space["actions"]))
    found = {
        "state": {
            key: np.hstack([s[key] for s in states]) for key in states[0] if all(key in s for s in states)
        },
        "actions": _for_openpi(joined, "actions"),
    }
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(json.dumps({"norm_stats": found}, indent=2, default=np.ndarray.tolist), "utf-8")


def _for_openpi(transform: Any, name: str) -> dict[str, np.ndarray]:
    found = [step for step in steps_of(transform) if isinstance(step, Normalizer)]
    step = found[0] if len(found) == 1 else None
    if isinstance(step, normalizers.NormalizeVector | normalizers.NormalizeQuantiles):
        centre, scale = step.centre_and_scale()
        scale, measured = np.where(scale, scale, 1), step.measured or {}
        own = {"mean": centre, "std": scale - _OPENPI_EPSILON}
        if isinstance(step, normalizers.NormalizeQuantiles):
            own = {"q01": centre - scale, "q99": centre + scale - _OPENPI_EPSILON}
        own = {key: getattr(step, key) for key in own} if step.epsilon == _OPENPI_EPSILON else own
        if np.ndim((measured | own).get("mean", 0)):
            return {key: np.asarray(values) for key, values in (measured | own).items()}
    raise ValueError(
        f"openpi needs {name} to have one NormalizeVector or NormalizeQuantiles, fitted to the dataset"
    )


def _with_statistics(step: Any, earlier: Sequence[Any], key: str, split: Split) -> Any:
    if not (isinstance(step, Normalizer) and step.lacks_statistics and step.fit == "split"):
        return step
    if key not in GROUPS and key in split.statistics:  # the dataset warns of the others
        warn_if_changed_before(step, earlier)
    step = step.fitted(split.statistics, key) if key in split.statistics else replace(step)
    if key in GROUPS:
        step.candidates = split.statistics
    return step


class _NoAliases(yaml.SafeLoader):
    """Aliases of aliases can describe gigabytes in a few lines, so only lists of numbers may be shared."""

    def compose_node(self, parent: Any, index: Any) -> Any:
        shared = self.check_event(yaml.AliasEvent)
        node = super().compose_node(parent, index)
        if (
            shared
            and isinstance(node, yaml.SequenceNode)
            and any(item.id == "sequence" for item in node.value)
        ):
            raise yaml.YAMLError("an alias stands for nested lists")
        return node


def _recorded_entries(split: Split) -> dict[str, list[Any]]:
    where, content = split.store.where(STATISTICS_FILE), split.side_file(STATISTICS_FILE) or b""
    limits.check_size(len(content), limits.YAML_BYTES, where)
    try:
        found = (yaml.load(content, _NoAliases) or {}).items()
        return {
            field: entries if isinstance(entries, list) else [entries] for field, entries in found if entries
        }
    except (yaml.YAMLError, AttributeError, RecursionError) as error:
        raise ShardError(f"{where} is not a mapping in plain YAML: {error}") from None


def _instance(entry: Any, where: str, fault: type[Exception] = ValueError) -> Any:
    # Forks keep these classes under their own package names, so only the class's name counts.
    target = entry.get("_target_") if isinstance(entry, Mapping) else None
    transform = _KNOWN.get(str(target).rpartition(".")[2])
    if transform is None:
        raise fault(f"{where}: {target!r} is not a known transform. These are: {listed(_KNOWN)}")
    try:
        return transform(
            **{name: _argument(name, value) for name, value in entry.items() if name != "_target_"}
        )
    except (TypeError, ValueError) as error:
        raise fault(f"{where}: {target}: {error}") from None


def _argument(name: str, value: Any) -> Any:
    if name in _NUMBERS and value is not None:
        return np.array(value, dtype=float).tolist()  # PyYAML leaves numbers such as 1e-3 as text
    return list(value) if isinstance(value, Sequence) and not isinstance(value, str) else value
