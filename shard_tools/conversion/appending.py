"""`convert` into a split that has, or gains, episodes of several origins.

Its source's episodes may lie anywhere in it, so they are found by their content.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np

from playshards.shard_tools import ranges
from playshards.shard_tools.conversion.comparison import Comparison
from playshards.shard_tools.conversion.plan import SKIP_HINT, left_out_entry, make_plan
from playshards.shard_tools.conversion.report import SplitReport, finish, notes_on
from playshards.shard_tools.conversion.shard_builder import ShardBuilder, ShardTask
from playshards.shard_tools.editing.new_episodes import (
    EPISODE,
    TASK,
    Numbering,
    check_takes_episodes,
    counters,
    default_note,
    default_of,
    extended_manifest,
    joined_sets,
    next_frame_id,
    next_shard_number,
    renumbered,
)
from playshards.shard_tools.errors import ShardError, counted
from playshards.shard_tools.fields import Field, Frame
from playshards.shard_tools.format.annotations import DEFAULT_SET, AnnotationSet
from playshards.shard_tools.format.contents import Contents
from playshards.shard_tools.format.manifest import Manifest, checksum_of
from playshards.shard_tools.format.split import Split
from playshards.shard_tools.format.tables import Files
from playshards.shard_tools.sources.source import FrameSource, SourceSplit
from playshards.shard_tools.storage.store import StoredFile
from playshards.shard_tools.writing.ownership import Ownership
from playshards.shard_tools.writing.publishing import (
    add_side_files,
    check_unchanged,
    current_files,
    publish_edit,
    settle,
)

_APPENDS = "appends"  # in a manifest's extras: how each source was fitted, so that its shards can be rebuilt
_ROBOT = "robot"  # likewise: what appended sources said of the robot, where the dataset says nothing


@dataclass(frozen=True)
class FittedFrames:
    """A source as it is appended. All but `source` are JSON values."""

    source: FrameSource
    shift: int = 0  # added to its frame ids
    offsets: Mapping[str, int] = field(default_factory=dict)  # added to its counters
    tasks: Mapping[str, int] = field(default_factory=dict)  # for its number of a task, the dataset's
    filled: Sequence[tuple[dict[str, Any], Any]] = ()  # the added fields that it lacks, with their defaults

    @property
    def fields(self) -> list[Field]:
        return [*self.source.fields, *(Field.from_json(entry) for entry, _ in self.filled)]

    def part(self, clips: np.ndarray) -> "FittedFrames":
        return replace(self, source=self.source.part(clips - self.shift))

    def frames(self) -> Iterator[tuple[int, Frame | ShardError]]:
        filled = {f["name"]: np.full(f["shape"], default, f["dtype"]) for f, default in self.filled}
        for frame_id, frame in self.source.frames():
            if not isinstance(frame, ShardError):
                frame = renumbered(frame, self.offsets, self.tasks) | filled
            yield frame_id + self.shift, frame

    def stamp(self) -> int:
        return checksum_of([self.source.stamp(), self.fitting()])

    def fitting(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if value and key != "source"}


class SplitAppend:
    def __init__(self, job: ShardBuilder, roles: list[str], may_add: bool) -> None:
        """Repairs, and finds the new episodes, but adds nothing yet. `job` would convert the whole source."""
        self._job, self._ownership = job, Ownership(job.destination)
        split, source = Split.of(job.destination), job.plan.source
        self._report = SplitReport(job.where, 0, 0, notes=notes_on(source))
        self._choices = split.manifest.choices | {role: source.choices[role] for role in roles}
        if not job.whole:
            raise ShardError(f"{job.where} was recorded into or appended to: convert without --part")
        check_takes_episodes(split.store, split.manifest, job.plan.fields, source.where)
        self._robot = _same_robot(split, source)

        episodes, annotations, self._report.left_out = job.readable()
        comparison, rows = Comparison(split, source.frames, job.workers, job.progress), None
        with suppress(ShardError):  # a source with something to add does not wait for every shard to be read
            rows = comparison.find(episodes) if may_add else None
        if rows is None or (rows >= 0).all():
            self._repair(split)
        if rows is None:
            rows = comparison.find(episodes)
        new, notes = episodes[rows < 0], self._report.notes
        if len(new) and not may_add:
            raise ShardError(
                f"{job.where} lacks {counted(len(new), 'episode')} of {source.where}, and has others that "
                "were recorded or appended. Pass --append to add the new ones, or choose another destination."
            )
        there = f"{len(episodes) - len(new):,} of the source's were there"
        notes.append(
            f"appended {counted(len(new), 'episode')}; {there}"
            if may_add
            else f"kept its {counted(len(split.episodes) - len(episodes), 'episode')} of other origin"
        )
        unlike = [name for name, content in source.side_files.items() if split.side_file(name) != content]
        unlike += [name for name in annotations if not len(new) and name not in split.annotation_sets]
        notes += [f"not carried over: {name}; the dataset keeps its own files" for name in unlike]
        self._frames = self._plan_addition(split, new, annotations) if len(new) else None

    def run(self) -> SplitReport:
        job, ownership, files = self._job, self._ownership, Files()
        with job.destination.locked():
            check_unchanged(ownership)
            settle(ownership)
            split = Split.of(job.destination)
            manifest = self._added(split, self._frames, files) if self._frames else split.manifest
            publish_edit(ownership, replace(manifest, choices=self._choices), files)
            return finish(self._report, Split.of(job.destination))

    def _plan_addition(self, split: Split, new: np.ndarray, sets: dict[str, AnnotationSet]) -> FittedFrames:
        plan, source, notes = self._job.plan, self._job.plan.source, self._report.notes
        shift = max(0, next_frame_id(split, source.scenes) - int(new.min()))
        notes += [f"their frame ids are {shift:,} higher than in the source"] * (shift > 0)
        values, own = plan.episode_values(new), {f.name for f in plan.fields}
        offsets, tasks = _new_numbers(split, source.frames, new, _within(sets, new, 0), values)
        notes += [f"their {name} is {offset:,} higher than in the source" for name, offset in offsets.items()]
        notes += [f"their {TASK} follows the dataset's numbers for the same sentences"] * bool(tasks)
        filled = [
            (f.to_json(), default_of(split.manifest, f.name))
            for f in split.fields.values()
            if f.name not in own
        ]
        notes += [default_note(entry["name"], default) for entry, default in filled]
        if EPISODE in offsets and EPISODE in values:
            values[EPISODE] = [n + offsets[EPISODE] if type(n) is int else n for n in values[EPISODE]]
        offsets = {name: offsets[name] for name in counters(plan.fields) if name in offsets}
        frames = FittedFrames(source.frames, shift, offsets, tasks, filled)
        addition = replace(
            source, episodes=new + shift, frames=frames, missing=ranges.as_ranges([]), bad_files=[],
            annotations=_within(sets, new, shift), scenes=self._scenes(split, source, new, shift),
            episode_values=values,
        )  # fmt: skip
        plan = make_plan(
            addition, split.manifest.fields, plan.profile, False, next_shard_number(self._ownership)
        )
        self._job = replace(self._job, plan=plan, own=list(range(len(plan.shards))), skip_bad_frames=False)
        joined_sets(split, addition.annotations, {})  # refuses now what it would refuse at the end
        self._ownership.check_free(self._job.names_needed())
        return frames

    def _added(self, split: Split, frames: FittedFrames, files: Files) -> Manifest:
        addition, contents, earlier = self._job.plan.source, Contents.of(split), split.manifest
        self._report.shards_written += self._job.build(self._ownership)
        self._job.gather(contents)
        lost = [entry for entry in map(_without_ids, self._report.left_out) if entry not in earlier.left_out]
        manifest = extended_manifest(
            split, contents, files, addition.episodes, addition.episode_values, addition.annotations,
            scenes=addition.scenes, left_out=earlier.left_out + lost,
        )  # fmt: skip
        appends = [*earlier.extras.get(_APPENDS, ()), frames.fitting()]
        return replace(manifest, extras=manifest.extras | {_APPENDS: appends, _ROBOT: self._robot})

    def _repair(self, split: Split) -> None:
        """Give the damaged files that came from this source their published bytes again. Name the others."""
        job, ownership, manifest, files = self._job, self._ownership, split.manifest, Files()
        add_side_files(files, job.plan.source.side_files)
        for found in job.plan.outcome(manifest.bad_frames)[1].values():
            found.entry(files, attached=False)
        with job.destination.locked():
            check_unchanged(ownership)
            settle(ownership)
            stored = [*current_files(manifest), *manifest.shards]
            checks = job.workers.run(partial(job.destination.fault, file) for file in stored)
            faults = {stored[position]: fault for position, fault in sorted(checks) if fault}
            for file in list(faults):
                if file in files:
                    job.destination.write(file.name, files[file])
                elif (
                    file in manifest.frame_shards
                    and manifest.clips not in faults
                    and self._rebuilt(split, file)
                ):
                    self._report.shards_written += 1
                else:
                    continue
                self._report.notes.append(f"wrote {file.name}")
                del faults[file]
        if faults:
            raise ShardError(
                "\n".join(faults.values())
                + f"\nAll else is whole, but {job.plan.source.where} cannot give that "
                "back. Convert with the source that was appended, add a field again with replace=True, or "
                "restore a backup. `convert DEST NEW --skip-bad-frames` saves what can be read."
            )

    def _rebuilt(self, split: Split, file: StoredFile) -> bool:
        job, manifest, source = self._job, split.manifest, self._job.plan.source
        number, shard = next(pair for pair in enumerate(manifest.frame_shards) if pair[1] == file)
        clips, own = (
            split.clips.ranges[split.clips.shards == number],
            {f.name for f in job.plan.fields},
        )
        # Earlier releases did not record the shift. A source that they appended whole began a shard.
        starts = np.intersect1d(
            split.clips.ranges[np.diff(split.clips.shards, prepend=-1) > 0, 0], split.episodes[:, 0]
        )
        guesses = [
            {"shift": int(start - source.episodes.min())}
            for start in starts[starts <= clips[:1, 0].sum()][::-1]
        ]
        for fitting in ({}, *manifest.extras.get(_APPENDS, ()), *guesses):
            frames = FittedFrames(source.frames, **fitting)
            if ranges.covered(clips - frames.shift, source.episodes).all():
                fields = [f for f in manifest.fields if f.name in own] + frames.fields[len(own) :]
                task = ShardTask(
                    job.destination,
                    shard.name,
                    clips,
                    frames.part(clips),
                    fields,
                    manifest.profile,
                    True,
                    0,
                    False,
                )
                if task.repair(shard):
                    return True
        return False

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
                    self._report.notes.append(f"frames {first}-{last} have no scene: {name} is one range")
                else:
                    scenes[name] = wider
        return scenes


def _new_numbers(
    split: Split,
    source: FrameSource,
    new: np.ndarray,
    sets: Mapping[str, AnnotationSet],
    values: Mapping[str, list],
) -> tuple[dict[str, int], dict[str, int]]:
    """The offsets and the numbers of tasks that keep the counters of new episodes apart from the split's."""
    numbering, found = Numbering(split.fields.values(), split), sets.get(DEFAULT_SET)
    sentences = (
        dict(zip(found.sentences.ranges[:, 0].tolist(), found.sentences.texts))
        if found and found.sentences
        else {}
    )
    seen, tasks = {EPISODE: [n for n in values.get(EPISODE, ()) if type(n) is int]}, dict[int, str]()
    names = [name for name in counters(source.fields) if name in numbering.fields]
    for frame_id, frame in (
        source.part(ranges.runs(np.unique([*new[:, 0], *sentences]))).frames() if names else ()
    ):
        if isinstance(frame, ShardError):
            raise ShardError(f"{frame}\n{SKIP_HINT}")
        for name in names:
            number = np.asarray(frame[name]).item()
            if name != TASK:
                seen.setdefault(name, []).append(number)
            elif frame_id in sentences:
                tasks.setdefault(number, sentences[frame_id])
    numbers = {own: numbering.task(sentence, own) for own, sentence in sorted(tasks.items())}
    offsets = numbering.offsets({name: min(own) for name, own in seen.items() if own})
    return offsets, {str(own): number for own, number in numbers.items() if own != number}


def _same_robot(split: Split, source: SourceSplit) -> dict[str, Any]:
    """All that is known of the robot with this source, which is refused if it says otherwise."""

    def facts(metadata: Mapping[str, Any]) -> dict[str, Any]:
        names = {
            f"the columns of {name}": own
            for name, own in (metadata.get("names") or {}).items()
            if name in split.fields
        }
        found = {"the robot": metadata.get("robot_type"), "the frames a second": metadata.get("fps"), **names}
        return {what: value for what, value in found.items() if value and value != "unknown"}

    ours, theirs = split.manifest.extras.get(_ROBOT, {}) | facts(split.metadata), facts(source.metadata)
    if differences := [
        f"  {what}: {value} in the source, but {ours[what]} in the dataset"
        for what, value in theirs.items()
        if ours.get(what, value) != value
    ]:
        raise ShardError(
            "\n".join(
                [
                    f"{source.where} does not fit {split.store.where('')}:",
                    *differences,
                    "Convert it to a folder of its own.",
                ]
            )
        )
    return ours | theirs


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
