"""Whether a loader's batches hold the right windows."""

from collections.abc import Iterator, Mapping
from itertools import islice
from typing import Any

import torch

from benchmarks.throughput.job import Job
from benchmarks.throughput.loaders import LOADERS, npz
from benchmarks.throughput.windows import Windows

BATCHES = 4  # enough for reused buffers to come round again
LOSSY_GREY_LEVELS = 8.0  # the mean error allowed in a lossy loader's images


def check(job: Job) -> dict[str, Any]:
    """Compare batches from the code that is timed with the npz files, at the same starts and sizes."""
    loader, windows, read = LOADERS[job.loader], Windows(job), npz.whole_windows(job)
    checked, image_error = 0, 0.0
    for batch in islice(loader.module.batches(job), BATCHES):
        found = dict(_tensors(batch))
        for row, (idx, size) in enumerate(zip(batch["idx"].tolist(), batch["window_size"].tolist())):
            where = f"the window of {size} frames from frame {windows.starts[idx]}"
            if not job.workload.min_size <= size <= windows.caps[idx]:
                return {"fault": f"{where} has a size that the workload does not allow"}
            for name, expected in _tensors(windows.tensors(idx, size, read(windows.starts[idx], size))):
                is_image = name.startswith(("rgb_obs", "depth_obs"))
                if job.loader == "copy" and not is_image:
                    continue
                if name not in found or (got := found[name][row]).shape != expected.shape:
                    same = False
                elif not loader.lossy:
                    same = got.dtype == expected.dtype and got.numpy().tobytes() == expected.numpy().tobytes()
                elif is_image:
                    image_error = max(image_error, (got.float() - expected).abs().mean().item())
                    same = image_error <= LOSSY_GREY_LEVELS
                else:
                    same = torch.allclose(got.float(), expected.float())
                if not same:
                    return {"fault": f"{name} differs from the npz files in {where}"}
            checked += 1
    return {"windows": checked, "mean_image_error": image_error}


def _tensors(tree: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, torch.Tensor]]:
    for name, value in tree.items():
        if isinstance(value, Mapping):
            yield from _tensors(value, f"{name}/")
        elif isinstance(value, torch.Tensor):
            yield prefix + name, value
