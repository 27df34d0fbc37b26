"""Transforms from and to files, as CALVIN-style `{_target_: ..., arguments}`. Nothing is imported by name."""

import json
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

import numpy as np
from ruamel.yaml import YAML, MappingNode, SequenceNode, YAMLError

from playshards.pipeline.transforms import actions, color, geometry, normalizers, values
from playshards.pipeline.transforms.base import (
    Compose,
    Transforms,
    action_keys,
    holds_steps,
    steps_of,
    transform_for,
)
from playshards.pipeline.transforms.fitting import with_statistics_of
from playshards.pipeline.transforms.normalizers import (
    NormalizeQuantiles,
    Normalizer,
    NormalizeVector,
    is_unfitted,
)
from playshards.shard_tools import limits
from playshards.shard_tools.errors import ShardError, listed
from playshards.shard_tools.format.conventions import STATISTICS_FILE
from playshards.shard_tools.format.split import Split

_KNOWN: dict[str, Callable[..., Any]] = {
    transform.__name__: transform
    for transform in (
        values.ScaleImageTensor,
        NormalizeVector,
        normalizers.NormalizeMinMax,
        NormalizeQuantiles,
        color.ColorJitter,
        values.Normalize,
        values.AddGaussianNoise,
        values.AddDepthNoise,
        actions.RelativeActions,
        actions.RelativeToState,
        geometry.RandomShiftsAug,
        geometry.RandomCrop,
        geometry.RandomResizedCrop,
        geometry.Resize,
        geometry.Letterbox,
    )
}
_NUMBERS = ("mean", "std", "min", "max", "q01", "q99", "shape", "rate", "max_pos", "max_orn", "epsilon")
_OPENPI_EPSILON = 1e-6
_CALVIN_STATES = ("robot_obs", "scene_obs")
_MOST_YAML_VALUES = 1 << 20


def build_transforms(config: Mapping[str, Any] | None, datasets_dir: Any = None) -> dict[str, Compose]:
    """The `transforms` of a dataset, from the `train` or `val` section of a CALVIN-style configuration.

    Args:
        config: A list of steps for each field or group. A step is a ready callable, or a mapping with
            `_target_` and arguments. Only the last part of `_target_` counts, and it must name one of ours.
        datasets_dir: The training split's folder or, for validation, the training `WindowDataset`.
            Each entry of the split's statistics.yaml replaces the field's step of the same kind, or is
            appended, unless the field has a normaliser of another kind. Normalisers that still have no
            arguments are left for the dataset to fit, or get the statistics of the training dataset.
            Without it, CALVIN's own `NormalizeVector` changes no state, as in CALVIN.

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
    config = config or {}
    if datasets_dir is None:
        return {key: Compose(_configured(key, config[key], like_calvin=True)) for key in config}

    is_dataset = hasattr(datasets_dir, "batch_spec")
    if is_dataset:
        split = datasets_dir.split
    elif isinstance(datasets_dir, Split):
        split = datasets_dir
    else:
        split = Split(datasets_dir)
    recorded = _recorded_entries(split)

    built = {}
    for key in config:
        steps = _configured(key, config[key], like_calvin=False)
        for entry in recorded.get(key, ()):
            _add_recorded(steps, _instance(entry, split.store.where(STATISTICS_FILE), ShardError))
        built[key] = Compose(map(_always_fitted, steps))
    if is_dataset:
        return with_statistics_of(datasets_dir, built)
    return built


def _configured(key: str, entries: Any, like_calvin: bool) -> list[Any]:
    """The steps that a configuration lists under one key."""
    if callable(entries) or isinstance(entries, Mapping | str):
        raise ValueError(f"transforms of {key} must be a list of steps, not {entries!r}")
    steps = []
    for entry in entries or ():
        if callable(entry):
            steps.append(entry)
            continue
        step = _instance(entry, f"transforms of {key}")
        is_calvins = "." in entry["_target_"] and not entry["_target_"].startswith("playshards.")
        if like_calvin and is_calvins and key in _CALVIN_STATES:
            step = normalizers.as_in_calvin(step)
        steps.append(step)
    return steps


def _add_recorded(steps: list[Any], recorded: Any) -> None:
    """Put a step from statistics.yaml in place of the first of its kind, or else at the end."""
    for place, step in enumerate(steps):
        if type(step) is type(recorded):
            if not getattr(step, "fit", None):
                steps[place] = recorded
            return
    normalised = any(isinstance(step, Normalizer) for step in steps)
    if not (normalised and isinstance(recorded, Normalizer)):
        steps.append(recorded)


def _always_fitted(step: Any) -> Any:
    """Even CALVIN's drop-in is to fit a normaliser that was given a split to get statistics from."""
    if is_unfitted(step):
        return replace(step, fit="windows")
    return step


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
    entries = {key: _entry(transform, key) for key, transform in transforms.items() if transform is not None}
    Path(path).write_text(json.dumps(entries, indent=1), "utf-8")


def _entry(step: Any, key: str) -> Any:
    """A step as plain data, and a `Compose` as a list of those."""
    if holds_steps(step):
        return [_entry(inner, key) for inner in step.transforms]
    kind = type(step).__name__
    if _KNOWN.get(kind) is not type(step):
        raise TypeError(f"{step!r} under {key!r} is not one of our transforms, so it cannot be saved")
    if is_unfitted(step):
        raise ValueError(f"{kind} under {key!r} has no statistics yet: save the fitted `dataset.transforms`")
    entry = {"_target_": kind}
    for field in fields(step):
        if field.init and field.name != "fit":
            entry[field.name] = np.asarray(getattr(step, field.name)).tolist()
    return entry


def load_transforms(path: str | os.PathLike[str]) -> dict[str, Any]:
    """The transforms that `save_transforms` wrote. They need no dataset.

    Args:
        path: The JSON file.

    Raises:
        ValueError: The file holds something else.

    Example:
        >>> targets = load_transforms("transforms.json")["actions"].inverse(predicted, state)
    """
    try:
        entries = json.loads(Path(path).read_bytes())
    except json.JSONDecodeError as error:
        raise ValueError(f"{path} is not JSON: {error}") from None
    if not isinstance(entries, dict):
        raise ValueError(f"{path} is not a mapping of transforms")
    return {key: _saved(entry, str(path)) for key, entry in entries.items()}


def _saved(entry: Any, where: str) -> Any:
    if isinstance(entry, list):
        return Compose(_saved(inner, where) for inner in entry)
    if isinstance(entry, dict):
        entry.pop("fit", None)  # some files say how their statistics were found
    return _instance(entry, where)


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
    if dataset.proprio_state:
        raise ValueError("openpi's statistics describe the whole state: leave out proprio_state")
    transforms = dataset.transforms
    space = dataset.observation_space
    by_field = [
        _for_openpi(transform_for(transforms, name, "state_obs"), name) for name in space["state_obs"]
    ]
    kinds = [kind for kind in by_field[0] if all(kind in own for own in by_field)]
    state = {kind: np.hstack([own[kind] for own in by_field]) for kind in kinds}
    of_actions = Compose(transforms[key] for key in action_keys(transforms, space["actions"]))

    content = {"norm_stats": {"state": state, "actions": _for_openpi(of_actions, "actions")}}
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(json.dumps(content, indent=2, default=np.ndarray.tolist), "utf-8")


def _for_openpi(transform: Any, name: str) -> dict[str, np.ndarray]:
    """The statistics with which openpi's formulas give what this transform's normaliser does."""
    refusal = f"openpi needs {name} to have one NormalizeVector or NormalizeQuantiles, fitted to the dataset"
    found = [step for step in steps_of(transform) if isinstance(step, Normalizer)]
    if len(found) != 1 or not isinstance(found[0], NormalizeVector | NormalizeQuantiles):
        raise ValueError(refusal)
    step = found[0]
    centre, scale = step.centre_and_scale()
    scale = np.where(scale, scale, 1)
    if step.epsilon == _OPENPI_EPSILON:
        own = {kind: getattr(step, kind) for kind in step.STATISTICS}
    elif isinstance(step, NormalizeQuantiles):
        own = {"q01": centre - scale, "q99": centre + scale - _OPENPI_EPSILON}
    else:
        own = {"mean": centre, "std": scale - _OPENPI_EPSILON}
    statistics = (step.measured or {}) | own
    if not np.ndim(statistics.get("mean", 0)):  # openpi wants a mean for each column, even beside quantiles
        raise ValueError(refusal)
    return {kind: np.asarray(numbers) for kind, numbers in statistics.items()}


def _recorded_entries(split: Split) -> dict[str, list[Any]]:
    """The steps that the split's statistics.yaml lists for each field."""
    where = split.store.where(STATISTICS_FILE)
    content = split.side_file(STATISTICS_FILE) or b""
    limits.check_size(len(content), limits.YAML_BYTES, where)
    try:
        _check_aliases(YAML(typ="safe", pure=True).compose(content), where)
        found = YAML(typ="safe", pure=True).load(content) or {}
    except (YAMLError, RecursionError) as error:
        raise ShardError(f"{where} is not plain YAML: {error}") from None
    if not isinstance(found, dict):
        raise ShardError(f"{where} is not a mapping of fields")
    recorded = {}
    for field, entries in found.items():
        if isinstance(entries, list):
            recorded[field] = entries
        elif entries:
            recorded[field] = [entries]
    return recorded


def _check_aliases(root: Any, where: str) -> None:
    """Aliases of aliases can describe gigabytes in a few lines."""
    nodes = [root]
    for node in nodes:
        if isinstance(node, SequenceNode):
            nodes += node.value
        elif isinstance(node, MappingNode):
            nodes += [inner for pair in node.value for inner in pair]
        if len(nodes) > _MOST_YAML_VALUES:
            raise ShardError(f"{where} describes more than {_MOST_YAML_VALUES:,} values")


def _instance(entry: Any, where: str, fault: type[Exception] = ValueError) -> Any:
    """The step that `{_target_: ..., arguments}` describes."""
    target = entry.get("_target_") if isinstance(entry, Mapping) else None
    # Forks keep these classes under their own package names, so only the class's name counts.
    transform = _KNOWN.get(str(target).rpartition(".")[2])
    if transform is None:
        raise fault(f"{where}: {target!r} is not a known transform. These are: {listed(_KNOWN)}")
    try:
        arguments = {name: _argument(name, value) for name, value in entry.items() if name != "_target_"}
        return transform(**arguments)
    except (TypeError, ValueError) as error:
        raise fault(f"{where}: {target}: {error}") from None


def _argument(name: str, value: Any) -> Any:
    """A configuration's value, in plain lists and numbers."""
    if name in _NUMBERS and value is not None:
        return np.array(value, dtype=float).tolist()  # a user's YAML 1.1 loader leaves 1e-3 as text
    if isinstance(value, Sequence) and not isinstance(value, str):
        return list(value)
    return value
