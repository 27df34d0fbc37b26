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
from playshards.shard_tools.conversion.carried_over import (
    Additions,
    KeptFields,
    Succession,
    recovered_exclusions,
    recovered_sets,
    set_aside,
)
from playshards.shard_tools.conversion.earlier_dataset import (
    OtherDataError,
    check_metadata,
    check_no_episode_is_lost,
    inspect,
)
from playshards.shard_tools.conversion.repair import with_sources_files
from playshards.shard_tools.conversion.report import SplitReport, finish, left_out_lines, notes_on
from playshards.shard_tools.conversion.shard_builder import ShardBuilder
from playshards.shard_tools.editing.added_fields import write_field
from playshards.shard_tools.editing.new_episodes import with_default
from playshards.shard_tools.errors import ShardError
from playshards.shard_tools.format.contents import Contents
from playshards.shard_tools.format.exclusion_table import Exclusion, add_exclusions
from playshards.shard_tools.format.field_roles import chosen_fields
from playshards.shard_tools.format.manifest import MANIFEST, AnnotationEntry, Manifest
from playshards.shard_tools.format.meaning import check_ranges_are_clear
from playshards.shard_tools.format.split import Split
from playshards.shard_tools.format.statement import NOTHING_STATED, Statement
from playshards.shard_tools.format.tables import Files, stored_tables
from playshards.shard_tools.storage.store import StoredFile
from playshards.shard_tools.writing.ownership import Ownership, find_manifest
from playshards.shard_tools.writing.publishing import (
    add_side_files,
    check_unchanged,
    current_files,
    publish,
    publish_edit,
    settle,
    staged,
)


class SplitConversion:
    def __init__(
        self, job: ShardBuilder, overwrite: bool, roles: list[str], statement: Statement = NOTHING_STATED
    ) -> None:
        """Inspects the destination, and writes nothing yet. `roles` are those that the user has named."""
        plan = job.plan
        space = chosen_fields(plan.fields, plan.source.choices, plan.source.metadata)
        statement.check_fits(plan.fields, space, plan.source.where)
        self._statement = statement
        self._chooses_anew = overwrite or bool(roles)
        self._job = job
        self._ownership = Ownership(job.destination)
        frames = sum(int(ranges.lengths(clips).sum()) for clips in plan.shards)
        self._report = SplitReport(job.where, frames, len(plan.shards), notes=notes_on(plan.source))
        self._damaged: list[int] = []
        self._replacing = False
        try:
            self._damaged = inspect(job, self._ownership)
        except OtherDataError:
            if not overwrite:
                raise
            if self._ownership.manifest:
                check_no_episode_is_lost(job, Split.of(job.destination))
            self._job = replace(job, staging=True)
            self._replacing = True
        self._published = self._ownership.manifest
        self._to_save: list[str] = []
        if self._replacing or not self._published:
            self._check_names()

    def run(self) -> SplitReport:
        ownership = self._ownership
        with self._job.destination.locked(shared=not self._replacing):
            if self._published:
                check_unchanged(ownership)
                settle(ownership)
            if self._replacing:
                self._replace()
            elif ownership.manifest and self._published:
                self._repair(ownership.manifest)
            elif not self._convert():
                return self._report
        split = Split.of(self._job.destination)
        self._report.left_out = split.manifest.left_out
        return finish(self._report, split)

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

    def _convert(self) -> bool:
        """Returns whether the split is published, which it is not while other parts are at work."""
        job = self._job
        notes = self._report.notes
        try:
            files: Files = {}
            manifest = self._build(files, {}, {})
            if manifest and not find_manifest(job.destination):
                sets = manifest.annotations | recovered_sets(job.destination, files, notes)
                exclusions = recovered_exclusions(
                    job.destination, job.plan.exclusions(manifest.bad_frames), notes
                )
                self._publish_new(replace(manifest, annotations=sets), exclusions, files)
                return True
        except ShardError:
            # Whichever job publishes clears the work folder, perhaps from under this one.
            if not find_manifest(job.destination):
                raise
        published = find_manifest(job.destination)
        if published:
            check_metadata(job, published)
            self._ownership.release()
        return published is not None

    def _replace(self) -> None:
        job = self._job
        notes = self._report.notes
        files: Files = {}
        if not self._published:
            manifest = self._build(files, {}, {}, state="half replaced")
            assert manifest  # there are no other parts
            self._to_save += [file.name for file in stored_tables(job.destination, "exclusions")]
            self._publish_new(manifest, [], files)
            return
        old = Split.of(job.destination)
        additions = Additions(job, old, notes)
        manifest = self._build(
            files, additions.annotation_sets(files), additions.fields(), state="half replaced"
        )
        assert manifest
        succession = Succession(job, old, manifest, notes)
        exclusions = succession.exclusions()
        self._to_save += additions.dropped + succession.dropped
        self._publish_new(succession.with_meaning(), exclusions, files)

    def _repair(self, published: Manifest) -> None:
        job = self._job
        report = self._report
        files: Files = {}
        shards = published.frame_shards
        repairs = job.each("repairing", self._damaged, lambda n: partial(job.task(n).repair, shards[n]))
        report.shards_written = sum(repairs)
        added_tars = set(published.shards) - set(shards)
        if faults := list(filter(None, map(job.destination.fault, added_tars))):
            raise ShardError(f"{min(faults)}. No source has it: call add_field(..., replace=True) again.")
        manifest = with_sources_files(job, published, files, report.notes)
        damaged = {file for file in current_files(manifest) if job.destination.fault(file)}
        rebuilds = report.shards_written < len(self._damaged) or not damaged <= files.keys()
        if rebuilds:
            manifest = self._with_new_index(manifest, damaged, files)
        report.notes += sorted(f"wrote {file.name}" for file in damaged if file in files)
        if self._chooses_anew:
            manifest = replace(manifest, choices=job.plan.source.choices)
        manifest = self._statement.applied(manifest, job.where)
        if rebuilds:  # what it supersedes is damaged, and of no use to open readers
            publish(self._ownership, manifest, files)
            settle(self._ownership)
        else:
            publish_edit(self._ownership, manifest, files)

    def _with_new_index(self, manifest: Manifest, damaged: set[StoredFile], files: Files) -> Manifest:
        """For a damaged table, or a shard that does not come out byte for byte as before."""
        job = self._job
        if not job.whole:
            raise ShardError(f"{job.where} needs its index rebuilt: convert once without --part")
        self._report.notes.append("rebuilt the index")
        self._job = replace(job, staging=True)
        rebuilt = self._build(files, manifest.annotations, {})
        assert rebuilt
        if rebuilt.shards == manifest.frame_shards and damaged <= files.keys():
            return manifest
        additions = Additions(job, Split.of(job.destination), self._report.notes)
        if fields := additions.fields(same_frames=True):
            rebuilt = self._build(files, manifest.annotations, fields)
            assert rebuilt
        meaning = rebuilt.meaning | manifest.meaning
        return replace(rebuilt, choices=manifest.choices, meaning=meaning, exclusions=manifest.exclusions)

    def _build(
        self, files: Files, kept: dict[str, AnnotationEntry], fields: KeptFields, **remarks: str
    ) -> Manifest | None:
        """The manifest of the whole conversion, with its small files. None while other parts are at work."""
        job = self._job
        plan = job.plan
        source = plan.source
        self._report.shards_written += job.build(self._ownership, **remarks)
        contents = Contents(plan.fields)
        gathered = job.gather(contents)
        if not gathered:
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
            meaning=plan.meaning(episodes),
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

    def _publish_new(self, manifest: Manifest, exclusions: list[Exclusion], files: Files) -> None:
        """Publish a manifest that `_build` gave, with these exclusions beside the source's."""
        job = self._job
        manifest = self._statement.applied(manifest, job.where)
        check_ranges_are_clear(manifest, job.plan.source.where)
        exclusions = exclusions + job.plan.exclusions(manifest.bad_frames)
        manifest = replace(manifest, exclusions=add_exclusions(files, exclusions))
        self._report.notes += set_aside(self._ownership, self._to_save)
        if self._published:  # the old dataset needs its side files until the swap
            clashing = {file.name for file in set(self._published.side_files) - set(manifest.side_files)}
            moved = {f: replace(f, name=staged(f.name)) for f in manifest.side_files if f.name in clashing}
            manifest = replace(manifest, side_files=[moved.get(file, file) for file in manifest.side_files])
            files = {moved.get(file, file): content for file, content in files.items()}
        publish(self._ownership, manifest, files)
        settle(self._ownership)
