"""The static and the gripper camera, with depth in metres."""

from typing import Any, NamedTuple

import numpy as np
import pybullet

from playshards.envs.play_table.robot import Panda


class Camera(NamedTuple):
    size: int
    field_of_view: float
    near: float
    far: float


CAMERAS = {"static": Camera(200, 36, 0.3, 5.0), "gripper": Camera(84, 75, 0.01, 2.0)}


def _view_matrix(name: str, robot: Panda) -> tuple[float, ...]:
    if name == "static":
        return pybullet.computeViewMatrix((0.0, -1.0, 1.05), (0.0, 0.1, 0.08), (0, 0, 1))
    position, quaternion = robot.tool_frame()
    front, _, along_fingers = np.reshape(pybullet.getMatrixFromQuaternion(quaternion), (3, 3)).T
    eye = position + 0.06 * front - 0.075 * along_fingers
    return pybullet.computeViewMatrix(eye, position + 0.06 * along_fingers, front)


def photograph(bullet: Any, name: str, robot: Panda, hardware: bool) -> tuple[np.ndarray, np.ndarray]:
    """A camera's uint8 RGB image and its float32 distance along the optical axis."""
    size, field_of_view, near, far = CAMERAS[name]
    _, _, rgba, z_buffer, _ = bullet.getCameraImage(
        size,
        size,
        _view_matrix(name, robot),
        pybullet.computeProjectionMatrixFOV(field_of_view, 1, near, far),
        lightDirection=(0.4, -0.7, 1.0),
        flags=pybullet.ER_NO_SEGMENTATION_MASK,
        renderer=pybullet.ER_BULLET_HARDWARE_OPENGL if hardware else pybullet.ER_TINY_RENDERER,
    )
    # PyBullet gives flat tuples when it was built without NumPy.
    rgb = np.asarray(rgba, dtype=np.uint8).reshape(size, size, 4)[..., :3].copy()
    z_buffer = np.asarray(z_buffer, dtype=np.float64).reshape(size, size)
    depth = far * near / (far - (far - near) * z_buffer)
    return rgb, np.clip(depth, 0, far).astype(np.float32)
