"""An epoch of CALVIN's windows: peak memory against the budget, and how evenly the batches come."""

import time
from pathlib import Path

import click
import numpy as np

from benchmarks import measuring
from benchmarks.measuring import in_fresh_process, peak_megabytes, report
from playshards import WindowLoader, WindowStream


def load(shards: Path, budget: int | None, step_ms: float) -> tuple[float, np.ndarray]:
    """The MB that loading adds to the peak, and the seconds from each batch to the next."""
    windows = measuring.design_windows(shards)
    before = peak_megabytes()
    moments = []
    stream = WindowStream(windows, "auto", decoded_bytes=budget) if budget else WindowStream(windows)
    for _ in WindowLoader(stream, batches_per_epoch=None if budget else 50):
        moments.append(time.perf_counter())
        time.sleep(step_ms / 1000)
    return peak_megabytes() - before, np.diff(moments)


@click.command(help=__doc__)
@measuring.data_option
@measuring.work_option
@measuring.frames_option
@click.option("--step-ms", type=click.FloatRange(0), default=0, help="How long the loop waits on each batch.")
def main(data: Path, work: Path, frames: int, step_ms: float) -> None:
    shards = measuring.design_shards(data, work, frames)
    budget = measuring.decoded_budget(measuring.design_windows(shards))
    plain, _ = in_fresh_process(load, shards, None, step_ms)
    added, steps = in_fresh_process(load, shards, budget, step_ms)
    report("decoded_bytes, MB", budget / 1e6)
    report("MB that the loader adds without decoded_bytes: the batches in flight", plain)
    report("peak memory / (budget + batches in flight)", added / (plain + budget / 1e6))
    report("median step, ms", 1e3 * (median := float(np.median(steps))))
    report("99th percentile of the steps / median", np.percentile(steps, 99) / median)
    report("slowest step / median", steps.max() / median)


if __name__ == "__main__":
    main()
