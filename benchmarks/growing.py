"""How soon training starts on a LeRobot dataset: at first, unchanged, and after one more episode."""

import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import click

from benchmarks.generated_lerobot import write_lerobot
from benchmarks.measuring import report

STEPS = 250

# Imports are not timed: they take as long with LeRobot's own loader.
_START = """
import sys, time
from playshards.lerobot import make_loader
began = time.perf_counter()
next(iter(make_loader(sys.argv[1], 8, cache_dir=sys.argv[2])))
print(time.perf_counter() - began)
"""


def seconds_to_first_batch(source: Path, cache: Path) -> float:
    job = subprocess.run(
        [sys.executable, "-c", _START, source, cache], capture_output=True, text=True, check=False
    )
    if job.returncode:
        raise click.ClickException(job.stderr)
    return float(job.stdout.split()[-1])


def record(source: Path, episodes: int, version: str, per_file: int) -> None:
    """Make the dataset this long. As with a recorder, a file whose content stays is not touched."""
    with tempfile.TemporaryDirectory() as scratch:
        later = write_lerobot(Path(scratch), [STEPS] * episodes, version, episodes_per_file=per_file)
        for new in filter(Path.is_file, later.rglob("*")):
            old = source / new.relative_to(later)
            if not old.exists() or old.read_bytes() != new.read_bytes():
                old.parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(new, old)


def tars(cache: Path) -> set[int]:
    return {path.stat().st_ino for path in cache.rglob("*.tar")}


@click.command(help=__doc__)
@click.option("--episodes", type=click.IntRange(1), default=1000, show_default=True)
@click.option("--version", type=click.Choice(["v3.0", "v2.1"]), default="v3.0", show_default=True)
def main(episodes: int, version: str) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        source = Path(scratch, "source")
        cache = Path(scratch, "cache")
        record(source, episodes, version, per_file=episodes)
        report(f"{episodes:,} episodes, the first start: seconds", seconds_to_first_batch(source, cache))
        report("  unchanged: seconds", seconds_to_first_batch(source, cache))
        before = tars(cache)
        record(source, episodes + 1, version, per_file=episodes)  # LeRobot resumes in files of its own
        seconds = seconds_to_first_batch(source, cache)
        if not before < tars(cache):
            raise click.ClickException("A shard was written again, or none was added.")
        report("  after one more episode: seconds", seconds)


if __name__ == "__main__":
    main()
