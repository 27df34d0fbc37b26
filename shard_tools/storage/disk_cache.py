"""A size-bounded cache of remote bytes on local disk, shared by the processes of a node.

Why not a library: fsspec's caches have no size limit, and diskcache keeps SQLite files open in every thread.

Readers take no lock: a block carries its checksum, so one that is half written is a miss. Writers hold one
lock, which the kernel frees when its owner dies, while they queue a block and make room for it. The oldest
block leaves first, unless it was read since it was queued. No trouble with the cache fails a read.
"""

import os
import re
import struct
import time
import warnings
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from filelock import FileLock
from zlib_ng.zlib_ng import crc32

from playshards.shard_tools.sizes import parse_size
from playshards.shard_tools.storage import kept
from playshards.shard_tools.storage.open_files import OpenFile

BLOCK_BYTES = 256 << 10

# Per block written, so that no write waits for work that grows with the cache.
_MOST_EVICTIONS = 256
_MOST_REPRIEVES = 16
_BLOCK_NAME = re.compile(r"([\w-]{1,48})\.block", re.ASCII)
_OWN_FILES = [_BLOCK_NAME.pattern, "older", "newer", "lock"]
_RECORD = struct.Struct("<48sqq")  # key, time, running total. Record 0 has the count taken in place of a time
_warned: dict[Path, Warning] = {}


class Entry(NamedTuple):
    key: str
    seconds: int  # a block whose file is newer than this has been used since it was queued
    size: int


class EvictionQueue:
    """The blocks in order of arrival, on disk, with every operation in constant time. It needs the lock.

    Records are appended to the file `newer` and taken from the file `older`. When that is used up, `newer` is
    renamed to it. Each record holds the running total of its file's bytes, so the cache's size is a
    difference of totals. Every change is one small write or one rename, so a kill cannot put the count wrong.
    """

    def __init__(self, folder: Path) -> None:
        self._paths = folder / "older", folder / "newer"
        self.is_new = not any(path.exists() for path in self._paths)
        self._open()

    @property
    def bytes(self) -> int:
        left_in_older = _total(self._older, _count(self._older)) - _total(self._older, self._taken())
        return left_in_older + _total(self._newer, _count(self._newer))

    def extend(self, entries: Iterable[Entry]) -> None:
        count = _count(self._newer)
        total = _total(self._newer, count)
        records = bytearray()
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
    content = os.pread(file.fileno(), _RECORD.size, number * _RECORD.size)
    return _RECORD.unpack(content.ljust(_RECORD.size, b"\0"))


def _total(file: OpenFile, number: int) -> int:
    if not number:
        return 0
    return _record(file, number)[2]


class DiskCache:
    def __init__(self, folder: str | os.PathLike[str], max_bytes: int | str) -> None:
        self._max_bytes = parse_size(max_bytes, "cache_bytes")
        if self._max_bytes < 2 * BLOCK_BYTES:
            raise ValueError(f"cache_bytes={max_bytes!r} is too small; give at least {2 * BLOCK_BYTES}")
        self._folder = Path(folder).expanduser().absolute() / "playshards-blocks"
        self._resting_until = 0.0
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            self._warn(f"cannot be made ({error.strerror})")
        with suppress(OSError):  # it may be another user's, and still be worth reading
            kept.keep(self._folder, "remote blocks", "any dataset with this cache_dir", _OWN_FILES)

    def get(self, key: str) -> memoryview | None:
        path = self._path(key)
        try:
            stored = memoryview(path.read_bytes())
        except OSError:
            return None
        if stored[:4] != _checksum(stored[4:]):
            return None
        with suppress(OSError):  # a cache that cannot be written is still worth reading
            os.utime(path)
        return stored[4:]

    def put(self, blocks: dict[str, memoryview]) -> None:
        if time.time() < self._resting_until:
            return
        try:
            if not self._folder.is_dir():
                self._warn("has vanished, and is begun anew")
                self._folder.mkdir(parents=True, exist_ok=True)
            for key, block in blocks.items():
                self._write(key, block)
        except OSError as error:
            self._warn(f"cannot be written ({error.strerror or error}); free some space or lower cache_bytes")
            if isinstance(error, TimeoutError):  # a suspended process has the lock
                self._resting_until = time.time() + 60

    def drop(self, key: str) -> None:
        with suppress(OSError):
            self._path(key).unlink()

    def _write(self, key: str, block: memoryview) -> None:
        path = self._path(key)
        entry = _entry(key, len(block))
        with FileLock(self._folder / "lock").acquire(timeout=5, poll_interval=0.002):
            if not path.exists():  # else it is counted already: damaged, or another reader got there first
                queue = self._queue()
                if not self._make_room(queue, entry.size):
                    return
                queue.extend([entry])
            descriptor = os.open(path, os.O_WRONLY | os.O_CREAT, 0o666)
        with os.fdopen(descriptor, "wb") as file:
            file.write(_checksum(block) + block)
            file.truncate()
        with suppress(OSError):
            os.utime(path, (entry.seconds, entry.seconds))

    def _queue(self) -> EvictionQueue:
        queue = EvictionQueue(self._folder)
        if queue.is_new:  # blocks may be here already, from an earlier release or a half-cleared folder
            names = map(_BLOCK_NAME.fullmatch, os.listdir(self._folder))  # noqa: PTH208 (there may be millions)
            whole = _entry("", BLOCK_BYTES)
            queue.extend(Entry(name[1], whole.seconds, whole.size) for name in names if name)
        return queue

    def _make_room(self, queue: EvictionQueue, size: int) -> bool:
        for step in range(_MOST_EVICTIONS):
            if queue.bytes + size <= self._max_bytes or not (oldest := queue.first()):
                return True
            with suppress(FileNotFoundError):
                path = self._path(oldest.key)
                if _BLOCK_NAME.fullmatch(f"{oldest.key}.block"):
                    if step < _MOST_REPRIEVES and (used := int(path.stat().st_mtime)) > oldest.seconds:
                        queue.extend([Entry(oldest.key, used, oldest.size)])
                    else:
                        path.unlink()
            queue.remove_first()
        return False  # cache_bytes was lowered: the cache shrinks over the next writes

    def _warn(self, trouble: str) -> None:
        warning = RuntimeWarning(f"The cache in {self._folder.parent} {trouble}. Reading goes on.")
        if _warned.setdefault(self._folder, warning) is warning:
            warnings.warn(warning, stacklevel=2)

    def _path(self, key: str) -> Path:
        return self._folder / f"{key}.block"


def _entry(key: str, size: int) -> Entry:
    """A new block is dated back, so that a read in the same second shows. It takes whole pages of disk."""
    return Entry(key, int(time.time()) - 2, (size + 256) // 4096 * 4096 + 4096)


def _checksum(block: memoryview) -> bytes:
    return crc32(block).to_bytes(4, "little")
