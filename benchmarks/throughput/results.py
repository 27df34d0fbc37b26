"""Saved results, arranged for comparing."""

from dataclasses import dataclass, field
from typing import Any

from benchmarks.throughput.loaders import LOADERS
from benchmarks.throughput.matrix import Condition
from benchmarks.throughput.workloads import WORKLOADS


@dataclass
class Comparison:
    """The loaders that ran on one workload under one condition."""

    workload: str
    condition: Condition
    cells: dict[str, dict[str, Any]] = field(default_factory=dict)

    @property
    def label(self) -> str:
        return f"{WORKLOADS[self.workload].label}; {self.condition.label}"

    def rate(self, loader: str) -> float:
        return self.cells[loader]["median"]["windows_per_second"]

    def fastest_peer(self) -> str | None:
        return max((name for name in self.cells if LOADERS[name].role == "peer"), key=self.rate, default=None)

    def ratio(self, loader: str, other: str | None) -> float | None:
        """Of the median rates, if both ran."""
        if loader in self.cells and other in self.cells:
            return self.rate(loader) / self.rate(other)
        return None


def comparisons(results: dict[str, Any]) -> list[Comparison]:
    found: dict[tuple[str, str], Comparison] = {}
    for cell in results["cells"]:
        fresh = Comparison(cell["workload"], Condition.parse(cell["condition"], results["machine"]["cores"]))
        found.setdefault((cell["workload"], cell["condition"]), fresh).cells[cell["loader"]] = cell
    return list(found.values())


def with_ratios(results: dict[str, Any]) -> dict[str, Any]:
    cells = [
        cell
        | {
            "ratios": {
                "npz": group.ratio(loader, "npz"),
                "copy_limit": group.ratio(loader, "copy"),
                "fastest_lossless_peer": group.ratio(loader, group.fastest_peer()),
            }
        }
        for group in comparisons(results)
        for loader, cell in group.cells.items()
    ]
    return results | {"cells": cells}
