"""An npz of any size, whose arrays are read a row at a time from any row on.

`np.load` cannot do the job: it reads an array whole. `zipfile` seeks by inflating from the start, which
would make a file of many episodes cost its whole size for every shard.
"""

import math
import zipfile
from bisect import bisect_right
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from itertools import repeat
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from zlib_ng import zlib_ng

from playshards.shard_tools import limits
from playshards.shard_tools.sources import zip_format
from playshards.shard_tools.sources.npz.npy_format import (
    HEADER_SLACK,
    Header,
    array_members,
    load_npy,
    native,
    parse_header,
)
from playshards.shard_tools.sources.tree import Tree, file_stamp, reading
from playshards.shard_tools.sources.zip_format import Member

_PIECE = limits.MIB
_MOST_BOOKMARKS = 256  # each holds an inflater's 40 kB


class _Bookmark(NamedTuple):
    """A place from which a member's content can be read on."""

    position: int = 0
    packed_position: int = 0
    inflater: Any = None


class _Content:
    """Reads the unpacked bytes of one array, quickest when each read starts where the last ended."""

    def __init__(self, file: BinaryIO, member: Member, bookmarks: list[_Bookmark]) -> None:
        self._file, self._member, self._bookmarks = file, member, bookmarks
        self._data_offset = zip_format.seek_data(file, member)
        self._resume(_Bookmark())

    def read(self, position: int, size: int) -> bytearray:
        if not self._position <= position <= self._position + len(self._buffer):
            nearest = self._bookmarks[bisect_right(self._bookmarks, position, key=lambda b: b.position) - 1]
            if self._member.method == zipfile.ZIP_STORED:
                nearest = _Bookmark(position, position)
            if not nearest.position <= self._position <= position:
                self._resume(nearest)
        while True:
            passed = min(position - self._position, len(self._buffer))
            del self._buffer[:passed]
            self._position += passed
            if self._position == position and len(self._buffer) >= size:
                return self._buffer[:size]
            self._buffer += self._piece(min(_PIECE, max(1 << 16, size)))

    def bookmark(self) -> _Bookmark:
        return _Bookmark(self._position + len(self._buffer), self._packed_position, self._inflater.copy())

    def _resume(self, place: _Bookmark) -> None:
        self._position, self._packed_position, self._buffer = *place[:2], bytearray()
        self._inflater: Any = place.inflater.copy() if place.inflater else zlib_ng.decompressobj(-15)
        self._pieces: Iterator[bytes] | None = None

    def _piece(self, size: int) -> bytes:
        self._file.seek(self._data_offset + self._packed_position)
        if self._member.method not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):  # NumPy writes no other
            self._pieces = self._pieces or filter(
                None, zip_format.extract_in_pieces(self._file, self._member)
            )
            piece = packed = next(self._pieces, b"")
            self._packed_position = self._file.tell() - self._data_offset
        else:
            piece = packed = self._file.read(min(1 << 16, self._member.packed_size - self._packed_position))
            self._packed_position += len(packed)
        if self._member.method == zipfile.ZIP_DEFLATED:
            try:
                piece = self._inflater.decompress(packed, size)
            except zlib_ng.error:  # type: ignore[misc]
                raise ValueError(f"the compressed data of {self._member.name} is damaged") from None
            self._packed_position -= len(self._inflater.unconsumed_tail)
        if not piece and (not packed or self._inflater.eof):
            raise ValueError(f"{self._member.name} is truncated")
        return piece


@lru_cache(64)  # so that a worker goes through a long array once, however many shards it makes of it
def _bookmarks_of(*identity: Any) -> list[_Bookmark]:
    return []


class NpzFile:
    """The arrays of an open npz. `headers` has the shape and dtype of each."""

    def __init__(self, file: BinaryIO, where: str, stamp: Any) -> None:
        self._file, self._where, self._stamp = file, where, stamp
        self._members = dict(sorted(array_members(file).items()))
        limits.check_count(len(self._members), limits.ARRAYS, "arrays", where)
        self.other_files = []
        for member in list(zip_format.members(file)):
            zip_format.check_entry(file, member)
            self.other_files += [] if member.name.endswith(".npy") else [member.name]
        self.headers = {name: self._header(member) for name, member in self._members.items()}
        self._contents: dict[str, _Content] = {}
        self._whole: dict[str, Any] = {}

    def whole(self, name: str) -> Any:
        """An array that fits in memory, or the plain data of a pickled one."""
        if name not in self._whole:
            member, where = self._members[name], f"{name} of {self._where}"
            limits.check_size(member.size, limits.METADATA_BYTES, where)
            limits.check_unpacked(member.size, member.packed_size, where)
            with reading(where):
                self._whole[name] = load_npy(
                    b"".join(zip_format.extract_in_pieces(self._file, member)), where
                )
        return self._whole[name]

    def rows(self, name: str, start: int, axes: int = 1) -> Iterator[np.ndarray]:
        """An array's rows from `start` on, its first `axes` taken as one. A lone number is repeated."""
        header = self.headers[name]
        shape = header.shape[axes:]
        if not header.shape:
            yield from repeat(self.whole(name))
        rows = range(start, math.prod(header.shape[:axes]))
        if header.fortran_order:  # time is the fastest axis
            whole = self.whole(name)
            yield from (np.asarray(whole[np.unravel_index(row, header.shape[:axes])]) for row in rows)
        else:
            content, size = self._checked_content(name), math.prod(shape) * header.dtype.itemsize
            for row in rows:
                yield native(np.ndarray(shape, header.dtype, content.read(header.length + row * size, size)))
        raise ValueError(f"{name} has fewer rows than it had when the conversion began")

    def _header(self, member: Member) -> Header:
        header = parse_header(bytes(self._content(member).read(0, min(member.size, HEADER_SLACK))))
        if not header.dtype.hasobject and header.length + header.data_bytes > member.size:
            raise ValueError(
                f"{member.name} is truncated: it claims the shape {header.shape}, in {member.size:,} bytes"
            )
        return header

    def _content(self, member: Member) -> _Content:
        return _Content(self._file, member, [_Bookmark()])

    def _checked_content(self, name: str) -> _Content:
        """A zip's checksum comes at the end, too late to take frames back, so check before reading."""
        if name not in self._contents:
            member = self._members[name]
            bookmarks = _bookmarks_of(self._where, self._stamp, member) if member.size > _PIECE else []
            if not bookmarks:
                bookmarks[:] = self._check(member)
            self._contents[name] = _Content(self._file, member, bookmarks)
        return self._contents[name]

    def _check(self, member: Member) -> list[_Bookmark]:
        content, bookmarks, running = self._content(member), [_Bookmark()], 0
        spacing = max(_PIECE, member.size // _MOST_BOOKMARKS)
        for position in range(0, member.size, _PIECE):
            if member.method == zipfile.ZIP_DEFLATED and position >= bookmarks[-1].position + spacing:
                bookmarks.append(content.bookmark())
            running = zlib_ng.crc32(content.read(position, min(_PIECE, member.size - position)), running)
        if running != member.crc32:
            raise ValueError(f"the checksum of {member.name} does not match")
        return bookmarks


@contextmanager
def open_npz(tree: Tree, member: Member) -> Iterator[NpzFile]:
    stamp = (*tree.stamp(member), *file_stamp(tree.path))
    with tree.open(member) as file:
        yield NpzFile(file, tree.where(member.name), stamp)
