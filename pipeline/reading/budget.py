"""Whether a budget for decoded frames fits in the memory that would hold them."""

import os
from contextlib import suppress
from pathlib import Path

import torch

from playshards.pipeline.ordering.ranks import ranks_on_node


def host_bytes() -> int:
    """This rank's part of the machine's memory, or of the limit that Slurm or a container has set."""
    limits = [os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")]
    with suppress(OSError):
        for line in Path("/proc/self/cgroup").read_text().splitlines():
            group = Path(line.split(":", 2)[2].lstrip("/"))
            for folder in (group, *group.parents):
                for file in (folder / "memory.max", "memory" / folder / "memory.limit_in_bytes"):
                    with suppress(OSError, ValueError):  # no such group, or the word "max"
                        limits.append(int(Path("/sys/fs/cgroup", file).read_text()))
    return min(limits) // ranks_on_node()


def check_fits(decoded_bytes: int, device: torch.device | None) -> None:
    """`device=None` stands for one not known yet, which the host or any GPU could be."""
    room, where = host_bytes(), "the memory that this rank may use"
    if device is None and decoded_bytes > room and torch.cuda.is_available():
        device = torch.device("cuda")
    if device is not None and device.type == "cuda":
        room, where = torch.cuda.get_device_properties(device).total_memory, f"the memory of {device}"
    if decoded_bytes > room:
        raise ValueError(
            f"decoded_bytes={decoded_bytes} is more than {where}, which is {room / 2**30:.1f} GiB: "
            f"half of that would do, decoded_bytes={room // 2}"
        )
