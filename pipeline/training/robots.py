"""Several robots behind one normaliser.

A LeRobot policy has one set of statistics. It gets the first robot's, and the values of every other robot are
shifted and scaled so that the normaliser gives what that robot's own statistics would.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from playshards.pipeline.training.own_statistics import Stats

BOUNDS = {"MIN_MAX": ("min", "max"), "QUANTILES": ("q01", "q99"), "QUANTILE10": ("q10", "q90")}
MODES = ("MEAN_STD", *BOUNDS)
_LEAST_SPREAD = 1e-5  # of a column's magnitude; in float32, less cannot carry another robot's values
_GIVEN_SPREAD = 1e-3


@dataclass
class Robot:
    """What a checkpoint must know of a robot to act on it.

    Attributes:
        datasets: The names of its datasets.
        joints: The names of the state's and the action's columns, where they are known.
        relative: For each column of the action, whether `stats` are of its distance from the state.
        stats: The statistics of each of its vectors.
        action_names: The action's names as a policy gets them, which decide what stays absolute.
    """

    datasets: list[str]
    joints: dict[str, list[str] | None]
    relative: list[bool]
    stats: dict[str, Stats]
    action_names: list[str] | None = None

    def to_json(self) -> dict[str, Any]:
        return {**vars(self), "stats": stats_to_json(self.stats)}

    @classmethod
    def from_json(cls, saved: Mapping[str, Any]) -> "Robot":
        return cls(**{**saved, "stats": stats_from_json(saved["stats"])})


def stats_to_json(stats: Mapping[str, Stats]) -> dict[str, Any]:
    return {key: {kind: values.tolist() for kind, values in own.items()} for key, own in stats.items()}


def stats_from_json(saved: Mapping[str, Any]) -> dict[str, Stats]:
    return {key: {kind: np.array(values) for kind, values in own.items()} for key, own in saved.items()}


def centre_and_spread(stats: Stats, mode: str) -> tuple[np.ndarray, np.ndarray]:
    """In each of LeRobot's modes, a normalised value is `(value - centre) / spread`."""
    if mode == "MEAN_STD":
        return stats["mean"], stats["std"]
    low, high = (stats[kind] for kind in BOUNDS[mode])
    return (low + high) / 2, (high - low) / 2


def with_room_for_others(first: Stats | None, width: int) -> Stats:
    """The first robot's statistics, with some spread in the columns that it lacks or never moves."""
    unit = {"mean": 0.0, "std": 1.0, "q50": 0.0}
    for low, high in BOUNDS.values():
        unit |= {low: -1.0, high: 1.0}
    stats = {kind: np.full(width, value) for kind, value in unit.items()}
    for kind, values in (first or {}).items():
        if kind == "count":
            stats[kind] = values
        else:
            stats[kind][: len(values)] = values

    for mode in MODES:
        centre, spread = centre_and_spread(stats, mode)
        narrow = _too_narrow(centre, spread)
        given = _GIVEN_SPREAD * np.maximum(1, abs(centre[narrow]))
        if mode == "MEAN_STD":
            stats["std"][narrow] = given
        else:
            low, high = BOUNDS[mode]
            stats[low][narrow] = centre[narrow] - given
            stats[high][narrow] = centre[narrow] + given
    return stats


def _too_narrow(centre: np.ndarray, spread: np.ndarray) -> np.ndarray:
    return spread < _LEAST_SPREAD * np.maximum(0.1, abs(centre))


class VectorMap:
    """Brings one key's values from each part's robot onto the policy's statistics.

    Args:
        policy: The statistics that the normaliser has, and `mode` its way of using them.
        robots: Each part's robot, by the part's name.
        joints: For each part, the names of the columns as its batches have them.
    """

    def __init__(
        self,
        key: str,
        policy: Stats,
        mode: str,
        robots: Mapping[str, Robot],
        joints: Mapping[str, list[str] | None],
        first: Robot,
    ) -> None:
        centre, spread = centre_and_spread(policy, mode)
        width = len(centre)
        scales = np.ones((len(robots), width))
        shifts = np.zeros((len(robots), width))
        orders = np.tile(np.arange(width), (len(robots), 1))
        for number, (name, robot) in enumerate(robots.items()):
            orders[number] = _column_order(joints[name], robot.joints.get(key), width, name)
            if robot is first or key not in robot.stats:
                continue
            own_centre, own_spread = centre_and_spread(robot.stats[key], mode)
            own = slice(len(own_centre))
            if (_too_narrow(centre[own], spread[own]) & (own_spread > 0)).any():
                raise ValueError(
                    f"a column of {key} never changed in the data that this run began with, so its "
                    f"normaliser has no room for {name}. Begin a new run from this checkpoint's weights"
                )
            scales[number, own] = spread[own] / np.where(own_spread > 0, own_spread, np.inf)
            shifts[number, own] = centre[own] - own_centre * scales[number, own]

        self._centre = torch.tensor(centre, dtype=torch.float32)
        self._scales = torch.tensor(scales, dtype=torch.float32)
        self._shifts = torch.tensor(shifts, dtype=torch.float32)
        self._orders = None
        if (orders != np.arange(width)).any():
            self._orders = torch.tensor(orders)

    def ordered(self, values: torch.Tensor, parts: torch.Tensor) -> torch.Tensor:
        """(batch, steps, columns), with each robot's joints in the order that the policy learns."""
        if self._orders is None:
            return values
        return values.gather(2, self._orders[parts, None].to(values.device).expand_as(values))

    def mapped(self, values: torch.Tensor, real: torch.Tensor, parts: torch.Tensor) -> torch.Tensor:
        """The columns that a sample lacks get the value that is normalised to 0."""
        device = values.device
        moved = values * self._scales[parts, None].to(device) + self._shifts[parts, None].to(device)
        return torch.where(real, moved, self._centre.to(device))


def _column_order(given: list[str] | None, wanted: list[str] | None, width: int, part: str) -> list[int]:
    """For each of the policy's columns, the batch's. They differ if a robot's datasets came or went."""
    if not (given and wanted) or given == wanted:
        return list(range(width))
    if not set(given) <= set(wanted):
        raise ValueError(
            f"{part} has the joints {given}, but this run began with {wanted} for its robot. "
            "Give it a `robot` of its own in the mixture's file"
        )
    empty_columns = iter(range(len(given), width))
    names = [*wanted, *[None] * (width - len(wanted))]
    return [given.index(name) if name in given else next(empty_columns) for name in names]
