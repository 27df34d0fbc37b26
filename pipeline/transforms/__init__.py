"""Normalisers and augmentations on plain torch, for one window or a whole batch on any device."""

from typing import TYPE_CHECKING

from playshards.lazy_names import lazy_exports

if TYPE_CHECKING:
    from playshards.pipeline.transforms.base import Compose as Compose
    from playshards.pipeline.transforms.color import ColorJitter as ColorJitter
    from playshards.pipeline.transforms.configuration import build_transforms as build_transforms
    from playshards.pipeline.transforms.geometry import Letterbox as Letterbox
    from playshards.pipeline.transforms.geometry import RandomCrop as RandomCrop
    from playshards.pipeline.transforms.geometry import RandomShiftsAug as RandomShiftsAug
    from playshards.pipeline.transforms.geometry import Resize as Resize
    from playshards.pipeline.transforms.normalizers import NormalizeMinMax as NormalizeMinMax
    from playshards.pipeline.transforms.normalizers import NormalizeQuantiles as NormalizeQuantiles
    from playshards.pipeline.transforms.normalizers import NormalizeVector as NormalizeVector
    from playshards.pipeline.transforms.values import AddDepthNoise as AddDepthNoise
    from playshards.pipeline.transforms.values import AddGaussianNoise as AddGaussianNoise
    from playshards.pipeline.transforms.values import Normalize as Normalize
    from playshards.pipeline.transforms.values import RelativeActions as RelativeActions
    from playshards.pipeline.transforms.values import ScaleImageTensor as ScaleImageTensor
else:
    __all__, __getattr__, __dir__ = lazy_exports(
        __name__,
        {
            "base": ["Compose"],
            "color": ["ColorJitter"],
            "configuration": ["build_transforms"],
            "geometry": ["Letterbox", "RandomCrop", "RandomShiftsAug", "Resize"],
            "normalizers": ["NormalizeMinMax", "NormalizeQuantiles", "NormalizeVector"],
            "values": [
                "AddDepthNoise",
                "AddGaussianNoise",
                "Normalize",
                "RelativeActions",
                "ScaleImageTensor",
            ],
        },
    )
