"""Scripted play: one unbroken episode of tasks, with moves to random rest poses between them."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from playshards.envs.play_table import layout
from playshards.envs.play_table.env import PlayTableEnv
from playshards.envs.play_table.scripted_policy import scripted_action, tidying_action
from playshards.envs.play_table.tasks import OPPOSITES, TASKS

# CALVIN's annotations span at least 33 frames, so every usual window size fits in one.
MIN_ANNOTATION_STEPS = 33
MAX_TASK_STEPS, MAX_TIDYING_STEPS = 90, 45
CLEAR_HEIGHT = 0.095
REST_LOW, REST_HIGH = (-0.22, -0.02, 0.14), (0.22, 0.16, 0.24)


class Annotation(NamedTuple):
    first: int
    last: int
    task: str
    sentence: str


class Play:
    """Plays `frames` steps, and hands each frame with the action taken in it to `keep(index, frame)`."""

    def __init__(
        self,
        env: PlayTableEnv,
        rng: np.random.Generator,
        frames: int,
        noise: float,
        keep: Callable[[int, dict[str, np.ndarray]], None],
    ) -> None:
        self._env, self._rng, self._frames, self._noise, self._keep = env, rng, frames, noise, keep
        self._obs: dict[str, Any] = env.reset(seed=int(rng.integers(2**63)))
        self._index = 0

    def run(self, tasks: Sequence[str]) -> list[Annotation]:
        """Return an annotation for each task that the success check confirmed."""
        annotations, tried = [], dict.fromkeys(tasks, 0)
        while self._index < self._frames:
            info = self._env.get_info()
            feasible = [name for name in self._rng.permutation(tasks).tolist() if TASKS[name].feasible(info)]
            # With nothing left to do (only open_drawer, and it is open), the opposite task makes room.
            name = min(feasible, key=tried.__getitem__) if feasible else OPPOSITES.get(tasks[0], tasks[0])
            annotation = self._attempt(name)
            if feasible:
                tried[name] += 1
                annotations += [annotation] if annotation else []
            self._tidy()
        return annotations

    def _attempt(self, name: str) -> Annotation | None:
        task, first, start_info = TASKS[name], self._index, self._env.get_info()
        while self._index < min(self._frames, first + MAX_TASK_STEPS):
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
        for _ in range(min(MAX_TIDYING_STEPS, self._frames - self._index)):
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
        self._keep(self._index, frame)
        self._index += 1
        self._obs = self._env.step(relative)[0]
