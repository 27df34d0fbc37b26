"""Which values of a float camera are black and white: 0 and 1, -1 and 1, or 0 and 255.

Each frame is counted under the scale that its values suggest. Counts of shards add up, so the decision rests
on every frame, and one odd frame cannot sway it.
"""

from collections import Counter
from collections.abc import Mapping

import numpy as np

from playshards.shard_tools.fields import Field

PixelRange = tuple[float, float]  # black, white
ScaleCounts = Mapping[str, int]

BYTES: PixelRange = (0.0, 255.0)
_UNIT = "0..1"
_SIGNED = "-1..1"
_BYTES = "0..255"
_ANY = "0 or 1"  # such a frame fits every scale
_OTHER = "another range"
_FITTING = {(0.0, 1.0): [_UNIT], (-1.0, 1.0): [_UNIT, _SIGNED], BYTES: [_BYTES]}

_OVERSHOOT = 0.1  # of the range, which resizing and sharpening may add at either end
_DIMMEST_BYTE = 16  # fractions that stay below it are likelier to be standardised, or bright highlights


def may_be_float_camera(field: Field) -> bool:
    return field.dtype.kind == "f" and len(field.shape) in (2, 3) and "depth" not in field.name.lower()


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


def added(total: Mapping[str, ScaleCounts], more: Mapping[str, ScaleCounts]) -> dict[str, dict[str, int]]:
    """The counts of each camera with those of further frames. One that `more` lacks is no longer known."""
    return {name: dict(Counter(total[name]) + Counter(more[name])) for name in total if name in more}


def decide(counts: ScaleCounts) -> PixelRange | None:
    """The range that these frames have, or None if it is unclear."""
    counts = Counter(counts)
    telling = _telling_frames(counts)
    few = max(telling // 100, min(1, telling // 10))  # 1%, or one among ten or more
    if counts[_BYTES] > counts[_UNIT] + counts[_SIGNED]:
        pixel_range = BYTES
    elif not counts[_SIGNED]:
        pixel_range = (0.0, 1.0)
    elif counts[_SIGNED] > few:
        pixel_range = (-1.0, 1.0)
    else:
        return None  # these may be the odd frames of 0..1, or the darkest of -1..1
    if odd_frames(counts, pixel_range) > few:
        return None
    return pixel_range


def odd_frames(counts: ScaleCounts, pixel_range: PixelRange) -> int:
    """How many frames suggest another range than this one. For an unusual range that is not known, so 0."""
    if pixel_range not in _FITTING:
        return 0
    fitting = sum(counts.get(scale, 0) for scale in _FITTING[pixel_range])
    return _telling_frames(counts) - fitting


def contradict(first: ScaleCounts, second: ScaleCounts) -> bool:
    """Whether one set of frames clearly runs to 255, and the other clearly to 1."""
    if not (_telling_frames(first) and _telling_frames(second)):
        return False
    decided = {decide(first), decide(second)}
    return len(decided) == 2 and BYTES in decided and None not in decided


def _telling_frames(counts: ScaleCounts) -> int:
    return sum(counts.values()) - counts.get(_ANY, 0)


def doubt(camera: str, counts: ScaleCounts) -> str:
    return f"it is unclear which values of the camera {camera} are black and white ({described(counts)})"


def described(counts: ScaleCounts) -> str:
    """Such as "frames in 0..1: 40; in 0..255: 38"."""
    scales = [scale for scale in (_UNIT, _SIGNED, _BYTES, _OTHER) if counts.get(scale)]
    return "frames " + "; ".join(f"in {scale}: {counts[scale]:,}" for scale in scales)
