"""What a destination holds already: whether it is this conversion, and what must outlive a rebuild."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from playshards.shard_tools import ranges
from playshards.shard_tools.conversion.comparison import Comparison
from playshards.shard_tools.conversion.shard_builder import BadFrames, ShardBuilder
from playshards.shard_tools.editing.added_fields import added_fields
from playshards.shard_tools.editing.new_episodes import described
from playshards.shard_tools.errors import ShardError, listed
from playshards.shard_tools.fields import Field
from playshards.shard_tools.format.annotations import AnnotationSet, read_goals, read_sentences
from playshards.shard_tools.format.contents import add_episodes
from playshards.shard_tools.format.manifest import (
    MANIFEST,
    SHARD_NAME,
    AnnotationEntry,
    Manifest,
    checksum_of,
)
from playshards.shard_tools.format.split import Split
from playshards.shard_tools.format.tables import Files, stored_tables
from playshards.shard_tools.writing.ownership import Ownership, unfinished_plan
from playshards.shard_tools.writing.publishing import add_side_files, unstaged

_FINISHED, _UNFINISHED = "a finished conversion", "an unfinished conversion"
_UNLISTED = f"a conversion whose {MANIFEST} is missing or damaged,"


class OtherDataError(ShardError):
    """What --overwrite overrules."""


def inspect(job: ShardBuilder, ownership: Ownership) -> list[int]:
    """Refuse a destination that holds anything but this conversion. Returns the part's damaged shards."""
    if ownership.manifest:
        check_metadata(job, ownership.manifest)
        return _damaged_shards(job, ownership.manifest)
    ownership.check_is_ours_or_empty()
    if identity := unfinished_plan(job.destination):
        if "state" in identity:
            raise _refusal(job, _UNFINISHED, "--overwrite")
        _check_identity(job, identity, _UNFINISHED)
    elif ownership.record_is_lost:
        _check_unlisted(job, sorted(ownership.names))
    return []


def _refusal(job: ShardBuilder, state: str, difference: str) -> OtherDataError:
    appending = " --append to add new episodes to it, or" * (state == _FINISHED and "episodes" in difference)
    return OtherDataError(
        f"{job.where} holds {state} with {difference}. "
        f"Choose another destination, or pass{appending} --overwrite to replace it."
    )


def _check_identity(job: ShardBuilder, found: dict[str, Any], state: str) -> None:
    for key, value in found.items():
        if value != (ours := job.plan.identity.get(key)):
            if key in ("episodes", "frames"):  # checksums, which would say nothing
                raise _refusal(job, state, f"other {key}")
            if key == "fields":
                value, ours = _field_differences(list(map(Field.from_json, value)), job.plan.fields)
            raise _refusal(job, state, f"{key} {value}, not {ours}")


def _field_differences(found: list[Field], planned: list[Field]) -> tuple[str, str]:
    if [field.name for field in found] != [field.name for field in planned]:
        return listed(field.name for field in found), listed(field.name for field in planned)
    return described(set(found) - set(planned)), described(set(planned) - set(found))


def check_metadata(job: ShardBuilder, published: Manifest) -> None:
    plan, refusal = job.plan, partial(_refusal, job, _FINISHED)
    options = {key: getattr(published, key) for key in ("split", "profile", "language_only")}
    fields = [field.to_json() for field in published.fields if field.name not in added_fields(published)]
    _check_identity(job, {**options, "fields": fields}, _FINISHED)
    episodes, annotations, _ = plan.outcome(published.bad_frames)
    if checksum_of(episodes.tolist()) != published.episodes_content:
        raise refusal("other episodes")
    if len(plan.shards) != len(published.frame_shards):
        raise refusal("other frames")
    if plan.source.scenes != published.scenes:
        raise refusal("other scene ranges")
    if differing := set(add_side_files({}, plan.source.side_files)) ^ set(
        map(unstaged, published.side_files)
    ):
        raise refusal(f"another {listed(sorted({file.name for file in differing}))}")
    for name, found in annotations.items():
        entry = published.annotations.get(name)
        if entry and not found.agrees_with(entry):
            raise refusal(f"other annotations in {name} (`playshards annotate --replace` swaps just these)")


def _damaged_shards(job: ShardBuilder, published: Manifest) -> list[int]:
    def compare(number: int) -> Callable[[], tuple[bool, bool]]:
        return partial(job.task(number).compare, published.frame_shards[number])

    damaged = []
    for number, (same, intact) in job.each("checking", job.own, compare):
        if not same:
            clips = job.plan.shards[number]
            raise _refusal(job, _FINISHED, f"other data in frames {clips[0, 0]}-{clips[-1, 1]}")
        if not intact:
            damaged.append(number)
    return damaged


def _check_unlisted(job: ShardBuilder, names: list[str]) -> None:
    """With no checksums to go by, damage looks like other data. So what is there must be what we would write.

    Every part checks every shard, since the first to pass leaves a plan that the others would trust.
    """
    destination, refusal = job.destination, partial(_refusal, job, _UNLISTED)
    planned = {job.plan.shard_name(number): number for number in range(len(job.plan.shards))}
    present = list(filter(SHARD_NAME.fullmatch, names))
    if further := [name for name in present if name not in planned]:
        raise refusal(f"more shards than this source gives ({listed(further, 3)})")
    bad: BadFrames = []
    numbers = [planned[name] for name in present]
    for number, (same, skipped) in job.each("checking", numbers, lambda n: job.task(n).rehearse):
        if not same:
            raise refusal(f"other data, other options or damage in {job.plan.shard_name(number)}")
        bad += skipped
    for file in add_side_files({}, job.plan.source.side_files):
        if destination.exists(file.name) and destination.fault(file):
            raise refusal(f"another {file.name}")
    tables = [file.name for file in stored_tables(destination, "episodes")]
    if tables and add_episodes({}, job.plan.outcome(bad)[0]).name not in tables:
        raise refusal("other episodes")


def sets_that_still_hold(job: ShardBuilder, old: Split, notes: list[str]) -> dict[str, AnnotationEntry]:
    """The sets added by `annotate` whose frames the new source has too, unchanged."""
    comparison, kept = Comparison(old, job.plan.source.frames, job.workers, job.progress), {}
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
