"""Statistics of a field as LeRobot keeps them, also over several datasets that are drawn by weight."""

import math
from collections.abc import Sequence

import numpy as np

from playshards.shard_tools import ranges
from playshards.shard_tools.format.field_roles import channels_last
from playshards.shard_tools.format.split import Split
from playshards.shard_tools.format.statistics import EXACT_BYTES

QUANTILES = {"q01": 0.01, "q10": 0.1, "q50": 0.5, "q90": 0.9, "q99": 0.99}
_PICTURES = 64
_GRID_SIDE = 64


def sampled_frames(split: Split, fields: Sequence[str], episodes: np.ndarray) -> np.ndarray:
    """A row for each frame of these ranges, with the fields joined. Past 512 MiB, evenly spaced ones."""
    ids = _frame_ids(split, fields, episodes)
    ids = ids[:: math.ceil(len(ids) * sum(split.fields[name].frame_bytes for name in fields) / EXACT_BYTES)]
    return np.concatenate([split.read(name, ids).reshape(len(ids), -1) for name in fields], axis=1)


def sampled_pixels(split: Split, camera: str, episodes: np.ndarray) -> np.ndarray:
    """(pixels, channels), as stored, from a grid over pictures that are evenly spaced in these ranges."""
    ids = _frame_ids(split, [camera], episodes)
    pictures = (channels_last(split.read(camera, [n]))[0] for n in ids[:: math.ceil(len(ids) / _PICTURES)])
    grids = (p[:: math.ceil(len(p) / _GRID_SIDE), :: math.ceil(p.shape[1] / _GRID_SIDE)] for p in pictures)
    return np.concatenate([grid.reshape(-1, grid.shape[2]).copy() for grid in grids])


def _frame_ids(split: Split, fields: Sequence[str], episodes: np.ndarray) -> np.ndarray:
    short = any(split.field(name).short for name in fields)
    return ranges.frame_ids(ranges.subtract(episodes, split.episodes[:, [1, 1]]) if short else episodes)


def feature_statistics(samples: Sequence[np.ndarray], weights: Sequence[float]) -> dict[str, np.ndarray]:
    """Bounds, mean, deviation and quantiles of each column, when each table of rows has its weight.

    A table that is narrower than the widest counts as padded with zeros.
    """
    counts = [len(rows) for rows in samples]
    shares = np.repeat(np.divide(weights, counts), counts)
    shares /= shares.sum()
    columns = []
    for n in range(max(rows.shape[1] for rows in samples)):
        parts = [rows[:, n] if n < rows.shape[1] else np.zeros(len(rows)) for rows in samples]
        values = np.concatenate(parts, dtype=np.float64)
        order = np.argsort(values)
        mean = shares @ values
        # Each value stands at the middle of its share, and quantiles are interpolated between those.
        middles = np.cumsum(shares[order]) - shares[order] / 2
        quantiles = np.interp(list(QUANTILES.values()), middles, values[order])
        low = values.min()
        high = values.max()
        std = 0 if low == high else math.sqrt(shares @ (values - mean) ** 2)
        columns.append([low, high, low if low == high else mean, std, *quantiles])
    return dict(zip(("min", "max", "mean", "std", *QUANTILES), np.array(columns).T.copy()))
