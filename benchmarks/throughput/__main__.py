"""The command line."""

import json
import sys
from pathlib import Path
from typing import Any

import click

from benchmarks.datasets import DEMO_DATA
from benchmarks.plot import draw, throughput_panels
from benchmarks.throughput.loaders import LOADERS
from benchmarks.throughput.matrix import Cell, Condition, cells
from benchmarks.throughput.results import with_ratios
from benchmarks.throughput.runner import open_runner
from benchmarks.throughput.session import Settings, measure
from benchmarks.throughput.table import markdown
from benchmarks.throughput.workloads import WORKLOADS
from playshards import ShardError
from playshards.shard_tools.limits import available_cores

_FOLDER = click.Path(file_okay=False, resolve_path=True, path_type=Path)
_COUNT = click.IntRange(min=1)


@click.command(context_settings={"show_default": True})
@click.option(
    "--data",
    type=click.Path(path_type=Path),
    default=DEMO_DATA,
    help="A CALVIN-layout folder or zip. `make demo` records the default.",
)
@click.option("--out", type=_FOLDER, default="out/throughput", help="For throughput.md, .json and .png.")
@click.option("--work", type=_FOLDER, default="out/benchmarks", help="Keeps prepared data: about 30 GB.")
@click.option("-w", "--workload", "workloads", type=click.Choice(list(WORKLOADS)), multiple=True)
@click.option("-l", "--loader", "loaders", type=click.Choice(list(LOADERS)), multiple=True)
@click.option(
    "-c",
    "--condition",
    "conditions",
    multiple=True,
    help="Page cache and cores, as in warm-2 or cold-1. warm-4x2 is four ranks of two cores.",
)
@click.option("--full", is_flag=True, help="Every loader on every workload under every condition.")
@click.option("--repeats", type=_COUNT, default=3)
@click.option("--seconds", type=click.FloatRange(0, 3600), default=1.5, help="The least timed span of a run.")
@click.option("--frames", type=_COUNT, default=9600, help="The data is cut or repeated to this many.")
@click.option("--batch-size", type=_COUNT, default=32)
@click.option(
    "--redraw",
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    help="Measure nothing: make the table and the plot from this JSON file.",
)
def main(
    out: Path,
    workloads: tuple[str, ...],
    loaders: tuple[str, ...],
    conditions: tuple[str, ...],
    full: bool,
    redraw: Path | None,
    **settings: Any,
) -> None:
    """Check that all loaders return the same windows, then time them side by side.

    -w, -l and -c can be repeated. Run it on an idle machine.
    """
    cores = available_cores()
    try:
        chosen = cells(workloads, [Condition.parse(name, cores) for name in conditions], loaders, cores, full)
    except ValueError as error:
        raise click.UsageError(str(error)) from None
    try:
        out.mkdir(parents=True, exist_ok=True)
        if redraw:
            results = _saved(redraw)
        else:
            results = with_ratios(_measured(chosen, Settings(**settings)))
            (out / "throughput.json").write_text(json.dumps(results, indent=1) + "\n")
        table = markdown(results)
        (out / "throughput.md").write_text(table)
        draw(throughput_panels(results), out / "throughput.png")
    except (ShardError, OSError) as error:
        raise click.ClickException(str(error)) from None
    click.echo(table)


def _measured(chosen: list[Cell], settings: Settings) -> dict[str, Any]:
    if sys.platform != "linux":
        raise click.ClickException("measuring needs Linux, for core affinity, PSS and the page cache")
    if not settings.data.exists():
        raise click.ClickException(f"{settings.data} does not exist: run `make demo`, or give --data")
    with open_runner() as run:
        return measure(chosen, settings, run)


def _saved(path: Path) -> dict[str, Any]:
    try:
        return with_ratios(json.loads(path.read_text()))
    except (ValueError, KeyError, TypeError):
        raise click.ClickException(f"{path} is not a JSON file that this command wrote") from None


if __name__ == "__main__":
    main()
