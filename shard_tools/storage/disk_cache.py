"""A size-bounded cache of remote bytes on local disk, shared by the processes of a node.

Why not a library: fsspec's caches have no size limit, and diskcache keeps SQLite files open in every thread.

Readers take no lock: a block carries its checksum, so one that is half written is a miss. Writers hold one
lock, which the kernel frees when its owner dies, while they queue a block and make room for it. The oldest
block leaves first, unless it was read since it was queued. No trouble with the cache fails a read.
"""

import os
import re
import time
import warnings
from contextlib import suppress
from pathlib import Path

from filelock import FileLock
from zlib_ng.zlib_ng import crc32

from playshards.shard_tools.sizes import parse_size
from playshards.shard_tools.storage.eviction_queue import Entry, EvictionQueue

BLOCK_BYTES = 256 << 10

# Per block written, so that no write waits for work that grows with the cache.
_MOST_EVICTIONS = 256
_MOST_REPRIEVES = 16
_BLOCK_NAME = re.compile(r"([\w-]{1,48})\.block", re.ASCII)
_warned: dict[Path, Warning] = {}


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
        path, entry = self._path(key), _entry(key, len(block))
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
