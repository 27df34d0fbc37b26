"""Transforms that change values and leave them where they are."""

from dataclasses import dataclass

import numpy as np
import torch

from playshards.pipeline.transforms.base import FixedTransform, Numbers, Transform, WindowContext, constant
from playshards.pipeline.transforms.pieces import FusedSteps


@dataclass
class ScaleImageTensor(FixedTransform):
    """Turns images in 0..255, of any shape and dtype, into float32 in 0..1.

    Example:
        >>> ScaleImageTensor()(torch.tensor([0, 255], dtype=torch.uint8))
        tensor([0., 1.])
    """

    FRAMEWISE = True

    def __call__(self, frames: torch.Tensor) -> torch.Tensor:
        white = constant(255.0, frames)
        if frames.dtype == torch.float32:
            return frames / white
        return frames.float().div_(white)

    def fuse(self, fused: FusedSteps, context: WindowContext) -> bool:
        fused.arithmetic = fused.arithmetic or []
        fused.arithmetic.append((np.divide, np.array([255], np.float32)))
        return True


@dataclass
class Normalize(FixedTransform):
    """(x - mean) / std per channel of float images (..., C, H, W), like torchvision's.

    Args:
        mean: One number, or one per channel.
        std: The same.
        inplace: Accepted for torchvision's sake. The result is the same, and the input is never changed.

    Raises:
        ValueError: `std` has a zero.
        TypeError: The images are not floats. Put `ScaleImageTensor` first.

    Example:
        >>> Normalize([0.5], [0.5])(torch.zeros(1, 1, 1, 1)).item()
        -1.0
    """

    FRAMEWISE = True

    mean: Numbers
    std: Numbers
    inplace: bool = False

    def __post_init__(self) -> None:
        if not np.all(self.std):
            raise ValueError(f"Normalize cannot divide by the zero in std={self.std}")

    def __call__(self, frames: torch.Tensor) -> torch.Tensor:
        if not frames.is_floating_point():
            raise TypeError(f"Normalize needs floats, not {frames.dtype}: put ScaleImageTensor before it")
        return (frames - _per_channel(self.mean, frames)).div_(_per_channel(self.std, frames))

    def fuse(self, fused: FusedSteps, context: WindowContext) -> bool:
        mean = np.ravel(self.mean).astype(np.float32)
        std = np.ravel(self.std).astype(np.float32)
        if fused.arithmetic is None or not {len(mean), len(std)} <= {1, fused.shape[0]}:
            return False
        follows_division = bool(fused.arithmetic) and fused.arithmetic[-1][0] is np.divide
        powers_of_two = (np.frexp(std)[0] == 0.5).all()
        if follows_division and powers_of_two:  # those round nothing, so one division can do for both
            _, divisor = fused.arithmetic.pop()
            fused.arithmetic += [(np.divide, divisor * std), (np.subtract, mean / std)]
        else:
            fused.arithmetic += [(np.subtract, mean), (np.divide, std)]
        return True


def _per_channel(numbers: Numbers, images: torch.Tensor) -> torch.Tensor:
    tensor = constant(numbers, images)
    if tensor.ndim:
        return tensor[:, None, None]
    return tensor


@dataclass
class AddGaussianNoise(Transform):
    """Adds independent normal noise to each element of a window of any shape, and gives float32.

    Args:
        mean: One number, or one per column of the last axis.
        std: The same.

    Example:
        >>> noisy = AddGaussianNoise(std=0.01)(torch.zeros(32, 15))
    """

    mean: Numbers = 0.0
    std: Numbers = 1.0

    def on_batch(self, batch: torch.Tensor, context: WindowContext) -> torch.Tensor:
        noise = torch.empty(batch.shape, device=batch.device)
        generator = torch.Generator(batch.device)
        for window, key, frames in zip(noise, context.keys.tolist(), context.frames):
            distinct, inverse = np.unique(frames, return_inverse=True)
            generator.manual_seed(key)
            drawn = torch.randn((len(distinct), *window.shape[1:]), generator=generator, device=batch.device)
            torch.index_select(drawn, 0, torch.from_numpy(inverse).to(batch.device), out=window)
        return noise.mul_(constant(self.std, batch)).add_(batch).add_(constant(self.mean, batch))


@dataclass
class AddDepthNoise(Transform):
    """Multiplies a whole window by one factor from a Gamma distribution, whose mean is shape / rate.

    Args:
        shape: A number above 0, or a list of one, as in CALVIN's configurations.
        rate: The same.

    Raises:
        ValueError: An argument is not one number above 0.

    Example:
        >>> noisy = AddDepthNoise(1000.0, 1000.0)(torch.ones(32, 84, 84))
    """

    FRAMEWISE = True

    shape: Numbers = 1000.0
    rate: Numbers = 1000.0

    def __post_init__(self) -> None:
        if any(np.size(value) != 1 or np.min(np.asarray(value)) <= 0 for value in (self.shape, self.rate)):
            raise ValueError(f"{self} needs one number above 0 for each argument")

    def on_batch(self, batch: torch.Tensor, context: WindowContext) -> torch.Tensor:
        shape = np.asarray(self.shape).item()
        rate = np.asarray(self.rate).item()
        factors = [np.random.default_rng(key).gamma(shape, 1 / rate) for key in context.keys.tolist()]
        per_window = torch.tensor(factors, dtype=torch.float32).to(batch.device)
        return batch * per_window.view(-1, *[1] * (batch.ndim - 1))
