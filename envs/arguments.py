"""Checks of arguments."""

import numbers
from collections.abc import Collection
from typing import Any


def checked_count(name: str, value: Any, minimum: int = 1, maximum: int | None = None) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < minimum:
        raise ValueError(f"{name} must be a whole number of at least {minimum}, got {value!r}")
    if maximum is not None and int(value) > maximum:
        raise ValueError(f"{name} must be at most {maximum:,}, got {value!r}")
    return int(value)


def checked_names(name: str, chosen: Collection[str], known: Collection[str]) -> list[str]:
    """The chosen names, in the order of the known ones."""
    if isinstance(chosen, str) or not set(chosen) <= set(known):
        raise ValueError(f"{name} must be a list of names out of {list(known)}, got {chosen!r}")
    return [each for each in known if each in chosen]
