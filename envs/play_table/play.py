"""Scripted play: one unbroken episode of tasks, with moves to random rest poses between them."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from playshards.envs.play_table import layout
from playshards.envs.play_table.env import PlayTableEnv
from playshards.envs.play_table.scripted_policy import scripted_action, tidying_action
from playshards.envs.play_table.tasks import OPPOSITES, TASKS

# CALVIN's annotations span at least 33 frames, so every usual window size fits in one.
MIN_ANNOTATION_STEPS = 33
MAX_TASK_STEPS = 90
MAX_TIDYING_STEPS = 45
CLEAR_HEIGHT = 0.095
REST_LOW = (-0.22, -0.02, 0.14)
REST_HIGH = (0.22, 0.16, 0.24)
SUMMARISED_FIELDS = ("robot_obs", "scene_obs", "actions")


class PlannedEpisode(NamedTuple):
    folder: Path
    first: int
    frames: int
    seed: tuple[int, ...]


class Annotation(NamedTuple):
    first: int
    last: int
    task: str
    sentence: str


class EpisodeRecorder:
    """Lives in a worker process, and writes the frames of one episode per call."""

    def __init__(self, cameras: Sequence[str], use_egl: bool, tasks: Sequence[str], noise: float) -> None:
        self._env = PlayTableEnv(cameras, use_egl=use_egl)
        self._tasks = tasks
        self._noise = noise

    def record(self, episode: PlannedEpisode) -> tuple[list[Annotation], dict[str, np.ndarray]]:
        """An annotation for each task that the success check confirmed, and the summarised fields."""
        self._folder = episode.folder
        self._index = episode.first
        self._end = episode.first + episode.frames
        self._rng = np.random.default_rng(episode.seed)
        tasks = self._tasks
        self._obs: dict[str, Any] = self._env.reset(seed=int(self._rng.integers(2**63)))
        self._kept: dict[str, list[np.ndarray]] = {field: [] for field in SUMMARISED_FIELDS}
        annotations = []
        tried = dict.fromkeys(tasks, 0)
        while self._index < self._end:
            info = self._env.get_info()
            feasible = [name for name in self._rng.permutation(tasks).tolist() if TASKS[name].feasible(info)]
            if feasible:
                name = min(feasible, key=tried.__getitem__)
                tried[name] += 1
                if annotation := self._attempt(name):
                    annotations.append(annotation)
            else:  # say, only open_drawer is played, and it is open: the opposite task makes room
                self._attempt(OPPOSITES.get(tasks[0], tasks[0]))
            self._tidy()
        return annotations, {field: np.array(rows) for field, rows in self._kept.items()}

    def close(self) -> None:
        self._env.close()

    def _attempt(self, name: str) -> Annotation | None:
        task = TASKS[name]
        first = self._index
        start_info = self._env.get_info()
        while self._index < min(self._end, first + MAX_TASK_STEPS):
            robot_obs = self._obs["robot_obs"]
            # Stopping at the moment of success would leave a door halfway, where no task can start.
            wound_up = robot_obs[layout.GRIPPER_ACTION] > 0 or robot_obs[2] > CLEAR_HEIGHT
            long_enough = self._index - first >= MIN_ANNOTATION_STEPS
            done = wound_up and long_enough and task.solved(start_info, self._env.get_info())
            self._step(scripted_action(robot_obs, self._obs["scene_obs"], name))
            if done:
                return Annotation(first, self._index - 1, name, str(self._rng.choice(task.sentences)))
        return None

    def _tidy(self) -> None:
        rest = self._rng.uniform(REST_LOW, REST_HIGH)
        for _ in range(min(MAX_TIDYING_STEPS, self._end - self._index)):
            self._step(tidying_action(self._obs["robot_obs"], self._obs["scene_obs"], rest))
            if np.linalg.norm(self._obs["robot_obs"][:3] - rest) < 0.02:
                break

    def _step(self, relative: np.ndarray) -> None:
        relative[:6] = np.clip(relative[:6] + self._rng.normal(0, self._noise, 6), -1, 1)
        obs = self._obs
        target = obs["robot_obs"][layout.TOOL_POSE] + relative[:6] * layout.ACTION_SCALE
        frame = {
            "actions": np.array([*target[:3], *layout.wrap_angle(target[3:]), relative[6]]),
            "rel_actions": relative,
            "robot_obs": obs["robot_obs"],
            "scene_obs": obs["scene_obs"],
            **obs["rgb_obs"],
            **obs["depth_obs"],
        }
        np.savez_compressed(self._folder / f"episode_{self._index:07d}.npz", **frame)
        for field, rows in self._kept.items():
            rows.append(frame[field])
        self._index += 1
        self._obs = self._env.step(relative)[0]
