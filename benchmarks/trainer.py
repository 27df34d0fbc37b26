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
from pathlib import Path

import click
from lerobot.scripts import lerobot_train

import benchmarks.linear_policy  # noqa: F401
from benchmarks.measuring import repeats_option, report, work_option
from playshards.pipeline.lerobot.command import lerobot_train_command

BATCH_SIZE = 32
_FLAGS = [
    "--dataset.repo_id=local/benchmark", "--policy.type=linear", "--policy.device=cpu",
    "--policy.push_to_hub=false", "--trackio.enable=false", "--save_checkpoint=false",
    f"--batch_size={BATCH_SIZE}",
]  # fmt: skip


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
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as process:
        log = process.submit(
            _train, ours, [*_FLAGS, *flags, f"--steps={steps}", f"--log_freq={steps}"]
        ).result()
    found = {name: float(value) for name, value in re.findall(r"(data_s|prep_s|updt_s|smp/s):([\d.]+)", log)}
    return {"steps per second": found.pop("smp/s") / BATCH_SIZE, **found}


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
        rates[count] = logged_figures(False, min(steps, 64), root, f"--num_workers={count}")[
            "steps per second"
        ]
        report(f"lerobot-train with {count} workers, a short run: steps per second", rates[count])
    best = max(rates, key=rates.__getitem__)
    runs = {
        (stock := f"lerobot-train with {best} workers"): (False, steps, root, f"--num_workers={best}"),
        "playshards lerobot-train": (True, steps, root, cache),
        "playshards lerobot-train --resize 224x224": (True, steps, root, cache, "--resize=224x224"),
    }
    results = [{name: logged_figures(*run) for name, run in runs.items()} for _ in range(repeats)]
    for name in runs:
        for figure in results[0][name]:
            value = statistics.median(result[name][figure] for result in results)
            report(
                f"{name}: {figure}" + ", in ms" * figure.endswith("_s"),
                value * (1000 if figure.endswith("_s") else 1),
            )
        ratios = (result[name]["steps per second"] / result[stock]["steps per second"] for result in results)
        report(f"{name}: times the stock trainer's steps per second", statistics.median(ratios))


if __name__ == "__main__":
    main()
