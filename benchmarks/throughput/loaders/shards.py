"""Ours: every way to load shards."""

from collections.abc import Iterable, Iterator
from typing import Any

from torch.utils.data import DataLoader

from benchmarks.throughput.job import Job
from benchmarks.throughput.loaders import folder_bytes
from benchmarks.throughput.windows import Batch, Windows, frame_count
from benchmarks.throughput.workloads import DATA_PER_BUDGET
from playshards import ShardDataset, WindowDataset, WindowLoader, WindowStream, collate, convert


def prepare(job: Job) -> int:
    profile = "small" if job.loader == "loader-small" else "fast"
    convert(job.npz, job.store, fields=job.workload.fields, profile=profile)
    return folder_bytes(job.store)


def batches(job: Job) -> Iterator[Batch]:
    epoch = _loader(job)
    while True:
        yield from epoch


def _loader(job: Job) -> Iterable[Batch]:
    workers: dict[str, Any] = {"num_workers": job.threads, "persistent_workers": True}
    if job.loader == "shard-dataset":
        return DataLoader(ShardDataset(job.store, **_keywords(job)), job.batch_size, shuffle=True, **workers)
    dataset = WindowDataset(job.store, **_keywords(job))
    order: dict[str, Any] = {"shuffle": "global"}
    if job.loader.startswith("auto"):
        frame_bytes = sum(dataset.split.fields[name].frame_bytes for name in job.workload.fields)
        quarter = Windows(job).observed_frames() * frame_bytes // DATA_PER_BUDGET
        budget = quarter if job.loader == "auto" else 2 * frame_count(job.npz) * frame_bytes
        order = {"shuffle": "auto", "decoded_bytes": budget}
    stream = WindowStream(dataset, seed=job.seed, rank=job.rank, world_size=job.ranks, **order)
    if job.loader == "stream":
        return DataLoader(stream, job.batch_size, **workers)
    if job.loader == "stream-collate":
        return DataLoader(stream, job.batch_size, collate_fn=collate, **workers)
    # With no images the loader's own choice is to use no threads at all.
    return WindowLoader(stream, job.batch_size, threads=job.threads if job.workload.images else None)


def _keywords(job: Job) -> dict[str, Any]:
    workload = job.workload
    one_frame = {"rgb_obs": [0], "state_obs": [0], "actions": range(workload.max_size)}
    return {
        "obs_space": {
            "rgb_obs": workload.rgb,
            "depth_obs": workload.depth,
            "state_obs": ["robot_obs"],
            "actions": ["rel_actions"],
        },
        "key": "lang" if workload.language else "vis",
        "min_window_size": workload.min_size,
        "max_window_size": workload.max_size,
        "offsets": one_frame if workload.one_frame else None,
        "transforms": workload.transforms(job.npz, random=job.action == "time"),
    }
