"""Plain webdataset with one window per sample, as raw npy members.

Samples are shuffled as they are written and shards are resampled, so a small shuffle buffer will do. Each
holds its window at the largest size, from which a size is drawn on loading. Since every frame is stored some
thirty times, only about a gigabyte of samples is written, and the size on disk is scaled to all windows.
"""

import random
from collections.abc import Iterator
from typing import Any

import numpy as np
import webdataset
from torch.utils.data import DataLoader

from benchmarks.throughput.job import Job
from benchmarks.throughput.loaders import folder_bytes
from benchmarks.throughput.windows import Batch, Windows, channels_first, load_frames

MOST_BYTES = 1 << 30
SHARD_BYTES = 128 << 20
SHUFFLE_BUFFER = 32


def prepare(job: Job) -> int:
    windows, workload, samples, written = Windows(job), job.workload, 0, 0
    with webdataset.ShardWriter(str(job.store / "%04d.tar"), maxsize=SHARD_BYTES, verbose=0) as writer:
        for idx in np.random.default_rng(0).permutation(len(windows)).tolist():
            start, cap = windows.starts[idx], windows.caps[idx]
            arrays = channels_first(load_frames(job.npz, workload.fields, start, workload.observed(cap)))
            arrays |= load_frames(job.npz, ["rel_actions"], start, cap)
            members = {f"{name}.npy": np.ascontiguousarray(array) for name, array in arrays.items()}
            writer.write({"__key__": str(idx), **members})
            samples, written = samples + 1, written + sum(array.nbytes for array in arrays.values())
            if written >= MOST_BYTES:
                break
    return folder_bytes(job.store) * len(windows) // samples


def batches(job: Job) -> Iterator[Batch]:
    windows, workload = Windows(job), job.workload

    def window(sample: dict[str, Any]) -> Batch:
        idx = int(sample["__key__"])
        size = random.randint(workload.min_size, windows.caps[idx])
        return windows.tensors(idx, size, {name: sample[f"{name}.npy"] for name in workload.fields})

    shards = [str(path) for path in sorted(job.store.glob("*.tar"))]
    samples = webdataset.WebDataset(shards, resampled=True, shardshuffle=False)
    dataset = samples.shuffle(SHUFFLE_BUFFER, initial=SHUFFLE_BUFFER).decode().map(window)
    return iter(DataLoader(dataset, job.batch_size, num_workers=job.threads))
