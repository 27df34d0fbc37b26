"""How the time to write and to edit a dataset grows with its episodes: `python -m benchmarks.editing`."""

import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click
import numpy as np

from benchmarks.measuring import report, work_option
from playshards import ShardWriter, Split, add_field, convert, verify

SCALE = 10


def episode(number: int, steps: int) -> dict[str, Any]:
    random = np.random.default_rng(number)
    return {
        "image": random.integers(256, size=(steps, 16, 16, 3), dtype=np.uint8),
        "state": random.normal(size=(steps, 15)),
        "action": random.normal(size=(steps, 7)),
    }


def seconds(action: Callable[..., object], *arguments: object, **keywords: object) -> float:
    began = time.perf_counter()
    action(*arguments, **keywords)
    return time.perf_counter() - began


def writing_times(work: Path, episodes: int, steps: int) -> tuple[float, float]:
    """Seconds for a small dataset and for a large one.

    The large one is written beside ten small ones, episode by episode, so that a slow spell of the disk
    falls on both alike.
    """
    large = ShardWriter(work / "large")
    small_seconds = 0.0
    large_seconds = 0.0
    for number in range(SCALE * episodes):
        if number % episodes == 0:
            small = ShardWriter(work / f"small-{number // episodes}")
        arrays = episode(number, steps)
        small_seconds += seconds(small.add_episode, arrays)
        large_seconds += seconds(large.add_episode, arrays)
    return small_seconds / SCALE, large_seconds


def speed(split: Split, frame_ids: np.ndarray) -> np.ndarray:
    return np.linalg.norm(split.read("action", frame_ids), axis=1)


@click.command(help=__doc__)
@click.option("--episodes", type=click.IntRange(1), default=1000, show_default=True, help="The smaller size.")
@click.option("--steps", type=click.IntRange(1), default=20, show_default=True, help="Of each episode.")
@work_option
def main(episodes: int, steps: int, work: Path) -> None:
    work.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=work) as temporary:
        folder = Path(temporary)
        many = SCALE * episodes
        small, large = writing_times(folder, episodes, steps)
        report(f"ShardWriter, {episodes:,} episodes of {steps} steps: seconds", small)
        report(f"ShardWriter, {many:,} episodes: seconds", large)
        report("  the ratio of these", large / small)
        report("  shards", len(Split(folder / "large").manifest.shards))
        report("opening it with its journal: seconds", seconds(lambda: Split(folder / "large").episodes))

        (folder / "new").mkdir()
        for number in range(max(1, episodes // 10)):
            np.savez(folder / f"new/{number}.npz", **episode(many + number, steps))
        appending = seconds(convert, folder / "new", folder / "large", append=True)
        report(f"convert --append of {number + 1:,} further episodes: seconds", appending)
        report("add_field on all of it: seconds", seconds(add_field, folder / "large", "speed", speed))
        if faults := verify(folder / "large"):
            raise click.ClickException("\n".join(faults))


if __name__ == "__main__":
    main()
