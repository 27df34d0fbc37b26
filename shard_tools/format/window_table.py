"""Which windows a set of ranges has, and how long they are: CALVIN's rules as pure arithmetic."""

from collections.abc import Callable

import mmh3
import numpy as np


def fnv1_32(text: str) -> int:
    """FNV-1 as the official CALVIN repository ends up computing it: from 0, over UTF-16LE."""
    value = 0
    for byte in text.encode("utf-16-le"):
        value = (value * 0x01000193 & 0xFFFFFFFF) ^ byte
    return value


WINDOW_HASHES: dict[str, Callable[[str], int]] = {"mmh3": mmh3.hash, "fnv1_32": fnv1_32}
_BLOCK = 1 << 17  # windows handled at once, which bounds temporary memory


class WindowTable:
    """Per window: its first frame (`starts`), its range (`owners`) and its largest size (`caps`)."""

    def __init__(self, ranges: np.ndarray, min_size: int, max_size: int, stride: int = 1) -> None:
        """A window may read up to the frame before its range's last."""
        self.min_size, self.max_size = min_size, max_size
        counts = np.maximum(0, (ranges[:, 1] - min_size - ranges[:, 0]) // stride + 1)
        self.owners = np.repeat(np.arange(len(ranges), dtype=np.int32), counts)
        self.starts = np.arange(len(self.owners), dtype=np.int64)
        self.starts *= stride
        shifts = ranges[:, 0] - stride * (np.cumsum(counts) - counts)
        for begin in range(0, len(self), _BLOCK):
            self.starts[begin : begin + _BLOCK] += shifts[self.owners[begin : begin + _BLOCK]]
        if min_size == max_size:
            self.caps = np.broadcast_to(np.int32(min_size), len(self))  # takes no memory
            return
        self.caps = np.empty(len(self.starts), np.int32)
        run_ends = np.append(np.flatnonzero(np.diff(self.starts) != 1), len(self) - 1)
        for begin in range(0, len(self), _BLOCK):
            idx = np.arange(begin, min(begin + _BLOCK, len(self)))
            self.caps[idx] = self._caps(idx, run_ends, ranges[self.owners[idx], 1])

    def __len__(self) -> int:
        return len(self.starts)

    def _caps(self, idx: np.ndarray, run_ends: np.ndarray, lasts: np.ndarray) -> np.ndarray:
        spread, final, starts = self.max_size - self.min_size, len(self) - 1, self.starts[idx]
        extra = run_ends[np.searchsorted(run_ends, idx)] - idx
        extra = np.where(self.starts[np.minimum(idx + spread, final)] == starts + spread, spread, extra)
        extra = np.where(idx + spread > final, final - idx, extra)
        # CALVIN stops at the line above, and can then run past the range.
        return np.minimum(self.min_size + extra, lasts - starts)

    def sizes(self, idx: np.ndarray, draws: np.ndarray) -> np.ndarray:
        """Turn one integer per window, hashed or random, into a size from the minimum to its cap."""
        return self.min_size + draws % (self.caps[idx] - (self.min_size - 1))


def hashed(idx: np.ndarray, window_hash: str) -> np.ndarray:
    """The draws that give validation windows their fixed sizes."""
    function = WINDOW_HASHES[window_hash]
    return np.array([function(str(number)) for number in idx.tolist()], dtype=np.int64)
