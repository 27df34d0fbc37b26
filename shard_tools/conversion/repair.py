"""Giving damaged files their published bytes again, from a source."""

from dataclasses import replace
from functools import partial

import numpy as np

from playshards.shard_tools import ranges
from playshards.shard_tools.conversion.report import SplitReport
from playshards.shard_tools.conversion.shard_builder import ShardBuilder
from playshards.shard_tools.editing.new_episodes import APPENDS, FittedFrames
from playshards.shard_tools.errors import ShardError, counted
from playshards.shard_tools.format.contents import add_episodes
from playshards.shard_tools.format.exclusion_table import add_exclusions, read_exclusions
from playshards.shard_tools.format.manifest import Manifest, checksum_of
from playshards.shard_tools.format.split import Split
from playshards.shard_tools.format.tables import Files
from playshards.shard_tools.storage.store import StoredFile
from playshards.shard_tools.writing.ownership import Ownership
from playshards.shard_tools.writing.publishing import add_side_files, check_unchanged, current_files, settle


def with_sources_files(job: ShardBuilder, published: Manifest, files: Files, notes: list[str]) -> Manifest:
    """Put the small files that need no frames into `files`, with any annotation set that is new."""
    destination = job.destination
    episodes, annotations, _ = job.plan.outcome(published.bad_frames)
    add_episodes(files, episodes)
    add_side_files(files, job.plan.source.side_files)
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
    metadata = published.metadata | job.plan.source.metadata
    if checksum_of(metadata) == checksum_of(published.metadata):  # JSON has made lists of its tuples
        metadata = published.metadata
    exclusions = _exclusions_table(job, published, files, notes)
    return replace(published, annotations=entries, metadata=metadata, exclusions=exclusions)


def _exclusions_table(
    job: ShardBuilder, published: Manifest, files: Files, notes: list[str]
) -> StoredFile | None:
    """The published table of exclusions, or a new one if the source has gained some."""
    table = published.exclusions
    sources = job.plan.exclusions(published.bad_frames)
    if table and (fault := job.destination.fault(table)):
        if add_exclusions(files, sources) == table:
            return table
        raise ShardError(
            f"{fault}, and no source has its exclusions. Restore the file from a backup, or call "
            f"playshards.restore({job.where!r}) to go on without any, and exclude the frames again."
        )
    stored = read_exclusions(job.destination, table) if table else []
    if gained := set(sources) - set(stored):
        notes.append(f"took {counted(len(gained), 'exclusion')} from the source")
        return add_exclusions(files, [*stored, *gained])
    return table


def repair_in_place(job: ShardBuilder, ownership: Ownership, split: Split, report: SplitReport) -> None:
    """For a split that no one source gives. What came from this one is mended, and other damage is named."""
    manifest = split.manifest
    files = Files()
    add_side_files(files, job.plan.source.side_files)
    for annotations in job.plan.outcome(manifest.bad_frames)[1].values():
        annotations.entry(files, attached=False)
    with job.destination.locked():
        check_unchanged(ownership)
        settle(ownership)
        stored = [*manifest.shards, *current_files(manifest)]
        calls = (partial(job.destination.fault, file) for file in stored)
        found = job.workers.map(f"checking {manifest.split}", calls, [1] * len(stored), "file")
        faults = {file: fault for fault, file in zip(found, stored) if fault}
        mended = [file for file in faults if file in files]
        for file in mended:
            job.destination.write(file.name, files[file])
        for number, shard in enumerate(manifest.frame_shards):
            if shard in faults and manifest.clips not in faults and _rebuilt(job, split, number):
                mended.append(shard)
                report.shards_written += 1
    report.notes += [f"wrote {file.name}" for file in mended]
    if rest := "\n".join(fault for file, fault in faults.items() if file not in mended):
        raise ShardError(
            f"{rest}\nAll else is whole, but {job.plan.source.where} cannot give that back. Convert with the "
            "source that was appended, add a field again with replace=True, or restore a backup. "
            "`convert DEST NEW --skip-bad-frames` saves the frames that can be read."
        )


def _rebuilt(job: ShardBuilder, split: Split, number: int) -> bool:
    """Try each way in which the source may have been appended. The shard's checksum tells the right one."""
    manifest = split.manifest
    source = job.plan.source
    own = {field.name for field in job.plan.fields}
    shard = manifest.frame_shards[number]
    clips = split.clips.ranges[split.clips.shards == number]
    # Some stored datasets have no record of the shift. There, a source that was appended began a shard.
    starts = split.clips.ranges[np.unique(split.clips.shards, return_index=True)[1][: number + 1], 0]
    shifts = np.intersect1d(starts, split.episodes[:, 0])[::-1] - source.episodes.min()
    for fitting in ({}, *manifest.extras.get(APPENDS, ()), *({"shift": n} for n in shifts.tolist())):
        frames = FittedFrames(source.frames, **fitting)
        if ranges.covered(clips - frames.shift, source.episodes).all():
            fields = [field for field in manifest.fields if field.name in own] + frames.fields[len(own) :]
            task = replace(job.task(0), name=shard.name, clips=clips, source=frames.part(clips))
            if replace(task, fields=fields, skip_bad_frames=True).repair(shard):
                return True
    return False
