"""Ours: every way to load shards. A rank's own memory, `decoded_bytes`, holds a quarter of the frames."""

from collections.abc import Iterable, Iterator
from typing import Any

from torch.utils.data import DataLoader

from benchmarks.throughput.job import Job
from benchmarks.throughput.loaders import folder_bytes, uses_frame_cache
from benchmarks.throughput.windows import Batch, Windows
from benchmarks.throughput.workloads import DATA_PER_BUDGET
from playshards import ShardDataset, WindowDataset, WindowLoader, WindowStream, collate, convert


def prepare(job: Job) -> int:
    profile = "small" if job.loader == "direct-small" else "fast"
    convert(job.npz, job.store, fields=job.workload.fields, profile=profile)
    return folder_bytes(job.store)


def batches(job: Job) -> Iterator[Batch]:
    epoch = _loader(job)
    while True:
        yield from epoch


def _loader(job: Job) -> Iterable[Batch]:
    workers: dict[str, Any] = {"num_workers": job.threads, "persistent_workers": True}
    keywords = _keywords(job)
    if not uses_frame_cache(job.loader):
        keywords["frame_cache_bytes"] = 0
    if job.loader.startswith("shard-dataset"):
        return DataLoader(ShardDataset(job.store, **keywords), job.batch_size, shuffle=True, **workers)

    dataset = WindowDataset(job.store, **keywords)
    frame_bytes = sum(dataset.split.fields[name].frame_bytes for name in job.workload.fields)
    order: dict[str, Any] = {"seed": job.seed, "rank": job.rank, "world_size": job.ranks}
    if job.loader != "auto-default":
        order["decoded_bytes"] = Windows(job).observed_frames() * frame_bytes // DATA_PER_BUDGET
    if job.loader.startswith("direct"):
        order |= {"shuffle": "global", "decoded_bytes": frame_bytes}
    if job.loader.startswith("stream"):
        stream = WindowStream(dataset, batch_size=job.batch_size, **order)
        collate_fn = collate if job.loader == "stream-collate" else None
        return DataLoader(stream, job.batch_size, collate_fn=collate_fn, **workers)
    # With no images the loader's own choice is to use no threads at all.
    threads = job.threads if job.workload.images else None
    return WindowLoader(dataset, job.batch_size, threads, **order)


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
