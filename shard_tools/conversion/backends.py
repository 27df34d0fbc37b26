"""Where tasks run: in this process, in a pool of processes, or on Ray."""

import multiprocessing
import os
import signal
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ProcessPoolExecutor, wait
from concurrent.futures.process import BrokenProcessPool
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from functools import partial
from itertools import islice
from multiprocessing.connection import Connection
from typing import Any, TypeVar

from tqdm import tqdm

from playshards.shard_tools.errors import ShardError
from playshards.shard_tools.extras import require
from playshards.shard_tools.storage import fetched_files

BACKENDS = ("local", "ray")

T = TypeVar("T")


@dataclass(frozen=True)
class Workers:
    submit: Callable[[Callable[[], Any]], Future]
    in_flight: int
    progress: bool  # whether the job shows progress bars

    def map(
        self, label: str, calls: Iterable[Callable[[], T]], sizes: Sequence[int], unit: str
    ) -> Iterator[T]:
        """The calls' results in order, under a bar that counts their sizes. Calls are drawn only when due."""
        running = dict[Future, int]()
        done = dict[int, T]()
        waiting = enumerate(calls)
        with tqdm(desc=label, total=sum(sizes), unit=unit, disable=not (self.progress and sizes)) as bar:
            for position in range(len(sizes)):
                while position not in done:
                    for number, call in islice(waiting, self.in_flight - len(running)):
                        running[self.submit(call)] = number
                    for future in wait(running, return_when=FIRST_COMPLETED).done:
                        done[number := running.pop(future)] = future.result()
                        bar.update(sizes[number])
                yield done.pop(position)


@contextmanager
def workers(backend: str, jobs: int, progress: bool) -> Iterator[Workers]:
    pool: AbstractContextManager[Workers] = nullcontext(Workers(_run_here, 1, progress))
    if backend == "ray":
        pool = _ray_workers(progress)
    elif jobs > 1:
        pool = _process_workers(jobs, progress)
    try:
        with pool as started:
            yield started
    finally:
        fetched_files.clear()  # the local copies of a remote source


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


def _submit(pool: ProcessPoolExecutor, call: Callable[[], Any]) -> Future:
    """Submitting may start a worker, which Ctrl-C would end with a traceback until it ignores that signal."""
    with _ctrl_c_deferred():
        return pool.submit(call)


@contextmanager
def _ctrl_c_deferred() -> Iterator[None]:
    """Hold Ctrl-C back until the block ends. A process that starts meanwhile never gets it."""
    pressed = []
    handler = signal.getsignal(signal.SIGINT)
    # Another thread may take the signal that this one blocks, and Python then calls the handler here.
    swaps_handler = callable(handler) and threading.current_thread() is threading.main_thread()
    if swaps_handler:
        signal.signal(signal.SIGINT, lambda *_: pressed.append(True))
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        if swaps_handler:
            signal.signal(signal.SIGINT, handler)
        if pressed:
            signal.raise_signal(signal.SIGINT)


@contextmanager
def _process_workers(jobs: int, progress: bool) -> Iterator[Workers]:
    context = multiprocessing.get_context("spawn")  # a fork would hand each worker the whole listing
    lifeline, held_end = context.Pipe(duplex=False)
    with lifeline, held_end, ProcessPoolExecutor(jobs, context, _exit_with_parent, (lifeline,)) as pool:
        try:
            yield Workers(partial(_submit, pool), 2 * jobs, progress)
        except BrokenProcessPool:
            raise ShardError(
                "a worker died, perhaps for lack of memory. Run the same command again."
            ) from None
        except BaseException:
            held_end.close()
            raise


@contextmanager
def _ray_workers(progress: bool) -> Iterator[Workers]:
    ray = require("ray", "ray")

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
        yield Workers(submit, 4096, progress)
    except ray.exceptions.RayError as error:
        cause = getattr(error, "cause", error)
        if isinstance(cause, ShardError):
            raise cause from None
        raise ShardError(f"a Ray task failed: {error}") from None
    finally:
        for reference in references:
            ray.cancel(reference)
        if connects_here:
            ray.shutdown()
