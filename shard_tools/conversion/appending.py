"""`convert --append`: adding to a finished split those episodes of a source that it does not hold yet."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from playshards.shard_tools import ranges
from playshards.shard_tools.conversion.comparison import Comparison
from playshards.shard_tools.conversion.plan import as_bad_frames, left_out_entry, make_plan
from playshards.shard_tools.conversion.report import SplitReport, finish, notes_on
from playshards.shard_tools.conversion.shard_builder import ShardBuilder
from playshards.shard_tools.editing.annotation_sets import joined_sets
from playshards.shard_tools.editing.new_episodes import (
    check_takes_episodes,
    extended_manifest,
    next_frame_id,
    next_shard_number,
)
from playshards.shard_tools.errors import ShardError, counted
from playshards.shard_tools.fields import Field, Frame
from playshards.shard_tools.format.annotations import AnnotationSet
from playshards.shard_tools.format.contents import Contents
from playshards.shard_tools.format.manifest import Manifest
from playshards.shard_tools.format.split import Split
from playshards.shard_tools.format.tables import Files
from playshards.shard_tools.sources.source import FrameSource, SourceSplit
from playshards.shard_tools.writing.ownership import Ownership
from playshards.shard_tools.writing.publishing import check_unchanged, publish_edit, settle


@dataclass(frozen=True)
class ShiftedFrames:
    """A source whose frames have higher ids."""

    source: FrameSource
    shift: int

    @property
    def fields(self) -> list[Field]:
        return self.source.fields

    def part(self, clips: np.ndarray) -> "ShiftedFrames":
        return ShiftedFrames(self.source.part(clips - self.shift), self.shift)

    def frames(self) -> Iterator[tuple[int, Frame | ShardError]]:
        return ((frame_id + self.shift, frame) for frame_id, frame in self.source.frames())

    def stamp(self) -> int:
        return self.source.stamp() + self.shift


class SplitAppend:
    def __init__(self, job: ShardBuilder, roles: list[str]) -> None:
        """Finds the new episodes, and writes nothing yet. `job` would convert the whole source."""
        self._ownership = Ownership(job.destination)
        split, plan, source = Split.of(job.destination), job.plan, job.plan.source
        self._notes = notes_on(source)
        self._choices = split.manifest.choices | {role: source.choices[role] for role in roles}
        check_takes_episodes(split.store, split.manifest, plan.fields, source.where)
        if (rate := source.metadata.get("fps")) and split.manifest.metadata.get("fps", rate) != rate:
            raise ShardError(f"{source.where} has {rate} frames a second, which {job.where} does not")

        comparison = Comparison(split, source.frames, job.workers, job.progress)
        bad = as_bad_frames(comparison.unreadable(np.concatenate(plan.shards))) if job.skip_bad_frames else []
        episodes, annotations, self._left_out = plan.outcome(bad)
        new = episodes[comparison.find(episodes) < 0]
        there = len(episodes) - len(new)
        self._notes.append(f"appended {counted(len(new), 'episode')}; {there:,} of the source's were there")
        self._job = job
        if len(new):
            shift = max(0, next_frame_id(split, source.scenes) - int(new.min()))
            self._notes += [f"their frame ids are {shift:,} higher than in the source"] * (shift > 0)
            addition = replace(
                source, episodes=new + shift, frames=ShiftedFrames(source.frames, shift),
                missing=ranges.as_ranges([]), bad_files=[], annotations=_within(annotations, new, shift),
                scenes=self._scenes(split, source, new, shift), episode_values=plan.episode_values(new),
            )  # fmt: skip
            plan = make_plan(addition, plan.fields, plan.profile, False, next_shard_number(self._ownership))
            self._job = replace(job, plan=plan, own=list(range(len(plan.shards))), skip_bad_frames=False)
            joined_sets(split, addition.annotations, {})  # refuses now what it would refuse at the end
            self._ownership.check_free(self._job.names_needed())
        self._has_work = bool(len(new))
        for name, content in source.side_files.items():
            if split.side_file(name) != content:
                self._notes.append(f"not carried over: {name}; the dataset keeps its own files")

    def run(self) -> SplitReport:
        job, ownership, written = self._job, self._ownership, 0
        with job.destination.locked():
            check_unchanged(ownership)
            settle(ownership)
            files: Files = {}
            manifest = ownership.manifest
            assert manifest
            if self._has_work:
                written = job.build(ownership)
                manifest = self._manifest(Split.of(job.destination), files)
            publish_edit(ownership, replace(manifest, choices=self._choices), files)
            report = SplitReport(job.where, 0, 0, written, left_out=self._left_out, notes=self._notes)
            return finish(report, Split.of(job.destination))

    def _manifest(self, split: Split, files: Files) -> Manifest:
        addition, contents, earlier = self._job.plan.source, Contents.of(split), split.manifest
        self._job.gather(contents)
        lost = list(map(_without_ids, self._left_out))
        return extended_manifest(
            split, contents, files, addition.episodes, addition.episode_values,
            annotations=joined_sets(split, addition.annotations, files), scenes=addition.scenes,
            left_out=earlier.left_out + [entry for entry in lost if entry not in earlier.left_out],
        )  # fmt: skip

    def _scenes(self, split: Split, source: SourceSplit, new: np.ndarray, shift: int) -> dict[str, Any]:
        """The dataset's scenes, widened to the new frames where one range can still describe each."""
        scenes = dict(split.scenes)
        for name, span in sorted(source.scenes.items(), key=lambda item: item[1]):
            if len(inside := ranges.intersect(new, ranges.as_ranges(span)) + shift):
                first, last = int(inside.min()), int(inside.max())
                own = scenes.get(name, [first, last])
                wider = [min(own[0], first), max(own[1], last)]
                gained = ranges.subtract(ranges.as_ranges(wider), ranges.as_ranges([own, [first, last]]))
                if len(ranges.intersect(np.concatenate([split.episodes, new + shift]), gained)):
                    self._notes.append(f"frames {first}-{last} have no scene: {name} can span one range only")
                else:
                    scenes[name] = wider
        return scenes


def _without_ids(entry: dict[str, Any]) -> dict[str, Any]:
    """What was left out of an appended source, whose frame ids the dataset need not share."""
    if entry["first"] is None:
        return entry
    what = f"{entry['kind']} {entry['first']}-{entry['last']} of an appended source"
    return left_out_entry("file", None, None, f"{what}: {entry['cause']}")


def _within(sets: Mapping[str, AnnotationSet], episodes: np.ndarray, shift: int) -> dict[str, AnnotationSet]:
    """The annotations of these episodes, with shifted frame ids."""
    chosen = dict(sets)
    for name, found in sets.items():
        if found.sentences:
            sentences = found.sentences.select(ranges.covered(found.sentences.ranges, episodes))
            chosen[name] = replace(found, sentences=replace(sentences, ranges=sentences.ranges + shift))
    return chosen
