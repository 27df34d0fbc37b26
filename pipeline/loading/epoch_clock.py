"""The epoch number of a stream, shared between a training process and its DataLoader workers.

Workers hold copies of the stream, and persistent ones never hear of `set_epoch`, so the number lives in
a small locked file that they inherit. The file has no name, so nothing that clears a folder can remove it.
It has an entry per training process, which keeps ranks apart even if they got the same stream. The first
worker to begin a pass takes the next epoch for it, and the others look it up.
"""

import fcntl
import itertools
import json
import multiprocessing
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from multiprocessing.context import get_spawning_popen
from multiprocessing.reduction import DupFd
from typing import Any

from torch.utils.data import get_worker_info

from playshards.shard_tools.storage.open_files import OpenFile

_REMEMBERED_PASSES = 16

# Counts this process's forks. A child inherits the count, and so knows its own number.
_forks = itertools.count()
os.register_at_fork(after_in_parent=_forks.__next__)


class EpochClock:
    """Child processes share their parent's clock. A copy or a pickle counts for itself."""

    def __init__(self) -> None:
        self._next = 0  # what this copy last knew, for a process that has no entry yet
        self._own_passes = 0
        self._spawned = 0
        self._child_number: int | None = None
        self._file = _nameless_file()

    def __getstate__(self) -> dict[str, Any]:
        if not get_spawning_popen():
            return {**vars(self), "_file": None}
        self._spawned += 1
        return {**vars(self), "_file": DupFd(self._file.fileno()), "_child_number": self._spawned}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._file = OpenFile(state["_file"].detach(), "r+") if state["_file"] else _nameless_file()

    def set(self, epoch: int) -> None:
        """Choose the epoch of the next pass."""
        with self._shared() as state:
            state["next"] = epoch

    def begin_pass(self) -> int:
        """The epoch of the pass that this process or worker is beginning."""
        worker = get_worker_info()
        self._own_passes += 1
        with self._shared() as state:
            if worker and (epoch := self._join(state, worker)) is not None:
                return epoch
            state["next"] += 1
            return state["next"] - 1

    def _join(self, state: dict[str, Any], worker: Any) -> int | None:
        """The epoch of this worker's pass, if another worker has begun it. Otherwise it records the pass.

        A pass's workers share a base seed, but reseeding repeats it, and a worker that is slow to start may
        never join. They are also started in a row, which tells two such passes apart.
        """
        if self._child_number is None:
            self._child_number = next(_forks)
        token = [worker.seed - worker.id, worker.num_workers, self._own_passes]
        first_child = self._child_number - worker.id
        for earlier in state["passes"]:
            in_a_row = abs(earlier["first"] - first_child) < worker.num_workers
            if earlier["token"] == token and in_a_row and worker.id not in earlier["joined"]:
                earlier["joined"].append(worker.id)
                return earlier["epoch"]
        begun = {"token": token, "first": first_child, "epoch": state["next"], "joined": [worker.id]}
        state["passes"] = [*state["passes"], begun][-_REMEMBERED_PASSES:]
        return None

    @contextmanager
    def _shared(self) -> Iterator[dict[str, Any]]:
        parent = multiprocessing.parent_process() if get_worker_info() else None
        descriptor = self._file.fileno()
        try:
            fcntl.lockf(descriptor, fcntl.LOCK_EX)  # held by the process, and freed if it is killed
            size = os.fstat(descriptor).st_size
            entries = json.loads(os.pread(descriptor, size, 0) or "{}")
            trainer = str(parent.pid if parent else os.getpid())
            state = entries.setdefault(trainer, {"next": self._next, "passes": []})
            yield state
            self._next = state["next"]
            os.pwrite(descriptor, json.dumps(entries).encode().ljust(size), 0)
        finally:
            fcntl.lockf(descriptor, fcntl.LOCK_UN)


def _nameless_file() -> OpenFile:
    if hasattr(os, "memfd_create"):  # Linux; it needs no temporary folder, which may be full or gone
        return OpenFile(os.memfd_create("playshards-epoch"), "r+")
    with tempfile.TemporaryFile() as file:
        return OpenFile(os.dup(file.fileno()), "r+")
