"""Chains of five tasks for the play table."""

import numpy as np

from playshards.envs.play_table.env import PlayTableEnv
from playshards.envs.play_table.tasks import OPPOSITES, TASKS


def random_chain(table: PlayTableEnv, seed: int) -> tuple[tuple[str, ...], np.ndarray, np.ndarray]:
    """Tasks, robot_obs and scene_obs: each of the four mechanisms in random order, and then a lift."""
    obs, rng = table.reset(seed=seed), np.random.default_rng([seed, 1])
    info = table.get_info()
    feasible = [name for name, task in TASKS.items() if task.feasible(info)]
    mechanisms = rng.permutation([name for name in feasible if name in OPPOSITES]).tolist()
    lift = str(rng.choice([name for name in feasible if name not in OPPOSITES]))
    return (*mechanisms, lift), obs["robot_obs"], obs["scene_obs"]
