"""General wrappers. `reset()` returns the observation and `step()` returns (obs, reward, done, info)."""

from collections import deque
from typing import Any, NamedTuple

import cv2
import gym
import numpy as np
from gym import spaces

from playshards.envs.arguments import checked_count

Step = tuple[Any, Any, bool, dict[str, Any]]


class FourValueWrapper(gym.Wrapper):
    """A gym.Wrapper with the call shapes from before gym 0.26, which CALVIN code uses."""

    env: Any  # a simulator offers more than a gym.Env

    def __init__(self, env: Any) -> None:
        if any(base.__module__.startswith("gymnasium.") for base in type(env).__mro__):
            raise TypeError(f"{env} is a Gymnasium environment: wrap it in FromGymnasium first")
        super().__init__(env)

    def reset(self, *args: Any, **kwargs: Any) -> Any:
        return self.env.reset(*args, **kwargs)

    def step(self, action: Any) -> Step:  # type: ignore[override]
        if len(result := self.env.step(action)) != 4:
            raise TypeError(f"{self.env}'s step gave {len(result)} values: wrap it in FromGymnasium first")
        return result


class WarpFrame(FourValueWrapper):
    """Turns RGB frames into grey ones of shape (84, 84, 1) and dtype uint8, by OpenCV's area resize.

    Args:
        env: An environment whose observations are uint8 frames (H, W, 3), or CALVIN's dicts.
        camera: For CALVIN's dicts, the image to take, such as "rgb_static".

    Raises:
        ValueError: An observation lacks that camera, or is not such a frame.

    Example:
        frame = WarpFrame(PlayTableEnv(["static"]), camera="rgb_static").reset()
    """

    SIZE = 84

    def __init__(self, env: Any, camera: str | None = None) -> None:
        super().__init__(env)
        self._camera = camera
        self.observation_space = spaces.Box(0, 255, (self.SIZE, self.SIZE, 1), np.uint8)

    def reset(self, *args: Any, **kwargs: Any) -> np.ndarray:  # type: ignore[override]
        return self.observation(super().reset(*args, **kwargs))

    def step(self, action: Any) -> Step:  # type: ignore[override]
        obs, reward, done, info = super().step(action)
        return self.observation(obs), reward, done, info

    def observation(self, frame: Any) -> np.ndarray:
        if self._camera is not None or isinstance(frame, dict):
            images = frame.get("rgb_obs", {}) if isinstance(frame, dict) else {}
            if self._camera not in images:
                raise ValueError(f"WarpFrame's camera must be one of {list(images)}, got {self._camera!r}")
            frame = images[self._camera]
        if not isinstance(frame, np.ndarray):
            raise TypeError(
                f"WarpFrame needs arrays, got {type(frame).__name__}. "
                "If reset returns (obs, info), wrap the environment in FromGymnasium first."
            )
        if frame.ndim != 3 or frame.shape[2] != 3 or frame.dtype != np.uint8:
            raise ValueError(f"WarpFrame needs uint8 frames (H, W, 3), got {frame.dtype} {frame.shape}")
        grey = cv2.cvtColor(frame, cv2.COLOR_RGB2GRAY)
        return cv2.resize(grey, (self.SIZE, self.SIZE), interpolation=cv2.INTER_AREA)[:, :, None]


class FrameStack(FourValueWrapper):
    """Joins the last frames on the last axis, oldest first. Each observation is a new array.

    Args:
        env: An environment whose observation space is a Box with at least one axis.
        k: How many frames. `reset` fills them all with the first.

    Raises:
        TypeError: The observation space is another kind.
        ValueError: `k` is not a positive whole number.

    Example:
        frames = FrameStack(WarpFrame(PlayTableEnv(), camera="rgb_static"), 4).reset()  # (84, 84, 4)
    """

    def __init__(self, env: Any, k: int) -> None:
        super().__init__(env)
        self.k = checked_count("k", k)
        space = env.observation_space
        if not isinstance(space, spaces.Box) or not space.shape:
            raise TypeError(
                f"FrameStack needs a Box observation space with at least one axis, got {space}. "
                "Over a simulator, pick an image first with WarpFrame(env, camera=...)."
            )
        low, high = (np.concatenate([bound] * self.k, axis=-1) for bound in (space.low, space.high))
        self.observation_space = spaces.Box(low, high, dtype=low.dtype.type)
        self._frames: deque[np.ndarray] = deque(maxlen=self.k)

    def reset(self, *args: Any, **kwargs: Any) -> np.ndarray:  # type: ignore[override]
        frame = super().reset(*args, **kwargs)
        if isinstance(frame, tuple):
            raise TypeError(f"{self.env} returned a tuple from reset: wrap it in FromGymnasium first")
        self._frames.extend([np.array(frame)] * self.k)
        return np.concatenate(self._frames, axis=-1)

    def step(self, action: Any) -> Step:  # type: ignore[override]
        if not self._frames:
            raise gym.error.ResetNeeded("Call reset() before step()")
        frame, reward, done, info = super().step(action)
        # A copy, since some environments draw every frame into the same buffer.
        self._frames.append(np.array(frame))
        return np.concatenate(self._frames, axis=-1), reward, done, info


class ActionRepeatWrapper(FourValueWrapper):
    """Repeats each action, sums the rewards, and returns the last observation and info.

    Args:
        env: An environment whose `step` returns four values.
        num_repeat: How often an action is taken, unless the episode ends first.

    Raises:
        ValueError: `num_repeat` is not a positive whole number.

    Example:
        at_ten_hertz = ActionRepeatWrapper(PlayTableEnv(), 3)
    """

    def __init__(self, env: Any, num_repeat: int = 3) -> None:
        super().__init__(env)
        self.num_repeat = checked_count("num_repeat", num_repeat)

    def step(self, action: Any) -> Step:  # type: ignore[override]
        total = 0.0
        for _ in range(self.num_repeat):
            obs, reward, done, info = super().step(action)
            total += reward
            if done:
                break
        return obs, total, done, info


class TrialState(NamedTuple):
    observation: Any
    prev_reward: float
    done: bool


class TrialStateWrapper(FourValueWrapper):
    """Turns observations into the named tuples (observation, prev_reward, done) of MultiEpisodeWrapper.

    Args:
        env: An environment whose `step` returns four values.

    Example:
        assert TrialStateWrapper(PlayTableEnv([])).reset().prev_reward == 0
    """

    def __init__(self, env: Any) -> None:
        super().__init__(env)
        reward_space = spaces.Box(-np.inf, np.inf, (), np.float64)
        inner_space = getattr(env, "observation_space", None)
        if inner_space is not None:  # CALVIN's simulator declares none
            self.observation_space = spaces.Tuple((inner_space, reward_space, spaces.Discrete(2)))

    def reset(self, *args: Any, **kwargs: Any) -> TrialState:  # type: ignore[override]
        return TrialState(super().reset(*args, **kwargs), 0.0, False)

    def step(self, action: Any) -> Step:  # type: ignore[override]
        obs, reward, done, info = super().step(action)
        return TrialState(obs, float(reward), bool(done)), reward, done, info


class MultiEpisodeWrapper(FourValueWrapper):
    """An RL^2 trial: several inner episodes make one outer episode.

    When an inner episode ends, the state returned is the next one's first, with the last `prev_reward`
    and `done=True`. Every inner reset gets the arguments of the trial's reset, apart from `seed`.

    Args:
        env: An environment whose states are named tuples with `prev_reward` and `done`.
        episodes_per_trial: The inner episodes after which the outer `done` is true.

    Raises:
        TypeError: A state is not such a tuple.
        ValueError: `episodes_per_trial` is not a positive whole number.

    Example:
        trials = MultiEpisodeWrapper(TrialStateWrapper(FromGymnasium(gymnasium.make("CartPole-v1"))), 2)
    """

    def __init__(self, env: Any, episodes_per_trial: int = 2) -> None:
        super().__init__(env)
        self.episodes_per_trial = checked_count("episodes_per_trial", episodes_per_trial)
        self._episodes_done = 0
        self._reset_arguments: tuple[tuple[Any, ...], dict[str, Any]] = ((), {})

    def reset(self, *args: Any, **kwargs: Any) -> Any:
        self._episodes_done = 0
        self._reset_arguments = args, {name: value for name, value in kwargs.items() if name != "seed"}
        return self._checked(super().reset(*args, **kwargs))

    def step(self, action: Any) -> Step:  # type: ignore[override]
        state, reward, done, info = super().step(action)
        if done:
            self._episodes_done += 1
            args, kwargs = self._reset_arguments
            prev_reward = self._checked(state).prev_reward
            state = super().reset(*args, **kwargs)._replace(prev_reward=prev_reward, done=True)
        return state, reward, self._episodes_done >= self.episodes_per_trial, info

    @staticmethod
    def _checked(state: Any) -> Any:
        if not {"prev_reward", "done"} <= set(getattr(state, "_fields", ())):
            raise TypeError(
                "MultiEpisodeWrapper needs states that are named tuples with prev_reward and done, "
                f"got {type(state).__name__}. Wrap the environment in TrialStateWrapper first."
            )
        return state
