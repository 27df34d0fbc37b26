"""Shards to windows to batches."""

from pipeline.collation import collate
from pipeline.dataset import WindowDataset
from pipeline.joint import JointLoader
from pipeline.loader import WindowLoader
from pipeline.offsets import Goal
from pipeline.processing import (
    get_state_info_dict,
    process_actions,
    process_depth,
    process_language,
    process_rgb,
    process_state,
)
from pipeline.stream import WindowStream

__all__ = [
    "Goal",
    "JointLoader",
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
