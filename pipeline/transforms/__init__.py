"""The transforms that CALVIN configurations name, on plain torch, for one window or a whole batch."""

from pipeline.transforms.base import Compose
from pipeline.transforms.configuration import build_transforms
from pipeline.transforms.geometry import RandomCrop, RandomShiftsAug, Resize
from pipeline.transforms.values import (
    AddDepthNoise,
    AddGaussianNoise,
    Normalize,
    NormalizeVector,
    RelativeActions,
    ScaleImageTensor,
)

__all__ = [
    "AddDepthNoise",
    "AddGaussianNoise",
    "Compose",
    "Normalize",
    "NormalizeVector",
    "RandomCrop",
    "RandomShiftsAug",
    "RelativeActions",
    "Resize",
    "ScaleImageTensor",
    "build_transforms",
]
