"""What a field is for, judged by its name and shape, where the user has not said."""

import re
from collections.abc import Mapping

import numpy as np

from playshards.shard_tools.fields import Field

ACTION_NAMES = ("rel_actions", "actions", "action", "acts", "act")
# The first row whose fields all exist is the state. What the robot measures comes before a simulator's state.
_STATES = (
    ("observation.state",),  # LeRobot
    ("observation/state",),  # RLDS
    ("observation/proprio",),
    ("observation/robot_obs",),
    ("observation/robot_state",),
    ("observation/cartesian_position", "observation/gripper_position"),  # DROID
    ("observation/base_pose_tool_reached", "observation/gripper_closed"),  # RT-1
    ("observations/qpos",),  # ALOHA
    ("obs/robot0_eef_pos", "obs/robot0_eef_quat", "obs/robot0_gripper_qpos"),  # robomimic
    ("obs/ee_states", "obs/gripper_states"),  # LIBERO
    ("obs/eef_pos", "obs/eef_quat", "obs/gripper_pos"),  # Isaac Lab
    ("robot0_eef_pos", "robot0_eef_rot_axis_angle", "robot0_gripper_width"),  # UMI
    ("robot_eef_pose",),  # Diffusion Policy
)
# Failing those, a field whose name is one of these, or ends in one after "/" or ".".
_STATE_NAMES = (
    "state", "proprio", "agent_pos", "observations", "observation", "obs", "qpos", "joint_pos",
    "joint_position", "joint_positions", "joint_states", "eef_pos", "states",
)  # fmt: skip
_CAMERA_NAME = re.compile(r"rgb|image|img|cam|pixel|frame|^obs(ervation)?s?$", re.IGNORECASE)
_NOT_COLOUR = re.compile(r"point|xyz|normal|flow|seg|mask|feature|embed", re.IGNORECASE)


def default_obs_space(fields: Mapping[str, Field]) -> dict[str, list[str]]:
    images = {name: field for name, field in fields.items() if len(field.shape) in (2, 3)}
    return {
        "rgb_obs": [name for name, field in images.items() if "depth" not in name and _is_camera(field)],
        "depth_obs": [name for name in images if "depth" in name],
        "state_obs": _state(fields),
        "actions": _actions(fields),
    }


def _is_camera(field: Field) -> bool:
    shape = field.shape
    if field.name.startswith("rgb") or (field.dtype == np.uint8 and len(shape) == 3):
        return True
    if not _CAMERA_NAME.search(field.name) or _NOT_COLOUR.search(field.name):
        return False
    if len(shape) == 2:
        return field.dtype == np.uint8 and min(shape) > 4  # grey, and no camera's matrix
    return 3 in (shape[0], shape[2]) and sorted(shape)[1] > 4


def _state(fields: Mapping[str, Field]) -> list[str]:
    if own := [name for name in ("robot_obs", "state") if name in fields]:
        return own[:1]
    vectors = [name for name, field in fields.items() if len(field.shape) <= 1]
    if row := next((row for row in _STATES if set(row) <= set(vectors)), None):
        return list(row)
    observed = sorted((name for name in vectors if not name.startswith(("next", "act", "goal"))), key=len)
    return [name for usual in _STATE_NAMES for name in observed if re.split(r"[/.]", name)[-1] == usual][:1]


def _actions(fields: Mapping[str, Field]) -> list[str]:
    if usual := [name for name in ACTION_NAMES if name in fields]:
        return usual[:1]
    parts = [name for name in fields if re.match(r"actions?[/.]", name)]
    return parts if len(parts) == 1 else []  # of several parts, none is the whole action


def is_relative(action_field: str) -> bool:
    return action_field == "rel_actions"


def has_channels_first(shape: tuple[int, ...]) -> bool:
    """Whether an image of three axes is (C, H, W). Cameras have few channels, and far more columns."""
    return shape[2] not in (1, 2, 3, 4, 6) and shape[0] < shape[2]


def channels_last(frames: np.ndarray) -> np.ndarray:
    """Frames of any image field as (T, H, W, C)."""
    if frames.ndim == 3:
        return frames[..., None]
    return np.moveaxis(frames, 1, 3) if has_channels_first(frames.shape[1:]) else frames
