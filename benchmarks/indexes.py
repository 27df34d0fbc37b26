"""Publishing a split whose index is made up, for the benchmarks that need more frames than can be stored."""

import numpy as np

from playshards.shard_tools.format.contents import Contents
from playshards.shard_tools.format.tables import Files
from playshards.shard_tools.writing.ownership import Ownership
from playshards.shard_tools.writing.publishing import publish


def publish_index(ownership: Ownership, contents: Contents, episodes: np.ndarray, split: str) -> None:
    """Write the tables and the manifest of `contents`, without scenes or annotations."""
    files: Files = {}
    manifest = contents.manifest(
        files,
        episodes,
        split=split,
        profile="fast",
        language_only=False,
        scenes={},
        annotations={},
        side_files=[],
        left_out=[],
    )
    publish(ownership, manifest, files)
