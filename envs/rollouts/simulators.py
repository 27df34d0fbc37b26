"""The part of a run that happens next to the simulators, in a worker process."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from playshards.envs.rollouts.seeding import POLICY, SIMULATOR, seed_globals
from playshards.envs.rollouts.starts import Start, goal_of
from playshards.envs.rollouts.video import write_video

SuccessCheck = Callable[[Any, Any, str], bool]
Outcome = dict[str, Any]


class Job(NamedTuple):
    """One rollout. `number` is its place among all the run's starts, on every rank."""

    number: int
    start: Start
    seed: int
    max_steps: int
    videos: Path | None


@dataclass
class _Rollout:
    job: Job
    env: Any
    start_info: Any
    steps: int = 0
    frames: list[np.ndarray] = field(default_factory=list)


def goal_on_device_of(obs: Any, goal: dict[str, Any]) -> dict[str, Any]:
    state = obs.get("robot_obs") if isinstance(obs, dict) else None
    return {**goal, "lang": goal["lang"].to(state.device)} if isinstance(state, torch.Tensor) else goal


class Simulators:
    """One process's environments, and the rollouts under way in them."""

    def __init__(self, make_env: Callable[[], Any], success: SuccessCheck, own_process: bool) -> None:
        if own_process:
            # The processes are the parallelism; more threads would only compete for the same cores.
            torch.set_num_threads(1)
        self._make_env, self._success = make_env, success
        self._idle_envs: list[Any] = []
        self._running: dict[int, _Rollout] = {}
        self._policy: Any = None

    def use_policy(self, policy: Any) -> None:
        self._policy = policy

    def roll_out(self, job: Job) -> Outcome:
        """Run a whole rollout with this process's copy of the policy."""
        obs = self._begin(job)
        goal = goal_on_device_of(obs, goal_of(job.start))
        seed_globals(job.seed, POLICY, job.number)
        outcome = None
        with torch.no_grad():
            self._policy.reset()
            while outcome is None:
                obs, outcome = self._advance(job.number, self._policy.step(obs, goal))
        return outcome

    def begin(self, jobs: list[Job]) -> dict[int, Any]:
        """Start rollouts whose actions the parent will choose, and return their observations."""
        return {job.number: self._begin(job) for job in jobs}

    def advance(self, actions: dict[int, Any]) -> dict[int, tuple[Any, Outcome | None]]:
        results = {}
        for number, action in actions.items():
            rollout = self._running[number]
            # Random transforms must not notice which other rollouts share this process.
            seed_globals(rollout.job.seed, SIMULATOR, number, rollout.steps + 1)
            results[number] = self._advance(number, action)
        return results

    def close(self) -> None:
        for env in [*self._idle_envs, *(rollout.env for rollout in self._running.values())]:
            env.close()
        self._idle_envs, self._running = [], {}

    def _begin(self, job: Job) -> Any:
        env = self._idle_envs.pop() if self._idle_envs else self._make_env()
        rollout = self._running[job.number] = _Rollout(job, env, start_info=None)
        seed_globals(job.seed, SIMULATOR, job.number, 0)
        obs = env.reset(robot_obs=np.array(job.start.robot_obs), scene_obs=np.array(job.start.scene_obs))
        rollout.start_info = env.get_info()
        self._film(rollout)
        return obs

    def _advance(self, number: int, action: Any) -> tuple[Any, Outcome | None]:
        rollout = self._running[number]
        job = rollout.job
        obs, _, done, info = rollout.env.step(action)
        rollout.steps += 1
        self._film(rollout)
        success = bool(self._success(rollout.start_info, info, job.start.task))
        if not (success or done or rollout.steps >= job.max_steps):
            return obs, None
        outcome = {
            "index": number,
            "task": job.start.task,
            "frame": None if job.start.frame is None else int(job.start.frame),
            "success": success,
            "steps": rollout.steps,
        }
        if job.videos:
            outcome["video"] = write_video(job.videos, number, job.start.task, success, rollout.frames)
        self._release(self._running.pop(number).env)
        return obs, outcome

    def _release(self, env: Any) -> None:
        # CALVIN's simulator carries state across resets (the last gripper action, contact caches), which
        # would make a rollout depend on the one before it in the same process.
        if getattr(env, "reset_is_exact", False):
            self._idle_envs.append(env)
        else:
            env.close()

    @staticmethod
    def _film(rollout: _Rollout) -> None:
        if rollout.job.videos:
            rollout.frames.append(np.array(rollout.env.render("rgb_array")))
