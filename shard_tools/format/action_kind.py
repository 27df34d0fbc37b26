"""Whether actions are deltas or absolute, as far as their names and values show it."""

import re
from collections.abc import Sequence

import numpy as np

from playshards.shard_tools.format.conventions import has_word

_DELTA_NAME = re.compile(
    r"(?<![a-z])(rel_actions?|(relative|delta)_actions?|actions?[/._](.*_)?delta|actions?/world_vector)(?![a-z])",
    re.IGNORECASE,
)
_FEWEST_STEPS = 24
_FOLLOWS = 0.5  # the most that a target differs from its joint, in standard deviations of the joint
_DRIVES = 0.7  # the least cosine between a delta and the change of its joint


def is_named_as_delta(name: str) -> bool:
    return has_word(_DELTA_NAME, name)


def moves_by_deltas(actions: Sequence[np.ndarray], states: Sequence[np.ndarray]) -> bool | None:
    """Judge runs of consecutive steps, each of shape (steps, columns). None if they do not show it.

    A column of the action is absolute if it stays close to a column of the state. It is a delta if it is in
    proportion to how a column of the state changes in that step. A gripper is often absolute among deltas,
    so the verdict is that of most columns, and at most one in three may contradict it.
    """
    action = np.concatenate([run[:-1] for run in actions])
    before = np.concatenate([run[:-1] for run in states])
    after = np.concatenate([run[1:] for run in states])
    usable = np.isfinite(action).all(axis=1)
    action = action[usable]
    if len(action) < _FEWEST_STEPS:
        return None
    finite_joints = np.isfinite(before[usable] + after[usable]).all(axis=0)
    before = before[usable][:, finite_joints]
    after = after[usable][:, finite_joints]

    commands = action[:, np.ptp(action, axis=0) > 0]
    follows = _follows(commands, after) | _follows(commands, before)
    drives = _drives(commands, after - before)
    absolute = int((follows & ~drives).sum())
    deltas = int((drives & ~follows).sum())
    # The state may lack some of what is commanded, or hold it in another form, such as a quaternion.
    if 3 * max(absolute, deltas) < commands.shape[1] or 2 * min(absolute, deltas) > max(absolute, deltas):
        return None
    if absolute == deltas or (max(absolute, deltas) == 1 and commands.shape[1] > 1):
        return None
    return deltas > absolute


def _follows(commands: np.ndarray, joints: np.ndarray) -> np.ndarray:
    """For each command, whether it stays close to some joint."""
    squares = np.square(commands).sum(axis=0)[:, None] + np.square(joints).sum(axis=0)
    mean_squared_gap = (squares - 2 * commands.T @ joints) / len(commands)
    return (mean_squared_gap < _FOLLOWS**2 * joints.var(axis=0)).any(axis=1)


def _drives(commands: np.ndarray, changes: np.ndarray) -> np.ndarray:
    """For each command, whether some joint's changes rise and fall with it, and rest when it is 0."""
    # Steady motion is in proportion to any steady command, so the two must also vary together.
    through_zero = _cosines(commands, changes)
    together = _cosines(commands - commands.mean(axis=0), changes - changes.mean(axis=0))
    return (np.minimum(through_zero, together) > _DRIVES).any(axis=1)


def _cosines(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    lengths = np.linalg.norm(first, axis=0)[:, None] * np.linalg.norm(second, axis=0)
    return first.T @ second / np.maximum(lengths, np.finfo(float).tiny)
