"""Conversion: speed beside np.load, shard sizes, memory on a long episode, and growth with the source."""

import io
import shutil
import sys
import tempfile
import zipfile
from functools import partial
from pathlib import Path
from typing import Any

import click
import numpy as np

from benchmarks import measuring
from benchmarks.generated_lerobot import write_lerobot
from benchmarks.measuring import DESIGN, Usage, medians, report, run_command
from playshards import Split

ABCD_MEMBERS = 2_400_000
LONG_EPISODE = 44_000

# Forks, and imports only NumPy, so that the baseline pays as little as it can for its processes.
_NP_LOAD = """
import multiprocessing, pathlib, sys, numpy
def load(path):
    dict(numpy.load(path))
with multiprocessing.get_context("fork").Pool(int(sys.argv[2])) as pool:
    pool.map(load, sorted(pathlib.Path(sys.argv[1]).glob("*.npz")), 64)
"""


def converted(source: Path, dest: Path, *flags: object, sample_memory: bool = False) -> Usage:
    shutil.rmtree(dest, ignore_errors=True)
    return run_command([sys.executable, "-m", "playshards", "convert", source, dest, *flags], sample_memory)


def speed_and_size(npz: Path, scratch: Path, repeats: int) -> None:
    paths = sorted(npz.glob("*.npz"))
    seconds = medians(
        {
            "np.load": lambda: run_command([sys.executable, "-c", _NP_LOAD, npz, 2]).seconds,
            "one": lambda: converted(npz, scratch / "fast", "--jobs", 1).seconds,
            "fast": lambda: converted(npz, scratch / "fast", "--jobs", 2).seconds,
            "small": lambda: converted(npz, scratch / "small", "--jobs", 2, "--profile", "small").seconds,
        },
        repeats,
    )
    deflated = 0
    for path in paths:
        with zipfile.ZipFile(path) as frame:
            deflated += sum(frame.getinfo(f"{name}.npy").compress_size for name in DESIGN.fields)
    report("np.load of every field, 2 processes, frames/s", len(paths) / seconds["np.load"])
    for profile in ("fast", "small"):
        report(f"{profile}: conversion / np.load, in frames/s", seconds["np.load"] / seconds[profile])
        split = Split(scratch / profile)
        stored = sum(split.reader(name).index.total_bytes for name in DESIGN.fields)
        report(f"{profile}: stored / deflated bytes of the workload's five fields", stored / deflated)
    report("two processes / one, in frames/s", seconds["one"] / seconds["fast"])


def long_episode(npz: Path, scratch: Path) -> None:
    folder = scratch / "long"
    folder.mkdir()
    paths = sorted(npz.absolute().glob("*.npz"))
    for number in range(LONG_EPISODE):
        (folder / f"episode_{number:07d}.npz").symlink_to(paths[number % len(paths)])
    np.save(folder / "ep_start_end_ids.npy", [[0, LONG_EPISODE - 1]])
    usage = converted(folder, scratch / "long-shards", "--jobs", 2, sample_memory=True)
    report(f"one episode of {LONG_EPISODE:,} frames: peak MB of the largest process", max(usage[1:]))


def tiny_zip(path: Path, members: int) -> Path:
    """Shuffled frames of a few bytes, so that only the cost per member shows."""
    frame = io.BytesIO()
    episodes = io.BytesIO()
    np.savez_compressed(
        frame, actions=np.zeros(7), robot_obs=np.zeros(15), rgb_static=np.zeros((4, 4, 3), "u1")
    )
    np.save(episodes, [[first, min(first + 13_000, members) - 1] for first in range(0, members, 13_000)])
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for number in np.random.default_rng(0).permutation(members):
            with archive.open(f"set/training/episode_{number:07d}.npz", "w", force_zip64=True) as member:
                member.write(frame.getvalue())
        archive.writestr("set/training/ep_start_end_ids.npy", episodes.getvalue())
    return path


def zip_growth(scratch: Path, members: int, repeats: int) -> None:
    usages: dict[int, Usage] = {}
    archives = {count: tiny_zip(scratch / f"{count}.zip", count) for count in (members // 10, members)}

    def run(count: int) -> float:
        usages[count] = converted(archives[count], scratch / "tiny", "--jobs", 2, sample_memory=True)
        return usages[count].seconds

    seconds = medians({str(count): partial(run, count) for count in archives}, repeats)
    few, many = (np.array(usages[count]._replace(seconds=seconds[str(count)])) for count in archives)
    projected = many + (many - few) * (ABCD_MEMBERS - members) / (members - members // 10)
    for column, what in enumerate(("seconds", "peak MB, main process", "peak MB, a worker")):
        report(f"zip of {members // 10:,} tiny frames: {what}", few[column])
        report(f"zip of {members:,} tiny frames: {what}", many[column])
        report(f"PROJECTION, a straight line to {ABCD_MEMBERS:,} tiny frames: {what}", projected[column])
    report("time for ten times the members", many[0] / few[0])


def episode_growth(scratch: Path, repeats: int) -> None:
    """Episodes of 20 steps, a file each and end to end in one deflated file."""
    random = np.random.default_rng(0)
    for count in (1_000, 10_000):
        arrays = {"observations": random.random((count, 20, 64)), "actions": random.random((count, 20, 7))}
        folder = scratch / f"a file each-{count}"
        folder.mkdir()
        for number in range(count):
            np.savez(folder / f"episode_{number}.npz", **{name: a[number] for name, a in arrays.items()})
        folder = scratch / f"end to end-{count}"
        folder.mkdir()
        joined: dict[str, Any] = {name: array.reshape(count * 20, -1) for name, array in arrays.items()}
        np.savez_compressed(folder / "all.npz", **joined, terminals=np.arange(count * 20) % 20 == 19)
    for layout in ("a file each", "end to end"):
        sources = [scratch / f"{layout}-{count}" for count in (1_000, 10_000)]
        usages = [
            [converted(source, scratch / "shards", "--jobs", 1, sample_memory=True) for source in sources]
            for _ in range(repeats)
        ]
        few, many = np.median(usages, axis=0)
        for column, what in enumerate(("seconds", "peak MB")):
            report(f"10,000 episodes, {layout}: {what}", many[column])
            report(f"10,000 / 1,000 episodes, {layout}: {what}", many[column] / few[column])


def lerobot_growth(scratch: Path) -> None:
    sources = {f"{count:,} episodes of 25 frames": ([25] * count, (96, 96)) for count in (1_000, 10_000)}
    sources["one 720p episode of 10,000 frames"] = [10_000], (720, 1280)
    for name, (lengths, size) in sources.items():
        source = write_lerobot(scratch / name, lengths, "v3.0", size, key_interval=25)
        usage = converted(source, scratch / "shards", sample_memory=True)
        report(f"LeRobot, {name}: seconds", usage.seconds)
        report(f"LeRobot, {name}: MB in the largest process", max(usage[1:]))


@click.command(help=__doc__)
@measuring.data_option
@measuring.work_option
@measuring.repeats_option
@measuring.frames_option
@click.option("--members", type=click.IntRange(100), default=200_000, show_default=True)
@click.option("--only", type=click.Choice(["speed", "memory", "zip", "episodes", "lerobot"]))
def main(data: Path, work: Path, repeats: int, frames: int, members: int, only: str | None) -> None:
    work.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=work) as scratch:
        if only in (None, "speed"):
            speed_and_size(measuring.design_npz(data, work, frames), Path(scratch), repeats)
        if only in (None, "memory"):
            long_episode(measuring.design_npz(data, work, frames), Path(scratch))
        if only in (None, "zip"):
            zip_growth(Path(scratch), members, repeats)
        if only in (None, "episodes"):
            episode_growth(Path(scratch), repeats)
        if only in (None, "lerobot"):
            lerobot_growth(Path(scratch))


if __name__ == "__main__":
    main()
