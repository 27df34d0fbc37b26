"""One part's endless line of shuffles.

A *lap* gives each of a part's windows once, or as often as its weight asks. Its places are dealt to the
ranks like cards, so one count says how far all ranks have got. A *leg* is the piece of a lap that one job
has taken. A job with other ranks or another budget begins a new leg, over the windows that are left.

Saved states are positions in these orders. Any change to this arithmetic needs a migration.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from playshards.pipeline import draws
from playshards.pipeline.ordering.part import Part
from playshards.pipeline.ordering.waves import shuffled_in_waves, stretch_begins
from playshards.shard_tools import ranges
from playshards.shard_tools.sizes import ceil_div

MIGRATED_LAP = -1  # the windows that a state of an earlier release had left

_HANDS_PER_RANK = 1024  # so many runs of neighbouring windows sample a part well, and are quick to shuffle
_NO_WAVES = np.empty(0, np.int64)


@dataclass(frozen=True)
class Leg:
    """All that decides a leg's order, and how much of it has been taken.

    Attributes:
        ranks: The number of ranks.
        in_order: 0 for a shuffle. Otherwise so many evenly spaced windows come first, in their order.
        stretch: The most windows in a stretch.
        key_step: The rows from one key frame to the next.
        per_wave: The stretches in a wave, or 0 for no waves.
        key: Seeds all laps of the line.
        lap: The lap's number.
        first_rank: The rank that gets the leg's first window.
        taken: How many windows all ranks together have taken.
    """

    ranks: int
    in_order: int
    stretch: int
    key_step: int
    per_wave: int
    key: int = 0
    lap: int = 0
    first_rank: int = 0
    taken: int = 0

    @property
    def rule(self) -> "Leg":
        """What the job has decided, without the place in the line."""
        return replace(self, key=0, lap=0, first_rank=0, taken=0)

    def seat(self, rank: int) -> int:
        """How many ranks are dealt a window before this one."""
        return (rank - self.first_rank) % self.ranks

    def dealt_to(self, rank: int, count: int) -> int:
        """How many of the leg's first windows go to this rank."""
        return ceil_div(count - self.seat(rank), self.ranks)


Place = tuple[Leg, ...]
"""A place in a part's line: the legs of the lap under way."""


def lap_size(part: Part, lap: int) -> int:
    if lap == MIGRATED_LAP:
        assert part.migrated is not None
        return len(part.migrated[0])
    return part.size


def left_in_lap(part: Part, place: Place) -> int:
    return lap_size(part, place[-1].lap) - sum(leg.taken for leg in place)


def taken_since(part: Part, place: Place, lap: int) -> int:
    """How many windows lie between the beginning of that lap and this place."""
    taken = sum(leg.taken for leg in place)
    if place[-1].lap == lap:
        return taken
    return lap_size(part, lap) + (place[-1].lap - lap - 1) * part.size + taken


def with_new_leg(place: Place, rule: Leg, first_rank: int) -> Place:
    """The same place, from which another job goes on."""
    leg = replace(rule, key=place[-1].key, lap=place[-1].lap, first_rank=first_rank)
    return (*(earlier for earlier in place if earlier.taken), leg)


def advanced(part: Part, place: Place, count: int) -> Place:
    """The place that lies so many windows further on."""
    leg = place[-1]
    left = left_in_lap(part, place)
    if count < left:
        return (*place[:-1], replace(leg, taken=leg.taken + count))
    whole_laps, taken = divmod(count - left, part.size)
    first_rank = (leg.first_rank + leg.taken + count - taken) % leg.ranks
    return (replace(leg, lap=leg.lap + 1 + whole_laps, first_rank=first_rank, taken=taken),)


def taken_by_rank(
    part: Part, place: Place, count: int, rank: int
) -> Iterator[tuple[int, np.ndarray, np.ndarray, np.ndarray]]:
    """A rank's share of the line's next `count` windows.

    Yields:
        For each lap: its number, the windows, their copy numbers, and where waves begin among them. A
        window's copy number is 0, unless its weight has put it into the lap several times.
    """
    while count:
        leg = place[-1]
        own_count = min(count, left_in_lap(part, place))
        begin = leg.dealt_to(rank, leg.taken)
        end = leg.dealt_to(rank, leg.taken + own_count)
        if begin < end:
            idx, copies, waves = _remembered_share(part, place, rank)
            if len(waves):
                waves = np.r_[0, waves[(begin < waves) & (waves < end)] - begin]
            yield leg.lap, idx[begin:end], copies[begin:end], waves
        place = advanced(part, place, own_count)
        count -= own_count


def windows_left(part: Part, place: Place) -> np.ndarray:
    """The windows that the lap has yet to give, to any rank."""
    lap = _lap_windows(part, place[-1])
    left = _left_after(part, lap, place)
    return _windows_of(lap, left)[0]


def any_window(part: Part) -> int:
    """A window that may be drawn."""
    if part.weights is None:
        return 0
    return int(part.weights.argmax())


# A lap's windows in ascending order, with their copy numbers. None stands for every window once.
_Lap = tuple[np.ndarray, np.ndarray] | None


def _lap_windows(part: Part, leg: Leg) -> _Lap:
    if leg.lap == MIGRATED_LAP:
        return part.migrated
    if part.weights is None:
        return None
    # Evenly spaced points on the summed weights, so that any run of windows gets its share to within one.
    sums = np.cumsum(part.weights / part.weights.max())
    offset = ((draws.key_of("weights", leg.key, leg.lap) >> 44) + 0.5) / (1 << 20)
    ends = np.floor(sums / sums[-1] * part.size + offset).astype(np.int64)
    counts = np.diff(ends, prepend=0)
    return np.repeat(np.arange(len(counts)), counts), ranges.counting(counts)


def _windows_of(lap: _Lap, numbers: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    if lap is None:
        return numbers, np.broadcast_to(0, len(numbers))
    return lap[0][numbers], lap[1][numbers]


def _remembered_share(part: Part, place: Place, rank: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """A rank's windows of the whole last leg, their copy numbers, and where its waves begin."""
    *earlier, leg = place
    subject = (tuple(earlier), replace(leg, taken=0), rank)
    latest = part.latest_share
    if latest is None or latest[0] != subject:
        lap = _lap_windows(part, leg)
        left = None
        if earlier:
            left = _left_after(part, lap, tuple(earlier))
        numbers, waves = _share(part, lap, left, leg, len(earlier), rank)
        latest = (subject, (*_windows_of(lap, numbers), waves))
        part.latest_share = latest
    return latest[1]


def _left_after(part: Part, lap: _Lap, legs: Place) -> np.ndarray:
    """The numbers within the lap that these legs have not taken. Each leg is dealt again to find out."""
    remains = np.ones(lap_size(part, legs[-1].lap), bool)
    left = None
    for number, leg in enumerate(legs):
        for rank in range(leg.ranks):
            if taken := leg.dealt_to(rank, leg.taken):
                numbers, _ = _share(part, lap, left, leg, number, rank)
                remains[numbers[:taken]] = False
        left = np.flatnonzero(remains)
    assert left is not None
    return left


def _share(
    part: Part, lap: _Lap, left: np.ndarray | None, leg: Leg, leg_number: int, rank: int
) -> tuple[np.ndarray, np.ndarray]:
    """Which numbers of the lap a rank serves, in order, and where its waves begin.

    `left` has the numbers that the leg deals, or is None for all.
    """
    count = lap_size(part, leg.lap) if left is None else len(left)
    key = draws.key_of(leg.key, leg.lap, leg_number)
    if leg.in_order:
        numbers = _in_order(count, leg, rank)
    else:
        numbers = _random_hands(count, leg, rank, key)
    if left is not None:
        numbers = left[numbers]
    if leg.in_order:
        return numbers, _NO_WAVES

    key = draws.key_of(key, rank)
    if not leg.per_wave:
        return numbers[draws.permutation(key, len(numbers))], _NO_WAVES
    begins = stretch_begins(part, _windows_of(lap, numbers)[0], leg.stretch, leg.key_step)
    order, waves = shuffled_in_waves(begins, len(numbers), leg.per_wave, key >> 1)
    return numbers[order], waves


def _in_order(count: int, leg: Leg, rank: int) -> np.ndarray:
    """A rank's numbers without a shuffle. An epoch that takes only some takes them from all over the part."""
    if leg.in_order >= count:
        return np.arange(leg.seat(rank), count, leg.ranks)
    spaced = np.arange(leg.in_order) * count // leg.in_order
    others = np.delete(np.arange(count), spaced)
    return np.concatenate([spaced, others])[leg.seat(rank) :: leg.ranks]


def _random_hands(count: int, leg: Leg, rank: int, key: int) -> np.ndarray:
    """A rank's numbers, ascending. They are dealt in runs, so that no rank handles another's windows."""
    if leg.ranks == 1:
        return np.arange(count)
    stretches_per_hand = max(1, count // (leg.ranks * _HANDS_PER_RANK * leg.stretch))
    hand = stretches_per_hand * leg.stretch
    if leg.stretch > 4 * leg.key_step:
        hand -= leg.key_step  # it then needs no further stretch if it begins between key frames

    # The hands are lined up at random, with the short one last, and each rank takes a piece of that line.
    whole_hands = count // hand
    lined_up = np.r_[draws.permutation(key, whole_hands), whole_hands]
    each, spare = divmod(count, leg.ranks)
    begin = leg.seat(rank) * each + min(leg.seat(rank), spare)
    hands, within = np.divmod(np.arange(begin, begin + leg.dealt_to(rank, count)), hand)
    return np.sort(lined_up[hands] * hand + within)
