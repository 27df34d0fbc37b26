"""The whole of `lerobot-train`, with and without `playshards` in front, as a user runs it.

It needs LeRobot, and a dataset of version 3.0, which alone the stock trainer reads. The policy is ACT, which
on a CPU takes far longer than any loader. `--policy linear` costs almost nothing, as if a GPU ran it.
"""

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

STOCK = "lerobot-train"
RATE = "steps per second"
BATCH_SIZES = {"act": 8, "linear": 32}  # the first is the trainer's default
ACT_STEPS = 4
_FLAGS = [
    "--dataset.repo_id=local/benchmark",
    "--policy.push_to_hub=false",
    "--policy.pretrained_backbone_weights=null",  # which would be downloaded
    "--trackio.enable=false",
    "--save_checkpoint=false",
]


def _train(ours: bool, flags: list[str]) -> str:
    with redirect_stderr(log := io.StringIO()):
        if ours:
            lerobot_train_command.main(flags, standalone_mode=False)
        else:
            sys.argv = [STOCK, *flags]
            lerobot_train.main()
    return log.getvalue()


def logged_figures(ours: bool, flags: list[str], batch_size: int, steps: int) -> dict[str, float]:
    """The trainer's own averages over two halves of `steps` each. The first includes the loader's start."""
    flags = [*_FLAGS, *flags, f"--batch_size={batch_size}", f"--steps={2 * steps}", f"--log_freq={steps}"]
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as process:
        log = process.submit(_train, ours, flags).result()
    lines = re.findall(r"data_s:([\d.]+).*step_s:([\d.]+).*smp/s:([\d.]+)", log)
    figures = {}
    for half, line in zip(("first half", "second half"), lines, strict=True):
        wait_seconds, step_seconds, samples_per_second = map(float, line)
        # The log rounds both figures, so the one with more digits counts.
        rate = samples_per_second / batch_size
        if 1000 * step_seconds > samples_per_second:
            rate = 1 / step_seconds
        figures[f"{half}, {RATE}"] = rate
        figures[f"{half}, data_s in ms"] = 1000 * wait_seconds
    return figures


@click.command(help=__doc__)
@click.argument("dataset", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option("--policy", type=click.Choice(list(BATCH_SIZES)), default="act", show_default=True)
@click.option("--workers", type=click.IntRange(0), help="For the stock trainer. [default: its own]")
@click.option("--steps", type=click.IntRange(1), help="In each half. [default: 4 for act, else an epoch]")
@work_option
@repeats_option
def main(
    dataset: Path, policy: str, workers: int | None, steps: int | None, work: Path, repeats: int
) -> None:
    batch_size = BATCH_SIZES[policy]
    if steps is None and policy == "act":
        steps = ACT_STEPS
    elif steps is None:
        steps = json.loads((dataset / "meta/info.json").read_bytes())["total_frames"] // batch_size
    common = [f"--dataset.root={dataset}", f"--policy.type={policy}"]
    ours = [*common, f"--cache-dir={work / 'converted'}"]
    commands = {
        STOCK: common if workers is None else [*common, f"--num_workers={workers}"],
        "playshards lerobot-train": ours,
        "the same with --resize 224x224": [*ours, "--resize=224x224"],
    }
    results = [
        {name: logged_figures(name != STOCK, flags, batch_size, steps) for name, flags in commands.items()}
        for _ in range(repeats)
    ]
    for name in commands:
        for figure in results[0][name]:
            report(f"{name}: {figure}", statistics.median(result[name][figure] for result in results))
            if RATE in figure and name != STOCK:
                ratios = [result[name][figure] / result[STOCK][figure] for result in results]
                report("  / the stock trainer's", statistics.median(ratios))


if __name__ == "__main__":
    main()
