"""The Franka Panda: its state vector and its position control."""

import math
from typing import Any

import numpy as np
import pybullet

from playshards.envs.play_table.layout import ARM_JOINTS, GRIPPER_ACTION, GRIPPER_WIDTH, ROBOT_BASE
from playshards.envs.play_table.models import BLACK, load_fixed, panda_urdf

ARM = tuple(range(7))
FINGERS = (9, 10)
TOOL_LINK = 11
FINGER_TRAVEL = 0.04
# The tool points down, about 0.2 m above the middle of the table.
HOME = (0.0, -0.12, 0.0, -2.5, 0.0, 2.38, math.pi / 4)
TOWARDS_CAMERA = pybullet.getQuaternionFromEuler((0, 0, -math.pi / 2))


class Panda:
    def __init__(self, bullet: Any, robot_obs: np.ndarray | None) -> None:
        self._bullet = bullet
        self.body = load_fixed(bullet, panda_urdf(), basePosition=ROBOT_BASE, baseOrientation=TOWARDS_CAMERA)
        self._world_to_base = pybullet.invertTransform(*bullet.getBasePositionAndOrientation(self.body))
        for finger in FINGERS:
            bullet.changeVisualShape(self.body, finger, rgbaColor=BLACK)
        # The state has one width for both fingers, so they must stay symmetric.
        gear = bullet.createConstraint(
            self.body, FINGERS[0], self.body, FINGERS[1], pybullet.JOINT_GEAR, (1, 0, 0), (0, 0, 0), (0, 0, 0)
        )
        bullet.changeConstraint(gear, gearRatio=-1, erp=0.5, maxForce=100)

        joints: Any = HOME
        opening = FINGER_TRAVEL
        self.gripper_action = 1
        if robot_obs is not None:
            joints = robot_obs[ARM_JOINTS]
            opening = robot_obs[GRIPPER_WIDTH] / 2
            self.gripper_action = 1 if robot_obs[GRIPPER_ACTION] > 0 else -1
        for joint, position in zip(ARM + FINGERS, (*joints, opening, opening)):
            bullet.resetJointState(self.body, joint, position)

    def tool_frame(self) -> tuple[tuple[float, ...], tuple[float, ...]]:
        """Position and quaternion of the point between the finger tips."""
        return self._bullet.getLinkState(self.body, TOOL_LINK, computeForwardKinematics=True)[4:6]

    def tool_pose(self) -> np.ndarray:
        position, quaternion = self.tool_frame()
        return np.array([*position, *pybullet.getEulerFromQuaternion(quaternion)])

    def state(self) -> np.ndarray:
        *joints, left, right = (state[0] for state in self._bullet.getJointStates(self.body, ARM + FINGERS))
        return np.array([*self.tool_pose(), left + right, *joints, self.gripper_action])

    def drive_to(self, position: np.ndarray, orientation: np.ndarray, gripper: float) -> None:
        """Set the motors' targets. `orientation` is three Euler angles or an xyzw quaternion."""
        if len(orientation) == 3:
            quaternion = pybullet.getQuaternionFromEuler(orientation)
        else:
            quaternion = orientation / np.linalg.norm(orientation)
        targets = self._joints_for(position, quaternion)
        for joint in ARM:
            self._drive_joint(joint, targets[joint], force=200, speed=2.2)
        self.gripper_action = 1 if gripper > 0 else -1
        opening = FINGER_TRAVEL if gripper > 0 else 0.0
        for finger in FINGERS:
            self._drive_joint(finger, opening, force=60, speed=0.25)

    def _joints_for(self, position: np.ndarray, quaternion: Any) -> tuple[float, ...]:
        joints = np.array([state[0] for state in self._bullet.getJointStates(self.body, ARM)])
        # The arm has a joint to spare. Solving from slightly nearer home keeps the elbow from wandering.
        guess = joints + 0.02 * (HOME - joints)
        return self._bullet.calculateInverseKinematics(
            self.body,
            TOOL_LINK,
            # Given a guess, PyBullet takes the target in the base's inertial frame.
            *pybullet.multiplyTransforms(*self._world_to_base, position, quaternion),
            currentPositions=[*guess, 0, 0],
            # With the default damping, the solver stops far short of a new orientation.
            jointDamping=[0.005] * len(ARM + FINGERS),
            maxNumIterations=20,
            residualThreshold=1e-6,
        )

    def _drive_joint(self, joint: int, target: float, force: float, speed: float) -> None:
        motor = {"targetPosition": target, "force": force, "maxVelocity": speed, "positionGain": 0.25}
        self._bullet.setJointMotorControl2(self.body, joint, pybullet.POSITION_CONTROL, **motor)
