"""Means, deviations, bounds and quantiles of weighted values, pooled column by column. Pure NumPy."""

import re
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

import numpy as np

from playshards.pipeline import draws

BOUNDS = ("min", "max")

# So many values put the standard error of the 1% quantile at 0.02% in rank.
_SORTED_VALUES = 1 << 18
_KEY = draws.key_of("fitting")


@dataclass(frozen=True)
class Sample:
    """Values from one dataset's windows, without the padding.

    The two lists have an entry for each step of a chunk, or a single entry for all steps together.
    """

    labels: Sequence[Hashable]  # of the columns. Those with equal labels are pooled
    values: list[np.ndarray]  # (columns, count)
    weights: list[np.ndarray]  # (count,)
    unit: float  # the weight of the lightest window


def quantile_level(kind: str) -> float | None:
    """0.01 for "q01" and 0.999 for "q999". None if `kind` names no quantile."""
    if not re.fullmatch(r"q\d\d+", kind):
        return None
    return float(f"0.{kind[1:]}")


def spread_draws(weights: np.ndarray, count: int) -> np.ndarray:
    """`count` indices, drawn by weight: one from each of `count` equal parts of the total weight."""
    ends = weights.cumsum()
    numbers = np.arange(count)
    places = (numbers + draws.uniform(draws.mix(_KEY, numbers))) / count
    return ends[:-1].searchsorted(places * ends[-1], "right")


def summarised(samples: Sequence[Sample], kinds: Sequence[str]) -> dict[Hashable, np.ndarray]:
    """For each label, its statistics as (kinds, steps). A label that has no value at all is left out."""
    holders: dict[Hashable, list[tuple[Sample, int]]] = {}
    for sample in samples:
        for column, label in enumerate(sample.labels):
            holders.setdefault(label, []).append((sample, column))
    step_count = max((len(sample.values) for sample in samples), default=0)

    summaries = {}
    for label, held in holders.items():
        by_step = [_pooled_step(held, step, kinds) for step in range(step_count)]
        if any(by_step):
            summaries[label] = np.array(_gaps_filled(by_step)).T
    return summaries


def _pooled_step(held: Sequence[tuple[Sample, int]], step: int, kinds: Sequence[str]) -> list[float]:
    """The statistics of one column at one step, or an empty list if that is all padding."""
    held = [(sample, column) for sample, column in held if step < len(sample.values)]
    if not any(len(sample.weights[step]) for sample, _ in held):
        return []
    values = np.concatenate([sample.values[step][column] for sample, column in held], dtype=np.float64)
    weights = np.concatenate([sample.weights[step] for sample, _ in held])
    weights /= min(sample.unit for sample, _ in held)
    with np.errstate(invalid="ignore", over="ignore"):  # the caller refuses what is not finite
        return _statistics(values, weights, kinds)


def _gaps_filled(by_step: list[list[float]]) -> list[list[float]]:
    """A step that is padding in every window is normalised like the last one before it that is not."""
    latest = next(statistics for statistics in by_step if statistics)
    filled = []
    for statistics in by_step:
        latest = statistics or latest
        filled.append(latest)
    return filled


def _statistics(values: np.ndarray, weights: np.ndarray, kinds: Sequence[str]) -> list[float]:
    found = {"min": values.min(), "max": values.max()}
    if found["min"] == found["max"]:  # rounding must not give a constant column a spread
        found["mean"] = found["min"]
        found["std"] = 0.0
    else:
        # einsum adds in one thread, so the digits do not depend on the machine's cores.
        total = weights.sum()
        found["mean"] = np.einsum("n,n", weights, values) / total
        deviations = values - found["mean"]
        found["std"] = np.sqrt(np.einsum("n,n,n", weights, deviations, deviations) / total)

    levels = {kind: quantile_level(kind) for kind in kinds if kind not in found}
    if levels:
        found.update(zip(levels, _quantiles(values, weights, np.array(list(levels.values())))))
    return [found[kind] for kind in kinds]


def _quantiles(values: np.ndarray, counts: np.ndarray, levels: np.ndarray) -> np.ndarray:
    """What `np.quantile` would give if each value were repeated as often as it counts."""
    if counts.min() == counts.max():
        return np.quantile(values, levels)
    if len(values) > _SORTED_VALUES:
        return np.quantile(values[spread_draws(counts, _SORTED_VALUES)], levels)
    order = values.argsort()
    ends = counts[order].cumsum()
    ranks, fractions = np.divmod(levels * (ends[-1] - 1), 1)
    # Looking at the middle of a rank makes the rounding of `ends` harmless.
    below = values[order[ends[:-1].searchsorted(ranks + 0.5)]]
    above = values[order[ends[:-1].searchsorted(ranks + 1.5)]]
    return below + (above - below) * fractions
