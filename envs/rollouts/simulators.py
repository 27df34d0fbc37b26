"""How RolloutRunner drives a user's environments, and shows them to the policy."""

import functools
import math
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from playshards.envs.actions import float_array
from playshards.envs.rollouts.playing import Ending, Look, Player, Simulation, SuccessCheck, Trial
from playshards.envs.rollouts.policies import Policies, policy_goal
from playshards.envs.rollouts.seeding import POLICY, SIMULATOR, derived_seed, seed_globals
from playshards.envs.rollouts.starts import Start


@dataclass(frozen=True)
class Rollout(Trial):
    """A trial of one task. Rollouts in `lockstep` are played together, as the rows of one batch."""

    start: Start
    seed: int
    lockstep: bool


class EnvSimulation(Simulation):
    def __init__(self, make_env: Callable[[], Any], success: SuccessCheck) -> None:
        super().__init__(None, success)
        self._make_env = make_env

    def close(self) -> None:
        env = self._env
        self._env = None
        if env is not None:
            env.close()

    def _reset(self, trial: Rollout) -> None:
        if self._env is None:
            self._env = self._make_env()
        seed_globals(trial.seed, SIMULATOR, trial.number, 0)
        self._obs = self._env.reset(robot_obs=np.array(trial.robot_obs), scene_obs=np.array(trial.scene_obs))
        self._frames = []
        self._film(trial)

    def _film(self, trial: Rollout) -> None:
        if trial.videos:
            self._frames.append(np.array(self._env.render("rgb_array")))

    def _look(self, trial: Rollout, steps: int) -> Any:
        return self._obs

    def _actions(self, output: Any) -> Sequence[Any]:
        """A matrix is a chunk where actions are vectors. Any other output is the environment's to judge."""
        vector: Any = getattr(getattr(self._env, "action_space", None), "shape", None) or ()
        if isinstance(output, list) and vector and {np.shape(row) for row in output} == {vector}:
            return output
        shape = [size for size in getattr(output, "shape", ()) if size != 1]
        is_chunk = len(vector) == 1 and len(shape) == 2 and math.prod(shape) not in (0, vector[0])
        if is_chunk:
            return output.reshape(shape)
        return [output]

    def _step(self, trial: Rollout, steps: int, action: Any) -> tuple[bool, Any]:
        if trial.lockstep:  # random transforms must not notice which other rollouts share this process
            seed_globals(trial.seed, SIMULATOR, trial.number, steps)
        self._obs, _, done, info = self._env.step(action)
        self._film(trial)
        return done, info

    def _end(self, trial: Rollout, episode: dict[str, Any]) -> Ending:
        start = trial.start
        success = bool(episode["solved"])
        frame = None if start.frame is None else int(start.frame)
        outcome = {"index": trial.number, "task": start.task, "frame": frame, "success": success}
        outcome["steps"] = episode["steps"][0]
        if trial.videos:
            outcome["video"] = self._write_video(trial.videos, trial.number, start.task, success)
        # CALVIN's simulator carries state across resets (the last gripper action, contact caches), which
        # would make a rollout depend on the one before it in the same process.
        if not getattr(self._env, "reset_is_exact", False):
            self.close()
        return Ending(outcome, self._obs)


class RolloutActor:
    """Acts for one group of rollouts. A finished one keeps its row, so a policy may keep state by row."""

    def __init__(self, policies: Policies, group: Sequence[Rollout], since: float | None = None) -> None:
        self._policies = policies
        self._group = group
        self._since = since
        self.latest: dict[int, Any] = {}  # each row's observation

    def act(self, looks: Mapping[int, Look]) -> list[Any]:
        self.latest |= {row: look.obs for row, look in looks.items()}
        first = self._group[0]
        step = next(iter(looks.values())).step
        rows = range(len(self._group))
        with self._policies.acting(looks, self._since):
            key = (first.seed, POLICY, first.number)
            if step == 0:
                if first.lockstep:
                    seed_globals(*key, 0)
                else:
                    seed_globals(*key)
                self._policies.reset(list(rows))
            if first.lockstep:  # simulators in this process reseed the same generators between the calls
                seed_globals(*key, step + 1)
            outputs = self._policies.step({row: (self.latest[row], self._goal(row, step)) for row in rows})
        if self._policies.batched:
            if isinstance(outputs, torch.Tensor):
                outputs = float_array(outputs)
            outputs = np.asarray(outputs)
            if outputs.ndim < 2 or len(outputs) != len(rows):
                raise ValueError(
                    f"A batched policy must return a chunk or one action per environment, as ({len(rows)}, "
                    f"...); got shape {outputs.shape}"
                )
        return [outputs[row] for row in looks]

    def _goal(self, row: int, step: int) -> dict[str, Any]:
        rollout = self._group[row]
        obs = self.latest[row]
        start = rollout.start
        lang = torch.empty(0)
        if start.lang is not None:
            lang = torch.as_tensor(start.lang).clone()
        if isinstance(obs, dict) and isinstance(obs.get("robot_obs"), torch.Tensor):
            lang = lang.to(obs["robot_obs"].device)
        seed = derived_seed(rollout.seed, POLICY, rollout.number, 0, step)
        return policy_goal(start.task, start.lang_text, lang, row, seed)


class RolloutPlayer(Player):
    """A process's environments. Without batches it has a copy of the policy too, and plays on its own."""

    def __init__(self, make_env: Callable[[], Any], success: SuccessCheck, own_process: bool) -> None:
        super().__init__(functools.partial(EnvSimulation, make_env, success))
        self._own_process = own_process
        self._policies: Policies | None = None
        if own_process:  # the processes are the parallelism; more threads would compete for the same cores
            torch.set_num_threads(1)

    def use_policy(self, load: Callable[[], Policies] | None) -> None:
        if self._policies:
            self._policies.close()
            self._policies = None
        if load:
            self._policies = load()

    def roll_out(self, rollout: Rollout) -> dict[str, Any]:
        assert self._policies
        # The parent allows one timeout for the whole rollout, and only this side can tell who has used it.
        since = time.monotonic() if self._own_process else None
        actor = RolloutActor(self._policies, [rollout], since)
        answer = self.advance({0: rollout})[0]
        with torch.no_grad():
            while isinstance(answer, Look):
                (output,) = actor.act({0: answer})
                answer = self.advance({0: output})[0]
        return answer.episode

    def close(self) -> None:
        self.use_policy(None)
        super().close()
