"""Rows that lie side by side in a table or a file, each in a *slot*. Pure arithmetic."""

import numpy as np

from playshards.shard_tools import ranges

NO_SLOT = -1


class SlotMap:
    """Gives consecutive slots to the rows of some disjoint (first, last) spans, in the spans' order.

    With `first_slots`, each span begins at the slot that is given there.
    """

    def __init__(self, spans: np.ndarray, first_slots: np.ndarray | None = None) -> None:
        lengths = ranges.lengths(spans)
        if first_slots is None:
            first_slots = np.cumsum(lengths) - lengths
        self.count = int(lengths.sum())
        self.first_slots = first_slots
        self._first_rows = spans[:, 0]

        by_row = np.argsort(spans[:, 0])
        self.spans = spans[by_row]
        # The element at the end serves the rows after the last span.
        self._lasts = np.ascontiguousarray(self.spans[:, 1])
        self._firsts = np.append(self.spans[:, 0], np.iinfo(np.int64).max)
        self._shifts = np.append(first_slots[by_row] - self.spans[:, 0], 0)

    def slots_of(self, rows: np.ndarray) -> np.ndarray:
        """Each row's slot, or `NO_SLOT`."""
        span = self._lasts.searchsorted(rows)
        return np.where(rows >= self._firsts[span], rows + self._shifts[span], NO_SLOT)

    def holds(self, rows: np.ndarray) -> np.ndarray:
        """For (windows, positions) rows, whether all of each window's have a slot."""
        has_slot = rows >= self._firsts[self._lasts.searchsorted(rows)]
        return np.asarray(has_slot.all(axis=1))

    def rows_of(self, slots: np.ndarray) -> np.ndarray:
        span = self.first_slots.searchsorted(slots, "right") - 1
        return slots - self.first_slots[span] + self._first_rows[span]

    def only(self, slots: np.ndarray) -> "SlotMap":
        """A map of just these ascending slots, whose rows keep their places."""
        whole_spans = ranges.end_to_end(np.diff(self.first_slots, append=self.count))
        kept = ranges.intersect(ranges.runs(slots), whole_spans)
        return SlotMap(self.rows_of(kept), kept[:, 0])


def first_rows(spans: np.ndarray, count: int) -> np.ndarray:
    """The spans, cut off after this many rows."""
    lengths = ranges.lengths(spans)
    before = np.cumsum(lengths) - lengths
    lasts = np.minimum(spans[:, 1], spans[:, 0] + count - before - 1)
    return np.stack([spans[:, 0], lasts], axis=1)[before < count]


def first_in_each_block(numbers: np.ndarray, size: int) -> np.ndarray:
    """Of ascending numbers, the first from 0 to `size - 1`, the first of the next `size`, and so on."""
    return numbers[np.diff(numbers // size, prepend=-1) > 0]
