"""Fitting `transforms` to a dataset: checking their keys, and giving the normalisers their statistics."""

import copy
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from playshards.pipeline.transforms.actions import RelativeActions
from playshards.pipeline.transforms.base import (
    GROUPS,
    Loaded,
    Transforms,
    action_keys,
    extra_key,
    spoken_for,
    steps_of,
)
from playshards.pipeline.transforms.normalizers import Normalizer, NormalizeVector
from playshards.shard_tools.errors import listed
from playshards.shard_tools.format.split import Split

# The configurations of CALVIN and its descendants list all of these, whatever is stored or loaded.
_CALVIN_FIELDS = {
    *(f"{kind}_{camera}" for kind in ("rgb", "depth", "gen") for camera in ("static", "gripper", "tactile")),
    "robot_obs",
    "scene_obs",
}


def bound_transforms(transforms: Transforms, loaded: Loaded, split: Split) -> Transforms:
    """Check `transforms` against the fields loaded in each group, and give statistics to bare normalisers.

    The result is `transforms` itself unless a normaliser needed them.
    """
    _warn_of_unknown_keys(transforms, loaded, split)
    fitted = {}
    for group, key, fields in _uses(transforms, loaded):
        transform = transforms.get(key)
        if transform is not None and not callable(transform):
            raise TypeError(
                f"transforms[{key!r}] must be callable, not {transform!r}. "
                "Join steps with Compose, and give configurations to build_transforms"
            )
        like_calvin = key in fields and group not in ("actions", "extra")
        if wanting := [step for step in steps_of(transform) if _wants_statistics(step, like_calvin)]:
            own_key = key if group == "actions" else fields[0]
            _check_can_be_fitted(group, own_key, transforms, loaded)
            fitted[own_key] = _with_steps(
                transform, {id(step): _fitted(step, fields, split) for step in wanting}
            )
    return {**transforms, **fitted} if fitted else transforms


def _uses(transforms: Transforms, loaded: Loaded) -> Iterator[tuple[str, str, Sequence[str]]]:
    """Each group, key and fields such that the key's transform is applied to these fields."""
    for group in ("rgb_obs", "depth_obs", "state_obs"):
        yield from ((group, name if name in transforms else group, [name]) for name in loaded[group])
    yield from (("extra", extra_key(transforms, name, loaded), [name]) for name in loaded["extra"])
    if loaded["actions"]:
        yield from (("actions", key, loaded["actions"]) for key in action_keys(transforms, loaded["actions"]))


def _warn_of_unknown_keys(transforms: Transforms, loaded: Loaded, split: Split) -> None:
    useful = [*(name for names in loaded.values() for name in names), *GROUPS, "language"]
    known = {*useful, *split.fields}
    if known & _CALVIN_FIELDS:
        known |= _CALVIN_FIELDS
    if unknown := [repr(key) for key in transforms if key not in known]:
        warnings.warn(
            f"transforms has {listed(unknown)}, which is no field or group, so nothing gets it. "
            f"Use one of: {listed(dict.fromkeys(useful))}",
            stacklevel=4,
        )


def _with_steps(transform: Any, steps: Mapping[int, Normalizer]) -> Any:
    if not isinstance(getattr(transform, "transforms", None), list):
        return steps.get(id(transform), transform)
    changed = copy.copy(transform)
    changed.transforms = [_with_steps(step, steps) for step in transform.transforms]
    return changed


def _wants_statistics(step: Any, like_calvin: bool) -> bool:
    if not isinstance(step, Normalizer) or (like_calvin and isinstance(step, NormalizeVector)):
        return False
    return step.lacks_statistics or step.candidates is not None


def _check_can_be_fitted(group: str, key: str, transforms: Transforms, loaded: Loaded) -> None:
    if group == "actions" and any(
        isinstance(step, RelativeActions) for step in steps_of(transforms.get(group))
    ):
        warnings.warn(
            "the normaliser after RelativeActions takes the statistics of the stored actions, which do not "
            "describe the relative ones: give it arguments",
            stacklevel=4,
        )
    if group == "extra" and spoken_for(key, loaded):
        raise ValueError(f'{key!r} also names something else: give the normaliser under "extra" arguments')


def _fitted(step: Normalizer, fields: Sequence[str], split: Split) -> Normalizer:
    if step.candidates is None and split.manifest.split == "validation":
        warnings.warn(
            f"{step} for {listed(fields)} takes the statistics of the validation split. "
            "To normalise as in training, pass the training dataset's `transforms`",
            stacklevel=5,
        )
    return step.fitted(split.statistics if step.candidates is None else step.candidates, *fields)
