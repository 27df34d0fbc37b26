"""Window-indexed shards and a fast, exact loader for robot data. Every public name is offered here.

Names load on first use, so converting imports no torch. Rollouts are in `playshards.envs`.
"""

from typing import TYPE_CHECKING

from playshards import pipeline, shard_tools
from playshards.lazy_names import lazy_names

if TYPE_CHECKING:
    from playshards import calvin, envs, lightning, transforms  # noqa: F401
    from playshards.pipeline import *  # noqa: F403
    from playshards.pipeline.calvin import ShardDataset
    from playshards.pipeline.lightning import WindowDataModule  # noqa: F401
    from playshards.pipeline.transforms import *  # noqa: F403
    from playshards.shard_tools import *  # noqa: F403
else:
    __all__ = [*pipeline.__all__, *shard_tools.__all__, "ShardDataset"]
    __getattr__, __dir__ = lazy_names(globals())
