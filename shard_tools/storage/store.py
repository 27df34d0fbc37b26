"""Reading the files of a folder, local or remote: checked, retried, and through the disk cache if any."""

import json
import os
import threading
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from itertools import groupby, pairwise
from pathlib import Path
from typing import Any, TypeVar

from zlib_ng.zlib_ng import crc32

from playshards.shard_tools import limits
from playshards.shard_tools.errors import ShardError, UnreachableError
from playshards.shard_tools.sizes import ceil_div
from playshards.shard_tools.storage import lfs
from playshards.shard_tools.storage.disk_cache import BLOCK_BYTES, DiskCache
from playshards.shard_tools.storage.locations import Location, is_web, local_path, shown, without_credentials
from playshards.shard_tools.storage.open_files import OpenFiles
from playshards.shard_tools.storage.remote import TIMEOUT, RefusedError, RemoteFolder, WebFolder, with_retries

T = TypeVar("T")
Buffer = bytes | memoryview

REQUEST_BYTES = 16 * limits.MIB
_NO_WAIT = getattr(os, "RWF_NOWAIT", 0)  # Linux only


class MissingFileError(ShardError):
    """A file is not there, as opposed to being damaged or out of reach."""


@dataclass(frozen=True)
class StoredFile:
    """A file as a manifest records it: enough to tell whether the bytes under its name are right."""

    name: str
    size: int
    crc32: int

    @classmethod
    def of(cls, name: str, content: bytes) -> "StoredFile":
        return cls(name, len(content), crc32(content))


class Store:
    """Safe to share between threads, to fork and to pickle: each process opens what it needs itself.

    `location` may hold credentials. Messages use `where`, which does not.
    """

    def __init__(
        self,
        location: Location,
        storage_options: Mapping[str, Any] | None = None,
        *,
        timeout: float = TIMEOUT,
        retries: int = 4,
        cache: DiskCache | None = None,
    ) -> None:
        if timeout <= 0 or retries < 0:
            raise ValueError(f"timeout={timeout} must be positive and retries={retries} not negative")
        self.folder = local_path(location)
        self.location = str(self.folder or location)
        self.options = dict(storage_options or {})
        self._timeout = timeout
        self._retries = retries
        self._cache = cache
        self.direct = self.folder is not None and cache is None  # reads go straight to a local file
        self.fetches_every_read = self.folder is None and cache is None
        self._forget_handles()

    def _forget_handles(self) -> None:
        self._files = OpenFiles(self.folder or Path())
        self._connections: dict[int, RemoteFolder] = {}  # by process

    def __getstate__(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if key not in ("_files", "_connections")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._forget_handles()

    def where(self, name: str) -> str:
        return f"{shown(self.location).rstrip('/')}/{name}"

    def read_unlisted(self, name: str, limit: int = limits.METADATA_BYTES) -> bytes:
        """A whole file whose size and checksum are not known beforehand."""

        def read() -> bytes:
            if self.folder:
                limits.check_size((self.folder / name).stat().st_size, limit, self.where(name))
                return (self.folder / name).read_bytes()
            return self._connection().read_whole(name, limit, self.where(name))

        content = b""

        def read_json() -> bytes:
            nonlocal content
            content = self._attempt(name, read)
            with suppress(RecursionError):
                json.loads(content)
            return content

        if self.folder or not name.endswith(".json"):
            return self._attempt(name, read)
        # Only its syntax tells whether a reply was cut short. If it stays broken, the caller says so.
        with suppress(ValueError):
            with_retries(read_json, self._retries)
        return content

    def size(self, name: str) -> int:
        def size() -> int:
            try:
                if self.folder:
                    return (self.folder / name).stat().st_size
                return self._connection().size(name)
            except RefusedError as error:
                raise MissingFileError(f"{self.where(name)} is missing or forbidden: {error}") from None

        return self._attempt(name, size)

    def read_file(self, file: StoredFile) -> bytes:
        """A whole table or side file, checked."""
        limits.check_size(file.size, limits.METADATA_BYTES, self.where(file.name))
        return bytes(self.read_checked(file, 0, file.size, 0, file.crc32))

    def read_checked(self, file: StoredFile, offset: int, size: int, seed: int, checksum: int) -> Buffer:
        data = self.read(file, offset, size)
        if crc32(data, seed) == checksum:
            return data
        return self.read_again(file, offset, size, seed, checksum)

    def read_again(self, file: StoredFile, offset: int, size: int, seed: int, checksum: int) -> Buffer:
        """A second and last attempt at bytes that failed their checksum."""
        # The fault may lie in the transfer, the cache or a file since repaired, and not in the file.
        self._files.pop(file.name, None)
        if self._cache:
            for key in self._block_keys(file, offset, size).values():
                self._cache.drop(key)
        data = self.read(file, offset, size)
        if crc32(data, seed) != checksum:
            self._check_not_pointer(file.name)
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
                begin = numbers[0] * BLOCK_BYTES
                end = min(file.size, (numbers[-1] + 1) * BLOCK_BYTES)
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
            try:
                self._check_not_pointer(file.name)
            except ShardError as error:
                return str(error)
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
        numbers = range(offset // BLOCK_BYTES, ceil_div(offset + size, BLOCK_BYTES))
        return {number: f"{file.crc32:08x}-{file.size:x}-{number}" for number in numbers}

    def _read_through(self, file: StoredFile, offset: int, size: int, stop: threading.Event | None) -> bytes:
        def read(begin: int, end: int) -> bytes:
            if self.folder:
                opened = self._files[file.name]
                data = os.pread(opened.fileno(), end - begin, begin)
            else:
                data = self._connection().read_range(file.name, begin, end, file.size)
            if (got := len(data)) != end - begin:
                self._files.pop(file.name, None)
                self._check_not_pointer(file.name)
                lfs.check_not_pointer(data, self.where(file.name))
                raise OSError(
                    f"got {got:,} of {end - begin:,} bytes at offset {begin:,}; it may be truncated"
                )
            return data

        bounds = [*range(offset, offset + size, REQUEST_BYTES), offset + size]
        return b"".join([self._attempt(file.name, read, *piece, stop=stop) for piece in pairwise(bounds)])

    def _check_not_pointer(self, name: str) -> None:
        """A clone without Git LFS has small stand-ins, which would otherwise be called damaged."""
        if self.folder:
            with suppress(OSError), (self.folder / name).open("rb") as file:
                lfs.check_not_pointer(file.read(lfs.LARGEST_POINTER), self.where(name))

    def _connection(self) -> RemoteFolder:
        if os.getpid() not in self._connections:
            kind = WebFolder if is_web(self.location) else RemoteFolder
            try:
                connection = kind(self.location, self.options, self._timeout)
            except (ImportError, ValueError, TypeError, ShardError) as error:
                cause = without_credentials(str(error), self.location)
                raise ShardError(f"cannot open {self.where('')}: {cause}") from None
            self._connections.setdefault(os.getpid(), connection)
        return self._connections[os.getpid()]

    def _remote(self, name: str) -> tuple[Any, str]:
        """fsspec's file system, and a file's path in it."""
        return self._connection().filesystem, self._connection().path(name)

    def _attempt(
        self, name: str, action: Callable[..., T], *args: Any, stop: threading.Event | None = None
    ) -> T:
        """Run one request with bounded retries, and turn its failure into an error that names the file."""
        try:
            if self.folder:
                return action(*args)
            return with_retries(lambda: self._connection().run(action, *args), self._retries, stop)
        except ShardError as error:
            failure = error
        except (FileNotFoundError, NotADirectoryError):
            failure = MissingFileError(f"{self.where(name)} is missing")
        except Exception as error:  # each back end has its own exception classes
            kind = ShardError if self.folder else UnreachableError
            failure = kind(f"cannot access {self.where(name)}: {self._cause(error)}")
        failure.__context__ = None  # the back end's own error may quote a signed URL
        raise failure

    def _cause(self, error: Exception) -> str:
        text = without_credentials(str(error), self.location)
        if not text and "Timeout" in type(error).__name__:
            return f"no answer within timeout={self._timeout:g} seconds"
        if isinstance(error, OSError) and text:
            return text
        return f"{type(error).__name__}: {text}"
