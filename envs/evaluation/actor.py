"""Show the looks of chains to the policy, and check the actions that come back."""

import traceback
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from playshards.envs.actions import check_actions, float_array
from playshards.envs.evaluation.benchmarks import Rules
from playshards.envs.evaluation.request import Instruction
from playshards.envs.observations import as_window, observed_fields
from playshards.envs.rollouts.playing import Look
from playshards.envs.rollouts.policies import Policies, policy_goal
from playshards.envs.rollouts.processes import RolloutError
from playshards.envs.rollouts.seeding import POLICY, derived_seed, seed_globals_with
from playshards.pipeline.batching.processing import process_language


@dataclass
class ChainActor:
    policies: Policies
    goals: Sequence[Sequence[Instruction]]
    rules: Rules
    device: torch.device
    seed: int
    max_chunk: int | None

    def act(self, looks: Mapping[int, Look]) -> list[np.ndarray]:
        """A chunk of shape (T, A) for each row, which is a simulator's number."""
        with self.policies.acting(looks) as names:
            try:
                inputs = {row: self._inputs(row, look) for row, look in looks.items()}
                if starting := [row for row, look in looks.items() if look.step == 0]:
                    self.policies.reset(starting)
                outputs = self.policies.step(inputs)
            except Exception as error:
                place = traceback.extract_tb(error.__traceback__)[-1]
                raise RolloutError(
                    f"{names}: the policy raised {type(error).__name__} "
                    f"at {place.filename}:{place.lineno}: {error}"
                ) from error
        if isinstance(outputs, list | tuple):
            shape: tuple[int, ...] = (len(outputs),)
        else:
            shape = tuple(getattr(outputs, "shape", ()))
        if shape[:1] != (len(looks),):
            raise RolloutError(
                f"{names}: a batched policy must return ({len(looks)}, A) or "
                f"({len(looks)}, T, A), but returned a {type(outputs).__name__} of shape {shape}"
            )
        return [self._chunk(output, look) for output, look in zip(outputs, looks.values())]

    def _inputs(self, row: int, look: Look) -> tuple[dict[str, Any], dict[str, Any]]:
        seed = derived_seed(self.seed, POLICY, look.number, look.position, look.step)
        if not self.rules.sequential:
            seed_globals_with(seed)
        obs = look.obs
        dataset = self.policies.window_dataset
        goal = self.goals[look.number][look.position]
        transforms = None
        if dataset is not None:
            transforms = dataset.transforms
            obs = as_window(obs, observed_fields(dataset), transforms, dataset.proprio_state, self.device)
        lang = process_language({"language": goal.embedding}, transforms, goal.embedding.size > 0)["lang"]
        return obs, policy_goal(goal.task, goal.sentence, lang.to(self.device), row, seed)

    def _chunk(self, output: Any, look: Look) -> np.ndarray:
        try:
            values = float_array(output)
            chunk = np.atleast_2d(values.squeeze())
            check_actions(chunk, self.rules.relative_actions, values.shape, axes=2)
        except (TypeError, ValueError) as error:
            raise RolloutError(f"{look.name}: the policy returned a bad action. {error}") from None
        return chunk[: self.max_chunk]
