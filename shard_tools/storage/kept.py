"""The folders that playshards keeps on this machine between runs, and who is using them.

Each has a note that says what it holds and which of its files are ours. A job that uses the folder has a
shared lock on the note, which the kernel frees when the job ends. The note's time is the folder's last use.
"""

import fcntl
import hashlib
import json
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from playshards.shard_tools.errors import MALFORMED

NOTE = "playshards-kept.json"

_held: dict[Path, int] = {}  # for each folder that this process uses, the descriptor of its note


def cache_home() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "playshards"


def keep(folder: Path, kind: str, source: str, patterns: Iterable[str]) -> None:
    """Make a folder if need be, put it on record, and hold it until this process ends or releases it.

    Args:
        folder: A folder that only playshards writes to.
        kind: A few words for `playshards cache`, such as "decoded frames".
        source: Where its content comes from, without credentials.
        patterns: Regular expressions for the paths of our files within it. No other file is ever removed.
    """
    note = json.dumps({"kind": kind, "source": source, "patterns": list(patterns)}).encode()
    while not hold(folder):
        folder.mkdir(parents=True, exist_ok=True)
        with suppress(FileNotFoundError):  # it was cleared just now
            (folder / NOTE).touch()
    if (folder / NOTE).read_bytes() != note:
        (folder / NOTE).write_bytes(note)


def hold(folder: Path) -> bool:
    """Keep a folder from being cleared while this process lives. False if it has no note, or has gone."""
    try:
        descriptor = os.open(folder / NOTE, os.O_RDONLY)
    except FileNotFoundError:
        return False
    with suppress(OSError):  # where nothing can be locked, nothing is cleared either
        fcntl.flock(descriptor, fcntl.LOCK_SH)
    if not is_still_at(descriptor, folder / NOTE):
        os.close(descriptor)
        return False
    release(folder)
    _held[folder] = descriptor
    with suppress(OSError):  # another user's folder can be read all the same
        os.utime(descriptor)
    _remember(folder.parent)
    return True


def release(folder: Path) -> None:
    descriptor = _held.pop(folder, None)
    if descriptor is not None:
        os.close(descriptor)


def is_still_at(descriptor: int, path: Path) -> bool:
    """Whether an open file still has this name. A lock on one that was removed keeps nobody out."""
    try:
        return os.path.samestat(os.fstat(descriptor), path.stat())
    except FileNotFoundError:
        return False


@dataclass(frozen=True)
class KeptFolder:
    folder: Path
    kind: str
    source: str
    last_use: float  # in seconds since 1970
    ours: re.Pattern[str]

    @classmethod
    def at(cls, folder: Path) -> "KeptFolder | None":
        """What a folder's note says. None if it has none, or a damaged one, or one of another user."""
        try:
            status = (folder / NOTE).lstat()
            if status.st_uid != os.getuid() or folder.is_symlink():
                return None
            note = json.loads((folder / NOTE).read_bytes())
            ours = re.compile("|".join(note["patterns"]))
            return cls(folder, str(note["kind"]), str(note["source"]), status.st_mtime, ours)
        except (OSError, re.error, *MALFORMED):
            return None

    def files(self) -> Iterator[Path]:
        for parent, _, names in os.walk(self.folder):
            for name in names:
                path = Path(parent, name)
                if self.ours.fullmatch(path.relative_to(self.folder).as_posix()):
                    yield path

    def disk_bytes(self) -> int:
        total = 0
        for path in self.files():
            with suppress(FileNotFoundError):  # a running job may remove its files
                status = path.lstat()
                total += min(status.st_size, 512 * status.st_blocks)  # a file may have holes
        return total

    def is_in_use(self) -> bool:
        with self._locked() as is_free:
            return not is_free

    def remove(self) -> bool:
        """Remove our files, and the folders that this empties. False if a running job uses them."""
        with self._locked() as is_free:
            if not is_free:
                return False
            emptied = {Path()}
            for path in list(self.files()):
                path.unlink(missing_ok=True)
                emptied.update(path.relative_to(self.folder).parents)
            (self.folder / NOTE).unlink()
            for name in sorted(emptied, reverse=True):
                with suppress(OSError):  # somebody else's files are in it
                    (self.folder / name).rmdir()
        return True

    @contextmanager
    def _locked(self) -> Iterator[bool]:
        """Whether the folder is free. If so, no job can begin to use it meanwhile."""
        try:
            note = (self.folder / NOTE).open("r+b")
        except OSError:
            yield False
            return
        with note:
            try:
                fcntl.flock(note, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except OSError:
                yield False
            else:
                yield is_still_at(note.fileno(), self.folder / NOTE)


def kept_folders() -> list[KeptFolder]:
    """All of this user's kept folders, wherever they lie, with the most recently used first."""
    parents = set()
    for pointer in (cache_home() / "places").glob("*.path"):
        parents.add(Path(os.fsdecode(pointer.read_bytes())))
    found = [KeptFolder.at(note.parent) for parent in parents for note in parent.glob(f"*/{NOTE}")]
    return sorted(filter(None, found), key=lambda kept: kept.last_use, reverse=True)


def _remember(parent: Path) -> None:
    """Leave a pointer to a folder of kept folders, since users may put those anywhere."""
    path = os.fsencode(parent.resolve())
    pointer = cache_home() / "places" / f"{hashlib.sha256(path).hexdigest()[:16]}.path"
    with suppress(OSError):  # a job must run although its home folder cannot be written
        if not pointer.is_file() or pointer.read_bytes() != path:
            pointer.parent.mkdir(parents=True, exist_ok=True)
            pointer.write_bytes(path)
