"""A source's files, the same way whether they lie in a folder or in a zip."""

import os
import re
import tempfile
from array import array
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import BinaryIO

import numpy as np

from playshards.shard_tools import limits
from playshards.shard_tools.errors import ShardError
from playshards.shard_tools.format.manifest import check_name
from playshards.shard_tools.sources import zip_format
from playshards.shard_tools.sources.zip_format import Member
from playshards.shard_tools.storage.store import Location, is_url

_NUMBERED = re.compile(r"(.*\D|)([0-9]{1,15})(\.npz)", re.IGNORECASE | re.DOTALL)
_DESKTOP_LITTER = re.compile(
    r"\._.*|__MACOSX|\.DS_Store|Thumbs\.db|desktop\.ini|\.ipynb_checkpoints|@eaDir|.*:Zone\.Identifier"
)


@contextmanager
def reading(where: str) -> Iterator[None]:
    """Turn a parser's complaint into a message that names the file."""
    try:
        yield
    except (zip_format.BadZipError, ValueError) as error:
        raise ShardError(f"{where} cannot be read: {error}") from None
    except OSError as error:
        raise ShardError(f"{where} cannot be read: {error.strerror or error}") from None


def local_path(location: Location) -> Path:
    return Path(os.path.abspath(Path(location).expanduser()))  # noqa: PTH100


def file_head(path: Path) -> bytes:
    """Enough of a file's first bytes to tell its format."""
    with reading(str(path)), path.open("rb") as file:
        return file.read(4096)


def file_stamp(path: Path) -> list[int]:
    """Something cheap to get that changes when the file does."""
    try:
        status = path.stat()
    except OSError:
        return []  # reading it will say what is wrong
    return [status.st_size, status.st_mtime_ns]


@dataclass(frozen=True)
class NumberedFiles:
    """The files `<stem><number><suffix>` as one array, since there can be millions.

    A row is the number, its count of digits, and the rest of its `Member`.
    """

    stem: str
    suffix: str
    rows: np.ndarray

    @property
    def numbers(self) -> np.ndarray:
        return self.rows[:, 0]

    def take(self, rows: np.ndarray) -> "NumberedFiles":
        return NumberedFiles(self.stem, self.suffix, self.rows[rows])

    def name(self, number: int, digits: int) -> str:
        return f"{self.stem}{number:0{digits}d}{self.suffix}"

    def __iter__(self) -> Iterator[Member]:
        return (Member(self.name(number, digits), *rest) for number, digits, *rest in self.rows.tolist())


@dataclass
class Listing:
    """One folder's entries, without what desktops leave behind."""

    files: dict[str, Member] = field(default_factory=dict)
    folders: set[str] = field(default_factory=set)
    _numbered: dict[tuple[str, str], array] = field(default_factory=lambda: defaultdict(partial(array, "q")))

    def add(self, folder: str, name: str, member: Member) -> None:
        if match := _NUMBERED.fullmatch(name):
            prefix, digits, suffix = match.groups()
            self._numbered[folder + prefix, suffix].extend((int(digits), len(digits), *member[1:]))
        else:
            self.files[name] = member

    def numbered(self) -> list[NumberedFiles]:
        groups = sorted(self._numbered.items())
        return [NumberedFiles(*key, np.frombuffer(rows, np.int64).reshape(-1, 7)) for key, rows in groups]

    def other_npz(self) -> list[Member]:
        return [member for name, member in sorted(self.files.items()) if name.lower().endswith(".npz")]


@dataclass(frozen=True)
class Tree:
    """Reads members. It holds no listing, so it is cheap to send to a worker."""

    path: Path
    zipped: bool

    def where(self, name: str) -> str:
        return str(self.path / name)

    def read(self, member: Member, limit: int) -> bytes | memoryview:
        where = self.where(member.name)
        with (
            reading(where),
            (self.path if self.zipped else self.path / member.name).open("rb", buffering=0) as file,
        ):
            if not self.zipped:
                limits.check_size(os.fstat(file.fileno()).st_size, limit, where)
                return file.readall()
            limits.check_size(max(member.size, member.packed_size), limit, where)
            return zip_format.extract(partial(os.pread, file.fileno()), member)

    def read_metadata(self, member: Member) -> bytes:
        return bytes(self.read(member, limits.METADATA_BYTES))

    @contextmanager
    def open(self, member: Member) -> Iterator[BinaryIO]:
        """A member of any size, as a file that can seek."""
        with reading(self.where(member.name)):
            if not self.zipped:
                with (self.path / member.name).open("rb") as file:
                    yield file
                return
            with self.path.open("rb") as archive, tempfile.TemporaryFile() as copy:
                copy.writelines(zip_format.extract_in_pieces(archive, member))
                copy.flush()
                yield copy

    def stamp(self, member: Member) -> list[int]:
        return [member.size, member.crc32] if self.zipped else file_stamp(self.path / member.name)


class Browser:
    """Lists the folders of a source. Folder names end with a slash, and the top is the empty name."""

    def __init__(self, source: Location) -> None:
        if is_url(source):
            raise ShardError(f"{source}: the source must be a local folder or zip")
        path = local_path(source)
        if not path.exists():
            raise ShardError(f"{path} does not exist")
        self.tree = Tree(path, zipped=not path.is_dir())
        self._listings: dict[str, Listing] = {}
        if self.tree.zipped:
            self._list_zip()

    def __getitem__(self, folder: str) -> Listing:
        if folder not in self._listings:
            listing = self._listings[folder] = Listing()
            if not self.tree.zipped:
                with reading(self.tree.where(folder)), os.scandir(self.tree.path / folder) as entries:
                    for entry in entries:
                        if _DESKTOP_LITTER.fullmatch(entry.name):
                            continue
                        if entry.is_dir():
                            listing.folders.add(entry.name)
                        else:
                            listing.add(folder, entry.name, Member(folder + entry.name))
        return self._listings[folder]

    def _list_zip(self) -> None:
        homes: dict[str, str | None] = {}
        with reading(str(self.tree.path)), self.tree.path.open("rb") as archive:
            for member in zip_format.members(archive):
                spelled, _, name = member.name.replace("\\", "/").rpartition("/")
                if spelled not in homes:
                    homes[spelled] = self._register(spelled)
                folder = homes[spelled]
                if folder is not None and name and not _DESKTOP_LITTER.fullmatch(name):
                    self[folder].add(folder, name, Member(folder + name, *member[1:]))

    def _register(self, spelled: str) -> str | None:
        """Enter a zip's folder and its parents, and return its name unless it is litter."""
        folder = ""
        for part in spelled.split("/"):
            if _DESKTOP_LITTER.fullmatch(part):
                return None
            if part not in ("", "."):
                check_name(folder + part, str(self.tree.path))
                self[folder].folders.add(part)
                folder += f"{part}/"
        return folder
