"""Writing the files of a shard folder, so that each appears whole or not at all."""

import os
import secrets
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from playshards.shard_tools.errors import ShardError
from playshards.shard_tools.storage.store import MissingFileError, Store
from playshards.shard_tools.storage.stored_file import StoredFile

DRAFT = ".draft"


class Destination(Store):
    def exists(self, name: str) -> bool:
        try:
            self.size(name)
        except MissingFileError:
            return False
        return True

    def names(self, folder: str = "") -> list[str]:
        """The entries of a folder, which need not exist."""

        def names() -> list[str]:
            if self.folder:
                return [entry.name for entry in (self.folder / folder).iterdir()]
            filesystem, path = self._remote(folder)
            filesystem.invalidate_cache()
            inside = [entry.rstrip("/") for entry in filesystem.ls(path.rstrip("/"), detail=False)]
            return [entry.rpartition("/")[2] for entry in inside if entry != path.rstrip("/")]

        try:
            return sorted(self._attempt(folder, names))
        except MissingFileError:
            return []

    @contextmanager
    def draft(self, name: str) -> Iterator[tuple[BinaryIO, Callable[[], None]]]:
        """A local file to fill, and a function that commits it as `name`. Uncommitted, it is removed."""
        path = (
            self.folder or Path(tempfile.gettempdir())
        ) / f".{Path(name).name}.{secrets.token_hex(4)}{DRAFT}"

        def commit() -> None:
            file.flush()
            if self.folder:
                os.fsync(file.fileno())
                (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
                path.replace(self.folder / name)
            else:
                self._attempt(name, self._upload, path, name)

        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            with path.open("wb") as file:
                yield file, commit
        except OSError as error:
            raise ShardError(f"cannot write {self.where(name)}: {error.strerror or error}") from None
        finally:
            with suppress(OSError):
                path.unlink()

    def write(self, name: str, content: bytes) -> None:
        with self.draft(name) as (file, commit):
            file.write(content)
            commit()

    def ensure(self, file: StoredFile, content: bytes) -> None:
        """Write a file unless it is already there, intact."""
        if self.fault(file):
            self.write(file.name, content)

    def remove(self, name: str) -> None:
        def remove() -> None:
            if self.folder:
                (self.folder / name).unlink()
            else:
                filesystem, path = self._remote(name)
                filesystem.rm_file(path)

        with suppress(MissingFileError):
            self._attempt(name, remove)

    def remove_folder(self, name: str) -> None:
        """Remove a folder, which another process may be removing too."""
        if self.folder:
            shutil.rmtree(self.folder / name, ignore_errors=True)
            return
        filesystem, path = self._remote(name)
        filesystem.invalidate_cache()
        for entry in self._attempt(name, filesystem.find, path):
            self.remove(name + entry.removeprefix(path))
        with suppress(OSError, ValueError):  # object stores have no folders
            filesystem.rmdir(path)

    def remove_drafts(self, of: Callable[[str], bool] = lambda name: True) -> None:
        """Remove what killed processes left of the chosen files."""
        for entry in self.names():
            if entry.endswith(DRAFT) and of(entry[1:].rsplit(".", 2)[0]):
                self.remove(entry)

    def _upload(self, local: Path, name: str) -> None:
        filesystem, path = self._remote(name)
        if not filesystem.async_impl:
            filesystem.makedirs(path.rpartition("/")[0], exist_ok=True)
        filesystem.put_file(str(local), path)
