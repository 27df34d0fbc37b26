"""A share of an epoch as windows, decided on demand."""

from dataclasses import dataclass

import numpy as np

from playshards.pipeline.ordering.epoch_order import EpochOrder, Share
from playshards.pipeline.windows.offsets import Windows
from playshards.pipeline.windows.spec import WindowSpec
from playshards.shard_tools import ranges

_BLOCK = 1 << 11  # windows handled at once, which bounds temporary memory


@dataclass(frozen=True)
class Itinerary:
    spec: WindowSpec
    order: EpochOrder
    share: Share

    def windows(self, positions: slice | np.ndarray) -> Windows:
        idx = self.share.idx[positions]
        return self.spec.windows(idx, self.order.keys(idx, self.share.laps[positions]))

    def rows_read(self, begin: int, end: int) -> dict[str, np.ndarray]:
        """Per field, the rows that the windows at these positions hold, as sorted, disjoint ranges."""
        outputs, positions = self.spec.outputs, begin + np.argsort(self.share.idx[begin:end])
        by_layout: list[list[np.ndarray]] = [[] for _ in outputs.layouts]
        for first in range(0, len(positions), _BLOCK):
            for found, at in zip(by_layout, self._rows(positions[first : first + _BLOCK])):
                rows = at.ravel()
                steps = np.diff(rows)
                ends = np.flatnonzero((steps < 0) | (steps > 1))
                found.append(
                    ranges.union(np.stack([rows[np.r_[0, ends + 1]], rows[np.r_[ends, -1]]], axis=1))
                )
        return {
            field: ranges.union(
                np.concatenate([s for o in outputs.reads if o.field == field for s in by_layout[o.layout]])
            )
            for field in outputs.fields
        }

    def _rows(self, positions: np.ndarray) -> list[np.ndarray]:
        # Padding only repeats rows, and lets windows of any sizes be worked out together.
        windows, spec = self.windows(positions), self.spec
        return [layout.positions(windows, spec.bounds, True).rows for layout in spec.outputs.layouts]
