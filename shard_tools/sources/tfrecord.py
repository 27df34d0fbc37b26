"""TFRecord files of `tf.train.Example`s, read by position, and the features that TFDS declares for them.

An RLDS record is a whole episode. A protobuf parser would load it whole, several times over. Walking its
framing lets a plan skip the pictures, and a worker hold one picture at a time.
"""

import io
import math
import re
import struct
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from playshards.shard_tools import limits
from playshards.shard_tools.codecs.images import StoredImage
from playshards.shard_tools.errors import ShardError
from playshards.shard_tools.extras import require

_HEADER = struct.Struct("<8sI")  # the length, and its checksum
CHECKSUM_BYTES = 4
# Fields of tf.train.Feature. The third is a list of integers.
_BYTES_LIST = 1
_FLOAT_LIST = 2
STEPS = "steps/"


class Span(NamedTuple):
    start: int
    stop: int


def records(file: BinaryIO, where: str) -> Iterator[Span]:
    """Where each record lies. Only the headers are read."""
    size = file.seek(0, io.SEEK_END)
    position = 0
    while position < size:
        header = _read(file, Span(position, position + _HEADER.size))
        length, checksum = _HEADER.unpack(header.ljust(_HEADER.size))
        if len(header) == _HEADER.size and _masked(_crc32c(0, length)) != checksum:
            raise ShardError(f"{where} is damaged: no record starts at byte {position:,}")
        start = position + _HEADER.size
        stop = start + int.from_bytes(length, "little")
        if stop + CHECKSUM_BYTES > size:
            raise ShardError(f"{where} is truncated: it ends inside the record at byte {position:,}")
        yield Span(start, stop)
        position = stop + CHECKSUM_BYTES


def check_record(file: BinaryIO, record: Span, where: str) -> None:
    checksum = 0
    for start in range(record.start, record.stop, limits.MIB):
        checksum = _crc32c(checksum, _read(file, Span(start, min(start + limits.MIB, record.stop))))
    if _masked(checksum) != int.from_bytes(file.read(CHECKSUM_BYTES), "little"):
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
        if kind == _FLOAT_LIST:
            return np.frombuffer(packed, "<f4")
        return _varints(packed)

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


@dataclass(frozen=True)
class RecordFeature:
    path: str  # from the episode down
    kind: str  # "numbers", "bytes", "zlib", "image", "text", or "other" for one that cannot be read
    dtype: str = ""
    shape: tuple[int, ...] = ()  # of one step; -1 where it is not declared
    optional: bool = False  # a record may lack it

    @property
    def in_steps(self) -> bool:
        return self.path.startswith(STEPS)

    @property
    def name(self) -> str:
        return self.path.removeprefix(STEPS)

    @property
    def may_vary(self) -> bool:
        return self.optional or (-1 in self.shape and self.kind != "image")

    def values(self, example: Example, where: str) -> tuple[int, Callable[[int], Any]]:
        """How many values a record has, and a function that reads one of them."""
        if self.kind == "numbers":
            flat = example.numbers(self.path).astype(self.dtype)
            if flat.size % abs(math.prod(self.shape)):
                raise ValueError(f"{self.name} has {flat.size:,} numbers, which do not fit {self.shape}")
            array = flat.reshape(-1 if self.in_steps else 1, *self.shape)
            return len(array), lambda row: array[row, ...]
        spans = list(example.strings(self.path))
        return len(spans), lambda row: self._decoded(example.read(spans[row]), f"{where}: {self.name}")

    def sample(self, example: Example, where: str) -> Any:
        """A value like those of a record's steps. Only a picture itself shows its size and its codec."""
        if self.kind == "numbers":
            return np.broadcast_to(np.zeros((), self.dtype), self.shape)
        if (span := next(example.strings(self.path), None)) is None:
            raise ValueError(f"it has no value of {self.name}")
        return self._decoded(example.read(span), f"{where}: {self.name}")

    def _decoded(self, data: bytes, where: str) -> Any:
        if self.kind == "text":
            return data.decode(errors="backslashreplace")
        if self.kind == "image" and self.dtype == "float32":  # a PNG whose four channels are a float's bytes
            return np.ascontiguousarray(StoredImage(data, where, channels=4, upright=False)).view("<f4")
        if self.kind == "image":
            channels = self.shape[-1] if self.shape[-1] > 0 else None
            return StoredImage(data, where, channels, upright=False)
        if self.kind == "zlib":
            try:
                data = zlib.decompressobj().decompress(data, limits.FRAME_BYTES)
            except zlib.error as error:
                raise ValueError(f"{self.name} is damaged: {error}") from None
        return np.frombuffer(data, self.dtype).reshape(self.shape)


def features_of(description: dict[str, Any]) -> list[RecordFeature]:
    if "content" in description:  # before TFDS 4.5, the top level had a wrapper
        description = {"featuresDict": description["content"]}
    return sorted(_leaves(description, "", ()), key=lambda feature: feature.path)


def _leaves(node: dict[str, Any], path: str, lengths: tuple[int, ...]) -> Iterator[RecordFeature]:
    """`lengths` are those of the sequences around a node, other than the steps."""
    if "featuresDict" in node:
        for name, child in node["featuresDict"].get("features", {}).items():
            try:
                yield from _leaves(child, inner_path := f"{path}/{name}".lstrip("/"), lengths)
            except (TypeError, AttributeError, KeyError):
                raise ValueError(f"{inner_path} is not declared as TensorFlow Datasets would") from None
    elif "sequence" in node:
        length = _size(node["sequence"].get("length", -1), path)
        if f"{path}/" != STEPS:
            lengths = (*lengths, length)
        yield from _leaves(node["sequence"]["feature"], path, lengths)
    else:
        yield _leaf(node, path, lengths)


def _size(entry: Any, path: str) -> int:
    if not re.fullmatch(r"-1|\d+", str(entry)):
        raise ValueError(f"{path} has the size {entry!r}, which is no whole number")
    return int(entry)


def _leaf(node: dict[str, Any], path: str, lengths: tuple[int, ...]) -> RecordFeature:
    if "classLabel" in node:
        node = {"tensor": {"dtype": "int64"}}
    elif "text" in node:
        node = {"tensor": {"dtype": "string"}}
    in_steps = path.startswith(STEPS)
    open_axes = int(not in_steps)  # the steps are the one axis of unknown length that a feature may have
    declared = node.get("tensor") or node.get("image")
    if not declared or len(lengths) > open_axes:
        return RecordFeature(path, "other")
    shape = (*lengths, *(_size(size, path) for size in declared.get("shape", {}).get("dimensions", ())))
    dtype = declared["dtype"]
    optional = bool(declared.get("optional"))
    if dtype == "string":
        if in_steps and shape not in ((), (1,)):
            return RecordFeature(path, "other")
        return RecordFeature(path, "text", "", shape, optional)
    kind = "image"
    if "image" not in node:
        kind = declared.get("encoding", "none").lower().replace("none", "numbers")
    if kind == "numbers":
        readable = math.prod(shape) != 0 and shape.count(-1) <= open_axes
    else:
        readable = not lengths and (kind == "image" or (kind in ("bytes", "zlib") and shape.count(-1) <= 1))
    if not readable or dtype not in np.sctypeDict:
        return RecordFeature(path, "other")
    return RecordFeature(path, kind, dtype, shape, optional)
