"""How soon a rank of 64 has its first batch of a very large mixture, and in how much memory.

Each part's index repeats one real episode under new frame ids, so its batches can be read.
"""

import tempfile
import time
from functools import partial
from pathlib import Path

import click
import numpy as np

from benchmarks.measuring import in_fresh_process, medians, peak_megabytes, repeats_option, report
from benchmarks.scale import plan_of
from playshards import Mixture, ShardWriter, Split, WindowDataset, WindowLoader
from playshards.shard_tools import ranges
from playshards.shard_tools.format.contents import Contents, ShardRecord
from playshards.shard_tools.format.tables import Files

EPISODE_FRAMES = 256
SAMPLE = {"rgb_obs": [0], "state_obs": [0], "actions": range(10)}
RUNS = {"a thousand steps": 1000, "a million steps": 1_000_000, "an epoch": None}


def write_part(folder: Path, frames: int) -> None:
    random = np.random.default_rng(0)
    pictures = np.zeros((EPISODE_FRAMES, 96, 96, 3), np.uint8)
    pictures += np.arange(EPISODE_FRAMES, dtype=np.uint8)[:, None, None, None]
    vectors = random.random((EPISODE_FRAMES, 7), np.float32)
    with ShardWriter(folder) as writer:
        writer.add_episode({"image": pictures, "state": vectors, "action": vectors})

    split = Split(folder)
    copies = frames // EPISODE_FRAMES
    episodes = ranges.end_to_end([EPISODE_FRAMES] * copies)
    chunks = []
    for name in split.fields:
        columns = split.index_columns(name)
        dtype = [(key, column.dtype) for key, column in columns.items()]
        chunks.append(np.tile(np.rec.fromarrays(list(columns.values()), dtype), copies))
    contents = Contents(split.manifest.fields)
    contents.add(ShardRecord(split.manifest.shards[0], episodes, chunks, split.moments))
    files: Files = {}
    kept = ("split", "profile", "language_only", "scenes", "annotations", "side_files", "left_out")
    manifest = contents.manifest(files, episodes, **{key: getattr(split.manifest, key) for key in kept})
    for file, content in files.items():
        (folder / file.name).write_bytes(content)
    (folder / "manifest.json").write_bytes(manifest.to_bytes())


def open_mixture(folder: Path, parts: int) -> Mixture:
    datasets = {f"part {number}": WindowDataset(folder, offsets=SAMPLE) for number in range(parts)}
    return Mixture(datasets, {name: 1 + number % 5 for number, name in enumerate(datasets)})


def seconds_to_first_batch(folder: Path, parts: int, batches: int | None) -> float:
    began = time.perf_counter()
    next(
        iter(WindowLoader(open_mixture(folder, parts), 32, rank=5, world_size=64, batches_per_epoch=batches))
    )
    return time.perf_counter() - began


def megabytes(folder: Path, parts: int) -> tuple[float, float]:
    """What the open datasets add to the imports, and what the plan of a whole epoch adds to that."""
    imports = peak_megabytes()
    mixture = open_mixture(folder, parts)
    opened = peak_megabytes()
    plan_of(WindowLoader(mixture, 32, rank=5, world_size=64))
    return opened - imports, peak_megabytes() - opened


@click.command(help=__doc__)
@click.option("--windows", type=click.IntRange(1), default=240_000_000, show_default=True)
@click.option("--parts", type=click.IntRange(1), default=50, show_default=True)
@repeats_option
def main(windows: int, parts: int, repeats: int) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch, "training")
        write_part(folder, windows // parts)
        runs = {
            name: partial(in_fresh_process, seconds_to_first_batch, folder, parts, n)
            for name, n in RUNS.items()
        }
        for name, seconds in medians(runs, repeats).items():
            report(f"{name}: seconds from opening the datasets to the first batch", seconds)
        datasets, plan = in_fresh_process(megabytes, folder, parts)
    report("MB for the datasets and their indexes", datasets)
    report("MB more for the plan of an epoch", plan)


if __name__ == "__main__":
    main()
