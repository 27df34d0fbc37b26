"""`convert` into a split that has, or gains, episodes of several origins.

Its source's episodes may lie anywhere in it, so they are found by their content.
"""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from playshards.shard_tools import ranges
from playshards.shard_tools.conversion.comparison import SEALS, Comparison
from playshards.shard_tools.conversion.plan import SKIP_HINT, left_out_entry, make_plan
from playshards.shard_tools.conversion.repair import repair_in_place
from playshards.shard_tools.conversion.report import SplitReport, finish, notes_on
from playshards.shard_tools.conversion.shard_builder import ShardBuilder
from playshards.shard_tools.editing.new_episodes import (
    APPENDS,
    EPISODE,
    TASK,
    FittedFrames,
    Numbering,
    check_takes_episodes,
    counters,
    default_note,
    default_of,
    extended_manifest,
    joined_sets,
    next_frame_id,
    next_shard_number,
)
from playshards.shard_tools.errors import ShardError, counted
from playshards.shard_tools.format.annotations import DEFAULT_SET, AnnotationSet
from playshards.shard_tools.format.contents import Contents
from playshards.shard_tools.format.exclusion_table import add_exclusions, moved
from playshards.shard_tools.format.manifest import Manifest
from playshards.shard_tools.format.meaning import (
    ACTION_KINDS,
    STATED,
    check_ranges_are_clear,
    check_same_scale,
    declared_action_kinds,
)
from playshards.shard_tools.format.split import Split
from playshards.shard_tools.format.statement import Statement
from playshards.shard_tools.format.tables import Files
from playshards.shard_tools.sources.source import SourceFrames, SourceSplit
from playshards.shard_tools.writing.ownership import Ownership
from playshards.shard_tools.writing.publishing import check_unchanged, publish_edit, settle

_ROBOT = "robot"  # in a manifest's extras: what the appended sources said of the robot


class SplitAppend:
    def __init__(self, job: ShardBuilder, roles: list[str], may_add: bool, statement: Statement) -> None:
        """Repairs, and finds the new episodes, but adds nothing yet. `job` would convert the whole source."""
        split = Split.of(job.destination)
        source = job.plan.source
        self._job = job
        self._statement = statement
        self._ownership = Ownership(job.destination)
        self._report = SplitReport(job.where, 0, 0, notes=notes_on(source))
        self._choices = split.manifest.choices | {role: source.choices[role] for role in roles}
        if not job.whole:
            raise ShardError(f"{job.where} was recorded into or appended to: convert without --part")
        check_takes_episodes(split.store, split.manifest, job.plan.fields, source.where)
        statement.applied(replace(split.manifest, choices=self._choices), job.where)  # refuses now if at all
        self._robot = _same_robot(split, source)

        self._comparison = Comparison(split, source.frames, job.workers)
        episodes, annotations, self._report.left_out = job.readable()
        rows = self._find_and_repair(split, episodes, may_add)
        new = episodes[rows < 0]
        if len(new) and not may_add:
            raise ShardError(
                f"{job.where} lacks {counted(len(new), 'episode')} of {source.where}, and has others that "
                "were recorded or appended. Pass --append to add the new ones, or choose another destination."
            )
        notes = self._report.notes
        if may_add:
            there = len(episodes) - len(new)
            notes.append(f"appended {counted(len(new), 'episode')}; {there:,} of the source's were there")
        unlike = [name for name, content in source.side_files.items() if split.side_file(name) != content]
        if not len(new):
            unlike += [name for name in annotations if name not in split.annotation_sets]
        notes += [f"not carried over: {name}; the dataset keeps its own files" for name in unlike]

        places = split.episodes[rows]
        self._frames = None
        if len(new):
            statement.check_agrees(split)
            self._frames = self._plan_addition(split, new, annotations)
            places[rows < 0] = new + self._frames.shift
        self._exclusions = moved(source.exclusions, episodes, places)

    def run(self) -> SplitReport:
        job = self._job
        files: Files = {}
        with job.destination.locked():
            check_unchanged(self._ownership)
            settle(self._ownership)
            split = Split.of(job.destination)
            manifest = split.manifest
            if self._frames:
                manifest = self._added(split, self._frames, files)
            manifest = self._statement.applied(replace(manifest, choices=self._choices), job.where)
            if self._frames:
                check_ranges_are_clear(manifest, job.where)
            if self._exclusions:
                table = add_exclusions(files, split.exclusions + self._exclusions)
                manifest = replace(manifest, exclusions=table)
            publish_edit(self._ownership, manifest, files)
            return finish(self._report, Split.of(job.destination))

    def _find_and_repair(self, split: Split, episodes: np.ndarray, may_add: bool) -> np.ndarray:
        """For each of the source's episodes its row in the split, or -1."""
        job = self._job
        comparison = self._comparison
        rows = None
        if may_add:
            with suppress(ShardError):  # a damaged shard is repaired below
                rows = comparison.find(episodes, trust_checksums=True)
        if rows is not None and (rows < 0).any():
            return rows  # a source with something to add does not wait for every shard to be read
        repair_in_place(job, self._ownership, split, self._report)
        if rows is None:
            rows = comparison.find(episodes, trust_checksums=True)
        return rows

    def _plan_addition(self, split: Split, new: np.ndarray, sets: dict[str, AnnotationSet]) -> FittedFrames:
        """Narrow the job to the new episodes. Returns their frames, as they will be stored."""
        plan = self._job.plan
        source = plan.source
        shift = max(0, next_frame_id(split, source.scenes) - int(new.min()))
        values = plan.episode_values(new)
        offsets, tasks = _new_numbers(split, source.frames, new, sets, values)
        given = {field.name for field in plan.fields}
        lacking = [field for field in split.fields.values() if field.name not in given]
        filled = [(field.to_json(), default_of(split.manifest, field.name)) for field in lacking]
        self._report.notes += _notes_on(FittedFrames(source.frames, shift, offsets, tasks, filled))
        if EPISODE in offsets and EPISODE in values:
            values[EPISODE] = [n + offsets[EPISODE] if type(n) is int else n for n in values[EPISODE]]
        offsets = {name: offsets[name] for name in counters(plan.fields) if name in offsets}
        frames = FittedFrames(source.frames, shift, offsets, tasks, filled)
        addition = replace(
            source,
            episodes=new + shift,
            frames=frames,
            missing=ranges.as_ranges([]),
            bad_files=[],
            annotations=_within(sets, new, shift),
            scenes=self._scenes(split, source, new, shift),
            episode_values=values,
        )
        first_shard = next_shard_number(self._ownership)
        plan = make_plan(addition, split.manifest.fields, plan.profile, False, first_shard)
        self._job = replace(self._job, plan=plan, own=list(range(len(plan.shards))), skip_bad_frames=False)
        joined_sets(split, addition.annotations, {})  # refuses now what it would refuse at the end
        self._ownership.check_free(self._job.names_needed())
        return frames

    def _added(self, split: Split, frames: FittedFrames, files: Files) -> Manifest:
        addition = self._job.plan.source
        contents = Contents.of(split)
        earlier = split.manifest
        self._report.shards_written += self._job.build(self._ownership)
        self._job.gather(contents)
        check_same_scale(earlier, contents.added_scales, self._job.where)
        lost = [entry for entry in map(_without_ids, self._report.left_out) if entry not in earlier.left_out]
        manifest = extended_manifest(
            split,
            contents,
            files,
            addition.episodes,
            addition.episode_values,
            addition.annotations,
            scenes=addition.scenes,
            left_out=earlier.left_out + lost,
        )
        appends = [*earlier.extras.get(APPENDS, ()), frames.fitting()]
        extras = {APPENDS: appends, _ROBOT: self._robot, SEALS: self._comparison.seals}
        return replace(manifest, extras=manifest.extras | extras)

    def _scenes(self, split: Split, source: SourceSplit, new: np.ndarray, shift: int) -> dict[str, Any]:
        """The dataset's scenes, widened to the new frames where one range can still describe each."""
        scenes = dict(split.scenes)
        for name, span in sorted(source.scenes.items(), key=lambda item: item[1]):
            if len(inside := ranges.intersect(new, ranges.as_ranges(span)) + shift):
                first = int(inside.min())
                last = int(inside.max())
                own = scenes.get(name, [first, last])
                wider = [min(own[0], first), max(own[1], last)]
                gained = ranges.subtract(ranges.as_ranges(wider), ranges.as_ranges([own, [first, last]]))
                if len(ranges.intersect(np.concatenate([split.episodes, new + shift]), gained)):
                    self._report.notes.append(f"frames {first}-{last} have no scene: {name} is one range")
                else:
                    scenes[name] = wider
        return scenes


def _notes_on(frames: FittedFrames) -> list[str]:
    """How the new episodes are changed to fit the dataset."""
    notes = []
    if frames.shift:
        notes.append(f"their frame ids are {frames.shift:,} higher than in the source")
    for name, offset in frames.offsets.items():
        notes.append(f"their {name} is {offset:,} higher than in the source")
    if frames.tasks:
        notes.append(f"their {TASK} follows the dataset's numbers for the same sentences")
    return notes + [default_note(entry["name"], default) for entry, default in frames.filled]


def _new_numbers(
    split: Split,
    source: SourceFrames,
    new: np.ndarray,
    sets: dict[str, AnnotationSet],
    values: dict[str, list],
) -> tuple[dict[str, int], dict[str, int]]:
    """The offsets and the numbers of tasks that keep the counters of new episodes apart from the split's."""
    numbering = Numbering(split.fields.values(), split)
    sentences = {}  # by the id of their first frame
    found = _within(sets, new, 0).get(DEFAULT_SET)
    if found and found.sentences:
        sentences = dict(zip(found.sentences.ranges[:, 0].tolist(), found.sentences.texts))
    seen = {EPISODE: [n for n in values.get(EPISODE, ()) if type(n) is int]}
    tasks: dict[int, str] = {}
    names = counters(source.fields)
    firsts = ranges.runs(np.unique([*new[:, 0], *sentences]))
    frames = source.part(firsts).frames() if names else ()
    for frame_id, frame in frames:
        if isinstance(frame, ShardError):
            raise ShardError(f"{frame}\n{SKIP_HINT}")
        for name in names:
            seen.setdefault(name, []).append(np.asarray(frame[name]).item())
        if TASK in names and frame_id in sentences:
            tasks.setdefault(seen[TASK][-1], sentences[frame_id])
    numbers = {own: numbering.task(sentence, own) for own, sentence in sorted(tasks.items())}
    offsets = numbering.offsets({name: min(own) for name, own in seen.items() if own and name != TASK})
    return offsets, {str(own): number for own, number in numbers.items() if own != number}


def _same_robot(split: Split, source: SourceSplit) -> dict[str, Any]:
    """All that is known of the robot with this source, which is refused if it says otherwise."""

    def facts(metadata: Mapping[str, Any], meaning: Mapping[str, Any]) -> dict[str, Any]:
        stated = meaning.get(STATED, {})
        found = {"the robot": metadata.get("robot_type")}
        found["frames a second"] = stated.get("fps") or metadata.get("fps")
        kinds = declared_action_kinds(metadata) | stated.get("relative_actions", {})
        for name in split.fields:
            found[f"the columns of {name}"] = (metadata.get("names") or {}).get(name)
            found[f"the values of {name}"] = ACTION_KINDS[kinds.get(name)]
        return {what: value for what, value in found.items() if value and value != "unknown"}

    ours = split.manifest.extras.get(_ROBOT, {}) | facts(split.metadata, split.manifest.meaning)
    theirs = facts(source.metadata, source.meaning)
    # What the user has corrected in the dataset, its own source still gets wrong.
    uncorrected = facts(split.metadata, {})
    theirs = {what: value for what, value in theirs.items() if value != uncorrected.get(what)}
    if unlike := [what for what in theirs if what in ours and ours[what] != theirs[what]]:
        lines = (
            f"  {what}: {theirs[what]} in the source, but {ours[what]} in the dataset" for what in unlike
        )
        raise ShardError("\n".join([f"{source.where} does not fit {split.store.where('')}:", *lines]))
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
