"""Reading the files of a shard folder, on local disk or behind an fsspec URL."""

import io
import os
import re
import threading
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import lru_cache
from itertools import groupby
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import quote

import fsspec
import tenacity
from zlib_ng.zlib_ng import crc32

from playshards.shard_tools import limits
from playshards.shard_tools.errors import ShardError
from playshards.shard_tools.storage.disk_cache import BLOCK_BYTES, DiskCache
from playshards.shard_tools.storage.stored_file import StoredFile

Location = str | os.PathLike[str]
Buffer = bytes | memoryview
T = TypeVar("T")

REQUEST_BYTES = 16 * limits.MIB
OPEN_FILES = 256
_NO_WAIT = getattr(os, "RWF_NOWAIT", 0)  # Linux only


class MissingFileError(ShardError):
    pass


class _OpenFile(io.FileIO):
    """Stays open until the last thread reading from it lets go."""

    __del__ = io.FileIO.close  # a finalizer written in Python could swallow a Ctrl-C


def is_url(location: Location) -> bool:
    return isinstance(location, str) and re.match(r"(\w+::)*[A-Za-z][\w+.-]*://", location) is not None


def join(location: Location, name: str) -> Location:
    return f"{str(location).rstrip('/')}/{name}" if is_url(location) else Path(location) / name


class Store:
    """Safe to share between threads, to fork and to pickle: each process opens what it needs itself."""

    def __init__(
        self,
        location: Location,
        storage_options: Mapping[str, Any] | None = None,
        *,
        timeout: float = 60.0,
        retries: int = 4,
        cache: DiskCache | None = None,
    ) -> None:
        if timeout <= 0 or retries < 0:
            raise ValueError(f"timeout={timeout} must be positive and retries={retries} not negative")
        self.folder = None if is_url(location) else Path(os.path.abspath(Path(location).expanduser()))  # noqa: PTH100
        self.location = str(self.folder or location).rstrip("/")
        self._options = dict(storage_options or {})
        self._timeout, self._retries, self._cache = timeout, retries, cache
        self.direct = self.folder is not None and cache is None  # reads go straight to a local file
        self._forget_handles()

    def _forget_handles(self) -> None:
        self._open = lru_cache(OPEN_FILES)(lambda name, folder=self.folder: _OpenFile(folder / name))
        self._connection: tuple[int, Any, str] | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if key not in ("_open", "_connection")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._forget_handles()

    def where(self, name: str) -> str:
        return re.sub(r"://[^/@]*@", "://", f"{self.location}/{name}")  # keeps passwords out of logs

    def read_unlisted(self, name: str, limit: int = limits.METADATA_BYTES) -> bytes:
        """A whole file whose size and checksum are not known beforehand."""

        def read() -> bytes:
            if self.folder:
                limits.check_size((self.folder / name).stat().st_size, limit, self.where(name))
                return (self.folder / name).read_bytes()
            content = self._cat(name)
            limits.check_size(len(content), limit, self.where(name))
            return content

        return self._attempt(name, read)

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
        self._open.cache_clear()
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
            opened = self._open(file.name)
            return os.preadv(opened.fileno(), buffers, offset, 0 if wait else _NO_WAIT) == size
        except OSError:
            return False

    def announce(self, file: StoredFile, offset: int, size: int) -> None:
        """Have the kernel start on a read that is coming, so that the disk sees many at once."""
        if self.direct and hasattr(os, "posix_fadvise"):
            with suppress(OSError):  # the read itself reports any fault
                opened = self._open(file.name)
                os.posix_fadvise(opened.fileno(), offset, size, os.POSIX_FADV_WILLNEED)

    def fault(self, file: StoredFile) -> str | None:
        """Read a whole file, and say what is wrong with it, if anything."""
        try:
            size = self.size(file.name)
        except MissingFileError as error:
            return str(error)
        if size != file.size:
            return f"{self.where(file.name)} is damaged: it has {size:,} bytes instead of {file.size:,}"
        self._open.cache_clear()
        running = 0
        for offset in range(0, size, REQUEST_BYTES):
            data = self._read_through(file, offset, min(REQUEST_BYTES, size - offset), None)
            running = crc32(data, running)
        if running != file.crc32:
            return f"{self.where(file.name)} is damaged: its checksum does not match"
        return None

    def size(self, name: str) -> int:
        def size() -> int:
            if self.folder:
                return (self.folder / name).stat().st_size
            filesystem, path = self._remote(name)
            filesystem.invalidate_cache()
            return filesystem.info(path, **self._deadline(filesystem))["size"]

        return self._attempt(name, size)

    @staticmethod
    def _block_keys(file: StoredFile, offset: int, size: int) -> dict[int, str]:
        # Keyed by content, so that a dataset replaced under the same URL never meets stale blocks.
        numbers = range(offset // BLOCK_BYTES, -(-(offset + size) // BLOCK_BYTES))
        return {number: f"{file.crc32:08x}-{file.size:x}-{number}" for number in numbers}

    def _read_through(self, file: StoredFile, offset: int, size: int, stop: threading.Event | None) -> bytes:
        def read(begin: int, count: int) -> bytes:
            if self.folder:
                opened = self._open(file.name)
                data = os.pread(opened.fileno(), count, begin)
            else:
                data = self._cat(file.name, begin, begin + count, whole=count == file.size)
            if len(data) != count:
                self._open.cache_clear()
                raise OSError(
                    f"got {len(data):,} of {count:,} bytes at offset {begin:,}; it may be truncated"
                )
            return data

        pieces = [
            (b, min(REQUEST_BYTES, offset + size - b)) for b in range(offset, offset + size, REQUEST_BYTES)
        ]
        return b"".join([self._attempt(file.name, read, *piece, stop=stop) for piece in pieces])

    def _cat(self, name: str, start: int | None = None, end: int | None = None, whole: bool = True) -> bytes:
        async def require_partial_content(response: Any) -> None:
            if response.status == 200:  # the whole shard is on its way: stop before it is downloaded
                response.close()
                raise ShardError(f"{self.where(name)}: the server ignores Range requests, which shards need")

        filesystem, path = self._remote(name)
        options = self._deadline(filesystem)
        if whole:
            return filesystem.cat_file(path, **options)
        if "http" in filesystem.protocol:
            options["raise_for_status"] = require_partial_content
        return filesystem.cat_file(path, start=start, end=end, **options)

    def _deadline(self, filesystem: Any) -> dict[str, Any]:
        # fsspec can only interrupt its asynchronous back ends: S3, GCS, Azure and HTTP.
        return {"timeout": self._timeout} if filesystem.async_impl else {}

    def _remote(self, name: str) -> tuple[Any, str]:
        connection = self._connection
        if connection is None or connection[0] != os.getpid():
            try:
                filesystem, root = fsspec.core.url_to_fs(self.location, **self._options)
            except (ImportError, ValueError) as error:
                raise ShardError(f"cannot open {self.where('')}: {error}") from None
            connection = self._connection = (os.getpid(), filesystem, root)
        _, filesystem, root = connection
        return filesystem, f"{root}/{quote(name) if 'http' in filesystem.protocol else name}"

    def _attempt(
        self, name: str, action: Callable[..., T], *args: Any, stop: threading.Event | None = None
    ) -> T:
        """Run one request with bounded retries, and turn its failure into an error that names the file."""
        stop = stop or threading.Event()
        final = (FileNotFoundError, NotADirectoryError, PermissionError, ShardError)
        try:
            if self.folder:
                return action(*args)
            return tenacity.Retrying(
                stop=tenacity.stop_after_attempt(self._retries + 1) | tenacity.stop_when_event_set(stop),
                wait=tenacity.wait_random_exponential(multiplier=0.2, max=10),
                retry=tenacity.retry_if_exception(
                    lambda e: isinstance(e, Exception) and not isinstance(e, final)
                ),
                reraise=True,
            )(action, *args)
        except ShardError:
            raise
        except (FileNotFoundError, NotADirectoryError):
            raise MissingFileError(f"{self.where(name)} is missing") from None
        except Exception as error:  # each back end has its own exception classes
            raise ShardError(f"cannot access {self.where(name)}: {type(error).__name__}: {error}") from error
