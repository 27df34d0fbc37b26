"""The one definition of a window for baselines and peers. It shares no code with `pipeline`'s."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import count, islice
from pathlib import Path
from typing import Any

import numpy as np
import torch

from benchmarks.throughput.job import Job

Batch = dict[str, Any]
Arrays = Mapping[str, np.ndarray]  # by field, with time first and colour images as (T, C, H, W)
Plan = list[tuple[int, int]]  # the index and size of each window of a batch


def episodes(npz: Path) -> list[list[int]]:
    return np.load(npz / "ep_start_end_ids.npy").tolist()


def frame_count(npz: Path) -> int:
    return episodes(npz)[-1][1] + 1


def frame_path(npz: Path, frame: int) -> Path:
    return npz / f"episode_{frame:07d}.npz"


def load_frames(npz: Path, fields: Sequence[str], start: int, size: int) -> dict[str, np.ndarray]:
    """As CALVIN reads them, and as they are stored."""
    columns: dict[str, list[np.ndarray]] = {name: [] for name in fields}
    for frame in range(start, start + size):
        with np.load(frame_path(npz, frame)) as content:
            for name, column in columns.items():
                column.append(content[name])
    return {name: np.stack(column) for name, column in columns.items()}


def channels_first(arrays: Arrays) -> dict[str, np.ndarray]:
    return {name: array.transpose(0, 3, 1, 2) if array.ndim == 4 else array for name, array in arrays.items()}


class Windows:
    """A workload's windows: where they start, the order they come in, and their tensors."""

    def __init__(self, job: Job) -> None:
        self._job, self._workload = job, job.workload
        self._transforms = job.workload.transforms(job.npz, random=job.action == "time")
        spans = episodes(job.npz)
        self._embeddings = np.empty((len(spans), 0), np.float32)
        if job.workload.language:
            annotations = np.load(job.npz / "lang_annotations/auto_lang_ann.npy", allow_pickle=True).item()
            spans = annotations["info"]["indx"]
            self._embeddings = annotations["language"]["emb"][:, 0].astype(np.float32)
        rows = [
            (start, min(job.workload.max_size, last - start), owner)
            for owner, (first, last) in enumerate(spans)
            for start in range(first, last - job.workload.min_size + 1)
        ]
        self.starts, self.caps, self._owners = ([row[column] for row in rows] for column in range(3))

    def __len__(self) -> int:
        return len(self.starts)

    def plans(self) -> Iterator[Plan]:
        """This rank's batches, in one shuffle after another, so that no peer pays for an epoch's end."""
        job, caps = self._job, np.array(self.caps)

        def shuffled() -> Iterator[tuple[int, int]]:
            for epoch in count():
                generator = np.random.default_rng([job.seed, epoch])
                order = generator.permutation(len(self))
                sizes = generator.integers(job.workload.min_size, caps[order] + 1)
                yield from zip(order.tolist(), sizes.tolist())

        own = islice(shuffled(), job.rank, None, job.ranks)
        while True:
            yield list(islice(own, job.batch_size))

    def tensors(self, idx: int, size: int, arrays: Arrays) -> Batch:
        """Transform and pad. `arrays` begin at the window's start, and may run past its end."""
        workload = self._workload
        observed, length = workload.observed(size), workload.observed(workload.max_size)

        def stored(name: str) -> torch.Tensor:
            return torch.from_numpy(arrays[name][:observed])

        def finished(name: str, frames: torch.Tensor) -> torch.Tensor:
            transform: Callable[[Any], Any] | None = self._transforms.get(name)
            return _padded(transform(frames) if transform else frames, length)

        actions = _padded(torch.from_numpy(arrays["rel_actions"][:size]).float(), workload.max_size)
        actions[size:, :-1] = 0  # the last column is the gripper, which holds
        return {
            "rgb_obs": {name: finished(name, stored(name)) for name in workload.rgb},
            "depth_obs": {name: finished(name, stored(name).float()) for name in workload.depth},
            "robot_obs": finished("robot_obs", stored("robot_obs").float()),
            "actions": actions,
            "state_info": {name: _padded(stored(name), length) for name in ("robot_obs", "scene_obs")},
            "lang": torch.from_numpy(self._embeddings[self._owners[idx]]),
            "idx": idx,
            "window_size": size,
        }


def _padded(frames: torch.Tensor, length: int) -> torch.Tensor:
    missing = length - len(frames)
    return torch.cat([frames, frames[-1:].expand(missing, *frames.shape[1:])]) if missing else frames
