"""The episodes of one npz: a single one, several end to end, or a stack of them."""

import math
from collections.abc import Mapping, Sequence
from itertools import pairwise, starmap
from typing import Any

from playshards.shard_tools import limits
from playshards.shard_tools.errors import ShardError, listed
from playshards.shard_tools.format.conventions import is_action, sentence_names
from playshards.shard_tools.sources import resets
from playshards.shard_tools.sources.archives import SourceFile
from playshards.shard_tools.sources.episode_list import (
    Fault,
    SourceEpisode,
    Survey,
    as_sentences,
    only_item,
    plain,
)
from playshards.shard_tools.sources.frame_texts import runs_of
from playshards.shard_tools.sources.npz.npz_file import Arrays, ArraySteps, open_arrays
from playshards.shard_tools.sources.npz.timeline import NotAnEpisodeError, timeline
from playshards.shard_tools.sources.source import Source, check_wanted


def inspect(source: Source, members: Sequence[SourceFile], values: Mapping[str, Any]) -> Survey:
    """The episodes of a file, or of several that each hold some of the arrays. Each gets the `values`."""
    found = Survey()
    with open_arrays(source.browser.tree, members) as arrays:
        _check_time_axis(arrays)
        found.lost_arrays.update(arrays.other_files)
        shapes = {name: header.shape for name, header in arrays.headers.items()}
        numbered = {}
        if source.npz_layout == "auto":
            numbered = resets.numbered_episodes(shapes, source.wanted or ())
        known = {name for names in numbered.values() for name in names} or arrays.headers.keys()
        check_wanted(source.wanted, known, arrays.where)
        if numbered:
            parts = starmap(arrays.renamed, numbered.items())
            cut = resets.BY_NUMBERS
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
                found.faults[""].append(Fault(str(error), part.where, 1))
    if not found.episodes[""]:
        raise ShardError(found.faults[""][0].message)
    return found


def _check_time_axis(arrays: Arrays) -> None:
    shapes = arrays.shapes
    # Three axes are one frame in colour, or an episode's frames in grey.
    steps = [shape[0] for name, shape in shapes.items() if is_action(name) and len(shape) > 1]
    cameras = [shape for name, shape in shapes.items() if name.startswith("rgb_") and len(shape) == 3]
    one_frame = any(min(s[0], s[2]) <= 4 and not any(abs(s[0] - n) <= 1 for n in steps) for s in cameras)
    flagged = any(resets.is_marker(name) and math.prod(shape) > 1 for name, shape in shapes.items())
    if one_frame or not (flagged or any(len(shape) > 1 for shape in shapes.values())):
        message = f"{arrays.where} has no arrays with a time axis"
        if pickled := [name for name, header in arrays.headers.items() if header.dtype.hasobject]:
            message += f" (pickled objects cannot be stored: {listed(pickled, 5)})"
        raise NotAnEpisodeError(message)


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
    if any(is_action(other) and len(deep[other]) > 2 for other in deep):  # one step's action is a vector
        raise ShardError(f"{arrays.where}: {doubt}. Pass one of these.")
    if len(shape) in (3, 5):  # with four axes it is a camera
        found.note(f"{doubt}. It was read as steps")
    return False


def _add_episodes(found: Survey, source: Source, arrays: Arrays, values: Mapping[str, Any], cut: str) -> None:
    line = timeline(arrays, source.wanted or (), found, follow_marks=source.npz_layout != "whole")
    count = len(line.bounds) - 1
    steps = line.bounds[-1]
    if line.markers and arrays.stack_row is None:
        cut = resets.cut_by(line.markers)
    found.cuts.add(cut)
    candidates = sentence_names(arrays.headers, source.sentences)
    by_step = {
        name: plain(arrays.whole(name)) for name in line.others if _is_text_by_step(arrays, name, steps)
    }
    others = [name for name in line.others if name not in by_step]
    held = {name: _value(arrays, name, count, name in candidates) for name in others}
    found.lost_arrays |= {name for name in held if held[name] is None}
    spelt = {
        name: as_sentences(arrays.whole(name)) for name in candidates if len(arrays.shapes.get(name, ())) == 2
    }
    found.arrays |= arrays.shapes.keys() - held.keys()
    for number, (start, stop) in enumerate(pairwise(line.bounds)):
        length = stop - start + line.extra
        own = dict(values)
        for name, value in held.items():
            if value is not None:
                is_column = count > 1 and arrays.headers[name].shape[:1] == (count,)
                own[name] = value[number] if is_column else value
        sentence = ""
        origin = ""
        for name in candidates:
            value = spelt.get(name) or by_step.get(name) or own.get(name)
            first = start
            if isinstance(value, list) and len(value) == steps + count:  # a row more in each episode
                first += number
            if sentence := _sentence(value, first, length, steps):
                origin = name
                own.pop(name, None)
                break
        texts = {
            name: runs_of(_sentence(rows, start, length, steps))
            for name, rows in by_step.items()
            if name != origin
        }
        reader = ArraySteps(
            source.browser.tree, arrays.homes, length, start, number * line.extra, arrays.stack_row
        )
        where = arrays.where
        if count > 1:
            where += f", episode {number}"
        found.episodes[""].append(
            SourceEpisode(where, length, line.fields, reader, sentence, own, origin, texts)
        )


def _is_text_by_step(arrays: Arrays, name: str, steps: int) -> bool:
    header = arrays.headers[name]
    return header.dtype.kind in "SU" and steps > 2 and header.shape in ((steps,), (steps - 1,))


def _value(arrays: Arrays, name: str, episodes: int, is_sentence: bool) -> Any:
    """Text or a few numbers as JSON values, or None for what cannot be kept."""
    header = arrays.headers[name]
    size = math.prod(header.shape)
    if header.shape[:1] == (episodes,):
        size //= episodes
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
    value = only_item(value)
    if isinstance(value, list) and len(value) >= steps - 1:
        own = value[first : first + length]
        return as_sentences(own + own[-1:] * (length - len(own))) or ""
    if isinstance(value, str):
        return value
    return ""
