"""An epoch of decoded waves: peak memory against the budget, and the steps at each change of wave."""

import time
from pathlib import Path

import click
import numpy as np

from benchmarks import measuring
from benchmarks.measuring import in_fresh_process, peak_megabytes, report
from playshards import WindowLoader, WindowStream

BATCH_SIZE = 32
PREFETCH = 3


def load(shards: Path, budget: int | None, step_ms: float) -> tuple[float, np.ndarray]:
    """The MB that loading adds to the peak, and the seconds from each batch to the next."""
    windows = measuring.design_windows(shards)
    before, moments = peak_megabytes(), []
    stream = WindowStream(windows, "streaming", decoded_bytes=budget) if budget else WindowStream(windows)
    for _ in WindowLoader(stream, BATCH_SIZE, prefetch=PREFETCH, batches_per_epoch=None if budget else 50):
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
    windows = measuring.design_windows(shards)
    budget = measuring.decoded_budget(windows)
    plain, _ = in_fresh_process(load, shards, None, step_ms)
    added, steps = in_fresh_process(load, shards, budget, step_ms)
    report("decoded_bytes, MB", budget / 1e6)
    report("MB that the loader adds without decoded_bytes: batches, mostly", plain)
    report("MB that it adds with them", added)
    report("the same / decoded_bytes", added * 1e6 / budget)
    report("the difference / decoded_bytes", (added - plain) * 1e6 / budget)

    # A change reaches the loop from when its first batch is begun until the batches in flight have come.
    stream = WindowStream(windows, "streaming", decoded_bytes=budget)
    changes = measuring.itinerary(stream).share.waves[1:] // BATCH_SIZE
    near = np.abs(np.arange(1, len(steps) + 1) - changes[:, None]) <= PREFETCH
    median = float(np.median(steps))
    slowest = (near * steps).max(axis=1) / median
    report("median step, ms", 1e3 * median)
    report("changes of wave", len(changes))
    report("slowest step at a change of wave / median: typical", float(np.median(slowest)))
    report("slowest step at a change of wave / median: worst", slowest.max())
    report("slowest step elsewhere / median", steps[~near.any(axis=0)].max(initial=0) / median)


if __name__ == "__main__":
    main()
