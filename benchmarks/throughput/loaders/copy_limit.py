"""The copy limit: the same images copied from decoded arrays in RAM into reused buffers, and nothing else."""

from collections.abc import Iterator

import numpy as np
import torch

from benchmarks.throughput.batching import on_threads
from benchmarks.throughput.job import Job
from benchmarks.throughput.loaders.shared_memory import prepare
from benchmarks.throughput.windows import Batch, Plan, Windows

__all__ = ["batches", "prepare"]


def batches(job: Job) -> Iterator[Batch]:
    workload, windows = job.workload, Windows(job)
    starts, steps = np.array(windows.starts), np.arange(workload.observed(workload.max_size))
    arrays = {name: np.load(job.store / f"{name}.npy") for name in workload.images}
    buffers = [
        {name: np.ones((job.batch_size, len(steps), *a.shape[1:]), a.dtype) for name, a in arrays.items()}
        for _ in range(job.threads + 1)
    ]

    def make(number: int, plan: Plan) -> Batch:
        idx, sizes = np.array(plan).T
        rows = starts[idx, None] + np.minimum(steps, sizes[:, None] - 1)
        out = buffers[number % len(buffers)]
        for name, array in arrays.items():
            array.take(rows, axis=0, out=out[name], mode="clip")  # the default mode goes through a copy
        return {
            "rgb_obs": {name: torch.from_numpy(out[name]).movedim(-1, 2) for name in workload.rgb},
            "depth_obs": {name: torch.from_numpy(out[name]) for name in workload.depth},
            "idx": idx,
            "window_size": sizes,
        }

    return on_threads(job, windows.plans(), make)
