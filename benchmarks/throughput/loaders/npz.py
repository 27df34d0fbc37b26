"""The npz baseline, which is what CALVIN does: `np.load` per frame, stack, pad, DataLoader.

For one frame with ten actions it keeps the actions in RAM and opens one file, as FLOWER's loader does.
"""

from collections.abc import Callable, Iterator
from zipfile import ZipFile

import numpy as np

from benchmarks.throughput.batching import on_workers
from benchmarks.throughput.job import Job
from benchmarks.throughput.windows import Arrays, Batch, channels_first, frame_count, frame_path, load_frames


def prepare(job: Job) -> int:
    """Only the deflated bytes of the workload's fields count, though the files hold others too."""
    frames = frame_count(job.npz)
    total = 0
    np.save(job.store / "rel_actions.npy", load_frames(job.npz, ["rel_actions"], 0, frames)["rel_actions"])
    for frame in range(frames):
        with ZipFile(frame_path(job.npz, frame)) as file:
            total += sum(file.getinfo(f"{name}.npy").compress_size for name in job.workload.fields)
    return total


def whole_windows(job: Job) -> Callable[[int, int], Arrays]:
    return lambda start, size: channels_first(load_frames(job.npz, job.workload.fields, start, size))


def batches(job: Job) -> Iterator[Batch]:
    if not job.workload.one_frame:
        return on_workers(job, whole_windows(job))
    actions = np.load(job.store / "rel_actions.npy")
    observed = [name for name in job.workload.fields if name != "rel_actions"]

    def read(start: int, size: int) -> Arrays:
        return channels_first(load_frames(job.npz, observed, start, 1)) | {"rel_actions": actions[start:]}

    return on_workers(job, read)
