"""Raw npy arrays, read in three ways. The other peers' files are written from these too.

The copy limit gathers images from RAM and does nothing else. `np.memmap` gathers them from the page cache,
and adds the state. Shared memory under a stock DataLoader is what CALVIN's `ShmDataset` does.
"""

from collections.abc import Iterator

import numpy as np
import torch

from benchmarks.throughput.batching import into_buffers, on_workers
from benchmarks.throughput.job import Job
from benchmarks.throughput.loaders import folder_bytes
from benchmarks.throughput.windows import Arrays, Batch, Plan, channels_first, frame_count, load_frames


def prepare(job: Job) -> int:
    for name in job.workload.fields:
        np.save(job.store / f"{name}.npy", load_frames(job.npz, [name], 0, frame_count(job.npz))[name])
    return folder_bytes(job.store)


def batches(job: Job) -> Iterator[Batch]:
    if job.loader == "shm":
        shared = channels_first(
            {name: torch.from_numpy(job.array(name)).share_memory_().numpy() for name in job.workload.fields}
        )
        return on_workers(job, lambda start, size: {name: array[start:] for name, array in shared.items()})

    mapped = job.loader == "memmap"
    images = {
        name: np.load(job.store / f"{name}.npy", "r" if mapped else None) for name in job.workload.images
    }

    def fill(out: Arrays, plan: Plan) -> Plan:
        for name, array in images.items():
            array.take(plan.rows, axis=0, out=out[name], mode="clip")  # the default mode goes through a copy
        return plan

    return into_buffers(job, fill, state=mapped)
