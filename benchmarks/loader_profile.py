"""Where the loader's time goes, and how much of it holds the GIL.

py-spy samples a loader in another process. It needs permission to trace its own child.
"""

import linecache
import re
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path

import click
import psutil

from benchmarks import measuring
from benchmarks.measuring import report

_LOOP = """
import sys, time
from benchmarks.measuring import design_windows
from playshards import WindowLoader, WindowStream
windows, budget = design_windows(sys.argv[1]), int(sys.argv[2])
stream = WindowStream(windows, "auto", decoded_bytes=budget) if budget else WindowStream(windows)
loader = WindowLoader(stream, threads=2, batches_per_epoch=10**4)
for number, _ in enumerate(loader):
    if number == 100:
        print(flush=True)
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
@measuring.data_option
@measuring.work_option
@click.option("--seconds", type=click.IntRange(1), default=10, show_default=True)
@click.option("--decoded/--global", default=True, show_default=True, help="Decoded waves, or no budget.")
def main(data: Path, work: Path, seconds: int, decoded: bool) -> None:
    shards = measuring.design_shards(data, work, 9600)
    budget = measuring.decoded_budget(measuring.design_windows(shards)) if decoded else 0
    with psutil.Popen([sys.executable, "-c", _LOOP, shards, str(budget)], stdout=subprocess.PIPE) as loop:
        try:
            loop.stdout.readline()
            before = sum(loop.cpu_times()[:2])
            with_gil = sample(loop.pid, seconds, "--gil").total() / _RATE
            busy = sum(loop.cpu_times()[:2]) - before
            lines = sample(loop.pid, seconds)
        finally:
            loop.kill()
    report("share of the loader's CPU time that holds the GIL, %", 100 * with_gil / busy)
    for line, count in lines.most_common(8):
        report(f"% {line}", 100 * count / lines.total())


if __name__ == "__main__":
    main()
