"""Whether actions are deltas or absolute, as far as their names and values show it."""

import re
from collections.abc import Sequence

import numpy as np

from playshards.shard_tools.format.conventions import has_word
from playshards.shard_tools.sizes import ceil_div

_DELTA_NAME = re.compile(
    r"(?<![a-z])(rel_actions?|(relative|delta)_actions?|actions?[/._](.*_)?delta|actions?/world_vector)(?![a-z])",
    re.IGNORECASE,
)
_FEWEST_STEPS = 24
_FOLLOWS = 0.5  # the most that a target differs from its joint, in standard deviations of the joint
_DRIVES = 0.7  # the least cosine between a delta and the change of its joint
_TURNS_WITH = 0.25  # the least between their own changes, which noise and a controller's lag blur


def is_named_as_delta(name: str) -> bool:
    return has_word(_DELTA_NAME, name)


def moves_by_deltas(actions: Sequence[np.ndarray], states: Sequence[np.ndarray]) -> bool | None:
    """Judge runs of consecutive steps, each of shape (steps, columns). None if they do not show it.

    A column of the action is absolute if it stays close to a column of the state. It is a delta if it is in
    proportion to how a column of the state changes in that step. A gripper is often absolute among deltas,
    so the verdict is that of most columns, and at most one in three may contradict it.
    """
    commands = np.concatenate([run[:-1] for run in actions])
    before = np.concatenate([run[:-1] for run in states])
    after = np.concatenate([run[1:] for run in states])
    steps = np.isfinite(commands).all(axis=1)
    if steps.sum() < _FEWEST_STEPS:
        return None
    joints = np.isfinite(before[steps] + after[steps]).all(axis=0)
    before = before[steps][:, joints]
    after = after[steps][:, joints]
    commands = commands[steps]
    commands = commands[:, np.ptp(commands, axis=0) > 0]
    run_of_step = np.repeat(np.arange(len(actions)), [len(run) - 1 for run in actions])[steps]

    follows = _follows(commands, after) | _follows(commands, before)
    drives = _drives(commands, before, after, np.diff(run_of_step) == 0)
    absolute = int((follows & ~drives).sum())
    deltas = int((drives & ~follows).sum())
    fewer, more = sorted([absolute, deltas])
    columns = commands.shape[1]
    # The state may lack some of what is commanded, or hold it in another form, such as a quaternion.
    enough = max(1, min(2, columns), ceil_div(columns, 3))
    if more < enough or 2 * fewer > more:
        return None
    return deltas > absolute


def _follows(commands: np.ndarray, joints: np.ndarray) -> np.ndarray:
    """For each command, whether it stays close to some joint."""
    squares = np.square(commands).sum(axis=0)[:, None] + np.square(joints).sum(axis=0)
    mean_squared_gap = (squares - 2 * commands.T @ joints) / len(commands)
    return (mean_squared_gap < _FOLLOWS**2 * joints.var(axis=0)).any(axis=1)


def _drives(commands: np.ndarray, before: np.ndarray, after: np.ndarray, continues: np.ndarray) -> np.ndarray:
    """For each command, whether it is in proportion to how some joint changes.

    `continues` says of each step but the last whether the next one is of the same run.
    """
    changes = after - before
    rests_together = _cosines(commands, changes) > _DRIVES
    # Steady motion is in proportion to any steady command, so the two must also vary together.
    with_changes = _correlations(commands, changes)
    varies_together = with_changes > _DRIVES
    # A joint that is far out is often a fast one, so a position in other units would pass so far.
    is_no_position = with_changes > _correlations(commands, after)
    # Any two smooth curves may be alike by chance, but then they do not turn at the same steps.
    turns = _cosines(np.diff(commands, axis=0)[continues], np.diff(changes, axis=0)[continues])
    joints_driven = (rests_together & varies_together & is_no_position & (turns > _TURNS_WITH)).sum(axis=1)
    return joints_driven > 0


def _correlations(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    return _cosines(first - first.mean(axis=0), second - second.mean(axis=0))


def _cosines(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    lengths = np.linalg.norm(first, axis=0)[:, None] * np.linalg.norm(second, axis=0)
    return first.T @ second / np.maximum(lengths, np.finfo(float).tiny)
