"""Temporary local copies of remote bytes, which the processes of one machine share.

Each copy has a folder of its own in `TMPDIR/playshards-fetched-UID`. Whoever needs it holds a shared lock
on that folder, and a copy is only ever removed under an exclusive one. Locks end with their process, so
what a killed conversion leaves is removed by the next.
"""

import atexit
import fcntl
import os
import re
import shutil
import stat
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path

from playshards.shard_tools import limits
from playshards.shard_tools.errors import ShardError

KEPT_BYTES = 384 * limits.MIB  # beyond this, only copies that are in use stay
_LEAST_COUNTED = 256 << 10  # of a copy, so that there are never too many to list
_COPY = re.compile(r"[0-9a-f]{32}-(\d+)")


@contextmanager
def reserved(key: str, size: int) -> Iterator[Path]:
    """The path of the copy with this key of 32 hex digits. It may be absent, but is not removed meanwhile."""
    folder = _top() / f"{key}-{size}"
    descriptor = _locked(folder)
    try:
        os.utime(folder)
        yield folder / "data"
    finally:
        os.close(descriptor)


def ensure(path: Path, fill: Callable[[int], None]) -> None:
    """Have `fill` write a reserved copy through a file descriptor, unless another has done so or is at it."""
    if path.exists():
        return
    draft = path.with_name("draft")
    with os.fdopen(os.open(draft, os.O_WRONLY | os.O_CREAT, 0o600), "wb") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        if not path.exists():
            fill(file.fileno())
            draft.replace(path)


def trim(most: int | None = None) -> None:
    """Remove copies that are not in use, the least recently used first, until all take `most` bytes."""
    if most is None:
        most = KEPT_BYTES
    copies = []
    with suppress(FileNotFoundError), os.scandir(_top_path()) as entries:
        for entry in entries:
            if named := _COPY.fullmatch(entry.name):
                with suppress(FileNotFoundError):
                    copies.append((entry.stat().st_mtime_ns, counted_bytes(int(named[1])), entry.path))
    total = sum(size for _, size, _ in copies)
    for _, size, folder in sorted(copies):
        if total > most and _removed(folder):
            total -= size


def clear() -> None:
    """Remove every copy that is not in use."""
    with suppress(ShardError, OSError):
        _check_is_ours(_top_path())
        trim(0)


def counted_bytes(size: int) -> int:
    return max(size, _LEAST_COUNTED)


def _top_path() -> Path:
    return Path(tempfile.gettempdir(), f"playshards-fetched-{os.getuid()}")


def _top() -> Path:
    top = _top_path()
    top.mkdir(mode=0o700, exist_ok=True)
    _check_is_ours(top)
    _clear_at_exit()
    return top


def _check_is_ours(top: Path) -> None:
    status = top.lstat()
    if not stat.S_ISDIR(status.st_mode) or status.st_uid != os.getuid() or status.st_mode & 0o077:
        raise ShardError(
            f"{top} is not a private folder of yours. Remove it, or set TMPDIR to another folder"
        )


@cache
def _clear_at_exit() -> None:
    """On a cluster's other machines, the end of a worker is the only sign that a conversion is over."""
    atexit.register(clear)


def _locked(folder: Path) -> int:
    """A descriptor that holds a shared lock on a folder, which another process may be removing just now."""
    while True:
        with suppress(FileExistsError):
            folder.mkdir()
        with suppress(FileNotFoundError):
            descriptor = os.open(folder, os.O_RDONLY)
            fcntl.flock(descriptor, fcntl.LOCK_SH)
            if _is_still_at(descriptor, folder):
                return descriptor
            os.close(descriptor)


def _is_still_at(descriptor: int, folder: Path | str) -> bool:
    try:
        return os.path.samestat(os.fstat(descriptor), Path(folder).stat())
    except FileNotFoundError:
        return False


def _removed(folder: str) -> bool:
    try:
        descriptor = os.open(folder, os.O_RDONLY)
    except FileNotFoundError:
        return True
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        if _is_still_at(descriptor, folder):
            shutil.rmtree(folder)
        return True
    except BlockingIOError:
        return False
    finally:
        os.close(descriptor)
