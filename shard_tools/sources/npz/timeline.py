"""Which of a file's arrays run through time, and where its episodes begin and end."""

import math
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass

import numpy as np

from playshards.shard_tools.errors import ShardError, listed
from playshards.shard_tools.fields import Field, check_fields
from playshards.shard_tools.format.conventions import base_name, is_action
from playshards.shard_tools.sources.npz import resets
from playshards.shard_tools.sources.npz.arrays import Arrays

_SMALL = 64  # an array up to this size may be a goal or a camera's matrix, and no recording cut short
_PER_STEP_NAME = re.compile(r"(next_)?(obs|observation|state|rew|reward|discount|image|qpos)s?")


class NotAnEpisodeError(ShardError):
    """The file is sound, but its arrays share no time axis. `tables` are those of several axes."""

    tables: Collection[str] = ()


@dataclass(frozen=True)
class Timeline:
    bounds: list[int]  # the row at which each episode begins, then the row after the last
    extra: int  # 1 if each episode has a last frame beyond its rows, which only some arrays hold
    fields: list[Field]
    others: list[str]  # the arrays that do not run through time
    notes: list[str]
    markers: list[str]


def timeline(arrays: Arrays, wanted: Collection[str], *, follow_marks: bool) -> Timeline:
    shapes, where = arrays.shapes, arrays.where
    counts = {name: shape[0] for name, shape in shapes.items() if shape}
    chosen = {name: count for name, count in counts.items() if name in wanted} or counts
    if not any(math.prod(shapes[name]) for name in chosen):
        raise NotAnEpisodeError(f"{where} has no arrays with a time axis")
    actions = [counts[name] for name in counts if is_action(name)]
    longest = max(counts.values())
    steps = actions[0] if actions else longest - (longest - 1 in counts.values())
    starts, markers = resets.episode_starts(shapes if follow_marks else {}, arrays.whole, steps, where)
    episodes = len(starts) + 1

    per_step = (steps - 1, steps, steps + 1, steps + episodes)
    # Only a table of actions or states tells an episode with a goal from a frame with an image and a vector.
    sure = bool(actions) and any(len(shapes[name]) > 1 and counts[name] in per_step for name in counts)

    def is_value(name: str) -> bool:
        if name in wanted or counts[name] in per_step:
            return False
        if name in markers or counts[name] == episodes > 1:
            return True
        small = math.prod(shapes[name]) <= _SMALL or "goal" in name
        return sure and small and not _PER_STEP_NAME.fullmatch(base_name(name))

    timed = {name: count for name, count in chosen.items() if not is_value(name)}
    notes, extra = [], int(bool(markers) and steps + episodes in timed.values())
    if markers:
        fitting = {steps: extra, steps + 1: extra, steps + episodes: 0}
        if over := [name for name in timed if timed[name] == steps + 1]:
            notes.append(f"not carried over: the row after the last episode in {listed(over)}")
    else:
        steps = max(timed.values())
        fitting = {steps: 0, steps - 1: 1}
    if not fitting.keys() >= set(timed.values()):
        found = listed(f"{name} {count}" for name, count in timed.items())
        error = NotAnEpisodeError(
            f"{where} has arrays of different lengths ({found}); choose among them with --fields"
        )
        error.tables = [name for name in timed if len(shapes[name]) > 1]
        raise error
    # A lone number is repeated for each frame, but in a stack it is a value of its episode.
    lone = [name for name in shapes if name not in counts and arrays.stack_row is None]
    if arrays.stack_row is not None and (untimed := [name for name in wanted if name not in timed]):
        raise ShardError(
            f"{where}: {listed(untimed)} has no time axis, so it is a value and cannot be a field"
        )
    short = {name: bool(fitting[count]) for name, count in timed.items()}
    fields = _fields(arrays, wanted or [*timed, *lone], short)
    others = [n for n in arrays.headers if n not in lone and (n not in counts or is_value(n))]
    if arrays.stack_row is not None and (length := _unpadded(arrays, steps, any(short.values()))) < steps:
        notes.append("the rows beyond each episode's length are taken for padding, and not carried over")
        starts, steps = starts[starts < length], length
    return Timeline(
        [0, *starts.tolist(), steps], extra, fields, [n for n in others if n not in markers], notes, markers
    )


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
