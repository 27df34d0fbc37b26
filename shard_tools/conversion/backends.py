"""Where shard tasks run: in this process, in a pool of processes, or on Ray."""

import multiprocessing
import os
import signal
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, ProcessPoolExecutor, wait
from concurrent.futures.process import BrokenProcessPool
from contextlib import ExitStack, contextmanager, suppress
from multiprocessing.connection import Connection
from typing import Any

from playshards.shard_tools.errors import ShardError

BACKENDS = ("local", "ray")

Submit = Callable[[Callable[[], Any]], Future]


class Workers:
    def __init__(self, submit: Submit, in_flight: int) -> None:
        self._submit, self._in_flight = submit, in_flight

    def run(self, calls: Iterable[Callable[[], Any]]) -> Iterator[tuple[int, Any]]:
        """Each call's position and result, as it finishes. Calls are drawn only as workers near them."""
        running: dict[Future, int] = {}

        def finished() -> Iterator[tuple[int, Any]]:
            for future in wait(running, return_when=FIRST_COMPLETED).done:
                yield running.pop(future), future.result()

        for position, call in enumerate(calls):
            running[self._submit(call)] = position
            if len(running) >= self._in_flight:
                yield from finished()
        while running:
            yield from finished()


@contextmanager
def workers(backend: str, jobs: int) -> Iterator[Workers]:
    with ExitStack() as stack:
        if backend == "ray":
            yield stack.enter_context(_ray_workers())
        elif jobs > 1:
            yield stack.enter_context(_process_workers(jobs))
        else:
            yield Workers(_run_here, 1)


def _run_here(call: Callable[[], Any]) -> Future:
    future: Future = Future()
    future.set_result(call())
    return future


def _exit_with_parent(lifeline: Connection) -> None:
    """Workers stop when the parent closes the pipe or is killed, so none is left writing on its own."""

    def watch() -> None:
        with suppress(EOFError):
            lifeline.recv()
        os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=watch, daemon=True).start()


@contextmanager
def _process_workers(jobs: int) -> Iterator[Workers]:
    context = multiprocessing.get_context("spawn")  # a fork would hand each worker the whole listing
    lifeline, held_end = context.Pipe(duplex=False)
    with lifeline, held_end, ProcessPoolExecutor(jobs, context, _exit_with_parent, (lifeline,)) as pool:
        try:
            yield Workers(pool.submit, 2 * jobs)
        except BrokenProcessPool:
            raise ShardError(
                "a conversion process died, perhaps for lack of memory. Run the same command to carry on."
            ) from None
        except BaseException:
            held_end.close()
            raise


@contextmanager
def _ray_workers() -> Iterator[Workers]:
    try:
        import ray
    except ImportError:
        raise ShardError("the Ray back end needs Ray: install playshards with its `ray` extra") from None

    def submit(call: Callable[[], Any]) -> Future:
        references.append(remote.remote(call))
        return references[-1].future()

    connects_here = not ray.is_initialized()
    references: list[Any] = []
    remote: Any = ray.remote(lambda call: call())
    if connects_here:
        try:
            ray.init(os.environ.get("RAY_ADDRESS", "auto"))
        except ConnectionError:
            raise ShardError("no Ray cluster was found: run `ray start --head`, or set RAY_ADDRESS") from None
    try:
        yield Workers(submit, in_flight=4096)
    except ray.exceptions.RayError as error:
        cause = getattr(error, "cause", error)
        raise cause if isinstance(cause, ShardError) else ShardError(f"a Ray task failed: {error}") from None
    finally:
        for reference in references:
            ray.cancel(reference)
        if connects_here:
            ray.shutdown()
