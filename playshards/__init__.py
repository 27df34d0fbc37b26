"""Window-indexed shards and a fast, exact loader for robot data. Every public name is offered here.

Names load on first use, so converting imports no torch. Rollouts are in `playshards.envs`.
"""

import importlib
import sys
from pathlib import Path
from typing import TYPE_CHECKING

from playshards.aliases import MovedModules
from playshards.lazy_names import lazy_exports

__version__ = "1.2.0"

# An install has envs/, pipeline/ and shard_tools/ inside this folder. A checkout has them beside it.
_folder = Path(__file__).resolve().parent
if (_folder.parent / "bare_names/pipeline").is_dir():
    __path__ = [str(_folder), str(_folder.parent)]
sys.meta_path.append(MovedModules())

if TYPE_CHECKING:
    from playshards import calvin as calvin
    from playshards import envs as envs
    from playshards import lerobot as lerobot
    from playshards import lightning as lightning
    from playshards import transforms as transforms
    from playshards.pipeline import *  # noqa: F403
    from playshards.pipeline.calvin import ShardDataset as ShardDataset
    from playshards.pipeline.lightning import WindowDataModule as WindowDataModule
    from playshards.pipeline.transforms import *  # noqa: F403
    from playshards.shard_tools import *  # noqa: F403
else:
    _names = {
        module: importlib.import_module(f"playshards.{module}").__all__
        for module in ("pipeline", "pipeline.transforms", "shard_tools")
    }
    _, _load, __dir__ = lazy_exports(
        __name__, {**_names, "pipeline.calvin": ["ShardDataset"], "pipeline.lightning": ["WindowDataModule"]}
    )
    __all__ = [*_names["pipeline"], *_names["shard_tools"], "ShardDataset"]

    def __getattr__(name: str) -> object:
        if name in ("calvin", "envs", "lerobot", "lightning", "transforms"):
            return importlib.import_module(f"playshards.{name}")
        return _load(name)
