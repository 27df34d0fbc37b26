"""TFRecord files of `tf.train.Example`s, read by position.

An RLDS record is a whole episode. A protobuf parser would load it whole, several times over. Walking its
framing lets a plan skip the pictures, and a worker hold one picture at a time.
"""

import io
import struct
from collections.abc import Iterator
from typing import BinaryIO, NamedTuple

import numpy as np

from playshards.shard_tools import limits
from playshards.shard_tools.errors import ShardError
from playshards.shard_tools.extras import require

_HEADER = struct.Struct("<8sI")  # the length, and its checksum
_CHECKSUM_BYTES = 4
_BYTES_LIST, _FLOAT_LIST = 1, 2  # fields of tf.train.Feature; the third is a list of integers


class Span(NamedTuple):
    start: int
    stop: int


def records(file: BinaryIO, where: str) -> Iterator[Span]:
    """Where each record lies. Only the headers are read."""
    size, position = file.seek(0, io.SEEK_END), 0
    while position < size:
        header = _read(file, Span(position, position + _HEADER.size))
        length, checksum = _HEADER.unpack(header.ljust(_HEADER.size))
        if len(header) == _HEADER.size and _masked(_crc32c(0, length)) != checksum:
            raise ShardError(f"{where} is damaged: no record starts at byte {position:,}")
        start = position + _HEADER.size
        stop = start + int.from_bytes(length, "little")
        if stop + _CHECKSUM_BYTES > size:
            raise ShardError(f"{where} is truncated: it ends inside the record at byte {position:,}")
        yield Span(start, stop)
        position = stop + _CHECKSUM_BYTES


def check_record(file: BinaryIO, record: Span, where: str) -> None:
    checksum = 0
    for start in range(record.start, record.stop, limits.MIB):
        checksum = _crc32c(checksum, _read(file, Span(start, min(start + limits.MIB, record.stop))))
    if _masked(checksum) != int.from_bytes(file.read(_CHECKSUM_BYTES), "little"):
        raise ShardError(f"{where} is damaged: its checksum does not match")


class Example:
    """One record's lists of values, by name. Malformed content raises `ValueError`."""

    def __init__(self, file: BinaryIO, record: Span) -> None:
        self._file = file
        self._features: dict[str, Span] = {}
        for _, features in self._parts(record):
            for _, entry in self._parts(features):
                pair = dict(self._parts(entry))
                if pair.keys() == {1, 2}:
                    self._features[self.read(pair[1]).decode()] = pair[2]

    def read(self, span: Span) -> bytes:
        limits.check_size(span.stop - span.start, limits.METADATA_BYTES, "a value of a record")
        return _read(self._file, span)

    def size(self, name: str) -> int:
        start, stop = self._features.get(name, (0, 0))
        return stop - start

    def strings(self, name: str) -> Iterator[Span]:
        """Where each item of a list of bytes lies."""
        kind, items = self._list(name)
        if kind > _BYTES_LIST:
            raise ValueError(f"{name} holds numbers, but features.json declares bytes")
        return items

    def numbers(self, name: str) -> np.ndarray:
        """A list of numbers, as float32 or int64."""
        kind, items = self._list(name)
        if kind == _BYTES_LIST:
            raise ValueError(f"{name} holds bytes, but features.json declares numbers")
        packed = b"".join(map(self.read, items))
        return np.frombuffer(packed, "<f4") if kind == _FLOAT_LIST else _varints(packed)

    def _list(self, name: str) -> tuple[int, Iterator[Span]]:
        if name not in self._features:
            raise ValueError(f"it lacks {name}, which features.json declares")
        kind, items = next(self._parts(self._features[name]), (0, Span(0, 0)))
        return kind, (item for _, item in self._parts(items))

    def _parts(self, message: Span) -> Iterator[tuple[int, Span]]:
        """The number and place of each field of a protobuf message. In an Example, all have a length."""
        position = message.start
        while position < message.stop:
            head = _read(self._file, Span(position, position + 11))  # a tag, and the longest varint
            length = used = 0
            for used, byte in enumerate(head[1:], 1):
                length |= (byte & 0x7F) << 7 * (used - 1)
                if byte < 0x80:
                    break
            start = position + 1 + used
            position = start + length
            if not used or head[0] & 7 != 2 or position > message.stop:
                raise ValueError("it is damaged, or not a tf.train.Example")
            yield head[0] >> 3, Span(start, position)


def _varints(packed: bytes) -> np.ndarray:
    """Seven bits to a byte, the lowest first. A byte under 128 ends a number."""
    data = np.frombuffer(packed, np.uint8)
    ends = np.flatnonzero(data < 0x80)
    lengths = np.diff(ends, prepend=-1)
    values = data[ends].astype(np.int64)
    for back in range(1, min(lengths.max(initial=0), 10)):
        longer = np.flatnonzero(lengths > back)
        values[longer] = values[longer] << 7 | data[ends[longer] - back] & 0x7F
    return values


def _read(file: BinaryIO, span: Span) -> bytes:
    file.seek(span.start)
    return file.read(span.stop - span.start)


def _crc32c(checksum: int, data: bytes) -> int:
    return require("google_crc32c", "rlds").extend(checksum, data)


def _masked(checksum: int) -> int:
    return ((checksum >> 15 | checksum << 17) + 0xA282EAD8) & 0xFFFFFFFF
