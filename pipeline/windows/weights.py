"""From `weights=` to a checked number for each window."""

import numpy as np
from numpy.typing import ArrayLike

from playshards.pipeline.windows.spec import WindowSpec
from playshards.shard_tools.errors import ShardError, listed
from playshards.shard_tools.format.split import Split

_BLOCK = 1 << 18  # windows handled at once, which bounds temporary memory


def window_weights(weights: str | ArrayLike, spec: WindowSpec, split: Split) -> np.ndarray:
    lasts, by_last = spec.bounds.episode_lasts, np.argsort(split.episodes[:, 1])
    episodes = by_last[split.episodes[by_last, 1].searchsorted(lasts)]  # of each range
    if not isinstance(weights, str):
        values = weights
    elif weights in split.episode_values and weights not in split.fields:
        values = split.episode_values[weights][episodes][spec.table.owners]
    else:
        values = _at_starts(weights, spec, split)
    name = f"weights={weights!r}" if isinstance(weights, str) else "weights"
    try:
        numbers = np.array(values, np.float64)
    except (TypeError, ValueError):
        raise TypeError(f"{name} must be numbers") from None
    if numbers.shape not in ((len(spec),), (len(spec), 1)):
        raise ValueError(
            f"{name} has the shape {numbers.shape}, but needs a number for each of {len(spec)} windows"
        )
    numbers = numbers.ravel()
    for window in np.flatnonzero(~(np.isfinite(numbers) & (numbers >= 0)))[:1]:
        raise ValueError(
            f"{name} is {numbers[window]} at frame {spec.table.starts[window]} of episode "
            f"{episodes[spec.table.owners[window]]}, but a weight must be a finite number from 0"
        )
    if len(numbers) and not numbers.any():
        raise ValueError(f"{name} is 0 for every window, so nothing could be drawn")
    return numbers


def _at_starts(name: str, spec: WindowSpec, split: Split) -> np.ndarray:
    if name not in split.fields:
        names = listed([*split.fields, *split.episode_values])
        raise ShardError(f"weights={name!r} is no field or episode value of the split. It has: {names}")
    if split.fields[name].shape not in ((), (1,)):
        raise ValueError(f"weights={name!r} must have one number per frame, unlike {split.fields[name]}")
    lasts = spec.bounds.episode_lasts - split.fields[name].short
    starts = np.minimum(spec.table.starts, lasts[spec.table.owners])
    return np.concatenate(
        [split.read(name, starts[n : n + _BLOCK]) for n in range(0, len(starts) or 1, _BLOCK)]
    )
