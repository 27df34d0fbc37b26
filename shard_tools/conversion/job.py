"""`convert`: a whole source to shard folders."""

from collections.abc import Mapping, Sequence
from typing import Any

from playshards.shard_tools.codecs.lossless import check_profile
from playshards.shard_tools.conversion.assignment import Assignment
from playshards.shard_tools.conversion.backends import BACKENDS, workers
from playshards.shard_tools.conversion.plan import SKIP_HINT, faults_of, make_plan
from playshards.shard_tools.conversion.split_job import SplitJob, SplitReport
from playshards.shard_tools.errors import ShardError
from playshards.shard_tools.format.manifest import MANIFEST
from playshards.shard_tools.sources.table import find_splits
from playshards.shard_tools.storage.destination import Destination
from playshards.shard_tools.storage.store import Location, join


def convert(
    source: Location,
    dest: Location,
    *,
    fields: Sequence[str] | None = None,
    profile: str = "fast",
    jobs: int = 1,
    part: tuple[int, int] = (0, 1),
    backend: str = "local",
    language_only: bool = False,
    skip_bad_frames: bool = False,
    overwrite: bool = False,
    storage_options: Mapping[str, Any] | None = None,
    progress: bool = False,
) -> list[SplitReport]:
    """Convert an npz dataset, or carry on with or repair an earlier conversion of it.

    The keywords are the flags of `playshards convert`. With `jobs` above 1, processes are spawned, so
    a script must call this under `if __name__ == "__main__"`.
    """
    index, parts = part
    check_profile(profile)
    if backend not in BACKENDS:
        raise ValueError(f"backend={backend!r} must be one of {BACKENDS}")
    if not 0 <= index < parts:
        raise ValueError(f"part {index}/{parts} does not exist: parts count from 0 to N-1")
    if jobs < 1:
        raise ValueError(f"jobs={jobs} must be at least 1")
    if isinstance(fields, str) or (fields is not None and not fields):
        raise ValueError(f"fields={fields!r} must be a list of one or more names")
    if overwrite and parts > 1:
        raise ValueError("overwrite cannot be shared between parts: remove the destination first")

    splits = find_splits(source, fields)
    if not skip_bad_frames and (faults := [fault for split in splits for fault in faults_of(split)]):
        raise ShardError("\n".join([*faults, SKIP_HINT]))
    if splits[0].subfolder and Destination(dest, storage_options).exists(MANIFEST):
        raise ShardError(
            f"{dest} is one split's shard folder, but the source has splits. Give another destination."
        )

    assignments, dealt = [], 0
    for split in splits:
        plan = make_plan(split, profile, language_only)
        destination = Destination(join(dest, split.subfolder), storage_options)
        own = list(range((index - dealt) % parts, len(plan.shards), parts))
        assignments.append(Assignment(plan, destination, own, parts == 1, skip_bad_frames, progress))
        dealt += len(plan.shards)
    with workers(backend, min(jobs, sum(len(assignment.own) for assignment in assignments))) as pool:
        # Every split is inspected before any is written to.
        inspected = [SplitJob(assignment, pool, overwrite) for assignment in assignments]
        return [job.run() for job in inspected]
