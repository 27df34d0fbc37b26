"""Runs each job in fresh processes, forked from a runner that has done nothing but import.

That spares every run the seconds that importing torch takes. While a job runs, the runner samples memory and
keeps a cold cache cold.
"""

import multiprocessing
import os
import signal
import tempfile
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from dataclasses import replace
from multiprocessing.connection import Connection, wait
from typing import Any

import click
import psutil
import torch

from benchmarks.throughput import page_cache
from benchmarks.throughput.checking import check
from benchmarks.throughput.job import Job
from benchmarks.throughput.loaders import LOADERS, shards  # noqa: F401  (imported before any fork)
from benchmarks.throughput.timing import process_tree, time_batches

MEMORY_INTERVAL = 0.5  # seconds; reading PSS walks the page tables, so doing it often would slow the run
_FORK = multiprocessing.get_context("fork")
Run = Callable[[Job], dict[str, Any]]


@contextmanager
def open_runner() -> Iterator[Run]:
    """A function that does a job and returns its result."""

    def run(job: Job) -> dict[str, Any]:
        result = runner.submit(_run, job).result()
        if "error" in result:
            raise click.ClickException(
                f"could not {job.action} {job.loader} on {job.workload_name}: {result['error']}"
            )
        return result

    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as runner:
        yield run


def _run(job: Job) -> dict[str, Any]:
    files = job.files if job.action == "time" else []
    if job.cold:
        page_cache.evict(files, flush=True)
    else:
        page_cache.warm(files)
    warm_ranks = _FORK.RawArray("b", job.ranks)
    with ExitStack() as stack:
        scratch = stack.enter_context(tempfile.TemporaryDirectory())
        ranks = dict(
            stack.enter_context(_forked(replace(job, rank=rank), warm_ranks, scratch))
            for rank in range(job.ranks)
        )
        results: list[dict[str, Any]] = []
        waiting = list(ranks)
        peak = 0
        with page_cache.kept_cold(files) if job.cold else nullcontext():
            while waiting:
                for pipe in wait(waiting, MEMORY_INTERVAL):
                    assert isinstance(pipe, Connection)
                    waiting.remove(pipe)
                    results.append(pipe.recv())
                    if "error" in results[-1]:
                        return results[-1]
                if any(ranks[pipe].status() == psutil.STATUS_ZOMBIE for pipe in waiting):
                    return {"error": "its process died, perhaps for lack of memory"}
                if job.action == "time":
                    peak = max(peak, sum(_pss(p) for rank in ranks.values() for p in process_tree(rank)))
    if job.action != "time":
        return results[0]
    windows = sum(result["windows"] for result in results)
    return {
        "windows_per_second": sum(result["windows"] / result["seconds"] for result in results),
        "cpu_seconds_per_window": sum(result["cpu_seconds"] for result in results) / windows,
        "disk_bytes_per_window": sum(result["disk_bytes"] for result in results) / windows,
        "first_batch_seconds": max(result["first_batch_seconds"] for result in results),
        "peak_pss_bytes": peak,
        "windows": windows,
    }


def _pss(process: psutil.Process) -> int:
    with suppress(psutil.NoSuchProcess):
        return process.memory_full_info().pss
    return 0


@contextmanager
def _forked(job: Job, warm_ranks: Any, scratch: str) -> Iterator[tuple[Connection, psutil.Process]]:
    """A rank in its own process group, which is killed at the end: prefetching workers are slow to stop."""
    receiver, sender = _FORK.Pipe(duplex=False)
    child = _FORK.Process(target=_rank, args=(job, warm_ranks, scratch, sender))
    child.start()
    process = psutil.Process(child.pid)
    os.setpgid(process.pid, process.pid)
    try:
        yield receiver, process
    finally:
        tree = process_tree(process)
        os.killpg(process.pid, signal.SIGKILL)
        for member in tree:  # the next run must not start while this one's memory is being freed
            with suppress(psutil.NoSuchProcess):
                while member.status() != psutil.STATUS_ZOMBIE:
                    time.sleep(0.005)
        child.join()


def _rank(job: Job, warm_ranks: Any, scratch: str, sender: Connection) -> None:
    def all_warm() -> bool:
        warm_ranks[job.rank] = 1
        return all(warm_ranks)

    threading.Thread(target=_end_with_runner, daemon=True).start()
    tempfile.tempdir = scratch
    os.environ["TMPDIR"] = scratch  # each run begins with an empty frame cache
    torch.manual_seed(job.seed * job.ranks + job.rank)
    torch.set_num_threads(job.threads)
    try:
        if job.action == "prepare":
            sender.send({"bytes": LOADERS[job.loader].module.prepare(job)})
        elif job.action == "check":
            sender.send(check(job))
        else:
            # Libraries have thread pools of their own, so only affinity gives every loader the same cores.
            cores = sorted(os.sched_getaffinity(0))
            os.sched_setaffinity(0, cores[job.rank * job.threads :][: job.threads])
            time_batches(job, all_warm, sender.send)
    except Exception as error:
        traceback.print_exc()
        sender.send({"error": f"{type(error).__name__}: {error}"})
    signal.pause()


def _end_with_runner() -> None:
    """A signal that ends the runner does not reach this process group, which would load for ever."""
    runner = multiprocessing.parent_process()
    assert runner
    runner.join()
    os.killpg(os.getpid(), signal.SIGKILL)
