"""What the other loaders in `benchmarks.recipes` share. It imports nothing of playshards."""

import random
import time
from collections.abc import Iterator
from itertools import islice
from typing import Any

import cv2
import numpy as np
import torch
from torchvision.transforms.v2.functional import resize

BATCH_SIZE = 32
GREY = np.array([0.299, 0.587, 0.114])


def resize_and_jitter(image: torch.Tensor, size: list[int], jitter: list[float]) -> torch.Tensor:
    """torchvision's `Resize` and `ColorJitter`. OpenCV does the second several times as fast as it does."""
    pixels = np.ascontiguousarray(resize(image, size, antialias=True).permute(1, 2, 0))
    for step in random.sample(range(3), 3):
        factor = 1 + random.uniform(-jitter[step], jitter[step])
        if step == 0:
            cv2.addWeighted(pixels, factor, pixels, 0, 0, dst=pixels)
        elif step == 1:
            mean = GREY @ cv2.mean(pixels)[:3]
            cv2.addWeighted(pixels, factor, pixels, 0, (1 - factor) * mean, dst=pixels)
        else:
            pixels = cv2.transform(pixels, factor * np.eye(3) + (1 - factor) * GREY)
    return torch.from_numpy(pixels).permute(2, 0, 1)


def steady_rate(batch_sizes: Iterator[int], run: dict[str, Any]) -> float:
    """Samples per second once the workers are warm, over whole rounds of batches from each.

    A round has `run["burst"]` batches per worker, for a loader that makes several at a time.
    """
    per_round = run["workers"] * run.get("burst", 1)
    list(islice(batch_sizes, 2 * per_round))
    began = time.perf_counter()
    samples = 0
    while time.perf_counter() - began < run["seconds"]:
        samples += sum(islice(batch_sizes, per_round))
    return samples / (time.perf_counter() - began)
