"""The time and memory that fitting normalisers takes, and the error of sampled quantiles."""

import tempfile
import time
from dataclasses import replace
from pathlib import Path
from typing import Any

import click
import numpy as np

from benchmarks.indexes import publish_index
from benchmarks.measuring import in_fresh_process, peak_megabytes, report, work_option
from playshards import ShardWriter, Split, WindowDataset
from playshards.shard_tools.format.contents import Contents, ShardRecord
from playshards.shard_tools.format.manifest import shard_name
from playshards.shard_tools.storage.destination import Destination
from playshards.shard_tools.writing.ownership import Ownership
from playshards.transforms import (
    Compose,
    NormalizeMinMax,
    NormalizeQuantiles,
    NormalizeVector,
    RelativeToState,
)

STEPS = 50
COLUMNS = 14
EPISODE = 2000
CHUNKS: dict[str, Any] = {"offsets": {"state_obs": [0], "actions": range(STEPS)}}
SHAPES = {"windows of 16 to 32": {}, f"chunks of {STEPS}": CHUNKS}


def recorded(work: Path, frames: int) -> Path:
    """Two arms that wander, each episode at its own speed. It is written once, and then reused."""
    folder = work / f"fitting-{frames}"
    done = 0
    if (folder / "manifest.json").exists():
        done = len(Split(folder).episodes)
    with ShardWriter(folder) as writer:
        for number in range(done, max(1, frames // EPISODE)):
            random = np.random.default_rng(number)
            speed = random.uniform(0.002, 0.02)
            path = random.normal(0, speed, (EPISODE + 1, COLUMNS)).cumsum(0).astype("f4")
            writer.add_episode({"state": path[:-1], "action": path[1:]})
    return folder


def repeated(source: Path, dest: Path, times: int) -> Path:
    """The same episodes again and again, as links to the tars, since writing them would take many minutes."""
    split = Split(source)
    contents = Contents(split.manifest.fields)
    frames = int(split.clips.first_rows[-1])
    indexes = []
    for name in split.fields:
        columns = split.index_columns(name)
        rows = np.rec.fromarrays(list(columns.values()), [(key, own.dtype) for key, own in columns.items()])
        starts = split.reader(name).starts_within(np.array([[0, frames - 1]]))
        indexes.append((rows, split.clips.shards[split.clips.holding(starts)]))
    ownership = Ownership(Destination(dest))
    for turn in range(times):
        for number, shard in enumerate(split.manifest.shards):
            link = replace(shard, name=shard_name(len(contents.shards)))
            (dest / link.name).hardlink_to(source / shard.name)
            clips = split.clips.ranges[split.clips.shards == number] + turn * frames
            chunks = [rows[shards == number] for rows, shards in indexes]
            contents.add(ShardRecord(link, clips, chunks, split.moments))
    episodes = np.concatenate([split.episodes + turn * frames for turn in range(times)])
    publish_index(ownership, contents, episodes, "training")
    return dest


def seconds_to_open(folder: Path, kind: type, keywords: dict[str, Any]) -> float:
    """With a normaliser that has no arguments for the state, and one for the actions."""
    began = time.perf_counter()
    WindowDataset(folder, transforms={"state_obs": kind(), "actions": kind()}, **keywords)
    return time.perf_counter() - began


def fit(folder: Path, per_step: bool) -> tuple[float, float, np.ndarray]:
    """Seconds and megabytes for opening a dataset of relative chunks, and the quantiles."""
    steps = Compose([RelativeToState(range(COLUMNS - 2)), NormalizeQuantiles(per_step=per_step)])
    megabytes_before = peak_megabytes()
    began = time.perf_counter()
    dataset = WindowDataset(folder, transforms={"actions": steps}, **CHUNKS)
    seconds = time.perf_counter() - began
    fitted = dataset.transforms["actions"].transforms[1]
    return seconds, peak_megabytes() - megabytes_before, np.array([fitted.q01, fitted.q99])


def rank_error(folder: Path, quantiles: np.ndarray) -> float:
    """The worst error of any column and step, by counting the values below it in every chunk."""
    split = Split(folder)
    per_step = quantiles.ndim == 3
    if not per_step:
        quantiles = np.repeat(quantiles[:, None], STEPS, axis=1)
    below = np.zeros(quantiles.shape)
    for first, last in split.episodes:
        state = split.read("state", np.arange(first, last + 1)).T.copy()
        action = split.read("action", np.arange(first, last + 1)).T.copy()
        state[-2:] = 0
        for step in range(STEPS):
            relative = action[:, step:] - state[:, : EPISODE - step]
            below[:, step] += (relative < quantiles[:, step, :, None]).sum(axis=2)
    counts = len(split.episodes) * (EPISODE - np.arange(STEPS))[:, None]
    if per_step:
        ranks = below / counts
    else:
        ranks = below.sum(axis=1, keepdims=True) / counts.sum()
    return float(np.abs(ranks - np.array([0.01, 0.99])[:, None, None]).max())


@click.command(help=__doc__)
@work_option
@click.option("--frames", type=click.IntRange(1), default=10**6, show_default=True)
def main(work: Path, frames: int) -> None:
    source = recorded(work, frames)
    for shape, keywords in SHAPES.items():
        for kind in (NormalizeVector, NormalizeMinMax, NormalizeQuantiles):
            seconds = in_fresh_process(seconds_to_open, source, kind, keywords)
            report(f"{frames:,} frames, {shape}, {kind.__name__}(): seconds", seconds)

    with tempfile.TemporaryDirectory(dir=work) as links:
        for times, folder in ((1, source), (10, repeated(source, Path(links), 10))):
            for per_step, steps in ((False, "all steps"), (True, "per step")):
                seconds, megabytes, quantiles = in_fresh_process(fit, folder, per_step)
                label = f"{times * frames:,} frames, relative chunks, {steps}"
                report(f"{label}: seconds", seconds)
                report(f"{label}: MB", megabytes)
                report(f"{label}: worst error in rank, %", 100 * rank_error(source, quantiles))


if __name__ == "__main__":
    main()
