"""Threads that a training loop can hand work to, and wait for, with Ctrl-C arriving at any moment.

An executor's futures and semaphore are written in Python. Interrupted midway, they raise another error or
keep a lock for good. Here the caller touches only a queue and a lock that are written in C.
"""

import threading
from collections.abc import Callable
from concurrent.futures import CancelledError
from queue import SimpleQueue
from typing import Any, TypeVar

T = TypeVar("T")


class _Job:
    def __init__(self, work: Callable[[], Any], closed: threading.Event) -> None:
        self._work, self._closed = work, closed
        self._outcome: tuple[Any, BaseException | None] | None = None
        self._unfinished = threading.Lock()
        self._unfinished.acquire()

    def run(self) -> None:
        try:
            self._outcome = self._work(), None
        except BaseException as error:
            self._outcome = None, error
        del self._work
        self._unfinished.release()

    def result(self) -> Any:
        while self._outcome is None:
            if self._closed.is_set():
                raise CancelledError
            if self._unfinished.acquire(timeout=0.1):
                self._unfinished.release()
        value, error = self._outcome
        if error is not None:
            raise error
        return value


class Background:
    """Takes work from one thread, and begins it in order. Its threads are daemons, started as needed."""

    def __init__(self, name: str, most_threads: int) -> None:
        self._name, self._most_threads = name, most_threads
        self._jobs: SimpleQueue[_Job | None] = SimpleQueue()
        self._threads: list[threading.Thread] = []
        self.closed = threading.Event()

    def start(self, work: Callable[[], T]) -> Callable[[], T]:
        """Returns a function that waits for the result. Any thread may call that, any number of times."""
        job = _Job(work, self.closed)
        self._jobs.put(job)
        if len(self._threads) < self._most_threads:
            self._threads.append(threading.Thread(target=self._serve, name=self._name, daemon=True))
            self._threads[-1].start()
        return job.result

    def close(self) -> None:
        """Abandon the work not yet begun, and release everyone who waits."""
        self.closed.set()
        self._jobs.put(None)

    def join(self) -> None:
        """After `close`, wait for the work under way."""
        for thread in filter(threading.Thread.is_alive, self._threads):
            thread.join()

    def _serve(self) -> None:
        while (job := self._jobs.get()) and not self.closed.is_set():
            job.run()
            del job  # an idle thread must not keep the last result alive
        self._jobs.put(None)  # wakes the next thread
