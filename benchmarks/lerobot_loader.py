"""LeRobot's side of `benchmarks.real_cameras`. It runs in LeRobot's environment, and imports none of ours.

Arguments: the dataset's folder, a JSON list of runs, and an npz to write a few windows to. It prints the
runs' windows per second as JSON.
"""

import json
import sys
import time
from itertools import islice

import numpy as np
import torch
from lerobot.datasets.lerobot_dataset import LeRobotDataset

ACTIONS = 10  # with a single frame
SECONDS = 4


def open_dataset(folder: str, frames: int, backend: str) -> LeRobotDataset:
    """Pictures stay uint8, as ours do, which spares LeRobot a conversion and most of its copying."""
    meta = LeRobotDataset("local/benchmark", folder).meta
    steps = dict.fromkeys([*meta.camera_keys, "observation.state"], frames) if frames > 1 else {}
    steps["action"] = frames if frames > 1 else ACTIONS
    times = {name: [step / meta.fps for step in range(count)] for name, count in steps.items()}
    return LeRobotDataset(
        "local/benchmark", folder, delta_timestamps=times, video_backend=backend, return_uint8=True
    )


def windows_per_second(folder: str, frames: int, batch_size: int, workers: int, backend: str) -> float:
    """Once the workers have opened their decoders, over whole rounds of one batch from each."""
    dataset = open_dataset(folder, frames, backend)
    endless = torch.utils.data.RandomSampler(dataset, num_samples=100 * len(dataset))
    batches = iter(torch.utils.data.DataLoader(dataset, batch_size, sampler=endless, num_workers=workers))
    list(islice(batches, workers))
    began, count = time.perf_counter(), 0
    while time.perf_counter() - began < SECONDS:
        count += sum(len(batch["action"]) for batch in islice(batches, workers))
    return count / (time.perf_counter() - began)


def save_windows(folder: str, frames: int, path: str) -> None:
    dataset = open_dataset(folder, frames, "torchcodec")
    windows = [dataset[start] for start in range(0, len(dataset), len(dataset) // 3)]
    whole = [window for window in windows if not window["action_is_pad"].any()]
    names = [*dataset.meta.camera_keys, "observation.state", "action", "index"]
    np.savez(
        path, allow_pickle=False, **{name: np.stack([window[name] for window in whole]) for name in names}
    )


if __name__ == "__main__":
    source, runs, windows_file = sys.argv[1], json.loads(sys.argv[2]), sys.argv[3]
    print(json.dumps([windows_per_second(source, **run) for run in runs]))
    save_windows(source, 16, windows_file)  # last, since a decoder opened here would not survive a fork
