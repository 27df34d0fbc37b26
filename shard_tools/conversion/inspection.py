"""Finding out what a destination holds, and refusing it if that is something else. Nothing is written."""

import json
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from playshards.shard_tools.conversion.assignment import Assignment
from playshards.shard_tools.conversion.backends import Workers
from playshards.shard_tools.conversion.publishing import add_episodes, add_side_files
from playshards.shard_tools.conversion.shard_task import BadFrames
from playshards.shard_tools.errors import ShardError, listed
from playshards.shard_tools.format.calvin_names import MARKER
from playshards.shard_tools.format.manifest import (
    MANIFEST,
    PLAN_FILE,
    SHARD_NAME,
    WORK_FOLDER,
    Manifest,
    NewerFormatError,
    checksum_of,
    shard_name,
)
from playshards.shard_tools.format.tables import TABLES, stored_tables
from playshards.shard_tools.storage.destination import Destination
from playshards.shard_tools.storage.store import MissingFileError

_FINISHED, _UNFINISHED = "a finished conversion", "an unfinished conversion"
_UNLISTED = f"a conversion whose {MANIFEST} is missing or damaged,"


class OtherDataError(ShardError):
    """What --overwrite overrules."""


@dataclass(frozen=True)
class Findings:
    published: Manifest | None = None
    damaged: list[int] = field(default_factory=list)  # among the part's own shards


def find_manifest(destination: Destination) -> Manifest | None:
    if not destination.exists(MANIFEST):
        return None
    content = destination.read_unlisted(MANIFEST)
    try:
        return Manifest.from_bytes(content, destination.where(MANIFEST))
    except NewerFormatError:
        raise
    except ShardError:
        return None  # to be rebuilt, like a missing one


def inspect(job: Assignment, workers: Workers) -> Findings:
    if published := find_manifest(job.destination):
        _check_metadata(job, published)
        return Findings(published, _damaged_shards(job, published, workers))
    # Listed before the plan is read: another part writes its plan before its first shard.
    names = [name for name in job.destination.names() if not name.startswith(".") and name != "lost+found"]
    ours = {WORK_FOLDER, MARKER} & set(names) or {TABLES, shard_name(0)} <= set(names)
    if names and not ours:
        raise ShardError(f"{job.where} holds other files ({listed(names, 5)}). Give a new folder.")
    if identity := _unfinished_identity(job.destination):
        _check_identity(job, identity, _UNFINISHED)
    elif names:
        _check_unlisted(job, names, workers)
    return Findings()


def _refusal(job: Assignment, state: str, difference: str) -> OtherDataError:
    return OtherDataError(
        f"{job.where} holds {state} with {difference}. "
        "Choose another destination, or pass --overwrite to replace it."
    )


def _unfinished_identity(destination: Destination) -> dict[str, Any]:
    try:
        return dict(json.loads(destination.read_unlisted(PLAN_FILE)))
    except (MissingFileError, ValueError, TypeError):
        return {}


def _check_identity(job: Assignment, found: dict[str, Any], state: str) -> None:
    def shown(value: Any) -> str:
        is_fields = isinstance(value, list)
        return listed(f"{f['name']} {f['dtype']}{f['shape']}" for f in value) if is_fields else value

    for key, value in found.items():
        if value != (ours := job.plan.identity.get(key)):
            if key in ("episodes", "frames"):  # checksums, which would say nothing
                raise _refusal(job, state, f"other {key}")
            raise _refusal(job, state, f"{key} {shown(value)}, not {shown(ours)}")


def _check_metadata(job: Assignment, published: Manifest) -> None:
    plan, refusal = job.plan, partial(_refusal, job, _FINISHED)
    options = {key: getattr(published, key) for key in ("split", "profile", "language_only")}
    _check_identity(job, {**options, "fields": [f.to_json() for f in published.fields]}, _FINISHED)
    episodes, annotations, _ = plan.outcome(published.bad_frames)
    if checksum_of(episodes.tolist()) != published.episodes_content:
        raise refusal("other episodes")
    if len(plan.shards) != len(published.shards):
        raise refusal("other frames")
    if plan.source.scenes != published.scenes:
        raise refusal("other scene ranges")
    if differing := set(add_side_files({}, plan.source.side_files)) ^ set(published.side_files):
        raise refusal(f"another {listed(sorted({file.name for file in differing}))}")
    for name, found in annotations.items():
        entry = published.annotations.get(name)
        if entry and not found.agrees_with(entry):
            raise refusal(f"other annotations in {name} (`playshards annotate --replace` swaps just these)")


def _damaged_shards(job: Assignment, published: Manifest, workers: Workers) -> list[int]:
    def compare(number: int) -> Callable[[], tuple[bool, bool]]:
        return partial(job.task(number).compare, published.shards[number])

    damaged = []
    for number, (same, intact) in job.each(workers, "checking", job.own, compare):
        if not same:
            clips = job.plan.shards[number]
            raise _refusal(job, _FINISHED, f"other data in frames {clips[0, 0]}-{clips[-1, 1]}")
        if not intact:
            damaged.append(number)
    return damaged


def _check_unlisted(job: Assignment, names: list[str], workers: Workers) -> None:
    """With no checksums to go by, damage looks like other data. So what is there must be what we would write.

    Every part checks every shard, since the first to pass leaves a plan that the others would trust.
    """
    destination, refusal = job.destination, partial(_refusal, job, _UNLISTED)
    planned = {shard_name(number): number for number in range(len(job.plan.shards))}
    present = list(filter(SHARD_NAME.fullmatch, names))
    if further := [name for name in present if name not in planned]:
        raise refusal(f"more shards than this source gives ({listed(further, 3)})")
    bad: BadFrames = []
    numbers = [planned[name] for name in present]
    for number, (same, skipped) in job.each(workers, "checking", numbers, lambda n: job.task(n).rehearse):
        if not same:
            raise refusal(f"other data, other options or damage in {shard_name(number)}")
        bad += skipped
    for file in add_side_files({}, job.plan.source.side_files):
        if destination.exists(file.name) and destination.fault(file):
            raise refusal(f"another {file.name}")
    tables = [file.name for file in stored_tables(destination, "episodes")]
    if tables and add_episodes({}, job.plan.outcome(bad)[0]).name not in tables:
        raise refusal("other episodes")
