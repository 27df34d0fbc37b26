"""Arithmetic on frame ranges: (N, 2) int64 arrays whose rows include both ends."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from playshards.shard_tools import limits
from playshards.shard_tools.errors import ShardError


def as_ranges(rows: ArrayLike) -> np.ndarray:
    return np.asarray(rows, dtype=np.int64).reshape(-1, 2)


def parse_ranges(value: Any, where: str, faults: list[str] | None = None) -> np.ndarray:
    """Check ranges that come from a user's file. Whole numbers saved as floats are fine.

    Given a list of `faults`, a bad row is left out and described there, unless no row is sound.
    """
    try:
        rows = np.asarray(value, dtype=np.float64)
    except (TypeError, ValueError, OverflowError):
        raise ShardError(f"{where}: expected rows of (first, last) frame ids") from None
    if rows.size and (rows.ndim not in (1, 2) or rows.shape[-1] != 2):
        raise ShardError(f"{where}: expected rows of (first, last) frame ids, found shape {rows.shape}")
    rows = rows.reshape(-1, 2)
    whole = ((rows >= 0) & (rows <= limits.FRAME_ID) & (rows == np.floor(rows))).all(axis=1)
    sound = whole & (rows[:, 0] <= rows[:, 1])
    for row in np.flatnonzero(~sound):
        cause = "is reversed" if whole[row] else f"must have whole numbers from 0 to {limits.FRAME_ID:.0e}"
        fault = f"{where}: range {row} {cause}: it runs from {rows[row, 0]:.15g} to {rows[row, 1]:.15g}"
        if faults is None or not sound.any():
            raise ShardError(fault)
        faults.append(fault)
    return as_ranges(rows[sound])


def lengths(ranges: np.ndarray) -> np.ndarray:
    return ranges[:, 1] - ranges[:, 0] + 1


def end_to_end(counts: ArrayLike) -> np.ndarray:
    """Ranges of these lengths, one after another from frame 0."""
    ends = np.cumsum(counts, dtype=np.int64)
    return np.stack([ends - np.asarray(counts, np.int64), ends - 1], axis=1)


def counting(counts: np.ndarray) -> np.ndarray:
    """0 .. count-1 for each count in turn: [2, 3] gives [0, 1, 0, 1, 2]."""
    numbers = np.arange(counts.sum())
    numbers -= np.repeat(np.cumsum(counts) - counts, counts)
    return numbers


def frame_ids(ranges: np.ndarray) -> np.ndarray:
    return np.repeat(ranges[:, 0], lengths(ranges)) + counting(lengths(ranges))


def runs(ids: np.ndarray) -> np.ndarray:
    """The ranges that cover exactly these sorted, distinct ids."""
    return union(np.stack([ids, ids], axis=1))


def union(ranges: np.ndarray, *, join_adjacent: bool = True) -> np.ndarray:
    """The same frames as sorted, disjoint ranges."""
    if not len(ranges):
        return as_ranges([])
    ordered = ranges[np.argsort(ranges[:, 0], kind="stable")]
    reach = np.maximum.accumulate(ordered[:, 1])
    gap = ordered[1:, 0] > reach[:-1] + join_adjacent
    return np.stack([ordered[np.r_[True, gap], 0], reach[np.r_[gap, True]]], axis=1)


def intersect(ranges: np.ndarray, disjoint: np.ndarray) -> np.ndarray:
    """The parts of each range, in the given order, that lie in the sorted, disjoint ranges."""
    begin = np.searchsorted(disjoint[:, 1], ranges[:, 0])
    counts = np.searchsorted(disjoint[:, 0], ranges[:, 1], side="right") - begin
    own = np.repeat(ranges, counts, axis=0)
    other = disjoint[np.repeat(begin, counts) + counting(counts)]
    return np.stack([np.maximum(own[:, 0], other[:, 0]), np.minimum(own[:, 1], other[:, 1])], axis=1)


def subtract(ranges: np.ndarray, removed: np.ndarray) -> np.ndarray:
    """The parts of each range, in the given order, outside the removed ranges."""
    holes = union(removed)
    between = np.stack([np.r_[-2, holes[:, 1] + 1], np.r_[holes[:, 0] - 1, 1 << 62]], axis=1)
    return intersect(ranges, between)


def covered(ranges: np.ndarray, cover: np.ndarray) -> np.ndarray:
    """Whether every frame of each range lies in the cover."""
    merged = union(cover)
    holder = np.searchsorted(merged[:, 0], ranges[:, 0], side="right")
    return ranges[:, 1] <= np.r_[-1, merged[:, 1]][holder]


def described(ranges: np.ndarray) -> list[str]:
    return [f"{first}" if first == last else f"{first}-{last}" for first, last in ranges.tolist()]
