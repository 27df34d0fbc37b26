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
        env, self._env = self._env, None
        if env is not None:
            env.close()

    def _reset(self, trial: Rollout) -> None:
        if self._env is None:
            self._env = self._make_env()
        seed_globals(trial.seed, SIMULATOR, trial.number, 0)
        self._obs = self._env.reset(robot_obs=np.array(trial.robot_obs), scene_obs=np.array(trial.scene_obs))
        self._frames = [np.array(self._env.render("rgb_array"))] if trial.videos else []

    def _look(self, trial: Rollout, steps: int) -> Any:
        return self._obs

    def _actions(self, output: Any) -> Sequence[Any]:
        """A matrix is a chunk where actions are vectors. Any other output is the environment's to judge."""
        vector: Any = getattr(getattr(self._env, "action_space", None), "shape", None) or ()
        if isinstance(output, list) and vector and {np.shape(row) for row in output} == {vector}:
            return output
        shape = [size for size in getattr(output, "shape", ()) if size != 1]
        is_chunk = len(vector) == 1 and len(shape) == 2 and math.prod(shape) not in (0, vector[0])
        return output.reshape(shape) if is_chunk else [output]

    def _step(self, trial: Rollout, steps: int, action: Any) -> tuple[bool, Any]:
        if trial.lockstep:  # random transforms must not notice which other rollouts share this process
            seed_globals(trial.seed, SIMULATOR, trial.number, steps)
        self._obs, _, done, info = self._env.step(action)
        self._frames += [np.array(self._env.render("rgb_array"))] if trial.videos else []
        return done, info

    def _end(self, trial: Rollout, episode: dict[str, Any]) -> Ending:
        start, success = trial.start, bool(episode["solved"])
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
        self._policies, self._group, self._since = policies, group, since
        self.latest: dict[int, Any] = {}  # each row's observation

    def act(self, looks: Mapping[int, Look]) -> list[Any]:
        self.latest |= {row: look.obs for row, look in looks.items()}
        first, step, rows = self._group[0], next(iter(looks.values())).step, range(len(self._group))
        with self._policies.acting(looks, self._since):
            if step == 0:
                seed_globals(first.seed, POLICY, first.number, *([0] if first.lockstep else []))
                self._policies.reset(list(rows))
            if first.lockstep:  # simulators in this process reseed the same generators between the calls
                seed_globals(first.seed, POLICY, first.number, step + 1)
            outputs = self._policies.step({row: (self.latest[row], self._goal(row, step)) for row in rows})
        if self._policies.batched:
            outputs = float_array(outputs) if isinstance(outputs, torch.Tensor) else np.asarray(outputs)
            if outputs.ndim < 2 or len(outputs) != len(rows):
                raise ValueError(
                    f"A batched policy must return a chunk or one action per environment, as ({len(rows)}, "
                    f"...); got shape {outputs.shape}"
                )
        return [outputs[row] for row in looks]

    def _goal(self, row: int, step: int) -> dict[str, Any]:
        rollout, obs = self._group[row], self.latest[row]
        start, state = rollout.start, obs.get("robot_obs") if isinstance(obs, dict) else None
        lang = (torch.empty(0) if start.lang is None else torch.as_tensor(start.lang)).clone()
        lang = lang.to(state.device) if isinstance(state, torch.Tensor) else lang
        seed = derived_seed(rollout.seed, POLICY, rollout.number, 0, step)
        return policy_goal(start.task, start.lang_text, lang, row, seed)


class RolloutPlayer(Player):
    """A process's environments. Without batches it has a copy of the policy too, and plays on its own."""

    def __init__(self, make_env: Callable[[], Any], success: SuccessCheck, own_process: bool) -> None:
        super().__init__(functools.partial(EnvSimulation, make_env, success))
        self._own_process, self._policies = own_process, list[Policies]()
        if own_process:  # the processes are the parallelism; more threads would compete for the same cores
            torch.set_num_threads(1)

    def use_policy(self, load: Callable[[], Policies] | None) -> None:
        if self._policies:
            self._policies.pop().close()
        self._policies = [load()] if load else []

    def roll_out(self, rollout: Rollout) -> dict[str, Any]:
        # The parent allows one timeout for the whole rollout, and only this side can tell who has used it.
        actor = RolloutActor(self._policies[0], [rollout], time.monotonic() if self._own_process else None)
        answer = self.advance({0: rollout})[0]
        with torch.no_grad():
            while isinstance(answer, Look):
                answer = self.advance({0: actor.act({0: answer})[0]})[0]
        return answer.episode

    def close(self) -> None:
        self.use_policy(None)
        super().close()
