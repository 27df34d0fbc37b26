"""What a codec is: an encoder from a clip's frames to one tar member, and a decoder from chunks to frames.

A codec never touches storage. The reader fetches bytes and checks them, and hands them over.
"""

import math
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from types import MappingProxyType
from typing import Any, NamedTuple, Protocol

import numpy as np
from zlib_ng.zlib_ng import crc32

from playshards.shard_tools.fields import Field, Value

CHUNK = np.dtype([("frames", "u2"), ("offset", "i8"), ("size", "u4"), ("crc32", "u4")])

# A decoder's share of one read. Video has pieces of its own kind. For the other codecs a piece is
# (begin, end, frames, skip, count, slot, repeats): bytes begin..end of the read decode to `frames` frames,
# of which `count`, after `skip`, belong at `slot`; the last then repeats.
Piece = list[Any]
Streams = Mapping[str, dict[str, Any]]


class Member(NamedTuple):
    """One field of one clip."""

    parts: list[bytes]
    chunks: np.ndarray  # its rows of the field's index, with offsets from the member's start
    streams: Streams = MappingProxyType({})


class FrameSteps(Protocol):
    """What is done to each frame as it is decoded, such as resizing it. `shape` is that of the result."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    def apply(self, frames: np.ndarray, out: np.ndarray) -> None:
        """`frames` are valid only during the call, and their rows may have gaps between them."""


class Slots(NamedTuple):
    """The caller's array, with a slot for each frame. Slot `first` of a request is at its start."""

    frames: np.ndarray
    memory: memoryview
    stride: int
    first: int
    steps: FrameSteps | None = None

    def put(self, place: int, frame: np.ndarray) -> None:
        if self.steps:
            self.steps.apply(frame[None], self.frames[place : place + 1])
        else:
            self.frames[place] = frame

    def scratch(self, field: Field, count: int) -> np.ndarray:
        """Room for frames on their way to `steps`, until this thread asks again."""
        return _frame_scratch.array((count, *field.shape), field.dtype)


class Scratch(threading.local):
    """Memory that a thread uses again and again, since new pages cost more than a copy."""

    _memory = np.empty(0, np.uint8)

    def array(self, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
        if len(self._memory) < (size := math.prod(shape) * dtype.itemsize):
            self._memory = np.empty(size + size // 2, np.uint8)
        return self._memory[:size].view(dtype).reshape(shape)


_frame_scratch = Scratch()


class InPlace(NamedTuple):
    """The buffers that a read fills, and the parts that must then match its checksum."""

    buffers: list[memoryview]
    checked: list[bytes | memoryview]

    def checksum(self, running: int) -> int:
        for part in self.checked:
            running = crc32(part, running)
        return running


class Encoder(ABC):
    """Turns one field's frames into members, a clip at a time. The same frames give the same bytes."""

    @property
    @abstractmethod
    def held_bytes(self) -> int:
        """About the size of the member so far."""

    @abstractmethod
    def add(self, value: Value) -> None:
        """Append a frame to the member."""

    @abstractmethod
    def finish(self) -> Member:
        """The member. The next frame starts another."""

    def can_follow(self, value: Value) -> bool:
        """Whether this frame can go into the same member as the one before."""
        return True

    def cost_of_cut(self, value: Value) -> int:
        """The bytes that would be stored twice if this frame started a new member."""
        return 0


class Decoder(ABC):
    """Shared by threads, and small enough to send to another process."""

    joins_chunks = False  # whether one piece may span several chunks

    def __init__(self, field: Field) -> None:
        self.field = field

    def in_place(self, size: int, pieces: list[Piece], slots: Slots) -> InPlace | None:
        """How to read these bytes straight into the slots, if they might need no decoding."""
        return None

    @abstractmethod
    def decode(self, data: memoryview | None, pieces: list[Piece], slots: Slots) -> None:
        """Fill the slots that the pieces of one read name. `data` is None if they were read in place."""


class Codec(NamedTuple):
    suffix: str  # of its members' names
    encoder: Callable[[Field, str], Encoder]  # given the field and the profile
    decoder: Callable[[Field], Decoder]
    decode_member: Callable[[bytes], np.ndarray]


def chunk_rows(chunks: Iterable[tuple[int, bytes]], offset: int) -> np.ndarray:
    """The index of (frames, bytes) chunks that lie end to end from an offset."""
    rows = []
    running = 0
    for frames, data in chunks:
        # Each checksum continues the previous one, so one pass checks any run of chunks.
        running = crc32(data, running)
        rows.append((frames, offset, len(data), running))
        offset += len(data)
    return np.array(rows, dtype=CHUNK)
