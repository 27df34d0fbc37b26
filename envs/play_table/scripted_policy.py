"""A controller that solves the table's tasks from the true state.

It has no memory: an action follows from the state alone. It can therefore take over anywhere, and a
policy without memory can learn from its recordings.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from playshards.envs.play_table import layout
from playshards.envs.play_table.layout import BUTTON, SWITCH, Mechanism, wrap_angle
from playshards.envs.play_table.tasks import LiftBlock, MoveDoor, find_task

OPEN = 1.0
CLOSE = -1.0
# Above every handle.
TRAVEL_HEIGHT = 0.14
# The share of the remaining distance covered per step, and the top speed in action units.
GAIN = 0.6
TOP_SPEED = 0.8


def steer(robot_obs: np.ndarray, position: Any, gripper: float, turn: float = 0.0) -> np.ndarray:
    """The relative action towards `position`, with the tool pointing down and yawed by `turn`."""
    move = GAIN * (position - robot_obs[:3]) / layout.ACTION_SCALE[:3]
    move /= max(1.0, np.abs(move).max() / TOP_SPEED)
    aim = np.add(layout.TOOL_DOWN, (0, 0, turn))
    rotate = GAIN * wrap_angle(aim - robot_obs[3:6]) / layout.ACTION_SCALE[3:]
    return np.array([*move, *np.clip(rotate, -TOP_SPEED, TOP_SPEED), gripper])


def _approach(robot_obs: np.ndarray, point: np.ndarray, gripper: float, turn: float = 0.0) -> np.ndarray:
    """Come down on `point` through a funnel, climbing first where the tool is below its wall."""
    tool = robot_obs[:3]
    offset = point[:2] - tool[:2]
    distance = np.linalg.norm(offset)
    height = min(TRAVEL_HEIGHT, point[2] + 2.5 * max(0.0, float(distance) - 0.01))
    clearance = np.clip(1 - (height - tool[2] - 0.02) / 0.03, 0, 1)
    sideways = clearance * offset * min(1.0, 0.04 / max(float(distance), 1e-9))
    return steer(robot_obs, (*(tool[:2] + sideways), height), gripper, turn)


def _carry(
    robot_obs: np.ndarray, grip: np.ndarray, destination: Any, width: float, turn: float = 0.0
) -> np.ndarray:
    """Take hold of something `width` wide at `grip` and bring it to `destination`."""
    distance = np.linalg.norm(grip - robot_obs[:3])
    closing = robot_obs[layout.GRIPPER_ACTION] < 0
    opening = robot_obs[layout.GRIPPER_WIDTH]
    reach = 0.025 if closing else 0.012
    missed = closing and opening < width / 2
    if distance > reach or missed:
        return _approach(robot_obs, grip, OPEN, turn)
    holding = closing and opening < width + 0.008
    if holding:
        return steer(robot_obs, destination, CLOSE, turn)
    return steer(robot_obs, grip, CLOSE, turn)


def _withdraw(robot_obs: np.ndarray, gripper: float = OPEN) -> np.ndarray:
    released = gripper == CLOSE or robot_obs[layout.GRIPPER_WIDTH] > 0.055
    if not released:
        return steer(robot_obs, robot_obs[:3], gripper)
    return steer(robot_obs, (*robot_obs[:2], TRAVEL_HEIGHT), gripper)


def _slide(robot_obs: np.ndarray, scene_obs: np.ndarray, part: Mechanism, outward: bool) -> np.ndarray:
    position = scene_obs[part.column]
    end = part.travel if outward else 0.0
    if abs(position - end) < 0.08 * part.travel:
        return _withdraw(robot_obs)
    return _carry(robot_obs, part.grip_at(position), part.grip_at(end), layout.HANDLE_WIDTH)


def _block_turn(pose: np.ndarray) -> float:
    return float(wrap_angle(pose[5], math.pi / 2))


def scripted_action(robot_obs: np.ndarray, scene_obs: np.ndarray, task_name: str) -> np.ndarray:
    """The next relative action for a task."""
    task = find_task(task_name)
    if isinstance(task, MoveDoor):
        return _slide(robot_obs, scene_obs, task.door, task.outward)
    if isinstance(task, LiftBlock):
        pose = scene_obs[layout.BLOCK_POSES[task.block]]
        return _carry(robot_obs, pose[:3], (*robot_obs[:2], 0.11), layout.BLOCK_SIZE, _block_turn(pose))
    if task.light == "lightbulb":
        return _slide(robot_obs, scene_obs, SWITCH, task.lit)
    if bool(scene_obs[layout.LED]) == task.lit:
        return _withdraw(robot_obs, CLOSE)
    return _approach(robot_obs, BUTTON.grip_at(BUTTON.travel / 2), CLOSE)


def tidying_action(robot_obs: np.ndarray, scene_obs: np.ndarray, rest: np.ndarray) -> np.ndarray:
    """The next relative action between tasks: put down what is held, let go, and move to `rest`."""
    for columns in layout.BLOCK_POSES.values():
        pose = scene_obs[columns]
        height = pose[2] - layout.BLOCK_SIZE / 2
        if np.linalg.norm(pose[:3] - robot_obs[:3]) < 0.03 and height > 0.004:
            return steer(robot_obs, robot_obs[:3] - (0, 0, height), CLOSE, _block_turn(pose))
    if robot_obs[2] < TRAVEL_HEIGHT - 0.03:
        return _withdraw(robot_obs)
    return steer(robot_obs, rest, OPEN)


class ScriptedPolicy:
    """Solves `goal["task"]` on a PlayTableEnv with relative actions, for one environment or a batch.

    It takes the simulator's own observations, or a CalvinEnvWrapper's if its dataset has
    `state_obs=["robot_obs", "scene_obs"]` and leaves both as they are.

    Raises:
        ValueError: The task is unknown, or the observation does not hold the true state.

    Example:
        env.step(ScriptedPolicy().step(env.get_obs(), {"task": "open_drawer"}))
    """

    def reset(self, rows: Sequence[int] | None = None) -> None:
        """There is no memory to clear. Taking `rows` lets `evaluate` call this policy in batches."""

    def step(self, obs: dict[str, Any], goal: dict[str, Any]) -> np.ndarray:
        """The next action as float64: (7,) for one task, or (B, 7) for a list of them."""
        robots, scenes = _true_states(obs)
        if isinstance(goal["task"], str):
            return scripted_action(robots[0], scenes[0], goal["task"])
        return np.stack([scripted_action(*row) for row in zip(robots, scenes, goal["task"])])


def _true_states(obs: dict[str, Any]) -> tuple[np.ndarray, np.ndarray]:
    """robot_obs and scene_obs, each with one row per environment."""
    if "scene_obs" in obs:
        return np.atleast_2d(obs["robot_obs"]), np.atleast_2d(obs["scene_obs"])
    states = obs["robot_obs"][:, -1].double().cpu().numpy()
    robots = obs["robot_obs_raw"].double().cpu().numpy().reshape(len(states), -1)
    split = layout.ROBOT_OBS_SIZE
    if states.shape[1] != split + layout.SCENE_OBS_SIZE or not np.allclose(states[:, :split], robots):
        raise ValueError(
            "ScriptedPolicy reads the true state: give the dataset state_obs=['robot_obs', 'scene_obs'], "
            f"without transforms or keep_indices (robot_obs has {states.shape[1]} values here)"
        )
    return robots, states[:, split:]
