"""Which rank this process is, and its share of the machine."""

import os

import torch
import torch.distributed

from playshards.shard_tools.limits import available_cores
from playshards.shard_tools.sizes import ceil_div
from playshards.shard_tools.storage.machine import memory_limit

_LAUNCHERS = (("RANK", "WORLD_SIZE"), ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"))


def resolve_rank(rank: int | None = None, world_size: int | None = None) -> tuple[int, int]:
    """Fill in what is not given from torch.distributed, or else from the launcher's environment."""
    if world_size is None:
        world_size = _found()[1]
    if rank is None:
        found_rank, found_size = _found()
        if world_size not in (1, found_size):
            raise ValueError(f"world_size={world_size} needs a rank too, since this job has {found_size}")
        rank = found_rank % world_size
    if not 0 <= rank < world_size:
        raise ValueError(f"rank={rank} must be from 0 to world_size - 1, and world_size is {world_size}")
    return int(rank), int(world_size)


def ranks_on_node() -> int:
    """How many ranks run on the cores that this process may use."""
    if stated := _number("LOCAL_WORLD_SIZE") or _number("OMPI_COMM_WORLD_LOCAL_SIZE"):
        return stated
    if (tasks := _slurm_tasks()) > 1:  # srun may have given each task cores of its own
        here = ceil_div(tasks, _number("SLURM_STEP_NUM_NODES") or 1)
        return max(1, min(here, here * available_cores() // (_number("SLURM_CPUS_ON_NODE") or 1)))
    if "LOCAL_RANK" in os.environ:  # Lightning's launcher starts a rank per device, and states only the total
        total = _number("WORLD_SIZE") or _found()[1]
        return max(_number("LOCAL_RANK") + 1, min(total, torch.cuda.device_count() or total))
    return 1


def host_bytes() -> int:
    """This rank's part of the machine's memory, or of the limit that Slurm or a container has set."""
    return memory_limit().bytes // ranks_on_node()


def _found() -> tuple[int, int]:
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return torch.distributed.get_rank(), torch.distributed.get_world_size()
    for rank, size in _LAUNCHERS:
        if rank in os.environ and size in os.environ:
            return int(os.environ[rank]), int(os.environ[size])
    if tasks := _slurm_tasks():
        return _number("SLURM_PROCID"), tasks
    return 0, 1


def _slurm_tasks() -> int:
    """The tasks of the `srun` that started this program, or 0. An allocation alone has no step variables."""
    if "SLURM_PROCID" not in os.environ or _in_slurm_shell():
        return 0
    return _number("SLURM_STEP_NUM_TASKS")


def _in_slurm_shell() -> bool:
    """Under `srun -n 8 --pty bash`, task 0 is the user's shell, and no other task runs what they type."""
    named_so = os.environ.get("SLURM_JOB_NAME") in ("bash", "interactive")  # Lightning's rule
    if _number("SLURM_PROCID") or not (named_so or "SLURM_PTY_PORT" in os.environ):
        return False
    # `srun bash train.sh`, and an srun typed in that shell, have the same signs, but no terminal.
    try:
        os.close(os.open(os.ctermid(), os.O_RDONLY))
    except OSError:
        return False
    return True


def _number(variable: str) -> int:
    return int(os.environ.get(variable) or 0)
