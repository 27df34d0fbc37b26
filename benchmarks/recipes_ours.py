"""Our side of `benchmarks.recipes`. It uses only public names, so it also runs in another checkout.

Each line of input holds the keywords of one run, which is answered with a line of JSON.
"""

import json
import multiprocessing
import os
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import numpy as np

from playshards import WindowDataset, WindowLoader, WindowStream, convert, transforms

BATCH_SIZE = 32


def open_windows(split: str, recipe: dict[str, Any], **keywords: Any) -> WindowDataset:
    if recipe["augment"]:
        resize = transforms.Resize(recipe["augment"]["size"])
        jitter = transforms.ColorJitter(*recipe["augment"]["jitter"])
        keywords["transforms"] = {"rgb_obs": transforms.Compose([resize, jitter])}
    offsets = {"rgb_obs": recipe["observed"], "state_obs": recipe["observed"], "actions": recipe["actions"]}
    return WindowDataset(
        split, min_window_size=1, max_window_size=1, include_last_frame=True, offsets=offsets, **keywords
    )


def samples_per_second(loader: WindowLoader, least_seconds: float) -> float:
    """Over whole epochs, each with the wait for its first batch."""
    began = time.perf_counter()
    samples = 0
    while not samples or time.perf_counter() - began < least_seconds:
        samples += sum(len(batch["actions"]) for batch in loader)
    return samples / (time.perf_counter() - began)


def time_epochs(run: dict[str, Any]) -> dict[str, float]:
    """A job of its own, which begins with an empty frame cache."""
    with tempfile.TemporaryDirectory() as temporary:
        os.environ["TMPDIR"] = temporary
        windows = open_windows(run["split"], run["recipe"])
        if run["weighted"]:  # the episodes weigh 1, 2, 3 and 4 in turn
            lengths = np.diff(windows.split.episodes)[:, 0] + 1
            weights = (1 + np.arange(len(lengths)) % 4).repeat(lengths)
            windows = open_windows(run["split"], run["recipe"], weights=weights)
        loader = WindowLoader(WindowStream(windows, "auto", **run["settings"]), BATCH_SIZE)
        first = samples_per_second(loader, 0)
        later = samples_per_second(loader, run["seconds"])
        return {"first epoch": first, "later epochs": later}


def convert_source(run: dict[str, Any]) -> str:
    return str(convert(run["source"], run["dest"], overwrite=True, **run["options"])[0].destination)


if __name__ == "__main__":
    for request in map(json.loads, sys.stdin):
        work = convert_source if "source" in request else time_epochs
        with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as fresh:
            print(json.dumps(fresh.submit(work, request).result()), flush=True)
