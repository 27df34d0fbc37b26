"""The files of a folder, on local disk or behind an fsspec URL: requests, retries and error messages."""

import json
import os
import threading
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

from playshards.shard_tools import limits
from playshards.shard_tools.errors import ShardError
from playshards.shard_tools.storage.locations import Location, is_web, local_path, shown, without_credentials
from playshards.shard_tools.storage.open_files import OpenFiles
from playshards.shard_tools.storage.remote_folder import TIMEOUT, RemoteFolder
from playshards.shard_tools.storage.retries import with_retries
from playshards.shard_tools.storage.stored_file import StoredFile
from playshards.shard_tools.storage.web_folder import RefusedError, WebFolder

T = TypeVar("T")

REQUEST_BYTES = 16 * limits.MIB


class MissingFileError(ShardError):
    """A file is not there, as opposed to being damaged or out of reach."""


class Folder:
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
    ) -> None:
        if timeout <= 0 or retries < 0:
            raise ValueError(f"timeout={timeout} must be positive and retries={retries} not negative")
        self.folder = local_path(location)
        self.location = str(self.folder or location)
        self._options = dict(storage_options or {})
        self._timeout, self._retries = timeout, retries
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
                return (self.folder / name).stat().st_size if self.folder else self._connection().size(name)
            except RefusedError as error:
                raise MissingFileError(f"{self.where(name)} is missing or forbidden: {error}") from None

        return self._attempt(name, size)

    def _read_through(self, file: StoredFile, offset: int, size: int, stop: threading.Event | None) -> bytes:
        def read(begin: int, count: int) -> bytes:
            if self.folder:
                opened = self._files[file.name]
                data = os.pread(opened.fileno(), count, begin)
            else:
                data = self._connection().read_range(file.name, begin, begin + count, file.size)
            if len(data) != count:
                self._files.pop(file.name, None)
                raise OSError(
                    f"got {len(data):,} of {count:,} bytes at offset {begin:,}; it may be truncated"
                )
            return data

        pieces = [
            (b, min(REQUEST_BYTES, offset + size - b)) for b in range(offset, offset + size, REQUEST_BYTES)
        ]
        return b"".join([self._attempt(file.name, read, *piece, stop=stop) for piece in pieces])

    def _connection(self) -> RemoteFolder:
        if os.getpid() not in self._connections:
            kind = WebFolder if is_web(self.location) else RemoteFolder
            try:
                connection = kind(self.location, self._options, self._timeout)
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
            failure = ShardError(f"cannot access {self.where(name)}: {self._cause(error)}")
        failure.__context__ = None  # the back end's own error may quote a signed URL
        raise failure

    def _cause(self, error: Exception) -> str:
        text = without_credentials(str(error), self.location)
        if not text and "Timeout" in type(error).__name__:
            return f"no answer within timeout={self._timeout:g} seconds"
        return text if isinstance(error, OSError) and text else f"{type(error).__name__}: {text}"
