"""A mixture's rate against one dataset's, and the time to open a mixture of many parts."""

import tempfile
import time
from functools import partial
from pathlib import Path
from typing import Any

import click

from benchmarks import measuring
from benchmarks.measuring import design_windows, medians, report
from playshards import Mixture, WindowLoader, WindowStream

WEIGHTS = {"a": 3, "b": 2, "c": 1}


def seconds_to_first_batch(folders: list[Path], order: dict[str, Any]) -> float:
    began = time.perf_counter()
    mixture = Mixture({folder.name: design_windows(folder) for folder in folders})
    batches = iter(WindowLoader(WindowStream(mixture, **order)))
    next(batches)
    return time.perf_counter() - began


@click.command(help=__doc__)
@measuring.data_option
@measuring.work_option
@measuring.frames_option
@measuring.repeats_option
@click.option("--parts", type=click.IntRange(1), default=50, show_default=True, help="How many to open.")
def main(data: Path, work: Path, frames: int, repeats: int, parts: int) -> None:
    shards = measuring.design_shards(data, work, frames)
    one = design_windows(shards)
    mixture = Mixture({name: design_windows(shards) for name in WEIGHTS}, weights=WEIGHTS)
    budget = measuring.decoded_budget(one)
    orders: dict[str, dict[str, Any]] = {
        "global": {"shuffle": "global"},
        "auto": {"shuffle": "auto", "decoded_bytes": budget},
    }
    for name, order in orders.items():
        streams = {"one": WindowStream(one, **order), "mixture": WindowStream(mixture, **order)}
        loaders = {what: WindowLoader(it, batches_per_epoch=len(one) // 32) for what, it in streams.items()}
        rates = medians(
            {what: partial(measuring.windows_per_second, it) for what, it in loaders.items()}, repeats
        )
        report(f"{name}: one dataset, windows/s", rates["one"])
        report(f"{name}: a mixture of three / one dataset", rates["mixture"] / rates["one"])

    with tempfile.TemporaryDirectory() as scratch:
        folders = [Path(scratch, f"part-{number}") for number in range(parts)]
        for folder in folders:
            folder.symlink_to(shards.resolve())
        orders["auto"]["decoded_bytes"] = parts * budget // 4
        opening = {name: partial(seconds_to_first_batch, folders, order) for name, order in orders.items()}
        for name, seconds in medians(opening, repeats).items():
            report(f"{name}: seconds to open {parts} parts and get a batch", seconds)


if __name__ == "__main__":
    main()
