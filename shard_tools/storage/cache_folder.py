"""The folder of a machine's cache: how much it may hold, and which rows get that room.

An *entry* is three files named by a key. `KEY.data` and `KEY.marks` are a `SlotFile`, and `KEY.rows` lists
the rows that have been granted a slot, in the order of their slots. Room is granted before anything is
written, under the folder's lock, so all processes agree on what is cached. A grant is never taken back from
a job that uses it: in a shuffled epoch, no row is more likely to come next than another.
"""

import fcntl
import os
import resource
import shutil
import time
import weakref
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
from filelock import FileLock
from zlib_ng.zlib_ng import crc32

from playshards.shard_tools import ranges
from playshards.shard_tools.storage import job_folder, kept
from playshards.shard_tools.storage.machine import medium_of, memory_limit, unused_memory
from playshards.shard_tools.storage.open_files import OpenFile
from playshards.shard_tools.storage.slot_file import MARK, Rows, SlotFile
from playshards.shard_tools.storage.slot_map import SlotMap, first_rows

_LOCK_SECONDS = 10
_SUFFIXES = (".rows", ".new", ".marks", ".data")
_MOST_OPEN_ENTRIES = 256  # in one process, where each takes two descriptors
_open_entries: list[weakref.ref[SlotFile]] = []  # a WeakSet's finalizers could swallow a Ctrl-C


class Room(NamedTuple):
    """The most that a folder may hold, and what sets that limit."""

    bytes: int
    cause: str


ASKED_FOR = "what frame_cache_bytes allows"
HALF_OF_MEMORY = "half of the job's memory"
FREE_SPACE = "its share of the free space there"
IN_MEMORY = "a quarter of the unused memory, since that folder is not on a disk"
LIMITS_OF_THE_PLACE = (FREE_SPACE, IN_MEMORY)


class CacheFolder:
    """A job's temporary folder or, given a `parent`, a folder in there that lasts. It can be pickled.

    Without `most_bytes`, it takes half of the job's memory, or `least_bytes` if that is more.
    """

    def __init__(self, parent: Path | None, most_bytes: int | None, least_bytes: int = 0) -> None:
        self.lasting = parent is not None
        if parent is None:
            self.path = job_folder.job_folder()
        else:
            self.path = parent / f"playshards-frames-{os.getuid()}"
        self._most_bytes = most_bytes
        self._least_bytes = least_bytes
        self._made_at = time.time()

    def prepare(self, source: str) -> None:
        """Make the folder for data from this source. It then stays at least until this process exits.

        Raises:
            OSError: It cannot be made, or is someone else's.
        """
        if self.lasting:
            job_folder.make_private(self.path)
            kept.keep(self.path, "decoded frames", source, [job_folder.OWN_FILE.pattern])
        else:
            job_folder.join(self.path)

    def has(self, key: str) -> bool:
        return (self.path / f"{key}.rows").exists()

    def room(self) -> Room:
        written = written_bytes(self.path)
        space = shutil.disk_usage(self.path).free + written
        if self._most_bytes is None:
            wanted = max(self._least_bytes, memory_limit().bytes // 2)
            limits = [Room(wanted, HALF_OF_MEMORY), Room(space // 2, FREE_SPACE)]
        else:
            limits = [Room(self._most_bytes, ASKED_FOR), Room(space * 9 // 10, FREE_SPACE)]
        if medium_of(self.path) == "memory":  # the kernel cannot take such pages back
            limits.append(Room((unused_memory() + written) // 4, IN_MEMORY))
        return min(limits)

    def open(self, wishes: Sequence[Rows]) -> list[SlotFile | None]:
        """A file for each wish, or None if it gets no slot. If room is short, each gets the same share.

        Raises:
            OSError: The folder cannot be used.
        """
        _check_open_files(len(wishes))
        with FileLock(self.path / "lock", mode=0o600).acquire(_LOCK_SECONDS, poll_interval=0.005):
            free = self._make_room(wishes)
            grants = [self._granted(wish) for wish in wishes]
            lacking = [ranges.subtract(wish.spans, spans) for wish, spans in zip(wishes, grants)]
            needed = sum(map(Rows.bytes_of, wishes, lacking))
            files = []
            for wish, old, more in zip(wishes, grants, lacking):
                count = int(ranges.lengths(more).sum())
                new = first_rows(more, min(count, count * free // max(1, needed)))
                files.append(self._open_entry(wish, old, new))
            return files

    def _granted(self, wish: Rows) -> np.ndarray:
        """The spans that have slots. If their list is damaged, the entry begins anew."""
        with suppress(FileNotFoundError):
            content = (self.path / f"{wish.key}.rows").read_bytes()
            if content[:4] == _checksum(wish.key, content[4:]):
                return ranges.as_ranges(np.frombuffer(content[4:], "<i8"))
        self._remove(wish.key)
        return ranges.as_ranges([])

    def _make_room(self, wishes: Sequence[Rows]) -> int:
        """Remove the entries of earlier jobs that are in these wishes' way. Returns the free bytes."""
        grants = {wish.key: self._granted(wish) for wish in wishes}
        needs = {wish.key: wish.bytes_of(ranges.subtract(wish.spans, grants[wish.key])) for wish in wishes}
        sizes = _entry_sizes(self.path)
        free = self.room().bytes - sum(sizes.values())
        for key in sorted(sizes.keys() - grants.keys(), key=self._last_used):
            if free < sum(needs.values()) and self._is_idle(key):
                self._remove(key)
                free += sizes[key]

        # An entry of their own begins anew if it mostly holds another subset, or the limit was lowered.
        all_held = sum(wish.bytes_of(grants[wish.key]) for wish in wishes)
        over_the_limit = self._most_bytes is not None and all_held > self._most_bytes
        for wish in wishes:
            held = wish.bytes_of(grants[wish.key])
            unwanted = wish.bytes_of(ranges.subtract(grants[wish.key], wish.spans))
            crowded_out = free < needs[wish.key] and 2 * unwanted > held
            if held and (crowded_out or over_the_limit) and self._is_idle(wish.key):
                self._remove(wish.key)
                free += sizes.get(wish.key, 0)
        return max(0, free)

    def _is_idle(self, key: str) -> bool:
        """What was opened since we began may be this job's, whose workers close it between epochs."""
        return self._last_used(key) < self._made_at and not self._is_in_use(key)

    def _open_entry(self, wish: Rows, old: np.ndarray, new: np.ndarray) -> SlotFile | None:
        spans = np.concatenate([old, new])
        if not len(spans):
            return None
        slots = SlotMap(spans)
        data = self._open_file(f"{wish.key}.data", slots.count * wish.row_bytes)
        marks = self._open_file(f"{wish.key}.marks", slots.count * MARK.itemsize)
        fcntl.flock(data, fcntl.LOCK_SH | fcntl.LOCK_NB)  # says that the entry is in use, until it is closed
        if hasattr(os, "posix_fadvise"):  # reading ahead would fill memory with the holes of absent rows
            os.posix_fadvise(data.fileno(), 0, 0, os.POSIX_FADV_RANDOM)
        listing = self.path / f"{wish.key}.rows"
        if len(new):
            content = spans.astype("<i8").tobytes()
            draft = listing.with_suffix(".new")
            draft.write_bytes(_checksum(wish.key, content) + content)
            draft.replace(listing)
        os.utime(listing, (time.time(), time.time()))  # the kernel's own clock for files lags behind
        least_free = (shutil.disk_usage(self.path).free + written_bytes(self.path)) // 20
        file = SlotFile(wish, slots, data, marks, least_free)
        _open_entries.append(weakref.ref(file))
        return file

    def _open_file(self, name: str, size: int) -> OpenFile:
        """It has its full size at once, which records the grant, but takes space only as it is written."""
        file = OpenFile(os.open(self.path / name, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600), "r+")
        file.truncate(size)
        return file

    def _last_used(self, key: str) -> float:
        try:
            return (self.path / f"{key}.rows").stat().st_mtime
        except FileNotFoundError:
            return 0.0

    def _is_in_use(self, key: str) -> bool:
        try:
            with (self.path / f"{key}.data").open("rb+") as data:
                fcntl.flock(data, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            return not isinstance(error, FileNotFoundError)
        return False

    def _remove(self, key: str) -> None:
        for suffix in _SUFFIXES:
            (self.path / f"{key}{suffix}").unlink(missing_ok=True)


def written_bytes(folder: Path) -> int:
    """The space that a cache's folder takes on its disk."""
    return sum(status.st_blocks * 512 for _, status in _entry_files(folder))


def _check_open_files(more_entries: int) -> None:
    """The cache takes at most a quarter of the files that this process may open."""
    _open_entries[:] = [entry for entry in _open_entries if entry()]
    most_entries = _MOST_OPEN_ENTRIES
    most_files, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    if most_files != resource.RLIM_INFINITY:
        most_entries = min(most_entries, most_files // 8)
    if len(_open_entries) + more_entries > most_entries:
        raise OSError("it would keep too many files open")


def _entry_sizes(folder: Path) -> dict[str, int]:
    """The bytes that each entry has been granted."""
    sizes: dict[str, int] = {}
    for key, status in _entry_files(folder):
        sizes[key] = sizes.get(key, 0) + status.st_size
    return sizes


def _entry_files(folder: Path) -> list[tuple[str, os.stat_result]]:
    found = []
    for file in folder.iterdir():
        match = job_folder.OWN_FILE.fullmatch(file.name)
        if match and match[1]:
            with suppress(FileNotFoundError):
                found.append((match[1], file.stat()))
    return found


def _checksum(key: str, content: bytes) -> bytes:
    return crc32(key.encode() + content).to_bytes(4, "little")
