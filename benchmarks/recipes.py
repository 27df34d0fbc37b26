"""What people train on real cameras, beside LeRobot's three loaders. SOURCE is a LeRobot v3.0 dataset."""

import json
import multiprocessing
import os
import subprocess
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass
from functools import cache, partial
from itertools import product
from pathlib import Path
from typing import Any

import click
import numpy as np

from benchmarks import measuring
from benchmarks.latency import served
from benchmarks.measuring import medians, peak_megabytes, report, windows_per_second
from playshards import WindowDataset, WindowLoader, WindowStream, transforms
from playshards.shard_tools.limits import available_cores

BATCH_SIZE, BATCHES_IN_FLIGHT = 32, 5


@dataclass(frozen=True)
class Recipe:
    observed: tuple[int, ...]
    actions: tuple[int, ...]
    augment: dict[str, Any] | None = None

    def windows(self, split: Path | str, **keywords: Any) -> WindowDataset:
        if self.augment:
            steps = [transforms.Resize(self.augment["size"]), transforms.ColorJitter(*self.augment["jitter"])]
            keywords["transforms"] = {"rgb_obs": transforms.Compose(steps)}
        offsets = {"rgb_obs": self.observed, "state_obs": self.observed, "actions": self.actions}
        return WindowDataset(
            split, min_window_size=1, max_window_size=1, include_last_frame=True, offsets=offsets, **keywords
        )


@dataclass(frozen=True)
class Case:
    recipe: str
    label: str
    share: float | None = None  # of the resized frames that the budget holds; without one it is 1 GiB
    weighted: bool = False
    delay_ms: int | None = None  # added to each request over HTTP


RECIPES = {
    "VLA": Recipe((0,), tuple(range(50)), {"size": (224, 224), "jitter": (0.3, 0.4, 0.5)}),
    "ACT": Recipe((0,), tuple(range(100))),
    "Diffusion": Recipe((-1, 0), tuple(range(-1, 15))),
}
CASES = {
    "vla": Case("VLA", "a quarter of the frames fit", 0.25),
    "vla-all": Case("VLA", "all fit, after the first epoch", 1.1),
    "vla-weights": Case("VLA", "a quarter fit, with weights", 0.25, weighted=True),
    "vla-http": Case("VLA", "a quarter fit, HTTP with 30 ms", 0.25, delay_ms=30),
    "vla-http-0": Case("VLA", "a quarter fit, HTTP without a delay", 0.25, delay_ms=0),
    "act": Case("ACT", "1 GiB"),
    "diffusion": Case("Diffusion", "1 GiB"),
}
# The workers for each core that --tune found best, with torchcodec. Lance has no other backend.
PEERS = {"LeRobotDataset": 1, "LeRobot, streaming": 1.5, "LeRobot, Lance": 1}


@cache
def opened(case: Case, split: Path | str) -> tuple[WindowLoader, int, float]:
    """A process's one loader, its budget, and the process's peak MB before it."""
    windows = RECIPES[case.recipe].windows(split)
    if case.weighted:  # the episodes weigh 1, 2, 3 and 4 in turn
        lengths = np.diff(windows.split.episodes)[:, 0] + 1
        windows = RECIPES[case.recipe].windows(
            split, weights=(1 + np.arange(len(lengths)) % 4).repeat(lengths)
        )
    sample = sum(images.numel() for images in windows[0]["rgb_obs"].values())
    budget, before = int(case.share * len(windows) * sample) if case.share else 1 << 30, peak_megabytes()
    loader = WindowLoader(WindowStream(windows, "auto", decoded_bytes=budget), BATCH_SIZE)
    return loader, budget + BATCHES_IN_FLIGHT * BATCH_SIZE * sample, before


def epoch_rate(case: Case, split: Path | str) -> float:
    return windows_per_second(opened(case, split)[0])


def account(case: Case, split: Path | str) -> dict[str, float]:
    loader, allowed, before = opened(case, split)
    told = loader.explain()
    return {
        "peak memory / (budget + batches in flight)": (peak_megabytes() - before) * 1e6 / allowed,
        "decodes per frame": told.decodes_per_frame,
        "episodes per batch / a global shuffle's": told.episodes_per_batch / told.global_episodes_per_batch,
    }


@contextmanager
def lerobot(python: Path) -> Iterator[Callable[..., float]]:
    """A function that has LeRobot do a run."""

    def ask(**run: Any) -> float:
        assert process.stdin and process.stdout
        print(json.dumps(run, default=str), file=process.stdin, flush=True)
        if not (answer := process.stdout.readline()):
            raise click.ClickException(f"LeRobot failed on {run}")
        return float(answer)

    command = [str(python), "-I", "-Wignore", str(Path(__file__).with_name("recipes_lerobot.py"))]
    # It allocates every frame anew. With these, glibc keeps freed memory for it, as we keep our buffers.
    env = os.environ | {
        "MALLOC_MMAP_MAX_": "0",
        "MALLOC_ARENA_MAX": "1",
        "MALLOC_TRIM_THRESHOLD_": str(1 << 32),
    }
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=env
    ) as process:
        yield ask


def compare_samples(run: Callable[..., float], split: Path, file: Path) -> None:
    run(recipe=asdict(RECIPES["Diffusion"]), save_to=file)
    windows, theirs = RECIPES["Diffusion"].windows(split), np.load(file)
    for row, index in enumerate(theirs["index"].tolist()):
        for name, ours in {**windows[index]["rgb_obs"], "action": windows[index]["actions"]}.items():
            if not np.array_equal(ours, theirs[name][row]):
                raise click.ClickException(f"{name} differs from LeRobot's in sample {index}")


def tuned(label: str, run: Callable[..., float], backends: list[str]) -> Callable[[], float]:
    cores, rates = available_cores(), {}
    for backend, workers in product(backends, (cores, cores * 3 // 2, cores * 2)):
        rates[backend, workers] = run(backend=backend, workers=workers)
        report(f"tuning {label}: {backend}, {workers} workers", rates[backend, workers])
    backend, workers = max(rates, key=rates.__getitem__)
    return partial(run, backend=backend, workers=workers)


def peer_runs(
    python: Path, source: Path, split: Path, recipes: list[str], tune: bool, stack: ExitStack
) -> dict[str, Callable[[], float]]:
    ask, lance, runs = stack.enter_context(lerobot(python)), split.parent.with_suffix(".lance"), {}
    if not lance.exists():
        measuring.run_command([python.with_name("lerobot-lance-convert"), "--root", source, "--out", lance])
    for peer, per_core in PEERS.items():
        run = partial(
            ask,
            folder=lance if "Lance" in peer else source,
            streaming="streaming" in peer,
            backend="torchcodec",
            workers=int(per_core * available_cores()),
            seconds=3,
        )
        if "streaming" not in peer:
            compare_samples(run, split, lance.with_suffix(".npz"))
        for recipe in recipes:
            name, own = f"{recipe}: {peer}", partial(run, recipe=asdict(RECIPES[recipe]))
            runs[name] = tuned(name, own, ["torchcodec"] + ["pyav"] * ("Lance" not in peer)) if tune else own
    return runs


@click.command(help=__doc__)
@click.argument("source", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option("-c", "--case", "names", multiple=True, type=click.Choice(list(CASES)), default=list(CASES))
@click.option("--lerobot-python", type=Path, help="Has lerobot[lancedb-convert] 0.7. Else only we run.")
@click.option("--tune", is_flag=True, help="First find LeRobot's best backend and number of workers.")
@click.option("--out", type=Path, default="out/recipes.json", show_default=True, help="For the plot.")
@measuring.work_option
@measuring.repeats_option
def main(
    source: Path,
    names: list[str],
    lerobot_python: Path | None,
    tune: bool,
    out: Path,
    work: Path,
    repeats: int,
) -> None:
    split, cases = measuring.shards_of(source, work), [CASES[name] for name in names]
    runs: dict[str, Callable[[], float]] = {}
    accounts = {}
    with ExitStack() as stack:
        for case in cases:  # each has a process, which keeps its loader from epoch to epoch
            process = stack.enter_context(ProcessPoolExecutor(1, multiprocessing.get_context("spawn")))
            where = (
                split if case.delay_ms is None else f"{stack.enter_context(served(split))}/{case.delay_ms}"
            )
            name, ask = f"{case.recipe}: {case.label}", partial(_result, process, case, where)
            runs[name], accounts[name] = partial(ask, epoch_rate), partial(ask, account)
            if (case.share or 0) > 1:
                report(f"{case.recipe}: all fit, in the first epoch, samples/s", runs[name]())
        if lerobot_python:
            recipes = list(dict.fromkeys(case.recipe for case in cases))
            runs |= peer_runs(lerobot_python, source, split, recipes, tune, stack)
        rates = medians(dict(sorted(runs.items())), repeats)
        for name, rate in rates.items():
            report(f"{name}, samples/s", rate)
            if name in accounts:
                if lerobot_python:
                    best = max(rates[f"{name.partition(':')[0]}: {peer}"] for peer in PEERS)
                    report("  / LeRobot's best", rate / best)
                for what, value in accounts[name]().items():
                    report(f"  {what}", value)
    out.parent.mkdir(parents=True, exist_ok=True)
    out.write_text(json.dumps(rates, indent=1) + "\n")


def _result(process: ProcessPoolExecutor, case: Case, split: Path | str, function: Callable[..., Any]) -> Any:
    return process.submit(function, case, split).result()


if __name__ == "__main__":
    main()
