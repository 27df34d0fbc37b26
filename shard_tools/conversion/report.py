"""What `convert` tells of its work."""

import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from playshards.shard_tools import ranges
from playshards.shard_tools.errors import listed
from playshards.shard_tools.format.field_roles import choice_lines
from playshards.shard_tools.format.meaning_summary import meaning_lines
from playshards.shard_tools.format.split import Split
from playshards.shard_tools.sources.source import SourceSplit

_MOST_ALIKE = 10
_EPISODE = re.compile(r"\bepisode (\d{1,15}): ")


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
        chosen: A line each on the cameras, state, action, sentences and episodes that were chosen.
        meaning: A line each on the rate, the kind of actions, the last step, float cameras and exclusions.
    """

    destination: str
    frames: int
    shards: int
    shards_written: int = 0
    finished: bool = False
    stored_bytes: int = 0
    left_out: list[dict[str, Any]] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    chosen: list[str] = field(default_factory=list)
    meaning: list[str] = field(default_factory=list)


def finish(report: SplitReport, split: Split) -> SplitReport:
    """Fill in what the published split says."""
    manifest = split.manifest
    report.finished = True
    report.frames = int(ranges.lengths(split.clips.ranges).sum())
    report.shards = len(manifest.frame_shards)
    report.stored_bytes = manifest.stored_bytes
    report.chosen = choice_lines(manifest)
    report.meaning = meaning_lines(split)
    return report


def left_out_lines(entries: Iterable[dict[str, Any]]) -> list[str]:
    def line(kind: str, first: int | None, last: int | None, cause: str) -> str:
        if first is None:
            return f"left out: {kind}: {cause}"
        return f"left out: {kind} {first}-{last}: {cause}"

    return condensed(line(**entry) for entry in entries)


def condensed(messages: Iterable[str]) -> list[str]:
    """One message for many episodes with the same fault, of which a partial download has thousands."""
    kinds: dict[object, list[str]] = defaultdict(list)
    for place, message in enumerate(messages):
        if _EPISODE.search(message):
            kinds[re.sub(r"\d[\d,]*", "0", message)].append(message)
        else:
            kinds[place].append(message)
    lines = []
    for first, *others in kinds.values():
        if len(others) < _MOST_ALIKE:
            lines += [first, *others]
        else:
            numbers = np.unique([int(_EPISODE.findall(message)[0]) for message in others])
            lines.append(f"{first}; likewise episodes {listed(ranges.described(ranges.runs(numbers)), 1000)}")
    return lines


def notes_on(source: SourceSplit) -> list[str]:
    return [*source.notes, *only_in_source(source)]


def only_in_source(source: SourceSplit) -> list[str]:
    """The data that a conversion of this source leaves behind, apart from bad frames."""
    gaps = list(source.gaps)
    if source.other_fields:
        gaps.append(f"only the source holds the fields {listed(source.other_fields)}")
    return gaps
