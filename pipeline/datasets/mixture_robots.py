"""The robots of a mixture: which parts are one robot, where their joints meet, and their statistics."""

import copy
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from playshards.pipeline.batching.mixed_layout import Path
from playshards.pipeline.datasets.window_dataset import WindowDataset
from playshards.pipeline.transforms.actions import RelativeToState
from playshards.pipeline.transforms.columns import Names, are_joints, column_names, only_count, places_among
from playshards.pipeline.transforms.fitting import Chain, Fitting, fit_together
from playshards.pipeline.transforms.normalizers import Normalizer
from playshards.pipeline.transforms.window_statistics import USUAL_KINDS, Statistics, measure
from playshards.shard_tools.errors import listed

STATE: Path = ("robot_obs",)
ACTIONS: Path = ("actions",)
KEEPING_APART = "give them different names in robots= (`robot:` in a mixture's file)"


@dataclass(frozen=True)
class Robot:
    """The parts of a `Mixture` that come from one robot. They share their columns and their statistics.

    Attributes:
        name: Its key in `mixture.robots`.
        parts: The names of its parts.
        joints: Under "robot_obs" and "actions", the names of the stored columns in the order of a batch,
            or None if they have no names.
        transforms: Its fitted transforms, for columns in the order of a batch. Save these for the robot.
    """

    name: str
    parts: list[str]
    joints: dict[str, list[str] | None]
    transforms: dict[str, Any] = field(repr=False)
    # The one whose order of columns a batch has comes first.
    _datasets: list[WindowDataset] = field(repr=False)
    _shares: list[float] = field(repr=False)

    def measure(
        self,
        output: str,
        kinds: Sequence[str] = USUAL_KINDS,
        *,
        after: Iterable[Any] = (),
        per_step: bool = False,
    ) -> Statistics:
        """The statistics of "robot_obs" or "actions" as stored, over this robot's parts by their weights.

        Args:
            output: Which of the two.
            kinds: Any of "mean", "std", "min" and "max", and quantiles such as "q01".
            after: Steps that the values go through first, such as `RelativeToState`.
            per_step: Whether each step of a chunk has statistics of its own.

        Returns:
            An array for each kind, with its columns in the order of a batch, and the windows' "count".
        """
        return measure(self._datasets, output, kinds, weights=self._shares, after=after, per_step=per_step)


class Member:
    """A part, as one of a robot's.

    Attributes:
        robot: The name that the user has given its robot, or else the recorded one, or None.
        is_stated: Whether the user has given it.
        chains: The steps of each of its vectors. The state has a chain for each field.
        names: The names of each vector's columns.
        places: Where each vector's columns lie among the robot's, once `meet` has run.
    """

    def __init__(
        self, name: str, dataset: WindowDataset, robot: str | None, renamed: Mapping[str, str]
    ) -> None:
        self.name = name
        self.dataset = dataset
        self.is_stated = robot is not None
        self.robot = robot or _recorded_robot(dataset)
        self.fitting = Fitting.undone(dataset)

        self.chains: dict[Path, list[Chain]] = {STATE: [], ACTIONS: []}
        for chain in self.fitting.chains:
            if chain.group == "state_obs":
                self.chains[STATE].append(chain)
            elif chain.group == "actions":
                self.chains[ACTIONS].append(chain)
            elif chain.group == "extra" and dataset.split.field(chain.fields[0]).low_dimensional:
                self.chains["extra", renamed.get(chain.fields[0], chain.fields[0])] = [chain]
        self.names = {path: column_names(dataset.split, self.fields(path)) for path in self.chains}
        self.places: dict[Path, list[int]] = {}
        self.fits_itself = {path for path, chains in self.chains.items() if any(map(_is_unfitted, chains))}

    def fields(self, path: Path) -> list[str]:
        return [name for chain in self.chains[path] for name in chain.fields]

    def placed_chains(self, path: Path) -> list[tuple[Chain, list[int]]]:
        """Each of a vector's chains, with the places of its columns among the robot's."""
        placed = []
        rest = self.places[path]
        for chain in self.chains[path]:
            width = len(column_names(self.dataset.split, chain.fields))
            placed.append((chain, rest[:width]))
            rest = rest[width:]
        return placed


def grouped(members: Sequence[Member]) -> dict[str, list[Member]]:
    """The members of each robot, of which the first has all the robot's joints. The first part's is first."""
    groups: list[list[Member]] = []
    for member in sorted(members, key=lambda own: (-len(own.names[ACTIONS]), -len(own.names[STATE]))):
        group = next((group for group in groups if _is_same_robot(member, group[0])), None)
        if group is None:
            groups.append([member])
        else:
            group.append(member)
    groups.sort(key=lambda group: min(map(members.index, group)))

    named: dict[str, list[Member]] = {}
    for group in groups:
        name = group[0].robot or min(group, key=members.index).name
        while name in named:  # one type of robot, with other joints
            name = f"{name} ({group[0].name})"
        named[name] = group
    return named


def meet(group: Sequence[Member]) -> None:
    """Find the place of each member's columns among the robot's."""
    for member in group:
        for path, names in member.names.items():
            leading = max((other.names.get(path, []) for other in group), key=len)
            member.places[path] = places_among(names, leading) or list(range(len(names)))


def pooled_robot(name: str, group: Sequence[Member], weights: Mapping[str, float]) -> Robot:
    """Fit the members' normalisers to all of them together. Each `member.dataset` that changes is a copy."""
    shares = [weights[member.name] for member in group]
    if not any(shares):
        shares = [member.dataset.drawn_windows for member in group]
    shares = [share / sum(shares) for share in shares]

    fitting_members = [(member, share) for member, share in zip(group, shares) if member.fits_itself]
    if len(fitting_members) > 1:
        for member, share in fitting_members:
            member.fitting.share = share
            for path in member.chains:
                for chain, places in member.placed_chains(path):
                    member.fitting.labels[chain.name] = [(path, place) for place in places]
        fit_together([member.fitting for member, _ in fitting_members])
        for member, _ in fitting_members:
            member.dataset = copy.copy(member.dataset)
            member.dataset.transforms = member.fitting.transforms()

    leader = group[0]
    for member in group[1:]:
        _check_treated_alike(name, leader, member)
    return Robot(
        name,
        [part for part in weights if any(member.name == part for member in group)],
        {path[0]: _joints(leader.names[path]) for path in (STATE, ACTIONS)},
        leader.dataset.transforms,
        [member.dataset for member in group],
        shares,
    )


def _recorded_robot(dataset: WindowDataset) -> str | None:
    recorded = dataset.split.metadata.get("robot_type")
    if not recorded or str(recorded).lower() == "unknown":  # as ports of Open X-Embodiment have it
        return None
    return str(recorded)


def _is_unfitted(chain: Chain) -> bool:
    return chain.first_unfitted() is not None


def _joints(names: Names) -> list[str] | None:
    if are_joints(names):
        return list(map(str, names))
    return None


def _is_same_robot(member: Member, leader: Member) -> bool:
    if member.robot != leader.robot:
        return False
    if member.is_stated or leader.is_stated:
        _check_joints_meet(member, leader)
        return True
    if member.dataset.relative_actions != leader.dataset.relative_actions:
        return False
    if not all(_has_joints_of(member.names[path], leader.names[path]) for path in (STATE, ACTIONS)):
        return False
    if member.robot is not None:
        return True
    actions = (member.names[ACTIONS], leader.names[ACTIONS])
    if all(are_joints(names) and not only_count(names) for names in actions):
        return True
    return _view(member) == _view(leader)


def _has_joints_of(own: Names, leading: Names) -> bool:
    if are_joints(own) and are_joints(leading):
        return set(own) <= set(leading)
    return len(own) in (0, len(leading))


def _view(member: Member) -> tuple[Any, ...]:
    """What two parts have in common if they are only different windows of the same data."""
    chains = [*member.chains[STATE], *member.chains[ACTIONS]]
    steps = [
        step for chain in chains for step in chain.steps if isinstance(step, Normalizer | RelativeToState)
    ]
    return member.dataset.split.store.where(""), member.fields(STATE), member.fields(ACTIONS), steps


def _check_joints_meet(member: Member, leader: Member) -> None:
    for path in (STATE, ACTIONS):
        if places_among(member.names[path], leader.names[path]) is None:
            raise ValueError(
                f"{member.name!r} and {leader.name!r} are both the robot {member.robot!r}, but the columns "
                f"of their {path[0]} do not meet: one has {_described(member.names[path])}, and the other "
                f"{_described(leader.names[path])}. One part must have all the robot's joints. Otherwise "
                f"{KEEPING_APART}"
            )


def _described(names: Names) -> str:
    return listed(_joints(names) or [f"{len(names)} without names"])


def _check_treated_alike(robot: str, leader: Member, member: Member) -> None:
    """Refuse transforms that would give one pose two values, unless the user gave both their numbers."""
    for path in (STATE, ACTIONS):
        own = _treatments(member, path)
        leading = _treatments(leader, path)
        was_measured = path in member.fits_itself | leader.fits_itself
        for place in sorted(own.keys() & leading.keys()):
            difference = own[place].difference(leading[place], was_measured)
            if difference:
                column = leader.names[path][place] or f"column {place}"
                raise ValueError(
                    f"{leader.name!r} and {member.name!r} are both the robot {robot!r}, but {column} of "
                    f"their {path[0]} {difference}. If they are different robots, {KEEPING_APART}"
                )


@dataclass(frozen=True)
class _Treatment:
    """What a part's transforms do to one column."""

    is_relative: bool
    normalizer: Normalizer | None
    numbers: np.ndarray | None  # the column's centre and scale

    def difference(self, other: "_Treatment", was_measured: bool) -> str | None:
        if self.is_relative != other.is_relative:
            return "is relative in only one. Give both the same RelativeToState, with the joints' names"
        if self._scales_like(other):
            return None
        if was_measured:
            return "is normalised differently. Give both the same normaliser, without arguments"
        if self.normalizer == other.normalizer:
            return (
                "lies in another column, and both have the same statistics. "
                "Give each its own, as in `mixture.parts[name].transforms`"
            )
        return None

    def _scales_like(self, other: "_Treatment") -> bool:
        if self.numbers is None or other.numbers is None:
            return self.numbers is other.numbers
        return self.numbers.shape == other.numbers.shape and np.allclose(self.numbers, other.numbers)


def _treatments(member: Member, path: Path) -> dict[int, _Treatment]:
    """By its place among the robot's, what happens to each of a vector's columns."""
    fitted = {chain.name: chain.steps for chain in Fitting.of(member.dataset).chains}
    treatments = {}
    for chain, places in member.placed_chains(path):
        steps = fitted[chain.name]
        relative = {column for step in steps if isinstance(step, RelativeToState) for column in step.columns}
        normalizer = next((step for step in reversed(steps) if isinstance(step, Normalizer)), None)
        table = _centres_and_scales(normalizer, len(places))
        for column, place in enumerate(places):
            treatments[place] = _Treatment(column in relative, normalizer, table.get(column))
    return treatments


def _centres_and_scales(normalizer: Normalizer | None, width: int) -> dict[int, np.ndarray]:
    """By column. It is empty if a user's step has changed the columns before they reach the normaliser."""
    if normalizer is None:
        return {}
    numbers = np.stack(np.broadcast_arrays(*map(np.atleast_1d, normalizer.centre_and_scale())))
    if numbers.shape[-1] not in (1, width):
        return {}
    numbers = np.broadcast_to(numbers, (*numbers.shape[:-1], width))
    return {column: numbers[..., column] for column in range(width)}
