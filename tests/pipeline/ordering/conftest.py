from itertools import islice

import numpy as np
import pytest

from playshards import Goal, ShardWriter

FRAME = 12 * 16 * 3
LENGTHS = np.random.default_rng(0).integers(40, 260, 40).tolist()
SINGLE = {"min_window_size": 1, "max_window_size": 1, "include_last_frame": True}
SHORT = {"min_window_size": 2, "max_window_size": 3}
KINDS = [SINGLE, SHORT, {}, {**SINGLE, "offsets": {"rgb_obs": [-3, 0, Goal(1, 5)], "actions": [*range(9)]}}]


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    """Each frame's state is its episode and its number, which its picture repeats."""
    folder, number = tmp_path_factory.mktemp("auto") / "training", iter(range(10**6))
    with ShardWriter(folder) as writer:
        for episode, length in enumerate(LENGTHS):
            writer.add_episode(
                {
                    "image": (np.arange(FRAME).reshape(12, 16, 3) + n).astype("u1"),
                    "state": np.array([episode, n], "f4"),
                    "action": np.zeros(2, "f4"),
                    "reward": np.float32(episode % 4),
                }
                for n in islice(number, length)
            )
    return folder
