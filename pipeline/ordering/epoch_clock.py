"""The epoch number of a stream, shared between a training process and its DataLoader workers.

Workers hold copies of the stream, and persistent ones never hear of `set_epoch`, so the number lives in
a small locked file. There is one file per training process, which keeps ranks apart even if they got the
same stream. The first worker to begin a pass takes the next epoch for it, and the others look it up.
"""

import json
import multiprocessing
import os
import secrets
import shutil
import tempfile
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock
from torch.utils.data import get_worker_info

_REMEMBERED_PASSES = 16


def _remove(folder: Path, owner: int) -> None:
    if os.getpid() == owner:
        shutil.rmtree(folder, ignore_errors=True)


class EpochClock:
    def __init__(self) -> None:
        self._next = 0  # what this copy last knew, for a process that has no file yet
        self._own_passes = 0
        self._take_new_folder()

    def _take_new_folder(self) -> None:
        self._creator = os.getpid()
        self._folder = Path(tempfile.gettempdir()) / f"playshards-epoch-{secrets.token_hex(8)}"
        weakref.finalize(self, _remove, self._folder, self._creator)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if self._creator == os.getpid():  # a copy within one process counts for itself
            self._take_new_folder()

    def set(self, epoch: int) -> None:
        with self._shared() as state:
            state["next"] = epoch

    def begin_pass(self) -> int:
        worker = get_worker_info()
        self._own_passes += 1
        # A pass's workers share a base seed. Reseeding can repeat it, so each may join a pass only once.
        token = [worker.seed - worker.id, worker.num_workers, self._own_passes] if worker else None
        with self._shared() as state:
            for earlier in state["passes"]:
                if worker and earlier["token"] == token and worker.id not in earlier["joined"]:
                    earlier["joined"].append(worker.id)
                    return earlier["epoch"]
            epoch = state["next"]
            state["next"] += 1
            if worker:
                begun = {"token": token, "epoch": epoch, "joined": [worker.id]}
                state["passes"] = [*state["passes"], begun][-_REMEMBERED_PASSES:]
            return epoch

    @contextmanager
    def _shared(self) -> Iterator[dict[str, Any]]:
        parent = multiprocessing.parent_process() if get_worker_info() else None
        path = self._folder / f"{parent.pid if parent else os.getpid()}.json"
        self._folder.mkdir(mode=0o700, exist_ok=True)
        with FileLock(path.with_suffix(".lock")):
            state: Any = json.loads(path.read_text()) if path.exists() else {"next": self._next, "passes": []}
            yield state
            self._next = state["next"]
            path.with_suffix(".new").write_text(json.dumps(state))
            path.with_suffix(".new").replace(path)
