"""Transforms that move pixels. The last two axes are height and width."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from playshards.pipeline import draws
from playshards.pipeline.arguments import at_least
from playshards.pipeline.transforms.base import FixedTransform, Transform, WindowContext

Size = int | Sequence[int]


def _check_size(size: Size) -> None:
    sides = np.ravel(size)
    if len(sides) not in (1, 2) or sides.dtype.kind not in "iuf" or sides.min() < 1:
        raise ValueError(f"size={size!r} must be a number of pixels, or (height, width)")


def _cut(
    batch: torch.Tensor, corners: Sequence[np.ndarray], height: int, width: int, pad: int
) -> torch.Tensor:
    """Cut each frame at its own (top, left), which may lie up to `pad` outside it, repeating the edges."""
    if batch.ndim not in (4, 5):
        raise ValueError(f"expected a window of (T, C, H, W) or (T, H, W), not {tuple(batch.shape[1:])}")
    pixels = (batch.movedim(2, -1) if batch.ndim == 5 else batch[..., None]).flatten(0, 1)
    frames, rows, _, channels = pixels.shape
    left, right = (edge.expand(-1, -1, pad, -1) for edge in (pixels[:, :, :1], pixels[:, :, -1:]))
    widened = torch.cat([left, pixels, right], dim=2).contiguous()
    # Every output row is one contiguous run of the widened frames, so the cut is one gather of rows.
    tops, lefts = (np.broadcast_to(corner, batch.shape[:2]).reshape(-1, 1) for corner in corners)
    source_rows = np.arange(frames)[:, None] * rows + np.clip(tops + np.arange(height), 0, rows - 1)
    starts = torch.from_numpy((source_rows * widened.shape[2] + lefts + pad).ravel()).to(batch.device)
    runs = widened.view(-1).unfold(0, width * channels, channels).index_select(0, starts)
    cut = runs.view(*batch.shape[:2], height, width, channels)
    return cut.movedim(-1, 2) if batch.ndim == 5 else cut[..., 0]


@dataclass
class RandomShiftsAug(Transform):
    """Shifts (T, C, H, W) or (T, H, W) at random, repeating the edges. It gives float32, like HULC's.

    Args:
        pad: Each axis moves by a whole number of pixels from -pad to pad.
        per_window: Whether all frames of a window move alike. By default each frame has its own shift.

    Raises:
        ValueError: `pad` is negative.

    Example:
        >>> shifted = RandomShiftsAug(4)(torch.zeros(32, 3, 84, 84, dtype=torch.uint8))
    """

    pad: int
    per_window: bool = False

    def __post_init__(self) -> None:
        at_least(0, "pad", self.pad)

    def on_batch(self, batch: torch.Tensor, context: WindowContext) -> torch.Tensor:
        keys = context.keys[:, None] if self.per_window else context.frame_keys()
        corners = [draws.below(draws.mix(keys, axis), 2 * self.pad + 1) - self.pad for axis in range(2)]
        return _cut(batch, corners, batch.shape[-2], batch.shape[-1], self.pad).float()


@dataclass
class RandomCrop(Transform):
    """Cuts the same random rectangle from every frame of (T, C, H, W) or (T, H, W), keeping the dtype.

    Args:
        size: The side of a square, or (height, width).

    Raises:
        ValueError: The size is not one or two positive numbers, or exceeds the images'.

    Example:
        >>> RandomCrop(64)(torch.zeros(8, 3, 70, 90)).shape
        torch.Size([8, 3, 64, 64])
    """

    size: Size

    def __post_init__(self) -> None:
        _check_size(self.size)

    def on_batch(self, batch: torch.Tensor, context: WindowContext) -> torch.Tensor:
        height, width = np.broadcast_to(self.size, 2).tolist()
        spare = batch.shape[-2] - height, batch.shape[-1] - width
        if min(spare) < 0:
            raise ValueError(
                f"cannot crop {height}x{width} from images of {batch.shape[-2]}x{batch.shape[-1]}"
            )
        corners = [draws.below(draws.mix(context.keys[:, None], axis), spare[axis] + 1) for axis in range(2)]
        return _cut(batch, corners, height, width, 0)


@dataclass
class Resize(FixedTransform):
    """Resizes images (..., H, W), keeping the dtype, like torchvision's from version 0.17.

    Args:
        size: (height, width), or one number: the length of the shorter side.
        interpolation: "bilinear", "bicubic" or "nearest".
        antialias: Whether to filter when shrinking. Earlier versions of torchvision did not.

    Raises:
        ValueError: The size or the interpolation is none of these.

    Example:
        >>> Resize(24)(torch.zeros(8, 3, 48, 64)).shape
        torch.Size([8, 3, 24, 32])
    """

    size: Size
    interpolation: str = "bilinear"
    antialias: bool | None = True

    def __post_init__(self) -> None:
        _check_size(self.size)
        if self.interpolation not in ("bilinear", "bicubic", "nearest"):
            raise ValueError(f"interpolation={self.interpolation!r} must be bilinear, bicubic or nearest")

    def __call__(self, frames: torch.Tensor) -> torch.Tensor:
        before, size = list(frames.shape[-2:]), np.ravel(self.size).tolist()
        after = size if len(size) == 2 else [int(size[0] * side / min(before)) for side in before]
        if after == before:
            return frames
        planes = frames.reshape(-1, 1, *before)
        resized = torch.nn.functional.interpolate(
            planes if planes.is_floating_point() else planes.float(),
            after,
            mode=self.interpolation,
            antialias=bool(self.antialias) and self.interpolation != "nearest",
        )
        if not frames.is_floating_point():
            resized = resized.clamp_(0, torch.iinfo(frames.dtype).max).round_().to(frames.dtype)
        return resized.view(*frames.shape[:-2], *after)
