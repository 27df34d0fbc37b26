"""The one thread pool. A training loop can hand it work, and wait, with Ctrl-C arriving at any moment.

An executor's futures and semaphore are written in Python. Interrupted midway, they raise another error or
keep a lock for good. Here the caller touches only a queue and locks that are written in C.

Jobs begin in the order they were given, so a job may wait for any earlier one without a deadlock.
"""

import os
import threading
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError
from queue import SimpleQueue
from typing import Any, Generic, TypeVar

T = TypeVar("T")
Task = Callable[[], object]

_LEADERS = 2  # threads that are expected to be busy with jobs of their own, and so cannot help


class ThreadJob(Generic[T]):
    """Work that is done once, by the first thread to try. Calling it waits for the result."""

    def __init__(self, work: Callable[[], T], pool: "ThreadPool") -> None:
        self._work = [work]  # popping is atomic, so only one thread gets it
        self._pool = pool
        self._outcome: tuple[Any, BaseException | None] | None = None
        self._unfinished = threading.Lock()
        self._unfinished.acquire()

    def run(self) -> None:
        try:
            work = self._work.pop()
        except IndexError:
            return
        try:
            self._outcome = (work(), None)
            self._pool.unsettled.discard(self)
        except BaseException as error:
            self._outcome = (None, error)
            if not self._pool.size:  # this is the caller's own thread, so it may be a Ctrl-C
                raise
        finally:
            del work
            self._unfinished.release()

    def __call__(self) -> T:
        if not self._pool.size:
            self.run()
        while self._outcome is None:
            self._pool.check_open()
            if self._unfinished.acquire(timeout=0.1):
                self._unfinished.release()
        if self._outcome[1] is not None:
            raise self._outcome[1]
        return self._outcome[0]

    def abandon(self) -> None:
        """Let go of the work or the error. Either may refer back to this job, and keep a budget alive."""
        self._work.clear()
        self._outcome = None


class ThreadPool:
    """Its threads are daemons, started as needed. With none, a job runs when its result is asked for."""

    def __init__(self, name: str, size: int) -> None:
        self.size = size
        self._name = name
        self._process = os.getpid()
        self._jobs: SimpleQueue[ThreadJob[Any] | None] = SimpleQueue()
        self._threads: list[threading.Thread] = []
        self._unstarted = [None] * size  # popping is atomic, so any thread may start jobs
        self._helpers = max(0, size - _LEADERS)
        self.shares = 1 + 4 * self._helpers  # enough tasks to even out, and none more where nobody helps
        self.closed = threading.Event()
        self.unsettled: set[ThreadJob[Any]] = set()  # the jobs that have not succeeded

    def start(self, work: Callable[[], T]) -> ThreadJob[T]:
        job = ThreadJob(work, self)
        self.unsettled.add(job)
        if self.size:
            self.check_open()
            self._jobs.put(job)
            self._add_thread()
        return job

    def run(self, tasks: Sequence[Task]) -> None:
        """Work through the tasks, while idle threads take from the same queue.

        An executor's `map` would wake the caller after every task. With all cores busy, that preempts a
        thread which may hold the GIL.
        """
        queue = deque(tasks)

        def work() -> None:
            while not self.closed.is_set():
                try:
                    task = queue.popleft()
                except IndexError:
                    return
                task()
            raise CancelledError

        helping = [self.start(work) for _ in range(min(self._helpers, len(queue) - 1))]
        try:
            work()
        finally:
            queue.clear()
        for job in helping:
            job.run()  # at once over, unless a thread has begun it
            job()

    def check_open(self) -> None:
        if os.getpid() != self._process:
            raise RuntimeError(
                "this iterator was begun before a fork, and its threads stayed in the parent process: "
                "begin a new one here, with iter(...)"
            )
        if self.closed.is_set():
            raise CancelledError

    def close(self) -> None:
        """Abandon the work not yet begun, and release everyone who waits."""
        self.closed.set()
        self._jobs.put(None)

    def join(self) -> None:
        """After `close`, wait for the work under way, and let go of the rest."""
        for thread in filter(threading.Thread.is_alive, self._threads):
            thread.join()
        for job in list(self.unsettled):
            job.abandon()
        self.unsettled.clear()

    def _add_thread(self) -> None:
        try:
            self._unstarted.pop()
        except IndexError:
            return
        thread = threading.Thread(target=self._serve, name=self._name, daemon=True)
        self._threads.append(thread)
        thread.start()

    def _serve(self) -> None:
        while (job := self._jobs.get()) and not self.closed.is_set():
            job.run()
            del job  # an idle thread must not keep the last result alive
        self._jobs.put(None)  # wakes the next thread


NO_THREADS = ThreadPool("playshards", 0)
