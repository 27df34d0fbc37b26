"""Reading a source's files, the same way whether they lie in a folder, a zip or a tar."""

import os
import stat
import tarfile
import tempfile
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import BinaryIO, NamedTuple, TypeVar, cast

from zlib_ng.zlib_ng import crc32

from playshards.shard_tools import limits
from playshards.shard_tools.errors import ShardError
from playshards.shard_tools.sources import archives
from playshards.shard_tools.sources.archives import SourceFile
from playshards.shard_tools.storage.lfs import LARGEST_POINTER, check_not_pointer

T = TypeVar("T")
R = TypeVar("R")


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
        if isinstance(error, KeyError) and error.args:
            cause = error.args[0]
            if " " not in str(cause):  # h5py's hold a sentence
                cause = f"it lacks the entry {error}"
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
    # Copying tools can keep the time of modification, but not that of change.
    return [status.st_size, status.st_mtime_ns, status.st_ctime_ns]


def _open_regular(path: Path, buffering: int = -1) -> BinaryIO:
    if not stat.S_ISREG(path.stat().st_mode):  # reading a pipe or /dev/zero would never end
        raise ValueError("it is not a regular file")
    return path.open("rb", buffering)


class Piece(NamedTuple):
    """A file, or a stretch of one, of which a reader is going to need nearly every byte."""

    member: SourceFile
    start: int = 0
    stop: int | None = None  # None for the file's end


class Tree:
    """Reads the files of a local source. It holds no listing, so it is cheap to send to a worker."""

    is_remote = False

    def __init__(self, path: Path, zipped: bool, copy: archives.TemporaryTar | None = None) -> None:
        self.path = path
        self.zipped = zipped  # the path is a zip or a tar, not a folder
        self._copy = copy  # what is read in place of a compressed tar

    def where(self, name: str) -> str:
        return str(self.path / name)

    def size(self, member: SourceFile) -> int:
        return next(iter(self._version(member)), 0)

    def stamp(self, member: SourceFile) -> list[int]:
        """Numbers that are cheap to get, that change when a file does, and that tell it from others."""
        return [*self._version(member), crc32(os.fsencode(member.name))]

    def head(self, member: SourceFile) -> bytes:
        """Enough of a file's first bytes to tell its format."""
        with self.open(member) as file:
            return file.read(4096)

    def read(self, member: SourceFile, limit: int) -> bytes | memoryview:
        content = self._read(member, limit)
        check_not_pointer(content, self.where(member.name))
        return content

    def read_metadata(self, member: SourceFile) -> bytes:
        return bytes(self.read(member, limits.METADATA_BYTES))

    @contextmanager
    def open(self, member: SourceFile) -> Iterator[BinaryIO]:
        """A member of any size, as a file that can seek."""
        where = self.where(member.name)
        with reading(where), self._open(member) as file:
            if self.size(member) < LARGEST_POINTER:
                check_not_pointer(file.read(LARGEST_POINTER), where)
                file.seek(0)
            yield file

    def open_piece(self, piece: Piece) -> AbstractContextManager[BinaryIO]:
        """A piece as a file that begins with it. A local source is only ever asked for whole files."""
        return self.open(piece.member)

    def as_path(self, member: SourceFile) -> AbstractContextManager[Path | None]:
        """A local file with the member's content, for libraries that want one. An archive has none."""
        if self.zipped:
            return nullcontext()
        return nullcontext(self.path / member.name)

    def map(self, function: Callable[[T], R], items: Iterable[T], copied_bytes: int = 0) -> Iterator[R]:
        """The results, in order, of a function that reads files.

        A remote source runs several at once, and fewer if each needs a local copy of up to `copied_bytes`.
        """
        return map(function, items)

    def looking_ahead(self, needs: Sequence[Sequence[Piece]]) -> Generator[int, None, None]:
        """Each position in `needs`, for a reader that goes through them. A remote source fetches ahead."""
        yield from range(len(needs))

    def check_reachable(self) -> None:
        """Raise any failure of the network since this tree was made, which is no fault of the data."""

    def _version(self, member: SourceFile) -> list[int]:
        if self.zipped:
            return [member.size, member.crc32]
        return file_stamp(self.path / member.name)

    def _read(self, member: SourceFile, limit: int) -> bytes | memoryview:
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

    @contextmanager
    def _open(self, member: SourceFile) -> Iterator[BinaryIO]:
        with _open_regular(self._file_of(member)) as file:
            if not self.zipped:
                yield file
            elif member.method == archives.IN_TAR:
                info = tarfile.TarInfo()
                info.offset_data = member.offset
                info.size = member.size
                yield cast(BinaryIO, tarfile.TarFile(fileobj=file).extractfile(info))
            else:
                limits.check_unpacked(member.size, member.packed_size, self.where(member.name))
                with tempfile.TemporaryFile() as copy:
                    copy.writelines(archives.extract_in_pieces(file, member))
                    copy.seek(0)
                    yield copy

    def _file_of(self, member: SourceFile) -> Path:
        if not self.zipped:
            return self.path / member.name
        if not self._copy:
            return self.path
        if not self._copy.path.exists():
            raise ValueError(
                f"its unpacked copy {self._copy.path} is not on this machine; unpack it yourself"
            )
        return self._copy.path
