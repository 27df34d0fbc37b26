"""Normalisers and augmentations for one window or a whole batch on any device."""

from typing import TYPE_CHECKING

from playshards.lazy_names import lazy_exports

if TYPE_CHECKING:
    from playshards.pipeline.transforms.actions import RelativeActions as RelativeActions
    from playshards.pipeline.transforms.actions import RelativeToState as RelativeToState
    from playshards.pipeline.transforms.base import Compose as Compose
    from playshards.pipeline.transforms.color import ColorJitter as ColorJitter
    from playshards.pipeline.transforms.configuration import build_transforms as build_transforms
    from playshards.pipeline.transforms.configuration import load_transforms as load_transforms
    from playshards.pipeline.transforms.configuration import save_norm_stats as save_norm_stats
    from playshards.pipeline.transforms.configuration import save_transforms as save_transforms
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
    from playshards.pipeline.transforms.values import ScaleImageTensor as ScaleImageTensor
else:
    __all__, __getattr__, __dir__ = lazy_exports(
        __name__,
        {
            "actions": ["RelativeActions", "RelativeToState"],
            "base": ["Compose"],
            "color": ["ColorJitter"],
            "configuration": ["build_transforms", "load_transforms", "save_norm_stats", "save_transforms"],
            "geometry": ["Letterbox", "RandomCrop", "RandomShiftsAug", "Resize"],
            "normalizers": ["NormalizeMinMax", "NormalizeQuantiles", "NormalizeVector"],
            "values": ["AddDepthNoise", "AddGaussianNoise", "Normalize", "ScaleImageTensor"],
        },
    )
