"""One trial of the benchmark."""

from dataclasses import dataclass

import numpy as np

# A hundred times CALVIN's benchmark; drawing them takes minutes.
MAX_CHAINS = 100_000


@dataclass(frozen=True, eq=False)
class Chain:
    """A start state, and the tasks to do from there in a row.

    Attributes:
        tasks: The tasks' names, in order.
        robot_obs: The robot's start state, 15 float64 values.
        scene_obs: The scene's start state, 24 float64 values.

    Example:
        first = calvin_chains(1000)[0]
        shorter = Chain(first.tasks[:2], first.robot_obs, first.scene_obs)
    """

    tasks: tuple[str, ...]
    robot_obs: np.ndarray
    scene_obs: np.ndarray
