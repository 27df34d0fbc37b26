"""Byte ranges fetched concurrently, for storage where a read has to be waited for."""

import threading
from collections.abc import Sequence
from concurrent.futures import CancelledError, Future, wait
from queue import SimpleQueue

from shard_tools.chunk_index import OFFSET_BITS, OFFSET_MASK
from shard_tools.manifest import Shard
from shard_tools.reader import Pending
from shard_tools.store import Buffer, Store

_REMOTE_REQUESTS = 32
_LOCAL_REQUESTS = 4  # more would only make a disk seek


class RangeFetcher:
    """Belongs to one pass over the data, and is given requests by one thread.

    Closing it releases every waiter at once. Its threads are daemons, unlike an executor's, so that a
    request to a stalled server does not hold up the end of the process either.
    """

    def __init__(self, store: Store, shards: Sequence[Shard]) -> None:
        self._store, self._shards = store, shards
        self._queue: SimpleQueue[tuple[Future[Buffer], int, int] | None] = SimpleQueue()
        self._unstarted = _LOCAL_REQUESTS if store.folder else _REMOTE_REQUESTS
        self._closed = threading.Event()

    def fetch(self, address: int, size: int) -> Pending:
        future: Future[Buffer] = Future()
        self._queue.put((future, address, size))
        if self._unstarted:
            self._unstarted -= 1
            threading.Thread(target=self._serve, name="playshards-fetch", daemon=True).start()

        def result() -> Buffer:
            while not future.done():
                if self._closed.is_set():
                    raise CancelledError
                wait([future], timeout=0.1)
            return future.result()

        return result

    def close(self) -> None:
        self._closed.set()
        self._queue.put(None)

    def _serve(self) -> None:
        while self._serve_one():
            pass
        self._queue.put(None)  # wakes the next thread

    def _serve_one(self) -> bool:
        request = self._queue.get()
        if request is None or self._closed.is_set():
            return False
        future, address, size = request
        try:
            shard = self._shards[address >> OFFSET_BITS]
            future.set_result(self._store.read(shard, address & OFFSET_MASK, size, self._closed))
        except Exception as error:
            future.set_exception(error)
        return True
