"""Which frames go into which shard. Every part of a job derives the same plan from the source alone."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from playshards.shard_tools import ranges
from playshards.shard_tools.conversion.shard_file import CLIPS_PER_SHARD, clip_length
from playshards.shard_tools.errors import ShardError, counted, listed
from playshards.shard_tools.format.annotations import AnnotationSet
from playshards.shard_tools.format.manifest import checksum_of
from playshards.shard_tools.sources.source import SourceSplit

SKIP_HINT = "Fix the source, or pass --skip-bad-frames to convert without them."
_ENOUGH_SHARDS = 32  # small datasets get smaller shards, so that they too convert in parallel


def left_out_entry(kind: str, first: int | None, last: int | None, cause: str) -> dict[str, Any]:
    return {"kind": kind, "first": first, "last": last, "cause": cause}


@dataclass(frozen=True)
class Plan:
    source: SourceSplit
    profile: str
    language_only: bool
    shards: list[np.ndarray]  # each shard's clips

    @cached_property
    def identity(self) -> dict[str, Any]:
        """What two runs must agree on to share a destination."""
        return {
            "split": self.source.name,
            "profile": self.profile,
            "language_only": self.language_only,
            "fields": [field.to_json() for field in self.source.frames.fields],
            "episodes": checksum_of(self.source.episodes.tolist()),
            "frames": checksum_of([clips.tolist() for clips in self.shards]),
        }

    def outcome(
        self, bad_frames: list[dict[str, Any]]
    ) -> tuple[np.ndarray, dict[str, AnnotationSet], list[dict]]:
        """The episodes and annotations that remain around the bad frames, and a list of all that does not."""
        source = self.source
        left_out = [left_out_entry("frames", a, b, "no such file") for a, b in source.missing.tolist()]
        left_out += bad_frames
        episodes = ranges.subtract(
            source.episodes, ranges.as_ranges([[x["first"], x["last"]] for x in left_out])
        )
        left_out += [left_out_entry("file", None, None, self.relative(cause)) for cause in source.bad_files]
        annotations = dict(source.annotations)
        for name, found in source.annotations.items():
            if found.sentences:
                intact = ranges.covered(found.sentences.ranges, episodes)
                annotations[name] = AnnotationSet(found.sentences.select(intact), found.goals)
                for row in np.flatnonzero(~intact).tolist():
                    first, last = found.sentences.ranges[row].tolist()
                    cause = f"number {row} of {name} lacks some of its frames"
                    left_out.append(left_out_entry("annotation", first, last, cause))
        return episodes, annotations, left_out

    def relative(self, cause: str) -> str:
        """A message without the source's location, which must not change the stored bytes."""
        return cause.replace(f"{self.source.where}/", "")


def faults_of(source: SourceSplit) -> list[str]:
    """All that is wrong with a split and can be known without reading its frames."""
    faults = list(source.bad_files)
    if len(source.missing):
        count, names = ranges.lengths(source.missing).sum(), listed(source.missing_names, 1000)
        faults.append(f"{source.where}: its episodes are missing {counted(count, 'frame')}: {names}")
    for name, found in source.annotations.items():
        if found.sentences and (outside := stray_annotations(found.sentences.ranges, source.episodes)):
            faults.append(f"{source.annotation_file(name)} has annotations outside every episode: {outside}")
    return faults


def stray_annotations(spans: np.ndarray, cover: np.ndarray) -> str:
    rows = np.flatnonzero(~ranges.covered(spans, cover))
    return (
        listed(f"number {row} (frames {spans[row, 0]}-{spans[row, 1]})" for row in rows) if len(rows) else ""
    )


def make_plan(source: SourceSplit, profile: str, language_only: bool) -> Plan:
    stored = ranges.subtract(ranges.union(source.episodes, join_adjacent=False), source.missing)
    if language_only:
        spans = [found.sentences.ranges for found in source.annotations.values() if found.sentences]
        stored = ranges.intersect(stored, ranges.union(np.concatenate([ranges.as_ranges([]), *spans])))
        if not len(stored):
            raise ShardError(f"{source.where} has no annotated frames, so --language-only would keep nothing")
    return Plan(source, profile, language_only, deal_clips(stored, clip_length(source.frames.fields)))


def deal_clips(stored: np.ndarray, clip_frames: int) -> list[np.ndarray]:
    """Cut sorted, disjoint ranges into clips, and group neighbouring clips into shards."""
    counts = -(-ranges.lengths(stored) // clip_frames)
    firsts = np.repeat(stored[:, 0], counts) + ranges.counting(counts) * clip_frames
    clips = np.stack([firsts, np.minimum(firsts + clip_frames - 1, np.repeat(stored[:, 1], counts))], axis=1)
    lengths = ranges.lengths(clips)
    shard_frames = clip_frames * np.clip(lengths.sum() // (clip_frames * _ENOUGH_SHARDS), 1, CLIPS_PER_SHARD)
    shards = (np.cumsum(lengths) - lengths) // shard_frames
    return np.split(clips, np.flatnonzero(np.diff(shards)) + 1)
