"""The project's speed, size and memory targets, against what was measured."""

from collections.abc import Iterator
from typing import Any

from benchmarks.throughput.loaders import LOADERS
from benchmarks.throughput.matrix import DESIGN_THREADS, Condition
from benchmarks.throughput.results import Comparison, comparisons

_DESIGN_CONDITION = Condition(cold=False, ranks=1, threads=DESIGN_THREADS)
_LEAST_RATIOS = (  # workload, loader, yardstick, ratio of rates
    ("design", "loader", "npz", 40),
    ("design", "loader", "copy", 0.45),
    ("design", "loader", "copy", 0.6),
    ("design", "stream", "npz", 4),
    ("design", "stream", "npz", 6),
    ("design", "shard-dataset", "npz", 6),
    ("one-frame", "loader", "npz", 8),
    ("state", "loader", "npz", 500),
    ("hulc", "loader", "npz", 3),
)
_LEAST_OVER_FASTEST_PEER = 7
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
        if as_designed and workload == group.workload:
            yield f"{LOADERS[loader].label} / {LOADERS[other].label}", ">=", bound, group.ratio(loader, other)
    if not (as_designed and group.workload == "design"):
        if peer := group.fastest_peer():
            yield f"WindowLoader / fastest lossless peer ({peer})", ">", 1, group.ratio("loader", peer)
        return
    if peer := group.fastest_peer(lossless=False):
        ratio = group.ratio("loader", peer)
        yield f"WindowLoader / fastest peer ({peer})", ">=", _LEAST_OVER_FASTEST_PEER, ratio
    for loader, largest in _LARGEST_SIZES.items():
        if {loader, "npz"} <= cells.keys():
            size = cells[loader]["bytes_on_disk"] / cells["npz"]["bytes_on_disk"]
            yield f"Bytes of {LOADERS[loader].store} / deflated bytes", "<=", largest, size
    if "loader" in cells:
        gigabytes = cells["loader"]["median"]["peak_pss_bytes"] / 1e9
        yield "WindowLoader's peak memory, GB", "<=", _MOST_GIGABYTES, gigabytes
