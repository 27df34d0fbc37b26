"""Transforms that change values and leave them where they are."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from pipeline.transforms.base import Randomness, Transform

Numbers = float | Sequence[float]


def _constant(values: Numbers, like: torch.Tensor) -> torch.Tensor:
    """One number stays a scalar, which torch applies much faster than a broadcast axis."""
    tensor = torch.from_numpy(np.array(values, np.float32))
    return tensor.reshape(()) if tensor.numel() == 1 else tensor.to(like.device)


@dataclass
class ScaleImageTensor(Transform):
    """float32, divided by 255."""

    def on_batch(self, batch: torch.Tensor, randomness: Randomness) -> torch.Tensor:
        return batch / 255 if batch.dtype == torch.float32 else batch.float().div_(255)


@dataclass
class NormalizeVector(Transform):
    """(x - mean) / std along the last axis, with a zero std taken as 1."""

    mean: Numbers = 0.0
    std: Numbers = 1.0

    def on_batch(self, batch: torch.Tensor, randomness: Randomness) -> torch.Tensor:
        std = _constant(self.std, batch)
        return (batch - _constant(self.mean, batch)).div_(std.masked_fill(std == 0, 1))


@dataclass
class Normalize(Transform):
    """(x - mean) / std per channel, as torchvision's."""

    mean: Numbers
    std: Numbers
    inplace: bool = False  # accepted for torchvision's sake; the input is never changed

    def __post_init__(self) -> None:
        if not np.all(self.std):
            raise ValueError(f"Normalize cannot divide by the zero in std={self.std}")

    def on_batch(self, batch: torch.Tensor, randomness: Randomness) -> torch.Tensor:
        if not batch.is_floating_point():
            raise TypeError(f"Normalize needs floats, not {batch.dtype}: put ScaleImageTensor before it")
        mean, std = (_constant(values, batch) for values in (self.mean, self.std))
        return (batch - (mean[:, None, None] if mean.ndim else mean)).div_(
            std[:, None, None] if std.ndim else std
        )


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
        return batch * torch.tensor(factors, dtype=torch.float32).to(batch.device).view(
            -1, *[1] * (batch.ndim - 1)
        )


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
