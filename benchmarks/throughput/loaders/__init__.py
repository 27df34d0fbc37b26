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
    checksums: bool = False  # whether it checks what it reads

    @property
    def module(self) -> ModuleType:
        return import_module(f"{__name__}.{self.module_name}")


def _ours(label: str, store: str = "shards-fast") -> Loader:
    return Loader(label, "ours", "shards", store, checksums=True)


_H5PY = ("h5py", "hdf5plugin")
LOADERS = {
    "auto-default": _ours("playshards, later epochs"),
    "auto": _ours("playshards, from the cache's files"),
    "auto-uncached": _ours("playshards, no cache, a quarter fit"),
    "direct": _ours("playshards, each window decodes its own"),
    "direct-small": _ours("playshards, each window decodes its own, small profile", "shards-small"),
    "stream": _ours("DataLoader over WindowStream"),
    "stream-collate": _ours("DataLoader over WindowStream, our collate"),
    "shard-dataset": _ours("DataLoader over ShardDataset"),
    "shard-dataset-uncached": _ours("DataLoader over ShardDataset, without the frame cache"),
    "npz": Loader("CALVIN's npz loader", "yardstick", "npz", "npz", checksums=True),
    "shm": Loader("CALVIN's shared-memory loader", "yardstick", "arrays", "arrays"),
    "copy": Loader("Copy limit", "yardstick", "arrays", "arrays"),
    "memmap": Loader("np.memmap", "peer", "arrays", "arrays"),
    "hdf5": Loader("HDF5, read_direct on threads", "peer", "hdf5", "hdf5", _H5PY),
    "hdf5-processes": Loader("HDF5, on processes", "peer", "hdf5", "hdf5", _H5PY),
    "hdf5-lz4": Loader("HDF5, Blosc LZ4, on processes", "peer", "hdf5", "hdf5-lz4", _H5PY),
    "lance": Loader("Lance", "peer", "lance_rows", "lance", ("lance",)),
    "webdataset": Loader("webdataset, a window per sample", "peer", "window_tars", "tars", ("webdataset",)),
}


def uses_frame_cache(loader: str) -> bool:
    return loader in ("auto", "auto-default", "stream", "stream-collate", "shard-dataset")


def folder_bytes(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())
