"""What can be wrong with the numbers of an episode, judged against what is usual in its dataset."""

import re
import warnings
from collections.abc import Collection, Iterator
from dataclasses import dataclass

import numpy as np

from playshards.shard_tools import ranges
from playshards.shard_tools.commands.episode_frames import (
    Run,
    column_names,
    not_finite,
    spaced_runs,
    stored_runs,
)
from playshards.shard_tools.commands.findings import Finding, clusters
from playshards.shard_tools.format.field_roles import obs_space_of
from playshards.shard_tools.format.split import Split
from playshards.shard_tools.sizes import ceil_div

_SAMPLED_PIECES = 128
_PIECE_FRAMES = 256
_USUAL = 0.8  # the share of the sampled pieces that define what is usual; the others may be the bad ones
# In spreads:
_OUTLIER = 4.0
_JUMP = 0.5
_MOVED = 0.1
_STILL = 0.01
# Times the usual step:
_JUMP_STEPS = 5.0
_GAP_STEPS = 1.75
_CLOCK = re.compile(r"(^|[/._])time(_?stamps?)?(_[mun]?s)?$", re.IGNORECASE)

Joints = dict[str, np.ndarray]  # an episode's state and action fields, each as (steps, columns)


@dataclass(frozen=True)
class UsualValues:
    """For each column of a field: its range, its largest step, and the spread that changes are judged by."""

    low: np.ndarray
    high: np.ndarray
    step: np.ndarray
    spread: np.ndarray

    @classmethod
    def of(cls, pieces: list[np.ndarray]) -> "UsualValues":
        def usual(largest: list[np.ndarray]) -> np.ndarray:
            return np.nan_to_num(np.nanquantile(largest, _USUAL, axis=0, method="inverted_cdf"))

        def top(piece: np.ndarray) -> np.ndarray:
            if len(pieces) >= 5:
                return np.nanmax(piece, axis=0)
            # Of so few pieces none is left out, so each must lose its own spikes.
            return np.nanquantile(piece, 0.98, axis=0)

        with warnings.catch_warnings():
            warnings.simplefilter("ignore", RuntimeWarning)  # of columns that are all NaN
            high = usual([top(piece) for piece in pieces])
            low = -usual([top(-piece) for piece in pieces])
            step = usual([np.nanmax(_changes(piece), axis=0) for piece in pieces])
        spread = np.abs(high - low)
        if spread.any():  # a joint that mostly rests would otherwise be judged by its noise
            spread = np.maximum(spread, np.median(spread[spread > 0]))
        return cls(low, high, step, spread)


class ValueChecks:
    """Learns what is usual from a sample of a split. `second` is the number of frames in a second."""

    def __init__(self, split: Split, pictures: Collection[str], second: int) -> None:
        space = obs_space_of(split.manifest)
        fields = {name: field for name, field in split.fields.items() if field.frame_bytes}
        self._second = second
        self._floats = [name for name, f in fields.items() if f.dtype.kind in "fc" and name not in pictures]
        self._clocks = [name for name, f in fields.items() if _CLOCK.search(name) and f.shape in ((), (1,))]

        self._usual = {}
        pieces = spaced_runs(split, _pieces(stored_runs(split)), _SAMPLED_PIECES)
        for name in dict.fromkeys([*space["state_obs"], *space["actions"]]):
            if name in fields and fields[name].dtype.kind != "c":
                samples = [piece.columns(name) for piece in pieces if piece.valid_steps(name)]
                if samples:
                    self._usual[name] = UsualValues.of(samples)
        self.moving = [name for name, usual in self._usual.items() if usual.spread.any()]
        self._moving_state = [name for name in self.moving if name in space["state_obs"]]

    def joints(self, run: Run) -> Joints:
        return {name: run.columns(name) for name in self._usual}

    def findings(self, run: Run, joints: Joints) -> Iterator[Finding]:
        for name in self._floats:
            yield from self._nans(run, name, joints)
        for name, values in joints.items():
            yield from self._strays(run, name, values)
        for name in self._clocks:
            yield from self._gaps(run, name)
        yield from self._idling(run, joints)

    def robot_moves(self, joints: Joints, first: int, last: int) -> bool:
        """Whether the robot moves far and for long in these steps. True if that cannot be known."""
        names = self._moving_state or self.moving
        if not names:
            return True
        motion = self._in_spreads(joints, names)[first : last + 1]
        moving_steps = (np.abs(np.diff(motion, axis=0)) > _STILL / 10).any(axis=1).sum()
        if moving_steps < max(4, self._second // 3):
            return False
        return bool((np.abs(motion - motion[0]) > _MOVED).any())

    def _nans(self, run: Run, name: str, joints: Joints) -> Iterator[Finding]:
        if name in joints:
            flagged = not_finite(joints[name])
        else:
            flagged = np.concatenate([[], *(not_finite(block) for block, _ in run.blocks(name))])
        for steps in clusters(flagged, self._second // 2):
            yield run.finding("nan", steps, name, "NaN or infinite")

    def _strays(self, run: Run, name: str, values: np.ndarray) -> Iterator[Finding]:
        """The outliers and the jumps."""
        usual = self._usual[name]
        low = usual.low - _OUTLIER * usual.spread
        high = usual.high + _OUTLIER * usual.spread
        outside = (values < low) | (values > high)
        changes = _changes(values)
        jumps = changes > np.maximum(_JUMP_STEPS * usual.step, _JUMP * usual.spread)
        if not (usual.spread.any() and (outside.any() or jumps.any())):
            return

        # Neither a switch, such as a gripper's, nor an angle that passes from pi to -pi is a fault.
        is_gradual = ~np.isin(values, (-1, 0, 1)).all(axis=0)
        near_pi = (np.abs(values) > 2.5) & (np.abs(values) < np.pi + 0.01)
        turned = values - np.sign(values) * 2 * np.pi
        outside &= is_gradual & ~(near_pi & (turned >= low) & (turned <= high))
        jumps &= is_gradual & ~(near_pi & np.roll(near_pi, 1, axis=0))
        jumps &= ~outside & ~np.roll(outside, 1, axis=0)  # an outlier is reported once

        names = column_names(run.split, name)
        for steps in clusters(outside.any(axis=1), self._second // 2):
            step, column = _worst(steps, outside[steps], np.abs(values[steps]) / usual.spread)
            usually = f"{usual.low[column]:.3g} to {usual.high[column]:.3g}"
            detail = f"{names[column]} is {values[step, column]:.3g}, usually {usually}"
            yield run.finding("outlier", steps, name, detail)
        for steps in clusters(jumps.any(axis=1), self._second // 2):
            step, column = _worst(steps, jumps[steps], changes[steps] / usual.spread)
            detail = f"{names[column]} from {values[step - 1, column]:.3g} to {values[step, column]:.3g}"
            yield run.finding("jump", np.union1d(steps - 1, steps), name, detail)

    def _gaps(self, run: Run, name: str) -> Iterator[Finding]:
        ticks = np.diff(run.columns(name)[:, 0])
        known = ticks[~np.isnan(ticks)]
        if not len(known) or np.median(known) <= 0:
            return
        usual = np.median(known)
        for steps in clusters((ticks > _GAP_STEPS * usual) | (ticks <= 0), self._second // 2):
            worst = ticks[steps[np.argmax(np.abs(ticks[steps] - usual))]]
            detail = f"a step of {worst:.3g}, usually {usual:.3g}"
            yield run.finding("gap", np.union1d(steps, steps + 1), name, detail)

    def _idling(self, run: Run, joints: Joints) -> Iterator[Finding]:
        """Seconds in which no joint and no action changes by a hundredth of its spread."""
        if not self._moving_state:  # it takes a state to tell, since a constant action may be a speed
            return
        motion = self._in_spreads(joints, self.moving)
        starts = np.arange(len(motion) - self._second + 1)
        for later in reversed(range(1, self._second)):  # the farthest step rules out the most
            starts = starts[(np.abs(motion[starts + later] - motion[starts]) <= _STILL).all(axis=1)]
            if not len(starts):
                return
        seconds = np.c_[starts, starts + self._second - 1]
        for first, last in ranges.union(seconds, join_adjacent=False).tolist():
            steps = np.arange(first, last + 1)
            detail = f"nothing moves for {len(steps)} frames"
            if first == 0:
                yield run.finding("idle_start", steps, None, detail)
            elif last == len(motion) - 1:
                yield run.finding("idle_end", steps, None, detail)
            elif len(steps) >= 2 * self._second:
                yield run.finding("pause", steps, None, detail)

    def _in_spreads(self, joints: Joints, names: list[str]) -> np.ndarray:
        """These fields side by side, each column divided by its spread."""
        length = min(len(joints[name]) for name in names)
        return np.hstack([joints[name][:length] / self._usual[name].spread for name in names])


def _pieces(runs: np.ndarray) -> np.ndarray:
    """Rows of (episode, first, last), cut to a length that is quick to read."""
    counts = ceil_div(ranges.lengths(runs[:, 1:]), _PIECE_FRAMES)
    pieces = runs.repeat(counts, axis=0)
    pieces[:, 1] += ranges.counting(counts) * _PIECE_FRAMES
    pieces[:, 2] = np.minimum(pieces[:, 2], pieces[:, 1] + _PIECE_FRAMES - 1)
    return pieces


def _changes(values: np.ndarray) -> np.ndarray:
    """How far each row lies from the one before."""
    return np.abs(np.diff(values, axis=0, prepend=values[:1]))


def _worst(steps: np.ndarray, flagged: np.ndarray, sizes: np.ndarray) -> tuple[int, int]:
    """The step and the column of the largest flagged size. Both tables have a row for each step."""
    row, column = divmod(int(np.where(flagged, sizes, -1).argmax()), sizes.shape[1])
    return int(steps[row]), column
