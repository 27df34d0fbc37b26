"""The two edges of a wrapper stack: Gymnasium's calls and spaces in, and out again."""

from collections.abc import Mapping
from typing import Any

import gym
import gymnasium
import numpy as np

from playshards.envs.wrappers import Step

Entries = dict[str, Any]
# How gym before 0.26 told a time limit from the end of the task.
TRUNCATED = "TimeLimit.truncated"


def _is(space: Any, kind: str) -> bool:
    return isinstance(space, (getattr(gym.spaces, kind), getattr(gymnasium.spaces, kind)))


def _is_empty_group(space: Any) -> bool:
    return isinstance(space, gymnasium.spaces.Dict) and not space.spaces


def translate_space(space: Any, library: Any) -> Any:
    """The same space in the classes of gym.spaces or gymnasium.spaces, which allows no empty Dict."""
    if _is(space, "Box"):
        return library.Box(space.low, space.high, space.shape, space.dtype)
    if _is(space, "Discrete"):
        return library.Discrete(int(space.n), start=int(space.start))
    if _is(space, "MultiBinary"):
        return library.MultiBinary(space.n)
    if _is(space, "MultiDiscrete") and not np.any(getattr(space, "start", 0)):
        return library.MultiDiscrete(space.nvec, space.dtype)
    if _is(space, "Text"):
        return library.Text(space.max_length, min_length=space.min_length, charset=space.characters)
    if _is(space, "Tuple"):
        return library.Tuple([translate_space(part, library) for part in space.spaces])
    if _is(space, "Dict"):
        parts = [(key, translate_space(part, library)) for key, part in space.spaces.items()]
        return library.Dict([(k, part) for k, part in parts if not _is_empty_group(part)])
    raise TypeError(
        f"Cannot translate the space {space!r}. Use Box, Discrete, MultiBinary, MultiDiscrete "
        "(starting at 0), Text, Tuple and Dict."
    )


class FromGymnasium(gym.Wrapper):
    """Gives a Gymnasium or gym 0.26 environment the calls that our wrappers use.

    `done` is `terminated or truncated`, and `info["TimeLimit.truncated"]` tells which. Keywords of
    `reset` other than `seed` travel as its options. The info of the last reset is in `reset_info`.

    Args:
        env: An environment whose `reset` returns two values and whose `step` returns five.

    Raises:
        TypeError: One of its spaces has no counterpart in gym.

    Example:
        obs = FromGymnasium(gymnasium.make("CartPole-v1")).reset(seed=0)
    """

    def __init__(self, env: Any) -> None:
        super().__init__(env)
        self.observation_space = translate_space(env.observation_space, gym.spaces)
        self.action_space = translate_space(env.action_space, gym.spaces)
        self.reward_range = getattr(env, "reward_range", (-np.inf, np.inf))
        self.reset_info: Entries = {}

    def reset(self, *, seed: int | None = None, options: Entries | None = None, **more: Any) -> Any:
        obs, self.reset_info = self.env.reset(seed=seed, options={**(options or {}), **more} or None)
        return obs

    def step(self, action: Any) -> Step:  # type: ignore[override]
        obs, reward, terminated, truncated, info = self.env.step(action)
        if terminated or truncated:
            info = {**info, TRUNCATED: not terminated}
        return obs, reward, bool(terminated or truncated), info


class ToGymnasium(gymnasium.Env):
    """Presents a finished stack of wrappers as a Gymnasium environment.

    Observations become what their spaces describe: tensors turn into arrays and named tuples into
    tuples, and empty groups (`depth_obs` without depth cameras) are left out, as Gymnasium demands.
    The `options` of `reset` become keywords of the stack's `reset`.

    Args:
        env: An environment whose `step` returns four values, and which declares both spaces.

    Raises:
        TypeError: A space is missing, or has no counterpart in Gymnasium.

    Example:
        obs, info = ToGymnasium(PlayTableEnv()).reset(seed=0)
    """

    def __init__(self, env: Any) -> None:
        for name in ("observation_space", "action_space"):
            if getattr(env, name, None) is None:
                raise TypeError(f"{env} declares no {name}. CalvinEnvWrapper adds one to CALVIN's simulator.")
        self.env = env
        self.observation_space = translate_space(env.observation_space, gymnasium.spaces)
        self.action_space = translate_space(env.action_space, gymnasium.spaces)
        self.render_mode = getattr(env, "render_mode", None)
        # The mode was fixed when the stack was built, so it is the only one on offer.
        modes = [self.render_mode] if self.render_mode else []
        self.metadata = {**getattr(env, "metadata", {}), "render_modes": modes}

    def reset(self, *, seed: int | None = None, options: Entries | None = None) -> tuple[Any, Entries]:
        super().reset(seed=seed)
        keywords = dict(options or {})
        if seed is not None:
            keywords["seed"] = seed
        obs = self.env.reset(**keywords)
        return _conform(obs, self.observation_space), dict(getattr(self.env, "reset_info", {}))

    def step(self, action: Any) -> tuple[Any, float, bool, bool, Entries]:
        obs, reward, done, info = self.env.step(action)
        truncated = bool(done and info.get(TRUNCATED, False))
        obs = _conform(obs, self.observation_space)
        return obs, float(reward), bool(done) and not truncated, truncated, info

    def render(self) -> Any:
        return self.env.render()

    def close(self) -> None:
        self.env.close()


def _conform(value: Any, space: Any) -> Any:
    if _is(space, "Dict") and isinstance(value, Mapping):
        return {key: _conform(value[key], part) for key, part in space.spaces.items()}
    if _is(space, "Tuple"):
        return tuple(map(_conform, value, space.spaces))
    if _is(space, "Discrete"):
        return np.int64(value)
    if _is(space, "Box"):
        if hasattr(value, "detach"):
            value = value.detach().cpu().numpy()
        return np.asarray(value, space.dtype)
    return value
