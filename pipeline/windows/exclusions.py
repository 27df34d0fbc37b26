"""The windows that do not exist: those that would hold an excluded frame, and those without an action.

A window exists if its smallest form holds no excluded frame, which is the one with the least size and the
nearest goals. Its size and its goals are then drawn only as far as the first excluded frame that they meet.

Ranges can overlap, so their steps are laid out on one *line*, on which each range has a stretch of its own.
"""

from collections import defaultdict
from collections.abc import Mapping

import numpy as np

from playshards.pipeline.windows import rates
from playshards.pipeline.windows.offsets import Bounds, Goal, Layout, Positions, Windows, Within
from playshards.pipeline.windows.outputs import Outputs
from playshards.pipeline.windows.subsets import overlaps
from playshards.shard_tools import ranges
from playshards.shard_tools.format.window_table import WindowTable

_FAR = 1 << 32  # over twice the steps of any range, so an offset beyond it might as well be there
_STRETCH = 8 * _FAR
_END_OF_LINE = np.array([[1 << 62, 1 << 62]])


class ExcludedSteps:
    """Where the offsets of some outputs would meet excluded frames.

    Attributes:
        frames: The excluded frames of each field, as sorted, disjoint ranges.
        numbers: The windows that do not exist, as ranges of the table's numbers.
    """

    def __init__(
        self, frames: Mapping[str, np.ndarray], outputs: Outputs, bounds: Bounds, table: WindowTable
    ) -> None:
        self.frames = frames
        self._min_size = table.min_size
        numbers = [ranges.as_ranges([])]
        met_by_size: dict[int, list[np.ndarray]] = defaultdict(list)  # by the offset from a window's end
        met_by_goal: dict[Goal, list[np.ndarray]] = defaultdict(list)
        for output in outputs.held:
            layout = outputs.layouts[output.layout]
            owners, steps = _excluded_steps(frames[output.field], layout, bounds, "range")
            for nearest, farthest in ranges.runs(layout.certain_offsets(table.min_size)).tolist():
                numbers.append(_reaching(table, bounds, owners, steps, nearest, farthest))
            if any(layout.sized):
                met_by_size[0].append(_on_line(owners[:, None], steps))
            for goal in layout.goals.values():
                owners, steps = _excluded_steps(frames[output.field], layout, bounds, goal.within)
                offset = goal.origin_for(table.min_size) + goal.nearest
                numbers.append(_reaching(table, bounds, owners, steps, offset, offset))
                met_by_goal[goal].append(_on_line(owners[:, None], steps))
                if goal.origin == "end":
                    met_by_size[goal.nearest].append(_on_line(owners[:, None], steps))
        self.numbers = np.concatenate(numbers)
        self._met_by_size = {offset: _joined(pieces) for offset, pieces in met_by_size.items()}
        self._met_by_goal = {goal: _joined(pieces) for goal, pieces in met_by_goal.items()}

    def capped(self, caps: np.ndarray, owners: np.ndarray, steps: np.ndarray) -> np.ndarray:
        """The caps of these windows, lowered until no size reaches an excluded frame."""
        for offset, excluded in self._met_by_size.items():
            room = _free_steps(excluded, _on_line(owners, steps + self._min_size - 1 + offset))
            caps = np.minimum(caps, self._min_size + room)
        return caps

    def farthest(self, goal: Goal, owners: np.ndarray, origins: np.ndarray) -> np.ndarray:
        """The greatest w that the goal can take from these steps before it meets an excluded frame."""
        return goal.nearest + _free_steps(self._met_by_goal[goal], _on_line(owners, origins + goal.nearest))

    def check(self, outputs: Outputs, windows: Windows, positions: list[Positions], bounds: Bounds) -> None:
        """Refuse windows whose sizes were given, if they hold an excluded frame."""
        for output in outputs.held:
            held = (positions[output.layout].rows - bounds.row_shifts[windows.owners, None]).ravel()
            excluded = held[ranges.covered(np.stack([held, held], axis=1), self.frames[output.field])]
            if len(excluded):
                raise ValueError(
                    f"at this size the window would hold frame {excluded[0]} of {output.field!r}, "
                    "which is excluded"
                )


def with_action(table: WindowTable, outputs: Outputs, bounds: Bounds) -> WindowTable:
    """The windows that have a valid action, and whose range has a valid value of every field to pad with."""
    with_values = np.ones(len(bounds.firsts), bool)
    for last_valid in bounds.last_valid.values():
        with_values &= last_valid >= bounds.firsts
    owners = np.flatnonzero(with_values)
    steps = np.tile([0, _FAR], (len(owners), 1))
    layout = outputs.action_layout
    if layout is None or layout.goals:  # a goal is never padding
        return table.only(_reaching(table, bounds, owners, steps, 0, 0))

    last_frames = layout.last_frames(bounds, "range") - bounds.firsts
    steps[:, 1] = rates.last_step(last_frames[owners], layout.pace)
    offsets = layout.certain_offsets(table.min_size)
    if offsets[-1] >= 0:  # past actions do not make up for a start that has no valid action
        table = table.only(_reaching(table, bounds, owners, steps, 0, 0))
    numbers = [_reaching(table, bounds, owners, steps, *run) for run in ranges.runs(offsets).tolist()]
    return table.only(np.concatenate(numbers))


def _reaching(
    table: WindowTable, bounds: Bounds, owners: np.ndarray, steps: np.ndarray, nearest: int, farthest: int
) -> np.ndarray:
    """The numbers of the windows that have one of these (first, last) steps at an offset between the two."""
    firsts = bounds.firsts[owners]
    nearest, farthest = np.clip([nearest, farthest], -_FAR // 2, _FAR // 2)
    return table.numbers_between(owners, firsts + steps[:, 0] - farthest, firsts + steps[:, 1] - nearest)


def _excluded_steps(
    frames: np.ndarray, layout: Layout, bounds: Bounds, within: Within
) -> tuple[np.ndarray, np.ndarray]:
    """The (first, last) steps at which a layout would hold one of these frames, and the range of each."""
    last_frames = layout.last_frames(bounds, within)
    filled = np.flatnonzero(bounds.firsts <= last_frames)
    places, pieces = overlaps(np.stack([bounds.firsts, last_frames], axis=1)[filled], frames)
    owners = filled[places]
    pieces -= bounds.firsts[owners, None]
    ends = (last_frames - bounds.firsts)[owners]
    if layout.summed:
        steps = rates.steps_during(pieces, layout.pace)
    else:
        steps = rates.steps_nearest_to(pieces, ends, layout.pace)
    taken = steps[:, 0] <= steps[:, 1]
    # Offsets beyond a range repeat its first or last step.
    steps[steps[:, 0] == 0, 0] = -_FAR
    steps[steps[:, 1] == rates.last_step(ends, layout.pace), 1] = _FAR
    return owners[taken], steps[taken]


def _on_line(owners: np.ndarray, steps: np.ndarray) -> np.ndarray:
    return owners * _STRETCH + np.minimum(steps, _FAR)


def _joined(pieces: list[np.ndarray]) -> np.ndarray:
    """Sorted, disjoint ranges, as two contiguous columns, which are quick to search."""
    return np.asfortranarray(ranges.union(np.concatenate([*pieces, _END_OF_LINE])))


def _free_steps(excluded: np.ndarray, places: np.ndarray) -> np.ndarray:
    """How many steps follow each place on the line before an excluded one."""
    following = excluded[:, 1].searchsorted(places)
    return excluded[following, 0] - places - 1
