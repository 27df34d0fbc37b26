"""What is odd about a dataset as a whole. No frame is to blame for it, so it excludes nothing."""

from dataclasses import dataclass

import numpy as np

from playshards.shard_tools.commands.episode_frames import column_names
from playshards.shard_tools.commands.value_checks import Joints
from playshards.shard_tools.errors import listed
from playshards.shard_tools.format.field_roles import obs_space_of
from playshards.shard_tools.format.split import Split


@dataclass(frozen=True)
class ColumnSummary:
    """A value for each column of a state's or an action's field, over some episodes."""

    low: np.ndarray
    high: np.ndarray
    in_state: np.ndarray  # whether it equals a column of the state at every step

    def joined(self, other: "ColumnSummary") -> "ColumnSummary":
        low = np.fmin(self.low, other.low)
        high = np.fmax(self.high, other.high)
        return ColumnSummary(low, high, self.in_state & other.in_state)


Summaries = dict[str, ColumnSummary]  # by field


def summaries_of(joints: Joints, state_fields: list[str]) -> Summaries:
    """The summaries of one episode."""
    steps = min(map(len, joints.values()), default=0)
    if not steps:
        return {}
    state = {column.tobytes() for name in state_fields if name in joints for column in joints[name][:steps].T}
    summaries = {}
    for name, values in joints.items():
        in_state = np.array([column.tobytes() in state for column in values[:steps].T])
        summaries[name] = ColumnSummary(np.fmin.reduce(values), np.fmax.reduce(values), in_state)
    return summaries


def merge_into(total: Summaries, more: Summaries) -> None:
    for name, summary in more.items():
        total[name] = summary.joined(total.get(name, summary))


def dataset_notes(split: Split, summaries: Summaries) -> list[str]:
    space = obs_space_of(split.manifest)
    notes = []
    for name, summary in summaries.items():
        role = "action" if name in space["actions"] else "state"
        names = np.array(column_names(split, name))
        is_constant = summary.low == summary.high
        copies = summary.in_state & ~is_constant
        # A gripper's command is often part of the state too, so one column alone says nothing.
        if role == "action" and 2 * copies.sum() > (~is_constant).sum():
            where = "" if summary.in_state.all() else f" in {listed(names[copies], 8)}"
            notes.append(
                f"every action equals its step's state{where}, so a policy would learn to stand still. "
                f"Check that {name} holds the commands"
            )
        if is_constant.any():
            verb = "never changes" if is_constant.sum() == 1 else "never change"
            notes.append(f"the {role}'s {listed(names[is_constant], 8)} {verb}")
    return notes
