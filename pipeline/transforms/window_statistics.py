"""The statistics of what is trained on. Normalisers, mixtures and the trainers all get theirs here."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from playshards.pipeline.transforms.actions import RelativeToState
from playshards.pipeline.transforms.base import Compose, runs_on_batches, steps_of
from playshards.pipeline.transforms.columns import column_names, places_among
from playshards.pipeline.transforms.summaries import BOUNDS, Sample, quantile_level, summarised
from playshards.pipeline.transforms.window_values import MOST_COLUMNS, DrawnWindows, Vector
from playshards.shard_tools.errors import listed

Statistics = dict[str, np.ndarray]  # by kind, (columns,) or (steps, columns)

USUAL_KINDS = ("mean", "std", "min", "max", "q01", "q99")


def measure(
    datasets: Any,
    output: str,
    kinds: Sequence[str] = USUAL_KINDS,
    *,
    weights: Sequence[float] | None = None,
    after: Iterable[Any] = (),
    per_step: bool = False,
) -> Statistics:
    """The statistics of a vector over the windows that training draws, without their padding.

    The dataset's own transforms play no part, and no camera is decoded. Bounds come from every window. The
    rest is exact for small datasets, and comes from an evenly spread choice of windows for large ones.

    Args:
        datasets: A `WindowDataset`, or a list of them. Their columns meet by name, in the order of the
            first of the widest.
        output: "actions", "robot_obs" for the state's fields side by side, or a loaded state or extra field.
        kinds: Any of "mean", "std", "min" and "max", and quantiles such as "q01" or "q50".
        weights: Each dataset's share of the draws. By default, its number of windows.
        after: Steps that the stored values go through first, such as `RelativeToState`. Its column
            numbers count in the order of the result.
        per_step: Whether each step of a chunk has statistics of its own.

    Returns:
        An array for each kind, (columns,) or (steps, columns), and the number of windows under "count".

    Raises:
        ValueError: The output or a kind is unknown, or the datasets' columns do not meet.
        ShardError: A window holds NaN or infinity.
    """
    if not isinstance(datasets, Sequence):
        datasets = [datasets]
    counts = [dataset.drawn_windows for dataset in datasets]
    if weights is None:
        weights = counts
    if not sum(weights):
        raise ValueError(f"no window is drawn, so {output} has no statistics")

    all_windows = [DrawnWindows.of(dataset) for dataset in datasets]
    uses = [_group_and_fields(windows, output) for windows in all_windows]
    names = [column_names(windows.split, fields) for windows, (_, fields) in zip(all_windows, uses)]
    leading = max(names, key=len)
    leader = all_windows[names.index(leading)]
    steps = resolved(list(steps_of(Compose(after))), leader)
    vectors = []
    for windows, (group, fields), own_names, weight in zip(all_windows, uses, names, weights, strict=True):
        places = places_among(own_names, leading)
        if places is None:
            raise ValueError(
                f"the columns of {output} in {windows.split.store.where('')} are not among those of the "
                "widest dataset, so their statistics cannot be pooled"
            )
        before = Compose(_translated(step, leader, windows) for step in steps)
        vectors.append(Vector(windows, windows.outputs(group, fields), before, places, weight / sum(weights)))

    statistics = pooled(vectors, kinds, per_step)[names.index(leading)]
    return statistics | {"count": np.array([sum(counts)])}


def pooled(vectors: Sequence[Vector], kinds: Sequence[str], per_step: bool) -> list[Statistics]:
    """For each vector, the statistics of its columns, taken over all the vectors that have them."""
    for kind in kinds:
        if kind not in ("mean", "std", *BOUNDS) and quantile_level(kind) is None:
            raise ValueError(f'{kind!r} is no statistic: give mean, std, min, max, or a quantile like "q01"')
    if per_step:
        for vector in vectors:
            _check_steps(vector)

    found: list[Statistics] = [{} for _ in vectors]
    exact_kinds = [kind for kind in kinds if kind in BOUNDS]
    sampled_kinds = [kind for kind in kinds if kind not in BOUNDS]
    for own_kinds, take in ((exact_kinds, Vector.extremes), (sampled_kinds, Vector.sample)):
        if not own_kinds:
            continue
        samples = [take(vector, per_step) for vector in vectors]
        for vector in vectors:
            vector.check_finite()
        drawn = [sample for sample, vector in zip(samples, vectors) if vector.share]
        summaries = summarised(drawn, own_kinds)
        for statistics, vector, sample in zip(found, vectors, samples):
            table = _table_of(vector, sample, summaries, own_kinds)
            if not per_step:
                table = table[:, 0]
            statistics.update(zip(own_kinds, table))
    return found


def resolved(steps: Sequence[Any], windows: DrawnWindows) -> list[Any]:
    """The actions' steps, in which each `RelativeToState` has this dataset's column numbers."""
    found: list[Any] = []
    for step in steps:
        if isinstance(step, RelativeToState):
            if not windows.state_fields:
                raise ValueError(
                    'RelativeToState needs a state: list its fields under obs_space["state_obs"]'
                )
            action_names = column_names(windows.split, windows.loaded["actions"])
            if not runs_on_batches(Compose(found)):  # a user's step may have added columns
                action_names += [None] * MOST_COLUMNS
            numbered = step.resolved(action_names, column_names(windows.split, windows.state_fields))
            if numbered != step:
                step = numbered
        found.append(step)
    return found


def _translated(step: Any, leader: DrawnWindows, windows: DrawnWindows) -> Any:
    """A step that has the leading dataset's column numbers, for the same joints of another dataset."""
    if not isinstance(step, RelativeToState) or windows is leader:
        return step
    actions = _own_numbers(leader, leader.loaded["actions"], windows, windows.loaded["actions"])
    state = _own_numbers(leader, leader.state_fields, windows, windows.state_fields)
    columns = list(step.columns)
    state_columns = list(step.state_columns or ())
    if step.rotation is None:  # a joint that this dataset does not move needs no state
        state_columns = [of_state for own, of_state in zip(columns, state_columns) if own in actions]
        columns = [own for own in columns if own in actions]
    if not columns:
        return Compose([])
    if not (set(columns) <= set(actions) and set(state_columns) <= set(state)):
        raise ValueError(f"{windows.split.store.where('')} lacks some of the columns that {step} needs")
    return replace(
        step,
        columns=[actions[column] for column in columns],
        state_columns=[state[column] for column in state_columns],
    )


def _own_numbers(
    leader: DrawnWindows, leading_fields: Sequence[str], windows: DrawnWindows, fields: Sequence[str]
) -> dict[Any, int]:
    """For each of the leader's columns that the other dataset has, its number there."""
    places = places_among(column_names(windows.split, fields), column_names(leader.split, leading_fields))
    return {place: column for column, place in enumerate(places or ())}


def _table_of(
    vector: Vector, sample: Sample, summaries: dict[Any, np.ndarray], kinds: Sequence[str]
) -> np.ndarray:
    """The vector's statistics as (kinds, steps, columns)."""
    if not vector.share:  # it is never drawn, but a column that it alone has still needs statistics
        summaries = summarised([sample], kinds) | summaries
    if not all(label in summaries for label in sample.labels):
        raise ValueError(f"all of {listed(vector.fields)} is padding, so it has no statistics")
    table = np.stack([summaries[label] for label in sample.labels], axis=-1)
    faults = np.argwhere(~np.isfinite(table))
    if len(faults):
        raise ValueError(
            f"{vector.before} makes column {faults[0, -1]} of {listed(vector.fields)} NaN or infinite"
        )
    return table


def _check_steps(vector: Vector) -> None:
    if len(vector.layout.shape) != 1:
        raise ValueError(f"per_step needs one list of offsets for {listed(vector.fields)}, not a grid")


def _group_and_fields(windows: DrawnWindows, output: str) -> tuple[str, Sequence[str]]:
    loaded = windows.loaded
    known = {field: ("extra", [field]) for field in loaded["extra"]}
    known |= {field: ("state_obs", [field]) for field in loaded["state_obs"]}
    for name, group in (("robot_obs", "state_obs"), ("actions", "actions")):
        if loaded[group]:
            known[name] = (group, loaded[group])
    if output not in known:
        raise ValueError(
            f"the windows of {windows.split.store.where('')} have no vector {output!r}. "
            f"They have: {listed(known)}"
        )
    return known[output]
