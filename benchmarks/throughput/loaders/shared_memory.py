"""Decoded arrays in shared memory, as CALVIN's `ShmDataset`: the stock DataLoader with no decoding at all.

CALVIN fills its memory from the npz files at every start. This is quicker: it starts from raw arrays.
"""

from collections.abc import Iterator

import numpy as np
import torch

from benchmarks.throughput.batching import on_workers
from benchmarks.throughput.job import Job
from benchmarks.throughput.loaders import folder_bytes
from benchmarks.throughput.windows import Batch, channels_first, frame_count, load_frames


def prepare(job: Job) -> int:
    for name in job.workload.fields:
        np.save(job.store / f"{name}.npy", load_frames(job.npz, [name], 0, frame_count(job.npz))[name])
    return folder_bytes(job.store)


def batches(job: Job) -> Iterator[Batch]:
    arrays = channels_first(
        {
            name: torch.from_numpy(np.load(job.store / f"{name}.npy", "c")).share_memory_().numpy()
            for name in job.workload.fields
        }
    )
    return on_workers(job, lambda start, size: {name: array[start:] for name, array in arrays.items()})
