"""Telling the episodes of one file apart, by the arrays that mark resets or by numbers in their names."""

import re
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping

import numpy as np

from playshards.shard_tools import limits
from playshards.shard_tools.errors import ShardError, listed
from playshards.shard_tools.format.conventions import base_name, is_action

BY_NUMBERS = "one for each number in the arrays' names; --npz-layout whole leaves files uncut"

_EPISODE = r"(?:episode|ep|traj|trajectory|path|seq|sequence)s?_?"
_LAST = re.compile(
    rf"(?:is_|{_EPISODE})?(?:done|terminal|terminated|termination|timeout|time_out|truncated|truncation)s?"
    rf"|is_last|{_EPISODE}ends?(?:_id[sx]|_indices)?"
)
_FIRST = re.compile(rf"(?:is_)?firsts?|is_init|(?:is_)?{_EPISODE}(?:start|begin)s?(?:_id[sx]|_indices)?")
_IDS = re.compile(rf"{_EPISODE}(?:id[sx]?|idxs|index|indices|num|number)?")
_LENGTHS = re.compile(rf"(?:{_EPISODE})?len(?:gth)?s?")
_OFFSETS = re.compile(rf"(?:{_EPISODE})?(?:indices|offsets|boundaries|starts|ends)")
_STEP_TYPE = re.compile("step_types?")  # dm_env's, in which 0 is the first step
_ANY = re.compile("|".join(p.pattern for p in (_LAST, _FIRST, _IDS, _LENGTHS, _OFFSETS, _STEP_TYPE)))
# In turn: episode_3_actions, actions_3 or obs_3/image, and obs/image_3 or actions/3.
_NUMBERED = [
    re.compile(rf"(?:(.*?)[-_/])??(?:{_EPISODE}|demo_?)(\d{{1,9}})(?:[-_/](.*))?"),
    re.compile(r"([^/]*?[^\d/])[-_]?(\d{1,9})(?:/(.*))?"),
    re.compile(r"(.*?\D)[-_/]?(\d{1,9})()"),
]


def numbered_episodes(
    shapes: Mapping[str, tuple[int, ...]], wanted: Collection[str]
) -> dict[int, dict[str, str]]:
    """For arrays such as actions_0, states_0, actions_1: each episode's arrays, with their stored names.

    Numbers may as well count cameras, joints or robots. They count episodes only if the actions have them,
    and no array without one has a row for each step. Arrays without one belong to every episode.
    """
    episodes: dict[int, dict[str, str]] = defaultdict(dict)
    for name in shapes:
        if match := next(filter(None, (pattern.fullmatch(name) for pattern in _NUMBERED)), None):
            episodes[int(match[2])]["/".join(filter(None, (match[1], match[3]))) or name] = name
    numbered = {stored for names in episodes.values() for stored in names.values()}
    steps = [shapes[names[name]][:1] for names in episodes.values() for name in names if is_action(name)]
    shared = {name: name for name in shapes if name not in numbered}
    is_timed = len(set(steps)) == 1 and any(shapes[name][:1] == steps[0] for name in shared)
    has_tables = any(len(shapes[name]) > 1 for name in numbered)
    if not (steps and has_tables) or is_timed or any(map(is_action, shared)) or numbered & set(wanted):
        return {}
    return {number: shared | episodes[number] for number in sorted(episodes)}


def cut_by(markers: Collection[str]) -> str:
    return f"cut where {listed(markers)} says; --npz-layout whole leaves files uncut"


def is_marker(name: str) -> bool:
    return bool(_ANY.fullmatch(base_name(name)))


def is_lengths(name: str) -> bool:
    return bool(_LENGTHS.fullmatch(base_name(name)))


def episode_starts(
    shapes: Mapping[str, tuple[int, ...]], read: Callable[[str], np.ndarray], steps: int, where: str
) -> tuple[np.ndarray, list[str]]:
    """The rows after the first at which an episode begins, among `steps` rows, and the arrays that say so."""
    found = {}
    unexplained = {}
    for name, shape in shapes.items():
        if is_marker(name) and shape and shape[0] and shape[1:] in ((), (1,)):
            starts = _starts(base_name(name), read(name).ravel(), steps, where)
            if starts is None:
                unexplained[name] = shape[0]
            elif len(starts := starts[(starts > 0) & (starts < steps)]):
                found[name] = starts
    starts = np.unique(np.concatenate([np.empty(0, np.int64), *found.values()]))
    for name, count in unexplained.items():
        # One entry for each episode is a value, such as whether it ended in a terminal state.
        if count != len(starts) + 1 and abs(count - steps) > 1:
            raise ShardError(
                f"{where}: {name} seems to mark its episodes, but its {count:,} values do not fit "
                f"{steps:,} steps. To take each file as one episode, pass --npz-layout whole."
            )
    return starts, list(found)


def _starts(name: str, values: np.ndarray, steps: int, where: str) -> np.ndarray | None:
    """None if the values cannot be what the name suggests."""
    if values.dtype.kind not in "biuf" or (values.dtype.kind == "f" and (values != values.round()).any()):
        return None
    if len(values) >= steps - 1 and (marks := _marks(name, values)) is not None:
        limits.check_count(int(np.count_nonzero(marks)), limits.EPISODES, "episodes", where)
        return _in_steps(np.flatnonzero(marks) + 1, len(values), steps)
    if len(values) > min(steps, limits.EPISODES) or values.dtype.kind == "b" or values.min() < 0:
        return None
    numbers = values.astype(np.int64)
    if _LENGTHS.fullmatch(name):
        return _in_steps(np.cumsum(numbers)[:-1], int(numbers.sum()), steps)
    is_offsets = any(pattern.fullmatch(name) for pattern in (_OFFSETS, _FIRST)) or "end" in name
    if is_offsets and len(numbers) < steps - 1 and (np.diff(numbers) > 0).all() and numbers[-1] <= steps:
        return numbers + ("end" in name and numbers[-1] == steps - 1)  # then each end is a last row
    return None


def _marks(name: str, values: np.ndarray) -> np.ndarray | None:
    """For an array with a value per row: whether an episode ends after each row but the last."""
    if _IDS.fullmatch(name):
        return values[1:] != values[:-1]
    if _STEP_TYPE.fullmatch(name):
        return values[1:] == 0
    if values.min() < 0 or values.max() > 1:
        return None
    if _FIRST.fullmatch(name):
        return values[1:] != 0
    if _LAST.fullmatch(name):
        # A flag that comes on and stays on says that the task is done, not that each step is an episode.
        return (values[:-1] != 0) & (not values[np.argmax(values) :].all())
    return None


def _in_steps(starts: np.ndarray, rows: int, steps: int) -> np.ndarray | None:
    """Starts among `rows` as starts among the steps. Observations may have a row more in each episode."""
    if len(starts) and rows == steps + len(starts) + 1:
        return starts - np.arange(1, len(starts) + 1)
    if abs(rows - steps) > 1:
        return None
    return starts
