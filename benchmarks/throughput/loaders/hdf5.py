"""HDF5 through h5py: one dataset per field, read as one slice per window.

Uncompressed it is contiguous, which is h5py's default and its fastest. Compressed, a chunk is one frame:
LZ4 cannot see as far back as the previous frame, so longer chunks would only be read for nothing. Each worker
opens the file for itself, as h5py advises. Images are stored channels first, and the state is kept in RAM.
"""

from collections.abc import Iterator
from functools import cache
from typing import Any

import h5py
import hdf5plugin

from benchmarks.throughput.batching import on_workers
from benchmarks.throughput.job import Job
from benchmarks.throughput.loaders import folder_bytes
from benchmarks.throughput.windows import Arrays, Batch, channels_first, frame_count, load_frames
from benchmarks.throughput.workloads import STATE_FIELDS


def prepare(job: Job) -> int:
    with h5py.File(job.store / "frames.h5", "w") as file:
        for name in job.workload.fields:
            array = channels_first(load_frames(job.npz, [name], 0, frame_count(job.npz)))[name]
            options: dict[str, Any] = {}
            if job.loader == "hdf5-lz4" and name in job.workload.images:
                options = {"chunks": (1, *array.shape[1:]), **hdf5plugin.Blosc(cname="lz4")}
            file.create_dataset(name, data=array, **options)
    return folder_bytes(job.store)


def batches(job: Job) -> Iterator[Batch]:
    with h5py.File(job.store / "frames.h5") as file:
        state = {name: file[name][:] for name in STATE_FIELDS}

    @cache
    def images() -> dict[str, Any]:
        own_file = h5py.File(job.store / "frames.h5", rdcc_nbytes=0)  # whole chunks are read once each
        return {name: own_file[name] for name in job.workload.images}

    def read(start: int, size: int) -> Arrays:
        stop = start + job.workload.observed(size)
        frames = {name: dataset[start:stop] for name, dataset in images().items()}
        return frames | {name: array[start:] for name, array in state.items()}

    return on_workers(job, read)
