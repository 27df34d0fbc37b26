"""The "auto" shuffle, and weights: mixing is fixed, and the budget only buys speed. Pure arithmetic.

A part's *draws* are the windows of its epoch in index order, each as often as its weight asks. They are cut
into stretches, which are shuffled, dealt among the ranks and served in waves. A wave always has enough
stretches for a batch to take each window from another one. Where no stretch is short enough for that, the
draws are simply permuted.

Saved states are positions in these orders, so the arithmetic must stay the same in every release.
"""

import math
from collections.abc import Callable
from itertools import pairwise

import numpy as np

from playshards.pipeline import draws
from playshards.pipeline.ordering.epoch_plan import EpochOrder, Leg, Share
from playshards.pipeline.ordering.waves import Line, Stretches, first_groups, runs
from playshards.shard_tools import ranges

# The stretches in a wave: never fewer, as many before any memory goes to a cache, and never more.
_FEWEST, _ENOUGH, _MOST = 48, 128, 512
_WORTH_CACHING = 16  # data of up to so many budgets
_LONG_READ = 8  # the frames in a stretch of larger data, which is often remote, if its waves can afford that
_KEPT_PER_WASTED = 8
_LEAST_RUNS, _LONGEST_RUN = 64, 256  # of neighbouring windows, where an epoch takes only some of a part
_BLOCK = 1 << 18  # windows handled at once, which bounds temporary memory
_U32 = np.uint64(32)


class AutoStretches(Stretches):
    def choose(self, windows: int, budget: int, share: float, all_bytes: int) -> tuple[int, int]:
        """The length of the stretches and the memory for their waves, or (0, 0) for a global shuffle.

        `windows` and `budget` are one consumer's, and `share` is how much of a batch these windows make up.
        """
        fewest, enough, most = (max(4, math.ceil(count * share)) for count in (_FEWEST, _ENOUGH, _MOST))
        caching = all_bytes <= _WORTH_CACHING * budget
        spare = budget // 8 if caching else budget // 2
        free = 1 if caching else min(_LONG_READ, spare // max(1, enough * int(self.most_bytes(1, 1))))
        waste = self.overhang() and self.overhang() + self.step - 1
        wanted = -(-max(1, free, _KEPT_PER_WASTED * waste) // self.step) * self.step
        for length in range(min(wanted, int(np.diff(self.clip_rows).max()), windows // enough), 1, -1):
            cost, stretches = max(1, int(self.most_bytes(length, length))), windows // length
            wave = min(budget // 2, max(enough * cost, min(most * cost, spare)))
            room = wave // cost - 1
            whole_steps = length < self.step or length % self.step == 0
            if whole_steps and room >= fewest and stretches // -(-stretches // room) >= fewest:
                return length, 2 * wave
        return 0, 0

    def openings(self, idx: Callable[[slice], np.ndarray], count: int, length: int) -> np.ndarray:
        """Which of `count` ascending windows begin a stretch. Each clip is cut into equal ones."""
        sizes, unit = np.diff(self.clip_rows), self.step if length >= self.step else 1
        lengths = -(-sizes // (-(-sizes // length) * unit)) * unit
        opens = np.ones(count, bool)
        for begin in range(0, count - 1, _BLOCK):
            rows = self.spec.start_rows(idx(slice(begin, begin + _BLOCK + 1)))
            clips = self.clip_rows.searchsorted(rows, "right") - 1
            firsts = rows - (rows - self.clip_rows[clips]) % lengths[clips]
            opens[begin + 1 : begin + len(rows)] = (firsts[1:] != firsts[:-1]) | (rows[1:] < rows[:-1])
        return np.flatnonzero(opens)


def sampled(weights: np.ndarray, total: int, key: int) -> np.ndarray:
    """Counts that add up to the total. Any run of windows gets its share of it to within one."""
    sums = np.cumsum(weights / weights.max())
    offset = ((key >> 44) + 0.5) / (1 << 20)
    return np.diff(np.floor(sums / sums[-1] * total + offset).astype(np.int64), prepend=0)


class AutoDraws:
    """The window and lap of each of a part's draws, and the order in which a leg serves them."""

    def __init__(self, order: EpochOrder, quota: int) -> None:
        self._order, self._quota, self._round = order, quota, 0
        self._table: tuple[np.ndarray, np.ndarray] | None = None  # without one, draw n is window n

    def of_round(self, number: int) -> np.ndarray:
        order, self._round = self._order, number
        if order.weights is not None or self._quota != order.windows:
            counts = self._counts(draws.key_of("draws of a part", order.seed, order.epoch, number))
            laps = ranges.counting(counts) + number * (int(counts.max()) + 2)
            self._table = np.repeat(np.arange(order.windows), counts), laps.astype(np.int32)
        return np.arange(self._quota, dtype=np.int32 if self._quota < 1 << 31 else np.int64)

    def windows(self, numbers: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        if self._table is None:
            return numbers, np.broadcast_to(np.int32(self._round), len(numbers))
        return self._table[0][numbers], self._table[1][numbers]

    def server(
        self, left: np.ndarray, leg: Leg, key: int
    ) -> Callable[[np.ndarray], tuple[Share, np.ndarray]]:
        """Line these draws up. The result serves some places of the line, and says which draws those are."""
        key = draws.key_of(key, self._order.seed)
        line = _StretchLine(self, self._order, left, leg, key) if leg.stretch and len(left) else None

        def serve(places: np.ndarray) -> tuple[Share, np.ndarray]:
            if line and len(places):
                numbers, waves = line.served(int(places[0]), int(places[-1]) + 1)
            else:
                numbers, waves = left[draws.permuted(key, len(left), places)], np.empty(0, np.int64)
            return Share(*self.windows(numbers), waves), numbers

        return serve

    def _counts(self, key: int) -> np.ndarray:
        """How often each window is drawn: whole laps, and then some runs of one more."""
        count, weights = self._order.windows, self._order.weights
        lap = count if weights is None else int(np.count_nonzero(weights))
        laps, rest = divmod(self._quota, lap)
        counts = np.full(count, laps) if weights is None else sampled(weights, laps * lap, key)
        if rest:
            key, idx = draws.key_of(key, "rest"), np.arange(count)
            idx = idx if weights is None else np.repeat(idx, sampled(weights, lap, key))
            run = min(_LONGEST_RUN, max(1, rest // _LEAST_RUNS))
            counts += np.bincount(Line(idx, idx // run, key).part()[:rest], minlength=count)
        return counts


class _StretchLine:
    """Draws lined up stretch by stretch, with the stretches shuffled."""

    def __init__(self, part: AutoDraws, order: EpochOrder, left: np.ndarray, leg: Leg, key: int) -> None:
        assert isinstance(order.stretches, AutoStretches)
        self._part, self._stretches, self._budget, self._key = part, order.stretches, leg.decoded_bytes, key
        begins = order.stretches.openings(lambda span: part.windows(left[span])[0], len(left), leg.stretch)
        counts = np.diff(begins, append=len(left))
        if counts.max() > 2 * leg.stretch:
            # Repeats share their stretch's frames, but too many would crowd its wave. They form further ones.
            layers = -(-counts // (2 * leg.stretch))
            groups = np.repeat(np.cumsum(layers) - layers, counts)
            groups += ranges.counting(counts) % np.repeat(layers, counts)
            by_group = np.argsort(groups, kind="stable")
            left, (begins, counts) = left[by_group], runs(groups[by_group])
        shuffled = draws.permuted(key, len(begins), np.arange(len(begins)))
        self._left, self._begins, self._ends = left, begins[shuffled], np.cumsum(counts[shuffled])

    def served(self, begin: int, end: int) -> tuple[np.ndarray, np.ndarray]:
        """The draws at these places in the order they are served, and where each wave begins."""
        first, last = self._ends.searchsorted([begin, end - 1], "right")
        edges = np.r_[begin, self._ends[first:last], end] - begin
        begins, counts = self._begins[first : last + 1].copy(), np.diff(edges)
        begins[0] += begin - (self._ends[first - 1] if first else 0)
        costs = np.empty(len(counts), np.int64)
        for block in (slice(n, n + _BLOCK) for n in range(0, len(counts), _BLOCK)):
            ends = (self._left[begins[block]], self._left[begins[block] + counts[block] - 1])
            low, high = (self._stretches.spec.start_rows(self._part.windows(numbers)[0]) for numbers in ends)
            costs[block] = self._stretches.most_bytes(high - low + 1, counts[block])
        firsts, numbers = first_groups(costs, self._budget), np.empty(end - begin, self._left.dtype)
        for a, b in pairwise([*firsts.tolist(), len(counts)]):
            wave = self._left[np.repeat(begins[a:b], counts[a:b]) + ranges.counting(counts[a:b])]
            numbers[edges[a] : edges[b]] = wave[_in_turn(draws.mix(self._key, wave), counts[a:b])]
        return numbers, edges[firsts]


def _in_turn(random: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Visit the stretches in rounds, with at least half a round between two windows of one stretch."""
    stretch, rounds = np.repeat(np.arange(len(counts), dtype=np.uint64), counts), np.repeat(counts, counts)
    shuffled = np.argsort(stretch << _U32 | random >> _U32, kind="stable")
    phases = np.repeat(draws.mix(random[np.cumsum(counts) - counts], 0) >> _U32, counts)
    delays = (phases + (random[shuffled] & np.uint64(0x7FFFFFFF))).astype(np.int64)
    moments = ((ranges.counting(counts) << 32) + delays) % (rounds << 32) // rounds
    return shuffled[np.argsort(moments, kind="stable")]
