"""What a destination holds already, and whether that is this conversion."""

import re
from functools import partial
from typing import Any

import numpy as np

from playshards.shard_tools import ranges
from playshards.shard_tools.conversion.comparison import Comparison
from playshards.shard_tools.conversion.shard_builder import ShardBuilder
from playshards.shard_tools.editing.new_episodes import APPENDED, described
from playshards.shard_tools.errors import ShardError, counted, listed
from playshards.shard_tools.fields import Field
from playshards.shard_tools.format.contents import add_episodes
from playshards.shard_tools.format.manifest import (
    MANIFEST,
    SHARD_NAME,
    Manifest,
    checksum_of,
)
from playshards.shard_tools.format.split import Split
from playshards.shard_tools.format.tables import TABLES, stored_tables
from playshards.shard_tools.writing.ownership import Ownership, unfinished_plan
from playshards.shard_tools.writing.publishing import add_side_files, unstaged

_FINISHED = "a finished conversion"
_UNFINISHED = "an unfinished conversion"
_UNLISTED = f"a conversion whose {MANIFEST} is missing or damaged,"


class OtherDataError(ShardError):
    """What --overwrite overrules."""


def inspect(job: ShardBuilder, ownership: Ownership) -> list[int]:
    """Refuse a destination that holds anything but this conversion. Returns the part's damaged shards."""
    if ownership.manifest:
        check_metadata(job, ownership.manifest)
        return _damaged_shards(job, ownership.manifest)
    ownership.check_is_ours_or_empty()
    tables = [name for name in ownership.names if name.startswith(f"{TABLES}/episodes-")]
    tables += filter(re.compile(r"journal-\d+\.jsonl").fullmatch, job.destination.names(TABLES))
    if ownership.record_is_lost and len(tables) > 1:
        raise ShardError(
            f"{job.where} was recorded into or appended to, and its {MANIFEST} is missing or damaged. "
            "No source can rebuild that, and --overwrite would delete episodes. Restore it, or choose "
            "another destination."
        )
    if identity := unfinished_plan(job.destination):
        if "state" in identity:
            raise _refusal(job, _UNFINISHED, "--overwrite")
        _check_identity(job, identity, _UNFINISHED)
    elif ownership.record_is_lost:
        _check_unlisted(job, sorted(ownership.names))
    return []


def _refusal(job: ShardBuilder, state: str, difference: str) -> OtherDataError:
    flags = "--overwrite to replace it"
    if state == _FINISHED and "episodes" in difference:
        flags = f"--append to add new episodes to it, or {flags}"
    return OtherDataError(
        f"{job.where} holds {state} with {difference}. Choose another destination, or pass {flags}."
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
    plan = job.plan
    refusal = partial(_refusal, job, _FINISHED)
    options = {key: getattr(published, key) for key in ("split", "profile", "language_only")}
    fields = [field.to_json() for field in published.fields if field.name not in published.added_fields]
    _check_identity(job, {**options, "fields": fields}, _FINISHED)
    episodes, annotations, _ = plan.outcome(published.bad_frames)
    if checksum_of(episodes.tolist()) != published.episodes_content:
        raise refusal("other episodes")
    if len(plan.shards) != len(published.frame_shards):
        raise refusal("other frames")
    if plan.source.scenes != published.scenes:
        raise refusal("other scene ranges")
    side_files = set(add_side_files({}, plan.source.side_files))
    if differing := side_files ^ set(map(unstaged, published.side_files)):
        raise refusal(f"another {listed(sorted({file.name for file in differing}))}")
    for name, found in annotations.items():
        entry = published.annotations.get(name)
        if entry and not found.agrees_with(entry):
            raise refusal(f"other annotations in {name} (`playshards annotate --replace` swaps just these)")


def _damaged_shards(job: ShardBuilder, published: Manifest) -> list[int]:
    damaged = []
    shards = published.frame_shards
    results = job.each("checking", job.own, lambda number: partial(job.task(number).compare, shards[number]))
    for number, (same, intact) in zip(job.own, results):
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
    destination = job.destination
    refusal = partial(_refusal, job, _UNLISTED)
    planned = {job.plan.shard_name(number): number for number in range(len(job.plan.shards))}
    present = list(filter(SHARD_NAME.fullmatch, names))
    if further := [name for name in present if name not in planned]:
        raise refusal(f"more shards than this source gives ({listed(further, 3)})")
    bad = []
    numbers = [planned[name] for name in present]
    for name, (same, skipped) in zip(present, job.each("checking", numbers, lambda n: job.task(n).rehearse)):
        if not same:
            raise refusal(f"other data, other options or damage in {name}")
        bad += skipped
    for file in add_side_files({}, job.plan.source.side_files):
        if destination.exists(file.name) and destination.fault(file):
            raise refusal(f"another {file.name}")
    tables = [file.name for file in stored_tables(destination, "episodes")]
    if tables and add_episodes({}, job.plan.outcome(bad)[0]).name not in tables:
        raise refusal("other episodes")


def check_no_episode_is_lost(job: ShardBuilder, old: Split) -> None:
    """Episodes that were recorded or appended may exist nowhere else, so the source must have them all."""
    if not old.manifest.extras.get(APPENDED):
        return
    comparison = Comparison(old, job.plan.source.frames, job.workers)
    offered = {field.name for field in comparison.fields} | {*job.plan.source.other_fields}
    try:
        if not comparison.fields or old.fields.keys() - offered - {*old.manifest.added_fields}:
            raise ShardError("it has other fields")
        found = comparison.find(job.readable()[0], trust_checksums=True)
        if not len(lost := np.setdiff1d(np.arange(len(old.episodes)), found)):
            return
        cause = f"lacks {counted(len(lost), 'episode')} of it ({listed(ranges.described(ranges.runs(lost)))})"
    except ShardError as error:
        cause = f"cannot be compared with it: {str(error).rstrip('.')}"
    raise ShardError(
        f"{job.where} was recorded into or appended to, and {job.plan.source.where} {cause}. --overwrite "
        "deletes no episode that may exist nowhere else. Choose another destination, or leave --overwrite "
        "out to repair this one."
    )
