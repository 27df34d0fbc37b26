"""A file of equally large rows, which the processes of a machine fill together and read without locks.

Each slot has a *mark* in a second file: which row it holds, and that row's checksum. Every read is checked
against it, so whatever a kill, a full disk or a reboot has torn is a miss. The files are read, not mapped,
because a mapped file that is cut short kills the process, and its pages count as the process's memory.

Slots are filled a *piece* at a time. A lock on the piece only keeps two processes from doing the same work:
both would write the same bytes. So nobody waits long for one, and the kernel frees it when its owner dies.
"""

import errno
import fcntl
import os
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass

import numpy as np
from zlib_ng.zlib_ng import crc32, crc32_combine

from playshards.shard_tools import ranges
from playshards.shard_tools.storage.open_files import OpenFile
from playshards.shard_tools.storage.slot_map import SlotMap

MARK = np.dtype([("label", "<i8"), ("checksum", "<i8")])

_ABSENT = -1  # in place of a checksum
_PATIENCE_SECONDS = 5.0  # for a piece that another process has claimed, which may be suspended
_POLL_SECONDS = 0.001
_PROBED_RUNS = 8

Producer = Callable[[int], Iterable[tuple[int, memoryview]]]
"""Takes a piece's number, and gives its rows in any order: a place in the piece, and rows from there."""


@dataclass(frozen=True)
class Rows:
    """Rows that someone wants cached.

    Attributes:
        key: 32 hexadecimal digits that stand for everything that the rows' bytes depend on.
        row_bytes: The size of each row.
        spans: The wanted rows, as sorted, disjoint (first, last) spans.
        piece_starts: Takes such spans, and gives the rows in them at which a piece begins.
    """

    key: str
    row_bytes: int
    spans: np.ndarray
    piece_starts: Callable[[np.ndarray], np.ndarray]

    def bytes_of(self, spans: np.ndarray) -> int:
        """What the rows of these spans take on the disk."""
        return (self.row_bytes + MARK.itemsize) * int(ranges.lengths(spans).sum())


class SlotFile:
    """Threads and forked processes may share one. No trouble with its files raises an error.

    Attributes:
        usable: The rows that it serves. They are all that have a slot, until writing fails.
        trouble: Why nothing more is written, if so.
    """

    def __init__(self, rows: Rows, slots: SlotMap, data: OpenFile, marks: OpenFile, least_free: int) -> None:
        self.usable = slots
        self.trouble: str | None = None
        self.row_bytes = rows.row_bytes
        self._slots = slots
        self._data = data
        self._marks = marks
        self._least_free = least_free
        self._salt = int(rows.key[:15], 16) | 1 << 62  # no label is zero, as an unwritten one is
        piece_firsts = np.union1d(slots.first_slots, slots.slots_of(rows.piece_starts(slots.spans)))
        self._cuts = np.append(piece_firsts, slots.count)
        self._claims: dict[int, object] = {}  # of this process's threads, which file locks do not tell apart
        self._checksums = np.full(slots.count, _ABSENT)  # our copy of the marks, which may lag behind
        self._read_marks(0, slots.count)

    def filled_rows(self) -> np.ndarray:
        """The rows that any process has written so far."""
        self._read_marks(0, self._slots.count)
        return self._slots.rows_of(np.flatnonzero(self._checksums != _ABSENT))

    def rows_of_piece(self, piece: int) -> np.ndarray:
        """They are consecutive."""
        return self._slots.rows_of(np.arange(self._cuts[piece], self._cuts[piece + 1]))

    def absent_pieces(self, slots: np.ndarray) -> list[int]:
        """The pieces that must be filled before these slots can be read, as far as this process knows."""
        absent = slots[self._checksums[slots] == _ABSENT]
        if self.trouble or not len(absent):
            return []
        return list(dict.fromkeys((self._cuts.searchsorted(absent, "right") - 1).tolist()))

    def is_filled(self, piece: int) -> bool:
        """Whether any process has written the piece."""
        begin, end = self._cuts[piece : piece + 2].tolist()
        if self._checksums[begin:end].min() == _ABSENT:
            self._read_marks(begin, end)
        return self._checksums[begin:end].min() != _ABSENT

    def fill(self, pieces: Iterable[int], produce: Producer) -> None:
        """Write these pieces, or wait for whoever is writing them. A slot may still be absent afterwards."""
        busy = [piece for piece in pieces if not self._fill_unless_claimed(piece, produce)]
        deadline = time.monotonic() + _PATIENCE_SECONDS
        for piece in busy:
            while not self._fill_unless_claimed(piece, produce):
                if time.monotonic() > deadline:
                    self._write(piece, produce)
                    break
                time.sleep(_POLL_SECONDS)

    def read(self, slot: int, count: int, buffers: Sequence[memoryview]) -> bool:
        """Fill the buffers from `count` consecutive slots. False if one is absent or damaged."""
        expected, *later = self._checksums[slot : slot + count].tolist()
        if expected == _ABSENT or _ABSENT in later:
            return False
        for checksum in later:
            expected = crc32_combine(expected, checksum, self.row_bytes)
        try:
            size = os.preadv(self._data.fileno(), buffers, slot * self.row_bytes)
        except OSError:
            size = 0
        found = 0
        for buffer in buffers:
            found = crc32(buffer, found)
        if found == expected and size == count * self.row_bytes:
            return True
        self._forget(slot, count)
        return False

    def announce(self, runs: Sequence[tuple[int, int]]) -> None:
        """These filled (slot, count) runs are about to be read. If they have left the memory, ask for all.

        A disk is far quicker with many requests at once, and then works while the first runs are used.
        """
        if len(runs) <= _PROBED_RUNS or not hasattr(os, "RWF_NOWAIT"):  # only Linux has that flag
            return
        descriptor = self._data.fileno()
        with suppress(OSError):  # such as from a file system that does not know the flag
            try:
                for slot, _ in runs[:: len(runs) // _PROBED_RUNS]:
                    os.preadv(descriptor, [bytearray(1)], (slot + 1) * self.row_bytes - 1, os.RWF_NOWAIT)
            except BlockingIOError:
                for slot, count in runs:
                    size = count * self.row_bytes
                    os.posix_fadvise(descriptor, slot * self.row_bytes, size, os.POSIX_FADV_WILLNEED)

    def _fill_unless_claimed(self, piece: int, produce: Producer) -> bool:
        with self._claim(piece) as claimed:
            if claimed:
                self._write(piece, produce)
        return claimed

    @contextmanager
    def _claim(self, piece: int) -> Iterator[bool]:
        """Whether this thread alone has the piece, for as long as the block lasts."""
        token = object()
        if self._claims.setdefault(piece, token) is not token:
            yield False
            return
        first_slot = int(self._cuts[piece])
        try:
            yield self._lock(first_slot, fcntl.LOCK_EX | fcntl.LOCK_NB)
        finally:
            del self._claims[piece]
            self._lock(first_slot, fcntl.LOCK_UN)

    def _lock(self, slot: int, operation: int) -> bool:
        """False if another process holds the lock."""
        try:
            fcntl.lockf(self._marks, operation, 1, slot)
        except OSError as error:  # on a file system without locks, work may be done twice
            return error.errno not in (errno.EAGAIN, errno.EACCES)
        return True

    def _write(self, piece: int, produce: Producer) -> None:
        if self.trouble or self.is_filled(piece):
            return
        begin, end = self._cuts[piece : piece + 2].tolist()
        marks = np.zeros(end - begin, MARK)
        labels = self._labels(begin, end)
        for place, content in produce(piece):
            starts = range(0, len(content), self.row_bytes)
            own = slice(place, place + len(starts))
            marks["label"][own] = labels[own]
            marks["checksum"][own] = [crc32(content[start : start + self.row_bytes]) for start in starts]
            if not self._put(self._data, content, (begin + place) * self.row_bytes):
                return
        if self._put(self._marks, marks.view(np.uint8).data, begin * MARK.itemsize):
            self._checksums[begin:end] = np.where(marks["label"] == labels, marks["checksum"], _ABSENT)
            self._check_free_space()

    def _put(self, file: OpenFile, content: memoryview, offset: int) -> bool:
        try:
            if os.pwrite(file.fileno(), content, offset) == len(content):
                return True
            self._stop_writing("its disk is full")
        except OSError as error:
            self._stop_writing(f"it cannot be written ({error.strerror})")
        return False

    def _check_free_space(self) -> None:
        """Other programs, or the job's checkpoints, may have taken the space that was free at the start."""
        with suppress(OSError):
            disk = os.fstatvfs(self._data.fileno())
            if disk.f_bavail * disk.f_frsize < self._least_free:
                self._stop_writing("its disk is nearly full")

    def _stop_writing(self, cause: str) -> None:
        self.trouble = cause
        self._read_marks(0, self._slots.count)
        self.usable = self._slots.only(np.flatnonzero(self._checksums != _ABSENT))

    def _read_marks(self, begin: int, end: int) -> None:
        marks = np.zeros(end - begin, MARK)
        with suppress(OSError):
            os.preadv(self._marks.fileno(), [marks.view(np.uint8).data], begin * MARK.itemsize)
        written = marks["label"] == self._labels(begin, end)
        self._checksums[begin:end][written] = marks["checksum"][written] & 0xFFFFFFFF

    def _labels(self, begin: int, end: int) -> np.ndarray:
        """They depend on the row and the key, so a mark that has strayed into another place is no mark."""
        return self._slots.rows_of(np.arange(begin, end)) ^ self._salt

    def _forget(self, slot: int, count: int) -> None:
        """Whoever needs these slots next writes them anew."""
        self._checksums[slot : slot + count] = _ABSENT
        self._put(self._marks, memoryview(bytes(count * MARK.itemsize)), slot * MARK.itemsize)
