"""Time, memory and error of `fit="windows"` on relative chunks: `python -m benchmarks.fitting`."""

import tempfile
import time
from dataclasses import replace
from pathlib import Path
from typing import Any

import click
import numpy as np

from benchmarks.measuring import in_fresh_process, peak_megabytes, report, work_option
from playshards import ShardWriter, Split, WindowDataset
from playshards.shard_tools.format.contents import Contents, ShardRecord
from playshards.shard_tools.format.manifest import shard_name
from playshards.shard_tools.format.tables import Files
from playshards.shard_tools.storage.destination import Destination
from playshards.shard_tools.writing.ownership import Ownership
from playshards.shard_tools.writing.publishing import publish
from playshards.transforms import Compose, NormalizeQuantiles, RelativeToState

STEPS, COLUMNS, EPISODE = 50, 14, 2000


def recorded(work: Path, frames: int) -> Path:
    """Two arms that wander, each episode at its own speed. It is written once, and then reused."""
    folder = work / f"fitting-{frames}"
    done = len(Split(folder).episodes) if (folder / "manifest.json").exists() else 0
    with ShardWriter(folder) as writer:
        for number in range(done, max(1, frames // EPISODE)):
            random = np.random.default_rng(number)
            path = (
                random.normal(0, random.uniform(0.002, 0.02), (EPISODE + 1, COLUMNS)).cumsum(0).astype("f4")
            )
            writer.add_episode({"state": path[:-1], "action": path[1:]})
    return folder


def repeated(source: Path, dest: Path, times: int) -> Path:
    """The same episodes again and again, as links to the tars, since writing them would take many minutes."""
    split, files = Split(source), Files()
    contents, frames = Contents(split.manifest.fields), int(split.clips.first_rows[-1])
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
    manifest = contents.manifest(
        files,
        episodes,
        split="training",
        profile="fast",
        language_only=False,
        scenes={},
        annotations={},
        side_files=[],
        left_out=[],
    )
    publish(ownership, manifest, files)
    return dest


def fit(folder: Path, per_step: bool) -> tuple[float, float, np.ndarray]:
    """Seconds and megabytes for opening the dataset, and the quantiles."""
    normalizer = NormalizeQuantiles(fit="windows", per_step=per_step)
    transforms = {"actions": Compose([RelativeToState(range(COLUMNS - 2)), normalizer])}
    offsets: dict[str, Any] = {"state_obs": [0], "actions": range(STEPS)}
    before, began = peak_megabytes(), time.perf_counter()
    dataset = WindowDataset(
        folder,
        min_window_size=1,
        max_window_size=1,
        include_last_frame=True,
        offsets=offsets,
        transforms=transforms,
    )
    seconds, fitted = time.perf_counter() - began, dataset.transforms["actions"].transforms[1]
    return seconds, peak_megabytes() - before, np.array([fitted.q01, fitted.q99])


def rank_error(folder: Path, quantiles: np.ndarray) -> float:
    """The worst error of any column and step, by counting the values below it in every chunk."""
    split, per_step = Split(folder), quantiles.ndim == 3
    quantiles = quantiles if per_step else np.repeat(quantiles[:, None], STEPS, axis=1)
    below = np.zeros(quantiles.shape)
    for first, last in split.episodes:
        state, action = (
            split.read(name, np.arange(first, last + 1)).T.copy() for name in ("state", "action")
        )
        state[-2:] = 0
        for step in range(STEPS):
            below[:, step] += (
                action[:, step:] - state[:, : EPISODE - step] < quantiles[:, step, :, None]
            ).sum(2)
    counts = len(split.episodes) * (EPISODE - np.arange(STEPS))[:, None]
    ranks = below / counts if per_step else below.sum(1, keepdims=True) / counts.sum()
    return float(np.abs(ranks - np.array([0.01, 0.99])[:, None, None]).max())


@click.command(help=__doc__)
@work_option
@click.option("--frames", type=click.IntRange(1), default=10**6, show_default=True)
def main(work: Path, frames: int) -> None:
    source = recorded(work, frames)
    with tempfile.TemporaryDirectory(dir=work) as links:
        for times, folder in ((1, source), (10, repeated(source, Path(links), 10))):
            for per_step in (False, True):
                seconds, megabytes, quantiles = in_fresh_process(fit, folder, per_step)
                label = f"{times * frames:,} frames, {'per step' if per_step else 'all steps'}"
                report(f"{label}: seconds", seconds)
                report(f"{label}: MB", megabytes)
                report(f"{label}: worst error in rank, %", 100 * rank_error(source, quantiles))


if __name__ == "__main__":
    main()
