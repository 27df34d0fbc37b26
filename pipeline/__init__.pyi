# The public names. Type checkers read this file, and lazy_loader imports each name on first use.

from .batching.collation import collate as collate
from .batching.processing import get_state_info_dict as get_state_info_dict
from .batching.processing import process_actions as process_actions
from .batching.processing import process_depth as process_depth
from .batching.processing import process_language as process_language
from .batching.processing import process_rgb as process_rgb
from .batching.processing import process_state as process_state
from .calvin import ShardDataset as ShardDataset
from .datasets.mixture import Mixture as Mixture
from .datasets.window_dataset import WindowDataset as WindowDataset
from .loading.explanation import Explanation as Explanation
from .loading.joint_loader import JointLoader as JointLoader
from .loading.loader import WindowLoader as WindowLoader
from .loading.stream import WindowStream as WindowStream
from .windows.episodes import Episode as Episode
from .windows.offsets import Goal as Goal
