"""`playshards check` beside decoding alone, and without cameras as the dataset grows. SOURCE has a camera."""

import sys
import tempfile
from functools import partial
from pathlib import Path

import click
import numpy as np

from benchmarks import measuring
from benchmarks.measuring import medians, report, run_command
from playshards import Split, convert

STEPS = 250
JOINTS = 14

# The same readers on two processes, with nothing done to the frames.
_DECODE = """
import multiprocessing, sys, numpy, playshards
split = playshards.Split(sys.argv[1])
def decode(rows):
    for name, field in split.fields.items():
        out = numpy.empty((32, *field.shape), field.dtype)
        for block in numpy.split(rows, range(32, len(rows), 32)):
            split.reader(name).read_into(block, out[: len(block)])
with multiprocessing.get_context("fork").Pool(2) as pool:
    pool.map(decode, [split.clips.rows(numpy.arange(a, b + 1)) for a, b in split.episodes], 1)
"""


def check(split: Path, sample_memory: bool = False) -> measuring.Usage:
    return run_command([sys.executable, "-m", "playshards", "check", split, "--jobs", 2], sample_memory)


def vectors(folder: Path, frames: int) -> Path:
    random = np.random.default_rng(0)
    steps = np.arange(frames)
    state = random.standard_normal((frames // STEPS, STEPS, JOINTS), np.float32).cumsum(axis=1)
    state = state.reshape(frames, JOINTS)
    np.savez(
        folder / "all.npz",
        state=state,
        action=-state,
        timestamp=steps / 30,
        terminals=steps % STEPS == STEPS - 1,
    )
    return Path(convert(folder / "all.npz", folder / str(frames))[0].destination)


@click.command(help=__doc__)
@click.argument("source", type=click.Path(exists=True, path_type=Path), required=False)
@measuring.work_option
@measuring.repeats_option
def main(source: Path | None, work: Path, repeats: int) -> None:
    if source:
        split = measuring.shards_of(source, work)
        decode = partial(run_command, [sys.executable, "-c", _DECODE, split])
        seconds = medians(
            {"decode": lambda: decode().seconds, "check": lambda: check(split).seconds}, repeats
        )
        report("check, frames/s", Split(split).clips.first_rows[-1] / seconds["check"])
        report("  / decoding alone", seconds["decode"] / seconds["check"])
    with tempfile.TemporaryDirectory() as scratch:
        for frames in (250_000, 1_000_000):
            split = vectors(Path(scratch), frames)
            usage = np.median([check(split, sample_memory=True) for _ in range(repeats)], axis=0)
            report(f"{frames:,} frames without cameras: seconds", usage[0])
            report("  MB in the largest process", max(usage[1:]))


if __name__ == "__main__":
    main()
