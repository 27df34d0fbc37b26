"""Who gets which window of which part of a mixture. Pure arithmetic, the same in every release.

An epoch has a fixed number of *draws* from each part. Draw v of a part with n windows is place v % n of
its shuffle number v // n. Each part's draws are dealt among the ranks, and a rank spreads its draws from each
part evenly over its share. Legs and further laps work as in epoch_plan.py.
"""

from collections.abc import Callable, Sequence
from fractions import Fraction
from itertools import pairwise

import numpy as np

from playshards.pipeline import draws
from playshards.pipeline.ordering.auto import AutoDraws
from playshards.pipeline.ordering.epoch_plan import (
    ALONE,
    FILLER,
    EpochOrder,
    EpochPlan,
    Leg,
    Share,
    Worker,
    share_length,
)
from playshards.pipeline.ordering.waves import Line, runs
from playshards.shard_tools import ranges


def apportioned(total: int, weights: Sequence[float]) -> list[int]:
    """Whole numbers that add up to the total, each within one of its exact share."""
    sums = np.cumsum(np.array([Fraction(0), *map(Fraction, weights)], dtype=object))
    ends = [round(total * part / sums[-1]) for part in sums]
    return [end - begin for begin, end in pairwise(ends)]


class _Draws:
    """The window and lap of each of a part's draws."""

    def __init__(self, order: EpochOrder, quota: int) -> None:
        self.order, self._quota = order, quota
        self._laps_per_round = -(-quota // order.windows)
        self._line = -1, np.empty(0, np.int64)

    def of_round(self, number: int) -> np.ndarray:
        return np.arange(self._quota) + number * self._laps_per_round * self.order.windows

    def windows(self, numbers: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """For ascending draws."""
        laps, idx = np.divmod(numbers, self.order.windows)
        for begin, count in zip(*runs(laps)) if len(laps) else ():
            idx[begin : begin + count] = self._shuffled(int(laps[begin]), idx[begin : begin + count])
        return idx, laps.astype(np.int32)

    def server(
        self, left: np.ndarray, leg: Leg, key: int
    ) -> Callable[[np.ndarray], tuple[Share, np.ndarray]]:
        """The result gives some places of `left` as windows in the order they are served, and their draws."""

        def serve(places: np.ndarray) -> tuple[Share, np.ndarray]:
            idx, laps = self.windows(numbers := left[places])
            if self.order.clips is None:
                return Share(idx, laps), numbers
            order, waves = self.order.in_waves(
                idx, laps.astype(np.int64), leg, draws.key_of(key, self.order.seed)
            )
            return Share(idx[order], laps[order], waves), numbers[order]

        return serve

    def _shuffled(self, lap: int, places: np.ndarray) -> np.ndarray:
        order, count = self.order, self.order.windows
        key = draws.key_of("draws of a part", order.seed, order.epoch, lap)
        if order.shuffle == "global":
            return draws.permuted(key, count, places)
        if order.clips is None:  # a lap that is cut short takes windows from all over the part
            return places * count // min(count, self._quota - lap % self._laps_per_round * count)
        if self._line[0] != lap:
            self._line = lap, Line(np.arange(count), order.clips.of_window, key).part()
        return self._line[1][places]


class MixtureOrder:
    """`divide` gives each part's own leg, for one of so many workers."""

    def __init__(
        self,
        orders: Sequence[EpochOrder],
        quotas: Sequence[int],
        divide: Callable[[Leg, int], list[Leg]],
        key: int,
    ) -> None:
        self._parts = [
            (AutoDraws if order.shuffle == "auto" or order.weights is not None else _Draws)(order, quota)
            for order, quota in zip(orders, quotas)
        ]
        self._total, self._divide, self._key = sum(quotas), divide, key
        self._in_waves = orders[0].shuffle in ("streaming", "auto")

    def share(self, legs: Sequence[Leg], rank: int, length: int = 0, worker: Worker = ALONE) -> EpochPlan:
        """A rank's share of the last leg, followed by further rounds until it has `length` windows."""
        rounds = [self._deal(legs, rank, worker, 0)]
        while sum(map(len, rounds)) < length:
            rounds.append(self._deal(legs[-1:], rank, worker, len(rounds)))
        parts = [Share.joined(shares) for shares in zip(*(mixed.parts for mixed in rounds))]
        return EpochPlan(np.concatenate([mixed.sources for mixed in rounds]), parts)

    def _deal(self, legs: Sequence[Leg], rank: int, worker: Worker, number: int) -> EpochPlan:
        left = [part.of_round(number) for part in self._parts]
        for step, leg in enumerate(legs[:-1]):
            left = self._left_after(left, leg, draws.key_of(self._key, number, step))
        leg, key = legs[-1], draws.key_of(self._key, number, len(legs) - 1)
        length = share_length(self._total, legs)
        sources, chunks = _dealt(left, rank, leg.world_size, key)

        # With waves, each worker has clips of its own.
        mine = np.zeros(length, bool)
        mine[worker.stretch(length) if self._in_waves else worker.positions(length)] = True
        needs_filler, mine = bool(mine[len(sources) :].any()), mine[: len(sources)]
        shares = [
            part.server(numbers, own, key)(np.arange(*chunk, dtype=numbers.dtype)[mine[sources == n]])[0]
            for n, (part, numbers, chunk, own) in enumerate(
                zip(self._parts, left, chunks, self._divide(leg, worker.count))
            )
        ]
        sources = sources[mine]
        if needs_filler:  # it repeats the last window, whose frames are at hand
            source = int(sources[-1]) if len(sources) else int(np.argmax(list(map(len, left))))
            idx = (
                shares[source].idx[-1:] if len(sources) else self._parts[source].windows(left[source][-1:])[0]
            )
            shares[source] = Share.joined([shares[source], Share(idx, np.array([FILLER], np.int32))])
            sources = np.append(sources, sources.dtype.type(source))
        return EpochPlan(sources, shares)

    def _left_after(self, left: list[np.ndarray], leg: Leg, key: int) -> list[np.ndarray]:
        remains: list[list[np.ndarray]] = [[] for _ in left]
        servers = [
            part.server(numbers, own, key)
            for part, numbers, own in zip(self._parts, left, self._divide(leg, 1))
        ]
        for rank in range(leg.world_size):
            sources, chunks = _dealt(left, rank, leg.world_size, key)
            taken = np.bincount(sources[: leg.taken], minlength=len(left))
            for found, serve, chunk, count in zip(remains, servers, chunks, taken):
                found.append(serve(np.arange(*chunk))[1][count:])
        return [np.sort(np.concatenate(found)) for found in remains]


def _dealt(
    left: list[np.ndarray], rank: int, ranks: int, key: int
) -> tuple[np.ndarray, list[tuple[int, int]]]:
    """The part at each of a rank's positions, and where its run of each part's draws begins and ends."""
    # Counted as if all draws were dealt like cards, so that the ranks' totals differ by at most one.
    rounds, rest = np.divmod(np.cumsum([0, *map(len, left)]), ranks)
    begins, ends = (np.diff(rounds * n + np.minimum(rest, n)) for n in (rank, rank + 1))
    counts, chunks = ends - begins, list(zip(begins.tolist(), ends.tolist()))
    if len(left) == 1:
        return np.zeros(counts[0], np.int8), chunks
    phases = (draws.mix(draws.key_of(key, rank), np.arange(len(left))) >> np.uint64(32)).astype(np.int64)
    moments = ((ranges.counting(counts) << 32) + np.repeat(phases, counts)) // np.repeat(counts, counts)
    sources = np.repeat(np.arange(len(left), dtype=np.int32), counts)[np.argsort(moments, kind="stable")]
    return sources, chunks
