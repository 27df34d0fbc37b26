"""Which windows a set of ranges has, and how long they can be: CALVIN's rules as pure arithmetic.

Nothing here is stored per window, so a table of any length is made at once and takes little memory.
"""

import copy
from collections.abc import Callable

import mmh3
import numpy as np

from playshards.shard_tools import ranges


def fnv1_32(text: str) -> int:
    """FNV-1 as the official CALVIN repository ends up computing it: from 0, over UTF-16LE."""
    value = 0
    for byte in text.encode("utf-16-le"):
        value = (value * 0x01000193 & 0xFFFFFFFF) ^ byte
    return value


WINDOW_HASHES: dict[str, Callable[[str], int]] = {"mmh3": mmh3.hash, "fnv1_32": fnv1_32}


def hashed(idx: np.ndarray, window_hash: str) -> np.ndarray:
    """The draws that give validation windows their fixed sizes."""
    function = WINDOW_HASHES[window_hash]
    return np.array([function(str(number)) for number in idx.tolist()], dtype=np.int64)


class WindowTable:
    """The windows of some ranges. Each has an owner (its range), a start and a cap (its largest size).

    A window may read up to the frame before its range's last. Its *number* counts through all windows of the
    ranges, and its *idx* through those that `only` and `without` have kept.

    Attributes:
        kept: The numbers of the kept windows, as sorted, disjoint ranges.
    """

    def __init__(self, spans: np.ndarray, min_size: int, max_size: int, stride: int = 1) -> None:
        self.min_size = min_size
        self.max_size = max_size
        self.stride = stride
        self._firsts = spans[:, 0].copy()
        self._lasts = spans[:, 1].copy()
        self._counts = np.maximum(0, (self._lasts - min_size - self._firsts) // stride + 1)
        self._first_numbers = np.r_[0, np.cumsum(self._counts)]
        self._total = int(self._first_numbers[-1])
        self._keep(ranges.end_to_end(self._counts[self._counts > 0]))
        if stride > 1:
            self._followers = self._count_followers()

    def _keep(self, numbers: np.ndarray) -> None:
        """Each of these runs of numbers must lie in one range."""
        self.kept = numbers
        self._first_idx = np.r_[0, np.cumsum(ranges.lengths(numbers))]
        self._run_owners, self._run_starts = self._locate_numbers(numbers[:, 0])

    def __len__(self) -> int:
        return int(self._first_idx[-1])

    def only(self, numbers: np.ndarray) -> "WindowTable":
        """A table of the windows in these ranges of numbers."""
        table = copy.copy(self)
        table._keep(ranges.intersect(self.kept, ranges.union(numbers)))  # noqa: SLF001
        return table

    def without(self, numbers: np.ndarray) -> "WindowTable":
        """A table of the windows outside these ranges of numbers."""
        return self.only(ranges.subtract(self.kept, numbers))

    def numbers_between(self, owners: np.ndarray, earliest: np.ndarray, latest: np.ndarray) -> np.ndarray:
        """As ranges of numbers: for each owner, its windows that start from `earliest` to `latest`."""
        firsts = self._firsts[owners]
        lowest = np.maximum(0, (earliest - firsts + self.stride - 1) // self.stride)
        highest = np.minimum(self._counts[owners] - 1, (latest - firsts) // self.stride)
        numbers = np.stack([lowest, highest], axis=1) + self._first_numbers[owners, None]
        return numbers[lowest <= highest]

    def numbers(self, idx: np.ndarray) -> np.ndarray:
        runs, places = self._runs(idx)
        return self.kept[runs, 0] + places

    def find(self, numbers: np.ndarray) -> np.ndarray:
        """The idx of each number, or -1 if that window was not kept."""
        runs = self.kept[:, 1].searchsorted(numbers)
        places = numbers - np.r_[self.kept[:, 0], self._total][runs]
        return np.where(places >= 0, self._first_idx[runs] + places, -1)

    def locate(self, idx: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The owner and the start of these windows."""
        runs, places = self._runs(idx)
        return self._run_owners[runs], self._run_starts[runs] + places * self.stride

    def look_up(self, idx: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The owner, the start and the cap of these windows."""
        owners, starts = self.locate(idx)
        caps = np.minimum(self.max_size, self._lasts[owners] - starts)
        if self.stride > 1:
            caps = np.minimum(caps, self._strided_caps(self.numbers(idx), owners, starts))
        return owners, starts, caps

    def sizes(self, idx: np.ndarray, draws: np.ndarray) -> np.ndarray:
        """Turn one integer per window, hashed or random, into a size from the minimum to its cap."""
        return drawn_sizes(draws, self.min_size, self.look_up(idx)[2])

    def runs(self) -> np.ndarray:
        """The (first, last) idx of each run of windows that follow one another in one range."""
        return ranges.end_to_end(ranges.lengths(self.kept))

    def counts(self) -> np.ndarray:
        """How many windows each range has."""
        counts = np.zeros(len(self._firsts), np.int64)
        np.add.at(counts, self._run_owners, ranges.lengths(self.kept))
        return counts

    @property
    def owners(self) -> np.ndarray:
        """Every window's range, as a new array."""
        return np.repeat(self._run_owners, ranges.lengths(self.kept))

    @property
    def starts(self) -> np.ndarray:
        """Every window's start, as a new array."""
        lengths = ranges.lengths(self.kept)
        return np.repeat(self._run_starts, lengths) + ranges.counting(lengths) * self.stride

    @property
    def caps(self) -> np.ndarray:
        """Every window's cap, as a new array."""
        return self.look_up(np.arange(len(self)))[2]

    def _runs(self, idx: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The run of kept windows that each lies in, and its place there."""
        runs = self._first_idx.searchsorted(idx, "right") - 1
        return runs, idx - self._first_idx[runs]

    def _locate_numbers(self, numbers: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        owners = self._first_numbers.searchsorted(numbers, "right") - 1
        return owners, self._firsts[owners] + (numbers - self._first_numbers[owners]) * self.stride

    def _strided_caps(self, numbers: np.ndarray, owners: np.ndarray, starts: np.ndarray) -> np.ndarray:
        """CALVIN judges how far a window can reach by the starts that follow it, whichever range has them.

        Without a stride, that only ever finds the end of the window's own range.
        """
        spread = self.max_size - self.min_size
        final = self._total - 1
        ends_its_range = numbers == self._first_numbers[owners + 1] - 1
        extra = np.where(ends_its_range, self._followers[owners], 0)
        _, later_starts = self._locate_numbers(np.minimum(numbers + spread, final))
        extra = np.where(later_starts == starts + spread, spread, extra)
        extra = np.where(numbers + spread > final, final - numbers, extra)
        return self.min_size + extra

    def _count_followers(self) -> np.ndarray:
        """Per range, how many starts of later ranges continue its last start frame by frame."""
        filled = np.flatnonzero(self._counts)
        last_starts = self._firsts + (self._counts - 1) * self.stride
        joins = np.flatnonzero(self._firsts[filled[1:]] == last_starts[filled[:-1]] + 1)
        followers = np.zeros(len(self._firsts), np.int64)
        for earlier, later in zip(filled[joins][::-1], filled[joins + 1][::-1]):
            followers[earlier] = 1
            if self._counts[later] == 1:
                followers[earlier] += followers[later]
        return followers


def drawn_sizes(draws: np.ndarray, min_size: int, caps: np.ndarray) -> np.ndarray:
    """Turn one integer per window, hashed or random, into a size from `min_size` to its cap."""
    return min_size + draws % (caps - (min_size - 1))
