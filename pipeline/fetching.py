"""Byte ranges fetched concurrently, for storage where a read has to be waited for."""

import threading
from collections.abc import Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor, wait

from shard_tools.chunk_index import OFFSET_BITS, OFFSET_MASK
from shard_tools.manifest import Shard
from shard_tools.reader import Pending
from shard_tools.store import Buffer, Store

_REMOTE_REQUESTS = 32
_LOCAL_REQUESTS = 4  # more would only make a disk seek


class RangeFetcher:
    """Belongs to one pass over the data. Closing it releases every waiter, even from a stalled server."""

    def __init__(self, store: Store, shards: Sequence[Shard]) -> None:
        self._store, self._shards = store, shards
        self._threads = ThreadPoolExecutor(
            _LOCAL_REQUESTS if store.folder else _REMOTE_REQUESTS, "playshards-fetch"
        )
        self._closed = threading.Event()

    def fetch(self, address: int, size: int) -> Pending:
        shard, offset = self._shards[address >> OFFSET_BITS], address & OFFSET_MASK
        future = self._threads.submit(self._store.read, shard, offset, size, self._closed)

        def result() -> Buffer:
            while not future.done():
                if self._closed.is_set():
                    raise CancelledError
                wait([future], timeout=0.1)
            return future.result()

        return result

    def close(self) -> None:
        self._closed.set()
        self._threads.shutdown(wait=False, cancel_futures=True)
