"""Normalisers and augmentations on plain torch, for one window or a whole batch on any device."""

from typing import TYPE_CHECKING

from playshards.lazy_names import lazy_names

if TYPE_CHECKING:
    from playshards.pipeline.transforms.base import Compose
    from playshards.pipeline.transforms.color import ColorJitter
    from playshards.pipeline.transforms.configuration import build_transforms
    from playshards.pipeline.transforms.geometry import RandomCrop, RandomShiftsAug, Resize
    from playshards.pipeline.transforms.normalizers import (
        NormalizeMinMax,
        NormalizeQuantiles,
        NormalizeVector,
    )
    from playshards.pipeline.transforms.values import (
        AddDepthNoise,
        AddGaussianNoise,
        Normalize,
        RelativeActions,
        ScaleImageTensor,
    )

__all__ = [
    "AddDepthNoise",
    "AddGaussianNoise",
    "ColorJitter",
    "Compose",
    "Normalize",
    "NormalizeMinMax",
    "NormalizeQuantiles",
    "NormalizeVector",
    "RandomCrop",
    "RandomShiftsAug",
    "RelativeActions",
    "Resize",
    "ScaleImageTensor",
    "build_transforms",
]

__getattr__, __dir__ = lazy_names(globals())
