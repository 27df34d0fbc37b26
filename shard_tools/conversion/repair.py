"""Mending a finished conversion from its source, by rewriting just the damaged files."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from playshards.shard_tools.conversion.assignment import Assignment
from playshards.shard_tools.conversion.backends import Workers
from playshards.shard_tools.conversion.publishing import add_side_files
from playshards.shard_tools.errors import ShardError
from playshards.shard_tools.format.contents import add_episodes
from playshards.shard_tools.format.manifest import Manifest
from playshards.shard_tools.format.tables import Files


def repair_shards(job: Assignment, published: Manifest, damaged: list[int], workers: Workers) -> int:
    """Returns how many of the damaged shards have their published bytes again."""

    def repair(number: int) -> Callable[[], bool]:
        return partial(job.task(number).repair, published.frame_shards[number])

    return sum(same for _, same in job.each(workers, "repairing", damaged, repair))


def with_sources_files(job: Assignment, published: Manifest, files: Files, notes: list[str]) -> Manifest:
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
    return replace(published, annotations=entries)


def check_added_fields(job: Assignment, published: Manifest) -> None:
    for shard in sorted(set(published.shards) - set(published.frame_shards), key=lambda shard: shard.name):
        if fault := job.destination.fault(shard):
            raise ShardError(f"{fault}. It is not from the source: call add_field(..., replace=True) again.")
