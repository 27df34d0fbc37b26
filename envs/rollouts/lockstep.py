"""Roll out a group of starts together, with one policy call per step for all of them."""

from typing import Any

import numpy as np
import torch

from playshards.envs.actions import float_array
from playshards.envs.observations import joined
from playshards.envs.rollouts.processes import Workers
from playshards.envs.rollouts.seeding import POLICY, seed_globals
from playshards.envs.rollouts.simulators import Job, Outcome, goal_on_device_of
from playshards.envs.rollouts.starts import batched_goal


def _rows(actions: Any, count: int) -> np.ndarray:
    if isinstance(actions, torch.Tensor):
        actions = float_array(actions)
    if np.ndim(actions) < 2 or len(actions) != count:
        raise ValueError(
            f"A batched policy must return one action per environment, as ({count}, ...); "
            f"got shape {np.shape(actions)}"
        )
    return np.asarray(actions)


@torch.no_grad()
def roll_out_together(workers: Workers, policy: Any, jobs: list[Job]) -> list[Outcome]:
    """Row i of every batch is jobs[i]. Finished rollouts keep theirs, so a policy may keep state by row."""
    shares = [jobs[worker :: len(workers)] for worker in range(min(len(workers), len(jobs)))]
    latest = {number: obs for share in workers.call_each("begin", shares) for number, obs in share.items()}
    numbers, seed = [job.number for job in jobs], jobs[0].seed
    goal = goal_on_device_of(latest[numbers[0]], batched_goal([job.start for job in jobs]))
    outcomes: dict[int, Outcome] = {}
    seed_globals(seed, POLICY, numbers[0], 0)
    policy.reset()
    step = 0
    while len(outcomes) < len(jobs):
        step += 1
        # Simulators in this process reseed the same generators between the policy's calls.
        seed_globals(seed, POLICY, numbers[0], step)
        batch = joined([latest[number] for number in numbers])
        actions = dict(zip(numbers, _rows(policy.step(batch, goal), len(jobs))))
        requests = [
            {job.number: actions[job.number] for job in share if job.number not in outcomes}
            for share in shares
        ]
        for results in workers.call_each("advance", requests):
            for number, (obs, outcome) in results.items():
                latest[number] = obs
                if outcome is not None:
                    outcomes[number] = outcome
    return list(outcomes.values())
