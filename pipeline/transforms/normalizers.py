"""Normalisers of states and actions. Each shifts and scales the last axis, and has an inverse."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, TypeVar

import numpy as np
import torch

from playshards.pipeline.transforms.base import FixedTransform, Numbers, as_frames, constant

Statistics = Mapping[str, Mapping[str, Sequence[float]]]  # field -> "mean", "q01" and so on -> columns
Self = TypeVar("Self", bound="Normalizer")


@dataclass
class Normalizer(FixedTransform):
    """(x - centre) / scale, from the two statistics that `STATISTICS` names."""

    STATISTICS: ClassVar[tuple[str, str]]

    # Set by `build_transforms` under a group's name, where only the dataset knows which field is meant.
    candidates: Statistics | None = field(default=None, init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        given = [getattr(self, name) for name in self.STATISTICS]
        if (given[0] is None) != (given[1] is None):
            raise ValueError(f"{type(self).__name__} needs both {' and '.join(self.STATISTICS)}, or neither")

    @property
    def lacks_statistics(self) -> bool:
        return getattr(self, self.STATISTICS[0]) is None

    def fitted(self: Self, statistics: Statistics, *fields: str) -> Self:
        """A copy with the statistics of these fields, side by side."""
        kind, names = type(self).__name__, " and ".join(map(repr, fields))
        if not all(name in statistics for name in fields):
            raise ValueError(f"{kind} needs arguments for {names}: only vectors have statistics")
        values: dict[str, Any] = {
            key: [column for name in fields for column in statistics[name][key]] for key in self.STATISTICS
        }
        if not np.isfinite(list(values.values())).all():
            warnings.warn(
                f"{kind} will give NaN, as {names} is not all finite: give it arguments", stacklevel=2
            )
        return replace(self, **values)

    def centre_and_scale(self) -> tuple[Numbers, Numbers]:
        if self.lacks_statistics:
            raise ValueError(
                f"{self} has no statistics: give it arguments, or use the copy in `dataset.transforms`"
            )
        low, high = (np.asarray(getattr(self, name), float) for name in self.STATISTICS)
        return ((high + low) / 2).tolist(), ((high - low) / 2).tolist()

    def scaled(self, frames: torch.Tensor) -> torch.Tensor:
        """The normalised values, never clipped."""
        centre, scale = self._constants(frames)
        return (frames - centre).div_(scale)

    def __call__(self, frames: Any) -> torch.Tensor:
        return self.scaled(as_frames(frames))

    def inverse(self, values: Any) -> Any:
        """Normalised values (..., columns) in the stored units again. An array gives an array."""
        if not isinstance(values, torch.Tensor):
            return self.inverse(torch.tensor(np.asarray(values))).numpy()
        centre, scale = self._constants(values)
        return values * scale + centre

    def _constants(self, like: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        centre, scale = self.centre_and_scale()
        constants = constant(centre, like), constant(np.where(scale, scale, 1).tolist(), like)
        for values in constants:
            if values.ndim and values.shape != like.shape[-1:]:
                raise ValueError(
                    f"{type(self).__name__} has statistics of {len(values)} columns, "
                    f"but was given values of shape {tuple(like.shape)}"
                )
        return constants


@dataclass
class NormalizeVector(Normalizer):
    """(x - mean) / std along the last axis. `inverse` undoes it.

    Args:
        mean: One number, or one per column.
        std: The same. A zero counts as 1.

    Without arguments, `build_transforms` gives it a split's statistics, and so does a dataset that gets it
    for its actions or under a group's name. Otherwise it changes nothing, like CALVIN's.

    Raises:
        ValueError: The values have another number of columns than the statistics.

    Example:
        >>> NormalizeVector([1, 2], [2, 4])(torch.tensor([[5.0, 6.0]]))
        tensor([[2., 1.]])
    """

    STATISTICS = ("mean", "std")

    mean: Numbers = 0.0
    std: Numbers = 1.0

    @property
    def lacks_statistics(self) -> bool:
        return np.ndim(self.mean) == np.ndim(self.std) == 0 and (self.mean, self.std) == (0, 1)

    def centre_and_scale(self) -> tuple[Numbers, Numbers]:
        return self.mean, self.std


@dataclass
class NormalizeMinMax(Normalizer):
    """Maps `min` to -1 and `max` to 1 along the last axis. `inverse` undoes it.

    Args:
        min: One number, or one per column.
        max: The same. A column whose `max` equals its `min` is only shifted, to 0.

    Without arguments it gets a split's statistics, from `build_transforms` or from the dataset.

    Raises:
        ValueError: Only one argument is given, or the values have another number of columns.

    Example:
        >>> NormalizeMinMax([0, 0], [4, 8])(torch.tensor([[1.0, 8.0]]))
        tensor([[-0.5000,  1.0000]])
    """

    STATISTICS = ("min", "max")

    min: Numbers | None = None
    max: Numbers | None = None


@dataclass
class NormalizeQuantiles(Normalizer):
    """Maps the 1% quantile to -1 and the 99% quantile to 1, so that outliers do not set the scale.

    Args:
        q01: One number, or one per column.
        q99: The same. A column whose quantiles are equal is only shifted, to 0.
        clip: Whether to limit the result to -1..1. `inverse` cannot restore what was clipped.

    Without quantiles it gets a split's statistics, from `build_transforms` or from the dataset.

    Raises:
        ValueError: Only one quantile is given, or the values have another number of columns.

    Example:
        >>> NormalizeQuantiles(0, 4, clip=True)(torch.tensor([[1.0, 9.0]]))
        tensor([[-0.5000,  1.0000]])
    """

    STATISTICS = ("q01", "q99")

    q01: Numbers | None = None
    q99: Numbers | None = None
    clip: bool = False

    def __call__(self, frames: Any) -> torch.Tensor:
        scaled = super().__call__(frames)
        return scaled.clamp_(-1, 1) if self.clip else scaled
