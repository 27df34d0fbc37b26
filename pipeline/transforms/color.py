"""Colour jitter, with the arguments and the arithmetic of torchvision's."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from playshards.pipeline import draws
from playshards.pipeline.transforms.base import ImageTransform, WindowContext, constant
from playshards.pipeline.transforms.color_bytes import jittered, passes_for
from playshards.pipeline.transforms.pieces import FusedSteps

Strength = float | Sequence[float]

_GREY = (0.2989, 0.587, 0.114)
_GREY_WEIGHTS = {1: (1.0,), 3: _GREY}  # by the number of channels
# The least amount of a step, the one that changes nothing, and the greatest.
_FACTORS = (0, 1, np.inf)
_AMOUNTS = {"hue": (-0.5, 0, 0.5)}


def _grey(images: torch.Tensor) -> torch.Tensor:
    if images.shape[-3] == 1:
        return images
    red, green, blue = images.split(1, dim=-3)
    return _GREY[0] * red + _GREY[1] * green + _GREY[2] * blue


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


def _turned_hue(planes: np.ndarray, turns: float) -> np.ndarray:
    return _hue(torch.from_numpy(planes), torch.tensor(turns)).numpy()


@dataclass
class ColorJitter(ImageTransform):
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

    def fuse(self, fused: FusedSteps, context: WindowContext) -> bool:
        if fused.shape[0] not in (1, 3):
            return False
        names = list(self._spans())
        orders, amounts = self._drawn(context)
        passes = []
        for order, own_amounts in zip(orders.tolist(), amounts.tolist()):
            steps = [(names[number], own_amounts[number]) for number in order]
            passes.append(passes_for(steps, _GREY_WEIGHTS[fused.shape[0]]))
        return fused.add_kernel(lambda frames, window, _: jittered(frames, passes[window], _turned_hue))

    def on_piece(self, piece: torch.Tensor, context: WindowContext) -> torch.Tensor:
        images = _unit_floats(piece)
        orders, drawn = self._drawn(context)
        amounts = torch.from_numpy(drawn.T).float()[..., None, None, None, None].to(piece.device)
        names = list(self._spans())
        for turn in orders.T:  # the step that each window takes next
            for number, name in enumerate(names):
                windows: Any = np.flatnonzero(turn == number).tolist()
                if not windows:
                    continue
                if len(windows) == len(turn):
                    windows = slice(None)  # which copies nothing
                images[windows] = _ADJUSTMENTS[name](images[windows], amounts[number][windows]).clamp_(0, 1)
        if not piece.is_floating_point():
            images.mul_(255).round_()
        return images.to(piece.dtype)

    def _drawn(self, context: WindowContext) -> tuple[np.ndarray, np.ndarray]:
        """For each window, the order of the steps in `_spans`, and the amount of each."""
        low, high = np.reshape(list(self._spans().values()), (-1, 2)).T
        numbers = np.arange(len(low))
        orders = draws.mix(context.branch(len(_ADJUSTMENTS)).keys[:, None], numbers).argsort(axis=1)
        return orders, low + (high - low) * draws.uniform(draws.mix(context.keys[:, None], numbers))

    def _spans(self) -> dict[str, tuple[float, float]]:
        """The lowest and highest amount of each step that changes anything."""
        spans = {}
        for name in _ADJUSTMENTS:
            least, neutral, most = _AMOUNTS.get(name, _FACTORS)
            span = np.asarray(getattr(self, name), float)
            if not span.ndim:
                span = np.array([max(least, neutral - span), neutral + span])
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
        return batch.float().div_(constant(255.0, batch))
    # The margin lets noise through. Clamping other ranges to 0..1 would ruin the images without a word.
    if not batch.is_meta and batch.numel() and (batch[:, 0] - 0.5).abs().max() > 1.25:
        raise ValueError(
            "ColorJitter needs uint8, or floats in 0..1: "
            "put it first, or between ScaleImageTensor and Normalize"
        )
    return batch.to(torch.float32, copy=True)
