"""What the keys of a dataset's `transforms` mean: which callable a field gets, and with which statistics."""

import copy
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from playshards.pipeline.transforms.normalizers import Normalizer, NormalizeVector
from playshards.pipeline.transforms.values import RelativeActions
from playshards.shard_tools.errors import listed
from playshards.shard_tools.format.split import Split

Transforms = Mapping[str, Callable[[Any], Any]]

GROUPS = ("rgb_obs", "depth_obs", "state_obs", "actions", "extra")

# The configurations of CALVIN and its descendants list all of these, whatever is stored or loaded.
_CALVIN_FIELDS = {
    *(f"{kind}_{camera}" for kind in ("rgb", "depth", "gen") for camera in ("static", "gripper", "tactile")),
    "robot_obs",
    "scene_obs",
}


def transform_for(transforms: Transforms | None, name: str, group: str) -> Callable[[Any], Any] | None:
    """A field's own transform, or else its group's."""
    return transforms.get(name if name in transforms else group) if transforms else None


def action_keys(transforms: Transforms, name: str) -> list[str]:
    """The keys whose transforms an action field gets, in their order."""
    return [key for key in dict.fromkeys(("actions", name)) if transforms.get(key) is not None]


def standing_still(transforms: Transforms, name: str, width: int) -> torch.Tensor:
    """What the normalisers make of a relative action of zero."""
    action = torch.zeros(1)
    for key in action_keys(transforms, name):
        for step in _steps(transforms[key]):
            if isinstance(step, Normalizer):
                action = step.scaled(action.expand(max(len(action), *map(np.size, step.centre_and_scale()))))
    # A later step of the user's may have added or dropped columns.
    return (
        action.expand(width)
        if len(action) == 1
        else torch.nn.functional.pad(action, (0, width - len(action)))
    )


def bound_transforms(transforms: Transforms, loaded: Mapping[str, Sequence[str]], split: Split) -> Transforms:
    """Check `transforms` against the fields loaded in each group, and give statistics to bare normalisers.

    The result is `transforms` itself unless a normaliser needed them.
    """
    _warn_of_unknown_keys(transforms, loaded, split)
    fitted = {}
    for group, names in loaded.items():
        for name in names:
            elsewhere = group == "extra" and any(name in loaded[other] for other in loaded if other != group)
            own = name if name in transforms and not elsewhere else group
            for key in action_keys(transforms, name) if group == "actions" else [own]:
                transform = transforms.get(key)
                if transform is not None and not callable(transform):
                    raise TypeError(
                        f"transforms[{key!r}] must be callable, not {transform!r}. "
                        "Join steps with Compose, and give configurations to build_transforms"
                    )
                like_calvin = key == name and group not in ("actions", "extra")
                if wanting := [step for step in _steps(transform) if _wants_statistics(step, like_calvin)]:
                    if group == "actions":
                        _refuse_after_relative_actions(transforms, name)
                    steps = {id(step): _fitted(step, name, split) for step in wanting}
                    if elsewhere:
                        raise ValueError(
                            f"{wanting[0]} under 'extra' cannot serve {name!r}: give it arguments"
                        )
                    fitted[key if group == "actions" else name] = _with_steps(transform, steps)
    return {**transforms, **fitted} if fitted else transforms


def _warn_of_unknown_keys(transforms: Transforms, loaded: Mapping[str, Sequence[str]], split: Split) -> None:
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


def _steps(transform: Any) -> Iterator[Any]:
    """The steps of our `Compose` or of torchvision's, which CALVIN's data module builds."""
    if isinstance(getattr(transform, "transforms", None), list):
        for step in transform.transforms:
            yield from _steps(step)
    else:
        yield transform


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


def _refuse_after_relative_actions(transforms: Transforms, name: str) -> None:
    if any(isinstance(step, RelativeActions) for step in _steps(transforms.get("actions"))):
        raise ValueError(
            f"the statistics of {name!r} do not describe what RelativeActions makes of it: "
            "give the normaliser its arguments"
        )


def _fitted(step: Normalizer, name: str, split: Split) -> Normalizer:
    if step.candidates is None and split.manifest.split == "validation":
        warnings.warn(
            f"{step} for {name!r} takes the statistics of the validation split. "
            "To normalise as in training, pass the training dataset's `transforms`",
            stacklevel=5,
        )
    return step.fitted(split.statistics if step.candidates is None else step.candidates, name)
