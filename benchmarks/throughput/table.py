"""Results as Markdown."""

from collections.abc import Iterable, Sequence
from typing import Any

from benchmarks.throughput.loaders import LOADERS
from benchmarks.throughput.results import comparisons

_COLUMNS = (
    "Loader",
    "windows/s",
    "range",
    "x npz",
    "x copy limit",
    "x fastest peer",
    "CPU ms/window",
    "first batch, s",
    "peak PSS, MB",
    "on disk, MB",
    "checksums",
    "read from disk, KB/window",
)


def figure(value: float | None) -> str:
    if value is None:
        return ""
    if value >= 100:
        return f"{value:,.0f}"
    return f"{value:.3g}"


def markdown(results: dict[str, Any]) -> str:
    machine = results["machine"]
    parts = [
        "# Throughput",
        f"{results['frames']:,} frames from `{results['data']}`, batches of {results['batch_size']}. "
        f"Medians of {results['repeats']} interleaved runs of at least {results['seconds']:g} s. "
        f"{machine['cpu']}, {machine['cores']} cores.",
    ]
    for group in comparisons(results):
        parts += [f"## {group.label}", _table(_COLUMNS, map(_row, group.cells.values()))]
    return "\n\n".join([*parts, "## Notes", "\n".join(f"- {note}" for note in _notes(results))]) + "\n"


def _row(cell: dict[str, Any]) -> list[str]:
    median = cell["median"]
    rates = [run["windows_per_second"] for run in cell["runs"]]
    return [
        LOADERS[cell["loader"]].label,
        figure(median["windows_per_second"]),
        f"{figure(min(rates))}-{figure(max(rates))}",
        *map(figure, cell["ratios"].values()),
        figure(median["cpu_seconds_per_window"] * 1e3),
        f"{median['first_batch_seconds']:.2f}",
        figure(median["peak_pss_bytes"] / 1e6),
        figure(cell["bytes_on_disk"] / 1e6),
        "yes" if LOADERS[cell["loader"]].checksums else "no",
        f"{median['disk_bytes_per_window'] / 1e3:,.0f}",
    ]


def _notes(results: dict[str, Any]) -> list[str]:
    checks = results["checks"]
    notes = [
        f"{sum(check['windows'] for check in checks):,} windows equalled the npz files bit for bit.",
        "Memory is the proportional set size of the whole process tree, without the page cache.",
        "Bytes on disk are those of the workload's fields.",
    ]
    if any(check["loader"] == "webdataset" for check in checks):
        notes.append("webdataset's bytes on disk are scaled from about 1 GB of samples to all windows.")
    packages = [f"{name} {version}" for name, version in results["versions"].items()]
    notes.append(f"Python {results['machine']['python']}, {', '.join(sorted(packages))}.")
    return notes + [f"Skipped {reason}." for reason in results["skipped"]]


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in [header, ["---"] * len(header), *rows])
