"""Bounds that a change to the loader should keep, against what was measured."""

from collections.abc import Iterator
from typing import Any

from benchmarks.throughput.loaders import LOADERS
from benchmarks.throughput.matrix import DESIGN_THREADS, Condition
from benchmarks.throughput.results import Comparison, comparisons

_DESIGN_CONDITION = Condition(cold=False, ranks=1, threads=DESIGN_THREADS)
_LEAST_RATIOS = (  # workload, loader, yardstick, ratio of rates
    ("design", "decoded", "copy", 0.85),
    ("design", "decoded", "hdf5", 1.4),
    ("design", "decoded", "hdf5-processes", 1.4),
    ("one-frame", "decoded", "loader", 4),
)
_LARGEST_SIZES = {"loader": 0.8, "loader-small": 0.4}
_MOST_GIGABYTES = 1.5


def targets(results: dict[str, Any]) -> list[dict[str, Any]]:
    """Those that this run has the figures for."""
    return [
        {
            "case": group.label,
            "what": what,
            "relation": relation,
            "bound": bound,
            "measured": value,
            "met": {">=": value >= bound, ">": value > bound, "<=": value <= bound}[relation],
        }
        for group in comparisons(results)
        for what, relation, bound, value in _targets(group)
        if value is not None
    ]


def _targets(group: Comparison) -> Iterator[tuple[str, str, float, float | None]]:
    cells, as_designed = group.cells, group.condition == _DESIGN_CONDITION
    for workload, loader, other, bound in _LEAST_RATIOS:
        if as_designed and workload == group.workload and loader in cells:
            yield f"{LOADERS[loader].label} / {LOADERS[other].label}", ">=", bound, group.ratio(loader, other)
    if not (as_designed and group.workload == "design"):
        if peer := group.fastest_peer():
            yield f"WindowLoader / fastest peer ({peer})", ">", 1, group.ratio("loader", peer)
        return
    for loader, largest in _LARGEST_SIZES.items():
        if {loader, "npz"} <= cells.keys():
            size = cells[loader]["bytes_on_disk"] / cells["npz"]["bytes_on_disk"]
            yield f"Bytes of {LOADERS[loader].store} / deflated bytes", "<=", largest, size
    if "loader" in cells:
        gigabytes = cells["loader"]["median"]["peak_pss_bytes"] / 1e9
        yield "WindowLoader's peak memory, GB", "<=", _MOST_GIGABYTES, gigabytes
