"""Transforms from CALVIN-style lists of `{_target_: ..., arguments}`. Nothing is ever imported by name."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import yaml

from playshards.pipeline.transforms import actions, color, geometry, normalizers, values
from playshards.pipeline.transforms.base import GROUPS, Compose
from playshards.pipeline.transforms.normalizers import Normalizer
from playshards.shard_tools import limits
from playshards.shard_tools.errors import ShardError, listed
from playshards.shard_tools.format.calvin_names import STATISTICS_FILE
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
        geometry.RandomShiftsAug,
        geometry.RandomCrop,
        geometry.Resize,
        geometry.Letterbox,
    )
}
_NUMBERS = ("mean", "std", "min", "max", "q01", "q99", "shape", "rate", "max_pos", "max_orn")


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
            if place < len(steps) or not normalised:
                steps[place : place + 1] = [step]
        built[field] = Compose(_with_statistics(step, field, split) if split else step for step in steps)
    return built


def _with_statistics(step: Any, key: str, split: Split) -> Any:
    if not (isinstance(step, Normalizer) and step.lacks_statistics):
        return step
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
    if name in _NUMBERS:
        return np.array(value, dtype=float).tolist()  # PyYAML leaves numbers such as 1e-3 as text
    return list(value) if isinstance(value, Sequence) and not isinstance(value, str) else value
