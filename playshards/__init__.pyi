# What type checkers see in place of the names that __init__.py loads on first use.

from . import calvin as calvin
from . import envs as envs
from . import lerobot as lerobot
from . import lightning as lightning
from . import transforms as transforms
from .pipeline import *  # noqa: F403
from .pipeline.lightning import WindowDataModule as WindowDataModule
from .pipeline.transforms import *  # noqa: F403
from .shard_tools import *  # noqa: F403

__version__: str
