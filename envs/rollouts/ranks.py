"""Gather the ranks' shares of a run through torch.distributed."""

import datetime
from collections.abc import Callable
from typing import Any

import torch.distributed

from playshards.envs.rollouts.processes import RolloutError


def can_gather(world_size: int) -> bool:
    """Whether this process is one of a process group of `world_size` ranks."""
    distributed = torch.distributed
    grouped = distributed.is_available() and distributed.is_initialized()
    return world_size > 1 and grouped and world_size == distributed.get_world_size()


def gather(run_share: Callable[[], Any], world_size: int) -> list[Any]:
    """Every rank's result of `run_share()`. If one rank raises, all do."""
    # Ranks can finish hours apart, and the default group gives up after minutes: ten, under NCCL.
    patient = torch.distributed.new_group(backend="gloo", timeout=datetime.timedelta(days=7))
    parts: list[Any] = [None] * world_size
    try:
        share = run_share()
    except Exception as error:
        # The other ranks are about to wait for this one, so it must still take part.
        torch.distributed.all_gather_object(parts, str(error), patient)
        raise
    else:
        torch.distributed.all_gather_object(parts, share, patient)
    finally:
        torch.distributed.destroy_process_group(patient)
    for rank, part in enumerate(parts):
        if isinstance(part, str):
            raise RolloutError(f"Rank {rank} failed: {part}")
    return parts
