"""The epoch number of a stream, shared between a training process and its DataLoader workers.

Workers hold copies of the stream, and persistent ones never hear of `set_epoch`, so the number lives in
a small locked file that they inherit. The file has no name, so nothing that clears a folder can remove it.
It has an entry per training process, which keeps ranks apart even if they got the same stream. The first
worker to begin a pass takes the next epoch for it, and the others look it up.
"""

import fcntl
import json
import multiprocessing
import os
import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from multiprocessing.context import get_spawning_popen
from multiprocessing.reduction import DupFd
from typing import Any

from torch.utils.data import get_worker_info

from playshards.shard_tools.storage.open_files import OpenFile

_REMEMBERED_PASSES = 16


class EpochClock:
    """Child processes share their parent's clock. A copy or a pickle counts for itself."""

    def __init__(self) -> None:
        self._next = 0  # what this copy last knew, for a process that has no entry yet
        self._own_passes = 0
        self._file = _nameless_file()

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_file": DupFd(self._file.fileno()) if get_spawning_popen() else None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._file = OpenFile(state["_file"].detach(), "r+") if state.get("_file") else _nameless_file()

    def set(self, epoch: int) -> None:
        with self._shared() as state:
            state["next"] = epoch

    def begin_pass(self) -> int:
        worker = get_worker_info()
        self._own_passes += 1
        with self._shared() as state:
            if worker:
                # A pass's workers share a base seed, but reseeding repeats it, and a worker that is slow to
                # start may never join. They are also started in a row, which tells two such passes apart.
                token = [worker.seed - worker.id, worker.num_workers, self._own_passes]
                first = _process_number(default=worker.id) - worker.id
                for earlier in state["passes"]:
                    in_a_row = abs(earlier["first"] - first) < worker.num_workers
                    if earlier["token"] == token and in_a_row and worker.id not in earlier["joined"]:
                        earlier["joined"].append(worker.id)
                        return earlier["epoch"]
                begun = {"token": token, "first": first, "epoch": state["next"], "joined": [worker.id]}
                state["passes"] = [*state["passes"], begun][-_REMEMBERED_PASSES:]
            state["next"] += 1
            return state["next"] - 1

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


def _process_number(default: int) -> int:
    """Which of its parent's children this process is, from the name that multiprocessing gave it."""
    numbered = re.search(r"Process-(?:\d+:)*(\d+)$", multiprocessing.current_process().name)
    return int(numbered[1]) if numbered else default
