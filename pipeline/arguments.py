"""Checks of keyword arguments, with messages that name the keyword and the value."""

import operator
from collections.abc import Iterable
from typing import Any

import numpy as np


def check_choice(name: str, value: Any, choices: tuple[Any, ...]) -> None:
    """Refuse a value that is none of the choices."""
    if value not in choices:
        raise ValueError(f"{name}={value!r} must be one of {choices}")


def at_least(least: int, name: str, value: Any) -> int:
    """The value as an int. Anything else, or a smaller one, is refused."""
    try:
        number = operator.index(value)
    except TypeError:
        raise TypeError(f"{name}={value!r} must be an integer") from None
    if number < least:
        raise ValueError(f"{name}={value!r} must be at least {least}")
    return number


def whole_numbers(name: str, values: Any, meaning: str) -> np.ndarray:
    """A list of integers as an array. A mask of booleans would pass for the numbers 0 and 1."""
    listable = isinstance(values, Iterable) and not hasattr(values, "shape")
    numbers = np.asarray(list(values) if listable else values)
    if numbers.ndim != 1 or (numbers.size and numbers.dtype.kind not in "iu"):
        raise TypeError(f"{name} must be a list of {meaning}, not {values!r:.80}")
    return numbers.astype(np.int64)
