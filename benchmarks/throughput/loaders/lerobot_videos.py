"""LeRobot's dataset with its defaults: AV1 video, which is lossy, torchcodec, and `delta_timestamps`.

Its float images become uint8 again in the worker, which quarters what the DataLoader has to move.
"""

from collections.abc import Iterator

import torch
from lerobot.datasets.lerobot_dataset import LeRobotDataset

from benchmarks.throughput.batching import on_workers
from benchmarks.throughput.job import Job
from benchmarks.throughput.loaders import folder_bytes
from benchmarks.throughput.windows import Arrays, Batch, episodes, load_frames

FPS = 30
NAME = "local/benchmark"


def prepare(job: Job) -> int:
    workload = job.workload

    def frame(number: int) -> dict:
        return {name: array[0] for name, array in load_frames(job.npz, workload.fields, number, 1).items()}

    features = {
        name: {"dtype": "video", "shape": array.shape, "names": ["height", "width", "channels"]}
        if name in workload.rgb
        else {"dtype": array.dtype.name, "shape": array.shape, "names": None}
        for name, array in frame(0).items()
    }
    dataset = LeRobotDataset.create(NAME, FPS, features, job.store / "dataset")
    for first, last in episodes(job.npz):
        for number in range(first, last + 1):
            dataset.add_frame({**frame(number), "task": "play"})
        dataset.save_episode(parallel_encoding=False)
    dataset.finalize()
    return folder_bytes(job.store)


def batches(job: Job) -> Iterator[Batch]:
    workload = job.workload
    times = [step / FPS for step in range(workload.max_size)]
    wanted = {"rel_actions": times} if workload.one_frame else dict.fromkeys(workload.fields, times)
    dataset = LeRobotDataset(NAME, job.store / "dataset", delta_timestamps=wanted, video_backend="torchcodec")

    def read(start: int, size: int) -> Arrays:
        item = dataset[start]
        frames = {name: item[name][:size] if name in wanted else item[name][None] for name in workload.fields}
        frames |= {name: frames[name].mul_(255).round_().to(torch.uint8) for name in workload.rgb}
        return {name: tensor.numpy() for name, tensor in frames.items()}

    return on_workers(job, read)
