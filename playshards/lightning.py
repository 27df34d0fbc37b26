"""The Lightning data module, under a short name. It needs the `lightning` extra."""

from playshards.pipeline.lightning import *  # noqa: F403
from playshards.pipeline.lightning import __all__ as __all__
