"""Which frames go into which shard. Every part of a job derives the same plan from the source alone."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from playshards.shard_tools import ranges
from playshards.shard_tools.editing.annotation_sets import stray_annotations
from playshards.shard_tools.errors import ShardError, counted, listed
from playshards.shard_tools.fields import Field
from playshards.shard_tools.format.annotations import Annotations, AnnotationSet
from playshards.shard_tools.format.exclusion_table import Exclusion, moved
from playshards.shard_tools.format.frame_names import numbered_episodes
from playshards.shard_tools.format.manifest import checksum_of, shard_name
from playshards.shard_tools.sizes import ceil_div
from playshards.shard_tools.sources.source import SourceSplit
from playshards.shard_tools.writing.shard_file import CLIPS_PER_SHARD, clip_length, fewest_clips

SKIP_HINT = "Fix the source, or pass --skip-bad-frames to convert without them."
_ENOUGH_SHARDS = 32  # small datasets get smaller shards, so that they too convert in parallel

LeftOut = list[dict[str, Any]]  # see `left_out_entry`


def left_out_entry(kind: str, first: int | None, last: int | None, cause: str) -> dict[str, Any]:
    return {"kind": kind, "first": first, "last": last, "cause": cause}


def as_bad_frames(spans: np.ndarray) -> LeftOut:
    return [left_out_entry("frames", first, last, "they cannot be read") for first, last in spans.tolist()]


@dataclass(frozen=True)
class Plan:
    source: SourceSplit
    fields: list[Field]  # as they are stored
    profile: str
    language_only: bool
    shards: list[np.ndarray]  # each shard's clips
    first_shard: int = 0  # above 0 when appending

    def shard_name(self, number: int) -> str:
        return shard_name(self.first_shard + number)

    @cached_property
    def identity(self) -> dict[str, Any]:
        """What two runs must agree on to share a destination."""
        return {
            "split": self.source.name,
            "profile": self.profile,
            "language_only": self.language_only,
            "fields": [field.to_json() for field in self.fields],
            "episodes": checksum_of(self.source.episodes.tolist()),
            "frames": checksum_of([clips.tolist() for clips in self.shards]),
            "first shard": self.first_shard,
        }

    @cached_property
    def numbered_episodes(self) -> np.ndarray:
        return numbered_episodes(self.source.episodes, self.source.episode_values)

    def outcome(self, bad_frames: LeftOut) -> tuple[np.ndarray, dict[str, AnnotationSet], LeftOut]:
        """The episodes and annotations that remain around the bad frames, and a list of all that does not."""
        source = self.source
        left_out = [left_out_entry("frames", a, b, "no such file") for a, b in source.missing.tolist()]
        left_out += bad_frames
        holes = ranges.as_ranges([[entry["first"], entry["last"]] for entry in left_out])
        episodes = ranges.subtract(source.episodes, holes)
        left_out += self.without_location(left_out_entry("file", None, None, c) for c in source.bad_files)
        annotations = dict(source.annotations)
        for name, found in source.annotations.items():
            if found.sentences:
                sentences, lost = _remaining(found.sentences, name, episodes, holes)
                annotations[name] = AnnotationSet(sentences, found.goals)
                left_out += lost
        return episodes, annotations, left_out

    def meaning(self, episodes: np.ndarray) -> dict[str, Any]:
        """The manifest's `meaning`, as far as the source knows it, once these episodes are stored."""
        original = self.source.meaning.get("original_episodes", len(episodes))
        return self.source.meaning | {"original_episodes": min(original, len(episodes))}

    def exclusions(self, bad_frames: LeftOut) -> list[Exclusion]:
        """The source's exclusions, within the episodes that are stored."""
        if not self.source.exclusions:
            return []
        episodes = self.outcome(bad_frames)[0]
        return moved(self.source.exclusions, episodes, episodes)

    def episode_values(self, episodes: np.ndarray) -> dict[str, list[Any]]:
        """The source's values for some of its episodes, or for pieces of them."""
        order = np.argsort(self.source.episodes[:, 0], kind="stable")
        rows = order[np.searchsorted(self.source.episodes[order, 0], episodes[:, 0], side="right") - 1]
        return {key: [values[row] for row in rows] for key, values in self.source.episode_values.items()}

    def without_location(self, left_out: Iterable[dict[str, Any]]) -> LeftOut:
        """Where the source lies must not change the stored bytes."""
        return [{**entry, "cause": entry["cause"].replace(f"{self.source.where}/", "")} for entry in left_out]


def _remaining(
    sentences: Annotations, name: str, episodes: np.ndarray, holes: np.ndarray
) -> tuple[Annotations, LeftOut]:
    """The annotations that lie in the stored episodes, and an entry for each that is lost."""
    # Plain text holds for each of its steps. An embedded sentence, as in CALVIN, describes its whole range.
    if len(holes) and not sentences.embeddings.size:
        sentences = sentences.without(holes)
    intact = ranges.covered(sentences.ranges, episodes)
    lost = []
    for row in np.flatnonzero(~intact).tolist():
        first, last = sentences.ranges[row].tolist()
        cause = f"number {row} of {name} lacks some of its frames"
        lost.append(left_out_entry("annotation", first, last, cause))
    return sentences.select(intact), lost


def faults_of(source: SourceSplit) -> list[str]:
    """All that is wrong with a split and can be known without reading its frames."""
    faults = list(source.bad_files)
    if len(source.missing):
        count = ranges.lengths(source.missing).sum()
        names = listed(source.missing_names, 1000)
        faults.append(f"{source.where}: its episodes are missing {counted(count, 'frame')}: {names}")
    for name, found in source.annotations.items():
        if found.sentences and (outside := stray_annotations(found.sentences.ranges, source.episodes)):
            faults.append(f"{source.annotation_file(name)} has annotations outside every episode: {outside}")
    return faults


def chosen_episodes(episodes: str | Iterable[int], count: int, where: str) -> np.ndarray:
    """The numbers that text such as "0,3,5-9" or a list names, sorted and each once, out of `count`."""
    spans = []
    items = episodes.split(",") if isinstance(episodes, str) else episodes
    for item in items:
        match = re.fullmatch(r"\s*(\d{1,15})\s*(?:-\s*(\d{1,15})\s*)?", str(item))
        if not match or (last := int(match[2] or match[1])) < int(match[1]):
            raise ValueError(f"episodes={episodes!r:.80} must be numbers from 0 and ranges, such as 0,3,5-9")
        if last >= count:
            raise ShardError(f"{where} has no episode {last}: it has {count:,}, counted from 0")
        spans.append([int(match[1]), last])
    if not spans:
        raise ValueError("episodes is empty: name at least one, or leave it out")
    return ranges.frame_ids(ranges.union(ranges.as_ranges(spans)))


def annotated_frames(source: SourceSplit) -> np.ndarray:
    spans = [found.sentences.ranges for found in source.annotations.values() if found.sentences]
    return ranges.union(np.concatenate([ranges.as_ranges([]), *spans]))


def make_plan(
    source: SourceSplit, fields: list[Field], profile: str, language_only: bool, first_shard: int = 0
) -> Plan:
    stored = ranges.subtract(ranges.union(source.episodes, join_adjacent=False), source.missing)
    if not len(stored):
        raise ShardError("\n".join([f"no frame of {source.where} can be converted:", *faults_of(source)]))
    if language_only:
        stored = ranges.intersect(stored, annotated_frames(source))
        if not len(stored):
            raise ShardError(f"{source.where} has no annotated frames, so --language-only would keep nothing")
    shards = deal_clips(stored, clip_length(fields), fewest_clips(fields))
    return Plan(source, fields, profile, language_only, shards, first_shard)


def deal_clips(stored: np.ndarray, clip_frames: int, fewest: int = 1) -> list[np.ndarray]:
    """Cut sorted, disjoint ranges into clips, and group neighbouring clips into shards."""
    counts = ceil_div(ranges.lengths(stored), clip_frames)
    firsts = np.repeat(stored[:, 0], counts) + ranges.counting(counts) * clip_frames
    clips = np.stack([firsts, np.minimum(firsts + clip_frames - 1, np.repeat(stored[:, 1], counts))], axis=1)
    lengths = ranges.lengths(clips)
    per_shard = max(fewest, min(lengths.sum() // (clip_frames * _ENOUGH_SHARDS), CLIPS_PER_SHARD))
    shards = (np.cumsum(lengths) - lengths) // (clip_frames * per_shard)
    return np.split(clips, np.flatnonzero(np.diff(shards)) + 1)
