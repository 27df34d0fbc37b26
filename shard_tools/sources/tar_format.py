"""Tar archives as sources. A plain one is read in place; a compressed one cannot seek, so it is unpacked."""

import bz2
import gzip
import lzma
import os
import posixpath
import tarfile
import tempfile
import weakref
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from playshards.shard_tools import limits
from playshards.shard_tools.errors import ShardError
from playshards.shard_tools.sources.zip_format import Member

METHOD = -2  # in place of a zip's compression method; the member's offset is then that of its data
_COMPRESSIONS: dict[bytes, Callable[..., Any]] = {
    b"\x1f\x8b": gzip.open,
    b"BZh": bz2.open,
    b"\xfd7zXZ\0": lzma.open,
}


class TemporaryTar:
    """A file that lasts as long as this object does in the process that made it."""

    def __init__(self) -> None:
        descriptor, name = tempfile.mkstemp(".tar", "playshards-")
        os.close(descriptor)
        self.path = Path(name)
        weakref.finalize(self, self.path.unlink, missing_ok=True)


def is_tar(head: bytes) -> bool:
    return head[257:262] == b"ustar"


def unpacked(path: Path, head: bytes) -> TemporaryTar | None:
    """The plain tar inside a compressed file, or None if the file is not compressed."""
    opener = next((opener for magic, opener in _COMPRESSIONS.items() if head.startswith(magic)), None)
    if not opener:
        return None
    copy = TemporaryTar()
    try:
        with path.open("rb") as packed, opener(packed) as stream, copy.path.open("wb") as plain:
            while piece := stream.read(limits.MIB):
                if not plain.tell() and not is_tar(piece):
                    raise ShardError(f"{path} is a compressed file that holds no tar. Unpack it first.")
                plain.write(piece)
                limits.check_unpacked(plain.tell(), packed.tell(), f"the start of {path}")
    except EOFError:
        raise ValueError("it is truncated") from None
    except (zlib.error, lzma.LZMAError, OSError) as error:
        raise ValueError(f"unpacking it into {copy.path.parent} (TMPDIR) failed: {error}") from None
    return copy


def members(path: Path) -> Iterator[Member]:
    """The files, with the time of change in place of a checksum. A link stands for the file it leads to."""
    links: dict[str, list[str]] = {}
    for info in _entries(path):
        if info.isreg():
            yield _member(info.name, info)
        elif info.islnk() or info.issym():
            home = posixpath.dirname(info.name) if info.issym() else ""
            links.setdefault(posixpath.normpath(posixpath.join(home, info.linkname)), []).append(info.name)
    for info in _entries(path) if links else ():
        if info.isreg():
            yield from (_member(name, info) for name in links.pop(posixpath.normpath(info.name), ()))
    # What is left leads to no file. It is listed as empty, so that it is named.
    yield from (Member(name, method=METHOD) for names in links.values() for name in names)


def _member(name: str, info: tarfile.TarInfo) -> Member:
    if info.issparse():
        raise ValueError(f"{name} is stored as a sparse file; unpack the archive first")
    return Member(name, info.offset_data, info.size, info.size, int(info.mtime) % 2**32, METHOD)


def _entries(path: Path) -> Iterator[tarfile.TarInfo]:
    try:
        with path.open("rb") as file, tarfile.TarFile(fileobj=file) as archive:
            while info := archive.next():
                if info.size < 0:  # tarfile would step back, and go round for ever
                    raise tarfile.ReadError("a file has a negative size")
                yield info
                archive.members.clear()  # type: ignore[attr-defined]  # millions would take gigabytes
            # tarfile takes a cut or damaged header for the end.
            if os.pread(file.fileno(), tarfile.BLOCKSIZE, archive.offset) != bytes(tarfile.BLOCKSIZE):
                raise tarfile.ReadError("it has no end mark")
    except tarfile.TarError as error:
        raise ValueError(f"it is truncated or damaged ({error})") from None
