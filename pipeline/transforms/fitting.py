"""Fitting `transforms` to a dataset: checking their keys, and giving the normalisers their statistics."""

import copy
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from playshards.pipeline.transforms.actions import RelativeToState
from playshards.pipeline.transforms.base import (
    GROUPS,
    Compose,
    Loaded,
    Transforms,
    action_keys,
    as_frames,
    extra_key,
    holds_steps,
    runs_on_batches,
    spoken_for,
    steps_of,
)
from playshards.pipeline.transforms.columns import column_names
from playshards.pipeline.transforms.normalizers import Normalizer, as_in_calvin, is_unfitted
from playshards.pipeline.transforms.window_statistics import pooled, resolved
from playshards.pipeline.transforms.window_values import DrawnWindows, Vector
from playshards.pipeline.windows.spec import WindowSpec
from playshards.shard_tools.errors import listed
from playshards.shard_tools.format.split import Split

# The configurations of CALVIN and its descendants list all of these, whatever is stored or loaded.
_CALVIN_FIELDS = {
    *("rgb_static", "rgb_gripper", "rgb_tactile"),
    *("depth_static", "depth_gripper", "depth_tactile"),
    *("gen_static", "gen_gripper", "gen_tactile"),
    *("robot_obs", "scene_obs"),
}


@dataclass
class Chain:
    """All the steps that one field goes through, or the joined fields of the action."""

    group: str
    fields: Sequence[str]
    keys: list[str]  # those of `transforms` that the steps come from
    steps: list[Any]

    @property
    def name(self) -> tuple[str, str]:
        return self.group, self.fields[0]

    def first_unfitted(self) -> int | None:
        return next((place for place, step in enumerate(self.steps) if is_unfitted(step)), None)


class Fitting:
    """One dataset's transforms, taken apart into chains whose steps can be replaced.

    Attributes:
        share: The dataset's share of the draws, among those that are fitted together.
        labels: By a chain's name, the labels of its columns. Columns with equal labels share statistics.
    """

    def __init__(self, transforms: Transforms, windows: DrawnWindows) -> None:
        self._transforms = transforms
        self.windows = windows
        self.chains = list(_chains(transforms, windows.loaded))
        self.share = 1.0
        self.labels: dict[tuple[str, str], Sequence[Hashable]] = {}

    @classmethod
    def of(cls, dataset: Any) -> "Fitting":
        return cls(dataset.transforms, DrawnWindows.of(dataset))

    @classmethod
    def undone(cls, dataset: Any) -> "Fitting":
        """A dataset's transforms, without the statistics that it has measured itself."""
        fitting = cls.of(dataset)
        given = {
            chain.name: chain for chain in _chains(dataset.given_transforms or {}, fitting.windows.loaded)
        }
        for chain in fitting.chains:
            for place, (step, fitted) in enumerate(zip(given[chain.name].steps, chain.steps)):
                if is_unfitted(step) and getattr(fitted, "measured", None):
                    chain.steps[place] = step
        return fitting

    def vector(self, chain: Chain, step_count: int) -> Vector:
        """The chain's values after its first so many steps."""
        before = chain.steps[:step_count]
        paired = chain.keys[:1] == ["actions"] and not runs_on_batches(self._transforms["actions"])
        if paired and not runs_on_batches(Compose(before)):
            paired_count = len(list(steps_of(self._transforms["actions"])))
            before.insert(paired_count, as_frames)  # the steps under the field's own name get a tensor
        width = len(column_names(self.windows.split, chain.fields))
        labels = self.labels.get(chain.name) or [(chain.name, column) for column in range(width)]
        outputs = self.windows.outputs(chain.group, chain.fields)
        return Vector(self.windows, outputs, Compose(before), labels, self.share, paired)

    def works_on_batches(self, chain: Chain) -> bool:
        return all(runs_on_batches(self._transforms[key]) for key in chain.keys)

    def transforms(self) -> Any:
        """The chains, put together again. If no step was replaced, that is the mapping that was given."""
        changed: dict[str, Any] = {}
        for chain in self.chains:
            steps = iter(chain.steps)
            for key in chain.keys:
                given = self._transforms[key]
                transform = _with_steps(given, steps)
                if any(new is not old for new, old in zip(steps_of(transform), steps_of(given))):
                    changed |= dict.fromkeys(self._keys_for(chain, key), transform)
        transforms = {**self._transforms, **changed}

        # What no loaded field goes through was never fitted, and could be neither used nor saved.
        used = {key for chain in _chains(transforms, self.windows.loaded) for key in chain.keys}
        idle = [
            key for key in transforms if key not in used and any(map(is_unfitted, steps_of(transforms[key])))
        ]
        for key in idle:
            del transforms[key]
        if not changed and not idle:
            return self._transforms
        return transforms

    def _keys_for(self, chain: Chain, key: str) -> list[str]:
        """Each field of a group has its own statistics, so a fitted transform goes under the field's name."""
        loaded = self.windows.loaded
        if chain.group == "actions":
            return [key]
        field = chain.fields[0]
        if field in loaded["actions"] or (chain.group == "extra" and spoken_for(field, loaded)):
            raise ValueError(
                f"{field!r} also names something else: give the normaliser under {key!r} arguments"
            )
        if len(loaded[chain.group]) == 1:
            return [field, key]
        return [field]


def fitted_transforms(
    transforms: Transforms,
    spec: WindowSpec,
    split: Split,
    weights: np.ndarray | None,
    *,
    held_out: bool = False,
    like_calvin: bool = False,
) -> Any:
    """Check `transforms`, and give them the numbers of named joints and the statistics of these windows.

    Args:
        weights: The weight of each window, or None.
        held_out: The windows are not trained on, so a normaliser must come with its statistics.
        like_calvin: A bare `NormalizeVector` under a state field's own name changes nothing, as CALVIN's.

    Returns:
        `transforms` itself if no step needed anything, and otherwise a copy.
    """
    if not transforms:
        return transforms
    _check_entries(transforms, spec.outputs.names, split)
    fitting = Fitting(transforms, DrawnWindows(spec, split, weights))
    for chain in fitting.chains:
        if like_calvin and chain.group == "state_obs" and chain.keys == chain.fields:
            chain.steps = list(map(as_in_calvin, chain.steps))
        _check_chain(chain, split, held_out)
        chain.steps = resolved(chain.steps, fitting.windows)
    fit_together([fitting])
    return fitting.transforms()


def fit_together(fittings: Sequence[Fitting]) -> None:
    """Give every normaliser that lacks them the statistics of all these datasets, from first to last."""
    while waiting := _next_normalizers(fittings):
        for (kinds, per_step), places in waiting.items():
            vectors = [fitting.vector(chain, place) for fitting, chain, place in places]
            for (fitting, chain, _), vector in zip(places, vectors):
                if per_step and not fitting.works_on_batches(chain):
                    _check_rising(vector)
            for (_, chain, place), statistics in zip(places, pooled(vectors, kinds, per_step)):
                chain.steps[place] = chain.steps[place].having(statistics)


def with_statistics_of(training: Any, transforms: Transforms) -> Any:
    """`transforms`, with a training dataset's fitted normalisers in place of those that lack statistics."""
    windows = DrawnWindows.of(training)
    trained = {chain.name: chain.steps for chain in _chains(training.transforms, windows.loaded)}
    fitting = Fitting(transforms, windows)
    for chain in fitting.chains:
        counterparts = (step for step in trained[chain.name] if isinstance(step, Normalizer))
        for place, step in enumerate(chain.steps):
            if not isinstance(step, Normalizer):
                continue
            counterpart = next(counterparts, None)
            if not step.lacks_statistics:
                continue
            if type(counterpart) is not type(step):
                raise ValueError(
                    f"{listed(chain.fields)} has no {type(step).__name__} in training to take statistics "
                    "from: give it the same normalisers in both"
                )
            chain.steps[place] = counterpart
    return fitting.transforms()


def _next_normalizers(
    fittings: Sequence[Fitting],
) -> dict[tuple[tuple[str, ...], bool], list[tuple[Fitting, Chain, int]]]:
    """The first unfitted normaliser of each chain of one group, sorted by what must be measured for it."""
    for group in GROUPS:  # one at a time, so that fewer values are held at once
        waiting: dict[tuple[tuple[str, ...], bool], list[tuple[Fitting, Chain, int]]] = {}
        for fitting in fittings:
            for chain in fitting.chains:
                place = chain.first_unfitted()
                if chain.group == group and place is not None:
                    step = chain.steps[place]
                    waiting.setdefault((step.MEASURED, step.per_step), []).append((fitting, chain, place))
        if waiting:
            return waiting
    return {}


def _chains(transforms: Transforms, loaded: Loaded) -> Iterator[Chain]:
    """A chain for all that is loaded. It is empty where no transform applies."""

    def chain(group: str, fields: Sequence[str], keys: Sequence[str]) -> Chain:
        keys = [key for key in keys if transforms.get(key) is not None]
        return Chain(group, fields, keys, [step for key in keys for step in steps_of(transforms[key])])

    for group in ("rgb_obs", "depth_obs", "state_obs"):
        for field in loaded[group]:
            yield chain(group, [field], [field if field in transforms else group])
    for field in loaded["extra"]:
        yield chain("extra", [field], [extra_key(transforms, field, loaded)])
    if loaded["actions"]:
        yield chain("actions", loaded["actions"], action_keys(transforms, loaded["actions"]))


def _with_steps(transform: Any, steps: Iterator[Any]) -> Any:
    """A copy in which the next of these steps stand in place of `steps_of(transform)`."""
    if not holds_steps(transform):
        return next(steps)
    changed = copy.copy(transform)
    changed.transforms = [_with_steps(step, steps) for step in transform.transforms]
    return changed


def _check_entries(transforms: Transforms, loaded: Loaded, split: Split) -> None:
    useful = [*(field for fields in loaded.values() for field in fields), *GROUPS, "language"]
    known = {*useful, *split.fields}
    if known & _CALVIN_FIELDS:
        known |= _CALVIN_FIELDS
    for key, transform in transforms.items():
        if key not in known:
            raise ValueError(
                f"transforms has {key!r}, which is no field or group, so nothing would get it. "
                f"Use one of: {listed(dict.fromkeys(useful))}"
            )
        if transform is not None and not callable(transform):
            raise TypeError(
                f"transforms[{key!r}] must be callable, not {transform!r}. "
                "Join steps with Compose, and give configurations to build_transforms"
            )
    if any(map(is_unfitted, steps_of(transforms.get("language")))):
        raise ValueError(
            'the normaliser under "language" needs arguments: only stored vectors have statistics'
        )


def _check_chain(chain: Chain, split: Split, held_out: bool) -> None:
    for place, step in enumerate(chain.steps):
        normalised = any(isinstance(earlier, Normalizer) for earlier in chain.steps[:place])
        if isinstance(step, RelativeToState) and (normalised or chain.group != "actions"):
            raise ValueError('RelativeToState belongs under "actions", before any normaliser')
        if not is_unfitted(step):
            continue
        subject = f"{type(step).__name__} for {listed(chain.fields)}"
        is_camera = chain.group in ("rgb_obs", "depth_obs")
        is_matrix = chain.group == "extra" and len(split.field(chain.fields[0]).shape) > 1
        if is_camera or (is_matrix and runs_on_batches(Compose(chain.steps[:place]))):
            raise ValueError(f"{subject} needs arguments: only vectors have statistics")
        if held_out:
            raise ValueError(
                f"{subject} has no statistics, and these windows are held out, so it must have those of "
                "training. Pass transforms=training.transforms, or build_transforms(config, training), where "
                "`training` is the training dataset. To train on a validation split, give validation=False"
            )


def _check_rising(vector: Vector) -> None:
    """A callable gets each frame once, in time order, which must then be the order of the chunk's steps."""
    layout = vector.layout
    if layout.goals or (np.diff(np.array([-1, *layout.entries])) <= 0).any():
        raise ValueError(
            f"beside a callable of your own, per_step needs offsets for {listed(vector.fields)} that rise "
            "and are not negative"
        )
