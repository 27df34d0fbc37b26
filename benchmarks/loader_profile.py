"""Where the loader's time goes, and how much of it holds the GIL.

It profiles CALVIN's windows or, given a split of real video, one of the training recipes. py-spy samples
the loader in another process. It needs permission to trace its own child.
"""

import json
import linecache
import os
import re
import subprocess
import sys
import tempfile
from collections import Counter
from dataclasses import asdict
from pathlib import Path

import click
import psutil

from benchmarks import measuring
from benchmarks.datasets import DEMO_DATA
from benchmarks.measuring import report
from benchmarks.recipes import RECIPES

_LOOP = """
import json, sys, tempfile
from benchmarks.measuring import design_windows
from benchmarks.recipes_ours import open_windows
from playshards import WindowLoader
split, recipe, first_epoch = sys.argv[1], json.loads(sys.argv[2]), sys.argv[3] == "True"

def open_loader(**cache):
    return WindowLoader(open_windows(split, recipe) if recipe else design_windows(split), threads=2, **cache)

loader = open_loader()
for _ in () if first_epoch else loader:
    pass
print(flush=True)
while True:
    with tempfile.TemporaryDirectory() as folder:
        for _ in open_loader(frame_cache_dir=folder) if first_epoch else loader:
            pass
"""
_RATE = 250


def sample(pid: int, seconds: int, *flags: str) -> Counter[str]:
    """Samples per innermost source line."""
    with tempfile.NamedTemporaryFile("r") as output:
        options = [
            "--format",
            "raw",
            "--full-filenames",
            "--nonblocking",
            f"--rate={_RATE}",
            f"--duration={seconds}",
        ]
        spy = [str(Path(sys.executable).with_name("py-spy")), "record", f"--pid={pid}", "-o", output.name]
        subprocess.run([*spy, *options, *flags], check=True, stdout=subprocess.DEVNULL)
        lines: Counter[str] = Counter()
        for file, line, count in re.findall(r"\(([^()]*):(\d+)\) (\d+)$", output.read(), re.M):
            lines[f"{Path(file).name}: {linecache.getline(file, int(line)).strip()}"[:72]] += int(count)
        return lines


@click.command(help=__doc__)
@click.option(
    "--data", type=Path, default=DEMO_DATA, show_default=True, help="CALVIN's layout, without --split."
)
@measuring.work_option
@click.option("--seconds", type=click.IntRange(1), default=10, show_default=True)
@click.option("--split", type=click.Path(exists=True), help="Shards of real video, for --recipe.")
@click.option("--recipe", type=click.Choice(list(RECIPES)), default="ACT", show_default=True)
@click.option("--first-epoch", is_flag=True, help="Profile epochs that fill an empty frame cache.")
def main(data: Path, work: Path, seconds: int, split: str | None, recipe: str, first_epoch: bool) -> None:
    if split:
        arguments = [split, json.dumps(asdict(RECIPES[recipe]))]
    else:
        arguments = [str(measuring.design_shards(data, work, 9600)), "null"]
    command = [sys.executable, "-c", _LOOP, *arguments, str(first_epoch)]
    with (
        tempfile.TemporaryDirectory() as scratch,  # the loop is killed, and so cannot tidy up
        psutil.Popen(
            command, stdout=subprocess.PIPE, env=os.environ | {"TMPDIR": scratch, "XDG_CACHE_HOME": scratch}
        ) as loop,
    ):
        try:
            loop.stdout.readline()
            before = sum(loop.cpu_times()[:2])
            with_gil = sample(loop.pid, seconds, "--gil").total() / _RATE
            busy = sum(loop.cpu_times()[:2]) - before
            lines = sample(loop.pid, seconds)
        finally:
            loop.kill()
    report("share of the loader's CPU time that holds the GIL, %", 100 * with_gil / busy)
    for line, count in lines.most_common(10):
        report(f"% {line}", 100 * count / lines.total())


if __name__ == "__main__":
    main()
