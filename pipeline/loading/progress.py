"""What a loader says unasked: one line at its start, and why the first batch is long in coming."""

import logging
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

_LOGGER = logging.getLogger("playshards")
_FIRST_NOTE_SECONDS = 10.0
_LATER_NOTE_SECONDS = 60.0


def say(text: str) -> None:
    """It is printed, since most programs show no log. A level set on the logger "playshards" silences it."""
    if _LOGGER.level <= logging.INFO:
        print(f"playshards: {text}", file=sys.stderr, flush=True)


@contextmanager
def explaining_the_wait(cause: Callable[[], str]) -> Iterator[None]:
    """If the block lasts long, say from time to time what the first batch is waiting for."""
    unfinished = threading.Lock()
    unfinished.acquire()

    def watch() -> None:
        waited = 0.0
        pause = _FIRST_NOTE_SECONDS
        while not unfinished.acquire(timeout=pause):
            waited += pause
            pause = _LATER_NOTE_SECONDS
            say(f"no batch yet after {waited:.0f} s: {cause()}")

    watcher = threading.Thread(target=watch, name="playshards-wait", daemon=True)
    try:
        watcher.start()
        yield
    finally:
        unfinished.release()
        if watcher.is_alive():  # a Ctrl-C may have come before its start
            watcher.join()
