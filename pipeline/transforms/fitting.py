"""Fitting `transforms` to a dataset: checking their keys, and giving the normalisers their statistics."""

import copy
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from playshards.pipeline.transforms.actions import RelativeToState
from playshards.pipeline.transforms.base import (
    GROUPS,
    Compose,
    FixedTransform,
    Loaded,
    Transform,
    Transforms,
    action_keys,
    extra_key,
    runs_on_batches,
    spoken_for,
    steps_of,
)
from playshards.pipeline.transforms.normalizers import NormalizeMinMax, Normalizer, NormalizeVector
from playshards.pipeline.transforms.window_statistics import WindowSample
from playshards.pipeline.windows.spec import WindowSpec
from playshards.shard_tools.errors import listed
from playshards.shard_tools.format.field_roles import obs_space_of
from playshards.shard_tools.format.split import Split

# The configurations of CALVIN and its descendants list all of these, whatever is stored or loaded.
_CALVIN_FIELDS = {
    *(f"{kind}_{camera}" for kind in ("rgb", "depth", "gen") for camera in ("static", "gripper", "tactile")),
    "robot_obs",
    "scene_obs",
}
_MOST_COLUMNS = 1024


def bound_transforms(transforms: Transforms, loaded: Loaded, split: Split) -> Transforms:
    """Check `transforms` against the fields loaded in each group, and fill in what the split knows.

    That is the stored statistics for bare normalisers, and the numbers of named joints. The result is
    `transforms` itself unless a step needed them.
    """
    _warn_of_unknown_keys(transforms, loaded, split)
    bound = {}
    for group, key, fields in _uses(transforms, loaded):
        transform = transforms.get(key)
        if transform is not None and not callable(transform):
            raise TypeError(
                f"transforms[{key!r}] must be callable, not {transform!r}. "
                "Join steps with Compose, and give configurations to build_transforms"
            )
        like_calvin = key in fields and group not in ("actions", "extra")
        steps, changed = _earlier_steps(transforms, group, key), False
        first = len(steps)
        for given in steps_of(transform):
            step = given
            if isinstance(step, RelativeToState):
                step = _resolved(step, steps, group, loaded, split)
            elif _wants_statistics(step, like_calvin):
                _check_key(group, fields[0], loaded)
                warn_if_changed_before(step, steps)
                step = _fitted(step, fields, split)
            changed |= step is not given
            steps.append(step)
        if changed:
            bound[key if group == "actions" else fields[0]] = _with_steps(transform, iter(steps[first:]))
    return {**transforms, **bound} if bound else transforms


def fitted_to_windows(
    transforms: Transforms, spec: WindowSpec, split: Split, weights: np.ndarray | None
) -> Transforms:
    """Give statistics to the normalisers with `fit="windows"`. Without any, the result is `transforms`."""
    if not any(map(_fits_windows, steps_of(Compose(filter(callable, transforms.values()))))):
        return transforms
    fitted, outputs, sample = dict(transforms), spec.outputs, WindowSample(spec, split, weights)
    loaded, state = outputs.names, _state_fields(outputs.names, split)
    for group, key, fields in _uses(transforms, loaded):
        if not any(map(_fits_windows, steps_of(transforms.get(key)))):
            continue
        _check_key(group, fields[0], loaded)
        if spec.validation:
            _warn_of_validation(f'fit="windows" for {listed(fields)}')
        own = {"state_obs": outputs.state, "actions": outputs.actions, "extra": outputs.extra}.get(group)
        if own is None:
            raise ValueError(f'fit="windows" needs a vector, unlike the camera {fields[0]!r}')
        layout = outputs.layouts[next(output.layout for output in own if output.field == fields[0])]
        paired = group == "actions" and not runs_on_batches(transforms.get("actions") or Compose([]))
        pose = (["robot_obs"] if "robot_obs" in split.fields else state) if paired else None
        steps = _earlier_steps(fitted, group, key)
        first = len(steps)
        for step in steps_of(transforms[key]):
            if _fits_windows(step):
                # A callable gets each frame once, in time order, which must then be the chunk's order.
                rising = not layout.goals and (np.diff(np.array([-1, *layout.entries])) > 0).all()
                plain = rising or runs_on_batches(transforms[key])
                if step.per_step and not (plain and len(layout.shape) == 1):
                    raise ValueError(
                        f"per_step needs one list of offsets for {listed(fields)}, not a grid. "
                        "Beside a callable of your own, they must rise and not be negative"
                    )
                found = sample.measure(
                    fields,
                    layout,
                    Compose(steps),
                    state=state,
                    paired_with=pose if steps else None,
                    per_step=step.per_step,
                    extremes=isinstance(step, NormalizeMinMax),
                )
                step = step.having({name: values.tolist() for name, values in found.items()})
            steps.append(step)
        own_key = key if group == "actions" else fields[0]
        fitted[own_key] = _with_steps(transforms[key], iter(steps[first:]))
        if len(loaded[group]) == 1:  # the group's key then means just this field
            fitted[key] = fitted[own_key]
    return fitted


def fitted_like(transforms: Transforms, training: Transforms) -> Transforms:
    """Validation's transforms, with the normalisers of training in place of those with `fit="windows"`."""

    def like(given: Any, trained: Any) -> Any:
        normalizers = (step for step in steps_of(trained) if isinstance(step, Normalizer))
        pairs = ((s, next(normalizers, s) if isinstance(s, Normalizer) else s) for s in steps_of(given))
        return _with_steps(given, (other if _fits_windows(own) else own for own, other in pairs))

    return {key: like(given, training.get(key)) for key, given in transforms.items()}


def warn_if_changed_before(normalizer: Normalizer, earlier: Sequence[Any]) -> None:
    """For one that takes the stored statistics. Noise leaves those about right."""
    for step in earlier:
        if isinstance(step, FixedTransform | RelativeToState) or not isinstance(step, Transform):
            warnings.warn(
                f"{type(normalizer).__name__} takes the statistics of the stored values, but comes after "
                f'{step!r}, which changes them: give it fit="windows", or arguments',
                stacklevel=4,
            )
            return


def _earlier_steps(transforms: Transforms, group: str, key: str) -> list[Any]:
    """The transform under the action field's own name follows the one under "actions"."""
    follows = group == "actions" and key != "actions" and transforms.get("actions") is not None
    return list(steps_of(transforms["actions"])) if follows else []


def _state_fields(loaded: Loaded, split: Split) -> Sequence[str]:
    return loaded["state_obs"] or obs_space_of(split.manifest, warn=False)["state_obs"]


def _resolved(step: RelativeToState, earlier: Sequence[Any], group: str, loaded: Loaded, split: Split) -> Any:
    if group != "actions" or any(isinstance(other, Normalizer) for other in earlier):
        raise ValueError('RelativeToState belongs under "actions", before any normaliser')
    if not (state := _state_fields(loaded, split)):
        raise ValueError('RelativeToState needs a state: list its fields under obs_space["state_obs"]')

    def names(fields: Sequence[str]) -> Iterator[str | None]:
        for name in fields:
            known = split.metadata.get("names", {}).get(name, ())
            width = int(np.prod(split.field(name).shape))
            yield from known if len(known) == width else [None] * width

    added = [] if runs_on_batches(Compose(earlier)) else [None] * _MOST_COLUMNS  # by a callable of the user's
    resolved = step.resolved([*names(loaded["actions"]), *added], list(names(state)))
    return step if resolved == step else resolved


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


def _with_steps(transform: Any, steps: Iterator[Any]) -> Any:
    """A copy in which these stand in place of `steps_of(transform)`."""
    if not isinstance(getattr(transform, "transforms", None), list):
        return next(steps)
    changed = copy.copy(transform)
    changed.transforms = [_with_steps(step, steps) for step in transform.transforms]
    return changed


def _fits_windows(step: Any) -> bool:
    return isinstance(step, Normalizer) and step.fit == "windows"


def _wants_statistics(step: Any, like_calvin: bool) -> bool:
    if not isinstance(step, Normalizer) or (like_calvin and isinstance(step, NormalizeVector)):
        return False
    return step.fit == "split" and (step.lacks_statistics or step.candidates is not None)


def _check_key(group: str, name: str, loaded: Loaded) -> None:
    if group == "extra" and spoken_for(name, loaded):
        raise ValueError(f'{name!r} also names something else: give the normaliser under "extra" arguments')


def _warn_of_validation(what: str) -> None:
    warnings.warn(
        f"{what} takes the statistics of the validation split. "
        "To normalise as in training, pass the training dataset's `transforms`",
        stacklevel=5,
    )


def _fitted(step: Normalizer, fields: Sequence[str], split: Split) -> Normalizer:
    if step.candidates is None and split.manifest.split == "validation":
        _warn_of_validation(f"{step} for {listed(fields)}")
    return step.fitted(split.statistics if step.candidates is None else step.candidates, *fields)
