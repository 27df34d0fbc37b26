"""One rank's steady-state rate, by the same method for every loader.

The consumer never pauses, so no stock of prefetched batches builds up. Workers deliver in bursts, so the
clock is read only after whole *rounds* of one batch per worker. The first round and a warm-up are left out.
Decoded waves do their work unevenly, so for them a round is a whole epoch, with its first wave.
A loader with a frame cache has filled it before it is timed.
"""

import math
from collections.abc import Callable, Iterator
from time import perf_counter
from typing import Any

import psutil

from benchmarks.throughput.job import Job
from benchmarks.throughput.loaders import LOADERS, uses_frame_cache
from benchmarks.throughput.windows import Batch, Windows

WARM_UP_SHARE = 0.5  # of the timed seconds
FEWEST_ROUNDS = 2
_TOUCHES = 4  # how often the warm-up reads a frame on average, where it is shorter than an epoch


def process_tree(process: psutil.Process) -> list[psutil.Process]:
    return [process, *process.children(recursive=True)]


def time_batches(job: Job, all_warm: Callable[[], bool], report: Callable[[dict[str, Any]], None]) -> None:
    """Never returns: after reporting it keeps loading, so that slower ranks still have their competition."""
    module = LOADERS[job.loader].module
    per_round = job.threads
    fewest = FEWEST_ROUNDS
    if job.loader.startswith("auto"):
        per_round = _epoch_batches(job)
        fewest = 1
    opened = perf_counter()
    batches: Iterator[Batch] = module.batches(job)
    next(batches)
    first = perf_counter()

    def take(count: int) -> int:
        return sum(len(next(batches)["idx"]) for _ in range(count))

    take(job.threads - 1)
    if job.loader == "auto":
        take(per_round)
    elif job.loader == "auto-default":  # its third epoch copies the frames into its own memory
        take(3 * per_round)
    elif uses_frame_cache(job.loader):  # an epoch of these is slow, and a part of one touches every frame
        share = min(1, _TOUCHES / job.workload.observed(job.workload.min_size))
        take(math.ceil(share * _epoch_batches(job)))
    while perf_counter() < first + WARM_UP_SHARE * job.seconds or not all_warm():
        take(job.threads)

    began = ended = perf_counter()  # before reading the counters, since workers get ahead meanwhile
    before = _counters()
    windows = 0
    rounds = 0
    while rounds < fewest or ended < began + job.seconds:
        windows += take(per_round)
        rounds += 1
        ended = perf_counter()
    used = {name: value - before[name] for name, value in _counters().items()}
    report({"windows": windows, "seconds": ended - began, "first_batch_seconds": first - opened, **used})
    while True:
        next(batches)


def _epoch_batches(job: Job) -> int:
    return math.ceil(len(Windows(job)) / job.ranks / job.batch_size)


def _counters() -> dict[str, float]:
    tree = process_tree(psutil.Process())
    return {
        "cpu_seconds": sum(sum(process.cpu_times()[:4]) for process in tree),
        "disk_bytes": sum(process.io_counters().read_bytes for process in tree),
    }
