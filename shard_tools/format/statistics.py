"""The statistics of low-dimensional fields.

Mean, deviation and bounds are stored in a form that shards can merge. Quantiles have none, so they are
computed from the frames.
"""

import math
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import reduce

import numpy as np

from playshards.shard_tools import limits, ranges
from playshards.shard_tools.errors import ShardError
from playshards.shard_tools.fields import Field
from playshards.shard_tools.format.chunk_index import Clips
from playshards.shard_tools.format.field_reader import FieldReader
from playshards.shard_tools.sizes import ceil_div

QUANTILES = {"q01": 0.01, "q99": 0.99}
EXACT_BYTES = 512 * limits.MIB  # CALVIN's largest split has 420 MiB in its widest field
_PART_BYTES = 16 * limits.MIB
_REMOTE_READERS = 32

Summary = dict[str, list[float]]


def has_statistics(field: Field) -> bool:
    return field.low_dimensional and field.dtype.kind != "c"


@dataclass(frozen=True)
class Moments:
    count: int
    mean: list[float]
    squared_deviations: list[float]
    min: list[float]
    max: list[float]

    @classmethod
    def of(cls, frames: np.ndarray) -> "Moments":
        values = frames.reshape(len(frames), frames[0].size).astype(np.float64)
        with np.errstate(all="ignore"):  # NaN and infinity in the data carry through to the result
            mean = values.mean(axis=0)
            squared = np.square(values - mean).sum(axis=0)
        return cls(len(values), *(part.tolist() for part in (mean, squared, values.min(0), values.max(0))))

    def merged(self, other: "Moments") -> "Moments":
        count = self.count + other.count
        with np.errstate(all="ignore"):
            shift = np.subtract(other.mean, self.mean)
            mean = shift * (other.count / count) + self.mean
            between = shift**2 * (self.count * other.count / count)
            squared = between + self.squared_deviations + other.squared_deviations
        lowest = np.minimum(self.min, other.min)
        highest = np.maximum(self.max, other.max)
        return Moments(count, mean.tolist(), squared.tolist(), lowest.tolist(), highest.tolist())

    def summary(self) -> dict[str, list[float]]:
        std = np.sqrt(np.divide(self.squared_deviations, self.count)).tolist()
        return {"mean": self.mean, "std": std, "min": self.min, "max": self.max}


def merge_into(total: dict[str, Moments], part: dict[str, Moments]) -> None:
    for name, moments in part.items():
        total[name] = total[name].merged(moments) if name in total else moments


class WithQuantiles(Summary):
    """A field's statistics, which also answer to `q01` and `q99`. These are computed when asked for."""

    def __init__(self, moments: Summary, quantiles: Callable[[], Summary]) -> None:
        super().__init__(moments)
        self._quantiles = quantiles

    def __missing__(self, key: str) -> list[float]:
        if key not in QUANTILES:
            raise KeyError(key)
        return self._quantiles()[key]

    def __reduce__(self) -> tuple[type, tuple[Summary]]:
        return dict, (dict(self),)  # a checkpoint that holds statistics must not hold the dataset


def measure_moments(reader: FieldReader, clips: Clips, spans: np.ndarray) -> Moments:
    """Over these ranges of frames, which are read a part at a time. If there are none, all is NaN."""
    ids = ranges.frame_ids(spans)
    if not len(ids):
        unknown = [math.nan] * math.prod(reader.field.shape)
        return Moments(1, unknown, unknown, unknown, unknown)
    part_count = max(1, ceil_div(len(ids) * reader.field.frame_bytes, _PART_BYTES))
    parts = (Moments.of(_read(reader, clips.rows(part))) for part in np.array_split(ids, part_count))
    return reduce(Moments.merged, parts)


def measure_quantiles(reader: FieldReader, clips: Clips, spans: np.ndarray) -> Summary:
    """As `np.quantile` gives them: over these ranges or, past `EXACT_BYTES`, over evenly spaced ones."""
    field = reader.field
    if not has_statistics(field):
        raise ShardError(f"{field} has no statistics, which are kept for vectors of up to 1,024 real numbers")
    if not len(spans):
        return {key: [math.nan] * math.prod(field.shape) for key in QUANTILES}
    total_bytes = int(ranges.lengths(spans).sum()) * field.frame_bytes
    sample = spans[:: max(1, ceil_div(total_bytes, EXACT_BYTES))]
    values = _read(reader, clips.rows(ranges.frame_ids(sample)))
    with np.errstate(all="ignore"):  # NaN and infinity in the data carry through to the result
        columns = values.reshape(len(values), -1).T
        found = [np.quantile(column.astype(np.float64), list(QUANTILES.values())) for column in columns]
    return {key: [float(pair[place]) for pair in found] for place, key in enumerate(QUANTILES)}


def _read(reader: FieldReader, rows: np.ndarray) -> np.ndarray:
    values = np.empty((len(rows), *reader.field.shape), reader.field.dtype)
    readers = 1 if reader.store.direct else _REMOTE_READERS
    with ThreadPoolExecutor(readers) as pool:
        list(pool.map(reader.read_into, np.array_split(rows, readers), np.array_split(values, readers)))
    return values
