"""A scripted policy that solves some of CALVIN's tasks in scene D, in chunks of ten actions."""

from typing import Any

import numpy as np
import torch

CHUNK = 10
MOVING_STEPS = 8
UNIT = 0.02
OPEN = 1
SHUT = -1
_WAYS = {"left": -1, "right": 1}
_BLOCK_COLUMNS = {"red": 6, "blue": 12, "pink": 18}


def _waypoints(task: str, scene_obs: np.ndarray) -> list[tuple[float, float, float, int]]:
    """Positions of the tool, each with the gripper's action on the way there."""
    match task.split("_"):
        case ["turn", _, "led"]:
            path = [(-0.12, -0.12, 0.56), (-0.12, -0.12, 0.46)]
        case ["turn", "on", "lightbulb"]:
            path = [(0.3, -0.06, 0.56), (0.3, -0.03, 0.49), (0.3, 0.02, 0.5), (0.3, 0.07, 0.6)]
        case ["turn", "off", "lightbulb"]:
            path = [(0.3, -0.06, 0.64), (0.3, 0.05, 0.64), (0.3, 0.0, 0.52)]
        case ["open" | "close" as verb, "drawer"]:
            y = -0.21 - scene_obs[1]
            end = {"open": -0.42, "close": -0.21}[verb]
            path = [(0.18, y, 0.52), (0.18, y, 0.36), (0.18, end, 0.36)]
        case ["move", "slider", side]:
            x = 0.04 - scene_obs[0]
            way = _WAYS[side]
            path = [(x - 0.06 * way, -0.1, 0.55), (x - 0.06 * way, 0, 0.53), (x + 0.2 * way, 0, 0.53)]
        case ["push", colour, "block", side]:
            x, y = scene_obs[_BLOCK_COLUMNS[colour] :][:2]
            way = _WAYS[side]
            path = [(x - 0.07 * way, y, 0.55), (x - 0.07 * way, y, 0.46), (x + 0.12 * way, y, 0.46)]
        case ["lift", colour, "block", "table"]:
            x, y = scene_obs[_BLOCK_COLUMNS[colour] :][:2]
            return [(x, y, 0.55, OPEN), (x, y, 0.46, OPEN), (x, y, 0.46, SHUT), (x, y, 0.56, SHUT)]
        case _:
            path = [(0.0, -0.15, 0.56), (0.1, -0.15, 0.56)]
    return [(*position, SHUT) for position in path]


class CalvinScript:
    """It has a memory, draws from torch's generator and reads the images, so that any leak of these shows."""

    def reset(self) -> None:
        self._ahead: list[tuple[float, float, float, int]] = []

    def step(self, obs: dict[str, Any], goal: dict[str, Any]) -> np.ndarray:
        tool = obs["robot_obs"][:3]
        if not self._ahead:
            clear = (tool[0], min(tool[1], -0.1), max(tool[2], 0.54), OPEN)
            self._ahead = [clear, *_waypoints(goal["task"], obs["scene_obs"])]
        *position, gripper = self._ahead[0]
        move = (position - tool) / UNIT / MOVING_STEPS
        if np.abs(move).max() <= 1:
            del self._ahead[0]
        chunk = np.zeros((CHUNK, 7), np.float32)
        chunk[:MOVING_STEPS, :3] = move / max(1, np.abs(move).max())
        chunk[:, :3] += 0.01 * torch.randn(CHUNK, 3).numpy()
        chunk[0, 0] += 1e-5 * (sum(int(image.sum()) for image in obs["rgb_obs"].values()) % 1000)
        chunk[:, 6] = gripper
        return chunk


class BatchedCalvinScript:
    """The same for a batch, with a memory and a seed for each row."""

    def __init__(self) -> None:
        self._scripts: dict[int, CalvinScript] = {}

    def reset(self, rows: list[int]) -> None:
        for row in rows:
            self._scripts[row] = CalvinScript()
            self._scripts[row].reset()

    def step(self, obs: dict[str, Any], goal: dict[str, Any]) -> np.ndarray:
        chunks = []
        for place, row in enumerate(goal["row"]):
            own = {name: obs[name][place] for name in ("robot_obs", "scene_obs")}
            own["rgb_obs"] = {name: images[place] for name, images in obs["rgb_obs"].items()}
            torch.default_generator.manual_seed(goal["seed"][place])
            chunks.append(self._scripts[row].step(own, {"task": goal["task"][place]}))
        return np.stack(chunks)
