"""What the casts to uint8 and float32 would do to a field's values, judged once when a dataset opens."""

import warnings

import numpy as np

from playshards.pipeline.windows.outputs import Outputs
from playshards.shard_tools import ranges
from playshards.shard_tools.format.split import Split

PixelRange = tuple[int, int]  # the stored values of black and of white

BYTES: PixelRange = (0, 255)

_SAMPLED_FRAMES = 32
_FLOAT32_WHOLE_NUMBERS = 1 << 24


def pixel_range(lowest: float, highest: float) -> PixelRange:
    """Floats that stay below 2 would be cast to black, so they must be on another scale."""
    if not highest < 2 or lowest <= -2:
        return BYTES
    return (-1, 1) if lowest < -0.5 else (0, 1)


def check_casts(split: Split, outputs: Outputs) -> dict[str, PixelRange]:
    """Warn of casts that lose values, and find the range of each float camera that is not blank."""
    found = {}
    for name in dict.fromkeys(output.field for output in outputs.images["rgb_obs"]):
        dtype = split.fields[name].dtype
        if np.can_cast(dtype, np.uint8):
            continue
        lowest, highest = _extremes(split, name)
        span = pixel_range(lowest, highest) if dtype.kind == "f" else BYTES
        if lowest or highest:
            found[name] = span
        if span == BYTES and (lowest <= -1 or highest >= 256):
            _warn(name, f"holds values from {lowest:g} to {highest:g}, which do not fit rgb_obs's uint8")
    for group in ("depth_obs", "state_obs", "actions"):
        for name in outputs.names[group]:
            if not np.can_cast(split.fields[name].dtype, np.float32):
                check_whole_numbers(name, max(map(abs, _extremes(split, name))), group)
    return found


def check_whole_numbers(name: str, largest: float, group: str) -> None:
    if largest > _FLOAT32_WHOLE_NUMBERS:
        _warn(name, f"reaches {largest:g}, and {group} casts it to float32, which loses whole numbers there")


def _warn(name: str, loss: str) -> None:
    warnings.warn(f'{name!r} {loss}. List it under obs_space["extra"] to get it as stored', stacklevel=2)


def _extremes(split: Split, name: str) -> tuple[float, float]:
    """The least and greatest finite value: of all frames for a vector, and of a sample for an image."""
    if name in split.statistics:
        values = np.array([split.statistics[name][bound] for bound in ("min", "max")])
        return _finite_extremes(values)
    ids = ranges.frame_ids(split.clips.ranges)
    if split.fields[name].short:
        ids = np.setdiff1d(ids, split.episodes[:, 1])
    sample = ids[:: max(1, len(ids) // _SAMPLED_FRAMES)]
    return _finite_extremes(np.array([_finite_extremes(split.read(name, frame)) for frame in sample]))


def _finite_extremes(values: np.ndarray) -> tuple[float, float]:
    values, finite = values.real, np.isfinite(values)
    return float(values.min(initial=0, where=finite)), float(values.max(initial=0, where=finite))
