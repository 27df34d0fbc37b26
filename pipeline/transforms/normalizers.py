"""Normalisers of states and actions. Each shifts and scales the last axis, and has an inverse."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Literal, TypeVar

import numpy as np
import torch

from playshards.pipeline.transforms.base import FixedTransform, Numbers, as_frames, constant

Table = Numbers | Sequence[Sequence[float]]  # one number, one per column, or a row for each step of a chunk
Self = TypeVar("Self", bound="Normalizer")


@dataclass
class Normalizer(FixedTransform):
    """(x - centre) / scale, from the two statistics that `STATISTICS` names."""

    STATISTICS: ClassVar[tuple[str, str]]
    # What fitting measures. openpi's file of statistics wants more than the normaliser uses.
    MEASURED: ClassVar[tuple[str, ...]] = ("mean", "std", "q01", "q99")

    fit: Literal["windows"] | None = field(default=None, kw_only=True, repr=False, compare=False)
    per_step: bool = field(default=False, kw_only=True, repr=False)
    epsilon: float = field(default=0.0, kw_only=True, repr=False)
    measured: dict[str, Any] | None = field(default=None, init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        kind = type(self).__name__
        first, second = (getattr(self, name) for name in self.STATISTICS)
        if (first is None) != (second is None):
            raise ValueError(f"{kind} needs both {' and '.join(self.STATISTICS)}, or neither")
        if self.fit not in (None, "windows"):
            raise ValueError(
                f"fit={self.fit!r} is unknown: a normaliser without statistics is fitted to the windows. "
                "For those of a whole split, give it the numbers in `split.statistics`"
            )
        if self.fit and first is not None:
            raise ValueError(f'give {kind} either statistics or fit="windows", not both')
        if self.per_step and first is not None and np.ndim(first) != 2:
            raise ValueError("per_step=True needs statistics with a row for each step, or none")
        if not self.epsilon >= 0:
            raise ValueError(f"epsilon={self.epsilon!r} must be a number from 0")

    @property
    def lacks_statistics(self) -> bool:
        return getattr(self, self.STATISTICS[0]) is None

    def having(self: Self, statistics: Mapping[str, np.ndarray]) -> Self:
        """A copy with these statistics, which no dataset fits again."""
        measured = {kind: values.tolist() for kind, values in statistics.items()}
        fitted = replace(self, fit=None, **{kind: measured[kind] for kind in self.STATISTICS})
        fitted.measured = measured
        return fitted

    def centre_and_scale(self) -> tuple[np.ndarray, np.ndarray]:
        """The scale is 0 for a column that never changes."""
        low, high = self._statistics()
        high = high + self.epsilon
        return (high + low) / 2, (high - low) / 2

    def scaled(self, frames: torch.Tensor) -> torch.Tensor:
        """The normalised values, never clipped."""
        centre, scale = self.centre_and_scale()
        shifted = frames - self._constant(centre, frames)
        if self.epsilon:  # a scale as small as epsilon would magnify what float32 drops of the centre
            shifted -= self._constant(centre - centre.astype(np.float32), frames)
        return shifted.div_(self._constant(np.where(scale, scale, 1), frames))

    def __call__(self, frames: Any) -> torch.Tensor:
        return self.scaled(as_frames(frames))

    def inverse(self, values: Any) -> Any:
        """Normalised values (..., columns) in the stored units again. An array gives an array."""
        if not isinstance(values, torch.Tensor):
            return self.inverse(torch.tensor(np.asarray(values))).numpy()
        centre, scale = self.centre_and_scale()
        return values * self._constant(np.where(scale, scale, 1), values) + self._constant(centre, values)

    def _statistics(self) -> list[np.ndarray]:
        if self.lacks_statistics:
            raise ValueError(
                f"{type(self).__name__} has no statistics: give it arguments, or use the fitted copy in "
                "`dataset.transforms`"
            )
        return [np.asarray(getattr(self, name), float) for name in self.STATISTICS]

    def _constant(self, numbers: np.ndarray, like: torch.Tensor) -> torch.Tensor:
        """A statistic as a tensor that broadcasts against `like`."""
        tensor = constant(numbers, like)
        kind = type(self).__name__
        shape = tuple(like.shape)
        if self.per_step:
            steps, columns = numbers.shape
            if len(shape) < 2 or shape[-2] > steps or shape[-1] != columns:
                raise ValueError(
                    f"{kind} has statistics of {numbers.shape} steps and columns, but was given {shape}"
                )
            return tensor.view(steps, columns)[: shape[-2]]
        if tensor.ndim and tensor.shape != shape[-1:]:
            raise ValueError(
                f"{kind} has statistics of {len(tensor)} columns, but was given values of shape {shape}"
            )
        return tensor


def is_unfitted(step: Any) -> bool:
    return isinstance(step, Normalizer) and step.lacks_statistics


@dataclass
class NormalizeVector(Normalizer):
    """(x - mean) / std along the last axis. `inverse` undoes it.

    Without `mean` and `std`, a dataset fits a copy of it to what it receives in training: the dataset's
    windows, by their weights, after the earlier steps and without padding. The copy is in
    `dataset.transforms`.

    Args:
        mean: One number, or one per column. It is 0 if only `std` is given.
        std: The same, or 1 if only `mean` is given. A zero counts as 1.
        per_step: Whether each step of a chunk has its own statistics, which are then (steps, columns).
        epsilon: Added to the divisor. openpi's is 1e-6.
        fit: "windows" fits it even where CALVIN would not: under a state field's name in `ShardDataset`,
            and in `build_transforms` when statistics.yaml has an entry for it.

    Raises:
        ValueError: It has no statistics yet, or the values have another number of columns than those.

    Example:
        >>> NormalizeVector([1, 2], [2, 4])(torch.tensor([[5.0, 6.0]]))
        tensor([[2., 1.]])
    """

    STATISTICS = ("mean", "std")

    mean: Table | None = None
    std: Table | None = None

    def __post_init__(self) -> None:
        if self.mean is None and self.std is not None:
            self.mean = 0.0
        if self.std is None and self.mean is not None:
            self.std = 1.0
        super().__post_init__()

    def centre_and_scale(self) -> tuple[np.ndarray, np.ndarray]:
        mean, std = self._statistics()
        return mean, std + self.epsilon


@dataclass
class NormalizeMinMax(Normalizer):
    """Maps `min` to -1 and `max` to 1 along the last axis. `inverse` undoes it.

    Args:
        min: One number, or one per column.
        max: The same. A column whose `max` equals its `min` is only shifted, to 0.

    Without them it is fitted to a dataset. `fit`, `per_step` and `epsilon` are as for `NormalizeVector`.

    Raises:
        ValueError: Only one argument is given, or the values have another number of columns.

    Example:
        >>> NormalizeMinMax([0, 0], [4, 8])(torch.tensor([[1.0, 8.0]]))
        tensor([[-0.5000,  1.0000]])
    """

    STATISTICS = ("min", "max")
    MEASURED = STATISTICS

    min: Table | None = None
    max: Table | None = None


@dataclass
class NormalizeQuantiles(Normalizer):
    """Maps the 1% quantile to -1 and the 99% quantile to 1, so that outliers do not set the scale.

    Args:
        q01: One number, or one per column.
        q99: The same. A column whose quantiles are equal is only shifted, to 0.
        clip: Whether to limit the result to -1..1. `inverse` cannot restore what was clipped.

    Without quantiles it is fitted to a dataset. `fit`, `per_step` and `epsilon` are as for `NormalizeVector`.

    Raises:
        ValueError: Only one quantile is given, or the values have another number of columns.

    Example:
        >>> NormalizeQuantiles(0, 4, clip=True)(torch.tensor([[1.0, 9.0]]))
        tensor([[-0.5000,  1.0000]])
    """

    STATISTICS = ("q01", "q99")

    q01: Table | None = None
    q99: Table | None = None
    clip: bool = False

    def __call__(self, frames: Any) -> torch.Tensor:
        scaled = super().__call__(frames)
        if self.clip:
            scaled.clamp_(-1, 1)
        return scaled


def as_in_calvin(step: Any) -> Any:
    """CALVIN's `NormalizeVector` changes nothing unless it is given statistics."""
    if isinstance(step, NormalizeVector) and step.lacks_statistics and step.fit is None:
        return NormalizeVector(0.0, 1.0)
    return step
