"""Byte ranges fetched concurrently, for storage where a read has to be waited for."""

from collections.abc import Sequence
from functools import partial

from playshards.pipeline.threads import Background
from playshards.shard_tools.format.chunk_index import OFFSET_BITS, OFFSET_MASK
from playshards.shard_tools.format.field_reader import Pending
from playshards.shard_tools.format.manifest import Shard
from playshards.shard_tools.storage.store import Store

_REMOTE_REQUESTS = 32
_LOCAL_REQUESTS = 4  # more would only make a disk seek


class RangeFetcher:
    """Belongs to one pass over the data, and is given requests by one thread."""

    def __init__(self, store: Store, shards: Sequence[Shard]) -> None:
        self._store, self._shards = store, shards
        self._threads = Background("playshards-fetch", _LOCAL_REQUESTS if store.folder else _REMOTE_REQUESTS)

    def fetch(self, address: int, size: int) -> Pending:
        shard, offset = self._shards[address >> OFFSET_BITS], address & OFFSET_MASK
        return self._threads.start(partial(self._store.read, shard, offset, size, self._threads.closed))

    def close(self) -> None:
        """Requests under way are not waited for, so that a stalled server holds up nothing."""
        self._threads.close()
