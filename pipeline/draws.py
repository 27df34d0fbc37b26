"""Random numbers as a pure function of a key and a counter.

Stored loader states must give the same order in every release, and NumPy does not promise that of its
generators. Any change to the arithmetic here breaks those states.
"""

import zlib
from typing import Any

import numpy as np

_MASK = (1 << 64) - 1
_GOLDEN, _FIRST, _SECOND = 0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB
_U_GOLDEN, _U_FIRST, _U_SECOND, _U30, _U27, _U31 = map(np.uint64, (_GOLDEN, _FIRST, _SECOND, 30, 27, 31))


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
    key = np.zeros(1, np.uint64)
    for part in parts:
        key = mix(key, label(part) if isinstance(part, str) else int(part))
    return int(key[0])


def uniform(keys: np.ndarray) -> np.ndarray:
    """Floats from 0 to just under 1."""
    return (keys >> np.uint64(11)) * 2.0**-53


def below(keys: np.ndarray, count: np.ndarray | int) -> np.ndarray:
    """Integers from 0 to count - 1."""
    return (keys >> np.uint64(1)).astype(np.int64) % count


def permutation(key: int, count: int) -> np.ndarray:
    # Each number rides in the low bits of its own random value: a plain sort is faster than argsort.
    bits = np.uint64(max(1, count - 1).bit_length())
    values = np.empty(count, np.uint64)
    for begin in range(0, count, 1 << 16):
        numbers = np.arange(begin, min(count, begin + (1 << 16)))
        values[begin : begin + len(numbers)] = mix(key, numbers) >> bits << bits | numbers.astype(np.uint64)
    values.sort()
    values &= (np.uint64(1) << bits) - np.uint64(1)
    return values.view(np.int64)
