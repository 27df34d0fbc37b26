"""Objects that live in child processes and whose methods the parent calls.

The parent owns the children from `ChildProcesses(...)` until `close()`. A child has at most one call
outstanding, so neither side can block the other on a full pipe. A child that raises, dies or stays
silent past the timeout becomes a RolloutError; a child whose parent is gone exits.

Children are fresh interpreters: CUDA and EGL do not survive a fork, and spawn would run the user's script
again, which fails without a main guard and in notebooks. That rules out whatever builds on multiprocessing,
such as Gymnasium's AsyncVectorEnv and ProcessPoolExecutor.
"""

import contextlib
import functools
import json
import os
import signal
import subprocess
import sys
import time
import traceback
import warnings
from collections.abc import Callable, Iterator, Sequence
from multiprocessing.connection import Connection, Pipe, wait
from typing import Any

import cloudpickle

# Blocking gym_notices spares the user one more copy of gym's retirement notice per child.
_START_CHILD = (
    "import json, sys; sys.path[:] = json.loads(sys.argv[1]); sys.modules['gym_notices'] = None; "
    "from playshards.envs.rollouts.processes import serve; serve(int(sys.argv[2]))"
)
POLL_SECONDS = 0.5
GRACE_SECONDS = 5.0
# Past its timeout, a child has this long to say that it was the policy that hung.
LATE_SECONDS = 1.5
# Importing torch from a network file system can take minutes, however quick a rollout is.
STARTUP_SECONDS = 600.0
TIMEOUT_SECONDS = 600


class RolloutError(RuntimeError):
    """A simulator process raised, died or stopped answering, or a policy failed or hung.

    The message's first line says which. `process` is the number of the simulator process, if one failed.
    """

    def __init__(self, message: str = "", process: int | None = None) -> None:
        super().__init__(message)
        self.process = process


def checked_timeout(timeout: float | None, processes: int) -> float | None:
    if timeout is not None and not timeout > 0:
        raise ValueError(f"timeout must be a positive number of seconds or None, got {timeout}")
    if not processes and timeout not in (None, TIMEOUT_SECONDS):
        warnings.warn("With processes=0, timeout has no effect on the simulator.", stacklevel=3)
    return timeout


def startup_timeout(timeout: float | None) -> float | None:
    """The time allowed for starting a process or building a policy."""
    if timeout is None:
        return None
    return max(timeout, STARTUP_SECONDS)


def serve(descriptor: int) -> None:
    """A child's life: build the object that the first message describes, then answer calls on it."""
    os.set_inheritable(descriptor, False)
    # Ctrl-C reaches the whole process group; the parent decides what happens to us.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    connection = Connection(descriptor)
    served = None
    with contextlib.suppress(EOFError, ConnectionError):
        while True:
            message = connection.recv_bytes()
            try:
                method, arguments = cloudpickle.loads(message)
                if served is None:
                    served = method()
                    result = None
                else:
                    result = getattr(served, method)(*arguments)
                reply = cloudpickle.dumps((True, result))
            except Exception as error:
                cause = f"{type(error).__name__}: {error}\n\n{traceback.format_exc()}"
                reply = cloudpickle.dumps((False, cause))
            connection.send_bytes(reply)
    if served is not None:
        served.close()


class _Child:
    def __init__(self, number: int) -> None:
        self.number = number
        self.name = f"Simulator process {number}"
        self.connection, theirs = Pipe()
        with theirs:
            search_path = json.dumps([str(entry) for entry in sys.path])
            self.process = subprocess.Popen(
                [sys.executable, "-c", _START_CHILD, search_path, str(theirs.fileno())],
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
            )
        self.asked_at = time.monotonic()

    def ask(self, method: Any, *arguments: Any) -> None:
        message = cloudpickle.dumps((method, arguments))
        try:
            self.connection.send_bytes(message)
        except ConnectionError:
            raise self.obituary() from None
        self.asked_at = time.monotonic()

    def answer(self) -> Any:
        try:
            succeeded, value = cloudpickle.loads(self.connection.recv_bytes())
        except (EOFError, ConnectionError):
            raise self.obituary() from None
        if not succeeded:
            raise RolloutError(f"{self.name} raised {value}", self.number)
        return value

    def obituary(self) -> RolloutError:
        code = self.stop(GRACE_SECONDS)
        cause = f"exited with code {code}"
        if code < 0:
            cause = f"was killed by signal {-code} ({signal.strsignal(-code)})"
        return self.failure(f"{cause}. Its own output is above, if any.")

    def failure(self, what: str) -> RolloutError:
        return RolloutError(f"{self.name} (pid {self.process.pid}) {what}", self.number)

    def stop(self, patience: float) -> int:
        self.connection.close()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(patience)
        self.process.kill()
        return self.process.wait()


class ChildProcesses:
    """`count` processes that each hold a `make_object()`, which must have a `close` method.

    With a count of 0 there is one object, in this process.
    """

    def __init__(self, make_object: Callable[[], Any], count: int, timeout: float | None) -> None:
        self._timeout = timeout
        self._local: Any = None
        if count == 0:
            self._local = make_object()
        self._local_call: Callable[[], Any] = make_object
        self._children: list[_Child] = []
        self._asked: list[_Child] = []  # oldest first, so that no process is starved
        try:
            for number in range(count):
                self._children.append(_Child(number))
            if count:
                self.set_up(make_object)
        except BaseException:
            self.close(patience=0)
            raise

    def __len__(self) -> int:
        return len(self._children) or 1

    def ask(self, process: int, method: Any, *arguments: Any) -> None:
        """Start a call in a process that has answered its last one."""
        if self._local is not None:
            self._local_call = functools.partial(getattr(self._local, method), *arguments)
        else:
            self._children[process].ask(method, *arguments)
            self._asked.append(self._children[process])

    def next_answer(self) -> tuple[int, Any]:
        """Wait for any call to end, and return its process and its result."""
        if self._local is not None:
            return 0, self._local_call()
        child = self._first_to_answer()
        self._asked.remove(child)
        return child.number, child.answer()

    def answers_within(self, seconds: float) -> bool:
        """Wait that long at most for a call to end."""
        return bool(wait([child.connection for child in self._asked], max(0.0, seconds)))

    def set_up(self, method: Any, *arguments: Any) -> None:
        """Make the same call in every process, and wait for all as patiently as for their start."""
        timeout = self._timeout
        self._timeout = startup_timeout(timeout)
        for process in range(len(self)):
            self.ask(process, method, *arguments)
        for _ in range(len(self)):
            self.next_answer()
        self._timeout = timeout

    def map_unordered(self, method: str, items: Sequence[Any]) -> Iterator[tuple[int, Any]]:
        """Yield `(i, method(items[i]))` as results come, giving each item to the next free process."""
        waiting = list(enumerate(items))[::-1]
        busy: dict[int, int] = {}
        while waiting or busy:
            for process in range(len(self)):
                if waiting and process not in busy:
                    busy[process], item = waiting.pop()
                    self.ask(process, method, item)
            process, result = self.next_answer()
            yield busy.pop(process), result

    def close(self, patience: float = GRACE_SECONDS) -> None:
        if self._local is not None:
            self._local.close()
        for child in self._children:
            child.connection.close()
        for child in self._children:
            child.stop(patience)
        self._local = None
        self._children = []
        self._asked = []

    def __enter__(self) -> "ChildProcesses":
        return self

    def __exit__(self, error_type: type | None, *_: object) -> None:
        if error_type:
            self.close(patience=0)
        else:
            self.close()

    def _first_to_answer(self) -> _Child:
        while True:
            ready = wait([child.connection for child in self._asked], POLL_SECONDS)
            silent = [child for child in self._asked if child.connection not in ready]
            for child in silent:
                # A process that the child forked can keep the pipe open after the child's death.
                if child.process.poll() is not None and not child.connection.poll():
                    raise child.obituary()
                if (limit := self._timeout) and time.monotonic() - child.asked_at > limit + LATE_SECONDS:
                    raise child.failure(f"gave no answer in {limit:g} s. If it is slow, raise `timeout`.")
            if ready:
                return next(child for child in self._asked if child.connection in ready)
