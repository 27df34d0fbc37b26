"""Whether a loader's batches hold the right windows."""

from collections.abc import Iterator, Mapping
from itertools import islice
from typing import Any

import torch

from benchmarks.throughput.job import Job
from benchmarks.throughput.loaders import LOADERS, npz
from benchmarks.throughput.windows import Windows

BATCHES = 4  # enough for reused buffers to come round again


def check(job: Job) -> dict[str, Any]:
    """Compare batches from the code that is timed with the npz files, at the same starts and sizes."""
    loader = LOADERS[job.loader]
    windows = Windows(job)
    read = npz.whole_windows(job)
    checked = 0
    for batch in islice(loader.module.batches(job), BATCHES):
        found = dict(_tensors(batch))
        for row, (idx, size) in enumerate(zip(batch["idx"].tolist(), batch["window_size"].tolist())):
            where = f"the window of {size} frames from frame {windows.starts[idx]}"
            if not job.workload.min_size <= size <= windows.caps[idx]:
                return {"fault": f"{where} has a size that the workload does not allow"}
            for name, expected in _tensors(windows.tensors(idx, size, read(windows.starts[idx], size))):
                if job.loader == "copy" and not name.startswith(("rgb_obs", "depth_obs")):
                    continue
                if name not in found or _bits(found[name][row]) != _bits(expected):
                    return {"fault": f"{name} differs from the npz files in {where}"}
            checked += 1
    return {"windows": checked}


def _bits(tensor: torch.Tensor) -> tuple[object, ...]:
    return tensor.shape, tensor.dtype, tensor.numpy().tobytes()


def _tensors(tree: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, torch.Tensor]]:
    for name, value in tree.items():
        if isinstance(value, Mapping):
            yield from _tensors(value, f"{name}/")
        elif isinstance(value, torch.Tensor):
            yield prefix + name, value
