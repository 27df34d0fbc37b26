"""The part of an evaluation that happens beside one simulator. It imports no torch, to start quickly."""

import hashlib
import os
import warnings
from collections.abc import Generator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from playshards.envs.actions import simulator_action
from playshards.envs.calvin_simulator import forget_connection
from playshards.envs.evaluation.benchmarks import Benchmark
from playshards.envs.evaluation.chain import Chain
from playshards.envs.rollouts.video import write_video

Episode = dict[str, Any]


@dataclass(frozen=True)
class Rules:
    """How every chain of a run is played."""

    cameras: Sequence[str]
    use_egl: bool
    sequential: bool
    relative_actions: bool
    max_steps: int


class Look(NamedTuple):
    """An observation that waits for actions, `step` steps into task number `position` of chain `number`."""

    number: int
    position: int
    step: int
    obs: dict[str, Any]


class Player:
    """Plays one chain at a time. Each call runs until the policy must look, or the chain has ended."""

    def __init__(self, benchmark: Benchmark, rules: Rules, videos: Path | None, own_process: bool) -> None:
        if own_process:
            # PyBullet and Hydra would repeat their chatter in every process. Errors still reach stderr.
            os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
            warnings.filterwarnings("ignore", module=r"calvin_env\.")
        self._benchmark, self._rules, self._videos = benchmark, rules, videos
        cameras = dict.fromkeys([*rules.cameras, *(["static"] if videos else [])])
        self._simulator, self._success = benchmark.build(list(cameras), rules.use_egl)
        # Both simulators render their `cameras` in every step, so they hold them only during a look.
        self._cameras, self._simulator.cameras = self._simulator.cameras, []

    def begin(self, number: int, chain: Chain) -> Look | Episode:
        self._playing = self._play(number, chain)
        return next(self._playing)

    def advance(self, chunk: np.ndarray) -> Look | Episode:
        try:
            return self._playing.send(chunk)
        except StopIteration as end:
            return end.value

    def close(self) -> None:
        self._simulator.close()
        forget_connection(self._simulator)

    def _play(self, number: int, chain: Chain) -> Generator[Look, np.ndarray, Episode]:
        simulator, rules = self._simulator, self._rules
        if not rules.sequential:
            self._benchmark.isolate(simulator)
        simulator.reset(robot_obs=np.array(chain.robot_obs), scene_obs=np.array(chain.scene_obs))
        episode: Episode = {"index": number, "tasks": list(chain.tasks), "solved": 0, "steps": []}
        for position, task in enumerate(chain.tasks):
            start_info, steps, solved = simulator.get_info(), 0, False
            frames: list[np.ndarray] = []
            while not solved and steps < rules.max_steps:
                obs, frame = self._look()
                chunk = yield Look(number, position, steps, obs)
                for action in chunk[: rules.max_steps - steps]:
                    info = simulator.step(simulator_action(action, rules.relative_actions))[3]
                    steps += 1
                    frames += [frame] if self._videos else []
                    if solved := self._success(start_info, info, task):
                        break
            episode["steps"].append(steps)
            if not solved:
                if self._videos:
                    frames.append(self._look()[1])
                    episode["video"] = write_video(self._videos, number, task, False, frames)
                break
            episode["solved"] += 1
        return {**episode, "end_state": state_digest(simulator.get_obs())}

    def _look(self) -> tuple[dict[str, Any], Any]:
        """What the policy sees, and the static camera's image if it was rendered."""
        self._simulator.cameras = self._cameras
        obs = self._simulator.get_obs()
        self._simulator.cameras = []
        frame = obs["rgb_obs"].get("rgb_static")
        if frame is not None and "static" not in self._rules.cameras:
            del obs["rgb_obs"]["rgb_static"], obs["depth_obs"]["depth_static"]
        elif self._videos:
            frame = frame.copy()  # a policy in this process may write into its own
        return obs, frame


def state_digest(obs: dict[str, Any]) -> str:
    """Equal for two chains only if they ended in the same state, bit for bit."""
    return hashlib.sha256(obs["robot_obs"].tobytes() + obs["scene_obs"].tobytes()).hexdigest()[:16]
