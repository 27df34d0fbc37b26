"""Plain webdataset with one window per sample, as raw bytes that are copied once, into the batch.

Samples are shuffled as they are written and shards are resampled, so no shuffle buffer is kept. Each holds
its window at the largest size, from which a size is drawn on loading. Since every frame is stored some thirty
times, only about a gigabyte of samples is written, and the size on disk is scaled to all windows.
"""

import random
from collections.abc import Iterator
from functools import cache
from typing import Any

import numpy as np
import webdataset

from benchmarks.throughput.batching import into_buffers
from benchmarks.throughput.job import Job
from benchmarks.throughput.loaders import folder_bytes
from benchmarks.throughput.windows import Arrays, Batch, Plan, Windows

MOST_BYTES = 1 << 30
SHARD_BYTES = 128 << 20


def prepare(job: Job) -> int:
    windows = Windows(job)
    samples = 0
    written = 0
    images = {name: job.array(name) for name in job.workload.images}
    with webdataset.ShardWriter(str(job.store / "%04d.tar"), maxsize=SHARD_BYTES, verbose=0) as writer:
        for idx in np.random.default_rng(0).permutation(len(windows)).tolist():
            start = windows.starts[idx]
            count = job.workload.observed(windows.caps[idx])
            members = {name: array[start : start + count].tobytes() for name, array in images.items()}
            writer.write({"__key__": str(idx), **members})
            samples = samples + 1
            written = written + sum(map(len, members.values()))
            if written >= MOST_BYTES:
                break
    return folder_bytes(job.store) * len(windows) // samples


def batches(job: Job) -> Iterator[Batch]:
    windows = Windows(job)
    workload = job.workload
    shards = [str(path) for path in sorted(job.store.glob("*.tar"))]

    @cache
    def own_samples() -> Iterator[dict[str, Any]]:
        return iter(webdataset.WebDataset(shards, resampled=True, shardshuffle=False))

    def fill(out: Arrays, _: Plan) -> Plan:
        idx, sizes = np.empty((2, job.batch_size), np.int64)
        for row in range(job.batch_size):
            sample = next(own_samples())
            idx[row] = int(sample["__key__"])
            sizes[row] = random.randint(workload.min_size, windows.caps[idx[row]])
            count = workload.observed(sizes[row])
            for name, buffer in out.items():
                frames = np.frombuffer(sample[name], buffer.dtype).reshape(-1, *buffer.shape[2:])
                buffer[row, :count] = frames[:count]
                buffer[row, count:] = frames[count - 1]
        return windows.plan(idx, sizes)

    return into_buffers(job, fill, processes=True)  # tarfile is Python, and holds the GIL
