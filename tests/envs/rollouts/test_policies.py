"""One policy serves `evaluate` and RolloutRunner alike."""

import time

import numpy as np
import pytest
import torch

from playshards.envs import Chain, PlayTableEnv, RolloutRunner, ScriptedPolicy, Start, evaluate, task_solved

pytestmark = pytest.mark.slow


class Chunked:
    def reset(self):
        pass

    def step(self, obs, goal):
        noise = np.random.default_rng(goal["seed"]).normal(0, 0.05, (2, 7))
        return torch.from_numpy(ScriptedPolicy().step(obs, goal) + noise)[None]


class Listed(Chunked):
    def step(self, obs, goal):
        return super().step(obs, goal)[0].tolist()


class ByRows:
    def __init__(self):
        self.rows = set()

    def reset(self, rows):
        self.rows.update(rows)

    def step(self, obs, goal):
        assert set(goal["row"]) <= self.rows
        noise = [np.random.default_rng(seed).normal(0, 0.05, (2, 7)) for seed in goal["seed"]]
        return ScriptedPolicy().step(obs, goal)[:, None] + noise


@pytest.mark.parametrize(
    ("policy", "batch_size"),
    [(Chunked, None), (Listed(), None), (ByRows, None), (ByRows(), 2), ("playshards.envs:ScriptedPolicy", 2)],
)
def test_a_rollout_is_a_chain_of_one_task(table, policy, batch_size):
    with PlayTableEnv([], seed=0) as env:
        state = [env.get_obs()[name] for name in ("robot_obs", "scene_obs")]
    tasks = ["lift_red_block", "lift_blue_block", "lift_pink_block"]
    chains = [Chain((task,), *state) for task in tasks]
    expected = evaluate(table / "shards", policy, chains=chains, max_steps=60, processes=0)["episodes"]
    with RolloutRunner(lambda: PlayTableEnv([]), task_solved, processes=0) as runner:
        starts = [Start(task, *state) for task in tasks]
        episodes = runner.run(policy, starts, max_steps=60, batch_size=batch_size)["episodes"]
    assert [(each["success"], [each["steps"]]) for each in episodes] == [
        (each["solved"], each["steps"]) for each in expected
    ]
    assert any(each["success"] for each in episodes)


def test_a_compiled_reset_needs_no_signature(table):
    policy = Chunked()
    policy.reset = time.time
    assert evaluate(table / "shards", policy, chains=1, max_steps=2, processes=0)["complete"]
