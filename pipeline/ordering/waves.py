"""Shuffling within bounded memory: groups of neighbouring windows, served in waves. Pure arithmetic.

Saved states are positions in these orders, so the arithmetic must stay the same in every release.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from playshards.pipeline import draws
from playshards.pipeline.windows.spec import WindowSpec
from playshards.shard_tools import ranges

_TYPICAL_STRETCH = 256
_MIXING = 6  # the higher, the shorter the stretches
_LEAST_WINDOWS = 4  # two waves, each with room for two windows that share no frame


@dataclass(frozen=True)
class Groups:
    """Windows lined up group by group: their places in the list they came from, and each group's needs."""

    places: np.ndarray
    counts: np.ndarray
    bytes: np.ndarray


@dataclass(frozen=True)
class ClipCosts:
    """The clip that each window starts in, and the most stored bytes that a clip's windows need."""

    of_window: np.ndarray
    bytes: np.ndarray

    def groups(self, idx: np.ndarray, laps: np.ndarray | int = 0) -> Groups:
        """For windows that are lined up clip by clip."""
        clips = self.of_window[idx]
        begins, counts = runs(clips + laps * len(self.bytes))
        return Groups(np.arange(len(idx)), counts, self.bytes[clips[begins]])


def runs(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Where each run of equal values begins, and its length."""
    begins = np.flatnonzero(np.r_[True, values[1:] != values[:-1]])
    return begins, np.diff(begins, append=len(values))


class Line:
    """Windows lined up group by group, with the groups shuffled. Cutting it splits few groups."""

    def __init__(self, windows: np.ndarray, groups: np.ndarray, key: int) -> None:
        begins, counts = runs(groups)
        order = np.argsort(draws.mix(key, groups[begins]), kind="stable")
        self._windows, ends = windows, np.cumsum(counts[order])
        self._places = np.stack([ends - counts[order], ends - 1], axis=1)
        self._shifts = begins[order] - self._places[:, 0]

    def part(self, number: int = 0, parts: int = 1) -> np.ndarray:
        begin, end = (len(self._windows) * n // parts for n in (number, number + 1))
        first, last = np.searchsorted(self._places[:, 1], [begin, end - 1])
        places = (
            np.clip(self._places[first : last + 1], begin, end - 1) + self._shifts[first : last + 1, None]
        )
        return self._windows[ranges.frame_ids(places)] if end > begin else self._windows[:0]


def first_groups(costs: np.ndarray, budget: int) -> np.ndarray:
    """The group that opens each wave. Two waves fit in the budget: one in use, and one arriving."""
    # Equal waves, so that none is a small remainder. A wave can exceed the mean by one group.
    total, room = int(costs.sum()), budget // 2 - int(costs.max())
    mean = total if total <= budget // 2 else -(-total // -(-total // max(1, room)))
    return runs((np.cumsum(costs) - costs) // max(1, mean))[0]


def shuffled_in_waves(
    groups: Groups, ids: np.ndarray, budget: int, key: int
) -> tuple[np.ndarray, np.ndarray]:
    """The order in which to serve the windows with these distinct ids, and where each wave begins."""
    firsts, begins = first_groups(groups.bytes, budget), np.r_[0, np.cumsum(groups.counts)]
    order = np.empty_like(groups.places)
    for first, end in zip(firsts, [*firsts[1:], len(groups.counts)]):
        wave = groups.places[begins[first] : begins[end]]
        order[begins[first] : begins[end]] = wave[
            _interleaved(draws.mix(key, ids[wave]), groups.counts[first:end])
        ]
    return order, begins[firsts]


def _interleaved(random: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Spread each group's windows, shuffled, evenly over the wave, so that a batch rarely has one twice."""
    group = np.repeat(np.arange(len(counts), dtype=np.uint64), counts)
    within_groups = np.argsort(group << np.uint64(32) | random >> np.uint64(32), kind="stable")
    jitter = (random[within_groups] & np.uint64(0xFFFFFFFF)).astype(np.int64)
    moments = ((ranges.counting(counts) << 32) + jitter) // np.repeat(counts, counts)
    return within_groups[np.argsort(moments, kind="stable")]


class Stretches:
    """What windows cost once decoded, and the stretches of clips that decoded waves are made of.

    A wave mixes better the more stretches it holds, but each stretch also decodes the frames that its last
    windows reach beyond it. `clip_rows` has each clip's first row. Decoding can begin without waste every
    `step` rows of a clip.
    """

    def __init__(
        self, spec: WindowSpec, frame_bytes: Mapping[str, int], clip_rows: np.ndarray, step: int
    ) -> None:
        self.spec, self.clip_rows, self.step = spec, clip_rows, step
        self._reads = []
        for output in spec.outputs.counted_reads:
            layout = spec.outputs.layouts[output.layout]
            lowest, highest = layout.extent(spec.table.max_size)
            self._reads.append((frame_bytes[output.field], highest - lowest, len(layout.entries)))
        self._row_bytes = max(1, sum(size for size, _, _ in self._reads))
        self.least_budget = max(1, _LEAST_WINDOWS * int(self.most_bytes(1, 1)))

    def groups(self, idx: np.ndarray, laps: np.ndarray | int, budget: int, key: int) -> Groups:
        """These windows by stretch, with the stretches shuffled."""
        rows = self.spec.start_rows(idx)
        stretches = self._first_rows(rows, budget) + laps * self.clip_rows[-1]
        places = Line(np.arange(len(idx)), stretches, key).part()
        return Groups(places, *self._needs(rows[places], stretches[places]))

    def waves_in_order(self, idx: np.ndarray, budget: int) -> np.ndarray:
        """Where waves begin for windows whose order is to stay."""
        rows = self.spec.start_rows(idx)
        counts, costs = self._needs(rows, self._first_rows(rows, budget))
        return (np.cumsum(counts) - counts)[first_groups(costs, budget)]

    def most_bytes(self, span: Any, count: Any) -> Any:
        """For `count` windows whose starts lie within `span` rows."""
        return sum(size * np.minimum(span + reach, entries * count) for size, reach, entries in self._reads)

    def overhang(self) -> int:
        """How many frames a typical stretch needs beyond one for each of its windows."""
        typical = int(self.most_bytes(_TYPICAL_STRETCH, _TYPICAL_STRETCH)) // self._row_bytes
        return max(0, typical - _TYPICAL_STRETCH)

    def _needs(self, rows: np.ndarray, stretches: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        begins, counts = runs(stretches)
        spans = np.maximum.reduceat(rows, begins) - np.minimum.reduceat(rows, begins) + 1
        return counts, self.most_bytes(spans, counts) + np.zeros_like(counts)

    def _first_rows(self, rows: np.ndarray, budget: int) -> np.ndarray:
        """The first row of the stretch that holds each row."""
        clip_firsts = self.clip_rows[self.clip_rows.searchsorted(rows, "right") - 1]
        return rows - (rows - clip_firsts) % self._length(budget // 2)

    def _length(self, wave_bytes: int) -> int:
        """The geometric mean of a wave's frames and a stretch's waste, which weighs both alike."""
        waste = self.overhang() + max(4, self.step // 2)
        length = max(1, math.isqrt(waste * (wave_bytes // self._row_bytes) // _MIXING))
        if 2 * length >= self.step:
            length = max(1, length // self.step) * self.step
        while length > 1 and 2 * self.most_bytes(length, length) > wave_bytes:
            length //= 2
        return length
