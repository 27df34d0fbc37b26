"""Building a plan's shards, and gathering their receipts once all parts have."""

import json

from playshards.shard_tools.conversion.assignment import Assignment
from playshards.shard_tools.conversion.backends import Workers
from playshards.shard_tools.conversion.ownership import Ownership
from playshards.shard_tools.conversion.publishing import staged
from playshards.shard_tools.conversion.shard_task import BadFrames, receipt_name
from playshards.shard_tools.errors import ShardError
from playshards.shard_tools.format.contents import Contents
from playshards.shard_tools.format.manifest import PLAN_FILE


def names_needed(job: Assignment) -> list[str]:
    """Those of every part, so that whichever publishes may remove the work files of all."""
    shards = [job.plan.shard_name(number) for number in range(len(job.plan.shards))]
    return [PLAN_FILE, *shards, *map(receipt_name, shards), *map(staged, shards if job.staging else ())]


def build(job: Assignment, ownership: Ownership, workers: Workers, **remarks: str) -> int:
    """Build those of the part's shards that have no receipt. Returns how many were written."""
    ownership.claim(names_needed(job))
    job.destination.write(PLAN_FILE, json.dumps({**job.plan.identity, **remarks}).encode())
    done = job.each(workers, "converting", job.own, lambda number: job.task(number).convert)
    return sum(written for _, written in done)


def gather(job: Assignment, contents: Contents) -> BadFrames | None:
    """Add every shard to `contents`, and return the frames left out. None while other parts are at work."""
    plan, numbers = job.plan, range(len(job.plan.shards))
    bad: BadFrames = []
    if len(job.destination.taken(receipt_name(plan.shard_name(n)) for n in numbers)) == len(numbers):
        for number in numbers:
            if not (receipt := job.task(number).receipt()):
                break
            contents.add(receipt.record)
            bad += [{**frames, "cause": plan.relative(frames["cause"])} for frames in receipt.bad_frames]
        else:
            return bad
    if job.whole:
        raise ShardError(f"{plan.source.where} or the shards changed meanwhile. Run the same command again.")
    return None
