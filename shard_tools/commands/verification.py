"""`verify`: check every stored byte, and optionally every frame against the source."""

from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np

from playshards.shard_tools import ranges
from playshards.shard_tools.conversion.backends import Workers, workers
from playshards.shard_tools.conversion.comparison import Comparison
from playshards.shard_tools.conversion.plan import Plan, annotated_frames, as_bad_frames
from playshards.shard_tools.conversion.report import left_out_lines, only_in_source
from playshards.shard_tools.editing.new_episodes import APPENDED
from playshards.shard_tools.errors import ShardError, counted, listed
from playshards.shard_tools.fields import Field
from playshards.shard_tools.format.annotations import AnnotationSet
from playshards.shard_tools.format.split import Split, split_locations
from playshards.shard_tools.sources.choices import ROLES, remembered
from playshards.shard_tools.sources.source import SourceSplit
from playshards.shard_tools.sources.table import find_splits
from playshards.shard_tools.storage.destination import Destination
from playshards.shard_tools.storage.locations import Location, shown
from playshards.shard_tools.writing.publishing import current_files, growing_files, has_grown, published_fault

_WHY_THEY_DIFFER = (
    "If the source is unchanged, an earlier release may have paired steps with the wrong frames, swapped red "
    "and blue, or misread a field. Convert it again, into a new folder or with --overwrite."
)


class Faults(list[str]):
    """What `verify` found wrong, and the limits of what it checked.

    Attributes:
        gaps: Data that only one side holds, or that was changed on request. The shards are then no full copy.
        notes: Remarks on the rest, such as the source's files that are not frames.
    """

    def __init__(self) -> None:
        self.gaps: list[str] = []
        self.notes: list[str] = []


def verify(
    dest: Location,
    source: Location | None = None,
    *,
    npz_layout: str = "auto",
    jobs: int = 1,
    storage_options: Mapping[str, Any] | None = None,
    source_options: Mapping[str, Any] | None = None,
    progress: bool = False,
) -> Faults:
    """Check every file's checksum and, given the source, compare every stored frame with it.

    Args:
        dest: A split, or a folder of splits. It may be an fsspec URL.
        source: What was converted or appended.
        npz_layout: As it was given to `convert`.
        jobs: The number of processes.
        storage_options: Passed to fsspec for `dest`.
        source_options: Passed to fsspec for `source`.
        progress: Show progress bars.

    Returns:
        A list of faults, each naming its file, which is empty if all is well. Read its `gaps` before you
        delete a source: they name what the conversion was asked to leave out or to change.

    Raises:
        ShardError: The source cannot be read, or has other fields.

    Example:
        faults = verify("shards", "recordings")
        assert not faults and not faults.gaps
    """
    if jobs < 1:
        raise ValueError(f"jobs={jobs} must be at least 1")
    if source is None and npz_layout != "auto":
        raise ValueError(f"npz_layout={npz_layout!r} describes a source, but none was given")
    faults = Faults()
    splits: list[Split] = []
    locations = split_locations(dest, storage_options)
    for location in locations:
        try:
            splits.append(Split(location, storage_options=storage_options))
        except ShardError as error:
            faults.append(str(error))
    origins = []
    alone = locations == [dest]
    if source is not None and splits:
        origins = _splits_as_converted(source, splits[0], npz_layout, source_options)
    if len(splits) == len(locations):
        converted = {split.manifest.split for split in splits}
        lacking = [origin.name for origin in origins if origin.subfolder and origin.name not in converted]
        messages = [f"{shown(dest)} lacks the split {name}" for name in lacking]
        if alone:
            faults.gaps += messages
        else:
            faults += messages
    with workers("local", jobs, progress) as pool:
        for split in splits:
            folder = Destination(split.store.location, storage_options)
            is_intact = _check_files(split, folder, pool, faults)
            if source is None:
                continue
            origin = _origin_of(split, origins, alone)
            if not origin:
                faults.append(f"{shown(source)} has no split named {split.manifest.split} to compare with")
            elif not is_intact:
                faults.gaps.append(f"{folder.where('')} is damaged, so it was not compared with the source")
            else:
                _compare(SourceCheck(split, origin, pool), faults)
    return faults


def _check_files(split: Split, folder: Destination, pool: Workers, faults: Faults) -> bool:
    """Add what is wrong with a split's files to `faults`. Returns whether they are all intact."""
    damaged = _damaged_files(split, folder, pool)
    faults.extend(damaged)
    for file in growing_files(split.manifest):
        if has_grown(folder, file):
            where = folder.where(file.name)
            faults.notes.append(f"{where} ends with an episode that is not committed, which was not checked")
    return not damaged


def _origin_of(split: Split, origins: list[SourceSplit], alone: bool) -> SourceSplit | None:
    for origin in origins:
        # One split on either side match whatever they are called.
        if origin.name == split.manifest.split or (alone and not origin.subfolder):
            return origin
    return None


def _compare(check: "SourceCheck", faults: Faults) -> None:
    if differing := check.faults():
        faults.extend(differing)
        faults.notes.append(_WHY_THEY_DIFFER)
    faults.gaps += check.gaps()
    faults.notes += check.notes()


def _splits_as_converted(
    source: Location, split: Split, npz_layout: str, options: Mapping[str, Any] | None
) -> list[SourceSplit]:
    manifest = split.manifest
    fields = [field for field in manifest.fields if field.name not in manifest.added_fields]
    choices = remembered(manifest, same_source=not manifest.extras.get(APPENDED))
    choices = {name: value for name, value in choices.items() if name not in ROLES}
    choices["resized"] = [field.name for field in fields if len(field.shape) > 1]
    names = [field.name for field in fields]
    return find_splits(source, names, npz_layout=npz_layout, choices=choices, storage_options=options)


def _damaged_files(split: Split, folder: Destination, pool: Workers) -> list[str]:
    files = [*current_files(split.manifest), *split.manifest.shards]
    growing = growing_files(split.manifest)
    checks = (partial(published_fault, folder, file, growing.get(file)) for file in files)
    return list(filter(None, pool.map(f"verifying {split.manifest.split}", checks, [1] * len(files), "file")))


class SourceCheck:
    """Is all that an intact split stores equal to its source, and what is not stored? Call `faults` first."""

    def __init__(self, split: Split, source: SourceSplit, workers: Workers) -> None:
        manifest = self._manifest = split.manifest
        if manifest.language_only:
            source = source.needing(annotated_frames(source))
        self._source = source
        self._split = split
        self._where = split.store.where("")
        self._plan = Plan(source, manifest.fields, manifest.profile, manifest.language_only, [])
        self._comparison = Comparison(split, source.frames, workers)
        self._uncompared: list[str] = []
        self._ours = {f.as_given for f in manifest.fields if f.name not in manifest.added_fields}
        self._theirs = {field.as_given for field in source.frames.fields}
        if {field.name for field in self._ours} != {field.name for field in self._theirs}:
            raise ShardError(
                f"{source.where} has the fields {_named(self._theirs)}, not {_named(self._ours)}"
            )

    def faults(self) -> list[str]:
        if self._ours != self._theirs:
            ours, theirs = map(_named, (self._ours - self._theirs, self._theirs - self._ours))
            return [self._differ(f"their fields: {ours} is {theirs} in the source")]
        faults: list[str] = []
        try:
            if self._manifest.extras.get(APPENDED):
                faults += self._held_somewhere()
            else:
                faults += self._held_in_place()
        except ShardError as error:
            faults.append(str(error))
        return faults

    def gaps(self) -> list[str]:
        manifest = self._manifest
        source = self._source
        gaps = [*only_in_source(source), *left_out_lines(manifest.left_out), *self._uncompared]
        if manifest.language_only and len(rest := ranges.subtract(source.episodes, self._split.clips.ranges)):
            count = ranges.lengths(ranges.union(rest)).sum()
            gaps.append(f"only the source holds the {counted(count, 'frame')} that have no annotation")
        gaps += [
            f"only the source holds the original {field.name}: it is stored as {field.describe_codec()}"
            for field in manifest.fields
            if field.lossy
        ]
        return [f"{manifest.split}: {gap}" for gap in gaps]

    def notes(self) -> list[str]:
        manifest = self._manifest
        notes = [
            f"{name} was added later, so only its checksums were checked" for name in manifest.added_fields
        ]
        notes += [
            f"only the source holds its own {name}: `annotate` has changed that set"
            for name, found in self._source.annotations.items()
            if (entry := manifest.annotations.get(name))
            and entry.attached
            and entry.content != found.entry({}, attached=False).content
        ]
        return [f"{manifest.split}: {note}" for note in (*self._source.notes, *notes)]

    def _held_in_place(self) -> Iterator[str]:
        """For a split that is the conversion of this source, under the source's frame ids."""
        split = self._split
        source = self._source
        manifest = self._manifest
        episodes, annotations, _ = self._plan.outcome(manifest.bad_frames)
        same = {
            "the episodes": np.array_equal(episodes, split.episodes),
            "the scene ranges": source.scenes == manifest.scenes,
            **{name: split.side_file(name) == content for name, content in source.side_files.items()},
        }
        for name, found in annotations.items():
            same[name] = name in manifest.annotations and found.agrees_with(manifest.annotations[name])
        yield from (self._differ(name) for name in same if not same[name])

        present = ranges.subtract(ranges.union(source.episodes), source.missing)
        wanted = present
        if manifest.language_only:
            wanted = ranges.intersect(present, annotated_frames(source))
        lacking = ranges.subtract(wanted, split.clips.ranges)
        if len(lacking := ranges.subtract(lacking, self._comparison.unreadable(lacking))):
            yield self._lacks(counted(ranges.lengths(lacking).sum(), "frame"), lacking, "--overwrite")
        if len(absent := ranges.subtract(split.clips.ranges, present)):
            yield f"{source.where} lacks frames that {self._where} holds: {listed(ranges.described(absent))}"
        yield from self._comparison.differences(present)

    def _held_somewhere(self) -> Iterator[str]:
        """For a split that has been appended to, where the source's episodes may have other frame ids."""
        split = self._split
        comparison = self._comparison
        episodes, annotations, left_out = self._plan.outcome([])
        rows = comparison.find(episodes)
        if len(bad := comparison.unreadable(episodes[rows < 0])):
            episodes, annotations, left_out = self._plan.outcome(as_bad_frames(bad))
            rows = comparison.find(episodes)
        self._uncompared += [f"of the source, {line}" for line in left_out_lines(left_out)]
        if len(lacking := episodes[rows < 0]):
            yield self._lacks(counted(len(lacking), "episode"), lacking, "--append")
            return
        if others := len(split.episodes) - len(episodes):
            self._uncompared.append(
                f"{counted(others, 'episode')} of other origin, with only checksums checked"
            )
        order = np.argsort(episodes[:, 0])
        firsts = episodes[order, 0]
        shifts = (split.episodes[rows, 0] - episodes[:, 0])[order]
        for name, found in annotations.items():
            if not self._has(name, found, firsts, shifts):
                yield self._differ(name)
        files = [name for name, own in self._source.side_files.items() if split.side_file(name) != own]
        self._uncompared += [f"only the source holds its {name}" for name in files]

    def _has(self, name: str, found: AnnotationSet, firsts: np.ndarray, shifts: np.ndarray) -> bool:
        """Whether the split's set has each of these sentences, wherever its episode now lies."""
        entry = self._manifest.annotations.get(name)
        theirs = found.sentences
        if not entry or entry.attached or not theirs or not entry.sentences:
            return bool(entry and (entry.attached or not theirs))
        ours = self._split.annotations(name)
        moved = theirs.ranges + shifts[np.searchsorted(firsts, theirs.ranges[:, :1], side="right") - 1]
        stored, given = (
            set(zip(*spans.T.tolist(), side.texts, side.tasks, (row.tobytes() for row in side.embeddings)))
            for side, spans in ((ours, ours.ranges), (theirs, moved))
        )
        return given <= stored

    def _differ(self, what: str) -> str:
        return f"{self._where} and {self._source.where} differ in {what}"

    def _lacks(self, what: str, spans: np.ndarray, flag: str) -> str:
        return (
            f"{self._where} lacks {what} that {self._source.where} holds: frames "
            f"{listed(ranges.described(spans))}. Convert with {flag} to add them."
        )


def _named(fields: set[Field]) -> str:
    return listed(sorted(map(str, fields)))
