"""Transforms that make actions relative to the robot's state."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from playshards.pipeline.transforms.base import Transforms, action_keys, steps_of
from playshards.pipeline.transforms.normalizers import Normalizer


@dataclass
class RelativeActions:
    """Turns absolute targets into steps from the robot's pose, clipped and scaled to -1..1.

    It belongs under the key "actions", which gives it the arrays `(actions, robot_obs)`. Both begin with a
    position and Euler angles. It returns (T, 7), ending with the gripper's action as it was.

    Args:
        max_pos: The distance that becomes 1.
        max_orn: The angle that becomes 1.

    Raises:
        ValueError: An argument is not above 0, or it is not given both arrays.

    Example:
        >>> RelativeActions(0.02, 0.05)((np.full((1, 7), 0.01), np.zeros((1, 15))))[0, :4].round(2)
        array([0.5, 0.5, 0.5, 0.2])
    """

    max_pos: float
    max_orn: float

    def __post_init__(self) -> None:
        if min(np.min(self.max_pos), np.min(self.max_orn)) <= 0:
            raise ValueError(f"{self} needs arguments above 0")

    def __call__(self, actions_and_robot_obs: tuple[np.ndarray, np.ndarray]) -> np.ndarray:
        if not isinstance(actions_and_robot_obs, tuple | list) or actions_and_robot_obs[1] is None:
            raise ValueError('RelativeActions must come first under "actions", and needs the field robot_obs')
        actions, robot_obs = actions_and_robot_obs
        move = actions[..., :3] - robot_obs[..., :3]
        turn = (actions[..., 3:6] - robot_obs[..., 3:6] + np.pi) % (2 * np.pi) - np.pi
        scaled = [
            np.clip(step, -most, most) / most for step, most in ((move, self.max_pos), (turn, self.max_orn))
        ]
        return np.concatenate([*scaled, actions[..., -1:]], axis=-1)


def standing_still(transforms: Transforms, fields: Sequence[str], width: int) -> torch.Tensor:
    """What the normalisers make of a relative action of zero."""
    action = torch.zeros(1)
    for key in action_keys(transforms, fields):
        for step in steps_of(transforms[key]):
            if isinstance(step, Normalizer):
                action = step.scaled(action.expand(max(len(action), *map(np.size, step.centre_and_scale()))))
    # A later step of the user's may have added or dropped columns.
    return (
        action.expand(width)
        if len(action) == 1
        else torch.nn.functional.pad(action, (0, width - len(action)))
    )
