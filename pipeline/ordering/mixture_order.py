"""Whole numbers in proportion."""

from collections.abc import Sequence
from fractions import Fraction
from itertools import pairwise

import numpy as np


def apportioned(total: int, weights: Sequence[float]) -> list[int]:
    """Whole numbers that add up to the total, each within one of its exact share."""
    sums = np.cumsum(np.array([Fraction(0), *map(Fraction, weights)], dtype=object))
    ends = [round(total * part / sums[-1]) for part in sums]
    return [end - begin for begin, end in pairwise(ends)]
