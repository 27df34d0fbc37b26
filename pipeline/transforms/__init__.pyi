# The public names. Type checkers read this file, and lazy_loader imports each name on first use.

from .actions import RelativeActions as RelativeActions
from .actions import RelativeToState as RelativeToState
from .base import Compose as Compose
from .color import ColorJitter as ColorJitter
from .configuration import build_transforms as build_transforms
from .configuration import load_transforms as load_transforms
from .configuration import save_norm_stats as save_norm_stats
from .configuration import save_transforms as save_transforms
from .geometry import Letterbox as Letterbox
from .geometry import RandomCrop as RandomCrop
from .geometry import RandomResizedCrop as RandomResizedCrop
from .geometry import RandomShiftsAug as RandomShiftsAug
from .geometry import Resize as Resize
from .normalizers import NormalizeMinMax as NormalizeMinMax
from .normalizers import NormalizeQuantiles as NormalizeQuantiles
from .normalizers import NormalizeVector as NormalizeVector
from .values import AddDepthNoise as AddDepthNoise
from .values import AddGaussianNoise as AddGaussianNoise
from .values import Normalize as Normalize
from .values import ScaleImageTensor as ScaleImageTensor
