"""The one definition of a window for baselines and peers. It shares no code with `pipeline`'s."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from benchmarks.throughput.job import Job

Batch = dict[str, Any]
Arrays = Mapping[str, np.ndarray]  # by field


class Plan(NamedTuple):
    """The windows of a batch."""

    idx: np.ndarray
    sizes: np.ndarray
    rows: np.ndarray  # (B, T): the frames that each observes, with the last one repeated as padding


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
        self._job = job
        self._workload = job.workload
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
        self.starts, self.caps, self._owners = np.array(rows).T

    def __len__(self) -> int:
        return len(self.starts)

    def observed_frames(self) -> int:
        """How many different frames have their images read."""
        return len(np.unique(self.plan(np.arange(len(self)), self.caps).rows))

    def plan(self, idx: np.ndarray, sizes: np.ndarray) -> Plan:
        steps = np.arange(self._workload.observed(self._workload.max_size))
        return Plan(idx, sizes, self.starts[idx, None] + np.minimum(steps, sizes[:, None] - 1))

    def plans(self) -> Iterator[Plan]:
        """This rank's batches, in one shuffle after another, so that no peer pays for an epoch's end."""
        job = self._job
        waiting = np.empty(0, np.int64)
        for epoch in count():
            generator = np.random.default_rng([job.seed, epoch])
            waiting = np.r_[waiting, generator.permutation(len(self))[job.rank :: job.ranks]]
            while len(waiting) >= job.batch_size:
                idx = waiting[: job.batch_size]
                waiting = waiting[job.batch_size :]
                yield self.plan(idx, generator.integers(job.workload.min_size, self.caps[idx] + 1))

    def images(self, plan: Plan, buffers: Arrays) -> Batch:
        """A batch of views. Colour images stay channels last in memory, as ours do."""
        return {
            "rgb_obs": {name: torch.from_numpy(buffers[name]).movedim(-1, 2) for name in self._workload.rgb},
            "depth_obs": {name: torch.from_numpy(buffers[name]) for name in self._workload.depth},
            "idx": plan.idx,
            "window_size": plan.sizes,
        }

    def state(self, plan: Plan, arrays: Arrays) -> Batch:
        """The rest of a batch, gathered from whole arrays for all its windows at once."""
        steps = np.arange(self._workload.max_size)
        last = plan.sizes[:, None] - 1
        actions = arrays["rel_actions"][plan.rows[:, :1] + np.minimum(steps, last)].astype(np.float32)
        actions[steps > last, :-1] = 0
        info = {name: torch.from_numpy(arrays[name][plan.rows]) for name in ("robot_obs", "scene_obs")}
        return {
            "robot_obs": info["robot_obs"].float(),
            "actions": torch.from_numpy(actions),
            "state_info": info,
            "lang": torch.from_numpy(self._embeddings[self._owners[plan.idx]]),
        }

    def tensors(self, idx: int, size: int, arrays: Arrays) -> Batch:
        """One window, transformed and padded. `arrays` are channels first, and begin at its start."""
        workload = self._workload
        observed = workload.observed(size)
        length = workload.observed(workload.max_size)

        def stored(name: str) -> torch.Tensor:
            return torch.from_numpy(arrays[name][:observed])

        def finished(name: str, frames: torch.Tensor) -> torch.Tensor:
            transform: Callable[[Any], Any] | None = self._transforms.get(name)
            if transform:
                frames = transform(frames)
            return _padded(frames, length)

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
    if not missing:
        return frames
    return torch.cat([frames, frames[-1:].expand(missing, *frames.shape[1:])])
