"""Make a simulator's observations look like a dataset's windows, and a model's outputs like its actions."""

import inspect
import warnings
from collections.abc import Mapping
from typing import Any

import gym
import numpy as np
import torch
from gym import spaces

from playshards.envs import egl
from playshards.envs.actions import check_actions, float_array, simulator_action
from playshards.envs.calvin_simulator import forget_connection, make_calvin_simulator, seed_in_place
from playshards.envs.observations import (
    as_window,
    has_relative_actions,
    observed_fields,
    require_the_simulators_rate,
    scenes_holding,
)
from playshards.envs.play_table.env import PlayTableEnv
from playshards.envs.wrappers import FourValueWrapper, Step
from playshards.shard_tools.errors import listed


class CalvinEnvWrapper(FourValueWrapper):
    """A simulator whose observations are what a dataset gives for one frame, as in CALVIN's wrapper.

    Args:
        dataset_loader: A WindowDataset. Its fields, transforms and `proprio_state` shape the observations,
            and its action field says whether actions are relative.
        device: Where the observations' tensors are put. EGL renders on the same GPU.
        show_gui: Open PyBullet's window.
        env: A simulator to wrap, such as a PlayTableEnv. Without it, CALVIN's is built from the
            dataset's `.hydra` folder.
        **kwargs: For CALVIN's simulator only. `scene` names a scene such as "calvin_scene_B", by
            default that of the dataset's windows. `use_egl` is True to render through EGL and False
            to render on the CPU, by default as the dataset was recorded.

    Raises:
        TypeError: A keyword is unknown, or cannot apply because `env` is given.
        ValueError: The scene is unknown or must be named, or the dataset is not from CALVIN's simulator
            or has another rate than the simulator.
        RuntimeError: EGL is needed and cannot render here, or another simulator is open in this process.
        ModuleNotFoundError: calvin_env is needed and not installed.

    Example:
        with CalvinEnvWrapper(dataset, "cpu", env=PlayTableEnv()) as env:
            obs = env.reset(batch["state_info"])
            obs, reward, done, info = env.step(batch["actions"][0, 0])
    """

    def __init__(
        self,
        dataset_loader: Any,
        device: torch.device | str,
        show_gui: bool = False,
        env: Any = None,
        **kwargs: Any,
    ) -> None:
        keys = dataset_loader.observation_space
        if unknown := sorted(kwargs.keys() - {"scene", "use_egl"}):
            raise TypeError(f"CalvinEnvWrapper has no keyword {listed(unknown)}. It takes scene and use_egl.")
        if env is None or isinstance(env, PlayTableEnv):  # the rate of any other is not known
            require_the_simulators_rate(dataset_loader)
        if env is None:
            if kwargs.get("scene") is None:
                kwargs["scene"] = _scene_of(dataset_loader)
            if kwargs.get("use_egl") is not False:
                self.set_egl_device(device)
            env = make_calvin_simulator(dataset_loader.abs_datasets_dir, keys, show_gui, **kwargs)
        elif kwargs or show_gui:
            unused = listed(list(kwargs) or ["show_gui"])
            raise TypeError(f"{unused} cannot apply to an env that is already built: use its constructor")
        super().__init__(env)
        self.observation_space_keys = keys
        self.transforms = dataset_loader.transforms
        self.proprio_state = dataset_loader.proprio_state
        self.abs_datasets_dir = dataset_loader.abs_datasets_dir
        self.device = torch.device(device)
        self.relative_actions = has_relative_actions(dataset_loader)
        self._fields = observed_fields(dataset_loader)
        limits = np.ones(7, np.float32)
        if not self.relative_actions:
            limits[:6] = np.inf
        self.action_space = spaces.Box(-limits, limits)

    @staticmethod
    def set_egl_device(device: torch.device | str) -> None:
        """Set EGL_VISIBLE_DEVICES to the GPU of `device`, unless the user has set it.

        EGL and CUDA number the GPUs differently. A CPU counts as CUDA device 0.
        """
        device = torch.device(device)
        index = 0
        if device.type == "cuda" and device.index is not None:
            index = device.index
        elif device.type == "cuda" and torch.cuda.is_available():
            index = torch.cuda.current_device()
        egl.select_egl_device(index)

    @property
    def observation_space(self) -> gym.Space:
        # Only an observation shows what the transforms return, and CALVIN's simulator declares nothing.
        if self._observation_space is None:
            self._observation_space = _space_of(self.get_obs())
        return self._observation_space

    @observation_space.setter
    def observation_space(self, space: gym.Space) -> None:
        self._observation_space = space

    def transform_observation(self, obs: Mapping[str, Any]) -> dict[str, Any]:
        """Process one of the simulator's observations as the dataset processes a frame.

        `rgb_obs`, `depth_obs` and `robot_obs` come as (1, 1, ...), and `robot_obs_raw` as the untouched
        vector. A field that the simulator does not give is a ValueError.
        """
        return as_window(obs, self._fields, self.transforms, self.proprio_state, self.device)

    def step(self, action_tensor: Any) -> Step:  # type: ignore[override]
        """Take 7 relative values, or an absolute position, orientation (Euler or quaternion) and gripper.

        Axes of length 1 are dropped, and the gripper becomes +1 if positive, else -1. Another length, or
        a value that is not finite, is a ValueError.
        """
        values = float_array(action_tensor)
        check_actions(values.squeeze(), self.relative_actions, values.shape)
        obs, reward, done, info = super().step(simulator_action(values.squeeze(), self.relative_actions))
        return self.transform_observation(obs), reward, done, info

    def reset(  # type: ignore[override]
        self,
        reset_info: Mapping[str, Any] | None = None,
        batch_idx: int = 0,
        seq_idx: int = 0,
        scene_obs: Any = None,
        robot_obs: Any = None,
        **kwargs: Any,
    ) -> dict[str, Any]:
        """Restore a frame of a batch's `state_info`, else the given vectors, else the default state."""
        states = {"robot_obs": robot_obs, "scene_obs": scene_obs}
        if reset_info is None and (batch_idx or seq_idx):
            warnings.warn("batch_idx and seq_idx have no effect without reset_info.", stacklevel=2)
        if reset_info is not None:
            if robot_obs is not None or scene_obs is not None:
                warnings.warn("reset_info overrides robot_obs and scene_obs. Pass only one.", stacklevel=2)
            for name in states:
                if name not in reset_info or np.ndim(reset_info[name]) != 3:
                    found = f"shape {tuple(np.shape(reset_info[name]))}" if name in reset_info else "none"
                    raise ValueError(
                        f"reset_info must be a batch's state_info, with {name} as (batch, time, values); "
                        f"it has {found}. For a single frame, pass robot_obs= and scene_obs=."
                    )
                states[name] = reset_info[name][batch_idx, seq_idx]
        if "seed" in kwargs and not _reset_takes_seed(self.env):
            seed_in_place(self.env, kwargs.pop("seed"))
        given = {name: float_array(own).astype(np.float64) for name, own in states.items() if own is not None}
        return self.transform_observation(super().reset(**given, **kwargs))

    def get_obs(self) -> dict[str, Any]:
        """The current observation, processed as by `transform_observation`."""
        return self.transform_observation(self.env.get_obs())

    def get_info(self) -> dict[str, Any]:
        """The simulator's own info, which success checks compare."""
        return self.env.get_info()

    def render(self, mode: str = "rgb_array") -> Any:
        """The static camera's image, as uint8 of shape (H, W, 3)."""
        return self.env.render(mode)

    def close(self) -> None:
        self.env.close()
        forget_connection(getattr(self.env, "unwrapped", self.env))


def _scene_of(dataset: Any) -> str | None:
    """The scene of the dataset's windows, or None if the split has only the scene that it was recorded in."""
    split = getattr(dataset, "split", None)  # CALVIN's own datasets have none
    if split is None or len(split.scenes) < 2:
        return None
    scenes = scenes_holding(split.scenes, dataset.episode_lookup)
    if len(scenes) > 1:
        raise ValueError(
            f"The dataset's windows come from several scenes ({listed(scenes)}), but a simulator shows one. "
            "Choose it with WindowDataset(scenes=[name]) or CalvinEnvWrapper(scene=name)."
        )
    return next(iter(scenes), None)


def _reset_takes_seed(env: Any) -> bool:
    parameters = inspect.signature(getattr(env, "unwrapped", env).reset).parameters.values()
    return any(each.name == "seed" or each.kind is each.VAR_KEYWORD for each in parameters)


def _space_of(value: Any) -> gym.Space:
    if isinstance(value, dict):
        return spaces.Dict({key: _space_of(part) for key, part in value.items()})
    dtype = value.new_empty(0, device="cpu").numpy().dtype
    if dtype.kind == "f":
        return spaces.Box(-np.inf, np.inf, tuple(value.shape), dtype)
    return spaces.Box(np.iinfo(dtype).min, np.iinfo(dtype).max, tuple(value.shape), dtype)
