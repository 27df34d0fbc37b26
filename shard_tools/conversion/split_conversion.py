"""One split's conversion, from whatever state its destination is in.

    empty or unfinished   build the shards that have no receipt; publish once all have one
    finished              repair what is damaged
    other data            with `overwrite`, build beside it and then publish over it

Parts run this at the same time. That is safe because every write is atomic, any two processes that write
the same file write the same bytes, and nothing is removed before the dataset is published.
"""

from dataclasses import replace
from functools import partial

from playshards.shard_tools import ranges
from playshards.shard_tools.conversion.earlier_dataset import (
    Additions,
    KeptFields,
    OtherDataError,
    check_metadata,
    check_no_episode_is_lost,
    inspect,
    recovered_sets,
    set_aside,
)
from playshards.shard_tools.conversion.repair import with_sources_files
from playshards.shard_tools.conversion.report import SplitReport, finish, left_out_lines, notes_on
from playshards.shard_tools.conversion.shard_builder import ShardBuilder
from playshards.shard_tools.editing.added_fields import write_field
from playshards.shard_tools.editing.new_episodes import with_default
from playshards.shard_tools.errors import ShardError
from playshards.shard_tools.format.contents import Contents
from playshards.shard_tools.format.manifest import MANIFEST, AnnotationEntry, Manifest
from playshards.shard_tools.format.split import Split
from playshards.shard_tools.format.tables import Files
from playshards.shard_tools.writing.ownership import Ownership, find_manifest
from playshards.shard_tools.writing.publishing import (
    add_side_files,
    check_unchanged,
    current_files,
    publish,
    settle,
    staged,
)


class SplitConversion:
    def __init__(self, job: ShardBuilder, overwrite: bool, roles: list[str]) -> None:
        """Inspects the destination, and writes nothing yet. `roles` are those that the user has named."""
        self._chooses_anew = overwrite or bool(roles)
        self._job = job
        self._ownership = Ownership(job.destination)
        frames = sum(int(ranges.lengths(clips).sum()) for clips in job.plan.shards)
        self._report = SplitReport(job.where, frames, len(job.plan.shards), notes=notes_on(job.plan.source))
        try:
            self._damaged = inspect(job, self._ownership)
            self._replacing = False
        except OtherDataError:
            if not overwrite:
                raise
            if self._ownership.manifest:
                check_no_episode_is_lost(job, Split.of(job.destination))
            self._job = replace(job, staging=True)
            self._damaged = []
            self._replacing = True
        self._published = self._ownership.manifest
        self._to_save: list[str] = []
        if self._replacing or not self._published:
            self._check_names()

    def run(self) -> SplitReport:
        ownership = self._ownership
        report = self._report
        with self._job.destination.locked(shared=not self._replacing):
            if self._published:
                check_unchanged(ownership)
                settle(ownership)
            if self._replacing:
                manifest: Manifest | None = self._replace()
            else:
                manifest = self._repair() if self._published else self._convert()
        if not manifest:
            return report
        report.left_out = manifest.left_out
        return finish(report, Split.of(self._job.destination))

    def _check_names(self) -> None:
        """Refuse now, and not after hours of work, if a file of somebody else's is in the way."""
        ownership = self._ownership
        side_files = add_side_files({}, self._job.plan.source.side_files)
        if ownership.record_is_lost:
            present = ownership.destination.taken(file.name for file in side_files) - ownership.names
            for file in (file for file in side_files if file.name in present):
                if not ownership.destination.fault(file):
                    ownership.adopt(file.name)
                elif self._replacing:
                    self._to_save.append(file.name)
        names = {MANIFEST, *self._job.names_needed(), *(file.name for file in side_files)}
        ownership.check_free(names - set(self._to_save))

    def _convert(self) -> Manifest | None:
        job = self._job
        ownership = self._ownership
        try:
            files: Files = {}
            if (manifest := self._build(files, {}, {})) and not find_manifest(job.destination):
                recovered = recovered_sets(ownership, files, self._report.notes)
                return self._publish(replace(manifest, annotations=manifest.annotations | recovered), files)
        except ShardError:
            # Whichever job publishes clears the work folder, perhaps from under this one.
            if not find_manifest(job.destination):
                raise
        if manifest := find_manifest(job.destination):
            check_metadata(job, manifest)
            ownership.release()
        return manifest

    def _replace(self) -> Manifest:
        job = self._job
        notes = self._report.notes
        files = Files()
        additions = Additions(job, Split.of(job.destination), notes) if self._published else None
        sets, fields = (additions.annotation_sets(files), additions.fields()) if additions else ({}, {})
        manifest = self._build(files, sets, fields, state="half replaced")
        self._to_save += additions.dropped if additions else []
        assert manifest  # there are no other parts
        notes += set_aside(self._ownership, self._to_save)
        return self._publish(manifest, files)

    def _repair(self) -> Manifest:
        job = self._job
        report = self._report
        published = self._ownership.manifest
        files = Files()
        assert published
        shards = published.frame_shards
        repairs = job.each("repairing", self._damaged, lambda n: partial(job.task(n).repair, shards[n]))
        report.shards_written = sum(repairs)
        if faults := list(filter(None, map(job.destination.fault, set(published.shards) - set(shards)))):
            raise ShardError(f"{min(faults)}. No source has it: call add_field(..., replace=True) again.")
        manifest = with_sources_files(job, published, files, report.notes)
        damaged = [file for file in current_files(manifest) if job.destination.fault(file)]
        if report.shards_written < len(self._damaged) or not files.keys() >= set(damaged):
            if not job.whole:
                raise ShardError(f"{job.where} needs its index rebuilt: convert once without --part")
            report.notes.append("rebuilt the index")
            self._job = replace(job, staging=True)
            rebuilt = self._build(files, manifest.annotations, {})
            assert rebuilt
            if rebuilt.shards != shards or not files.keys() >= set(damaged):
                fields = Additions(job, Split.of(job.destination), report.notes).fields(same_frames=True)
                manifest = (fields and self._build(files, manifest.annotations, fields)) or rebuilt
        report.notes += [f"wrote {file.name}" for file in damaged if file in files]
        choices = job.plan.source.choices if self._chooses_anew else published.choices
        return self._publish(replace(manifest, choices=choices), files)

    def _build(
        self, files: Files, kept: dict[str, AnnotationEntry], fields: KeptFields, **remarks: str
    ) -> Manifest | None:
        """The manifest of the whole conversion, with its small files. None while other parts are at work."""
        job = self._job
        plan = self._job.plan
        source = self._job.plan.source
        self._report.shards_written += job.build(self._ownership, **remarks)
        contents = Contents(plan.fields)
        if not (gathered := job.gather(contents)):
            return None
        clips, bad = gathered
        episodes, annotations, left_out = plan.outcome(bad)
        if not any(map(len, clips)):
            causes = "\n".join(left_out_lines(left_out))
            raise ShardError(f"no frame of {source.where} could be converted:\n{causes}")
        entries = {name: annotations[name].entry(files, attached=False) for name in annotations.keys() - kept}
        manifest = contents.manifest(
            files,
            episodes,
            plan.episode_values(episodes),
            metadata=source.metadata,
            choices=source.choices,
            split=source.name,
            profile=plan.profile,
            language_only=plan.language_only,
            scenes=source.scenes,
            annotations=entries | kept,
            side_files=add_side_files(files, source.side_files),
            left_out=left_out,
        )
        for name, (rows, default) in fields.items():
            field, records = write_field(self._ownership, manifest, clips, name, rows, job.workers.progress)
            manifest = with_default(contents.with_field(manifest, files, field, records), name, default)
        return manifest

    def _publish(self, manifest: Manifest, files: Files) -> Manifest:
        ownership = self._ownership
        if self._replacing and self._published:  # the old dataset needs its side files until the swap
            clashing = {file.name for file in set(self._published.side_files) - set(manifest.side_files)}
            moved = {f: replace(f, name=staged(f.name)) for f in manifest.side_files if f.name in clashing}
            manifest = replace(manifest, side_files=[moved.get(file, file) for file in manifest.side_files])
            files = {moved.get(file, file): content for file, content in files.items()}
        publish(ownership, manifest, files)
        settle(ownership)
        assert ownership.manifest
        return ownership.manifest
