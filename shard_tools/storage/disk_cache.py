"""A size-bounded cache of remote bytes on local disk, shared by the processes of a node.

Readers take no lock: a block appears by rename and carries its checksum. Writers hold one lock, which
the kernel frees when its owner dies. They count a block before they write it, so a kill can only make
the count too high, and each eviction counts afresh.
"""

import os
from contextlib import suppress
from pathlib import Path

from filelock import FileLock
from zlib_ng.zlib_ng import crc32

BLOCK_BYTES = 256 << 10


class DiskCache:
    def __init__(self, folder: str | os.PathLike[str], max_bytes: int) -> None:
        if max_bytes < 2 * BLOCK_BYTES:
            raise ValueError(f"cache_bytes={max_bytes} is too small; give at least {2 * BLOCK_BYTES}")
        self._folder = Path(folder).expanduser().absolute() / "playshards-blocks"
        self._folder.mkdir(parents=True, exist_ok=True)
        self._max_bytes = max_bytes

    def get(self, key: str) -> memoryview | None:
        path = self._path(key)
        try:
            stored = memoryview(path.read_bytes())
            os.utime(path)
        except FileNotFoundError:
            return None
        return stored[4:] if stored[:4] == self._checksum(stored[4:]) else None

    def put(self, blocks: dict[str, memoryview]) -> None:
        ledger, incoming = self._folder / "used", self._folder / "incoming"
        with FileLock(self._folder / "lock"):
            for key, block in blocks.items():
                size = len(block) + 4
                # The count, in 4 KiB pages, is the length of a sparse file, since truncate is atomic.
                used = ledger.stat().st_size * 4096 if ledger.exists() else self._max_bytes
                if used + size > self._max_bytes:
                    used = self._evict(keep=self._max_bytes * 9 // 10 - size)
                with ledger.open("ab") as file:
                    file.truncate(-(-(used + size) // 4096))
                incoming.write_bytes(self._checksum(block) + block)
                incoming.replace(self._path(key))

    def drop(self, key: str) -> None:
        self._path(key).unlink(missing_ok=True)

    def _evict(self, keep: int) -> int:
        """Remove the least recently used blocks, and return the bytes that remain."""
        blocks = []
        for path in self._folder.glob("*.block"):
            with suppress(FileNotFoundError):
                status = path.stat()
                blocks.append((status.st_mtime_ns, status.st_size, path))
        used = sum(size for _, size, _ in blocks)
        for _, size, path in sorted(blocks):
            if used <= keep:
                break
            path.unlink(missing_ok=True)
            used -= size
        return used

    def _path(self, key: str) -> Path:
        return self._folder / f"{key}.block"

    @staticmethod
    def _checksum(block: memoryview) -> bytes:
        return crc32(block).to_bytes(4, "little")
