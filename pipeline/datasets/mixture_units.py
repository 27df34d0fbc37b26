"""The refusal of one robot in two units, such as degrees and radians. No format records its units."""

from collections.abc import Sequence

import numpy as np

from playshards.pipeline.batching.mixed_layout import Path
from playshards.pipeline.datasets.mixture_robots import ACTIONS, KEEPING_APART, STATE, Member
from playshards.pipeline.transforms.actions import RelativeToState
from playshards.pipeline.transforms.normalizers import Normalizer
from playshards.pipeline.transforms.window_values import MOST_COLUMNS

_WINDOWS = 128
_ENDS = (0.02, 0.98)  # the quantiles that stand for a joint's range, whatever its outliers
_OTHER_UNIT = 10  # times as large. Ticks and degrees, the nearest pair in use, differ by 11
_STILL = 0.005  # of the widest range. A joint that moves less is parked, and says nothing of units

Ranges = dict[int, np.ndarray]  # by its place among the robot's, a column's low and high


def check_units(robot: str, group: Sequence[Member]) -> None:
    """Compare each member's joints with those of the first. Call it before their normalisers are pooled."""
    leader = group[0]
    others = [member for member in group[1:] if not _reads_the_same(member, leader)]
    if not others:
        return
    for path in (STATE, ACTIONS):
        if path == ACTIONS and leader.dataset.relative_actions:
            continue  # the size of a step says more of the rate and the task than of the units
        leading = _ranges(leader, path)
        for member in others:
            _compare(robot, path, (leader, member), (leading, _ranges(member, path)))


def _reads_the_same(member: Member, other: Member) -> bool:
    same_split = member.dataset.split.store.where("") == other.dataset.split.store.where("")
    return same_split and all(member.fields(path) == other.fields(path) for path in (STATE, ACTIONS))


def _ranges(member: Member, path: Path) -> Ranges:
    """The ranges of a vector's columns, after any steps of the user's that could convert them."""
    found: Ranges = {}
    for chain, places in member.placed_chains(path):
        if len(places) > MOST_COLUMNS:  # an embedding, say, and no joints
            continue
        ours = [n for n, step in enumerate(chain.steps) if isinstance(step, Normalizer | RelativeToState)]
        vector = member.fitting.vector(chain, min(ours, default=len(chain.steps)))
        values = vector.sample(per_step=False, most=_WINDOWS).values[0]
        if len(values) != len(places):  # a user's step has changed the columns
            continue
        for place, column in zip(places, values):
            finite = column[np.isfinite(column)]
            if len(finite):
                found[place] = np.quantile(finite, _ENDS)
    return found


def _compare(robot: str, path: Path, members: tuple[Member, Member], ranges: tuple[Ranges, Ranges]) -> None:
    shared = [place for place in ranges[0] if place in ranges[1]]
    if not shared:
        return
    ends = np.array([[own[place] for place in shared] for own in ranges])  # (2, columns, low and high)
    is_stated = any(member.is_stated for member in members)
    column = _column_in_another_unit(ends)
    more = ""
    if column is None and not is_stated:
        column = _column_far_apart(ends)
        more = ". If they do share their units and their zero, say so by giving both the same name there"
    if column is None:
        return

    leader, member = members
    place = shared[column]
    joint = leader.names[path][place] or f"column {place}"
    first, second = (f"{low:.3g} to {high:.3g}" for low, high in ends[:, column])
    raise ValueError(
        f"{leader.name!r} and {member.name!r} are both the robot {robot!r}, but seem to be in different "
        f"units: {joint} of {path[0]} runs from {first} in one, and from {second} in the other. Convert one "
        "of them, in its files or with a function at the head of its transforms. Or, to normalise each on "
        f"its own, {KEEPING_APART}{more}"
    )


def _moving(ends: np.ndarray) -> np.ndarray:
    """The columns that move in both datasets."""
    spans = ends[..., 1] - ends[..., 0]
    return np.flatnonzero((spans > _STILL * spans.max(axis=1, keepdims=True)).all(axis=0))


def _column_in_another_unit(ends: np.ndarray) -> int | None:
    """A column that shows it, if the largest values, or most joints that move, are many times as large."""
    sizes = np.abs(ends).max(axis=2)
    moving = _moving(ends)
    if not len(moving):
        return None
    for larger, smaller in (sizes, sizes[::-1]):
        if larger.max() > _OTHER_UNIT * smaller.max():
            return int(larger.argmax())
        telling = moving[larger[moving] > _OTHER_UNIT * smaller[moving]]
        if 2 * len(telling) > len(moving):
            return int(telling[0])
    return None


def _column_far_apart(ends: np.ndarray) -> int | None:
    """A column that shows it, if most joints that move have a gap between their ranges wider than both."""
    moving = _moving(ends)
    lows = ends[:, moving, 0]
    highs = ends[:, moving, 1]
    gaps = lows.max(axis=0) - highs.min(axis=0)
    telling = moving[gaps > (highs - lows).sum(axis=0)]
    if 2 * len(telling) > len(moving):
        return int(telling[0])
    return None
