"""A remote file that can seek, for a parser that needs only some of its bytes."""

import io
from collections import deque
from collections.abc import Callable
from typing import Any, BinaryIO

from playshards.shard_tools import limits

RANGE_BYTES = 4 * limits.MIB  # the most that one request fetches beyond what was asked for
_SMALLEST_READ = 2 << 10
_FIRST_READ = 16 << 10  # at the start, and after a long jump
_JUMP_SHARE = 16  # after a shorter jump, this many times fewer bytes are fetched than were skipped
_REMEMBERED_BYTES = 8 * limits.MIB
_REMEMBERED_BLOCKS = 64


def open_by_ranges(read_range: Callable[[int, int], bytes], size: int) -> BinaryIO:
    """A file of this size, given a function that fetches (start, count)."""
    return io.BufferedReader(_RangeFile(read_range, size), _SMALLEST_READ)


class _RangeFile(io.RawIOBase):
    """Fetches little where a parser jumps, and more and more where it reads on. It remembers recent bytes."""

    def __init__(self, read_range: Callable[[int, int], bytes], size: int) -> None:
        self._read_range = read_range
        self._size = size
        self._position = 0
        self._blocks: deque[tuple[int, bytes]] = deque(maxlen=_REMEMBERED_BLOCKS)  # with where each starts

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        origin = {io.SEEK_SET: 0, io.SEEK_CUR: self._position, io.SEEK_END: self._size}[whence]
        if origin + offset < 0:
            raise OSError("it is too short")
        self._position = origin + offset
        return self._position

    def readinto(self, buffer: Any) -> int:
        if self._position >= self._size or not len(buffer):
            return 0
        start, block = self._block_at(self._position, len(buffer))
        data = memoryview(block)[self._position - start :][: len(buffer)]
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)

    def _block_at(self, position: int, wanted: int) -> tuple[int, bytes]:
        """A remembered block that holds a position, which is fetched if there is none."""
        ahead = _FIRST_READ
        stop = self._size
        for start, block in self._blocks:
            skipped = position - start - len(block)
            if start > position:
                stop = min(stop, start)
            elif skipped < 0:
                return start, block
            elif skipped == 0:
                wanted = max(wanted, min(2 * len(block), RANGE_BYTES))
            else:
                ahead = min(ahead, skipped // _JUMP_SHARE)
        size = min(max(wanted, ahead), stop - position)
        while self._blocks and sum(len(block) for _, block in self._blocks) + size > _REMEMBERED_BYTES:
            self._blocks.popleft()
        self._blocks.append((position, self._read_range(position, size)))
        return self._blocks[-1]
