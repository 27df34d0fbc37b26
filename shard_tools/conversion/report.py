"""What `convert` tells of its work."""

from dataclasses import dataclass, field
from typing import Any

from playshards.shard_tools.errors import listed
from playshards.shard_tools.sources.episode_list import EpisodeFrames
from playshards.shard_tools.sources.source import SourceSplit


@dataclass
class SplitReport:
    """What a conversion did to one split.

    Attributes:
        destination: The split's folder.
        frames, shards: How many it holds, or will hold once all parts are done.
        shards_written: How many shards this call wrote.
        finished: Whether the split is published. It is not while other parts are at work.
        stored_bytes: The size of a finished split.
        left_out: What `skip_bad_frames` dropped, as `{"kind", "first", "last", "cause"}`.
        notes: Sentences on all else that was not carried over, or was kept, dropped or repaired.
    """

    destination: str
    frames: int
    shards: int
    shards_written: int = 0
    finished: bool = False
    stored_bytes: int = 0
    left_out: list[dict[str, Any]] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


def notes_on(source: SourceSplit) -> list[str]:
    notes = [*source.notes, *only_in_source(source)]
    if isinstance(source.frames, EpisodeFrames):
        notes.append(
            "by CALVIN's rule no window holds an episode's last step, where a final reward may lie; "
            "load with include_last_frame=True to use it"
        )
    return notes


def only_in_source(source: SourceSplit) -> list[str]:
    """The data that a conversion of this source leaves behind, apart from bad frames."""
    fields = (
        [f"only the source holds the fields {listed(source.other_fields)}"] if source.other_fields else []
    )
    return [*source.gaps, *fields]
