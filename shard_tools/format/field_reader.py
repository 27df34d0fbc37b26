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

from playshards.shard_tools.codecs.lossless import short_chunk_frames
from playshards.shard_tools.codecs.raw_chunks import raw_layout
from playshards.shard_tools.errors import ShardError
from playshards.shard_tools.fields import Field
from playshards.shard_tools.format.chunk_index import OFFSET_BITS, OFFSET_MASK, ChunkIndex
from playshards.shard_tools.format.manifest import Shard
from playshards.shard_tools.storage.store import Buffer, Store

Pending = Callable[[], Buffer]

_CHEAP_SURPLUS = 3
_MOST_BLOCKS = 512  # with their headers, as many buffers as one read can fill
_DISCARDED = [memoryview(bytearray(size)) for size in range(16)]  # never read, so threads may share them


class Fetcher(Protocol):
    def fetch(self, address: int, size: int) -> Pending:
        """Start getting these bytes, and return a function that waits for them."""


class _Workspace(threading.local):
    def __init__(self) -> None:
        self.open_stream = zstandard.ZstdDecompressor().stream_reader
        self.memory = np.empty(0, np.uint8).data

    def scratch(self, size: int) -> memoryview:
        if len(self.memory) < size:
            self.memory = np.empty(size + size // 2, np.uint8).data
        return self.memory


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
        """Fill a contiguous array with as many windows as it holds, from this one on.

        It is filled backwards. So the unwanted frames at a chunk's start can go into the slots before the
        wanted ones, which are written later, and nothing has to be copied out of a scratch buffer.
        """
        store, shards, stride = self._store, self._shards, self._field.frame_bytes
        plan, pending, open_stream = self._plan, self._pending, _workspace.open_stream
        if not stride:
            return
        # Decoding empties the CPU's caches, so each Python call below costs several times the usual.
        # Hence the plain locals and memoryviews, and the slow path only after a checksum has failed.
        slots = out.reshape(-1).view(np.uint8).reshape(-1, stride)
        slot_bytes, first_slot = slots.reshape(-1).data, first_window * self.shape[1]
        scratch = _workspace.scratch(0 if pending else plan.largest_read)
        numbers = range(plan.window_reads[first_window], plan.window_reads[first_window + len(out)])
        cold = False  # whether the page cache has missed
        for number in reversed(numbers):
            address, size, seed, checksum, first_piece, end_piece = read = plan.reads[number]
            shard, offset = shards[address >> OFFSET_BITS], address & OFFSET_MASK
            data = None  # stays so if the frames are read in place
            if pending:
                data = memoryview(pending[number]())
            elif not self._read_in_place(read, slot_bytes, first_slot, wait=cold):
                data = scratch[:size]
                if not (cold or store.read_into(shard, offset, size, [data], wait=False)):
                    cold = True
                    for later, length, *_ in reversed(plan.reads[numbers.start : number + 1]):
                        store.announce(shards[later >> OFFSET_BITS], later & OFFSET_MASK, length)
                if cold and not store.read_into(shard, offset, size, [data], wait=True):
                    data = memoryview(store.read(shard, offset, size))
            if data is not None and crc32(data, seed) != checksum:
                data = memoryview(store.read_again(shard, offset, size, seed, checksum))
            for begin, end, frames, skip, count, slot, repeats in reversed(
                plan.pieces[first_piece:end_piece]
            ):
                slot -= first_slot
                if data is not None:
                    # Stopping inside a chunk costs zstd an inner copy, dearer than a few more frames.
                    surplus = frames - skip - count
                    stop = slot + count + (surplus if surplus <= min(repeats, _CHEAP_SURPLUS) else 0)
                    target = slot_bytes[(slot - skip if skip <= slot else slot) * stride : stop * stride]
                    try:
                        stream = open_stream(data[begin:end], end - begin, True)
                        if skip > slot:
                            stream.seek(skip * stride)
                        # zstandard reports truncated input only through a short count.
                        if stream.readinto(target) != len(target):
                            raise zstandard.ZstdError("a chunk is shorter than the index says")
                    except zstandard.ZstdError as error:
                        raise ShardError(f"{store.where(shard.name)} cannot be decoded: {error}") from None
                if repeats:
                    slots[slot + count : slot + count + repeats] = slots[slot + count - 1]

    def _read_in_place(self, read: list[int], slot_bytes: memoryview, first_slot: int, wait: bool) -> bool:
        """Read a run of raw chunks straight into the slots, if it is one and fits there whole.

        Its checksum is taken with the headers that we expect, so a match also proves that it was raw.
        """
        address, size, running, checksum, first_piece, end_piece = read
        _, _, frames, skip, count, slot, repeats = self._plan.pieces[first_piece]
        stride, begin = self._field.frame_bytes, slot - first_slot - skip
        if (
            size <= frames * stride
            or end_piece - first_piece > 1
            or begin < 0
            or frames > skip + count + repeats
        ):
            return False
        chunks, rest = divmod(frames, step := short_chunk_frames(self._field))
        one = raw_layout(step * stride)
        if rest or size != chunks * one.stored_bytes or chunks * len(one.spans) > _MOST_BLOCKS:
            return False
        headers, spans, _ = raw_layout(step * stride, chunks)
        target = slot_bytes[begin * stride :]
        blocks = [target[span] for span in spans]
        buffers = 2 * blocks
        buffers[::2], buffers[1::2] = [_DISCARDED[len(header)] for header in headers], blocks
        if not self._store.read_into(
            self._shards[address >> OFFSET_BITS], address & OFFSET_MASK, size, buffers, wait
        ):
            return False
        for header, block in zip(headers, blocks):
            running = crc32(block, crc32(header, running))
        return running == checksum
