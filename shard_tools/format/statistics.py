"""Mean, standard deviation and bounds of low-dimensional fields, in a form that shards can merge."""

from dataclasses import dataclass

import numpy as np

from playshards.shard_tools.fields import Field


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
        return cls(
            len(values), mean.tolist(), squared.tolist(), values.min(0).tolist(), values.max(0).tolist()
        )

    def merged(self, other: "Moments") -> "Moments":
        count = self.count + other.count
        with np.errstate(all="ignore"):
            shift = np.subtract(other.mean, self.mean)
            mean = shift * (other.count / count) + self.mean
            between = shift**2 * (self.count * other.count / count)
            squared = between + self.squared_deviations + other.squared_deviations
        lowest, highest = np.minimum(self.min, other.min), np.maximum(self.max, other.max)
        return Moments(count, mean.tolist(), squared.tolist(), lowest.tolist(), highest.tolist())

    def summary(self) -> dict[str, list[float]]:
        std = np.sqrt(np.divide(self.squared_deviations, self.count)).tolist()
        return {"mean": self.mean, "std": std, "min": self.min, "max": self.max}


def merge_into(total: dict[str, Moments], part: dict[str, Moments]) -> None:
    for name, moments in part.items():
        total[name] = total[name].merged(moments) if name in total else moments
