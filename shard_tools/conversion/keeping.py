"""What a rebuilt dataset keeps of the one before it, where no source could bring it back."""

from collections.abc import Iterator

from playshards.shard_tools import ranges
from playshards.shard_tools.conversion.adding_fields import added_fields
from playshards.shard_tools.conversion.assignment import Assignment
from playshards.shard_tools.conversion.backends import Workers
from playshards.shard_tools.conversion.comparison import Comparison
from playshards.shard_tools.conversion.ownership import Ownership
from playshards.shard_tools.errors import ShardError
from playshards.shard_tools.format.annotations import AnnotationSet, read_goals, read_sentences
from playshards.shard_tools.format.manifest import AnnotationEntry
from playshards.shard_tools.format.split import Split
from playshards.shard_tools.format.tables import Files, stored_tables


def sets_that_still_hold(
    job: Assignment, old: Split, workers: Workers, notes: list[str]
) -> dict[str, AnnotationEntry]:
    """The sets added by `annotate` whose frames the new source has too, unchanged."""
    comparison, kept = Comparison(old, job.plan.source.frames, workers, job.progress), {}
    planned = ranges.as_ranges([clip for clips in job.plan.shards for clip in clips])
    for name, entry in old.manifest.annotations.items():
        if not entry.attached:
            continue
        try:
            spans = old.annotations(name).ranges if entry.sentences else ranges.as_ranges([])
            shared = comparison.fields and ranges.covered(spans, planned).all()
            cause = "" if shared and not len(comparison.differing(spans)) else "its frames are not the same"
        except ShardError as error:
            cause = str(error)
        if cause:
            notes.append(f"dropped the annotation set {name}, which `annotate` had added: {cause}")
        else:
            kept[name] = entry
            notes.append(f"kept the annotation set {name}, which `annotate` had added")
    notes += [f"dropped the field {name}, which `add_field` had added" for name in added_fields(old.manifest)]
    return kept


def recovered_sets(ownership: Ownership, files: Files, notes: list[str]) -> dict[str, AnnotationEntry]:
    """The annotation tables that only a lost manifest knew of. Their names were lost with it."""
    entries, destination = {}, ownership.destination
    for kind in ("sentences", "goals"):
        for file in stored_tables(destination, kind):
            if file.name in {known.name for known in files}:
                continue
            if fault := destination.fault(file):
                notes.append(f"{fault}, so its annotations could not be recovered")
                continue
            found = AnnotationSet(
                read_sentences(destination, file) if kind == "sentences" else None,
                read_goals(destination, file) if kind == "goals" else None,
            )
            name = f"recovered_{kind}_{file.crc32:08x}"
            entries[name] = found.entry(files, attached=True)
            notes.append(f"{file.name} is not from the source: kept as the set {name}")
    return entries


def set_aside(ownership: Ownership, names: list[str]) -> Iterator[str]:
    """Save files that may be a lost manifest's or the user's under another name. Yields a note for each."""
    destination = ownership.destination
    for name in names:
        copy = f"{name}.before"
        while destination.taken([copy]):
            copy += "~"
        destination.copy(name, copy)
        ownership.adopt(name)
        yield f"no record says who wrote {name}, so it was kept as {copy}"
