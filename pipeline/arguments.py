"""Checks of keyword arguments, with messages that name the keyword and the value."""

import inspect
import operator
import warnings
from collections.abc import Iterable
from typing import Any

import numpy as np


def check_choice(name: str, value: Any, choices: tuple[Any, ...]) -> None:
    if value not in choices:
        raise ValueError(f"{name}={value!r} must be one of {choices}")


def at_least(least: int, name: str, value: Any) -> int:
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


class Settled:
    """Warns when a setting is assigned to that counted only while the object was made."""

    _settled: frozenset[str] = frozenset()

    def settle(self, maker: type, *others: str, adjustable: Iterable[str] = ()) -> None:
        """From now on `maker`'s arguments and these other names are settled, except the adjustable ones."""
        self._settled = self._settled.union(inspect.signature(maker).parameters, others) - set(adjustable)

    def __setattr__(self, name: str, value: Any) -> None:
        # A subclass may use an argument's name for an attribute of its own, or repeat a value.
        if name in self._settled and (name in vars(self) or type(self).__module__.startswith("playshards.")):
            old = vars(self).get(name, self)
            if old is not value and not (isinstance(value, int | str) and old == value):
                kind = type(self).__name__
                warnings.warn(f"assigning to {name} does not change a {kind}: make a new one", stacklevel=2)
        super().__setattr__(name, value)
