"""Just enough of the zip format for datasets and the npz files inside them.

`zipfile` cannot do the job: it builds an object per member, over a gigabyte for ABCD, and lacks Deflate64.
"""

import bz2
import io
import struct
import zipfile
from collections.abc import Callable, Iterator
from functools import partial
from typing import BinaryIO, NamedTuple

import deflate
import inflate64
from zlib_ng.zlib_ng import crc32

from playshards.shard_tools import limits
from playshards.shard_tools.sources.unsupported import unsupported_kind

_END = struct.Struct("<4s4H2LH")
_END64 = struct.Struct("<4sQ2H2L4Q")
_LOCATOR64_BYTES = 20
_ENTRY = struct.Struct("<4s4xHH4x3L3H8xL")
_LOCAL = struct.Struct("<4s22xHH")
_DEFLATE64 = 9  # Windows Explorer uses it for large archives
_ENCRYPTED = -1
_UTF8_FLAG = 0x800
_MOST_DEFLATION = 1032  # the ratio that no deflate stream exceeds


class BadZipError(ValueError):
    pass


class Member(NamedTuple):
    """A file of a source. In a plain folder only the name counts."""

    name: str
    offset: int = 0
    packed_size: int = 0
    size: int = 0
    crc32: int = 0
    method: int = 0


def members(file: BinaryIO) -> Iterator[Member]:
    try:
        remaining, shift = _seek_directory(file)
        while remaining > 0:
            magic, flags, method, crc, packed, size, *lengths, offset = _ENTRY.unpack(file.read(_ENTRY.size))
            if magic != b"PK\1\2":
                raise BadZipError("its directory is damaged")
            rest = file.read(sum(lengths))
            remaining -= _ENTRY.size + len(rest)
            if remaining < 0:
                raise BadZipError("its directory is damaged")
            if 0xFFFFFFFF in (size, packed, offset):
                size, packed, offset = _widened(
                    rest[lengths[0] : lengths[0] + lengths[1]], size, packed, offset
                )
            name = rest[: lengths[0]].decode("utf-8" if flags & _UTF8_FLAG else "cp437")
            yield Member(name, offset + shift, packed, size, crc, _ENCRYPTED if flags & 1 else method)
    except struct.error:
        raise BadZipError("its directory is damaged") from None


def _seek_directory(file: BinaryIO) -> tuple[int, int]:
    """Go to the directory. Return its size, and how far data put before the archive has moved it."""
    length = file.seek(0, io.SEEK_END)
    tail_start = file.seek(max(0, length - (1 << 16) - _END.size - _END64.size - _LOCATOR64_BYTES))
    tail = file.read()
    end = tail.rfind(b"PK\5\6")
    if end < 0:
        file.seek(0)
        if kind := unsupported_kind(file.read(64)):
            raise BadZipError(f"it is {kind}")
        raise BadZipError(
            "it is empty" if not length else "it is truncated or is not a zip: it has no directory"
        )
    _, disk, _, _, _, size, offset, _ = _END.unpack_from(tail, end)
    end64 = end - _LOCATOR64_BYTES - _END64.size
    if end64 >= 0 and tail[end64 : end64 + 4] == b"PK\6\6":
        end, (*_, disk, _, _, _, size, offset) = end64, _END64.unpack_from(tail, end64)
    if disk:
        raise BadZipError("it is one part of a split archive; join the parts first")
    start = tail_start + end - size
    if start < offset:
        raise BadZipError("it is truncated or its directory is damaged")
    file.seek(start)
    return size, start - offset


def _widened(extra: bytes, *values: int) -> list[int]:
    """Replace the 32-bit placeholders with the values of the Zip64 extra field."""
    while struct.unpack_from("<H", extra)[0] != 1:
        extra = extra[4 + struct.unpack_from("<H", extra, 2)[0] :]
    wide = list(struct.unpack_from(f"<{values.count(0xFFFFFFFF)}Q", extra, 4))
    if max(wide) >> 62:
        raise BadZipError("its directory is damaged")
    return [wide.pop(0) if value == 0xFFFFFFFF else value for value in values]


def check_entry(archive: BinaryIO, member: Member) -> None:
    """Refuse, without unpacking it, a member whose name is damaged or whose size the archive cannot hold."""
    archive.seek(member.offset)
    name = archive.read(_LOCAL.unpack(archive.read(_LOCAL.size).ljust(_LOCAL.size))[1])
    if member.name not in (name.decode("utf-8", "replace"), name.decode("cp437")):
        raise BadZipError("its directory is damaged")
    archive_bytes = archive.seek(0, io.SEEK_END)
    if member.method in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        most = member.packed_size * (_MOST_DEFLATION if member.method else 1)
        if member.size > most or member.offset + member.packed_size > archive_bytes:
            raise BadZipError(f"it is too small to hold the {member.size:,} bytes of {member.name}")
    else:
        limits.check_unpacked(member.size, min(member.packed_size, archive_bytes), member.name)


def seek_data(archive: BinaryIO, member: Member) -> int:
    archive.seek(member.offset)
    return archive.seek(_data_offset(archive.read(_LOCAL.size), member))


def _data_offset(header: bytes | memoryview, member: Member) -> int:
    if member.method == _ENCRYPTED:
        raise BadZipError("it is encrypted")
    if len(header) < _LOCAL.size or header[:4] != b"PK\3\4":
        raise BadZipError("it is not where the zip's directory says")
    return member.offset + _LOCAL.size + sum(_LOCAL.unpack(header)[1:])


def extract(read: Callable[[int, int], bytes | memoryview], member: Member) -> bytes | memoryview:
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
        raise BadZipError("its compressed data is damaged") from None
    if len(content) != member.size or crc32(content) != member.crc32:
        raise BadZipError("its checksum does not match")
    return content


def extract_in_pieces(archive: BinaryIO, member: Member) -> Iterator[bytes]:
    """As `extract`, for members too large to hold in memory."""
    seek_data(archive, member)
    return _pieces(archive, member)


def _pieces(packed: BinaryIO, member: Member) -> Iterator[bytes]:
    running = size = 0
    try:
        for piece in _unpacked(packed, member):
            running, size = crc32(piece, running), size + len(piece)
            if size > member.size:
                break
            yield piece
    except NotImplementedError:
        raise BadZipError(f"it uses zip compression method {member.method}, which is not supported") from None
    except Exception as error:  # each decompressor has its own exception class
        raise BadZipError(f"its compressed data is damaged ({error})") from None
    if (size, running) != (member.size, member.crc32):
        raise BadZipError("its checksum does not match")


def _unpacked(packed: BinaryIO, member: Member) -> Iterator[bytes]:
    """Pieces that stay small however well the member is compressed."""
    if member.method == _DEFLATE64:
        inflater, steps = inflate64.Inflater(), range(0, member.packed_size, 4096)
        return (inflater.inflate(packed.read(min(4096, member.packed_size - done))) for done in steps)
    if member.method == zipfile.ZIP_BZIP2:  # zipfile would unpack gigabytes in one read
        return iter(partial(bz2.BZ2File(packed).read, limits.MIB), b"")
    info = zipfile.ZipInfo()
    info.compress_type, info.compress_size = member.method, member.packed_size
    info.file_size, info.CRC = member.size, member.crc32
    step = 4096 if member.method == zipfile.ZIP_LZMA else limits.MIB
    return iter(partial(zipfile.ZipExtFile(packed, "r", info).read, step), b"")
