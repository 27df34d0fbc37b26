"""Means, deviations, bounds and quantiles of weighted values, pooled column by column. Pure NumPy."""

import re
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import cached_property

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
    columns = [{label: column for column, label in enumerate(sample.labels)} for sample in samples]
    # The columns that the same samples hold have the same weights, which are then prepared only once.
    by_holders: dict[tuple[int, ...], list[Hashable]] = {}
    for label in dict.fromkeys(label for own in columns for label in own):
        holders = tuple(number for number, own in enumerate(columns) if label in own)
        by_holders.setdefault(holders, []).append(label)

    step_count = max((len(sample.values) for sample in samples), default=0)
    found: dict[Hashable, list[list[float]]] = {}
    for holders, labels in by_holders.items():
        unit = min(samples[number].unit for number in holders)
        for step in range(step_count):
            present = [number for number in holders if step < len(samples[number].values)]
            counts = _Counts(np.concatenate([[], *(samples[n].weights[step] for n in present)]) / unit)
            for label in labels:
                pieces = [samples[number].values[step][columns[number][label]] for number in present]
                found.setdefault(label, []).append(counts.statistics(pieces, kinds))
    return {label: np.array(_gaps_filled(by_step)).T for label, by_step in found.items() if any(by_step)}


def _gaps_filled(by_step: list[list[float]]) -> list[list[float]]:
    """A step that is padding in every window is normalised like the last one before it that is not."""
    latest = next(statistics for statistics in by_step if statistics)
    filled = []
    for statistics in by_step:
        latest = statistics or latest
        filled.append(latest)
    return filled


class _Counts:
    """How often each of some values counts. The numbers need not be whole."""

    def __init__(self, counts: np.ndarray) -> None:
        self._counts = counts
        self._total = counts.sum()

    def statistics(self, pieces: Sequence[np.ndarray], kinds: Sequence[str]) -> list[float]:
        """Those of the values in these pieces, end to end. Without any values, the list is empty."""
        if not len(self._counts):
            return []
        values = np.concatenate(pieces, dtype=np.float64)
        found = {"min": values.min(), "max": values.max()}
        with np.errstate(invalid="ignore", over="ignore"):  # the caller refuses what is not finite
            if found["min"] == found["max"]:  # rounding must not give a constant column a spread
                found["mean"] = found["min"]
                found["std"] = 0.0
            else:
                found["mean"] = self._mean(values)
                found["std"] = np.sqrt(self._mean(np.square(values - found["mean"])))
            levels = {kind: quantile_level(kind) for kind in kinds if kind not in found}
            if levels:
                found.update(zip(levels, self._quantiles(values, np.array(list(levels.values())))))
        return [found[kind] for kind in kinds]

    def _mean(self, values: np.ndarray) -> float:
        # einsum adds in one thread, so the digits do not depend on the machine's cores.
        return np.einsum("n,n", self._counts, values) / self._total

    @cached_property
    def _equal_choice(self) -> np.ndarray | slice | None:
        """Values that all count alike and stand for the rest, unless there are few enough to sort."""
        if len(self._counts) > _SORTED_VALUES:
            return spread_draws(self._counts, _SORTED_VALUES)
        if self._counts.min() == self._counts.max():
            return slice(None)
        return None

    def _quantiles(self, values: np.ndarray, levels: np.ndarray) -> np.ndarray:
        """What `np.quantile` would give if each value were repeated as often as it counts."""
        if self._equal_choice is not None:
            return np.quantile(values[self._equal_choice], levels)
        order = values.argsort()
        ends = self._counts[order].cumsum()
        ranks, fractions = np.divmod(levels * (ends[-1] - 1), 1)
        # Looking at the middle of a rank makes the rounding of `ends` harmless.
        below = values[order[ends[:-1].searchsorted(ranks + 0.5)]]
        above = values[order[ends[:-1].searchsorted(ranks + 1.5)]]
        return below + (above - below) * fractions
