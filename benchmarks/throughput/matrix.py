"""Which loaders run on which workloads, under which conditions."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from benchmarks.throughput.loaders import LOADERS
from benchmarks.throughput.workloads import WORKLOADS
from playshards.shard_tools.errors import counted

DESIGN_THREADS = 2
_DESIGN_ONLY = (
    "direct-small",
    "stream",
    "stream-collate",
    "shard-dataset",
    "shard-dataset-uncached",
    "shm",
    "hdf5-lz4",
)


@dataclass(frozen=True)
class Condition:
    cold: bool
    ranks: int
    threads: int

    @classmethod
    def parse(cls, name: str, cores: int) -> "Condition":
        match = re.fullmatch(r"(warm|cold)-(?:([1-9]\d*)x)?([1-9]\d*)", name)
        if not match:
            raise ValueError(f"condition {name!r} must look like warm-2, cold-1, or warm-4x2 for four ranks")
        condition = cls(match[1] == "cold", int(match[2] or 1), int(match[3]))
        if condition.ranks * condition.threads > cores:
            raise ValueError(f"condition {name} needs more than the {cores} cores here")
        return condition

    @property
    def _cache(self) -> str:
        return "cold" if self.cold else "warm"

    def __str__(self) -> str:
        if self.ranks > 1:
            return f"{self._cache}-{self.ranks}x{self.threads}"
        return f"{self._cache}-{self.threads}"

    @property
    def label(self) -> str:
        cores = counted(self.threads, "core")
        if self.ranks > 1:
            return f"{self._cache} cache, {self.ranks} ranks of {cores}"
        return f"{self._cache} cache, {cores}"


class Cell(NamedTuple):
    workload: str
    condition: Condition
    loader: str


def standard_conditions(cores: int) -> list[Condition]:
    """The first is that of the headline figures."""
    usual = min(DESIGN_THREADS, cores)
    conditions = [Condition(False, 1, usual), Condition(True, 1, usual), Condition(False, 1, 1)]
    conditions += [Condition(False, 1, threads) for threads in (4, 8, 16) if threads <= cores]
    if cores > 1:
        ranks = 2 if cores < 8 else 4
        conditions.append(Condition(False, ranks, min(4, cores // ranks)))
    return list(dict.fromkeys(conditions))


def cells(
    workloads: Sequence[str], conditions: Sequence[Condition], loaders: Sequence[str], cores: int, full: bool
) -> list[Cell]:
    """An axis that is named is run as named. One that is left empty is thinned out, unless `full`."""
    standard = standard_conditions(cores)

    def usual_condition(workload: str, condition: Condition) -> bool:
        also = workload == "one-frame" and condition.ranks == 1 and condition.threads <= DESIGN_THREADS
        return condition == standard[0] or workload == "design" or also

    def usual_loader(workload: str, condition: Condition, loader: str) -> bool:
        headline = condition == standard[0]
        if loader in _DESIGN_ONLY:
            return headline and workload == "design"
        return loader != "copy" or headline or (workload == "design" and not condition.cold)

    return [
        Cell(workload, condition, loader)
        for workload in dict.fromkeys(workloads or WORKLOADS)
        for condition in dict.fromkeys(conditions or standard)
        for loader in LOADERS
        if _can_run(workload, loader)
        and (full or conditions or usual_condition(workload, condition))
        and (loader in loaders if loaders else full or usual_loader(workload, condition, loader))
    ]


def _can_run(workload: str, loader: str) -> bool:
    if loader == "direct-small":
        return workload == "design"
    if loader.startswith("auto") and not WORKLOADS[workload].images:
        return False
    return WORKLOADS[workload].has_peers or LOADERS[loader].role == "ours" or loader == "npz"
