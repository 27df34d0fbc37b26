"""Make a simulator's observations look like a dataset's windows, and a model's outputs like its actions."""

import inspect
from collections.abc import Mapping
from typing import Any

import gym
import numpy as np
import torch
from gym import spaces

from playshards.envs import egl
from playshards.envs.calvin_simulator import forget_connection, make_calvin_simulator
from playshards.envs.wrappers import FourValueWrapper, Step
from playshards.pipeline.batching.processing import process_depth, process_rgb, process_state


class CalvinEnvWrapper(FourValueWrapper):
    """A simulator that gives what `dataset_loader`, a WindowDataset, gives for one frame.

    It wraps `env`, or else builds CALVIN's simulator from the dataset's folder with `kwargs`:
    `scene` as in CALVIN, and `use_egl=False` to render on the CPU.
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
        if env is None:
            if kwargs.get("use_egl") is not False:
                self.set_egl_device(device)
            env = make_calvin_simulator(dataset_loader.abs_datasets_dir, keys, show_gui, **kwargs)
        elif kwargs or show_gui:
            unused = ", ".join([*kwargs, *(["show_gui"] if show_gui else [])])
            raise TypeError(
                f"{unused} cannot apply to an env that is already built: pass them to its constructor"
            )
        super().__init__(env)
        self.observation_space_keys = keys
        self.transforms = dataset_loader.transforms
        self.proprio_state = dataset_loader.proprio_state
        self.abs_datasets_dir = dataset_loader.abs_datasets_dir
        self.device = torch.device(device)
        self.relative_actions = "rel_actions" in keys["actions"] or getattr(
            dataset_loader, "relative_actions", False
        )
        self._fields = {group: list(keys.get(group) or ()) for group in ("rgb_obs", "depth_obs", "state_obs")}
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
        index = device.index if device.type == "cuda" else 0
        if index is None:
            index = torch.cuda.current_device() if torch.cuda.is_available() else 0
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
        """Run the dataset's processing on one frame, and add a batch axis."""
        self._require_fields(obs)
        fields, transforms = self._fields, self.transforms
        rgb = process_rgb(obs.get("rgb_obs", {}), fields, transforms)["rgb_obs"]
        depth = process_depth(obs.get("depth_obs", {}), fields, transforms)["depth_obs"]
        state = process_state(obs, fields, transforms, self.proprio_state)["robot_obs"]
        return {
            "rgb_obs": {name: image.to(self.device).unsqueeze(0) for name, image in rgb.items()},
            "depth_obs": {name: image.to(self.device).unsqueeze(0) for name, image in depth.items()},
            "robot_obs": state.to(self.device).unsqueeze(0),
            "robot_obs_raw": torch.from_numpy(np.array(obs["robot_obs"])).to(self.device),
        }

    def step(self, action_tensor: Any) -> Step:  # type: ignore[override]
        """Take 7 relative values, or an absolute position, orientation (Euler or quaternion) and gripper."""
        values = _own_array(action_tensor).squeeze()
        if values.shape not in ([(7,)] if self.relative_actions else [(7,), (8,)]):
            needed = (
                "A relative action needs 7 values"
                if self.relative_actions
                else "An absolute action needs 7 values (Euler angles) or 8 (a quaternion)"
            )
            raise ValueError(f"{needed}, got {values.size} in shape {tuple(np.shape(action_tensor))}")
        if not np.isfinite(values).all():
            raise ValueError(f"The action must be finite, got {values.tolist()}")
        values[-1] = gripper = 1 if values[-1] > 0 else -1
        action = values if self.relative_actions else (values[:3], values[3:-1], gripper)
        obs, reward, done, info = super().step(action)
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
        if reset_info is not None:
            for name in states:
                if name not in reset_info or np.ndim(reset_info[name]) != 3:
                    found = f"shape {tuple(np.shape(reset_info[name]))}" if name in reset_info else "none"
                    raise ValueError(
                        f"reset_info must be a batch's state_info, with {name} as (batch, time, values); "
                        f"it has {found}. For a single frame, pass robot_obs= and scene_obs=."
                    )
                states[name] = reset_info[name][batch_idx, seq_idx]
        if "seed" in kwargs and not _reset_takes_seed(self.env):
            self._seed_in_place(kwargs.pop("seed"))
        given = {name: _own_array(state) for name, state in states.items() if state is not None}
        return self.transform_observation(super().reset(**given, **kwargs))

    def get_obs(self) -> dict[str, Any]:
        return self.transform_observation(self._simulator.get_obs())

    def get_info(self) -> dict[str, Any]:
        return self._simulator.get_info()

    def render(self, mode: str = "rgb_array") -> Any:
        return self._simulator.render(mode)

    def close(self) -> None:
        self.env.close()
        forget_connection(getattr(self.env, "unwrapped", self.env))

    @property
    def _simulator(self) -> Any:
        """The inner environment, typed loosely: the simulator contract goes beyond gym.Env."""
        return self.env

    def _seed_in_place(self, seed: int | None) -> None:
        # CALVIN's scene keeps the generator it was built with, so the simulator's seed() would miss it.
        if seed is not None:
            self.env.np_random.bit_generator.state = np.random.default_rng(seed).bit_generator.state

    def _require_fields(self, obs: Mapping[str, Any]) -> None:
        for group, names in self._fields.items():
            present = obs if group == "state_obs" else obs.get(group, {})
            for name in names:
                if name not in present:
                    raise ValueError(
                        f"The dataset reads {name}, but the simulator gives only {list(present)}. "
                        "Turn its camera on, or take it out of the dataset's obs_space."
                    )


def _own_array(values: Any) -> np.ndarray:
    """A float64 copy, so that neither we nor the simulator write into the caller's tensor."""
    if isinstance(values, torch.Tensor):
        values = values.detach().cpu().double().numpy()
    return np.array(values, dtype=np.float64)


def _reset_takes_seed(env: Any) -> bool:
    parameters = inspect.signature(getattr(env, "unwrapped", env).reset).parameters.values()
    return any(each.name == "seed" or each.kind is each.VAR_KEYWORD for each in parameters)


def _space_of(value: Any) -> gym.Space:
    if isinstance(value, dict):
        return spaces.Dict({key: _space_of(part) for key, part in value.items()})
    dtype = value.new_empty(0, device="cpu").numpy().dtype
    low, high = (-np.inf, np.inf) if dtype.kind == "f" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    return spaces.Box(low, high, tuple(value.shape), dtype)
