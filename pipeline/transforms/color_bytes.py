"""Colour jitter of uint8 frames on the CPU, in few calls to NumPy.

The frames are worked on as floats and rounded once, since rounding after each step would add up to 3 levels.
Each call costs a pass over the pixels and a turn at the GIL. So the picture is thought of as
`(planes + shift * mean) * scale`, where `mean` is the grey that contrast blends with. Most steps change only
`shift` and `scale`, and `passes_for` works out beforehand which passes remain.
"""

import math
from collections.abc import Callable, Sequence
from operator import mul
from typing import Any, NamedTuple

import numpy as np

from playshards.shard_tools.codecs.interface import Scratch
from playshards.shard_tools.sizes import ceil_div

_LEAST_AMOUNT = 1e-6  # stands in for 0, which cannot be divided by
_MOST_BAND_PIXELS = 29_000  # with more, float32 would sum them badly, and OpenBLAS would start threads

Pass = tuple[str, Any, float]
"""One call on the planes: its kind, its operand, and the picture's shift at that point."""


class _Planes(NamedTuple):
    """Two views of the same floats: as (N, C, H, W), and as (N, bands, C, pixels) in equal bands of lines."""

    frames: np.ndarray
    bands: np.ndarray


class _Room(Scratch):
    """A thread's planes for frames of one shape, and a spare set, since a product cannot be made in place."""

    _planes: Sequence[_Planes] = ()

    def planes_for(self, shape: tuple[int, ...]) -> Sequence[_Planes]:
        if not self._planes or self._planes[0].frames.shape != shape:
            count, channels, height, width = shape
            fewest = ceil_div(height * width, _MOST_BAND_PIXELS)
            bands = next((bands for bands in range(fewest, height) if height % bands == 0), height)
            self._planes = [
                _Planes(frames, frames.reshape(count, channels, bands, -1).swapaxes(1, 2))
                for frames in self.array((2, *shape), np.dtype(np.float32))
            ]
        return self._planes


_room = _Room()


def passes_for(steps: Sequence[tuple[str, float]], grey_weights: Sequence[float]) -> list[Pass]:
    """The passes for these adjustments and their amounts, on frames with a channel for each weight."""
    passes: list[Pass] = []
    shift = 0.0
    scale = 1.0
    final_scale = math.prod(max(amount, _LEAST_AMOUNT) for name, amount in steps if name != "hue")
    for name, amount in steps:
        if name == "hue":  # which keeps the differences between a pixel's channels, whatever their shift
            passes.append(("hue", amount, shift))
            continue
        amount = max(amount, _LEAST_AMOUNT)
        scale *= amount
        grey_share = (1 - amount) / amount
        if name == "contrast":
            passes.append(("mean", grey_weights, shift))
            shift = grey_share
        elif name == "saturation":  # its matrix multiplies for all the steps at no cost
            passes.append(("mix", _saturation_matrix(grey_weights, grey_share, final_scale), shift))
            shift *= (1 + sum(grey_weights) * grey_share) * final_scale
            scale /= final_scale
            final_scale = 1.0
        if amount > 1:  # a blend stays between its ends
            if passes and passes[-1][0] == "clip":  # only brightness has come since, so this one covers it
                passes.pop()
            passes.append(("clip", 255 / scale, shift))
    passes.append(("add", 0.5 / scale, shift))  # so that cutting off the fraction rounds to the nearest
    if final_scale != 1:
        passes.append(("multiply", final_scale, shift))
    return passes


def jittered(
    frames: np.ndarray, passes: Sequence[Pass], turn_hue: Callable[[np.ndarray, float], np.ndarray]
) -> np.ndarray:
    """(N, C, H, W) bytes after the passes, as floats whose fractions are yet to be cut off.

    They are valid until this thread jitters again.
    """
    planes, spare = _room.planes_for(frames.shape)
    planes.frames[...] = frames
    mean: Any = 0.0
    for kind, operand, shift in passes:
        values = planes.frames
        if kind == "clip":
            values.clip(-shift * mean, operand - shift * mean, out=values)
        elif kind == "mean":
            mean = _mean_greys(planes.bands, operand)
        elif kind == "mix":
            np.matmul(operand, planes.bands, spare.bands)
            planes = spare
        elif kind == "add":
            values += operand + shift * mean
        elif kind == "multiply":
            values *= operand
        else:
            values[...] = turn_hue(values, operand)
    return planes.frames


def _saturation_matrix(grey_weights: Sequence[float], grey_share: float, factor: float) -> np.ndarray:
    """It adds a share of a pixel's grey to each channel, and multiplies the sum by the factor."""
    rows = [[weight * grey_share * factor for weight in grey_weights] for _ in grey_weights]
    for channel, row in enumerate(rows):
        row[channel] += factor
    return np.array(rows, np.float32)


def _mean_greys(bands: np.ndarray, grey_weights: Sequence[float]) -> Any:
    """For each frame. A lone frame's is a plain number, since work on tiny arrays holds the GIL long."""
    pixels = bands.shape[1] * bands.shape[3]
    sums = np.einsum("nbcp->ncb", bands).tolist()
    means = [sum(map(mul, grey_weights, map(sum, own))) / pixels for own in sums]
    if len(means) == 1:
        return means[0]
    return np.array(means, np.float32)[:, None, None, None]
