"""What a file says beside its steps: small values, the sentence and the frame rate."""

import json
import math
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

import numpy as np

from playshards.shard_tools import limits
from playshards.shard_tools.format.conventions import RATE_NAMES, base_name, sentence_names
from playshards.shard_tools.sources.episode_list import plain


def is_small(shape: tuple[int, ...]) -> bool:
    return math.prod(shape) <= limits.VALUE_NUMBERS


def kept(found: Mapping[str, Any], not_carried: set[str]) -> dict[str, Any]:
    """The values that are small enough to keep for every episode. The others' names are noted."""
    values = {}
    for name, value in found.items():
        if is_small(value.shape if isinstance(value, np.ndarray) else ()):
            value = plain(value)
            if _characters(value) <= limits.VALUE_CHARACTERS:
                values[name] = value
                continue
        not_carried.add(name)
    return values


def sentence_in(values: Mapping[str, Any], chosen: str | None) -> tuple[str, str] | None:
    """A sentence and its name. LIBERO and RoboCasa have theirs inside an attribute that is JSON."""
    entries = list(_entries(values, depth=3))
    for name in sentence_names(dict(entries), chosen):
        for found in (value for key, value in entries if key == name):
            found = found[0] if isinstance(found, list) and len(found) == 1 else found
            if isinstance(found, str) and found.strip():
                return found.strip('"'), name  # LIBERO's are quoted in some of its files
    return None


def robot_in(values: Mapping[str, Any]) -> str:
    found = next(_look_up(("robot_type", "robots"), values), "")
    return "+".join(map(str, found)) if isinstance(found, list) else str(found)


def rate_in(values: Mapping[str, Any]) -> float | None:
    for found in _look_up(RATE_NAMES, values):
        if isinstance(found, int | float) and 0 < found < math.inf:
            return found
    with suppress(StopIteration, KeyError, TypeError, ZeroDivisionError):
        simulator = next(_look_up(("sim_args",), values))  # Isaac Lab
        return round(1 / (simulator["dt"] * simulator["decimation"]), 6)
    return None


def _look_up(names: tuple[str, ...], values: Mapping[str, Any]) -> Iterator[Any]:
    entries = list(_entries(values, depth=3))
    return (value for name in names for key, value in entries if base_name(key) == name)


def _entries(values: Mapping[str, Any], depth: int) -> Iterator[tuple[str, Any]]:
    """Each value with its name, and likewise what is inside those that are JSON."""
    for name, value in values.items():
        value = plain(value) if not isinstance(value, np.ndarray) or is_small(value.shape) else None
        if isinstance(value, str) and value.startswith("{"):
            with suppress(ValueError, RecursionError):
                value = json.loads(value)
        yield name, value
        if isinstance(value, dict) and depth:
            yield from _entries(value, depth - 1)


def _characters(value: Any) -> int:
    if isinstance(value, list | dict):
        return sum(map(_characters, value.values() if isinstance(value, dict) else value))
    return len(value) if isinstance(value, str) else 0
