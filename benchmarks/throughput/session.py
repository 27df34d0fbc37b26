"""The whole measurement: prepare the data, check every loader, then time them in turns."""

import json
import platform
import random
import statistics
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, replace
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import click
import numpy as np
from tqdm import tqdm

from benchmarks.datasets import origin_of, repeated_dataset
from benchmarks.throughput.job import Job
from benchmarks.throughput.loaders import LOADERS
from benchmarks.throughput.matrix import Cell
from benchmarks.throughput.page_cache import evict
from benchmarks.throughput.runner import Run
from benchmarks.throughput.workloads import WORKLOADS, Workload
from playshards.shard_tools.format.annotations import DEFAULT_SET, SENTENCES_FILE
from playshards.shard_tools.format.manifest import checksum_of
from playshards.shard_tools.limits import available_cores

CHECK_BATCH_SIZE = 2
_DISTRIBUTIONS = {"lance": "pylance"}


@dataclass(frozen=True)
class Settings:
    data: Path
    work: Path
    frames: int
    batch_size: int
    repeats: int
    seconds: float


def measure(cells: Sequence[Cell], settings: Settings, run: Run) -> dict[str, Any]:
    """The result is what is saved as JSON."""
    jobs, skipped = _plan(cells, settings)
    cells = [cell for cell in cells if (cell.workload, cell.loader) in jobs]
    if not cells:
        raise click.ClickException("\n".join(["nothing to run with these choices", *skipped]))

    sizes = {}
    checks = []
    for key, job in tqdm(jobs.items(), "prepare"):
        if LOADERS[job.loader].role == "peer":
            _prepared(replace(job, loader="copy", store_folder=job.arrays_folder), run)
        sizes[key] = _prepared(job, run)
    for job in tqdm(jobs.values(), "check"):
        threads = min(2, available_cores())
        result = run(replace(job, batch_size=CHECK_BATCH_SIZE, threads=threads))
        if "fault" in result:
            raise click.ClickException(
                f"{job.loader} returns wrong windows on {job.workload_name}: {result['fault']}. "
                f"Its data is in {job.store}"
            )
        checks.append({"workload": job.workload_name, "loader": job.loader, **result})

    runs: dict[Cell, list[dict[str, Any]]] = {cell: [] for cell in cells}
    for repeat, cell in tqdm(_turns(cells, settings.repeats), "time"):
        condition = cell.condition
        job = replace(
            jobs[cell.workload, cell.loader],
            action="time",
            seconds=settings.seconds,
            seed=repeat,
            threads=condition.threads,
            ranks=condition.ranks,
            cold=condition.cold,
        )
        runs[cell].append(run(job))

    modules = {"torch", "numpy", *(module for _, loader in jobs for module in LOADERS[loader].needs)}
    return {
        "data": settings.data.name,
        **{name: getattr(settings, name) for name in ("frames", "batch_size", "repeats", "seconds")},
        "machine": {"cpu": _cpu_name(), "cores": available_cores(), "python": platform.python_version()},
        "versions": {module: version(_DISTRIBUTIONS.get(module, module)) for module in modules},
        "skipped": skipped,
        "checks": checks,
        "cells": [
            {
                "workload": cell.workload,
                "condition": str(cell.condition),
                "loader": cell.loader,
                "bytes_on_disk": sizes[cell.workload, cell.loader],
                "median": {name: statistics.median(one[name] for one in done) for name in done[0]},
                "runs": done,
            }
            for cell, done in runs.items()
        ],
    }


def _plan(cells: Sequence[Cell], settings: Settings) -> tuple[dict[tuple[str, str], Job], list[str]]:
    """A job for each workload and loader that can run here, and why the others cannot."""
    datasets = {
        noise: repeated_dataset(
            settings.data,
            settings.work / f"{'noisy' if noise else 'npz'}-{settings.frames}",
            settings.frames,
            noise,
        )
        for noise in {WORKLOADS[cell.workload].noise for cell in cells}
    }
    jobs = {}
    skipped = []
    for name, loader in dict.fromkeys((cell.workload, cell.loader) for cell in cells):
        npz = datasets[WORKLOADS[name].noise]
        if missing := [_DISTRIBUTIONS.get(m, m) for m in LOADERS[loader].needs if not find_spec(m)]:
            skipped.append(f"{loader}: needs {' and '.join(missing)}, not installed")
        elif lack := _lack(WORKLOADS[name], npz):
            skipped.append(f"{name}: the data has no {lack}")
        else:
            store, arrays = (settings.work / "stores" / _store_name(name, of, npz) for of in (loader, "copy"))
            jobs[name, loader] = Job(
                "check", loader, name, str(npz), str(store), settings.batch_size, str(arrays)
            )
    return jobs, list(dict.fromkeys(skipped))


def _lack(workload: Workload, npz: Path) -> str | None:
    with np.load(npz / "episode_0000000.npz") as frame:
        if absent := [name for name in workload.fields if name not in frame]:
            return " and no ".join(absent)
    spans = np.load(npz / "ep_start_end_ids.npy")
    if workload.language:
        if not (path := npz / DEFAULT_SET / SENTENCES_FILE).exists():
            return f"{DEFAULT_SET} within these frames"
        spans = np.array(np.load(path, allow_pickle=True).item()["info"]["indx"])
    return None if np.diff(spans).max() >= workload.min_size else f"range of over {workload.min_size} frames"


def _store_name(workload: str, loader: str, npz: Path) -> str:
    """It changes with the data."""
    store = LOADERS[loader].store
    made_from = [origin_of(npz), WORKLOADS[workload].fields]
    if store == "tars":  # whose samples are windows
        made_from.append(workload)
    return f"{store}-{checksum_of(made_from):08x}"


def _prepared(job: Job, run: Run) -> int:
    """Make the job's store unless it is there, and return its bytes on disk."""
    if not job.store.exists():
        job.store.parent.mkdir(exist_ok=True)
        with tempfile.TemporaryDirectory(dir=job.store.parent) as scratch:
            draft = Path(scratch, "store")
            draft.mkdir()
            size = run(replace(job, action="prepare", store_folder=str(draft)))
            (draft / "size.json").write_text(json.dumps(size))
            # Flushed now, so that nothing is being written while timing.
            evict([path for path in draft.rglob("*") if path.is_file()], flush=True)
            draft.rename(job.store)
    return json.loads((job.store / "size.json").read_text())["bytes"]


def _turns(cells: Sequence[Cell], repeats: int) -> list[tuple[int, Cell]]:
    """Loaders that are compared run next to each other, in another order in every repeat."""
    groups = list(dict.fromkeys(cell[:2] for cell in cells))
    turns = []
    for repeat in range(repeats):
        shuffled = random.Random(repeat).sample(list(cells), len(cells))
        turns += [(repeat, cell) for cell in sorted(shuffled, key=lambda cell: groups.index(cell[:2]))]
    return turns


def _cpu_name() -> str:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return next(names, platform.machine())
