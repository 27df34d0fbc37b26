"""The time to append one newly recorded episode to a LeRobot dataset: `python -m benchmarks.appending`."""

import shutil
import tempfile
import time
from functools import partial
from pathlib import Path

import click

from benchmarks.generated_lerobot import write_lerobot
from benchmarks.measuring import report, work_option
from playshards import Split, convert


@click.command(help=__doc__)
@click.option("--episodes", type=click.IntRange(1), default=1000, show_default=True, help="Stored before.")
@click.option("--steps", type=click.IntRange(1), default=100, show_default=True, help="Of each episode.")
@work_option
def main(episodes: int, steps: int, work: Path) -> None:
    work.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=work) as temporary:
        folder = Path(temporary)
        # The new episode gets files of its own, as when LeRobot resumes a recording.
        write = partial(write_lerobot, version="v3.0", episodes_per_file=episodes)
        convert(write(folder / "before", [steps] * episodes), folder / "shards")
        grown = write(folder / "grown", [steps] * (episodes + 1))
        for name, chosen in (("found by comparing", None), ("named with --episodes", [episodes])):
            dest = shutil.copytree(folder / "shards", folder / name)
            began = time.perf_counter()
            (result,) = convert(grown, dest, append=True, episodes=chosen)
            seconds = time.perf_counter() - began
            if result.shards_written != 1 or len(Split(result.destination).episodes) != episodes + 1:
                raise click.ClickException("the append did not add just one shard with one episode")
            report(f"one episode after {episodes:,} of {steps} steps, {name}: seconds", seconds)


if __name__ == "__main__":
    main()
