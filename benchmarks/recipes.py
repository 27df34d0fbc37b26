"""What people train on real cameras, beside LeRobot's three loaders and Rerun's.

SOURCE is a LeRobot v3.0 dataset. Each run of ours is a job of its own, with an empty frame cache.
"""

import json
import os
import statistics
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass, field
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import click
import numpy as np

from benchmarks import measuring
from benchmarks.latency import served
from benchmarks.measuring import report
from benchmarks.recipes_ours import open_windows
from playshards import Split
from playshards.shard_tools.limits import available_cores

Ask = Callable[..., Any]
Rates = dict[str, float]

ROOT = Path(__file__).parents[1]
SMALL_SIZE = "224x224"


@dataclass(frozen=True)
class Recipe:
    observed: tuple[int, ...]
    actions: tuple[int, ...]
    augment: dict[str, Any] | None = None


@dataclass(frozen=True)
class Case:
    recipe: str
    label: str = "playshards"
    cached_share: float | None = None  # of the frames as planes; without one, the cache has its default size
    small_copy: bool = False
    weighted: bool = False
    delay_ms: int | None = None  # added to each request over HTTP


@dataclass(frozen=True)
class Peer:
    """`workers` is the number per core that --tune found best."""

    script: str
    workers: float = 1
    options: dict[str, Any] = field(default_factory=dict)


RECIPES = {
    "ACT": Recipe((0,), tuple(range(100))),
    "Diffusion": Recipe((-1, 0), tuple(range(-1, 15))),
    "VLA": Recipe((0,), tuple(range(50)), {"size": (224, 224), "jitter": (0.3, 0.4, 0.5)}),
}
CASES = {
    "act": Case("ACT"),
    "diffusion": Case("Diffusion"),
    "vla": Case("VLA"),
    "act-half": Case("ACT", "playshards with room for half", cached_share=0.5),
    "act-none": Case("ACT", "playshards with no room", cached_share=0),
    "vla-small": Case("VLA", "playshards from a small copy", small_copy=True),
    "vla-weights": Case("VLA", "playshards with weights", weighted=True),
    "vla-http": Case("VLA", "playshards over HTTP with 30 ms", delay_ms=30),
}
PEERS = {
    "LeRobotDataset": Peer("recipes_lerobot"),
    "LeRobot, streaming": Peer("recipes_lerobot", 1.5, {"streaming": True}),
    "LeRobot, Lance": Peer("recipes_lerobot"),
    "Rerun": Peer("recipes_rerun", 1, {"burst": 4}),  # it decodes 128 samples at a time
}
# The peers allocate every frame anew. With these, glibc keeps freed memory for them, as we keep our buffers.
PEERS_ALLOCATOR = {"MALLOC_MMAP_MAX_": "0", "MALLOC_ARENA_MAX": "1", "MALLOC_TRIM_THRESHOLD_": str(1 << 32)}


@contextmanager
def asking(command: list[Any], folder: Path, variables: dict[str, str]) -> Iterator[Ask]:
    """A function that sends a run's keywords to a process, and returns its answer."""

    def ask(**run: Any) -> Any:
        assert process.stdin and process.stdout
        print(json.dumps(run, default=str), file=process.stdin, flush=True)
        if not (answer := process.stdout.readline()):
            raise click.ClickException(f"this run failed: {run}")
        return json.loads(answer)

    pipe = subprocess.PIPE
    environment = os.environ | variables
    with subprocess.Popen(
        command, stdin=pipe, stdout=pipe, text=True, cwd=folder, env=environment
    ) as process:
        yield ask


@dataclass
class Session:
    """The processes and the copies of the data that the runs need. They last until the stack closes."""

    stack: ExitStack
    source: Path
    work: Path
    seconds: float

    def ours(self, checkout: Path) -> Ask:
        script = (
            f"import runpy; runpy.run_path({str(ROOT / 'benchmarks/recipes_ours.py')!r}, None, '__main__')"
        )
        return self.stack.enter_context(asking([sys.executable, "-E", "-c", script], checkout, {}))

    def peer(self, python: Path, script: str) -> Ask:
        command = [python, "-E", "-Wignore", "-m", f"benchmarks.{script}"]
        return self.stack.enter_context(asking(command, ROOT, PEERS_ALLOCATOR))

    def shards(self, ask: Ask, name: str, **options: Any) -> Path:
        return Path(ask(source=self.source, dest=self.work / name, options=options))

    def small_copy(self, ask: Ask) -> Path:
        cameras = cameras_of(self.shards(ask, "shards"))
        codecs = dict.fromkeys(cameras, "jpeg")
        return self.shards(ask, "small", codec=codecs, resize=dict.fromkeys(cameras, SMALL_SIZE))

    def our_run(self, ask: Ask, case: Case, split: Path) -> Callable[[], Rates]:
        settings = {}
        if case.cached_share is not None:
            settings["frame_cache_bytes"] = int(case.cached_share * planes_bytes(split))
        where = str(split)
        if case.delay_ms is not None:
            where = f"{self.stack.enter_context(served(split))}/{case.delay_ms}"
        recipe = asdict(RECIPES[case.recipe])
        return partial(
            ask, split=where, recipe=recipe, settings=settings, weighted=case.weighted, seconds=self.seconds
        )

    def peer_run(self, ask: Ask, peer: Peer, recipe: str, folder: Path) -> Ask:
        workers = int(peer.workers * available_cores())
        run = {"folder": folder, "recipe": asdict(RECIPES[recipe]), "seconds": self.seconds}
        return partial(ask, **run, backend="torchcodec", workers=workers, **peer.options)

    def made_by(self, name: str, command: list[Any]) -> Path:
        """A copy of the data, which is kept. Its path goes at the command's end."""
        if not (self.work / name).exists():
            measuring.run_command([*command, self.work / name])
        return self.work / name


def cameras_of(split: Path) -> list[str]:
    return [name for name, each in Split(split).fields.items() if not each.low_dimensional]


def planes_bytes(split: Path) -> int:
    opened = Split(split)
    frame_bytes = sum(opened.fields[name].frame_bytes for name in cameras_of(split))
    return int(opened.clips.first_rows[-1]) * frame_bytes // 2


def compare_samples(run: Ask, split: Path, file: Path) -> None:
    recipe = asdict(RECIPES["Diffusion"])
    run(recipe=recipe, save_to=file)
    windows = open_windows(str(split), recipe, frame_cache_bytes=0)
    theirs = np.load(file)
    for row, index in enumerate(theirs["index"].tolist()):
        for name, ours in {**windows[index]["rgb_obs"], "action": windows[index]["actions"]}.items():
            if not np.array_equal(ours, theirs[name][row]):
                raise click.ClickException(f"{name} differs from LeRobot's in sample {index}")


def tuned(label: str, run: Ask) -> Ask:
    backends = ["torchcodec"]
    if "Lance" not in label and "Rerun" not in label:  # these have only one
        backends.append("pyav")
    cores = available_cores()
    rates = {}
    for backend, workers in product(backends, (cores, cores * 3 // 2, cores * 2)):
        rates[backend, workers] = run(backend=backend, workers=workers)
        report(f"tuning {label}: {backend}, {workers} workers", rates[backend, workers])
    backend, workers = max(rates, key=rates.__getitem__)
    return partial(run, backend=backend, workers=workers)


def peer_runs(
    session: Session, python: Path, peers: list[str], cases: list[Case], ours: Ask
) -> dict[str, Ask]:
    scripts = {script: session.peer(python, script) for script in {PEERS[name].script for name in peers}}
    runs = {}
    for name in peers:
        peer = PEERS[name]
        folder = session.source
        if "Lance" in name:
            converter = python.with_name("lerobot-lance-convert")
            folder = session.made_by("lance", [converter, "--root", session.source, "--out"])
        for recipe in dict.fromkeys(case.recipe for case in cases):
            run = session.peer_run(scripts[peer.script], peer, recipe, folder)
            runs[f"{recipe}: {name}"] = run
        if name in ("LeRobotDataset", "LeRobot, Lance"):  # the others cannot be asked for a given sample
            compare_samples(run, session.shards(ours, "shards"), session.work / "samples.npz")
    if "recipes_lerobot" in scripts and any(case.small_copy for case in cases):
        export = [sys.executable, "-m", "playshards", "export", "--format=lerobot", session.small_copy(ours)]
        copies = {
            "LeRobotDataset": session.made_by("small-pictures", export),
            "LeRobot, streaming": session.made_by("small-video", [*export, "--video"]),
        }
        for name, folder in copies.items():
            run = session.peer_run(scripts["recipes_lerobot"], PEERS[name], "VLA", folder)
            runs[f"VLA: {name}, from a small copy"] = run
    return runs


def median_rates(runs: dict[str, Callable[[], Any]], repeats: int) -> Rates:
    """Each run in turn, again and again. One of ours gives a rate for its first epoch, and one for later."""
    found: dict[str, list[float]] = {}
    for _ in range(repeats):
        for name in sorted(runs):
            answer = runs[name]()
            if isinstance(answer, dict):
                for epochs, rate in answer.items():
                    found.setdefault(f"{name}, {epochs}", []).append(rate)
            else:
                found.setdefault(name, []).append(answer)
    return {name: statistics.median(rates) for name, rates in found.items()}


def report_rates(rates: Rates) -> None:
    for name, rate in rates.items():
        report(f"{name}, samples/s", rate)
        recipe, _, label = name.partition(": ")
        of_peers = [rates[f"{recipe}: {peer}"] for peer in PEERS if f"{recipe}: {peer}" in rates]
        if of_peers and label.startswith("playshards"):
            report("  / the best peer's on the source", rate / max(of_peers))


@click.command(help=__doc__, context_settings={"show_default": True})
@click.argument("source", type=click.Path(exists=True, file_okay=False, resolve_path=True, path_type=Path))
@click.option("-c", "--case", "names", multiple=True, type=click.Choice(list(CASES)), default=list(CASES)[:3])
@click.option("-p", "--peer", "peers", multiple=True, type=click.Choice(list(PEERS)), default=list(PEERS))
@click.option(
    "--peers-python", type=Path, help="Has lerobot[lancedb-convert] and Rerun. Without, only we run."
)
@click.option(
    "--beside", type=click.Path(exists=True, path_type=Path), help="Another checkout to compare with."
)
@click.option("--tune", is_flag=True, help="First find each peer's best backend and number of workers.")
@click.option(
    "--seconds", type=click.FloatRange(0), default=2.0, help="The least time for later epochs or a peer."
)
@click.option("--out", type=Path, default="out/recipes.json", help="For the plot.")
@measuring.work_option
@measuring.repeats_option
def main(
    source: Path,
    names: list[str],
    peers: list[str],
    peers_python: Path | None,
    beside: Path | None,
    tune: bool,
    seconds: float,
    out: Path,
    work: Path,
    repeats: int,
) -> None:
    cases = [CASES[name] for name in names]
    runs: dict[str, Callable[[], Any]] = {}
    with ExitStack() as stack:
        session = Session(stack, source, work.absolute() / f"recipes-{source.name}", seconds)
        ours = session.ours(ROOT)
        for case in cases:
            split = session.small_copy(ours) if case.small_copy else session.shards(ours, "shards")
            runs[f"{case.recipe}: {case.label}"] = session.our_run(ours, case, split)
        if beside:
            other = session.ours(beside)
            for recipe in dict.fromkeys(case.recipe for case in cases):
                split = session.shards(other, "other-shards")
                runs[f"{recipe}: the other checkout"] = session.our_run(other, Case(recipe), split)
        if peers_python:
            for name, run in peer_runs(session, peers_python.absolute(), peers, cases, ours).items():
                runs[name] = tuned(name, run) if tune else run
        rates = median_rates(runs, repeats)
    report_rates(rates)
    out.parent.mkdir(parents=True, exist_ok=True)
    out.write_text(json.dumps(rates, indent=1) + "\n")


if __name__ == "__main__":
    main()
