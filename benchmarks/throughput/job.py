"""One piece of work for a fresh process."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np

from benchmarks.throughput.workloads import WORKLOADS, Workload


@dataclass(frozen=True)
class Job:
    action: Literal["prepare", "check", "time"]
    loader: str
    workload_name: str
    npz_folder: str
    store_folder: str  # the data in this loader's own format
    batch_size: int
    arrays_folder: str = ""  # the same data as an npy file per field
    threads: int = 1  # or DataLoader workers; for each rank
    ranks: int = 1
    rank: int = 0
    cold: bool = False
    seconds: float = 0.0
    seed: int = 0

    @property
    def workload(self) -> Workload:
        return WORKLOADS[self.workload_name]

    @property
    def npz(self) -> Path:
        return Path(self.npz_folder)

    @property
    def store(self) -> Path:
        return Path(self.store_folder)

    def array(self, field: str) -> np.ndarray:
        """All frames of a field, mapped."""
        return np.load(Path(self.arrays_folder, f"{field}.npy"), "c")

    @property
    def files(self) -> list[Path]:
        """What the loader reads while it runs."""
        folder = self.npz if self.loader == "npz" else self.store
        return [path for path in folder.rglob("*") if path.is_file()]
