"""An epoch of CALVIN's windows in waves: peak memory against the budget, and how evenly the batches come."""

import time
from pathlib import Path
from typing import NamedTuple

import click
import numpy as np

from benchmarks import measuring
from benchmarks.measuring import in_fresh_process, peak_megabytes, report
from playshards import WindowLoader


class Epoch(NamedTuple):
    added_megabytes: float  # to the peak
    step_seconds: np.ndarray  # from each batch to the next
    decodes_per_frame: float


def step_seconds(loader: WindowLoader, step_ms: float) -> np.ndarray:
    moments = []
    for _ in loader:
        moments.append(time.perf_counter())
        time.sleep(step_ms / 1000)
    return np.diff(moments)


def megabytes_in_flight(shards: Path, step_ms: float) -> float:
    """What loading adds to the peak when there is next to no room for decoded frames."""
    windows = measuring.design_windows(shards)
    before = peak_megabytes()
    step_seconds(
        WindowLoader(
            windows, shuffle="global", decoded_bytes="1MiB", frame_cache_bytes=0, batches_per_epoch=50
        ),
        step_ms,
    )
    return peak_megabytes() - before


def epoch_in_waves(shards: Path, budget: int, step_ms: float) -> Epoch:
    windows = measuring.design_windows(shards)
    before = peak_megabytes()
    loader = WindowLoader(windows, decoded_bytes=budget, frame_cache_bytes=0)
    steps = step_seconds(loader, step_ms)
    return Epoch(peak_megabytes() - before, steps, measuring.require_waves(loader))


def report_steps(seconds: np.ndarray) -> None:
    median = float(np.median(seconds))
    report("median step, ms", 1e3 * median)
    report("99th percentile of the steps / median", np.percentile(seconds, 99) / median)
    report("slowest step / median", seconds.max() / median)


@click.command(help=__doc__)
@measuring.data_option
@measuring.work_option
@measuring.frames_for_waves_option
@click.option("--step-ms", type=click.FloatRange(0), default=0, help="How long the loop waits on each batch.")
def main(data: Path, work: Path, frames: int, step_ms: float) -> None:
    shards = measuring.design_shards(data, work, frames)
    budget = measuring.decoded_budget(measuring.design_windows(shards))
    epoch = in_fresh_process(epoch_in_waves, shards, budget, step_ms)
    in_flight = in_fresh_process(megabytes_in_flight, shards, step_ms)
    report("decoded_bytes, MB", budget / 1e6)
    report("decodes per frame", epoch.decodes_per_frame)
    report("MB of the batches in flight", in_flight)
    report("peak memory / (budget + batches in flight)", epoch.added_megabytes / (in_flight + budget / 1e6))
    report_steps(epoch.step_seconds)


if __name__ == "__main__":
    main()
