"""The table's tasks and their sentences. As in CALVIN, a task is a change between two `get_info()`s."""

import re
from dataclasses import dataclass
from typing import Any

import mmh3
import numpy as np

from playshards.envs.play_table.layout import DRAWER, SLIDER, Mechanism

Info = dict[str, Any]

DOOR_FRACTION = 0.6
LIFT_HEIGHT = 0.05
# The width of CALVIN's default embeddings, so that its model configurations fit.
EMBEDDING_SIZE = 384


@dataclass(frozen=True)
class MoveDoor:
    """Move the slider or the drawer by 60% of its travel, `outward` from its zero or back."""

    door: Mechanism
    outward: bool
    sentences: tuple[str, ...]

    def feasible(self, info: Info) -> bool:
        position = self._position(info)
        way_left = 1 - position if self.outward else position
        return way_left > DOOR_FRACTION + 0.15

    def solved(self, start_info: Info, info: Info) -> bool:
        moved = self._position(info) - self._position(start_info)
        if self.outward:
            return moved > DOOR_FRACTION
        return -moved > DOOR_FRACTION

    def _position(self, info: Info) -> float:
        return info["scene_info"]["doors"][self.door.name]["current_state"] / self.door.travel


@dataclass(frozen=True)
class SetLight:
    """Bring a light from the other state to `lit`."""

    light: str
    lit: bool
    sentences: tuple[str, ...]

    def feasible(self, info: Info) -> bool:
        return info["scene_info"]["lights"][self.light]["logical_state"] != self.lit

    def solved(self, start_info: Info, info: Info) -> bool:
        return self.feasible(start_info) and not self.feasible(info)


@dataclass(frozen=True)
class LiftBlock:
    """Hold a block 5 cm above where it started."""

    block: str
    sentences: tuple[str, ...]

    def feasible(self, info: Info) -> bool:
        block = info["scene_info"]["movable_objects"][self.block]
        return 0 < block["current_pos"][2] < 0.03 and not block["touches_robot"]

    def solved(self, start_info: Info, info: Info) -> bool:
        before, now = (each["scene_info"]["movable_objects"][self.block] for each in (start_info, info))
        return now["touches_robot"] and now["current_pos"][2] - before["current_pos"][2] > LIFT_HEIGHT


Task = MoveDoor | SetLight | LiftBlock

# A task's first sentence is its goal in embeddings.npy.
TASKS: dict[str, Task] = {
    "move_slider_left": MoveDoor(SLIDER, True, ("move the slider left", "drag the slider to the left")),
    "move_slider_right": MoveDoor(SLIDER, False, ("move the slider right", "drag the slider to the right")),
    "open_drawer": MoveDoor(DRAWER, True, ("open the drawer", "pull the drawer out")),
    "close_drawer": MoveDoor(DRAWER, False, ("close the drawer", "push the drawer shut")),
    "turn_on_lightbulb": SetLight("lightbulb", True, ("turn the bulb on", "switch on the yellow lamp")),
    "turn_off_lightbulb": SetLight("lightbulb", False, ("turn the bulb off", "switch off the yellow lamp")),
    "turn_on_led": SetLight("led", True, ("turn the led on", "press the button so the led comes on")),
    "turn_off_led": SetLight("led", False, ("turn the led off", "press the button so the led goes off")),
    **{
        f"lift_{colour}_block": LiftBlock(
            f"block_{colour}", (f"lift the {colour} block", f"pick up the {colour} cube")
        )
        for colour in ("red", "blue", "pink")
    },
}
_PAIRS = [
    ("move_slider_left", "move_slider_right"),
    ("open_drawer", "close_drawer"),
    ("turn_on_lightbulb", "turn_off_lightbulb"),
    ("turn_on_led", "turn_off_led"),
]
OPPOSITES = dict(_PAIRS) | {second: first for first, second in _PAIRS}


def find_task(name: str) -> Task:
    if name not in TASKS:
        raise ValueError(f"PlayTableEnv has no task {name!r}. Its tasks are: {', '.join(TASKS)}")
    return TASKS[name]


def task_solved(start_info: Info, info: Info, task: str) -> bool:
    """Whether a task was done on a PlayTableEnv between two moments.

    Args:
        start_info: Its `get_info()` when the task began.
        info: Its `get_info()` now.
        task: A name such as "open_drawer".

    Raises:
        ValueError: The table has no such task. The message lists those it has.

    Example:
        solved = task_solved(start_info, env.get_info(), "open_drawer")
    """
    return bool(find_task(task).solved(start_info, info))


def embed(sentence: str) -> np.ndarray:
    """A unit vector of shape (1, 384): the sum of a fixed random vector per word. No language model."""
    seeds = [mmh3.hash(word, signed=False) for word in re.findall(r"\w+", sentence.lower())]
    # RandomState's stream is frozen, so recordings made with different NumPy versions agree.
    total = np.sum([np.random.RandomState(seed).standard_normal(EMBEDDING_SIZE) for seed in seeds], axis=0)
    return (total / np.linalg.norm(total)).astype(np.float32)[None]


def standard_goals() -> dict[str, dict[str, Any]]:
    """Each task's first sentence and its embedding, as CALVIN's embeddings.npy holds them."""
    return {
        name: {"ann": [task.sentences[0]], "emb": embed(task.sentences[0])[None]}
        for name, task in TASKS.items()
    }
