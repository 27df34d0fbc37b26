"""What the smaller benchmarks share: interleaved medians, peak memory, and a line per result."""

import multiprocessing
import statistics
import subprocess
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple, TypeVar
from zlib import crc32

import click
import numpy as np
import psutil

from benchmarks.datasets import DEMO_DATA, origin_of, repeated_dataset
from benchmarks.throughput.workloads import DATA_PER_BUDGET, WORKLOADS
from playshards import ShardError, WindowDataset, WindowLoader, convert

DESIGN = WORKLOADS["design"]
T = TypeVar("T")
# With fewer frames, a quarter of them is too little room for waves that mix well.
FRAMES_FOR_WAVES = 28_800
# Without waves, a frame is decoded for most of the 16 to 32 windows that hold it.
MOST_DECODES_IN_WAVES = 6

data_option = click.option(
    "--data",
    type=click.Path(exists=True, path_type=Path),
    default=DEMO_DATA,
    show_default=True,
    help="A CALVIN-layout folder or zip. `make demo` records the default.",
)
work_option = click.option("--work", type=Path, default="out/benchmarks", show_default=True)
frames_option = click.option(
    "--frames",
    type=click.IntRange(1),
    default=9600,
    show_default=True,
    help="The data is cut or repeated to this.",
)
frames_for_waves_option = click.option(
    "--frames",
    type=click.IntRange(1),
    default=FRAMES_FOR_WAVES,
    show_default=True,
    help="The data is cut or repeated to this.",
)
repeats_option = click.option("--repeats", type=click.IntRange(1), default=3, show_default=True)


def design_npz(data: Path, work: Path, frames: int = 3200) -> Path:
    try:
        return repeated_dataset(data, work / f"npz-{frames}", frames)
    except ShardError as error:
        raise click.ClickException(str(error)) from None


def design_shards(data: Path, work: Path, frames: int = 3200) -> Path:
    """Converted once for each origin, and then reused."""
    npz = design_npz(data, work, frames)
    shards = work / f"shards-{frames}-{origin_of(npz):08x}"
    if not (shards / "manifest.json").exists():
        convert(npz, shards, fields=DESIGN.fields, jobs=2)
    return shards


def shards_of(source: Path, work: Path) -> Path:
    """The first split of a source, converted into a folder of its own unless that is up to date."""
    dest = work / f"shards-{source.stem}-{crc32(bytes(source.resolve())):08x}"
    return Path(convert(source, dest, overwrite=True)[0].destination)


def design_windows(location: Path | str, **keywords: Any) -> WindowDataset:
    space = {"rgb_obs": DESIGN.rgb, "state_obs": ["robot_obs"], "actions": ["rel_actions"]}
    return WindowDataset(location, space, **keywords)


def decoded_budget(windows: WindowDataset) -> int:
    """A value for `decoded_bytes` that the frames of these windows outgrow several times."""
    split = windows.split
    groups = ("rgb_obs", "depth_obs", "state_obs", "actions")
    observed = {name for group in groups for name in windows.observation_space.get(group, ())}
    frames = int((np.diff(split.episodes) + 1).sum())
    return frames * sum(split.fields[name].frame_bytes for name in observed) // DATA_PER_BUDGET


def require_waves(loader: WindowLoader) -> float:
    """The decodes per frame of the latest pass over CALVIN's windows, which must have run in waves."""
    decodes = loader.explain().decodes_per_frame
    if decodes > MOST_DECODES_IN_WAVES:
        raise click.ClickException(
            f"Each frame was decoded {decodes:.1f} times, so the epoch had no waves. Raise --frames."
        )
    return decodes


def in_fresh_process(function: Callable[..., T], *arguments: object) -> T:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
        return fresh.submit(function, *arguments).result()


def medians(runs: Mapping[str, Callable[[], float]], repeats: int) -> dict[str, float]:
    """Each run in turn, again and again, so that a busy spell of the machine falls on all alike."""
    results = [{name: run() for name, run in runs.items()} for _ in range(repeats)]
    return {name: statistics.median(result[name] for result in results) for name in runs}


def windows_per_second(batches: Iterable[Mapping[str, Any]]) -> float:
    """Over a whole pass, from its start."""
    began = time.perf_counter()
    return sum(len(batch["actions"]) for batch in batches) / (time.perf_counter() - began)


def peak_megabytes(process: psutil.Process | None = None) -> float:
    """The kernel's high-water mark of resident memory."""
    status = Path(f"/proc/{(process or psutil.Process()).pid}/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) * 1024 / 1e6


class Usage(NamedTuple):
    seconds: float
    main_megabytes: float
    worker_megabytes: float  # of the largest child


def run_command(arguments: Sequence[object], sample_memory: bool = False) -> Usage:
    began = time.perf_counter()
    peaks = {}
    process = psutil.Popen(list(map(str, arguments)), stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    while sample_memory and process.poll() is None:
        with suppress(psutil.Error, OSError, IndexError):  # it has just ended
            for member in (process, *process.children()):
                peaks[member.pid] = peak_megabytes(member)
        time.sleep(0.02)
    if process.wait():
        raise click.ClickException(f"this command failed: {' '.join(map(str, arguments))}")
    return Usage(time.perf_counter() - began, peaks.pop(process.pid, 0), max(peaks.values(), default=0))


def report(what: str, value: float) -> None:
    decimals = 2 if value < 100 else 0
    click.echo(f"{what:<76} {value:>10,.{decimals}f}")
