"""Sharing one batch's tasks among threads, with as few wake-ups as possible.

An executor's `map` wakes the caller after every task. With all cores busy, that preempts a thread which
may hold the GIL, and cost the loader a third of its rate.
"""

from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor, wait

Task = Callable[[], object]


def run_alone(tasks: Sequence[Task]) -> None:
    for task in tasks:
        task()


class Team:
    """The calling thread works through its tasks, and idle helpers take from the same queue."""

    def __init__(self, helpers: int) -> None:
        self._count = helpers
        self.shares = 1 + 4 * helpers  # enough tasks to even out, and none more where nobody helps
        self._helpers = ThreadPoolExecutor(max(1, helpers), "playshards-decode")
        self._closed = False

    def run(self, tasks: Sequence[Task]) -> None:
        queue = deque(tasks)

        def work() -> None:
            while not self._closed:
                try:
                    task = queue.popleft()
                except IndexError:
                    return
                task()
            raise CancelledError

        helping = [self._helpers.submit(work) for _ in range(min(self._count, len(queue) - 1))]
        try:
            work()
        finally:
            queue.clear()
            started = [future for future in helping if not future.cancel()]
            wait(started)
        for future in started:
            future.result()

    def close(self) -> None:
        """Abandon the tasks not yet begun."""
        self._closed = True
        self._helpers.shutdown()
