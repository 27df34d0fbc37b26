"""Byte ranges fetched concurrently, for storage where a read has to be waited for."""

from collections.abc import Sequence
from functools import partial

from playshards.pipeline.threads import ThreadPool
from playshards.shard_tools.format.chunk_index import OFFSET_BITS, OFFSET_MASK
from playshards.shard_tools.format.field_reader import Pending
from playshards.shard_tools.format.split import Split

_REMOTE_REQUESTS = 32
_LOCAL_REQUESTS = 4  # more would only make a disk seek


def fetching_threads(splits: Sequence[Split]) -> ThreadPool:
    """Close them without `join`, so that a stalled server holds up nothing."""
    local = all(split.store.folder for split in splits)
    return ThreadPool("playshards-fetch", _LOCAL_REQUESTS if local else _REMOTE_REQUESTS)


class RangeFetcher:
    def __init__(self, split: Split, threads: ThreadPool) -> None:
        self._store, self._shards, self._threads = split.store, split.manifest.shards, threads

    def fetch(self, address: int, size: int) -> Pending:
        shard, offset = self._shards[address >> OFFSET_BITS], address & OFFSET_MASK
        return self._threads.start(partial(self._store.read, shard, offset, size, self._threads.closed))
