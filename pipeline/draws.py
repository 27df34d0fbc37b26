"""Random numbers as a pure function of a key and a counter.

Stored loader states must give the same order in every release, and NumPy does not promise that of its
generators. Any change to the arithmetic here breaks those states.
"""

import math
import zlib
from typing import Any

import numpy as np

from playshards.shard_tools.sizes import ceil_div

_MASK = (1 << 64) - 1
_GOLDEN = 0x9E3779B97F4A7C15
_FIRST = 0xBF58476D1CE4E5B9
_SECOND = 0x94D049BB133111EB
_U_GOLDEN, _U_FIRST, _U_SECOND, _U30, _U27, _U31 = map(np.uint64, (_GOLDEN, _FIRST, _SECOND, 30, 27, 31))
_ROUNDS = 16  # a few would do for large counts, but small ones need these to be uniform
_BLOCK = 1 << 14  # numbers permuted at once, which then stay in the CPU's cache


def mix(keys: np.ndarray | int, counters: np.ndarray | int) -> np.ndarray:
    """SplitMix64's output number `counters` from the states `keys`. One of the two must be an array."""
    value: Any
    if isinstance(counters, int):
        value = keys + np.uint64((counters + 1) * _GOLDEN & _MASK)
    else:
        value = (counters + 1).astype(np.uint64) * _U_GOLDEN + np.asarray(keys, np.uint64)
    value ^= value >> _U30
    value *= _U_FIRST
    value ^= value >> _U27
    value *= _U_SECOND
    value ^= value >> _U31
    return value


def label(text: str) -> int:
    """A counter that keeps the draws for one purpose apart from those for another."""
    return zlib.crc32(text.encode())


def key_of(*parts: int | str) -> int:
    """One key from a seed, an epoch and so on. Neighbouring seeds and epochs share nothing."""
    key = 0
    for part in parts:
        counter = label(part) if isinstance(part, str) else int(part)
        # `mix` in Python's integers, which are far quicker for one number.
        key = (key + (counter + 1) * _GOLDEN) & _MASK
        key = ((key ^ key >> 30) * _FIRST) & _MASK
        key = ((key ^ key >> 27) * _SECOND) & _MASK
        key ^= key >> 31
    return key


def uniform(keys: np.ndarray) -> np.ndarray:
    """Floats from 0 to just under 1."""
    return (keys >> np.uint64(11)) * 2.0**-53


def below(keys: np.ndarray, count: np.ndarray | int) -> np.ndarray:
    """Integers from 0 to count - 1."""
    return (keys >> np.uint64(1)).astype(np.int64) % count


def permutation(key: int, count: int) -> np.ndarray:
    """The numbers 0 .. count-1 in a random order."""
    return np.argsort(mix(key, np.arange(count)))  # `mix` gives no number twice, so any sort agrees


def permuted(key: int, count: int, places: np.ndarray) -> np.ndarray:
    """What stands at these places of a random permutation of 0 .. count-1. The rest is never computed.

    The numbers lie on a nearly square grid. Each round rotates every row, or every column, by a random amount
    of its own: a Feistel network. A number that lands in the grid's spare cells goes through it again.
    """
    width = math.isqrt(max(0, count - 1)) + 1
    sides = (ceil_div(count, width), width)
    shifts = []
    for turn, turn_key in enumerate(mix(key, np.arange(_ROUNDS if count else 0))):
        lines = np.arange(sides[1 - turn % 2])
        shifts.append(below(mix(turn_key, lines), sides[turn % 2]).astype(np.uint32))
    numbers = places.astype(np.int64)
    for begin in range(0, len(numbers), _BLOCK):
        astray = np.arange(begin, min(len(numbers), begin + _BLOCK))
        while len(astray):
            cells = [axis.astype(np.uint32) for axis in np.divmod(numbers[astray], width)]
            for turn, shift in enumerate(shifts):
                moved = cells[turn % 2] + shift.take(cells[1 - turn % 2])
                # The remainder without a division: below the side, subtracting it wraps round to billions.
                cells[turn % 2] = np.minimum(moved, moved - np.uint32(sides[turn % 2]))
            numbers[astray] = landed = cells[0].astype(np.int64) * width + cells[1]
            astray = astray[landed >= count]
    return numbers
