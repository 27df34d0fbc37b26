"""What windows cost once decoded, and the stretches of clips that decoded waves are made of.

A wave mixes better the more stretches it holds, but each stretch also decodes the frames that its last
windows reach beyond it. Saved states depend on this arithmetic, so it must stay the same in every release.
"""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from playshards.pipeline.ordering.waves import Groups, Line, first_groups, runs
from playshards.pipeline.windows.spec import WindowSpec

_TYPICAL_STRETCH = 256
_MIXING = 6  # the higher, the shorter the stretches
_LEAST_WINDOWS = 4  # two waves, each with room for two windows that share no frame


class Stretches:
    """`clip_rows` has each clip's first row. Decoding can begin without waste every `step` rows of a clip."""

    def __init__(
        self, spec: WindowSpec, frame_bytes: Mapping[str, int], clip_rows: np.ndarray, step: int
    ) -> None:
        self._spec, self._clip_rows, self._step = spec, clip_rows, step
        self._reads = []
        for output in spec.outputs.reads:
            layout = spec.outputs.layouts[output.layout]
            lowest, highest = layout.extent(spec.table.max_size)
            self._reads.append((frame_bytes[output.field], highest - lowest, len(layout.entries)))
        self._row_bytes = max(1, sum(size for size, _, _ in self._reads))
        self.all_bytes = sum(frame_bytes.values()) * int(clip_rows[-1])
        self.least_budget = max(1, _LEAST_WINDOWS * int(self._most_bytes(1, 1)))

    def groups(self, idx: np.ndarray, laps: np.ndarray | int, budget: int, key: int) -> Groups:
        """These windows by stretch, with the stretches shuffled."""
        rows = self._spec.start_rows(idx)
        stretches = self._first_rows(rows, budget) + laps * self._clip_rows[-1]
        places = Line(np.arange(len(idx)), stretches, key).part()
        return Groups(places, *self._needs(rows[places], stretches[places]))

    def waves_in_order(self, idx: np.ndarray, budget: int) -> np.ndarray:
        """Where waves begin for windows whose order is to stay."""
        rows = self._spec.start_rows(idx)
        counts, costs = self._needs(rows, self._first_rows(rows, budget))
        return (np.cumsum(counts) - counts)[first_groups(costs, budget)]

    def _most_bytes(self, span: Any, count: Any) -> Any:
        """For `count` windows whose starts lie within `span` rows."""
        return sum(size * np.minimum(span + reach, entries * count) for size, reach, entries in self._reads)

    def _needs(self, rows: np.ndarray, stretches: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        begins, counts = runs(stretches)
        spans = np.maximum.reduceat(rows, begins) - np.minimum.reduceat(rows, begins) + 1
        return counts, self._most_bytes(spans, counts) + np.zeros_like(counts)

    def _first_rows(self, rows: np.ndarray, budget: int) -> np.ndarray:
        """The first row of the stretch that holds each row."""
        clip_firsts = self._clip_rows[self._clip_rows.searchsorted(rows, "right") - 1]
        return rows - (rows - clip_firsts) % self._length(budget // 2)

    def _length(self, wave_bytes: int) -> int:
        """The geometric mean of a wave's frames and a stretch's waste, which weighs both alike."""
        typical = int(self._most_bytes(_TYPICAL_STRETCH, _TYPICAL_STRETCH)) // self._row_bytes
        waste = max(0, typical - _TYPICAL_STRETCH) + max(4, self._step // 2)
        length = max(1, math.isqrt(waste * (wave_bytes // self._row_bytes) // _MIXING))
        if 2 * length >= self._step:
            length = max(1, length // self._step) * self._step
        while length > 1 and 2 * self._most_bytes(length, length) > wave_bytes:
            length //= 2
        return length
