"""Writing the files of a shard folder, so that each appears whole or not at all."""

import fcntl
import io
import os
import re
import secrets
import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

from playshards.shard_tools.errors import ShardError
from playshards.shard_tools.storage.store import REQUEST_BYTES, MissingFileError, Store, StoredFile

_DRAFT = re.compile(r"\.(.+)\.[0-9a-f]{8}\.draft")


def drafted(entry: str) -> str | None:
    """The base name of the file that a folder's entry is a draft of, if it is named like one."""
    match = _DRAFT.fullmatch(entry)
    if not match:
        return None
    return match[1]


@contextmanager
def _writing(where: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ShardError(f"cannot write {where}: {error.strerror or error}") from None


class _Draft(io.FileIO):
    """Names its own failures, so that an `OSError` of whoever fills it, such as a camera's, stays theirs."""

    where = ""

    def write(self, data: Any) -> int:
        with _writing(self.where):
            return super().write(data)


class Destination(Store):
    """A folder that is written to. It removes single files only, and `Ownership` says which it may."""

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

    def taken(self, names: Iterable[str]) -> set[str]:
        """Those of these names that a file, a folder or a link has, even a link that leads nowhere."""
        paths = {name: name.rpartition("/") for name in names}
        entries = {folder: set(self.names(folder)) for folder in {path[0] for path in paths.values()}}
        return {name for name, (folder, _, base) in paths.items() if base in entries[folder]}

    @contextmanager
    def locked(self, *, shared: bool = False) -> Iterator[None]:
        """Keep other editors out of an existing local folder, where its file system has locks."""
        if not self.folder or not self.folder.is_dir():
            yield
            return
        descriptor = os.open(self.folder, os.O_RDONLY)
        try:
            try:
                fcntl.flock(descriptor, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | fcntl.LOCK_NB)
            except BlockingIOError:
                raise ShardError(f"{self.where('')} is being written to. Wait until that is done.") from None
            except OSError:
                pass  # many cluster file systems cannot lock a folder
            yield
        finally:
            with suppress(OSError):
                fcntl.flock(descriptor, fcntl.LOCK_UN)  # a forked child would keep it past the close
            os.close(descriptor)

    @contextmanager
    def draft(self, name: str) -> Iterator[tuple[BinaryIO, Callable[..., None]]]:
        """A local file to fill, and a function that commits it, by default as `name`. Otherwise it goes."""

        def commit(name: str = name) -> None:
            file.flush()
            if not self.folder:
                return self._attempt(name, self._upload, path, name)
            with _writing(raw.where):
                os.fsync(file.fileno())
                (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
                path.replace(self.folder / name)

        with _writing(self.where(name)):
            folder = self.folder or Path(tempfile.gettempdir())
            folder.mkdir(parents=True, exist_ok=True)
            path = folder / f".{Path(name).name}.{secrets.token_hex(4)}.draft"
            raw = _Draft(path, "w+")
        raw.where = self.where(name)
        file = io.BufferedRandom(raw)
        try:
            yield file, commit
        finally:
            with suppress(OSError, ShardError):
                file.close()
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

    def copy(self, name: str, free_name: str) -> None:
        """Give a file a second name, without moving its bytes where the storage allows that."""
        with suppress(OSError, ShardError):  # no hard links, or no copying on the server
            if self.folder:
                (self.folder / free_name).parent.mkdir(parents=True, exist_ok=True)
                os.link(self.folder / name, self.folder / free_name)
                return
            filesystem, path = self._remote(name)
            if filesystem.async_impl:
                self._attempt(name, filesystem.cp_file, path, self._remote(free_name)[1])
                return
        with self.draft(free_name) as (file, commit):
            file.writelines(self.leading(name, self.size(name)))
            commit()

    def leading(self, name: str, count: int) -> Iterator[bytes]:
        """A file's first bytes in pieces, unchecked."""
        self._files.pop(name, None)
        file = StoredFile(name, self.size(name), 0)
        for offset in range(0, count, REQUEST_BYTES):
            yield bytes(self.read(file, offset, min(REQUEST_BYTES, count - offset)))

    def replace_end(self, name: str, kept: int, ending: BinaryIO) -> None:
        """Keep a file's first bytes, and let `ending` follow them. Readers of those bytes notice nothing.

        What overlaps the old end is written last, so that a tar is whole for other tools at any moment.
        """
        with _writing(self.where(name)):
            if self.folder and not (path := self.folder / name).is_symlink() and path.stat().st_nlink == 1:
                if (size := path.stat().st_size) < kept:
                    raise ShardError(f"{self.where(name)} is damaged: it has only {size:,} bytes")
                with path.open("r+b") as file:
                    overlap = ending.read(size - kept)
                    file.seek(kept + len(overlap))
                    shutil.copyfileobj(ending, file)
                    end = file.tell()
                    file.seek(kept)
                    file.write(overlap)
                    file.truncate(end)
                    os.fsync(file.fileno())
                return
        # An object store cannot append, and a linked file belongs to another folder too.
        with self.draft(name) as (draft, commit):
            draft.writelines(self.leading(name, kept))
            shutil.copyfileobj(ending, draft)
            commit()

    def remove(self, name: str) -> None:
        def remove() -> None:
            if self.folder:
                (self.folder / name).unlink()
            else:
                filesystem, path = self._remote(name)
                filesystem.rm_file(path)

        with suppress(MissingFileError):
            self._attempt(name, remove)

    def remove_if_empty(self, folder: str) -> None:
        with suppress(OSError, ValueError, ShardError):
            if self.folder:
                (self.folder / folder).rmdir()
            elif not self.names(folder):
                filesystem, path = self._remote(folder)
                filesystem.rmdir(path)  # object stores have no folders, and raise

    def _upload(self, local: Path, name: str) -> None:
        filesystem, path = self._remote(name)
        if not filesystem.async_impl:
            filesystem.makedirs(path.rpartition("/")[0], exist_ok=True)
        filesystem.put_file(str(local), path)
