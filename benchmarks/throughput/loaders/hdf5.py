"""HDF5 through h5py: one dataset per field, and one read per window, straight into the batch.

Uncompressed it is contiguous, which is its fastest. Compressed, a chunk is one frame: LZ4 cannot see as far
back as the previous frame, so longer chunks would only be read for nothing. `read_direct` on threads is the
usual tuned reader. Since h5py reads under one lock, the others use processes, and skip `read_direct`'s Python
by making its low-level call themselves.
"""

import threading
from collections.abc import Iterator
from functools import cache
from typing import Any

import h5py
import hdf5plugin
import numpy as np

from benchmarks.throughput.batching import into_buffers
from benchmarks.throughput.job import Job
from benchmarks.throughput.loaders import folder_bytes
from benchmarks.throughput.windows import Arrays, Batch, Plan


def prepare(job: Job) -> int:
    with h5py.File(job.store / "frames.h5", "w") as file:
        for name in job.workload.fields:
            array = job.array(name)
            options: dict[str, Any] = {}
            if job.loader == "hdf5-lz4" and name in job.workload.images:
                options = {"chunks": (1, *array.shape[1:]), **hdf5plugin.Blosc(cname="lz4")}
            file.create_dataset(name, data=array, **options)
    return folder_bytes(job.store)


def batches(job: Job) -> Iterator[Batch]:
    turn = threading.Lock()

    @cache
    def datasets() -> dict[str, h5py.Dataset]:
        """Opened on first use, since a file does not survive a fork."""
        file = h5py.File(job.store / "frames.h5", rdcc_nbytes=0)  # a chunk cache would add a copy
        return {name: file[name] for name in job.workload.images}

    def reads(out: Arrays, plan: Plan) -> Iterator[tuple[h5py.Dataset, np.ndarray, int, int]]:
        for name, dataset in datasets().items():
            for window, (first, last) in zip(out[name], plan.rows[:, [0, -1]].tolist()):
                yield dataset, window, first, last + 1 - first

    def fill_on_thread(out: Arrays, plan: Plan) -> Plan:
        with turn:  # a batch at a time, while another thread pads: contending for each read is slower
            for dataset, window, first, count in reads(out, plan):
                dataset.read_direct(window[:count], np.s_[first : first + count])
        for _, window, _, count in reads(out, plan):
            window[count:] = window[count - 1]
        return plan

    def fill_in_process(out: Arrays, plan: Plan) -> Plan:
        for dataset, window, first, count in reads(out, plan):
            _low_level_read(dataset, first, window[:count])
            window[count:] = window[count - 1]
        return plan

    if job.loader == "hdf5":
        return into_buffers(job, fill_on_thread)
    return into_buffers(job, fill_in_process, processes=True)


def _low_level_read(dataset: h5py.Dataset, first: int, frames: np.ndarray) -> None:
    in_file = dataset.id.get_space()
    in_file.select_hyperslab((first, *[0] * (frames.ndim - 1)), frames.shape)
    dataset.id.read(h5py.h5s.create_simple(frames.shape), in_file, frames)
