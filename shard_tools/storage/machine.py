"""What the machine allows a job: its memory, and the kind of file system that a folder is on."""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Literal, NamedTuple

_GROUPS = Path("/sys/fs/cgroup")
_IN_MEMORY = {"tmpfs", "ramfs", "devtmpfs"}
_NETWORK = {"nfs", "nfs4", "cifs", "smb3", "lustre", "gpfs", "beegfs", "ceph", "wekafs", "fuse.sshfs"}


class MemoryLimit(NamedTuple):
    """The memory that a job may use. `group` is the control group that sets it, if any does."""

    bytes: int
    group: Path | None


def memory_limit() -> MemoryLimit:
    """The machine's memory, or the lower limit that Slurm or a container has set."""
    lowest = MemoryLimit(os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"), None)
    for file in _limit_files():
        with suppress(OSError, ValueError):  # no such group, or the word "max"
            limit = int(file.read_text())
            if limit <= lowest.bytes:  # of equal limits the outermost counts, which all ranks share
                lowest = MemoryLimit(limit, file.parent)
    return lowest


def unused_memory() -> int:
    """The memory that the job could still take. Pages of files on a disk count as unused."""
    limit = memory_limit()
    unused = _numbers_in(Path("/proc/meminfo")).get("MemAvailable:", limit.bytes // 1024) * 1024
    if limit.group:
        figures = _numbers_in(limit.group / "memory.stat")
        if "total_rss" in figures:  # version 1 of control groups
            used = figures["total_rss"] + figures.get("total_shmem", 0)
        else:
            used = figures.get("anon", 0) + figures.get("shmem", 0)
        unused = min(unused, limit.bytes - used)
    return max(0, unused)


def medium_of(folder: Path) -> Literal["disk", "memory", "network"]:
    """Where the files in a folder really lie."""
    kinds = {}
    with suppress(OSError):  # only Linux has this file
        for line in Path("/proc/self/mounts").read_text(errors="replace").splitlines():
            _, mount_point, kind, *_ = line.split()
            kinds[Path(mount_point.replace(r"\040", " "))] = kind
    folder = folder.resolve()
    kind = next((kinds[place] for place in (folder, *folder.parents) if place in kinds), "")
    if kind in _IN_MEMORY:
        return "memory"
    if kind in _NETWORK:
        return "network"
    return "disk"


def _limit_files() -> Iterator[Path]:
    """Where each control group of this process would state its limit, from the innermost outwards."""
    with suppress(OSError):
        for line in Path("/proc/self/cgroup").read_text().splitlines():
            _, controllers, name = line.split(":", 2)
            group = Path(name.lstrip("/"))
            for folder in (group, *group.parents):
                if not controllers:
                    yield _GROUPS / folder / "memory.max"
                elif "memory" in controllers.split(","):
                    yield _GROUPS / "memory" / folder / "memory.limit_in_bytes"


def _numbers_in(file: Path) -> dict[str, int]:
    """The kernel's lines of a name and a number."""
    try:
        lines = [line.split() for line in file.read_text().splitlines()]
    except OSError:
        return {}
    return {words[0]: int(words[1]) for words in lines}
