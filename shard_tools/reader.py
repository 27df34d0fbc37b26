"""Chunks to frames: read, check and decode straight into the caller's array.

This is the hot loop. Reading, checksums, decoding and copying all release the GIL. Each thread owns a
decompressor and a scratch buffer; a `FrameRequest` is immutable, so threads share its windows out.
"""

import threading
from collections.abc import Callable, Sequence
from typing import Protocol

import numpy as np
import zstandard
from zlib_ng.zlib_ng import crc32

from shard_tools.chunk_index import OFFSET_BITS, OFFSET_MASK, ChunkIndex
from shard_tools.errors import ShardError
from shard_tools.manifest import Field, Shard
from shard_tools.store import Buffer, Store

Pending = Callable[[], Buffer]


class Fetcher(Protocol):
    def fetch(self, address: int, size: int) -> Pending:
        """Start getting these bytes, and return a function that waits for them."""


class _Workspace(threading.local):
    def __init__(self) -> None:
        self.open_stream = zstandard.ZstdDecompressor().stream_reader
        self.memory = np.empty(0, np.uint8)

    def scratch(self, size: int) -> np.ndarray:
        if len(self.memory) < size:
            self.memory = np.empty(size + size // 2, np.uint8)
        return self.memory[:size]


_workspace = _Workspace()


class FieldReader:
    def __init__(self, store: Store, shards: Sequence[Shard], field: Field, index: ChunkIndex) -> None:
        self.store, self.shards, self.field, self.index = store, shards, field, index

    def request(self, rows: np.ndarray, fetcher: Fetcher | None = None) -> "FrameRequest":
        """Prepare to read (windows, positions) rows. With a fetcher, their bytes start to arrive now."""
        return FrameRequest(self, rows, fetcher)


class FrameRequest:
    def __init__(self, reader: FieldReader, rows: np.ndarray, fetcher: Fetcher | None) -> None:
        # Not the index, so that a request is small enough to send to another process.
        self._store, self._shards, self._field = reader.store, reader.shards, reader.field
        self.shape = (*rows.shape, *reader.field.shape)
        self._plan = reader.index.plan(rows)
        self._pending = fetcher and [fetcher.fetch(address, size) for address, size, *_ in self._plan.reads]

    def result(self, windows: slice | None = None) -> np.ndarray:
        first, end, _ = (windows or slice(None)).indices(self.shape[0])
        frames = np.empty((end - first, *self.shape[1:]), self._field.dtype)
        self.fill(frames, first)
        return frames

    def fill(self, out: np.ndarray, first_window: int) -> None:
        """Fill a contiguous array with as many windows as it holds, from this one on."""
        store, shards, stride = self._store, self._shards, self._field.frame_bytes
        plan, pending, open_stream = self._plan, self._pending, _workspace.open_stream
        if not stride:
            return
        # Decoding empties the CPU's caches, so each Python call below costs several times the usual.
        # Hence the plain locals and memoryviews, and the slow path only after a checksum has failed.
        slots = out.reshape(-1).view(np.uint8).reshape(-1, stride)
        scratch = _workspace.scratch(plan.most_frames * stride + (0 if pending else plan.largest_read))
        spare = scratch[: plan.most_frames * stride].reshape(-1, stride)
        slot_bytes, scratch_bytes, packed = slots.reshape(-1).data, scratch.data, scratch[spare.size :].data
        first_slot = first_window * self.shape[1]
        numbers, announced = (
            range(plan.window_reads[first_window], plan.window_reads[first_window + len(out)]),
            False,
        )
        for number in numbers:
            address, size, seed, checksum, first_piece, end_piece = plan.reads[number]
            shard, offset = shards[address >> OFFSET_BITS], address & OFFSET_MASK
            if pending:
                data = memoryview(pending[number]())
            elif not store.read_into(shard, offset, data := packed[:size], wait=announced):
                if not announced:
                    announced = True
                    for later, length, *_ in plan.reads[number : numbers.stop]:
                        store.announce(shards[later >> OFFSET_BITS], later & OFFSET_MASK, length)
                if not store.read_into(shard, offset, data, wait=True):
                    data = memoryview(store.read(shard, offset, size))
            if crc32(data, seed) != checksum:
                data = memoryview(store.read_again(shard, offset, size, seed, checksum))
            for begin, end, frames, skip, count, slot, repeats in plan.pieces[first_piece:end_piece]:
                slot -= first_slot
                if skip == 0:
                    target = slot_bytes[slot * stride : (slot + count) * stride]
                else:
                    # Stopping early costs zstd an inner copy, which pays only well before the chunk's end.
                    target = scratch_bytes[
                        : (skip + count if 3 * (skip + count) < 2 * frames else frames) * stride
                    ]
                try:
                    # zstandard reports truncated input only through a short count.
                    if open_stream(data[begin:end], end - begin, True).readinto(target) != len(target):
                        raise zstandard.ZstdError("a chunk is shorter than the index says")
                except zstandard.ZstdError as error:
                    raise ShardError(f"{store.where(shard.name)} cannot be decoded: {error}") from None
                if skip:
                    slots[slot : slot + count] = spare[skip : skip + count]
                if repeats:
                    slots[slot + count : slot + count + repeats] = slots[slot + count - 1]
