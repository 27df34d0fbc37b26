"""Colour jitter, with the arguments and the arithmetic of torchvision's."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch

from playshards.pipeline import draws
from playshards.pipeline.transforms.base import Transform, WindowContext, constant

Strength = float | Sequence[float]


def _grey(images: torch.Tensor) -> torch.Tensor:
    if images.shape[-3] == 1:
        return images
    red, green, blue = images.split(1, dim=-3)
    return 0.2989 * red + 0.587 * green + 0.114 * blue


def _brightness(images: torch.Tensor, factors: torch.Tensor) -> torch.Tensor:
    return images * factors


def _contrast(images: torch.Tensor, factors: torch.Tensor) -> torch.Tensor:
    return torch.lerp(_grey(images).mean(dim=(-2, -1), keepdim=True), images, factors)


def _saturation(images: torch.Tensor, factors: torch.Tensor) -> torch.Tensor:
    return torch.lerp(_grey(images), images, factors)


def _hue(images: torch.Tensor, turns: torch.Tensor) -> torch.Tensor:
    if images.shape[-3] == 1:
        return images
    red, green, blue = images.split(1, dim=-3)
    value = images.amax(dim=-3, keepdim=True)
    chroma = value - images.amin(dim=-3, keepdim=True)
    rising = torch.where(green == value, blue - red + 2 * chroma, red - green + 4 * chroma)
    sixths = torch.where(red == value, green - blue, rising) / chroma.clamp(min=1e-12) + 6 * turns
    # Each channel is a trapezoid over the colour wheel, a third of a turn from the next.
    places = (sixths + constant([5, 3, 1], images)[:, None, None]) % 6
    return value - chroma * torch.minimum(places, 4 - places).clamp_(0, 1)


_ADJUSTMENTS: dict[str, Callable[[torch.Tensor, torch.Tensor], torch.Tensor]] = {
    "brightness": _brightness,
    "contrast": _contrast,
    "saturation": _saturation,
    "hue": _hue,
}


@dataclass
class ColorJitter(Transform):
    """Changes a window's colours at random, alike in all its frames, with the four steps in a random order.

    It takes (T, 3, H, W) or (T, 1, H, W), as uint8 or as floats in 0..1, and keeps the shape and the dtype.

    Args:
        brightness: A factor is drawn from 1 - brightness to 1 + brightness, or from a pair (low, high).
        contrast: The same, for the distance from the frame's mean grey.
        saturation: The same, for the distance from the pixel's grey.
        hue: A turn of the colour wheel is drawn from -hue to hue, or from a pair, within -0.5 .. 0.5.

    Raises:
        ValueError: An argument is out of range, or the images are not as described above.

    Example:
        >>> ColorJitter(brightness=(2, 2))(torch.full((1, 1, 1, 1), 50, dtype=torch.uint8)).item()
        100
    """

    brightness: Strength = 0.0
    contrast: Strength = 0.0
    saturation: Strength = 0.0
    hue: Strength = 0.0

    def __post_init__(self) -> None:
        self._spans()

    def on_batch(self, batch: torch.Tensor, context: WindowContext) -> torch.Tensor:
        spans, images = self._spans(), _unit_floats(batch)
        orders = draws.mix(context.branch(len(_ADJUSTMENTS)).keys[:, None], np.arange(len(spans)))
        for turn in orders.argsort(axis=1).T:
            for number, (name, (low, high)) in enumerate(spans.items()):
                if len(windows := np.flatnonzero(turn == number)):
                    drawn = low + (high - low) * draws.uniform(context.branch(number).keys[windows])
                    amounts = torch.from_numpy(drawn).float().view(-1, 1, 1, 1, 1).to(batch.device)
                    rows = slice(None) if len(windows) == len(turn) else windows.tolist()
                    images[rows] = _ADJUSTMENTS[name](images[rows], amounts).clamp_(0, 1)
        return (images if batch.is_floating_point() else images.mul_(255).round_()).to(batch.dtype)

    def _spans(self) -> dict[str, tuple[float, float]]:
        """The lowest and highest amount of each step that changes anything."""
        spans = {}
        for name in _ADJUSTMENTS:
            given = np.asarray(getattr(self, name), float)
            least, neutral, most = (-0.5, 0, 0.5) if name == "hue" else (0, 1, np.inf)
            span = given if given.ndim else np.array([max(least, neutral - given), neutral + given])
            if span.shape != (2,) or not least <= span[0] <= span[1] <= most:
                raise ValueError(
                    f"{name}={getattr(self, name)!r} must be a number from 0, or a pair (low, high), "
                    f"that gives amounts from {least} to {most}"
                )
            if (span != neutral).any():
                spans[name] = span[0], span[1]
        return spans


def _unit_floats(batch: torch.Tensor) -> torch.Tensor:
    """A float32 copy in 0..1."""
    if batch.ndim != 5 or batch.shape[2] not in (1, 3):
        raise ValueError(f"ColorJitter needs (T, 3, H, W) or (T, 1, H, W), not {tuple(batch.shape[1:])}")
    if not batch.is_floating_point():
        return batch.float().div_(255)
    # The margin lets noise through. Clamping other ranges to 0..1 would ruin the images without a word.
    if not batch.is_meta and (batch[:, 0] - 0.5).abs().max() > 1.25:
        raise ValueError(
            "ColorJitter needs uint8, or floats in 0..1: "
            "put it first, or between ScaleImageTensor and Normalize"
        )
    return batch.to(torch.float32, copy=True)
