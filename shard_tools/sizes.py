"""Sizes: dividing them up, and numbers of bytes as people write and read them."""

import math
import numbers
import re
from fractions import Fraction
from typing import Any

_SIZE = re.compile(r"\s*(\d{1,30}(?:\.\d{1,30})?)\s*(?:([kmgt])(i?)b|b)?\s*", re.IGNORECASE | re.ASCII)


def ceil_div(total: Any, size: Any) -> Any:
    """How many pieces of this size hold the total. Both are whole numbers, or arrays of them."""
    return (total + size - 1) // size


def parse_size(value: int | str, name: str) -> int:
    """The bytes that the argument `name` stands for: a number, or text such as "8GiB" or "1.5 GB".

    KiB, MiB, GiB and TiB are powers of 1,024, and kB, MB, GB and TB of 1,000. "8G" could mean either.
    """
    if isinstance(value, str):
        if (match := _SIZE.fullmatch(value)) and (match[2] or "." not in match[1]):
            power = "kmgt".index(match[2].lower()) + 1 if match[2] else 0
            return int(Fraction(match[1]) * (1024 if match[3] else 1000) ** power)
    elif isinstance(value, numbers.Real) and not isinstance(value, bool) and 0 <= value < math.inf:
        return int(value)
    raise ValueError(f'{name}={value!r} must be a number of bytes, or a size such as "8GiB" or "500MB"')


def describe_size(count: float, *, binary: bool = False) -> str:
    """Such as "8.6 GB", or with `binary` "8.0 GiB". `parse_size` reads both."""
    base = 1000
    units = "B kB MB GB TB"
    if binary:
        base = 1024
        units = "B KiB MiB GiB TiB"
    power = sum(count >= base**step for step in range(1, 5))
    return f"{count / base**power:.{1 if power else 0}f} {units.split()[power]}"
