"""Which values of a float camera are black and white: 0 and 1, -1 and 1, or 0 and 255.

Each frame is counted under the scale that its values suggest. Counts of shards add up, so the decision rests
on every frame, and one odd frame cannot sway it.
"""

from collections import Counter
from collections.abc import Mapping

import numpy as np

PixelRange = tuple[float, float]  # black, white
ScaleCounts = Mapping[str, int]

BYTES: PixelRange = (0.0, 255.0)
_UNIT = "0..1"
_SIGNED = "-1..1"
_BYTES = "0..255"
_ANY = "0 or 1"  # such a frame fits every scale
_OTHER = "other"

_OVERSHOOT = 0.1  # of the range, which resizing and sharpening may add at either end
_DIMMEST_BYTE = 16  # fractions that stay below it are likelier to be standardised, or bright highlights


def scale_of(frame: np.ndarray) -> str:
    """The scale that one frame's finite values suggest."""
    lowest = float(frame.min(initial=np.inf))
    highest = float(frame.max(initial=-np.inf))
    if not (np.isfinite(lowest) and np.isfinite(highest)):
        finite = frame[np.isfinite(frame)]
        if not finite.size:
            return _ANY
        return scale_of(finite)
    if highest >= _DIMMEST_BYTE:
        fits = lowest >= -255 * _OVERSHOOT and highest <= 255 * (1 + _OVERSHOOT)
        if fits:
            return _BYTES
        return _OTHER
    if lowest >= 0 and highest.is_integer() and np.array_equal(frame, np.rint(frame)):
        if highest > 1:
            return _BYTES
        return _ANY
    if max(highest, -lowest) > 1 + _OVERSHOOT:
        return _OTHER
    if lowest >= -_OVERSHOOT:
        return _UNIT
    return _SIGNED


def added(first: Mapping[str, ScaleCounts], second: Mapping[str, ScaleCounts]) -> dict[str, dict[str, int]]:
    """The counts of each camera in two sets of frames, added up."""
    total = {}
    for name in sorted({*first, *second}):
        counts = Counter(first.get(name, {})) + Counter(second.get(name, {}))
        total[name] = dict(sorted(counts.items()))
    return total


def decide(counts: ScaleCounts) -> tuple[PixelRange, int] | None:
    """The range that these frames have, and how many odd ones do not fit it. None if it is unclear."""
    counts = Counter(counts)
    telling = counts.total() - counts[_ANY]
    few = max(telling // 100, min(1, telling // 10))
    if counts[_BYTES] > counts[_UNIT] + counts[_SIGNED]:
        pixel_range = BYTES
        odd = telling - counts[_BYTES]
    else:
        # A few negative frames may be the odd ones of 0..1, or the darkest of -1..1.
        if 0 < counts[_SIGNED] <= few:
            return None
        pixel_range = (-1.0, 1.0) if counts[_SIGNED] else (0.0, 1.0)
        odd = counts[_BYTES] + counts[_OTHER]
    if odd <= few:
        return (pixel_range, odd)
    return None


def described(counts: ScaleCounts) -> str:
    """Such as "frames in 0..1: 40; in 0..255: 38"."""
    words = {
        _UNIT: "in 0..1",
        _SIGNED: "in -1..1",
        _BYTES: "in 0..255",
        _OTHER: "in no usual range",
    }
    return "frames " + "; ".join(f"{words[scale]}: {counts[scale]:,}" for scale in words if counts.get(scale))
