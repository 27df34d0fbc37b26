"""LeRobot's side of `benchmarks.recipes`. It runs in LeRobot's environment, and imports none of ours.

Each line of input holds the keywords of one run, which is answered with a line of samples per second.
"""

import json
import multiprocessing
import random
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from itertools import count, islice
from typing import Any

import cv2
import numpy as np
import torch
from lerobot.datasets import LeRobotDataset, LeRobotDatasetMetadata, StreamingLeRobotDataset
from torch.utils.data import DataLoader, RandomSampler, default_collate, get_worker_info
from torchvision.transforms.v2.functional import resize

NAME, BATCH_SIZE = "local/benchmark", 32
SLOTS = 4  # for each worker: the two batches that it is asked for ahead, the loop's, and one to spare
GREY = np.array([0.299, 0.587, 0.114])


def resize_and_jitter(image: torch.Tensor, size: list[int], jitter: list[float]) -> torch.Tensor:
    """torchvision's `Resize` and `ColorJitter`. OpenCV does the second several times as fast as it does."""
    pixels = np.ascontiguousarray(resize(image, size, antialias=True).permute(1, 2, 0))
    for step in random.sample(range(3), 3):
        factor = 1 + random.uniform(-jitter[step], jitter[step])
        if step == 2:
            pixels = cv2.transform(pixels, factor * np.eye(3) + (1 - factor) * GREY)
        else:
            towards = GREY @ cv2.mean(pixels)[:3] if step else 0
            cv2.addWeighted(pixels, factor, pixels, 0, (1 - factor) * towards, dst=pixels)
    return torch.from_numpy(pixels).permute(2, 0, 1)


def open_dataset(run: dict[str, Any]) -> Any:
    meta, recipe = LeRobotDatasetMetadata(NAME, run["folder"]), run["recipe"]
    steps = {"action": recipe["actions"]}
    if len(recipe["observed"]) > 1:
        steps |= dict.fromkeys([*meta.camera_keys, "observation.state"], recipe["observed"])
    keywords = {
        "delta_timestamps": {name: [step / meta.fps for step in own] for name, own in steps.items()},
        "image_transforms": partial(resize_and_jitter, **recipe["augment"]) if recipe["augment"] else None,
        "video_backend": run["backend"],
        "return_uint8": True,
    }
    if run["streaming"]:
        return StreamingLeRobotDataset(NAME, run["folder"], repeat=True, decode_threads=1, **keywords)
    return LeRobotDataset(NAME, run["folder"], **keywords)


def samples_per_second(run: dict[str, Any]) -> float:
    """Once the workers have opened their decoders, over whole rounds of one batch from each.

    Pictures go into reused shared memory and stay channels last, as ours do. The default collation would
    take fresh memory for every batch, and transpose into it.
    """
    dataset, workers, turns = open_dataset(run), run["workers"], count()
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

    sampler = None if run["streaming"] else RandomSampler(dataset, num_samples=100 * len(dataset))
    batches = iter(DataLoader(dataset, BATCH_SIZE, sampler=sampler, num_workers=workers, collate_fn=collate))
    list(islice(batches, 2 * workers))
    began, samples = time.perf_counter(), 0
    while time.perf_counter() - began < run["seconds"]:
        for batch in islice(batches, workers):
            batch |= {name: buffer[tuple(batch["slot"])] for name, buffer in buffers.items()}
            samples += len(batch["action"])
    return samples / (time.perf_counter() - began)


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
