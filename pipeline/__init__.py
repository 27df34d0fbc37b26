"""Shards to windows to batches."""

from typing import TYPE_CHECKING

from playshards.aliases import serve_bare_name
from playshards.lazy_names import lazy_exports

if TYPE_CHECKING:
    from playshards.pipeline.batching.collation import collate as collate
    from playshards.pipeline.batching.processing import get_state_info_dict as get_state_info_dict
    from playshards.pipeline.batching.processing import process_actions as process_actions
    from playshards.pipeline.batching.processing import process_depth as process_depth
    from playshards.pipeline.batching.processing import process_language as process_language
    from playshards.pipeline.batching.processing import process_rgb as process_rgb
    from playshards.pipeline.batching.processing import process_state as process_state
    from playshards.pipeline.datasets.mixture import Mixture as Mixture
    from playshards.pipeline.datasets.window_dataset import WindowDataset as WindowDataset
    from playshards.pipeline.loading.explanation import Explanation as Explanation
    from playshards.pipeline.loading.joint_loader import JointLoader as JointLoader
    from playshards.pipeline.loading.loader import WindowLoader as WindowLoader
    from playshards.pipeline.loading.stream import WindowStream as WindowStream
    from playshards.pipeline.windows.offsets import Goal as Goal
    from playshards.pipeline.windows.subsets import Episode as Episode
else:
    __all__, __getattr__, __dir__ = lazy_exports(
        __name__,
        {
            "batching.collation": ["collate"],
            "batching.processing": [
                "get_state_info_dict",
                "process_actions",
                "process_depth",
                "process_language",
                "process_rgb",
                "process_state",
            ],
            "datasets.mixture": ["Mixture"],
            "datasets.window_dataset": ["WindowDataset"],
            "loading.explanation": ["Explanation"],
            "loading.joint_loader": ["JointLoader"],
            "loading.loader": ["WindowLoader"],
            "loading.stream": ["WindowStream"],
            "windows.subsets": ["Episode"],
            "windows.offsets": ["Goal"],
        },
    )

serve_bare_name(globals())
