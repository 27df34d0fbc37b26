"""What this process may use of the machine."""

import os


def available_cores() -> int:
    """The cores this process may use, which under Slurm are fewer than the machine's."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
