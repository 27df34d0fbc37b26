"""The two ways in which baselines and peers work in parallel: DataLoader workers, and threads."""

from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import islice

from torch.utils.data import DataLoader, Dataset

from benchmarks.throughput.job import Job
from benchmarks.throughput.windows import Arrays, Batch, Plan, Windows


class _WindowReader(Dataset[Batch]):
    def __init__(self, windows: Windows, read: Callable[[int, int], Arrays]) -> None:
        self._windows, self._read = windows, read

    def __getitem__(self, window: tuple[int, int]) -> Batch:
        idx, size = window
        return self._windows.tensors(idx, size, self._read(self._windows.starts[idx], size))


def on_workers(job: Job, read: Callable[[int, int], Arrays]) -> Iterator[Batch]:
    """A stock DataLoader over `read(start, size)`."""
    windows = Windows(job)
    return iter(
        DataLoader(_WindowReader(windows, read), batch_sampler=windows.plans(), num_workers=job.threads)
    )


def on_threads(job: Job, plans: Iterator[Plan], make: Callable[[int, Plan], Batch]) -> Iterator[Batch]:
    """Each thread makes whole batches with `make(number, plan)`. At most `threads + 1` are in flight."""
    with ThreadPoolExecutor(job.threads) as pool:
        started = (pool.submit(make, number, plan) for number, plan in enumerate(plans))
        in_flight = deque(islice(started, job.threads + 1))
        while True:
            yield in_flight.popleft().result()
            in_flight.append(next(started))
