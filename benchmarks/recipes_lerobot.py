"""LeRobot's side of `benchmarks.recipes`. It runs in LeRobot's environment, and imports no playshards.

Each line of input holds the keywords of one run, which is answered with a line of samples per second.
"""

import json
import multiprocessing
import sys
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from itertools import count
from typing import Any

import cv2
import numpy as np
import torch
from lerobot.datasets import LeRobotDataset, LeRobotDatasetMetadata, StreamingLeRobotDataset
from torch.utils.data import DataLoader, RandomSampler, default_collate, get_worker_info

from benchmarks.peers import BATCH_SIZE, resize_and_jitter, steady_rate

NAME = "local/benchmark"
SLOTS = 4  # for each worker: the two batches that it is asked for ahead, the loop's, and one to spare


def open_dataset(run: dict[str, Any]) -> Any:
    meta = LeRobotDatasetMetadata(NAME, run["folder"])
    recipe = run["recipe"]
    steps = {"action": recipe["actions"]}
    if len(recipe["observed"]) > 1:
        steps |= dict.fromkeys([*meta.camera_keys, "observation.state"], recipe["observed"])
    keywords = {
        "delta_timestamps": {name: [step / meta.fps for step in own] for name, own in steps.items()},
        "image_transforms": partial(resize_and_jitter, **recipe["augment"]) if recipe["augment"] else None,
        "video_backend": run["backend"],
        "return_uint8": True,
    }
    if run.get("streaming"):
        return StreamingLeRobotDataset(NAME, run["folder"], repeat=True, decode_threads=1, **keywords)
    return LeRobotDataset(NAME, run["folder"], **keywords)


def samples_per_second(run: dict[str, Any]) -> float:
    """Pictures go into reused shared memory and stay channels last, as ours do.

    The default collation would take fresh memory for every batch, and transpose into it.
    """
    dataset = open_dataset(run)
    workers = run["workers"]
    turns = count()
    buffers = {}
    for name in dataset.meta.camera_keys:
        size = (run["recipe"]["augment"] or {}).get("size", dataset.meta.features[name]["shape"][:2])
        shape = (workers, SLOTS, BATCH_SIZE, len(run["recipe"]["observed"]), *size, 3)
        buffers[name] = torch.zeros(shape, dtype=torch.uint8).share_memory_().movedim(-1, -3)

    def collate(samples: list[dict[str, Any]]) -> dict[str, Any]:
        slot = (getattr(get_worker_info(), "id", 0), next(turns) % SLOTS)
        for name, buffer in buffers.items():
            for row, sample in zip(buffer[slot], samples):
                row.copy_(sample.pop(name))
        return {**default_collate(samples), "slot": slot}

    def size_of(batch: dict[str, Any]) -> int:
        batch |= {name: buffer[tuple(batch["slot"])] for name, buffer in buffers.items()}
        return len(batch["action"])

    sampler = None if run.get("streaming") else RandomSampler(dataset, num_samples=100 * len(dataset))
    loader = DataLoader(dataset, BATCH_SIZE, sampler=sampler, num_workers=workers, collate_fn=collate)
    return steady_rate(map(size_of, loader), run)


def save_samples(run: dict[str, Any]) -> float:
    """For comparing with ours."""
    dataset = open_dataset(run)
    samples = default_collate([dataset[index] for index in (0, len(dataset) // 2, len(dataset) - 1)])
    names = [*dataset.meta.camera_keys, "action", "index"]
    np.savez(run["save_to"], allow_pickle=False, **{name: samples[name] for name in names})
    return 0


if __name__ == "__main__":
    torch.set_num_threads(1)
    cv2.setNumThreads(0)
    for request in map(json.loads, sys.stdin):
        # A fork spares each run the imports, and keeps open decoders out of the next one.
        with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as fresh:
            work = save_samples if "save_to" in request else samples_per_second
            print(fresh.submit(work, request).result(), flush=True)
