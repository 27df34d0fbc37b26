"""A mixture's rate against the one that its parts' own rates predict, and the time to open many parts."""

import tempfile
import time
from functools import partial
from pathlib import Path

import click

from benchmarks import measuring
from benchmarks.measuring import design_windows, medians, report
from playshards import Mixture, WindowDataset, WindowLoader

WEIGHTS = {"a": 3, "b": 2, "c": 1}
BATCH_SIZE = 32
BUDGET_FRAMES = 4096  # room for two waves that mix well, of windows of 32 frames


def three_parts(shards: Path) -> dict[str, WindowDataset]:
    """Three datasets, of which the last lacks a camera."""
    whole = design_windows(shards)
    space = dict(whole.observation_space)
    space["rgb_obs"] = space["rgb_obs"][:1]
    return {"a": whole, "b": design_windows(shards), "c": WindowDataset(shards, space)}


def loader_in_waves(data: WindowDataset | Mixture, budget: int) -> WindowLoader:
    """A loader that decodes every wave anew, as it must when the data outgrows the memory."""
    loader = WindowLoader(data, BATCH_SIZE, decoded_bytes=budget, frame_cache_bytes=0)
    order = loader.planner.order()
    if not all(order.wave_bytes(part) for part in range(len(loader.planner.datasets))):
        raise click.ClickException(
            f"the plan has no waves, which are to be measured: give --frames well above {BUDGET_FRAMES}"
        )
    return loader


def seconds_to_first_batch(folders: list[Path], budget: int) -> float:
    began = time.perf_counter()
    mixture = Mixture({folder.name: design_windows(folder) for folder in folders})
    next(iter(WindowLoader(mixture, BATCH_SIZE, decoded_bytes=budget)))
    return time.perf_counter() - began


@click.command(help=__doc__)
@measuring.data_option
@measuring.work_option
@measuring.frames_option
@measuring.repeats_option
@click.option("--parts", type=click.IntRange(1), default=50, show_default=True, help="How many to open.")
def main(data: Path, work: Path, frames: int, repeats: int, parts: int) -> None:
    shards = measuring.design_shards(data, work, frames)
    datasets = three_parts(shards)
    mixture = Mixture(datasets, WEIGHTS)
    budget = BUDGET_FRAMES * sum(field.frame_bytes for field in datasets["a"].stored_frames.fields.values())
    loaders = {name: loader_in_waves(dataset, budget) for name, dataset in datasets.items()}
    loaders["mixture"] = loader_in_waves(mixture, budget)

    passes = {name: partial(measuring.windows_per_second, loader) for name, loader in loaders.items()}
    rates = medians(passes, repeats)
    predicted = 1 / sum(share / rates[name] for name, share in mixture.weights.items())
    report("the rate that the three parts predict, windows/s", predicted)
    report("the mixture's rate, windows/s", rates["mixture"])
    report("the mixture's rate / the predicted one", rates["mixture"] / predicted)

    with tempfile.TemporaryDirectory() as scratch:
        folders = [Path(scratch, f"part-{number}") for number in range(parts)]
        for folder in folders:
            folder.symlink_to(shards.resolve())
        opening = partial(seconds_to_first_batch, folders, budget)
        report(f"seconds to open {parts} parts and get a batch", medians({"": opening}, repeats)[""])


if __name__ == "__main__":
    main()
