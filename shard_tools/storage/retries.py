"""Trying a request again, at the pace that the server asks for."""

import random
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from email.utils import parsedate_to_datetime
from typing import TypeVar

import tenacity

from playshards.shard_tools.errors import ShardError

T = TypeVar("T")

LONGEST_WAIT = 300  # seconds; a server that asks for more is down, not busy
_LASTING = (FileNotFoundError, NotADirectoryError, PermissionError, ShardError)


def with_retries(request: Callable[[], T], retries: int, stop: threading.Event | None = None) -> T:
    """The request's result, or its last error. Setting `stop` ends the pauses and the attempts."""
    stop = stop or threading.Event()

    def pause(seconds: float) -> None:
        if stop.wait(seconds):
            raise ShardError("the read was abandoned")

    return tenacity.Retrying(
        stop=tenacity.stop_after_attempt(retries + 1),
        wait=_seconds_to_wait,
        sleep=pause,
        retry=tenacity.retry_if_exception(_may_pass),
        reraise=True,
    )(request)


def _may_pass(error: BaseException) -> bool:
    passing = isinstance(error, Exception) and not isinstance(error, _LASTING)
    return passing and _retry_after(error) <= LONGEST_WAIT


def _seconds_to_wait(state: tenacity.RetryCallState) -> float:
    assert state.outcome
    # The jitter keeps ranks apart. It must not draw from the generator that the user has seeded.
    backoff = min(10, 0.1 * 2 ** min(state.attempt_number, 8)) * random.SystemRandom().uniform(0.5, 1.5)
    return _retry_after(state.outcome.exception()) + backoff


def _retry_after(error: BaseException | None) -> float:
    """The seconds that a reply's Retry-After header asks for, as a number or as a date."""
    reply = getattr(error and error.__cause__, "response", None)  # where s3fs leaves botocore's
    s3_headers = reply.get("ResponseMetadata", {}).get("HTTPHeaders") if isinstance(reply, dict) else None
    value = (getattr(error, "headers", None) or s3_headers or {}).get("retry-after", "")
    with suppress(ValueError):
        return max(0, float(value))
    with suppress(ValueError):
        return max(0, parsedate_to_datetime(value).timestamp() - time.time())
    return 0
