"""The contenders.

Each module has `prepare(job)`, which writes `job.store` and returns the bytes that the workload's fields
take on disk, and `batches(job)`, which never ends. A module is imported only by the process that runs it.
"""

from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Literal


@dataclass(frozen=True)
class Loader:
    label: str
    role: Literal["ours", "yardstick", "peer"]
    module_name: str
    store: str  # loaders that name the same store share its files
    needs: tuple[str, ...] = ()  # optional packages, by import name
    lossy: bool = False

    @property
    def module(self) -> ModuleType:
        return import_module(f"{__name__}.{self.module_name}")


LOADERS = {
    "loader": Loader("WindowLoader", "ours", "shards", "shards-fast"),
    "loader-small": Loader("WindowLoader, small profile", "ours", "shards", "shards-small"),
    "stream": Loader("DataLoader over WindowStream", "ours", "shards", "shards-fast"),
    "stream-collate": Loader("DataLoader over WindowStream, our collate", "ours", "shards", "shards-fast"),
    "shard-dataset": Loader("DataLoader over ShardDataset", "ours", "shards", "shards-fast"),
    "npz": Loader("npz baseline", "yardstick", "npz", "npz"),
    "copy": Loader("Copy limit", "yardstick", "copy_limit", "arrays"),
    "shm": Loader("Arrays in shared memory", "peer", "shared_memory", "arrays"),
    "webdataset": Loader("webdataset, a window per sample", "peer", "window_tars", "tars", ("webdataset",)),
    "hdf5": Loader("HDF5, uncompressed", "peer", "hdf5", "hdf5", ("h5py", "hdf5plugin")),
    "hdf5-lz4": Loader("HDF5, Blosc LZ4", "peer", "hdf5", "hdf5-lz4", ("h5py", "hdf5plugin")),
    "lance": Loader("Lance", "peer", "lance_rows", "lance", ("lance",)),
    "lerobot": Loader("LeRobot (lossy)", "peer", "lerobot_videos", "lerobot", ("lerobot",), lossy=True),
}


def folder_bytes(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())
