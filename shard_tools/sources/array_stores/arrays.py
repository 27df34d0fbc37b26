"""An array of h5py or zarr as a field, read in bounded memory, or as a small value such as a sentence."""

import json
import math
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

import numpy as np

from playshards.shard_tools import limits
from playshards.shard_tools.codecs.images import StoredImage, is_image
from playshards.shard_tools.errors import ShardError
from playshards.shard_tools.fields import LOSSLESS, Field
from playshards.shard_tools.format.conventions import RATE_NAMES, base_name, sentence_names
from playshards.shard_tools.sources.episode_list import only_item, plain
from playshards.shard_tools.sources.tree import reading

_LEAST_BLOCK = 4 * limits.MIB
_MOST_BLOCK = 96 * limits.MIB
_PICTURES_PER_BLOCK = 16


def field_of(name: str, array: Any, where: str, *, bgr: bool = False) -> Field | None:
    """What a row of the array is: numbers, or a compressed picture. None if it is neither."""
    dtype = np.dtype(array.dtype)
    shape = tuple(array.shape)
    if not shape or not math.prod(shape):
        return None
    limits.check_size(chunk_bytes(array), limits.CHUNK_BYTES, f"{where}: a chunk of {name}")
    limits.check_size(_row_bytes(array), limits.FRAME_BYTES, f"{where}: one step of {name}")
    padded = dtype == np.uint8 and len(shape) == 2 and shape[1] > 64
    holds_bytes = padded or (dtype.kind in "OSV" and len(shape) == 1)
    if holds_bytes and is_image(first := _as_bytes(array[:1][0])):
        picture = StoredImage(first, f"{where}: {name}", bgr=bgr)
        return Field(name, picture.dtype, picture.shape, codec=picture.codec)
    if dtype.kind not in "biufc":
        return None
    return Field(name, dtype.newbyteorder("="), shape[1:])


class RowReader:
    """Keeps the block of rows that was last read, so that a compressed chunk is unpacked about once."""

    def __init__(self, array: Any, field: Field, where: str) -> None:
        self._array = array
        self._field = field
        self._where = f"{where}: {field.name}"
        chunk_rows = (array.chunks or (1,))[0]
        row_bytes = max(1, _row_bytes(array))
        wanted = _PICTURES_PER_BLOCK
        if field.codec == LOSSLESS:
            wanted = _LEAST_BLOCK // row_bytes
        affordable = max(_MOST_BLOCK, chunk_bytes(array), row_bytes) // row_bytes
        self._size = min(max(1, wanted // chunk_rows) * chunk_rows, affordable)
        self._first = 0
        self._block = np.empty(0)

    def __getitem__(self, row: int) -> Any:
        if not 0 <= row - self._first < len(self._block):
            self._first = row - row % self._size
            self._block = np.empty(0)  # frees the last block first
            with reading(f"{self._where}, from row {self._first},"):
                self._block = self._array[self._first : self._first + self._size]
        if row - self._first >= len(self._block):
            raise ShardError(f"{self._where} has no row {row}: it has changed since the conversion began")
        value = self._block[row - self._first]
        if self._field.codec != LOSSLESS:
            bgr = self._field.codec.endswith("_bgr")
            return StoredImage(_as_bytes(value), f"{self._where}, row {row}", bgr=bgr)
        return np.array(value, value.dtype.newbyteorder("="))  # a view would keep its block alive


def _row_bytes(array: Any) -> int:
    return math.prod(array.shape[1:]) * np.dtype(array.dtype).itemsize


def chunk_bytes(array: Any) -> int:
    return math.prod(array.chunks or (0,)) * np.dtype(array.dtype).itemsize


def _as_bytes(value: Any) -> bytes:
    if isinstance(value, np.ndarray | np.void):
        return value.tobytes()
    if isinstance(value, bytes):
        return value
    return b""


def is_small(shape: tuple[int, ...]) -> bool:
    return math.prod(shape) <= limits.VALUE_NUMBERS


def _is_large_array(value: Any) -> bool:
    return isinstance(value, np.ndarray) and not is_small(value.shape)


def small_values(found: Mapping[str, Any], not_carried: set[str]) -> dict[str, Any]:
    """The values that are small enough to keep for every episode. The others' names are noted."""
    values = {}
    for name, value in found.items():
        if not _is_large_array(value):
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
        for found in (only_item(value) for key, value in entries if key == name):
            if isinstance(found, str) and found.strip():
                return found.strip('"'), name  # LIBERO's are quoted in some of its files
    return None


def robot_in(values: Mapping[str, Any]) -> str:
    found = next(_look_up(("robot_type", "robots"), values), "")
    if isinstance(found, list):
        return "+".join(map(str, found))
    return str(found)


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
        if _is_large_array(value):
            continue
        value = plain(value)
        if isinstance(value, str) and value.startswith("{"):
            with suppress(ValueError, RecursionError):
                value = json.loads(value)
        yield name, value
        if isinstance(value, dict) and depth:
            yield from _entries(value, depth - 1)


def _characters(value: Any) -> int:
    if isinstance(value, str):
        return len(value)
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list):
        return sum(map(_characters, value))
    return 0
