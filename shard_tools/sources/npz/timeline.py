"""Which arrays of an npz run through time, and where its episodes begin."""

import math
import re
from collections import Counter
from collections.abc import Collection, Mapping
from typing import NamedTuple

import numpy as np

from playshards.shard_tools.errors import ShardError, listed
from playshards.shard_tools.fields import Field, check_fields
from playshards.shard_tools.format.conventions import base_name, has_word, is_action
from playshards.shard_tools.sources import resets
from playshards.shard_tools.sources.episode_list import Survey
from playshards.shard_tools.sources.npz.npz_file import Arrays

Shapes = Mapping[str, tuple[int, ...]]

_SMALL = 64  # an array up to this size may be a goal or a camera's matrix, and no recording cut short
_PER_STEP_NAME = re.compile(r"(next_)?(obs|observation|state|rew|reward|discount|image|qpos)s?")
_POSE_NAME = re.compile(r"(?<![a-z])(init|initial|start|reset|home|final|goal)(?![a-z])", re.IGNORECASE)


class NotAnEpisodeError(ShardError):
    """The file is sound, but its arrays share no time axis. `tables` are those of several axes."""

    tables: Collection[str] = ()


class Timeline(NamedTuple):
    bounds: list[int]  # the row at which each episode begins, then the row after the last
    extra: int  # 1 if each episode has a last frame beyond its rows, which only some arrays hold
    fields: list[Field]
    others: list[str]  # the arrays that do not run through time
    markers: list[str]


def timeline(arrays: Arrays, wanted: Collection[str], survey: Survey, *, follow_marks: bool) -> Timeline:
    shapes = arrays.shapes
    where = arrays.where
    poses = _poses(shapes) - set(wanted)
    counts = {name: shape[0] for name, shape in shapes.items() if shape and name not in poses}
    chosen = {name: count for name, count in counts.items() if name in wanted} or counts
    if not any(math.prod(shapes[name]) for name in chosen):
        raise NotAnEpisodeError(f"{where} has no arrays with a time axis")
    steps, is_sure = _steps(shapes, counts)
    starts = np.empty(0, np.int64)
    markers: list[str] = []
    if follow_marks:
        starts, markers = resets.episode_starts(shapes, arrays.whole, steps, where)
    episodes = len(starts) + 1

    per_step = (steps - 1, steps, steps + 1, steps + episodes)
    is_sure = is_sure and any(len(shapes[name]) > 1 and counts[name] in per_step for name in counts)

    def is_value(name: str) -> bool:
        if name in wanted or counts[name] in per_step:
            return False
        if name in markers or counts[name] == episodes > 1:
            return True
        is_small = math.prod(shapes[name]) <= _SMALL or "goal" in name
        return is_sure and is_small and not _PER_STEP_NAME.fullmatch(base_name(name))

    timed = {name: count for name, count in chosen.items() if not is_value(name)}
    extra = int(bool(markers) and steps + episodes in timed.values())
    # For each count of rows that an array in time may have: whether it is then a step short.
    if markers:
        fitting = {steps: bool(extra), steps + 1: bool(extra), steps + episodes: False}
        if over := [name for name in timed if timed[name] == steps + 1]:
            survey.note(f"not carried over: the row after the last episode in {listed(over)}")
    else:
        steps = max(timed.values())
        fitting = {steps: False, steps - 1: True}
    if not fitting.keys() >= set(timed.values()):
        found = listed(f"{name} {count}" for name, count in timed.items())
        error = NotAnEpisodeError(f"{where} has arrays of different lengths ({found}); choose with --fields")
        error.tables = [name for name in timed if len(shapes[name]) > 1]
        raise error
    short = {name: fitting[count] for name, count in timed.items()}

    # A lone number is repeated for each frame, but in a stack it is a value of its episode.
    lone = []
    if arrays.stack_row is None:
        lone = [name for name in shapes if not shapes[name]]
    elif untimed := [name for name in wanted if name not in timed]:
        raise ShardError(f"{where}: {listed(untimed)} has no time axis, so it is a value and not a field")
    fields = _fields(arrays, wanted or [*timed, *lone], short)
    others = [name for name in arrays.headers if name not in counts or is_value(name)]
    others = [name for name in others if name not in lone and name not in markers]
    if arrays.stack_row is not None:
        length = _unpadded(arrays, steps, any(short.values()))
        if length < steps:
            survey.note("the rows beyond each episode's length are taken for padding, and not carried over")
            starts = starts[starts < length]
            steps = length
    return Timeline([0, *starts.tolist(), steps], extra, fields, others, markers)


def _poses(shapes: Shapes) -> set[str]:
    """Arrays such as robot_init beside robot: one row of a table, however many steps the episode has."""
    rows = {shape[1:] for shape in shapes.values() if len(shape) > 1}
    return {name for name, shape in shapes.items() if shape in rows and has_word(_POSE_NAME, name)}


def _steps(shapes: Shapes, counts: Mapping[str, int]) -> tuple[int, bool]:
    """How many steps a file has, and whether that is sure enough to take other small arrays for values.

    A frame with a picture and a vector looks much like an episode with a goal. Only an action, several
    arrays of numbers that agree, or a vector that is as long as a table is wide, tell the two apart.
    """
    for name in counts:
        if is_action(name):
            return counts[name], True
    pictures = {shape[:2] for shape in shapes.values() if _may_be_a_picture(shape)}
    series = [name for name in counts if shapes[name][:2] not in pictures]
    rows = {shapes[name][1:] for name in series if len(shapes[name]) > 1}
    candidates = [name for name in counts if shapes[name] not in rows]
    has_a_row = len(candidates) < len(counts)
    lengths = {counts[name] for name in candidates}
    longest = max(lengths)
    steps = longest - (longest - 1 in lengths)
    agreeing = Counter(counts[name] for name in series)
    return steps, has_a_row or agreeing[steps] + agreeing[steps + 1] > 1


def _may_be_a_picture(shape: tuple[int, ...]) -> bool:
    return len(shape) == 3 and shape[2] in (1, 3, 4) and shape[1] >= 16


def _fields(arrays: Arrays, names: Collection[str], short: Mapping[str, bool]) -> list[Field]:
    headers = {name: header for name, header in arrays.headers.items() if name in names}
    try:
        fields = [
            Field(name, header.dtype.newbyteorder("="), header.shape[1:], short.get(name, False))
            for name, header in headers.items()
        ]
    except ShardError as error:
        raise ShardError(f"{arrays.where}: {error}; leave it out with --fields") from None
    check_fields(fields, arrays.where)
    return fields


def _unpadded(arrays: Arrays, frames: int, has_short: bool) -> int:
    """The frames of a stack's row that are no padding. Its length counts actions."""
    for name, shape in arrays.shapes.items():
        if resets.is_lengths(name) and not shape:
            length = np.asarray(arrays.whole(name)).item()
            if not 0 <= length <= frames or length % 1:
                raise ShardError(f"{arrays.where} has {frames:,} steps, but {name} gives it {length}")
            return min(frames, int(length) + has_short)
    return frames
