"""A plan: the windows that one reader takes, in order. A reader is a rank, or one of its workers."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Share:
    """A reader's windows of one part, in order.

    Attributes:
        idx: Each window's index in its dataset.
        keys: Each window's seed for its size and its other draws. It does not depend on who gets it.
        is_repeat: Whether the epoch has had each window before.
        waves: Where each wave begins. It is empty if the windows share too few frames for waves.
    """

    idx: np.ndarray
    keys: np.ndarray
    is_repeat: np.ndarray
    waves: np.ndarray

    def __len__(self) -> int:
        return len(self.idx)

    def wave_edges(self) -> list[int]:
        """Where the waves begin, and then where the last one ends."""
        if not len(self.waves):
            return []
        return [*self.waves.tolist(), len(self)]


@dataclass(frozen=True)
class Plan:
    """Step n takes the next window of `shares[sources[n]]`."""

    sources: np.ndarray
    shares: Sequence[Share]

    def __len__(self) -> int:
        return len(self.sources)

    def counts(self, begin: int, end: int) -> list[int]:
        """How many of these steps each part has."""
        if len(self.shares) == 1:
            return [end - begin]
        return np.bincount(self.sources[begin:end], minlength=len(self.shares)).tolist()
