"""The table's mechanisms, lights and blocks."""

from typing import Any

import numpy as np
import pybullet

from playshards.envs.play_table import layout
from playshards.envs.play_table.layout import BUTTON, DRAWER, MECHANISMS, SLIDER, SWITCH, Mechanism
from playshards.envs.play_table.models import LINKS, UNLIT, load_fixed, table_urdf

BLOCK_COLOURS = {
    "block_red": (0.85, 0.1, 0.1, 1),
    "block_blue": (0.12, 0.25, 0.9, 1),
    "block_pink": (1, 0.5, 0.8, 1),
}
LIGHT_COLOURS = {"lightbulb": (1, 0.9, 0.1, 1), "led": (0.1, 0.95, 0.2, 1)}


def random_scene_obs(rng: np.random.Generator) -> np.ndarray:
    """Every mechanism near one of its ends, and the blocks in a row with room for the fingers."""
    state = np.zeros(layout.SCENE_OBS_SIZE)
    for mechanism in (SLIDER, DRAWER, SWITCH):
        state[mechanism.column] = mechanism.travel * abs(rng.integers(2) - rng.uniform(0, 0.1))
    state[layout.BULB] = state[SWITCH.column] > SWITCH.travel / 2
    state[layout.LED] = rng.integers(2)
    for columns, x in zip(layout.BLOCK_POSES.values(), rng.permutation([-0.125, 0.0, 0.125])):
        position = x + rng.uniform(-0.012, 0.012), rng.uniform(0.02, 0.14), layout.BLOCK_SIZE / 2
        state[columns] = *position, 0, 0, rng.uniform(-0.4, 0.4)
    return state


class Scene:
    def __init__(self, bullet: Any, scene_obs: np.ndarray) -> None:
        self._bullet = bullet
        self.table = load_fixed(bullet, table_urdf())
        for mechanism in MECHANISMS:
            joint = LINKS[mechanism.name]
            bullet.resetJointState(self.table, joint, scene_obs[mechanism.column])
            # A weak motor is the button's spring, and dry friction for the others.
            mode = pybullet.POSITION_CONTROL if mechanism is BUTTON else pybullet.VELOCITY_CONTROL
            bullet.setJointMotorControl2(self.table, joint, mode, force=3)
            bullet.changeDynamics(self.table, joint, lateralFriction=1.0)
        self.blocks = {name: self._add_block(name, scene_obs[at]) for name, at in layout.BLOCK_POSES.items()}
        self.lights: dict[str, bool] = {}
        self._set_light("lightbulb", scene_obs[layout.BULB] > 0.5)
        self._set_light("led", scene_obs[layout.LED] > 0.5)
        self._button_down = self._past_halfway(BUTTON)
        self._switch_on = self._past_halfway(SWITCH)

    def update_lights(self) -> None:
        """Each press of the button toggles the LED; the bulb follows the switch."""
        button_down = self._past_halfway(BUTTON)
        switch_on = self._past_halfway(SWITCH)
        if button_down and not self._button_down:
            self._set_light("led", not self.lights["led"])
        if switch_on != self._switch_on:
            self._set_light("lightbulb", switch_on)
        self._button_down = button_down
        self._switch_on = switch_on

    def state(self) -> np.ndarray:
        values = [*map(self._position, MECHANISMS), self.lights["lightbulb"], self.lights["led"]]
        for block in self.blocks.values():
            position, quaternion = self._bullet.getBasePositionAndOrientation(block)
            values += [*position, *pybullet.getEulerFromQuaternion(quaternion)]
        return np.array(values, dtype=np.float64)

    def info(self, robot_body: int) -> dict[str, Any]:
        blocks = {}
        for name, block in self.blocks.items():
            position, quaternion = self._bullet.getBasePositionAndOrientation(block)
            touches = bool(self._bullet.getContactPoints(block, robot_body))
            blocks[name] = {"current_pos": position, "current_orn": quaternion, "touches_robot": touches}
        return {
            "movable_objects": blocks,
            "doors": {door.name: {"current_state": self._position(door)} for door in (SLIDER, DRAWER)},
            "buttons": {"button": {"joint_state": self._position(BUTTON)}},
            "switches": {"switch": {"joint_state": self._position(SWITCH)}},
            "lights": {name: {"logical_state": int(lit)} for name, lit in self.lights.items()},
        }

    def _add_block(self, name: str, pose: np.ndarray) -> int:
        bullet = self._bullet
        half = [layout.BLOCK_SIZE / 2] * 3
        block = bullet.createMultiBody(
            0.1,
            bullet.createCollisionShape(pybullet.GEOM_BOX, halfExtents=half),
            bullet.createVisualShape(pybullet.GEOM_BOX, halfExtents=half, rgbaColor=BLOCK_COLOURS[name]),
            pose[:3],
            pybullet.getQuaternionFromEuler(pose[3:]),
        )
        bullet.changeDynamics(block, -1, lateralFriction=1.0)
        return block

    def _position(self, mechanism: Mechanism) -> float:
        return self._bullet.getJointState(self.table, LINKS[mechanism.name])[0]

    def _past_halfway(self, mechanism: Mechanism) -> bool:
        return self._position(mechanism) > mechanism.travel / 2

    def _set_light(self, name: str, lit: bool) -> None:
        self.lights[name] = bool(lit)
        colour = LIGHT_COLOURS[name] if lit else UNLIT
        self._bullet.changeVisualShape(self.table, LINKS[name], rgbaColor=colour)
