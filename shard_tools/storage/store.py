"""Reading the files that a manifest lists: checked, and through the disk cache if there is one."""

import os
import threading
from collections.abc import Mapping
from contextlib import suppress
from itertools import groupby
from typing import Any

from zlib_ng.zlib_ng import crc32

from playshards.shard_tools import limits
from playshards.shard_tools.errors import ShardError
from playshards.shard_tools.storage.disk_cache import BLOCK_BYTES, DiskCache
from playshards.shard_tools.storage.folder import REQUEST_BYTES, Folder, MissingFileError
from playshards.shard_tools.storage.locations import Location
from playshards.shard_tools.storage.remote_folder import TIMEOUT
from playshards.shard_tools.storage.stored_file import StoredFile

Buffer = bytes | memoryview

_NO_WAIT = getattr(os, "RWF_NOWAIT", 0)  # Linux only


class Store(Folder):
    """A shard folder. The size and checksum of each of its files are known before it is read."""

    def __init__(
        self,
        location: Location,
        storage_options: Mapping[str, Any] | None = None,
        *,
        timeout: float = TIMEOUT,
        retries: int = 4,
        cache: DiskCache | None = None,
    ) -> None:
        super().__init__(location, storage_options, timeout=timeout, retries=retries)
        self._cache = cache
        self.direct = self.folder is not None and cache is None  # reads go straight to a local file

    def read_file(self, file: StoredFile) -> bytes:
        """A whole table or side file, checked."""
        limits.check_size(file.size, limits.METADATA_BYTES, self.where(file.name))
        data = self.read(file, 0, file.size)
        return bytes(
            data if crc32(data) == file.crc32 else self.read_again(file, 0, file.size, 0, file.crc32)
        )

    def read_again(self, file: StoredFile, offset: int, size: int, seed: int, checksum: int) -> Buffer:
        """A second and last attempt at bytes that failed their checksum."""
        # The fault may lie in the transfer, the cache or a file since repaired, and not in the file.
        self._files.pop(file.name, None)
        if self._cache:
            for key in self._block_keys(file, offset, size).values():
                self._cache.drop(key)
        data = self.read(file, offset, size)
        if crc32(data, seed) != checksum:
            raise ShardError(
                f"{self.where(file.name)} is damaged: bytes {offset:,} to {offset + size:,} do not match "
                "their checksum. Run `playshards convert` again to repair it."
            )
        return data

    def read(self, file: StoredFile, offset: int, size: int, stop: threading.Event | None = None) -> Buffer:
        """Exactly these bytes, not yet checked. Setting `stop` ends the retries."""
        if self._cache is None:
            return self._read_through(file, offset, size, stop)
        keys = self._block_keys(file, offset, size)
        blocks = {number: self._cache.get(key) for number, key in keys.items()}
        for absent, group in groupby(keys, key=lambda number: blocks[number] is None):
            if absent:
                numbers = list(group)
                begin, end = numbers[0] * BLOCK_BYTES, min(file.size, (numbers[-1] + 1) * BLOCK_BYTES)
                data = memoryview(self._read_through(file, begin, end - begin, stop))
                fresh = {n: data[n * BLOCK_BYTES - begin :][:BLOCK_BYTES] for n in numbers}
                self._cache.put({keys[number]: block for number, block in fresh.items()})
                blocks.update(fresh)
        return memoryview(b"".join(filter(None, blocks.values())))[offset % BLOCK_BYTES :][:size]

    def read_into(
        self, file: StoredFile, offset: int, size: int, buffers: list[memoryview], wait: bool
    ) -> bool:
        """Fill buffers of this total size from a local file or, without `wait`, from the page cache alone.

        False if that cannot be done, for whatever reason: `read` then gets the bytes or names the fault.
        """
        if not self.direct:
            return False
        try:
            opened = self._files[file.name]
            return os.preadv(opened.fileno(), buffers, offset, 0 if wait else _NO_WAIT) == size
        except OSError:
            return False

    def announce(self, file: StoredFile, offset: int, size: int) -> None:
        """Have the kernel start on a read that is coming, so that the disk sees many at once."""
        if self.direct and hasattr(os, "posix_fadvise"):
            with suppress(OSError):  # the read itself reports any fault
                opened = self._files[file.name]
                os.posix_fadvise(opened.fileno(), offset, size, os.POSIX_FADV_WILLNEED)

    def fault(self, file: StoredFile) -> str | None:
        """Read a whole file, and say what is wrong with it, if anything."""
        try:
            size = self.size(file.name)
        except MissingFileError as error:
            return str(error)
        if size != file.size:
            return f"{self.where(file.name)} is damaged: it has {size:,} bytes instead of {file.size:,}"
        self._files.pop(file.name, None)
        running = 0
        for offset in range(0, size, REQUEST_BYTES):
            data = self._read_through(file, offset, min(REQUEST_BYTES, size - offset), None)
            running = crc32(data, running)
        if running != file.crc32:
            return f"{self.where(file.name)} is damaged: its checksum does not match"
        return None

    @staticmethod
    def _block_keys(file: StoredFile, offset: int, size: int) -> dict[int, str]:
        # Keyed by content, so that a dataset replaced under the same URL never meets stale blocks.
        numbers = range(offset // BLOCK_BYTES, -(-(offset + size) // BLOCK_BYTES))
        return {number: f"{file.crc32:08x}-{file.size:x}-{number}" for number in numbers}
