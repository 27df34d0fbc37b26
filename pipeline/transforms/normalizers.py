"""Normalisers of states and actions. Each shifts and scales the last axis, and has an inverse."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Literal, TypeVar

import numpy as np
import torch

from playshards.pipeline.arguments import check_choice
from playshards.pipeline.transforms.base import FixedTransform, Numbers, as_frames, constant

Table = Numbers | Sequence[Sequence[float]]  # one number, one per column, or a row for each step of a chunk
Statistics = Mapping[str, Mapping[str, Sequence[float]]]  # field -> "mean", "q01" and so on -> columns
Self = TypeVar("Self", bound="Normalizer")


@dataclass
class Normalizer(FixedTransform):
    """(x - centre) / scale, from the two statistics that `STATISTICS` names."""

    STATISTICS: ClassVar[tuple[str, str]]

    fit: Literal["split", "windows"] = field(default="split", kw_only=True, repr=False)
    per_step: bool = field(default=False, kw_only=True, repr=False)
    epsilon: float = field(default=0.0, kw_only=True, repr=False)
    # Set by `build_transforms` under a group's name, where only the dataset knows which field is meant.
    candidates: Statistics | None = field(default=None, init=False, repr=False, compare=False)
    # All that was found in fitting, of which openpi's file wants more than we use.
    measured: dict[str, Any] | None = field(default=None, init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        given, kind = [getattr(self, name) for name in self.STATISTICS], type(self).__name__
        if (given[0] is None) != (given[1] is None):
            raise ValueError(f"{kind} needs both {' and '.join(self.STATISTICS)}, or neither")
        check_choice("fit", self.fit, ("split", "windows"))
        if self.fit == "windows" and not self.lacks_statistics:
            raise ValueError(f'give {kind} either statistics or fit="windows", not both')
        if self.per_step and self.fit != "windows" and np.ndim(given[0]) != 2:
            raise ValueError('per_step=True needs fit="windows", or statistics with a row for each step')
        if not self.epsilon >= 0:
            raise ValueError(f"epsilon={self.epsilon!r} must be a number from 0")

    @property
    def lacks_statistics(self) -> bool:
        return getattr(self, self.STATISTICS[0]) is None

    def fitted(self: Self, statistics: Statistics, *fields: str) -> Self:
        """A copy with the statistics of these fields, side by side."""
        kind, names = type(self).__name__, " and ".join(map(repr, fields))
        if not all(name in statistics for name in fields):
            raise ValueError(f"{kind} needs arguments for {names}: only vectors have statistics")
        values: dict[str, Any] = {
            key: [column for name in fields for column in statistics[name][key]]
            for key in ("mean", "std", *self.STATISTICS)
        }
        if not np.isfinite(list(values.values())).all():
            warnings.warn(
                f"{kind} will give NaN, as {names} is not all finite: give it arguments", stacklevel=2
            )
        return self.having(values)

    def having(self: Self, measured: dict[str, Any]) -> Self:
        """A copy with these statistics, which no dataset fits again."""
        fitted = replace(self, fit="split", **{key: measured[key] for key in self.STATISTICS})
        fitted.measured = measured
        return fitted

    def centre_and_scale(self) -> tuple[np.ndarray, np.ndarray]:
        """The scale is 0 for a column that never changes."""
        low, high = self._statistics()
        return (high + self.epsilon + low) / 2, (high + self.epsilon - low) / 2

    def scaled(self, frames: torch.Tensor) -> torch.Tensor:
        """The normalised values, never clipped."""
        centre, scale, *remainder = self._constants(frames)
        # A scale as small as epsilon would magnify what float32 drops of the centre.
        return ((frames - centre).sub_(remainder[0]) if remainder else frames - centre).div_(scale)

    def __call__(self, frames: Any) -> torch.Tensor:
        return self.scaled(as_frames(frames))

    def inverse(self, values: Any) -> Any:
        """Normalised values (..., columns) in the stored units again. An array gives an array."""
        if not isinstance(values, torch.Tensor):
            return self.inverse(torch.tensor(np.asarray(values))).numpy()
        centre, scale, *_ = self._constants(values)
        return values * scale + centre

    def _statistics(self) -> list[np.ndarray]:
        given = [getattr(self, name) for name in self.STATISTICS]
        if given[0] is None or self.fit == "windows":
            raise ValueError(
                f"{self} has no statistics: give it arguments, or use the copy in `dataset.transforms`"
            )
        return [np.asarray(values, float) for values in given]

    def _constants(self, like: torch.Tensor) -> list[torch.Tensor]:
        centre, scale = self.centre_and_scale()
        constants, remainder = [], [centre - centre.astype(np.float32)] if self.epsilon else []
        for values in (centre, np.where(scale, scale, 1), *remainder):
            tensor, kind, shape = constant(values, like), type(self).__name__, tuple(like.shape)
            if self.per_step:
                if len(shape) < 2 or shape[-2] > len(values) or shape[-1] != values.shape[1]:
                    raise ValueError(
                        f"{kind} has statistics of {values.shape} steps and columns, but was given {shape}"
                    )
                tensor = tensor.view(values.shape)[: shape[-2]]
            elif tensor.ndim and tensor.shape != shape[-1:]:
                raise ValueError(
                    f"{kind} has statistics of {len(tensor)} columns, but was given values of shape {shape}"
                )
            constants.append(tensor)
        return constants


@dataclass
class NormalizeVector(Normalizer):
    """(x - mean) / std along the last axis. `inverse` undoes it.

    Args:
        mean: One number, or one per column.
        std: The same. A zero counts as 1.
        fit: Where a normaliser without statistics gets them. "split" takes those of the stored field.
            With "windows" the dataset measures what this step receives: its subset and weights, after the
            earlier steps, without padding.
        per_step: Whether each step of a chunk has its own statistics, which are then (steps, columns).
        epsilon: Added to the divisor. openpi's is 1e-6.

    Without arguments, `build_transforms` gives it a split's statistics, and so does a dataset that gets it
    for its actions or under a group's name. Otherwise it changes nothing, like CALVIN's.

    Raises:
        ValueError: The values have another number of columns than the statistics.

    Example:
        >>> NormalizeVector([1, 2], [2, 4])(torch.tensor([[5.0, 6.0]]))
        tensor([[2., 1.]])
    """

    STATISTICS = ("mean", "std")

    mean: Table = 0.0
    std: Table = 1.0

    @property
    def lacks_statistics(self) -> bool:
        return np.ndim(self.mean) == np.ndim(self.std) == 0 and (self.mean, self.std) == (0, 1)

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
        return scaled.clamp_(-1, 1) if self.clip else scaled
