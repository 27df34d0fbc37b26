"""Getting the bytes of planned reads, and checking each against its checksum."""

import threading
from collections.abc import Callable, Sequence
from typing import Protocol

import numpy as np
from zlib_ng.zlib_ng import crc32

from playshards.shard_tools.codecs.interface import InPlace
from playshards.shard_tools.format.chunk_index import OFFSET_BITS, OFFSET_MASK, ReadPlan
from playshards.shard_tools.format.manifest import Shard
from playshards.shard_tools.storage.store import Buffer, Store

Pending = Callable[[], Buffer]


class Fetcher(Protocol):
    def fetch(self, address: int, size: int) -> Pending:
        """Start getting these bytes, and return a function that waits for them."""


class _Scratch(threading.local):
    memory = np.empty(0, np.uint8).data

    def of_size(self, size: int) -> memoryview:
        if len(self.memory) < size:
            self.memory = np.empty(size + size // 2, np.uint8).data
        return self.memory


_scratch = _Scratch()


class CheckedReads:
    """One thread's walk through a plan's reads, from a later one back to read number `first`."""

    def __init__(
        self, store: Store, shards: Sequence[Shard], plan: ReadPlan, pending: list[Pending] | None, first: int
    ) -> None:
        self._store, self._shards, self._reads, self._pending = store, shards, plan.reads, pending
        self._first, self._scratch = first, _scratch.of_size(0 if pending else plan.largest_read)
        self._cold = False  # whether the page cache has missed

    def get(self, number: int, in_place: InPlace | None) -> memoryview | None:
        """A read's bytes, valid until the thread's next read. None if they went straight into place."""
        address, size, seed, checksum, _, _ = self._reads[number]
        store, shard, offset = self._store, self._shards[address >> OFFSET_BITS], address & OFFSET_MASK
        if self._pending:
            data = memoryview(self._pending[number]())
        else:
            if in_place and store.read_into(shard, offset, size, in_place.buffers, self._cold):
                running = seed
                for part in in_place.checked:
                    running = crc32(part, running)
                if running == checksum:
                    return None
            data = self._scratch[:size]
            if not (self._cold or store.read_into(shard, offset, size, [data], wait=False)):
                self._cold = True
                for later, length, *_ in reversed(self._reads[self._first : number + 1]):
                    store.announce(self._shards[later >> OFFSET_BITS], later & OFFSET_MASK, length)
            if self._cold and not store.read_into(shard, offset, size, [data], wait=True):
                data = memoryview(store.read(shard, offset, size))
        if crc32(data, seed) == checksum:
            return data
        return memoryview(store.read_again(shard, offset, size, seed, checksum))
