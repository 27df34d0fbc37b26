"""Reading a source's files, the same way whether they lie in a folder, a zip or a tar."""

import os
import stat
import tarfile
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import BinaryIO, cast

from playshards.shard_tools import limits
from playshards.shard_tools.errors import ShardError
from playshards.shard_tools.sources import archives
from playshards.shard_tools.sources.archives import SourceFile


@contextmanager
def reading(where: str) -> Iterator[None]:
    """Turn a parser's complaint into a message that names the file."""
    try:
        yield
    except ShardError:
        raise
    except (RecursionError, MemoryError):
        raise ShardError(f"{where} cannot be read: it nests too deeply or claims too much memory") from None
    except Exception as error:  # each library and compressor has its own exception classes
        cause = getattr(error, "strerror", None) or str(error) or "it is truncated or damaged"
        if isinstance(error, KeyError) and error.args:  # h5py's hold a sentence
            cause = error.args[0] if " " in str(error.args[0]) else f"it lacks the entry {error}"
        elif isinstance(error, TypeError | AttributeError | IndexError):
            cause = f"an entry is not of the expected type ({error})"
        raise ShardError(f"{where} cannot be read: {cause}") from None


def file_head(path: Path) -> bytes:
    """Enough of a file's first bytes to tell its format."""
    with reading(str(path)), _open_regular(path) as file:
        return file.read(4096)


def file_stamp(path: Path) -> list[int]:
    """Something cheap to get that changes when the file does."""
    try:
        status = path.stat()
    except OSError:
        return []  # reading it will say what is wrong
    return [status.st_size, status.st_mtime_ns]


def _open_regular(path: Path, buffering: int = -1) -> BinaryIO:
    if not stat.S_ISREG(path.stat().st_mode):  # reading a pipe or /dev/zero would never end
        raise ValueError("it is not a regular file")
    return path.open("rb", buffering)


@dataclass(frozen=True)
class Tree:
    """Reads members. It holds no listing, so it is cheap to send to a worker."""

    path: Path
    zipped: bool  # the path is a zip or a tar, not a folder
    copy: archives.TemporaryTar | None = None  # what is read in place of a compressed tar

    def where(self, name: str) -> str:
        return str(self.path / name)

    def size(self, member: SourceFile) -> int:
        return next(iter(self.stamp(member)), 0)

    def stamp(self, member: SourceFile) -> list[int]:
        return [member.size, member.crc32] if self.zipped else file_stamp(self.path / member.name)

    def read(self, member: SourceFile, limit: int) -> bytes | memoryview:
        where = self.where(member.name)
        with reading(where), _open_regular(self._file_of(member), buffering=0) as file:
            if not self.zipped:
                limits.check_size(os.fstat(file.fileno()).st_size, limit, where)
                return file.read()
            limits.check_size(max(member.size, member.packed_size), limit, where)
            if member.method == archives.IN_TAR:
                return os.pread(file.fileno(), member.size, member.offset)
            limits.check_unpacked(member.size, member.packed_size, where)
            return archives.extract(partial(os.pread, file.fileno()), member)

    def read_metadata(self, member: SourceFile) -> bytes:
        return bytes(self.read(member, limits.METADATA_BYTES))

    @contextmanager
    def open(self, member: SourceFile) -> Iterator[BinaryIO]:
        """A member of any size, as a file that can seek."""
        with reading(self.where(member.name)), _open_regular(self._file_of(member)) as file:
            if not self.zipped:
                yield file
            elif member.method == archives.IN_TAR:
                info = tarfile.TarInfo()
                info.offset_data, info.size = member.offset, member.size
                yield cast(BinaryIO, tarfile.TarFile(fileobj=file).extractfile(info))
            else:
                limits.check_unpacked(member.size, member.packed_size, self.where(member.name))
                with tempfile.TemporaryFile() as copy:
                    copy.writelines(archives.extract_in_pieces(file, member))
                    copy.seek(0)
                    yield copy

    def _file_of(self, member: SourceFile) -> Path:
        if self.copy and not self.copy.path.exists():
            raise ValueError(f"its unpacked copy {self.copy.path} is not on this machine; unpack it yourself")
        return self.copy.path if self.copy else self.path if self.zipped else self.path / member.name
