"""An npz of any size, whose arrays are read a row at a time from any row on.

`np.load` cannot do the job: it reads an array whole. `zipfile` seeks by inflating from the start, which
would make a file of many episodes cost its whole size for every shard.
"""

import math
import zipfile
from bisect import bisect_right
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import repeat
from pathlib import PurePosixPath
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from zlib_ng import zlib_ng

from playshards.shard_tools import limits
from playshards.shard_tools.fields import Field, Frame
from playshards.shard_tools.sources import archives
from playshards.shard_tools.sources.archives import SourceFile
from playshards.shard_tools.sources.episode_frames import KeptOpen
from playshards.shard_tools.sources.npz import npy_format
from playshards.shard_tools.sources.npz.npy_format import HEADER_SLACK, Header, native, parse_header
from playshards.shard_tools.sources.tree import Tree, file_stamp, reading

_PIECE = limits.MIB
_MOST_BOOKMARKS = 256  # each holds an inflater's 40 kB
Homes = Mapping[str, tuple[SourceFile, str]]  # each array's file, and its name there


class _Bookmark(NamedTuple):
    """A place from which a member's content can be read on."""

    position: int = 0
    packed_position: int = 0
    inflater: Any = None


class _Content:
    """Reads the unpacked bytes of one array, quickest when each read starts where the last ended."""

    def __init__(self, file: BinaryIO, member: SourceFile, bookmarks: Sequence[_Bookmark] = ()) -> None:
        self._file = file
        self._member = member
        self._bookmarks = bookmarks or [_Bookmark()]
        self._data_offset = archives.seek_data(file, member)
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
        self._position = place.position
        self._packed_position = place.packed_position
        self._buffer = bytearray()
        self._inflater: Any = place.inflater.copy() if place.inflater else zlib_ng.decompressobj(-15)
        self._pieces: Iterator[bytes] | None = None

    def _piece(self, size: int) -> bytes:
        self._file.seek(self._data_offset + self._packed_position)
        if self._member.method not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):  # NumPy writes no other
            self._pieces = self._pieces or filter(None, archives.extract_in_pieces(self._file, self._member))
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
        self._file = file
        self._where = where
        self._stamp = stamp
        self._members = dict(sorted(npy_format.array_members(file).items()))
        limits.check_count(len(self._members), limits.ARRAYS, "arrays", where)
        members = list(archives.zip_members(file))
        for member in members:
            archives.check_entry(file, member)
        self.other_files = [member.name for member in members if not member.name.endswith(".npy")]
        self.headers = {name: self._header(member) for name, member in self._members.items()}
        self._contents: dict[str, _Content] = {}
        self._whole: dict[str, Any] = {}

    def whole(self, name: str) -> Any:
        """An array that fits in memory, or the plain data of a pickled one."""
        if name not in self._whole:
            member = self._members[name]
            where = f"{name} of {self._where}"
            limits.check_size(member.size, limits.METADATA_BYTES, where)
            limits.check_unpacked(member.size, member.packed_size, where)
            with reading(where):
                content = b"".join(archives.extract_in_pieces(self._file, member))
            self._whole[name] = npy_format.load_npy(content, where)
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
            content = self._checked_content(name)
            size = math.prod(shape) * header.dtype.itemsize
            for row in rows:
                yield native(np.ndarray(shape, header.dtype, content.read(header.length + row * size, size)))
        raise ValueError(f"{name} has fewer rows than it had when the conversion began")

    def _header(self, member: SourceFile) -> Header:
        header = parse_header(bytes(_Content(self._file, member).read(0, min(member.size, HEADER_SLACK))))
        if not header.dtype.hasobject and header.length + header.data_bytes > member.size:
            raise ValueError(f"{member.name} is truncated: it claims the shape {header.shape}")
        return header

    def _checked_content(self, name: str) -> _Content:
        """A zip's checksum comes at the end, too late to take frames back, so check before reading."""
        if name not in self._contents:
            member = self._members[name]
            bookmarks = []
            if member.size > _PIECE:
                bookmarks = _bookmarks_of(self._where, self._stamp, member)
            if not bookmarks:
                bookmarks[:] = self._check(member)
            self._contents[name] = _Content(self._file, member, bookmarks)
        return self._contents[name]

    def _check(self, member: SourceFile) -> list[_Bookmark]:
        content = _Content(self._file, member)
        bookmarks = [_Bookmark()]
        running = 0
        spacing = max(_PIECE, member.size // _MOST_BOOKMARKS)
        for position in range(0, member.size, _PIECE):
            if member.method == zipfile.ZIP_DEFLATED and position >= bookmarks[-1].position + spacing:
                bookmarks.append(content.bookmark())
            running = zlib_ng.crc32(content.read(position, min(_PIECE, member.size - position)), running)
        if running != member.crc32:
            raise ValueError(f"the checksum of {member.name} does not match")
        return bookmarks


@contextmanager
def open_npz(tree: Tree, member: SourceFile) -> Iterator[NpzFile]:
    stamp = (*tree.stamp(member), *file_stamp(tree.path))
    with tree.open(member) as file:
        yield NpzFile(file, tree.where(member.name), stamp)


@dataclass(frozen=True)
class Arrays:
    """The arrays of an npz, of several that each hold some of them, or of one row of a stack."""

    where: str
    homes: Homes
    headers: Mapping[str, Header]
    whole: Callable[[str], Any]
    other_files: list[str]  # what else the zips hold
    stack_row: int | None = None
    shared: frozenset[str] = frozenset()  # the arrays beside a stack, which belong to each of its rows

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        """Of the arrays of numbers that are not shared."""
        own = ((name, header) for name, header in self.headers.items() if name not in self.shared)
        return {name: header.shape for name, header in own if header.dtype.kind in "biufc"}

    def renamed(self, number: int, names: Mapping[str, str]) -> "Arrays":
        """The episode of this number, given the file's name for each of its arrays."""
        homes = {name: self.homes[stored] for name, stored in names.items()}
        headers = {name: self.headers[stored] for name, stored in names.items()}
        where = f"{self.where}, episode {number}"
        return Arrays(where, homes, headers, lambda name: self.whole(names[name]), [])

    def row(self, number: int, count: int) -> "Arrays":
        """One of `count` stacked episodes."""
        stacked = {n: h._replace(shape=h.shape[1:]) for n, h in self.headers.items() if count in h.shape[:1]}
        return replace(
            self,
            where=f"{self.where}, row {number}",
            headers={**self.headers, **stacked},
            whole=lambda name: self.whole(name)[number] if name in stacked else self.whole(name),
            stack_row=number,
            shared=frozenset(self.headers.keys() - stacked.keys()),
        )


@contextmanager
def open_arrays(tree: Tree, members: Sequence[SourceFile]) -> Iterator[Arrays]:
    """Where two of the files use one name, every name starts with its file's."""
    with ExitStack() as stack:
        files = {member: stack.enter_context(open_npz(tree, member)) for member in members}
        held = [(member, name) for member, file in files.items() for name in file.headers]
        homes = {name: (member, name) for member, name in held}
        if len(homes) < len(held):
            homes = {f"{PurePosixPath(member.name).stem}/{name}": (member, name) for member, name in held}
        place = members[0].name
        if len(members) > 1:
            place = place.rpartition("/")[0]
        yield Arrays(
            tree.where(place),
            homes,
            {key: files[member].headers[name] for key, (member, name) in homes.items()},
            lambda key: files[homes[key][0]].whole(homes[key][1]),
            [name for file in files.values() for name in file.other_files],
        )


@dataclass(frozen=True)
class ArraySteps:
    """The `Steps` of an episode that is a run of rows in each array."""

    tree: Tree
    homes: Homes
    length: int
    first_row: int  # in the arrays that have a row for each action
    earlier: int  # the episodes before it, where the other arrays have a row more for each
    stack_row: int | None

    def read(self, fields: Sequence[Field], start: int, stop: int, files: KeptOpen) -> Iterator[Frame]:
        columns = []
        for field in fields:
            member, name = self.homes[field.name]
            file = files.get(open_npz, self.tree, member)
            row = self.first_row + start
            if not field.short:
                row += self.earlier
            if self.stack_row is None:
                columns.append((field, file.rows(name, row)))
            else:
                row += self.stack_row * file.headers[name].shape[1]
                columns.append((field, file.rows(name, row, axes=2)))
        for step in range(start + 1, stop + 1):
            yield {f.name: next(rows) for f, rows in columns if not f.short or step < self.length}

    def stamp(self) -> Any:
        members = sorted({member for member, _ in self.homes.values()})
        arrays = sorted(name for _, name in self.homes.values())
        return [[self.tree.stamp(member) for member in members], arrays, self.first_row, self.stack_row]
