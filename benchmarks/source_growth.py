"""How the time and memory of converting a LeRobot dataset grow with its episodes, and with one long episode.

python -m benchmarks.source_growth [--version v2.1]
"""

import shutil
import sys
from pathlib import Path

import click

from benchmarks.generated_lerobot import write_lerobot
from benchmarks.measuring import Usage, report, run_command, work_option


def conversion(source: Path) -> Usage:
    shards = source.with_name(f"{source.name}-shards")
    shutil.rmtree(shards, ignore_errors=True)
    return run_command([sys.executable, "-m", "playshards", "convert", source, shards], sample_memory=True)


def megabytes(usage: Usage) -> float:
    return max(usage.main_megabytes, usage.worker_megabytes)


@click.command(help=__doc__)
@click.option("--version", type=click.Choice(["v2.1", "v3.0"]), default="v3.0", show_default=True)
@work_option
def main(version: str, work: Path) -> None:
    def source(name: str, lengths: list[int], size: tuple[int, int]) -> Path:
        folder = work / f"lerobot-{version}-{name}"
        return folder if folder.exists() else write_lerobot(folder, lengths, version, size, key_interval=25)

    usages = [conversion(source(str(count), [25] * count, (96, 96))) for count in (1_000, 10_000)]
    for count, usage in zip((1_000, 10_000), usages):
        report(f"{count:,} episodes of 25 frames: seconds", usage.seconds)
        report(f"{count:,} episodes of 25 frames: MB in the largest process", megabytes(usage))
    report("ten times the episodes: times the seconds", usages[1].seconds / usages[0].seconds, at_most=10)
    report(
        "ten times the episodes: times the memory", megabytes(usages[1]) / megabytes(usages[0]), at_most=10
    )
    usage = conversion(source("720p", [10_000], (720, 1280)))
    report("one 720p episode of 10,000 frames: seconds", usage.seconds)
    report("one 720p episode of 10,000 frames: MB in the largest process", megabytes(usage), at_most=1000)


if __name__ == "__main__":
    main()
