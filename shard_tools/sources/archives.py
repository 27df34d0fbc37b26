"""The files inside zips and tars, and the names of the containers that cannot be read.

`zipfile` cannot do the job: it builds an object per member, over a gigabyte for ABCD, and lacks Deflate64.
A plain tar is read in place; a compressed one cannot seek, so it is unpacked.
"""

import bz2
import gzip
import io
import lzma
import os
import posixpath
import struct
import tarfile
import tempfile
import weakref
import zipfile
import zlib
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import deflate
import inflate64
from zlib_ng.zlib_ng import crc32

from playshards.shard_tools import limits
from playshards.shard_tools.errors import ShardError

_END = struct.Struct("<4s4H2LH")
_END64 = struct.Struct("<4sQ2H2L4Q")
_LOCATOR64_BYTES = 20
_ENTRY = struct.Struct("<4s4xHH4x3L3H8xL")
_LOCAL = struct.Struct("<4s22xHH")
_DEFLATE64 = 9  # Windows Explorer uses it for large archives
_ENCRYPTED = -1
_ENCRYPTED_FLAG = 0x1
_UTF8_FLAG = 0x800
_MOST_DEFLATION = 1032  # the ratio that no deflate stream exceeds
IN_TAR = -2  # in place of a zip's compression method; the member's offset is then that of its data
_COMPRESSIONS: dict[bytes, Any] = {b"\x1f\x8b": gzip.open, b"BZh": bz2.open, b"\xfd7zXZ\0": lzma.open}
_UNPACK = "Unpack it first"
_WRITE = "Write its frames with `ShardWriter`"
_MINARI = "Save the dataset with data_format='hdf5'"
_KINDS = {
    b"7z\xbc\xaf\x27\x1c": ("a 7z archive", _UNPACK),
    b"Rar!\x1a\x07": ("a RAR archive", _UNPACK),
    b"\x28\xb5\x2f\xfd": ("a Zstandard file", _UNPACK),
    b"\x04\x22\x4d\x18": ("an LZ4 file", _UNPACK),
    b"\x93NUMPY": ("a single npy array", "Save each episode's arrays together, with `np.savez`"),
    b"PAR1": ("a Parquet file", f"For LeRobot, give the folder that holds meta/. For Minari: {_MINARI}"),
    b"ARROW1": ("an Arrow file, as in Minari's Arrow storage", _MINARI),
    b"SQLite format 3": ("an SQLite database, such as a ROS 2 bag", _WRITE),
    b"#ROSBAG": ("a ROS bag", _WRITE),
    b"\x89MCAP": ("an MCAP recording", _WRITE),
    **dict.fromkeys(
        (b"\x80\2", b"\x80\3", b"\x80\4", b"\x80\5"), ("a pickle", f"Loading one can run code. {_WRITE}")
    ),
}


class SourceFile(NamedTuple):
    """A file of a source. In a local folder only the name counts."""

    name: str
    offset: int = 0
    packed_size: int = 0
    size: int = 0
    crc32: int = 0
    method: int = 0


def zip_members(file: BinaryIO) -> Iterator[SourceFile]:
    try:
        remaining, shift = _seek_directory(file)
        while remaining > 0:
            magic, flags, method, crc, packed, size, *lengths, offset = _ENTRY.unpack(file.read(_ENTRY.size))
            if magic != b"PK\1\2":
                raise ValueError("its directory is damaged")
            rest = file.read(sum(lengths))
            remaining -= _ENTRY.size + len(rest)
            if remaining < 0:
                raise ValueError("its directory is damaged")
            if 0xFFFFFFFF in (size, packed, offset):
                size, packed, offset = _widened(rest[lengths[0] :][: lengths[1]], size, packed, offset)
            name = rest[: lengths[0]].decode("utf-8" if flags & _UTF8_FLAG else "cp437")
            if flags & _ENCRYPTED_FLAG:
                method = _ENCRYPTED
            yield SourceFile(name, offset + shift, packed, size, crc, method)
    except struct.error:
        raise ValueError("its directory is damaged") from None


def _seek_directory(file: BinaryIO) -> tuple[int, int]:
    """Go to the directory. Return its size, and how far data put before the archive has moved it."""
    length = file.seek(0, io.SEEK_END)
    tail_start = file.seek(max(0, length - (1 << 16) - _END.size - _END64.size - _LOCATOR64_BYTES))
    tail = file.read()
    end = tail.rfind(b"PK\5\6")
    if end < 0:
        file.seek(0)
        if kind := unsupported_kind(file.read(64)):
            raise ValueError(f"it is {kind}")
        if not length:
            raise ValueError("it is empty")
        raise ValueError("it is truncated or is not a zip: it has no directory")
    _, disk, _, _, _, size, offset, _ = _END.unpack_from(tail, end)
    end64 = end - _LOCATOR64_BYTES - _END64.size
    if end64 >= 0 and tail[end64 : end64 + 4] == b"PK\6\6":
        end = end64
        *_, disk, _, _, _, size, offset = _END64.unpack_from(tail, end64)
    if disk:
        raise ValueError("it is one part of a split archive; join the parts first")
    start = tail_start + end - size
    if start < offset:
        raise ValueError("it is truncated or its directory is damaged")
    file.seek(start)
    return size, start - offset


def _widened(extra: bytes, *values: int) -> list[int]:
    """Replace the 32-bit placeholders with the values of the Zip64 extra field."""
    while struct.unpack_from("<H", extra)[0] != 1:
        extra = extra[4 + struct.unpack_from("<H", extra, 2)[0] :]
    wide = list(struct.unpack_from(f"<{values.count(0xFFFFFFFF)}Q", extra, 4))
    if max(wide) >> 62:
        raise ValueError("its directory is damaged")
    return [wide.pop(0) if value == 0xFFFFFFFF else value for value in values]


def check_entry(archive: BinaryIO, member: SourceFile) -> None:
    """Refuse, without unpacking it, a member whose name is damaged or whose size the archive cannot hold."""
    archive.seek(member.offset)
    name = archive.read(_LOCAL.unpack(archive.read(_LOCAL.size).ljust(_LOCAL.size))[1])
    if member.name not in (name.decode("utf-8", "replace"), name.decode("cp437")):
        raise ValueError("its directory is damaged")
    archive_bytes = archive.seek(0, io.SEEK_END)
    if member.method in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        most = member.packed_size
        if member.method == zipfile.ZIP_DEFLATED:
            most *= _MOST_DEFLATION
        if member.size > most or member.offset + member.packed_size > archive_bytes:
            raise ValueError(f"it is too small to hold the {member.size:,} bytes of {member.name}")
    else:
        limits.check_unpacked(member.size, min(member.packed_size, archive_bytes), member.name)


def seek_data(archive: BinaryIO, member: SourceFile) -> int:
    archive.seek(member.offset)
    return archive.seek(_data_offset(archive.read(_LOCAL.size), member))


def _data_offset(header: bytes | memoryview, member: SourceFile) -> int:
    if member.method == _ENCRYPTED:
        raise ValueError("it is encrypted")
    if len(header) < _LOCAL.size or header[:4] != b"PK\3\4":
        raise ValueError("it is not where the zip's directory says")
    return member.offset + _LOCAL.size + sum(_LOCAL.unpack(header)[1:])


def extract(read: Callable[[int, int], bytes | memoryview], member: SourceFile) -> bytes | memoryview:
    """A member's checked content, given a function that reads (size, offset) from its archive."""
    packed = read(member.packed_size, _data_offset(read(_LOCAL.size, member.offset), member))
    try:
        if member.method == zipfile.ZIP_STORED:
            content = packed
        elif member.method == zipfile.ZIP_DEFLATED:
            content = memoryview(deflate.deflate_decompress(packed, member.size)) if member.size else b""
        else:
            content = b"".join(_pieces(io.BytesIO(packed), member))
    except deflate.DeflateError:
        raise ValueError("its compressed data is damaged") from None
    if len(content) != member.size or crc32(content) != member.crc32:
        raise ValueError("its checksum does not match")
    return content


def extract_in_pieces(archive: BinaryIO, member: SourceFile) -> Iterator[bytes]:
    """As `extract`, for members too large to hold in memory."""
    seek_data(archive, member)
    return _pieces(archive, member)


def _pieces(packed: BinaryIO, member: SourceFile) -> Iterator[bytes]:
    running = size = 0
    try:
        for piece in _unpacked(packed, member):
            running = crc32(piece, running)
            size += len(piece)
            if size > member.size:
                break
            yield piece
    except NotImplementedError:
        raise ValueError(f"it uses zip compression method {member.method}, which is not supported") from None
    except Exception as error:  # each decompressor has its own exception class
        raise ValueError(f"its compressed data is damaged ({error})") from None
    if (size, running) != (member.size, member.crc32):
        raise ValueError("its checksum does not match")


def _unpacked(packed: BinaryIO, member: SourceFile) -> Iterator[bytes]:
    """Pieces that stay small however well the member is compressed."""
    if member.method == _DEFLATE64:
        inflater = inflate64.Inflater()
        steps = range(0, member.packed_size, 4096)
        return (inflater.inflate(packed.read(min(4096, member.packed_size - done))) for done in steps)
    if member.method == zipfile.ZIP_BZIP2:  # zipfile would unpack gigabytes in one read
        return iter(partial(bz2.BZ2File(packed).read, limits.MIB), b"")
    info = zipfile.ZipInfo()
    info.compress_type = member.method
    info.compress_size = member.packed_size
    info.file_size = member.size
    info.CRC = member.crc32
    step = 4096 if member.method == zipfile.ZIP_LZMA else limits.MIB
    return iter(partial(zipfile.ZipExtFile(packed, "r", info).read, step), b"")


class TemporaryTar:
    """A file that lasts as long as this object does in the process that made it."""

    def __init__(self) -> None:
        descriptor, name = tempfile.mkstemp(".tar", "playshards-")
        os.close(descriptor)
        self.path = Path(name)
        weakref.finalize(self, self.path.unlink, missing_ok=True)


def is_tar(head: bytes) -> bool:
    return head[257:262] == b"ustar"


def is_archive(head: bytes) -> bool:
    return is_tar(head) or head.startswith((b"PK", *_COMPRESSIONS))


def unpacked_tar(path: Path, head: bytes) -> TemporaryTar | None:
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


def tar_members(path: Path) -> Iterator[SourceFile]:
    """The files, with the time of change in place of a checksum. A link stands for the file it leads to."""
    links: dict[str, list[str]] = {}
    for info in _tar_entries(path):
        if info.isreg():
            yield _tar_member(info.name, info)
        elif info.islnk() or info.issym():
            home = posixpath.dirname(info.name) if info.issym() else ""
            links.setdefault(posixpath.normpath(posixpath.join(home, info.linkname)), []).append(info.name)
    if not links:
        return
    for info in _tar_entries(path):
        if info.isreg():
            yield from (_tar_member(name, info) for name in links.pop(posixpath.normpath(info.name), ()))
    # What is left leads to no file. It is listed as empty, so that it is named.
    yield from (SourceFile(name, method=IN_TAR) for names in links.values() for name in names)


def _tar_member(name: str, info: tarfile.TarInfo) -> SourceFile:
    if info.issparse():
        raise ValueError(f"{name} is stored as a sparse file; unpack the archive first")
    return SourceFile(name, info.offset_data, info.size, info.size, int(info.mtime) % 2**32, IN_TAR)


def _tar_entries(path: Path) -> Iterator[tarfile.TarInfo]:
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


def unsupported_kind(head: bytes) -> str:
    """What a file that starts like this is and what to do about it, or "" if that is not known."""
    kinds = (about for magic, about in _KINDS.items() if head.startswith(magic))
    return next((f"{kind}, which is not supported. {fix}." for kind, fix in kinds), "")
