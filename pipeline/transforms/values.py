"""Transforms that change values and leave them where they are."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
import torch

from playshards.pipeline.transforms.base import FixedTransform, Randomness, Transform

Numbers = float | Sequence[float]


def _constant(values: Numbers, like: torch.Tensor, *, zero_as: float = 0.0) -> torch.Tensor:
    plain = values if isinstance(values, list) else np.ravel(values).tolist()
    return _cached_constant(tuple(plain), like.device, zero_as)


@lru_cache(256)
def _cached_constant(values: tuple[float, ...], device: torch.device, zero_as: float) -> torch.Tensor:
    """One number stays a scalar, which torch applies much faster than a broadcast axis."""
    with torch.inference_mode(False):  # the tensor outlives the caller's mode
        tensor = torch.tensor(values, dtype=torch.float32)
        tensor[tensor == 0] = zero_as
        return tensor.reshape(()) if len(values) == 1 else tensor.to(device)


@dataclass
class ScaleImageTensor(FixedTransform):
    """float32, divided by 255."""

    def __call__(self, frames: torch.Tensor) -> torch.Tensor:
        return frames / 255 if frames.dtype == torch.float32 else frames.float().div_(255)


@dataclass
class NormalizeVector(FixedTransform):
    """(x - mean) / std along the last axis, with a zero std taken as 1."""

    mean: Numbers = 0.0
    std: Numbers = 1.0

    def __call__(self, frames: torch.Tensor) -> torch.Tensor:
        return (frames - _constant(self.mean, frames)).div_(_constant(self.std, frames, zero_as=1.0))


@dataclass
class Normalize(FixedTransform):
    """(x - mean) / std per channel, as torchvision's."""

    mean: Numbers
    std: Numbers
    inplace: bool = False  # accepted for torchvision's sake; the input is never changed

    def __post_init__(self) -> None:
        if not np.all(self.std):
            raise ValueError(f"Normalize cannot divide by the zero in std={self.std}")

    def __call__(self, frames: torch.Tensor) -> torch.Tensor:
        if not frames.is_floating_point():
            raise TypeError(f"Normalize needs floats, not {frames.dtype}: put ScaleImageTensor before it")
        constants = (_constant(values, frames) for values in (self.mean, self.std))
        mean, std = (constant[:, None, None] if constant.ndim else constant for constant in constants)
        return (frames - mean).div_(std)


@dataclass
class AddGaussianNoise(Transform):
    """Independent noise for each element."""

    mean: Numbers = 0.0
    std: Numbers = 1.0

    def on_batch(self, batch: torch.Tensor, randomness: Randomness) -> torch.Tensor:
        noise = torch.empty(batch.shape, device=batch.device)
        generator = torch.Generator(batch.device)
        for window, key, frames in zip(noise, randomness.keys.tolist(), randomness.frames):
            distinct, inverse = np.unique(frames, return_inverse=True)
            generator.manual_seed(key)
            drawn = torch.randn((len(distinct), *window.shape[1:]), generator=generator, device=batch.device)
            torch.index_select(drawn, 0, torch.from_numpy(inverse).to(batch.device), out=window)
        return noise.mul_(_constant(self.std, batch)).add_(batch).add_(_constant(self.mean, batch))


@dataclass
class AddDepthNoise(Transform):
    """Multiplies each window by one factor from Gamma(shape, rate)."""

    shape: Numbers = 1000.0
    rate: Numbers = 1000.0

    def on_batch(self, batch: torch.Tensor, randomness: Randomness) -> torch.Tensor:
        shape, rate = np.asarray(self.shape).item(), np.asarray(self.rate).item()
        factors = [np.random.default_rng(key).gamma(shape, 1 / rate) for key in randomness.keys.tolist()]
        per_window = torch.tensor(factors, dtype=torch.float32).to(batch.device)
        return batch * per_window.view(-1, *[1] * (batch.ndim - 1))


@dataclass
class RelativeActions:
    """For the `actions` key: absolute targets to steps from the robot's pose, clipped and scaled to -1..1."""

    max_pos: float
    max_orn: float

    def __call__(self, actions_and_robot_obs: tuple[np.ndarray, np.ndarray]) -> np.ndarray:
        actions, robot_obs = actions_and_robot_obs
        move = actions[..., :3] - robot_obs[..., :3]
        turn = (actions[..., 3:6] - robot_obs[..., 3:6] + np.pi) % (2 * np.pi) - np.pi
        scaled = [
            np.clip(step, -most, most) / most for step, most in ((move, self.max_pos), (turn, self.max_orn))
        ]
        return np.concatenate([*scaled, actions[..., -1:]], axis=-1)
