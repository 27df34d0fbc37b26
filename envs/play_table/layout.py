"""Where things are on the table and in the state vectors.

Lengths are metres. The table top is z = 0; in the static camera +x is right and +y is away.
"""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

Vector = tuple[float, float, float]

CONTROL_HZ = 30
PHYSICS_HZ = 240
# What 1.0 means in a relative action: three positions, then three Euler angles.
ACTION_SCALE = np.array([0.02, 0.02, 0.02, 0.05, 0.05, 0.05])

ROBOT_OBS_SIZE = 15
SCENE_OBS_SIZE = 24
TOOL_POSE = slice(0, 6)
GRIPPER_WIDTH = 6
ARM_JOINTS = slice(7, 14)
GRIPPER_ACTION = 14
BULB = 4
LED = 5
BLOCK_POSES = {"block_red": slice(6, 12), "block_blue": slice(12, 18), "block_pink": slice(18, 24)}

ROBOT_BASE: Vector = (0.0, 0.52, 0.0)
TOOL_DOWN: Vector = (math.pi, 0.0, -math.pi / 2)
BLOCK_SIZE = 0.04
HANDLE_WIDTH = 0.024


class Mechanism(NamedTuple):
    """A part that slides along `axis`. `grip` is where the tool holds it when its joint is at 0."""

    name: str
    column: int
    grip: Vector
    axis: Vector
    travel: float

    def grip_at(self, position: float) -> np.ndarray:
        return np.add(self.grip, np.multiply(self.axis, position))


SLIDER = Mechanism("slider", 0, (0.1, -0.1, 0.05), (-1, 0, 0), 0.2)
DRAWER = Mechanism("drawer", 1, (-0.32, 0.08, 0.075), (0, -1, 0), 0.14)
BUTTON = Mechanism("button", 2, (0.27, -0.04, 0.04), (0, 0, -1), 0.016)
SWITCH = Mechanism("switch", 3, (0.3, 0.12, 0.05), (0, 1, 0), 0.07)
MECHANISMS = (SLIDER, DRAWER, BUTTON, SWITCH)


def wrap_angle(angle: ArrayLike, period: float = 2 * math.pi) -> np.ndarray:
    """The equivalent angle nearest to zero."""
    return (np.asarray(angle) + period / 2) % period - period / 2
