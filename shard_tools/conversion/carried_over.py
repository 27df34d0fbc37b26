"""What people added to a dataset or said about it, which must outlive its rebuilding or replacement."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from playshards.shard_tools import ranges
from playshards.shard_tools.conversion.comparison import Comparison
from playshards.shard_tools.conversion.shard_builder import ShardBuilder
from playshards.shard_tools.editing.added_fields import RowsOf
from playshards.shard_tools.editing.new_episodes import default_of
from playshards.shard_tools.errors import ShardError, UndecodableFrameError, counted, listed
from playshards.shard_tools.format.annotations import AnnotationSet, read_goals, read_sentences
from playshards.shard_tools.format.exclusion_table import Exclusion, moved, read_exclusions
from playshards.shard_tools.format.manifest import MANIFEST, AnnotationEntry, Manifest
from playshards.shard_tools.format.meaning import STATED, stated_of
from playshards.shard_tools.format.split import Split
from playshards.shard_tools.format.tables import Files, stored_tables
from playshards.shard_tools.storage.destination import Destination
from playshards.shard_tools.writing.ownership import Ownership

KeptFields = dict[str, tuple[RowsOf, Any]]  # by name, what gives the values, and the default


class Additions:
    """What was added to an old dataset, as far as its successor has the same frames.

    Each method adds a sentence to `notes` on what it keeps or drops.
    """

    def __init__(self, job: ShardBuilder, old: Split, notes: list[str]) -> None:
        self._job = job
        self._old = old
        self._notes = notes
        self._comparison = Comparison(old, job.plan.source.frames, job.workers)
        self._planned = ranges.union(np.concatenate(job.plan.shards))
        self.dropped: list[str] = []  # the files of what people may have labelled by hand, to be saved

    def annotation_sets(self, files: Files) -> dict[str, AnnotationEntry]:
        kept = {}
        for name, entry in self._old.manifest.annotations.items():
            if not entry.attached:
                continue
            what = f"the annotation set {name}, which `annotate` had added"
            try:
                kept[name] = self._unchanged_set(name, entry).entry(files, attached=True)
            except ShardError as error:
                self._notes.append(f"dropped {what}: {error}")
                self.dropped += [file.name for file in (entry.sentences, entry.goals) if file]
            else:
                self._notes.append(f"kept {what}")
        return kept

    def fields(self, *, same_frames: bool = False) -> KeptFields:
        old = self._old
        kept: KeptFields = {}
        for name in old.manifest.added_fields:
            what = f"the field {name}, which `add_field` had added"
            tars = [old.manifest.shards[position] for position in old.manifest.shards_of(name)]
            try:
                if name.lower() in {field.name.lower() for field in self._job.plan.fields}:
                    raise ShardError("the source has one of that name")
                old.reader(name)
                for fault in filter(None, map(self._job.destination.fault, tars)):
                    raise ShardError(fault)
                if not (same_frames or kept):
                    self._check_common_frames()
            except ShardError as error:
                self._notes.append(f"dropped {what}: {error}")
                if old.fields[name].low_dimensional:
                    self.dropped += [tar.name for tar in tars]
                continue
            default = default_of(old.manifest, name)
            kept[name] = partial(self._rows, name, default), default
            if not (same_frames or ranges.covered(self._planned, old.clips.ranges).all()):
                what += f"; new frames have {default} in it"
            self._notes.append(f"kept {what}")
        return kept

    def _unchanged_set(self, name: str, entry: AnnotationEntry) -> AnnotationSet:
        sentences = None
        spans = ranges.as_ranges([])
        if entry.sentences:
            sentences = self._old.annotations(name)
            spans = sentences.ranges
        self._check_same(spans)
        return AnnotationSet(sentences, self._old.goals(name))

    def _check_common_frames(self) -> None:
        common = ranges.intersect(self._old.clips.ranges, self._planned)
        if not len(common):
            raise ShardError("its frames are not the same")
        self._check_same(common)

    def _check_same(self, spans: np.ndarray) -> None:
        is_shared = self._comparison.fields and ranges.covered(spans, self._planned).all()
        if not is_shared or len(self._comparison.differing(spans)):
            raise ShardError("its frames are not the same")

    def _rows(self, name: str, default: Any, ids: np.ndarray) -> np.ndarray:
        field = self._old.fields[name]
        known = ranges.covered(np.stack([ids, ids], 1), self._old.clips.ranges)
        rows = np.full((len(ids), *field.shape), default, field.dtype)
        if known.any():
            rows[known] = self._old.read(name, ids[known])
        return rows


class Succession:
    """The meaning and the exclusions of an old dataset, for the episodes that its successor has too."""

    def __init__(self, job: ShardBuilder, old: Split, new: Manifest, notes: list[str]) -> None:
        self._old = old
        self._new = new
        self._notes = notes
        self._episodes = job.plan.outcome(new.bad_frames)[0]
        self._planned = ranges.intersect(ranges.union(self._episodes), np.concatenate(job.plan.shards))
        self._fields = {field.name for field in new.fields}
        self._comparison = Comparison(old, job.plan.source.frames, job.workers)
        self.dropped: list[str] = []  # as in `Additions`

    def with_meaning(self) -> Manifest:
        """The new manifest with what the user had stated, and with each episode on its side of a holdout."""
        meaning = dict(self._new.meaning)
        with suppress(ShardError):  # the old tables may be damaged
            count = self._old.meaning.original_episodes
            if count < len(self._episodes) and np.array_equal(self._old_rows[:count], np.arange(count)):
                meaning["original_episodes"] = count
        if stated := stated_of(self._old.manifest.meaning, self._fields):
            what = f"what had been stated with --fps and the like ({listed(stated)})"
            if (self._old_rows >= 0).any():
                meaning[STATED] = stated | meaning.get(STATED, {})
                self._notes.append(f"kept {what}")
            else:
                self._notes.append(f"dropped {what}: no episode is the same")
        return replace(self._new, meaning=meaning)

    def exclusions(self) -> list[Exclusion]:
        table = self._old.manifest.exclusions
        if not table:
            return []
        try:
            exclusions = self._old.exclusions
            kept, lost = self._followed(exclusions)
        except ShardError as error:
            self._notes.append(f"dropped the exclusions: {error}")
            self.dropped.append(table.name)
            return []
        if kept:
            self._notes.append(f"kept {counted(len(kept), 'exclusion')}")
        if lost:
            described = (f"frames {row.first}-{row.last} of {row.field or 'all fields'}" for row in lost)
            self._notes.append(
                f"dropped {counted(len(lost), 'exclusion')}, since that data has changed or is gone: "
                f"{listed(described, 10)}. Run `playshards check` on the new shards."
            )
            self.dropped.append(table.name)
        return kept

    def _followed(self, exclusions: list[Exclusion]) -> tuple[list[Exclusion], list[Exclusion]]:
        """The exclusions where their frames lie now, and those whose frames the new dataset lacks."""
        lost = [row for row in exclusions if row.field not in (None, *self._fields)]
        exclusions = [row for row in exclusions if row.field in (None, *self._fields)]
        is_known = self._old_rows >= 0
        if is_known.any():
            followed = self._old.episodes[self._old_rows[is_known]]
            kept = moved(exclusions, followed, self._episodes[is_known])
        else:
            followed = ranges.as_ranges([])
            kept = []
        # An episode that was changed elsewhere may still have the excluded frames, under the same ids.
        unfollowed = ranges.subtract(self._old.clips.ranges, followed)
        for row in exclusions:
            rest = ranges.intersect(unfollowed, row.span)
            same = self._unchanged(rest)
            kept += row.over(same)
            lost += row.over(ranges.union(ranges.subtract(rest, same)))
        return kept, lost

    def _unchanged(self, spans: np.ndarray) -> np.ndarray:
        shared = ranges.union(ranges.intersect(spans, self._planned))
        if not (len(shared) and self._comparison.fields):
            return shared[:0]
        try:
            return ranges.subtract(shared, self._comparison.differing(shared))
        except UndecodableFrameError:  # which is why they were excluded
            return shared

    @cached_property
    def _old_rows(self) -> np.ndarray:
        """For each new episode, its row in the old dataset, or -1."""
        if self._comparison.fields and not (self._old.manifest.language_only or self._new.language_only):
            with suppress(ShardError):
                return self._comparison.find(self._episodes, trust_checksums=True)
            with suppress(ShardError):  # a camera does not decode, so the other fields must tell
                return self._comparison.find(self._episodes, trust_checksums=True, pictures=False)
        return np.full(len(self._episodes), -1)


def recovered_sets(destination: Destination, files: Files, notes: list[str]) -> dict[str, AnnotationEntry]:
    """The annotation tables that only a lost manifest knew of. Their names were lost with it."""
    entries = {}
    for kind in ("sentences", "goals"):
        for file in stored_tables(destination, kind):
            if file.name in {known.name for known in files}:
                continue
            if fault := destination.fault(file):
                notes.append(f"{fault}, so its annotations could not be recovered")
                continue
            if kind == "sentences":
                found = AnnotationSet(read_sentences(destination, file), None)
            else:
                found = AnnotationSet(None, read_goals(destination, file))
            name = f"recovered_{kind}_{file.crc32:08x}"
            entries[name] = found.entry(files, attached=True)
            notes.append(f"{file.name} is not from the source: kept as the set {name}")
    return entries


def recovered_exclusions(
    destination: Destination, sources: list[Exclusion], notes: list[str]
) -> list[Exclusion]:
    """Those that the source lacks, from every table: only the lost manifest knew which was the newest."""
    exclusions = set()
    for file in stored_tables(destination, "exclusions"):
        if fault := destination.fault(file):
            notes.append(f"{fault}, so its exclusions could not be recovered")
        else:
            exclusions.update(read_exclusions(destination, file))
    exclusions.difference_update(sources)
    if exclusions:
        count = counted(len(exclusions), "exclusion")
        notes.append(f"{MANIFEST} was lost: recovered {count}, perhaps with some that had been undone")
    return list(exclusions)


def set_aside(ownership: Ownership, names: list[str]) -> Iterator[str]:
    """Save files that the new dataset will replace or remove under another name. Yields a note for each."""
    destination = ownership.destination
    for name in filter(destination.exists, dict.fromkeys(names)):
        copy = f"{name}.before"
        while destination.taken([copy]):
            copy += "~"
        destination.copy(name, copy)
        ownership.adopt(name)
        yield f"{name} may hold your own work, so it was kept as {copy}"
