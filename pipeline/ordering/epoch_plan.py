"""An epoch's plan: who gets which window, in what order. Pure arithmetic on window indices.

An epoch deals the windows that are left among the ranks. Resuming with other ranks starts a new *leg*:
the earlier legs are dealt again, which says what they took, and the rest is dealt afresh. A fixed-length
epoch that outlasts the data goes on with further *laps* over all of it.

Saved states are positions in these orders, so the orders must stay the same in every release.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from playshards.pipeline import draws
from playshards.pipeline.ordering.waves import ClipCosts, Line, Stretches, shuffled_in_waves

FILLER = -1  # the lap of a window that only evens out the ranks


@dataclass(frozen=True)
class Leg:
    """A stretch of an epoch under one job size. Each rank has taken `taken` windows of its share."""

    world_size: int
    pool_bytes: int = 0
    taken: int = 0
    decoded_bytes: int = 0  # in place of pool_bytes, for waves of decoded frames
    stretch: int = 0  # under "auto", in a part's own leg: the length of its stretches, if it has waves

    def per_worker(self, workers: int) -> "Leg":
        return Leg(self.world_size, self.pool_bytes // workers, self.taken, self.decoded_bytes // workers)


@dataclass(frozen=True)
class Share:
    """One consumer's windows in order. Only lap 0 is a window's first time in the epoch."""

    idx: np.ndarray
    laps: np.ndarray
    waves: np.ndarray = field(default_factory=lambda: np.empty(0, np.int64))  # where each one begins

    def __len__(self) -> int:
        return len(self.idx)

    @staticmethod
    def joined(shares: Sequence["Share"]) -> "Share":
        if len(shares) == 1:
            return shares[0]
        begins = np.cumsum([0, *map(len, shares)])
        return Share(
            np.concatenate([share.idx for share in shares]),
            np.concatenate([share.laps for share in shares]),
            np.concatenate([share.waves + begin for share, begin in zip(shares, begins)]),
        )

    def wave_edges(self, begin: int, end: int) -> list[int]:
        """Where the waves begin and end for someone who takes only the positions from `begin` to `end`."""
        return [begin, *(place for place in np.unique(self.waves).tolist() if begin < place < end), end]


@dataclass(frozen=True)
class EpochPlan:
    """One consumer's epoch: the part that each position draws from, and each part's windows in order."""

    sources: np.ndarray
    parts: list[Share]

    def __len__(self) -> int:
        return len(self.sources)

    def counts(self, begin: int, end: int) -> list[int]:
        """How many of these positions each part has."""
        if len(self.parts) == 1:
            return [end - begin]
        return np.bincount(self.sources[begin:end], minlength=len(self.parts)).tolist()


@dataclass(frozen=True)
class Worker:
    """One of a rank's DataLoader workers. They take turns, a batch at a time."""

    number: int = 0
    count: int = 1
    batch_size: int = 1

    def positions(self, length: int) -> np.ndarray | slice:
        if self.count == 1:
            return slice(None)
        return np.flatnonzero(np.arange(length) // self.batch_size % self.count == self.number)

    def stretch(self, length: int) -> slice:
        """As many windows as `positions`, but side by side."""
        rounds, rest = divmod(length, self.batch_size * self.count)

        def before(number: int) -> int:
            return rounds * self.batch_size * number + min(rest, self.batch_size * number)

        return slice(before(self.number), before(self.number + 1))


ALONE = Worker()


def share_length(windows: int, legs: Sequence[Leg]) -> int:
    """Windows per rank in the last leg, before any further lap."""
    for leg in legs[:-1]:
        windows = max(0, windows - leg.taken * leg.world_size)
    return -(-windows // legs[-1].world_size)


@dataclass(frozen=True)
class EpochOrder:
    """One dataset's shuffle for one epoch."""

    windows: int
    shuffle: str | None
    seed: int
    epoch: int
    clips: ClipCosts | None = None
    stretches: Stretches | None = None
    weights: np.ndarray | None = None

    def share(self, legs: Sequence[Leg], rank: int, length: int = 0, worker: Worker = ALONE) -> Share:
        """A rank's share of the last leg, followed by further laps until it has `length` windows."""
        shares = [self._deal(legs, rank, worker, lap=0)]
        while sum(map(len, shares)) < length:
            shares.append(self._deal(legs[-1:], rank, worker, lap=len(shares)))
        return Share.joined(shares)

    def keys(self, idx: np.ndarray, laps: np.ndarray) -> np.ndarray:
        """Each window's key for its size and other draws. It does not depend on who gets the window."""
        return draws.mix(self._draws_key, idx + laps.astype(np.int64) * self.windows)

    def in_waves(
        self, idx: np.ndarray, laps: np.ndarray | int, leg: Leg, key: int
    ) -> tuple[np.ndarray, np.ndarray]:
        """The order in which to serve windows that are lined up clip by clip, and where its waves begin."""
        if not len(idx):
            return np.empty(0, np.int64), np.zeros(1, np.int64)
        assert self.clips is not None
        if leg.decoded_bytes and self.stretches:
            groups = self.stretches.groups(idx, laps, leg.decoded_bytes, draws.key_of("stretches", key))
        else:
            groups = self.clips.groups(idx, laps)
        return shuffled_in_waves(groups, idx + laps * self.windows, leg.decoded_bytes or leg.pool_bytes, key)

    @cached_property
    def _draws_key(self) -> int:
        return draws.key_of("draws", self.seed, self.epoch)

    def _key(self, lap: int, leg: int) -> int:
        return draws.key_of("order", self.seed, self.epoch, lap, leg)

    def _deal(self, legs: Sequence[Leg], rank: int, worker: Worker, lap: int) -> Share:
        """The last leg's share of what the earlier ones have left."""
        length = share_length(self.windows, legs)
        if not length:
            return Share(np.empty(0, np.int64), _laps(0, 0, lap))
        if self.clips is not None:
            return self._deal_clips(self.clips, legs, rank, worker, lap)
        taken = sum(leg.taken * leg.world_size for leg in legs[:-1])
        places = np.arange(taken + rank, self.windows, legs[-1].world_size)
        filler = np.full(length - len(places), taken + rank % (self.windows - taken))
        mine, laps = worker.positions(length), _laps(len(places), len(filler), lap)
        idx = np.concatenate([places, filler])[mine]
        if self.shuffle == "global":
            idx = draws.permuted(self._key(lap, 0), self.windows, idx)
        return Share(idx, laps[mine])

    def _deal_clips(
        self, clips: ClipCosts, legs: Sequence[Leg], rank: int, worker: Worker, lap: int
    ) -> Share:
        left = np.arange(self.windows)
        for number, earlier in enumerate(legs[:-1]):
            left = self._left_after(left, clips, earlier, self._key(lap, number))
        leg, key = legs[-1], self._key(lap, len(legs) - 1)
        # Each worker has clips of its own, or all of them would fetch every clip of the rank.
        part = Line(left, clips.of_window[left], key).part(rank, leg.world_size)
        mine = worker.stretch(share_length(self.windows, legs))
        order, waves = self.in_waves(part[mine], 0, leg.per_worker(worker.count), key)
        idx = part[mine][order]
        # The filler repeats the last window, whose clip is at hand.
        filler = (idx if len(idx) else left)[-1:][: mine.stop - mine.start - len(idx)]
        return Share(np.concatenate([idx, filler]), _laps(len(idx), len(filler), lap), waves)

    def _left_after(self, left: np.ndarray, clips: ClipCosts, leg: Leg, key: int) -> np.ndarray:
        remains = np.zeros(self.windows, bool)
        line = Line(left, clips.of_window[left], key)
        for rank in range(leg.world_size):
            part = line.part(rank, leg.world_size)
            remains[part[self.in_waves(part, 0, leg, key)[0][leg.taken :]]] = True
        return np.flatnonzero(remains)


def _laps(real: int, fillers: int, lap: int) -> np.ndarray:
    return np.repeat(np.array([lap, FILLER], np.int32), [real, fillers])
