"""The transforms, under a short name."""

from playshards.pipeline.transforms import *  # noqa: F403
from playshards.pipeline.transforms import __all__ as __all__  # type: ignore[attr-defined]
