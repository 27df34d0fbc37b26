"""Sources with a whole episode per npz, time first. Frames are numbered from 0 through the sorted files."""

import io
import math
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import repeat
from typing import Any, BinaryIO

import numpy as np

from playshards.shard_tools import limits, ranges
from playshards.shard_tools.errors import ShardError, listed
from playshards.shard_tools.fields import Field, Frame, check_fields
from playshards.shard_tools.format.manifest import checksum_of
from playshards.shard_tools.sources import zip_format
from playshards.shard_tools.sources.npz.npy_format import (
    Header,
    array_members,
    native,
    parse_array,
    parse_header,
)
from playshards.shard_tools.sources.source import check_wanted
from playshards.shard_tools.sources.tree import Tree, reading
from playshards.shard_tools.sources.zip_format import Member


class NotAnEpisodeError(ShardError):
    """The file is sound, but its arrays share no time axis."""


class _Cursor(io.RawIOBase):
    """Its own position in a file that several arrays are read from at once."""

    def __init__(self, file: BinaryIO) -> None:
        self._descriptor, self._position = file.fileno(), 0

    def seek(self, position: int, whence: int = 0) -> int:
        self._position = position
        return position

    def read(self, size: int = -1) -> bytes:
        data = os.pread(self._descriptor, size, self._position)
        self._position += len(data)
        return data


def _pieces(file: BinaryIO, member: Member) -> Iterator[bytes]:
    cursor: Any = _Cursor(file)
    return zip_format.extract_in_pieces(cursor, member)


def _header(pieces: Iterator[bytes]) -> tuple[Header, bytearray]:
    """An array's header, and all that has been inflated so far."""
    inflated = bytearray(next(pieces, b""))
    return parse_header(bytes(inflated)), inflated


def _steps(file: BinaryIO, member: Member, where: str) -> Iterator[np.ndarray]:
    """An array's rows, inflated as they are needed, so that an episode need not fit in memory."""
    pieces = _pieces(file, member)
    header, inflated = _header(pieces)
    if header.fortran_order or not header.shape:  # time is the fastest axis, or there is none
        limits.check_size(member.size, limits.METADATA_BYTES, f"{where}: the Fortran-ordered {member.name}")
        whole = parse_array(b"".join([inflated, *pieces]))
        yield from map(np.asarray, whole) if header.shape else repeat(whole)
        return
    del inflated[: header.length]
    size = math.prod(header.shape[1:]) * header.dtype.itemsize
    for _ in range(header.shape[0]):
        while len(inflated) < size:
            piece = next(pieces, None)
            if piece is None:
                raise ValueError(f"{member.name} is truncated")
            inflated += piece
        yield native(np.frombuffer(inflated[:size], header.dtype).reshape(header.shape[1:]))
        del inflated[:size]


def inspect(tree: Tree, member: Member, wanted: Sequence[str] | None) -> tuple[int, list[Field]]:
    """An episode's length and fields, from its arrays' headers. A lone number is repeated for each frame."""
    where = tree.where(member.name)
    with tree.open(member) as file:
        headers = {
            name: _header(_pieces(file, part))[0] for name, part in sorted(array_members(file).items())
        }
    counts = {name: header.shape[0] for name, header in headers.items() if header.shape}
    one_frame = any(name.startswith("rgb_") and len(header.shape) == 3 for name, header in headers.items())
    if one_frame or not any(len(header.shape) > 1 for header in headers.values()):
        raise NotAnEpisodeError(f"{where} has no arrays with a time axis")
    check_wanted(wanted, headers, where)
    chosen = {name: header for name, header in headers.items() if not wanted or name in wanted}
    steps = {name: count for name, count in counts.items() if name in chosen} or counts
    length = max(steps.values())
    if not length or min(steps.values()) < length - 1:
        found = listed(f"{name} {count}" for name, count in steps.items())
        raise NotAnEpisodeError(
            f"{where} has arrays of different lengths ({found}); choose among them with --fields"
        )
    try:
        fields = [
            Field(
                name, header.dtype.newbyteorder("="), header.shape[1:], short=steps.get(name, length) < length
            )
            for name, header in chosen.items()
        ]
    except ShardError as error:
        raise ShardError(f"{where}: {error}; leave it out with --fields") from None
    check_fields(fields, where)
    return length, fields


def in_natural_order(members: Sequence[Member]) -> list[Member]:
    """episode_2 before episode_10."""

    def key(member: Member) -> tuple[list[Any], str]:
        parts = re.split(r"([0-9]+)", member.name)
        return [int(part) if number % 2 else part for number, part in enumerate(parts)], member.name

    return sorted(members, key=key)


@dataclass(frozen=True)
class EpisodeFiles:
    tree: Tree
    members: list[Member]
    episodes: np.ndarray
    fields: list[Field]
    needed: np.ndarray

    def part(self, clips: np.ndarray) -> "EpisodeFiles":
        rows = np.unique(np.searchsorted(self.episodes[:, 0], clips[:, 0], side="right") - 1)
        members = [self.members[row] for row in rows]
        return replace(self, members=members, episodes=self.episodes[rows], needed=ranges.union(clips))

    def frames(self) -> Iterator[tuple[int, Frame | ShardError]]:
        for member, episode in zip(self.members, self.episodes):
            needed = ranges.frame_ids(ranges.intersect(episode[None], self.needed)).tolist()
            done = 0
            try:
                for done, frame in enumerate(self._read(member, int(episode[0]), int(episode[1]), needed), 1):
                    yield needed[done - 1], frame
            except ShardError as error:
                yield from zip(needed[done:], repeat(error))

    def stamp(self) -> int:
        return checksum_of([self.tree.stamp(member) for member in self.members])

    def _read(self, member: Member, first: int, last: int, needed: list[int]) -> Iterator[Frame]:
        where, keep = self.tree.where(member.name), set(needed)
        with self.tree.open(member) as file, reading(where):
            parts = array_members(file)
            # A zip's checksum comes at the end, too late to take frames back, so check before reading.
            for field in self.fields:
                for _ in _pieces(file, parts[field.name]):
                    pass
            columns = [(field, _steps(file, parts[field.name], where)) for field in self.fields]
            for frame_id in range(first, needed[-1] + 1):
                frame = {f.name: next(steps) for f, steps in columns if not (f.short and frame_id == last)}
                if frame_id in keep:
                    yield frame
