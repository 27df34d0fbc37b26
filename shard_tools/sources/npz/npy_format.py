"""npy and npz bytes to arrays, in native byte order, without executing pickles.

NumPy parses the headers. `np.load` cannot do the rest: it allocates whatever size a header claims.
"""

import io
import math
from collections.abc import Collection
from functools import lru_cache
from tokenize import TokenError
from typing import Any, NamedTuple

import numpy as np

from playshards.shard_tools import limits
from playshards.shard_tools.sources import archives
from playshards.shard_tools.sources.npz import safe_pickle
from playshards.shard_tools.sources.tree import reading

HEADER_SLACK = 1 << 14


class Header(NamedTuple):
    shape: tuple[int, ...]
    fortran_order: bool
    dtype: np.dtype
    length: int

    @property
    def data_bytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


def parse_header(content: bytes | memoryview) -> Header:
    if not content:
        raise ValueError("it is empty")
    if len(content) < 12 or content[:6] != b"\x93NUMPY":
        raise ValueError("it is not in NumPy's npy format")
    width = 2 if content[6] == 1 else 4
    return _parse_header(bytes(content[: 8 + width + int.from_bytes(content[8 : 8 + width], "little")]))


@lru_cache(256)  # frames repeat the same few headers, and NumPy parses them slowly
def _parse_header(header: bytes) -> Header:
    stream = io.BytesIO(header)
    major, _ = np.lib.format.read_magic(stream)
    read = np.lib.format.read_array_header_2_0
    if major == 1:
        read = np.lib.format.read_array_header_1_0
    try:
        parsed = Header(*read(stream), len(header))
    except (TokenError, SyntaxError, TypeError):
        raise ValueError("its npy header is damaged") from None
    # An array of no bytes could claim any number of rows.
    hollow = not parsed.data_bytes and math.prod(filter(None, parsed.shape)) > limits.FRAME_BYTES
    if hollow or min(parsed.shape, default=0) < 0:
        raise ValueError(f"its npy header claims the impossible shape {parsed.shape}")
    return parsed


def native(array: np.ndarray) -> np.ndarray:
    if array.dtype.isnative:
        return array
    return array.astype(array.dtype.newbyteorder("="))


def parse_array(content: bytes | memoryview) -> np.ndarray:
    shape, fortran_order, dtype, length = parse_header(content)
    if dtype.hasobject:
        raise ValueError("it holds pickled objects, but only numbers can be stored; choose with --fields")
    if len(content) - length < math.prod(shape) * dtype.itemsize:
        raise ValueError("it is truncated")
    return native(np.ndarray(shape, dtype, content, length, order="F" if fortran_order else "C"))


def load_npy(content: bytes, where: str) -> Any:
    """An array, or the plain data of a pickled one."""
    with reading(where):
        header = parse_header(content)
        if header.dtype.hasobject:
            return safe_pickle.loads(content[header.length :])
        return parse_array(content)


def array_members(archive: Any) -> dict[str, archives.SourceFile]:
    return {m.name.removesuffix(".npy"): m for m in archives.zip_members(archive) if m.name.endswith(".npy")}


def load_npz(
    content: bytes | memoryview, where: str, wanted: Collection[str] | None = None
) -> dict[str, np.ndarray]:
    """The wanted arrays that one frame's npz holds; by default all."""
    view = memoryview(content)
    with reading(where):
        members = array_members(io.BytesIO(view))
    chosen = {name: member for name, member in members.items() if wanted is None or name in wanted}
    limits.check_count(len(chosen), limits.FIELDS, "fields", where)
    size = sum(max(0, member.size - HEADER_SLACK) for member in chosen.values())
    limits.check_size(size, limits.FRAME_BYTES, f"{where}: one frame")
    arrays = {}
    for name, member in chosen.items():
        with reading(f"field {name!r} of {where}"):
            arrays[name] = parse_array(archives.extract(lambda size, at: view[at : at + size], member))
    return arrays
