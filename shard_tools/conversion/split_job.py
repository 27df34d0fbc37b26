"""One split's conversion, from whatever state its destination is in.

    empty or unfinished   build the shards that have no receipt; publish once all have one
    finished              repair what is damaged

Parts run this at the same time without locks. That is safe because every write is atomic, and any two
processes that write the same file write the same bytes.
"""

import json
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from playshards.shard_tools.conversion.assignment import Assignment
from playshards.shard_tools.conversion.backends import Workers
from playshards.shard_tools.conversion.inspection import Findings, OtherDataError, find_manifest, inspect
from playshards.shard_tools.conversion.publishing import Contents, add_episodes, add_side_files, publish
from playshards.shard_tools.conversion.shard_task import BadFrames
from playshards.shard_tools.errors import ShardError
from playshards.shard_tools.format.annotations import AnnotationSet, read_goals, read_sentences
from playshards.shard_tools.format.calvin_names import HYDRA_FOLDER, STATISTICS_FILE
from playshards.shard_tools.format.manifest import (
    MANIFEST,
    PLAN_FILE,
    SHARD_NAME,
    WORK_FOLDER,
    AnnotationEntry,
    Manifest,
    shard_name,
)
from playshards.shard_tools.format.tables import TABLES, Files, stored_tables


@dataclass
class SplitReport:
    """What a conversion did to one split."""

    destination: str
    frames: int
    shards: int
    shards_written: int = 0
    finished: bool = False
    stored_bytes: int = 0
    left_out: list[dict[str, Any]] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


class SplitJob:
    def __init__(self, job: Assignment, workers: Workers, overwrite: bool) -> None:
        """Inspects the destination, and writes nothing yet."""
        self._job, self._workers, self._plan, self._destination = job, workers, job.plan, job.destination
        shards = range(len(job.plan.shards))
        self._report = SplitReport(job.where, job.frames(shards), len(shards), notes=[*job.plan.source.notes])
        try:
            self._found, self._replacing = inspect(job, workers), False
        except OtherDataError:
            if not overwrite:
                raise
            self._found, self._replacing = Findings(), True

    def run(self) -> SplitReport:
        job, destination, report = self._job, self._destination, self._report
        published = self._found.published
        if self._replacing:
            self._clear()
        own_names = {shard_name(number) for number in job.own}
        destination.remove_drafts(lambda name: job.whole or name.removesuffix(".receipt") in own_names)
        if manifest := (published and self._repair(published)) or self._convert(published):
            if destination.names(WORK_FOLDER) or not published:
                destination.remove_drafts()
            destination.remove_folder(WORK_FOLDER)
            report.finished, report.left_out = True, manifest.left_out
            report.stored_bytes = manifest.stored_bytes
        return report

    def _clear(self) -> None:
        destination = self._destination
        # A plan that matches no other goes in first, so that the same command clears again after a kill.
        destination.write(PLAN_FILE, json.dumps({"state": "half removed"}).encode())
        destination.remove(MANIFEST)
        for folder in (TABLES, HYDRA_FOLDER):
            destination.remove_folder(folder)
        receipts = [f"{WORK_FOLDER}/{n}" for n in destination.names(WORK_FOLDER) if n.endswith(".receipt")]
        for name in (STATISTICS_FILE, *filter(SHARD_NAME.fullmatch, destination.names()), *receipts):
            destination.remove(name)

    def _repair(self, published: Manifest) -> Manifest | None:
        """Rewrite just the damaged files and add new annotation sets. None if the index needs rebuilding."""
        job, destination, notes = self._job, self._destination, self._report.notes

        def repair(number: int) -> Callable[[], bool]:
            return partial(job.task(number).repair, published.shards[number])

        restored = [same for _, same in job.each(self._workers, "repairing", self._found.damaged, repair)]
        self._report.shards_written += sum(restored)
        episodes, annotations, _ = self._plan.outcome(published.bad_frames)
        files: Files = {}
        add_episodes(files, episodes)
        add_side_files(files, self._plan.source.side_files)
        entries = dict(published.annotations)
        for name, entry in published.annotations.items():
            if any(destination.fault(file) for file in filter(None, (entry.sentences, entry.goals))):
                if entry.attached or name not in annotations:
                    raise ShardError(
                        f"{job.where}: the annotation set {name} is damaged, and is not the source's. "
                        "Restore it with `playshards annotate --replace`, then convert again."
                    )
                del entries[name]
        for name in sorted(annotations.keys() - entries.keys()):
            entries[name] = annotations[name].entry(files, attached=False)
            notes.append(f"wrote the annotation set {name}")
        manifest = replace(published, annotations=entries)
        damaged = [file for file in manifest.small_files() if destination.fault(file)]
        if all(restored) and all(file in files for file in damaged):
            publish(destination, manifest, {file: files[file] for file in damaged}, replacing=published)
            notes += [f"wrote {file.name}" for file in damaged]
            return manifest
        if not job.whole:
            raise ShardError(f"{job.where} needs its index rebuilt: convert once without --part")
        notes.append("rebuilt the index")
        return None

    def _convert(self, published: Manifest | None) -> Manifest | None:
        job = self._job
        try:
            self._destination.write(PLAN_FILE, json.dumps(self._plan.identity).encode())
            done = job.each(self._workers, "converting", job.own, lambda number: job.task(number).convert)
            self._report.shards_written += sum(written for _, written in done)
            manifest = self._publish(published)
        except ShardError:
            # The part that publishes clears the work folder, perhaps from under this one.
            if job.whole or not (manifest := find_manifest(self._destination)):
                raise
        if not manifest and job.whole:
            raise ShardError(
                f"{self._plan.source.where} or the shards changed meanwhile. Run the same command again."
            )
        return manifest or find_manifest(self._destination)

    def _publish(self, published: Manifest | None) -> Manifest | None:
        plan, source = self._plan, self._plan.source
        receipts = {f"{shard_name(number)}.receipt" for number in range(len(plan.shards))}
        if not receipts <= set(self._destination.names(WORK_FOLDER)):
            return None
        contents = Contents(source.frames.fields)
        bad: BadFrames = []
        for number in range(len(plan.shards)):
            if not (receipt := self._job.task(number).receipt()):
                return None
            contents.add(receipt.record)
            bad += [{**frames, "cause": plan.relative(frames["cause"])} for frames in receipt.bad_frames]
        episodes, annotations, left_out = plan.outcome(bad)
        files: Files = {}
        earlier = published.annotations if published else {}
        entries = {
            name: entry for name, entry in earlier.items() if entry.attached or name not in annotations
        }
        for name in sorted(annotations.keys() - entries.keys()):
            entries[name] = annotations[name].entry(files, attached=False)
        if not published:
            entries |= self._recovered_sets(files)
        manifest = contents.manifest(
            files,
            episodes,
            split=source.name,
            profile=plan.profile,
            language_only=plan.language_only,
            scenes=source.scenes,
            annotations=entries,
            side_files=add_side_files(files, source.side_files),
            left_out=left_out,
        )
        publish(self._destination, manifest, files, replacing=published)
        return manifest

    def _recovered_sets(self, files: Files) -> dict[str, AnnotationEntry]:
        """The annotation tables that only a lost manifest knew of. Their names were lost with it."""
        entries, destination = {}, self._destination
        for kind in ("sentences", "goals"):
            for file in stored_tables(destination, kind):
                if file.name in {known.name for known in files}:
                    continue
                if fault := destination.fault(file):
                    self._report.notes.append(f"{fault}, so its annotations could not be recovered")
                    continue
                found = AnnotationSet(
                    read_sentences(destination, file) if kind == "sentences" else None,
                    read_goals(destination, file) if kind == "goals" else None,
                )
                name = f"recovered_{kind}_{file.crc32:08x}"
                entries[name] = found.entry(files, attached=True)
                self._report.notes.append(f"{file.name} is not from the source: kept as the set {name}")
        return entries
