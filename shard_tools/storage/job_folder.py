"""A private temporary folder that a job's processes share, and that ends with the last of them.

Each process holds a shared lock on the folder. One that can make its lock exclusive is alone. As it exits,
it removes the folder, and as it starts, it removes the folders that killed jobs have left.
"""

import fcntl
import os
import re
import stat
import tempfile
import time
from contextlib import suppress
from multiprocessing.util import Finalize
from pathlib import Path

from zlib_ng.zlib_ng import crc32

from playshards.shard_tools.storage.kept import is_still_at
from playshards.shard_tools.storage.machine import medium_of, memory_limit

OWN_FILE = re.compile(r"([0-9a-f]{32})\.(data|marks|rows|new)|lock")

_USUAL_PLACES = (Path("/tmp"), Path("/var/tmp"))
_JOIN_SECONDS = 10.0
_joined: dict[Path, int] = {}  # the descriptors that hold this process's locks


def job_folder() -> Path:
    """Where this job's folder belongs. Jobs that have memory limits of their own get a folder each."""
    group = crc32(os.fsencode(memory_limit().group or ""))
    return _temporary_place() / f"playshards-job-{os.getuid()}-{group:08x}"


def job_folders() -> list[Path]:
    """The folders of this user's jobs on this machine, running or killed."""
    return _folders_in(_temporary_place())


def make_private(folder: Path) -> None:
    """Make a folder that only this user can enter, or check that it is one."""
    folder.mkdir(0o700, parents=True, exist_ok=True)
    status = folder.lstat()
    if not stat.S_ISDIR(status.st_mode) or status.st_uid != os.getuid():
        raise PermissionError("it is not a folder of this user's")
    if status.st_mode & 0o077:
        folder.chmod(0o700)


def join(folder: Path) -> None:
    """Keep the folder until this process exits, and have it removed then if no other needs it."""
    if folder in _joined and is_still_at(_joined[folder], folder):
        return
    for other in _folders_in(folder.parent):
        remove_if_abandoned(other)
    deadline = time.monotonic() + _JOIN_SECONDS
    while (descriptor := _try_to_join(folder)) is None:
        if time.monotonic() > deadline:
            raise TimeoutError("another process keeps it locked")
        time.sleep(0.005)
    _joined[folder] = descriptor
    # Unlike atexit, this also runs in the children of multiprocessing, and after their own have ended.
    Finalize(None, _remove_if_alone, (folder, descriptor), exitpriority=-1)


def remove_if_abandoned(folder: Path) -> None:
    """Remove a job's folder unless one of its processes is alive."""
    with suppress(OSError):
        descriptor = _open(folder)
        try:
            _remove_if_alone(folder, descriptor)
        finally:
            os.close(descriptor)


def _temporary_place() -> Path:
    """The temporary folder that was chosen, unless it is on the network. Else a usual one on a disk."""
    chosen = os.environ.get("TMPDIR")
    with suppress(OSError):  # there may be none that can be written
        if not chosen and Path(tempfile.gettempdir()) not in _USUAL_PLACES:
            chosen = tempfile.gettempdir()
    if chosen and os.access(chosen, os.F_OK) and medium_of(Path(chosen)) != "network":
        return Path(chosen).absolute()
    for place in _USUAL_PLACES:
        if os.access(place, os.W_OK) and medium_of(place) == "disk":
            return place
    return _USUAL_PLACES[0]


def _folders_in(place: Path) -> list[Path]:
    return sorted(place.glob(f"playshards-job-{os.getuid()}-{'[0-9a-f]' * 8}"))


def _open(folder: Path) -> int:
    return os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)


def _try_to_join(folder: Path) -> int | None:
    """The descriptor that holds the lock, or None if another process is just removing the folder."""
    try:
        make_private(folder)
        descriptor = _open(folder)
    except (FileNotFoundError, FileExistsError):
        if folder.parent.is_dir() and not os.path.lexists(folder):
            return None
        raise
    with suppress(BlockingIOError):
        fcntl.flock(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
        if is_still_at(descriptor, folder):
            return descriptor
    os.close(descriptor)
    return None


def _remove_if_alone(folder: Path, descriptor: int) -> None:
    with suppress(OSError):
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        if is_still_at(descriptor, folder) and os.fstat(descriptor).st_uid == os.getuid():
            for file in folder.iterdir():
                if OWN_FILE.fullmatch(file.name):
                    file.unlink()
            folder.rmdir()
