"""A policy small enough to train on a CPU, shared by the training examples."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from playshards import WindowDataset

CHUNK = 10


def windows(shards: str) -> WindowDataset:
    """One camera frame and the robot's state, with the next ten actions."""
    return WindowDataset(
        shards,
        obs_space={"rgb_obs": ["rgb_static"], "state_obs": ["robot_obs"], "actions": ["rel_actions"]},
        min_window_size=CHUNK,
        max_window_size=CHUNK,
        offsets={"rgb_obs": [0], "state_obs": [0]},
    )


class SmallPolicy(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.eyes = nn.Sequential(nn.AdaptiveAvgPool2d(32), nn.Conv2d(3, 16, 4, 4), nn.ReLU(), nn.Flatten())
        self.head = nn.Sequential(nn.Linear(16 * 8 * 8 + 15, 128), nn.ReLU(), nn.Linear(128, CHUNK * 7))

    def forward(self, batch: Mapping[str, Any]) -> torch.Tensor:
        """The batch's loss."""
        seen = self.eyes(batch["rgb_obs"]["rgb_static"][:, 0] / 255)
        actions = self.head(torch.cat([seen, batch["robot_obs"][:, 0]], dim=1)).view(-1, CHUNK, 7)
        return (actions - batch["actions"]).square().mean()
