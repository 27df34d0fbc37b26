"""Which rank this process is."""

import os

import torch.distributed

# Slurm's step variables exist only under srun, so a lone process in a larger allocation stays alone.
_LAUNCHERS = (
    ("RANK", "WORLD_SIZE"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
)


def resolve_rank(rank: int | None = None, world_size: int | None = None) -> tuple[int, int]:
    """Fill in what is not given from torch.distributed, or else from the launcher's environment."""
    if rank is None or world_size is None:
        found_rank, found_size = _found()
        world_size = found_size if world_size is None else world_size
        if rank is None and world_size not in (1, found_size):
            raise ValueError(f"world_size={world_size} needs a rank too, since this job has {found_size}")
        rank = found_rank % world_size if rank is None else rank
    if not 0 <= rank < world_size:
        raise ValueError(f"rank={rank} must be from 0 to world_size - 1, and world_size is {world_size}")
    return int(rank), int(world_size)


def ranks_on_node() -> int:
    return int(os.environ.get("LOCAL_WORLD_SIZE") or os.environ.get("OMPI_COMM_WORLD_LOCAL_SIZE") or 1)


def _found() -> tuple[int, int]:
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return torch.distributed.get_rank(), torch.distributed.get_world_size()
    for rank, size in _LAUNCHERS:
        if rank in os.environ and size in os.environ:
            return int(os.environ[rank]), int(os.environ[size])
    return 0, 1
