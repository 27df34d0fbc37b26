"""Shards to windows to batches."""

from typing import TYPE_CHECKING

from playshards.bare_names import serve_bare_name
from playshards.lazy_names import lazy_names

if TYPE_CHECKING:
    from playshards.pipeline.batching.collation import collate
    from playshards.pipeline.batching.processing import (
        get_state_info_dict,
        process_actions,
        process_depth,
        process_language,
        process_rgb,
        process_state,
    )
    from playshards.pipeline.datasets.mixture import Mixture
    from playshards.pipeline.datasets.window_dataset import WindowDataset
    from playshards.pipeline.loading.joint_loader import JointLoader
    from playshards.pipeline.loading.loader import WindowLoader
    from playshards.pipeline.loading.stream import WindowStream
    from playshards.pipeline.windows.episodes import Episode
    from playshards.pipeline.windows.offsets import Goal

__all__ = [
    "Episode",
    "Goal",
    "JointLoader",
    "Mixture",
    "WindowDataset",
    "WindowLoader",
    "WindowStream",
    "collate",
    "get_state_info_dict",
    "process_actions",
    "process_depth",
    "process_language",
    "process_rgb",
    "process_state",
]

__getattr__, __dir__ = lazy_names(globals())
serve_bare_name(globals())
