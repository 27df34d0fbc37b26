"""The errors for faults in data or storage, and words for their messages."""

from collections.abc import Iterable
from itertools import islice

# What taking apart JSON of the wrong structure can raise.
MALFORMED = (ValueError, LookupError, TypeError, AttributeError, RecursionError, OverflowError)


class ShardError(Exception):
    """A source, a shard folder or its storage is at fault. The message names the file and the cause."""


class UnreachableError(ShardError):
    """A server did not answer, or refused. That is no fault of the data, so nothing is skipped for it."""


class UndecodableError(Exception):
    """Bytes that match their checksum do not decode. The reader adds the file's name."""

    slot: int | None = None  # of the frame in its request, where the codec knows it


class UndecodableFrameError(ShardError):
    """A stored frame does not decode, because it was damaged already in the source."""


def counted(count: int, thing: str) -> str:
    return f"{count:,} {thing}{'' if count == 1 else 's'}"


def listed(items: Iterable[object], most: int = 50) -> str:
    """Join items for a message, cutting a long list short."""
    remaining = iter(items)
    shown = ", ".join(str(item) for item in islice(remaining, most))
    hidden = sum(1 for _ in remaining)
    if hidden:
        return f"{shown} and {hidden:,} more"
    return shown or "none"
