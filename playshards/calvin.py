"""The stand-ins for the dataset classes of CALVIN and its descendants, under a short name."""

from playshards.pipeline.calvin import *  # noqa: F403
from playshards.pipeline.calvin import __all__ as __all__
