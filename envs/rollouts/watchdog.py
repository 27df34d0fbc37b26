"""A time limit on a call that has to run in the caller's own thread.

A policy cannot move to another thread, where it would lose its CUDA device and its autocast. So a second
thread watches the clock, and interrupts the call with SIGURG: SIGALRM and SIGUSR1 often have other uses.
"""

import contextlib
import signal
import sys
import threading
import time
import traceback
from collections.abc import Iterator

from playshards.envs.rollouts.processes import RolloutError


class _Overdue(BaseException):
    """No Exception, so that a policy that retries for ever does not swallow it."""


class Watchdog:
    def __init__(self) -> None:
        self._call: tuple[float, int, str] | None = None  # its deadline, its thread, and the complaint
        self._verdict = ""
        self._closed = threading.Event()
        threading.Thread(target=self._patrol, name="playshards-watchdog", daemon=True).start()

    @contextlib.contextmanager
    def limit(self, seconds: float | None, what: str, since: float | None = None) -> Iterator[None]:
        """Raise a RolloutError if the block still runs `seconds` from now, or from the time `since`."""
        on_main = threading.current_thread() is threading.main_thread()  # only that one takes signals
        previous = None
        if on_main:
            previous = signal.signal(signal.SIGURG, self._interrupt)
        try:
            if seconds is not None:
                # A quick call is not to blame for time that was spent before it.
                now = time.monotonic()
                self._verdict = ""
                deadline = max((since or now) + seconds, now + min(seconds, 1))
                self._call = deadline, threading.get_ident(), f"{what} gave no answer in {seconds:g} s"
            yield
        except _Overdue as overdue:
            raise RolloutError(str(overdue)) from overdue
        finally:
            self._call = None
            if on_main:
                signal.signal(signal.SIGURG, previous or signal.SIG_DFL)

    def close(self) -> None:
        self._closed.set()

    def _interrupt(self, *_: object) -> None:
        if self._call and self._verdict:
            raise _Overdue(self._verdict)

    def _patrol(self) -> None:
        while not self._closed.wait(0.2):
            if (call := self._call) and not self._verdict and time.monotonic() > call[0]:
                place = traceback.extract_stack(sys._current_frames()[call[1]])[-1]  # noqa: SLF001
                self._verdict = (
                    f"{call[2]}. It was at {place.filename}:{place.lineno}. "
                    "If it is only slow, raise `timeout`."
                )
                signal.pthread_kill(call[1], signal.SIGURG)
                if not self._closed.wait(0.5) and self._call is call:
                    print(f"{self._verdict} The call cannot be interrupted.", file=sys.stderr, flush=True)
