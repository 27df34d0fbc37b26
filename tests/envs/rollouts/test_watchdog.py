import contextlib
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from playshards.envs import RolloutError
from playshards.envs.rollouts.watchdog import Watchdog

pytestmark = pytest.mark.slow


@pytest.fixture
def watchdog():
    with contextlib.closing(Watchdog()) as watchdog:
        yield watchdog


def test_a_call_that_retries_for_ever_is_ended_and_the_next_is_not(watchdog):
    handler = signal.getsignal(signal.SIGURG)
    with (
        pytest.raises(RolloutError, match="The call gave no answer"),
        watchdog.limit(0.1, "The call"),
    ):
        while True:
            with contextlib.suppress(Exception):
                time.sleep(600)
    for seconds in (None, 5):
        with watchdog.limit(seconds, "The next call"):
            time.sleep(0.3)
    assert signal.getsignal(signal.SIGURG) == handler


def test_a_call_that_no_signal_reaches_is_named_all_the_same(watchdog, capsys):
    def call():
        with watchdog.limit(0.1, "The call"):
            while not (printed := capsys.readouterr().err):
                time.sleep(0.05)
        return printed

    with ThreadPoolExecutor(1) as pool:
        assert "The call gave no answer in 0.1 s" in pool.submit(call).result()
