"""The whole of `lerobot-train`, with and without `playshards` in front, on a very small policy.

It needs LeRobot, and a dataset of version 3.0, which alone the stock trainer reads.
"""

import ctypes
import io
import json
import multiprocessing
import re
import statistics
import sys
from concurrent.futures import ProcessPoolExecutor
from contextlib import redirect_stderr
from functools import partial
from pathlib import Path

import click
from lerobot.scripts import lerobot_train

import benchmarks.linear_policy  # noqa: F401
from benchmarks.measuring import repeats_option, report, work_option
from playshards.pipeline.lerobot.command import lerobot_train_command

BATCH_SIZE, RATE = 32, "steps per second"
_FLAGS = [
    "--dataset.repo_id=local/benchmark",
    "--policy.type=linear",
    "--policy.device=cpu",
    "--policy.push_to_hub=false",
    "--trackio.enable=false",
    "--save_checkpoint=false",
    f"--batch_size={BATCH_SIZE}",
]


def keep_freed_memory() -> None:
    """The trainer makes floats of each batch, as a GPU would. In fresh pages, that outweighs all loading."""
    trim_threshold, mmap_max = -1, -4  # glibc's options
    for option, value in ((trim_threshold, 2**31 - 1), (mmap_max, 0)):
        ctypes.CDLL(None).mallopt(option, value)


def _train(ours: bool, flags: list[str]) -> str:
    keep_freed_memory()
    with redirect_stderr(log := io.StringIO()):
        if ours:
            lerobot_train_command.main(flags, standalone_mode=False)
        else:
            # Forked workers start at once, so their start hardly counts against the stock trainer.
            sys.argv = ["lerobot-train", *flags, "--dataloader_multiprocessing_context=fork"]
            lerobot_train.main()
    return log.getvalue()


def logged_figures(ours: bool, steps: int, *flags: str) -> dict[str, float]:
    """The trainer's own averages over all steps, the wait for the first batch included."""
    arguments = [*_FLAGS, *flags, f"--steps={steps}", f"--log_freq={steps}"]
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as process:
        log = process.submit(_train, ours, arguments).result()
    seconds = re.findall(r"(data_s|prep_s|updt_s):([\d.]+)", log)
    rate = float(re.findall(r"smp/s:([\d.]+)", log)[0]) / BATCH_SIZE
    return {RATE: rate, **{f"{name}, in ms": float(value) * 1000 for name, value in seconds}}


@click.command(help=__doc__)
@click.argument("dataset", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option(
    "--workers", multiple=True, type=int, default=[0, 1, 2, 3, 4], help="Those to try for the stock trainer."
)
@click.option("--steps", type=click.IntRange(1), help="[default: one epoch]")
@work_option
@repeats_option
def main(dataset: Path, workers: tuple[int, ...], steps: int | None, work: Path, repeats: int) -> None:
    steps = steps or json.loads((dataset / "meta/info.json").read_bytes())["total_frames"] // BATCH_SIZE
    root, cache = f"--dataset.root={dataset}", f"--cache-dir={work / 'converted'}"
    rates = dict.fromkeys(workers, 0.0)
    for count in workers if len(workers) > 1 else ():
        rates[count] = logged_figures(False, min(steps, 100), root, f"--num_workers={count}")[RATE]
        report(f"lerobot-train with {count} workers, a short run: {RATE}", rates[count])
    best = max(rates, key=rates.__getitem__)
    stock, ours = f"lerobot-train with {best} workers", partial(logged_figures, True, steps, root, cache)
    runs = {
        stock: partial(logged_figures, False, steps, root, f"--num_workers={best}"),
        "playshards lerobot-train": ours,
        "playshards lerobot-train --resize 224x224": partial(ours, "--resize=224x224"),
    }
    results = [{name: run() for name, run in runs.items()} for _ in range(repeats)]
    for name in runs:
        for figure in results[0][name]:
            report(f"{name}: {figure}", statistics.median(result[name][figure] for result in results))
        ratios = (result[name][RATE] / result[stock][RATE] for result in results)
        report(f"{name}: times the stock trainer's {RATE}", statistics.median(ratios))


if __name__ == "__main__":
    main()
