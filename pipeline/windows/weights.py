"""From `weights=` to a checked number for each window."""

import numpy as np
from numpy.typing import ArrayLike

from playshards.pipeline.windows.spec import WindowSpec
from playshards.shard_tools import ranges
from playshards.shard_tools.errors import ShardError, listed
from playshards.shard_tools.format.split import Split

_BLOCK = 1 << 18  # windows handled at once, which bounds temporary memory


def window_weights(weights: str | ArrayLike, spec: WindowSpec, split: Split) -> np.ndarray:
    """A finite float64 from 0 for each window. A str names a field or an episode value."""
    name = "weights"
    if isinstance(weights, str):
        name = f"weights={weights!r}"
        weights = _stored_weights(weights, spec, split)
    try:
        numbers = np.array(weights, np.float64)
    except (TypeError, ValueError):
        raise TypeError(f"{name} must be numbers") from None
    if numbers.shape not in ((len(spec),), (len(spec), 1)):
        raise ValueError(
            f"{name} has the shape {numbers.shape}, but needs a number for each of {len(spec)} windows"
        )
    numbers = numbers.ravel()
    first_bad = np.flatnonzero(~(np.isfinite(numbers) & (numbers >= 0)))[:1]
    if len(first_bad):
        raise ValueError(
            f"{name} is {numbers[first_bad][0]} at frame {spec.start_frames(first_bad)[0]} of episode "
            f"{spec.episodes(first_bad)[0]}, but a weight must be a finite number from 0"
        )
    if len(numbers) and not numbers.any():
        raise ValueError(f"{name} is 0 for every window, so nothing could be drawn")
    return numbers


def _stored_weights(name: str, spec: WindowSpec, split: Split) -> np.ndarray:
    """The field's value at each window's start, with 0 for an excluded one, or else its episode's value."""
    if name not in split.fields:
        if name not in split.episode_values:
            names = listed([*split.fields, *split.episode_values])
            raise ShardError(f"weights={name!r} is no field or episode value of the split. It has: {names}")
        return np.repeat(split.episode_values[name][spec.bounds.episodes], spec.table.counts(), axis=0)
    field = split.fields[name]
    if field.shape not in ((), (1,)):
        raise ValueError(f"weights={name!r} must have one number per frame, unlike {field}")
    values = np.empty((len(spec), *field.shape), field.dtype)
    for begin in range(0, len(spec), _BLOCK):
        idx = np.arange(begin, min(begin + _BLOCK, len(spec)))
        frames = np.minimum(spec.start_frames(idx), split.last_valid(name)[spec.episodes(idx)])
        values[idx] = split.read(name, frames)
        values[idx[ranges.covered(np.stack([frames, frames], axis=1), split.excluded(name))]] = 0
    return values
