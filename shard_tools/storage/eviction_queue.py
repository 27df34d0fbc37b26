"""The disk cache's blocks in order of arrival, on disk, with every operation in constant time.

Records are appended to the file `newer` and taken from the file `older`. When that is used up, `newer` is
renamed to it. Each record holds the running total of its file's bytes, so the cache's size is a difference
of totals. Every change is one small write or one rename, so a kill cannot put the count wrong.
"""

import os
import struct
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from playshards.shard_tools.storage.open_files import OpenFile

_RECORD = struct.Struct("<48sqq")  # key, time, running total. Record 0 has the count taken in place of a time


class Entry(NamedTuple):
    key: str
    seconds: int  # a block whose file is newer than this has been used since it was queued
    size: int


class EvictionQueue:
    """Use it only while holding the cache's lock."""

    def __init__(self, folder: Path) -> None:
        self._paths = folder / "older", folder / "newer"
        self.is_new = not any(path.exists() for path in self._paths)
        self._open()

    @property
    def bytes(self) -> int:
        older, newer = self._older, self._newer
        return _total(older, _count(older)) - _total(older, self._taken()) + _total(newer, _count(newer))

    def extend(self, entries: Iterable[Entry]) -> None:
        count = _count(self._newer)
        total, records = _total(self._newer, count), bytearray()
        for entry in entries:
            total += entry.size
            records += _RECORD.pack(entry.key.encode(), entry.seconds, total)
        if os.pwrite(self._newer.fileno(), records, (count + 1) * _RECORD.size) < len(records):
            raise OSError("the disk is full")

    def first(self) -> Entry | None:
        if self._taken() == _count(self._older):
            self._paths[1].replace(self._paths[0])
            self._open()
        if (taken := self._taken()) == _count(self._older):
            return None
        key, seconds, total = _record(self._older, taken + 1)
        return Entry(key.replace(b"\0", b"").decode("latin-1"), seconds, total - _total(self._older, taken))

    def remove_first(self) -> None:
        os.pwrite(self._older.fileno(), _RECORD.pack(b"", self._taken() + 1, 0), 0)

    def _taken(self) -> int:
        return max(0, min(_record(self._older, 0)[1], _count(self._older)))

    def _open(self) -> None:
        self._older, self._newer = (
            OpenFile(os.open(path, os.O_RDWR | os.O_CREAT, 0o666), "r+") for path in self._paths
        )


def _count(file: OpenFile) -> int:
    return max(0, os.fstat(file.fileno()).st_size // _RECORD.size - 1)


def _record(file: OpenFile, number: int) -> tuple[bytes, int, int]:
    return _RECORD.unpack(
        os.pread(file.fileno(), _RECORD.size, number * _RECORD.size).ljust(_RECORD.size, b"\0")
    )


def _total(file: OpenFile, number: int) -> int:
    return _record(file, number)[2] if number else 0
