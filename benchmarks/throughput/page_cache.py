"""Putting files into the page cache, and keeping them out of it."""

import os
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

EVICTION_CPU_SHARE = 0.1  # of one core, at most
SHORTEST_PAUSE = 0.01


def warm(files: Sequence[Path]) -> None:
    block = bytearray(1 << 20)
    for path in files:
        with path.open("rb", buffering=0) as file:
            while file.readinto(block):
                pass


def evict(files: Sequence[Path], flush: bool = False) -> None:
    """Pages that are not yet written stay, unless `flush` writes them first."""
    for path in files:
        descriptor = os.open(path, os.O_RDONLY)
        if flush:
            os.fdatasync(descriptor)
        os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_DONTNEED)
        os.close(descriptor)


@contextmanager
def kept_cold(files: Sequence[Path]) -> Iterator[None]:
    """Evict again and again, since a few batches read all of a small dataset back in."""
    stop = threading.Event()

    def sweep() -> None:
        pause = 0.0
        while not stop.wait(pause):
            began = time.thread_time()
            evict(files)
            pause = max(SHORTEST_PAUSE, (time.thread_time() - began) * (1 / EVICTION_CPU_SHARE - 1))

    thread = threading.Thread(target=sweep)
    thread.start()
    try:
        yield
    finally:
        stop.set()
        thread.join()
