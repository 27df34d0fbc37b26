"""The play table as an environment with the calls and observations of CALVIN's simulator."""

import functools
import weakref
from collections.abc import Sequence
from typing import Any, NoReturn

import gym
import numpy as np
import pybullet
from gym import spaces

from playshards.envs import egl
from playshards.envs.arguments import checked_names
from playshards.envs.play_table import layout
from playshards.envs.play_table.cameras import CAMERAS, photograph
from playshards.envs.play_table.robot import Panda
from playshards.envs.play_table.scene import Scene, random_scene_obs


class _Connection:
    """PyBullet's functions, bound to one physics server so that several can share a process."""

    def __init__(self, mode: int) -> None:
        self._client = pybullet.connect(mode)
        # Ids are reused, so a server must be disconnected exactly once.
        self.close = weakref.finalize(self, pybullet.disconnect, self._client)

    def __reduce__(self) -> NoReturn:
        raise TypeError("A PlayTableEnv cannot be pickled or copied. Build it inside make_env instead.")

    def __getattr__(self, name: str) -> Any:
        if not self.close.alive:
            raise RuntimeError("This PlayTableEnv is closed. Make a new one.")
        return functools.partial(getattr(pybullet, name), physicsClientId=self._client)


def _vector(name: str, values: Any, *sizes: int) -> np.ndarray:
    vector = np.asarray(values, dtype=np.float64)
    if vector.ndim != 1 or len(vector) not in sizes:
        raise ValueError(f"{name} must be {' or '.join(map(str, sizes))} numbers, got shape {vector.shape}")
    if not np.isfinite(vector).all():
        raise ValueError(f"{name} must be finite, got {vector.tolist()}")
    return vector


class PlayTableEnv(gym.Env):
    """A Panda at a table with a slider, a drawer, a button, a switch, two lights and three blocks.

    It shares CALVIN's interface, not its geometry or tasks: scores are not comparable with CALVIN's.
    Observations have `rgb_obs` (uint8, H x W x 3), `depth_obs` (float32 metres, H x W), `robot_obs`
    (15 float64) and `scene_obs` (24 float64). The reward is always 0 and episodes never end; judge
    success with `task_solved`.

    Args:
        cameras: Which of "static" (200 x 200) and "gripper" (84 x 84) to render.
        use_egl: Render through EGL instead of on the CPU. One table per process can.
        show_gui: Open PyBullet's window.
        seed: Seeds the random scenes.

    Raises:
        ValueError: A camera is unknown, or a state or action has the wrong length or is not finite.
        RuntimeError: EGL cannot render here.

    Example:
        with PlayTableEnv(["gripper"], seed=0) as env:
            obs, reward, done, info = env.step([0, 0, 1, 0, 0, 0, 1])
    """

    metadata = {"render_modes": ["rgb_array"], "render_fps": layout.CONTROL_HZ}  # noqa: RUF012
    render_mode = "rgb_array"
    # What follows a reset depends on its arguments alone, so RolloutRunner may reuse the instance.
    reset_is_exact = True
    _egl_connection: "weakref.ref[_Connection] | None" = None

    def __init__(
        self,
        cameras: Sequence[str] = tuple(CAMERAS),
        *,
        use_egl: bool = False,
        show_gui: bool = False,
        seed: int | None = None,
    ) -> None:
        self.cameras = tuple(checked_names("cameras", cameras, CAMERAS))
        if use_egl and show_gui:
            raise ValueError("use_egl renders without a window: pass either use_egl or show_gui")
        if use_egl:
            self._bullet = self._connect_with_egl()
        elif show_gui:
            self._bullet = _Connection(pybullet.GUI)
        else:
            self._bullet = _Connection(pybullet.DIRECT)
        self._hardware = use_egl or show_gui
        self.action_space = spaces.Box(-1, 1, (7,), np.float32)
        self.observation_space = self._observation_space()
        self.np_random = np.random.default_rng(seed)
        self._build(None, random_scene_obs(self.np_random))
        if use_egl:
            for _ in range(egl.SHADOWLESS_RENDERS):
                self.render()

    def reset(  # type: ignore[override]
        self, robot_obs: Any = None, scene_obs: Any = None, *, seed: int | None = None
    ) -> dict[str, Any]:
        """Restore the given state, at rest. The defaults are the home pose and a random scene."""
        if seed is not None:
            self.np_random = np.random.default_rng(seed)
        if robot_obs is not None:
            robot_obs = _vector("robot_obs", robot_obs, layout.ROBOT_OBS_SIZE)
        if scene_obs is None:
            scene_obs = random_scene_obs(self.np_random)
        self._build(robot_obs, _vector("scene_obs", scene_obs, layout.SCENE_OBS_SIZE))
        return self.get_obs()

    def step(self, action: Any) -> tuple[dict[str, Any], float, bool, dict[str, Any]]:  # type: ignore[override]
        """Take 7 values relative to the tool's pose, or an absolute (position, orientation, gripper)."""
        if isinstance(action, (tuple, list)) and len(action) == 3 and np.ndim(action[0]) == 1:
            position = _vector("The position", action[0], 3)
            orientation = _vector("The orientation", action[1], 3, 4)
            gripper = _vector("The gripper action", np.ravel(action[2]), 1)[0]
            if len(orientation) == 4 and not orientation.any():
                raise ValueError("The orientation is an all-zero quaternion; no rotation is (0, 0, 0, 1)")
        else:
            relative = _vector("A relative action", np.squeeze(action), 7)
            target = self._robot.tool_pose() + relative[:6] * layout.ACTION_SCALE
            position = target[:3]
            orientation = target[3:]
            gripper = relative[6]
        self._robot.drive_to(position, orientation, gripper)
        for _ in range(layout.PHYSICS_HZ // layout.CONTROL_HZ):
            self._bullet.stepSimulation()
        self._scene.update_lights()
        return self.get_obs(), 0.0, False, self.get_info()

    def get_obs(self) -> dict[str, Any]:
        """Render the cameras and read both state vectors."""
        images = {name: photograph(self._bullet, name, self._robot, self._hardware) for name in self.cameras}
        return {
            "rgb_obs": {f"rgb_{name}": rgb for name, (rgb, _) in images.items()},
            "depth_obs": {f"depth_{name}": depth for name, (_, depth) in images.items()},
            "robot_obs": self._robot.state(),
            "scene_obs": self._scene.state(),
        }

    def get_info(self) -> dict[str, Any]:
        """The robot's and the scene's state by name, which `task_solved` compares."""
        state = self._robot.state().tolist()
        robot_info = {
            "tcp_pos": tuple(state[:3]),
            "tcp_orn": tuple(state[3:6]),
            "gripper_opening_width": state[layout.GRIPPER_WIDTH],
            "arm_joint_states": state[layout.ARM_JOINTS],
            "gripper_action": self._robot.gripper_action,
        }
        return {"robot_info": robot_info, "scene_info": self._scene.info(self._robot.body)}

    def render(self, mode: str = "rgb_array") -> np.ndarray:  # type: ignore[override]
        """The static camera's image, whether or not observations include it."""
        if mode != "rgb_array":
            raise ValueError(f"mode must be 'rgb_array', got {mode!r}; for a window, pass show_gui=True")
        return photograph(self._bullet, "static", self._robot, self._hardware)[0]

    def close(self) -> None:
        self._bullet.close()

    def _build(self, robot_obs: np.ndarray | None, scene_obs: np.ndarray) -> None:
        # Moving the old bodies would keep Bullet's contact caches, and with them a trace of the last episode.
        self._bullet.resetSimulation()
        self._bullet.setGravity(0, 0, -9.81)
        # With cone friction, a handle creeps out from between the fingers as they pull it.
        self._bullet.setPhysicsEngineParameter(
            fixedTimeStep=1 / layout.PHYSICS_HZ, deterministicOverlappingPairs=1, enableConeFriction=0
        )
        self._robot = Panda(self._bullet, robot_obs)
        self._scene = Scene(self._bullet, scene_obs)
        self._bullet.performCollisionDetection()

    @staticmethod
    def _connect_with_egl() -> _Connection:
        egl.require_egl()
        other = PlayTableEnv._egl_connection() if PlayTableEnv._egl_connection else None
        if other is not None and other.close.alive:
            raise RuntimeError(
                "PyBullet's EGL renderer serves one simulator per process. Close the other PlayTableEnv, "
                "use another process, or pass use_egl=False to render on the CPU."
            )
        connection = _Connection(pybullet.DIRECT)
        connection.loadPlugin(egl.plugin_path(), egl.PLUGIN_SUFFIX)
        PlayTableEnv._egl_connection = weakref.ref(connection)
        return connection

    def _observation_space(self) -> spaces.Dict:
        rgb: dict[str, gym.Space] = {}
        depth: dict[str, gym.Space] = {}
        for name in self.cameras:
            size = CAMERAS[name].size
            far = CAMERAS[name].far
            rgb[f"rgb_{name}"] = spaces.Box(0, 255, (size, size, 3), np.uint8)
            depth[f"depth_{name}"] = spaces.Box(0, far, (size, size), np.float32)
        return spaces.Dict(
            rgb_obs=spaces.Dict(rgb),
            depth_obs=spaces.Dict(depth),
            robot_obs=spaces.Box(-np.inf, np.inf, (layout.ROBOT_OBS_SIZE,), np.float64),
            scene_obs=spaces.Box(-np.inf, np.inf, (layout.SCENE_OBS_SIZE,), np.float64),
        )
