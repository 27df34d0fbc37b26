"""The episodes of one npz: a single one, several end to end, or a stack of them."""

import math
import re
from collections.abc import Collection, Mapping, Sequence
from itertools import pairwise, starmap
from typing import Any, NamedTuple

import numpy as np

from playshards.shard_tools import limits
from playshards.shard_tools.errors import ShardError, listed
from playshards.shard_tools.fields import Field, check_fields
from playshards.shard_tools.format.conventions import base_name, is_action, sentence_names
from playshards.shard_tools.sources import resets
from playshards.shard_tools.sources.archives import SourceFile
from playshards.shard_tools.sources.episode_list import SourceEpisode, Survey, as_sentences, plain
from playshards.shard_tools.sources.npz.npz_file import Arrays, ArraySteps, open_arrays
from playshards.shard_tools.sources.source import Source, check_wanted

_SMALL = 64  # an array up to this size may be a goal or a camera's matrix, and no recording cut short
_PER_STEP_NAME = re.compile(r"(next_)?(obs|observation|state|rew|reward|discount|image|qpos)s?")


def inspect(source: Source, members: Sequence[SourceFile], values: Mapping[str, Any]) -> Survey:
    """The episodes of a file, or of several that each hold some of the arrays. Each gets the `values`."""
    found = Survey()
    with open_arrays(source.browser.tree, members) as arrays:
        _check_time_axis(arrays)
        found.lost_arrays.update(arrays.other_files)
        shapes = {name: header.shape for name, header in arrays.headers.items()}
        is_auto = source.npz_layout == "auto"
        numbered = resets.numbered_episodes(shapes, source.wanted or ()) if is_auto else {}
        known = {name for names in numbered.values() for name in names} or arrays.headers.keys()
        check_wanted(source.wanted, known, arrays.where)
        if numbered:
            parts, cut = starmap(arrays.renamed, numbered.items()), resets.BY_NUMBERS
        elif source.npz_layout == "stacked" or (source.npz_layout == "auto" and _is_stack(arrays, found)):
            count = max(filter(None, arrays.shapes.values()), key=math.prod)[0]
            limits.check_count(count, limits.EPISODES, "episodes", arrays.where)
            parts = starmap(arrays.row, ((number, count) for number in range(count)))
            cut = "one for each row of (episodes, time, ...); --npz-layout whole reads time first"
        else:
            _add_episodes(found, source, arrays, values, "one for each file")
            return found
        for part in parts:
            try:
                _add_episodes(found, source, part, values, cut)
            except ShardError as error:
                found.faults[""].append(str(error))
    if not found.episodes[""]:
        raise ShardError(found.faults[""][0])
    return found


def _check_time_axis(arrays: Arrays) -> None:
    shapes = arrays.shapes
    # Three axes are one frame in colour, or an episode's frames in grey.
    steps = [shape[0] for name, shape in shapes.items() if is_action(name) and len(shape) > 1]
    cameras = [shape for name, shape in shapes.items() if name.startswith("rgb_") and len(shape) == 3]
    one_frame = any(min(s[0], s[2]) <= 4 and not any(abs(s[0] - n) <= 1 for n in steps) for s in cameras)
    flagged = any(resets.is_marker(name) and math.prod(shape) > 1 for name, shape in shapes.items())
    if one_frame or not (flagged or any(len(shape) > 1 for shape in shapes.values())):
        pickled = [name for name, header in arrays.headers.items() if header.dtype.hasobject]
        hint = f" (pickled objects cannot be stored: {listed(pickled, 5)})" if pickled else ""
        raise NotAnEpisodeError(f"{arrays.where} has no arrays with a time axis{hint}")


def _is_stack(arrays: Arrays, found: Survey) -> bool:
    """(20, 100, 11) may be 20 episodes or 20 steps. Only lengths or flags can settle it."""
    deep = {name: shape for name, shape in arrays.shapes.items() if len(shape) > 1}
    seconds = [shape[1] for shape in deep.values()]
    if not deep or min(seconds) < max(2, max(seconds) - 1):
        return False
    name, shape = max(deep.items(), key=lambda item: len(item[1]))
    flags = {name: arrays.whole(name) for name in deep if resets.is_marker(name)}
    marks_each_row = any(
        (f[:, -1].all() and not f[:, 0].any()) or (f[:, 0].all() and not f[:, 1].any())
        for f in flags.values()
    )
    has_lengths = any(resets.is_lengths(other) and s == shape[:1] for other, s in arrays.shapes.items())
    if marks_each_row or (has_lengths and len(shape) > 2):
        return True
    doubt = (
        f"{name} {shape} is ambiguous: its first axis may be the steps of one episode (--npz-layout whole), "
        "or episodes (--npz-layout stacked)"
    )
    if marking := [name for name, f in flags.items() if f[:-1].any()]:
        raise ShardError(f"{arrays.where}: {listed(marking)} marks resets, but {doubt}. Pass one of these.")
    if len(shape) in (3, 5):  # with four axes it is a camera
        found.note(f"{doubt}. It was read as steps")
    return False


def _add_episodes(found: Survey, source: Source, arrays: Arrays, values: Mapping[str, Any], cut: str) -> None:
    line = _timeline(arrays, source.wanted or (), found, follow_marks=source.npz_layout != "whole")
    count, steps = len(line.bounds) - 1, line.bounds[-1]
    found.cuts.add(resets.cut_by(line.markers) if line.markers and arrays.stack_row is None else cut)
    texts = sentence_names(arrays.headers, source.sentences)
    held = {name: _value(arrays, name, count, name in texts) for name in line.others}
    found.lost_arrays |= {name for name in held if held[name] is None}
    spelt = {n: as_sentences(arrays.whole(n)) for n in texts if len(arrays.shapes.get(n, ())) == 2}
    found.arrays |= arrays.shapes.keys() - held.keys()
    for number, (start, stop) in enumerate(pairwise(line.bounds)):
        own, length, sentence, origin = dict(values), stop - start + line.extra, "", ""
        for name, value in held.items():
            if value is not None:
                is_column = count > 1 and arrays.headers[name].shape[:1] == (count,)
                own[name] = value[number] if is_column else value
        for name in texts:
            value = spelt.get(name) or own.get(name)
            first = start + number if isinstance(value, list) and len(value) == steps + count else start
            if sentence := _sentence(value, first, length, steps):
                origin, _ = name, own.pop(name, None)
                break
        tree, earlier = source.browser.tree, number * line.extra
        reader = ArraySteps(tree, arrays.homes, length, start, earlier, arrays.stack_row)
        where = f"{arrays.where}, episode {number}" if count > 1 else arrays.where
        found.episodes[""].append(SourceEpisode(where, length, line.fields, reader, sentence, own, origin))


def _value(arrays: Arrays, name: str, episodes: int, is_sentence: bool) -> Any:
    """Text or a few numbers as JSON values, or None for what cannot be kept."""
    header = arrays.headers[name]
    size = math.prod(header.shape[1:] if header.shape[:1] == (episodes,) else header.shape)
    is_text = header.dtype.kind in "OSU" and is_sentence
    if not is_text and (size > limits.VALUE_NUMBERS or header.dtype.kind not in "biufSU"):
        return None
    try:
        return plain(arrays.whole(name))
    except ShardError:
        if not header.dtype.hasobject:
            raise
        return None  # a pickle of something other than plain data


def _sentence(value: Any, first: int, length: int, steps: int) -> Any:
    """One sentence, or one for each step, or "" if the value is neither."""
    if isinstance(value, list) and len(value) == 1:
        value = value[0]
    if isinstance(value, list) and len(value) >= steps - 1:
        own = value[first : first + length]
        return as_sentences(own + own[-1:] * (length - len(own))) or ""
    return value if isinstance(value, str) else ""


class NotAnEpisodeError(ShardError):
    """The file is sound, but its arrays share no time axis. `tables` are those of several axes."""

    tables: Collection[str] = ()


class Timeline(NamedTuple):
    bounds: list[int]  # the row at which each episode begins, then the row after the last
    extra: int  # 1 if each episode has a last frame beyond its rows, which only some arrays hold
    fields: list[Field]
    others: list[str]  # the arrays that do not run through time
    markers: list[str]


def _timeline(arrays: Arrays, wanted: Collection[str], survey: Survey, *, follow_marks: bool) -> Timeline:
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
    extra = int(bool(markers) and steps + episodes in timed.values())
    if markers:
        fitting = {steps: extra, steps + 1: extra, steps + episodes: 0}
        if over := [name for name in timed if timed[name] == steps + 1]:
            survey.note(f"not carried over: the row after the last episode in {listed(over)}")
    else:
        steps = max(timed.values())
        fitting = {steps: 0, steps - 1: 1}
    if not fitting.keys() >= set(timed.values()):
        found = listed(f"{name} {count}" for name, count in timed.items())
        error = NotAnEpisodeError(f"{where} has arrays of different lengths ({found}); choose with --fields")
        error.tables = [name for name in timed if len(shapes[name]) > 1]
        raise error
    # A lone number is repeated for each frame, but in a stack it is a value of its episode.
    lone = [name for name in shapes if name not in counts and arrays.stack_row is None]
    if arrays.stack_row is not None and (untimed := [name for name in wanted if name not in timed]):
        raise ShardError(f"{where}: {listed(untimed)} has no time axis, so it is a value and not a field")
    short = {name: bool(fitting[count]) for name, count in timed.items()}
    fields = _fields(arrays, wanted or [*timed, *lone], short)
    others = [n for n in arrays.headers if n not in lone and (n not in counts or is_value(n))]
    if arrays.stack_row is not None and (length := _unpadded(arrays, steps, any(short.values()))) < steps:
        survey.note("the rows beyond each episode's length are taken for padding, and not carried over")
        starts, steps = starts[starts < length], length
    others = [name for name in others if name not in markers]
    return Timeline([0, *starts.tolist(), steps], extra, fields, others, markers)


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
