"""The two ways in which others make batches: under a stock DataLoader, and straight into reused buffers."""

import mmap
import multiprocessing
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Executor, ProcessPoolExecutor, ThreadPoolExecutor
from itertools import cycle, islice

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset

from benchmarks.throughput.job import Job
from benchmarks.throughput.windows import Arrays, Batch, Plan, Windows
from benchmarks.throughput.workloads import STATE_FIELDS

Fill = Callable[[Arrays, Plan], Plan]
"""Writes padded windows into each camera's buffer, and returns which: the planned ones, if it can seek."""

_fill_slot: Callable[[int, Plan], Plan]  # a global, so that forked workers inherit it and nothing is pickled


class _WindowReader(Dataset[Batch]):
    def __init__(self, windows: Windows, read: Callable[[int, int], Arrays]) -> None:
        self._windows = windows
        self._read = read

    def __getitem__(self, window: tuple[int, int]) -> Batch:
        idx, size = window
        return self._windows.tensors(idx, size, self._read(self._windows.starts[idx], size))


def on_workers(job: Job, read: Callable[[int, int], Arrays]) -> Iterator[Batch]:
    """A stock DataLoader over `read(start, size)`."""
    windows = Windows(job)
    plans = (list(zip(plan.idx.tolist(), plan.sizes.tolist())) for plan in windows.plans())
    return iter(DataLoader(_WindowReader(windows, read), batch_sampler=plans, num_workers=job.threads))


def into_buffers(job: Job, fill: Fill, *, processes: bool = False, state: bool = True) -> Iterator[Batch]:
    """Batches made as ours are: images go into reused buffers, and the state is gathered from RAM.

    Each thread fills whole batches. `processes` is for a library that holds a lock while it reads: the
    buffers are then shared memory, so no batch is copied between processes.
    """
    global _fill_slot
    windows = Windows(job)
    slots = range(job.threads + 1)
    in_ram = {name: np.array(job.array(name)) for name in STATE_FIELDS}
    buffers = [{name: _buffer(job, name, processes) for name in job.workload.images} for _ in slots]
    _fill_slot = lambda slot, plan: fill(buffers[slot], plan)  # noqa: E731
    torch.set_num_threads(1)  # as in a DataLoader's workers
    pool: Executor
    if processes:
        pool = ProcessPoolExecutor(job.threads, multiprocessing.get_context("fork"))
    else:
        pool = ThreadPoolExecutor(job.threads)
    with pool:
        started = (
            (slot, pool.submit(_work, slot, plan)) for slot, plan in zip(cycle(slots), windows.plans())
        )
        in_flight = deque(islice(started, len(slots)))
        while True:
            slot, filled = in_flight.popleft()
            plan = filled.result()
            batch = windows.images(plan, buffers[slot])
            if state:
                batch |= windows.state(plan, in_ram)
            yield batch
            in_flight.append(next(started))


def _work(slot: int, plan: Plan) -> Plan:
    return _fill_slot(slot, plan)


def _buffer(job: Job, field: str, shared: bool) -> np.ndarray:
    frames = job.array(field)
    shape = (job.batch_size, job.workload.observed(job.workload.max_size), *frames.shape[1:])
    buffer = np.empty(shape, frames.dtype)  # NumPy asks for huge pages
    if shared:
        buffer = np.ndarray(shape, frames.dtype, mmap.mmap(-1, buffer.nbytes))
    buffer.fill(0)  # so that no page is first touched while the clock runs
    return buffer
