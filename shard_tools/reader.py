"""Chunks to frames: read, check and decode straight into the caller's array.

This is the hot loop. Reading, checksums, decoding and copying all release the GIL. Each thread owns a
decompressor and two scratch buffers; a `FrameRequest` is immutable, so threads share its windows out.
"""

import threading
from collections.abc import Callable, Sequence
from typing import Protocol

import numpy as np
import zstandard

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
        self.compressed = np.empty(0, np.uint8).data
        self.decoded = np.empty(0, np.uint8)


_workspace = _Workspace()


class FieldReader:
    def __init__(self, store: Store, shards: Sequence[Shard], field: Field, index: ChunkIndex) -> None:
        self.store, self.shards, self.field, self.index = store, shards, field, index

    def request(self, rows: np.ndarray, fetcher: Fetcher | None = None) -> "FrameRequest":
        """Prepare to read (windows, positions) rows. With a fetcher, their bytes start to arrive now."""
        return FrameRequest(self, rows, fetcher)


class FrameRequest:
    def __init__(self, reader: FieldReader, rows: np.ndarray, fetcher: Fetcher | None) -> None:
        self._reader = reader
        self.shape = (*rows.shape, *reader.field.shape)
        self._plan = reader.index.plan(rows)
        self._pending = fetcher and [fetcher.fetch(address, size) for address, size, *_ in self._plan.reads]

    def result(self) -> np.ndarray:
        frames = np.empty(self.shape, self._reader.field.dtype)
        self.fill(frames, 0, len(frames))
        return frames

    def fill(self, out: np.ndarray, first_window: int, end_window: int) -> None:
        """Write some of the windows into a contiguous array of `self.shape`, and nothing outside them."""
        store, shards, frame_bytes = self._reader.store, self._reader.shards, self._reader.field.frame_bytes
        if not frame_bytes:
            return
        plan, workspace = self._plan, _workspace
        slots = out.reshape(-1).view(np.uint8).reshape(-1, frame_bytes)
        for number in range(plan.window_reads[first_window], plan.window_reads[end_window]):
            address, size, seed, checksum, first_piece, end_piece = plan.reads[number]
            shard, offset = shards[address >> OFFSET_BITS], address & OFFSET_MASK
            if self._pending:
                data = self._pending[number]()
            else:
                if len(workspace.compressed) < size:
                    workspace.compressed = np.empty(2 * size, np.uint8).data
                data = store.read_into(shard, offset, workspace.compressed[:size])
            data = memoryview(store.read_checked(shard, offset, size, seed, checksum, data))

            in_scratch = -1
            for begin, end, frames, skip, count, slot, repeats in plan.pieces[first_piece:end_piece]:
                if skip == 0 and frames <= count + repeats:
                    self._decode(shard, data[begin:end], slots[slot : slot + frames])
                else:
                    if len(workspace.decoded) < frames * frame_bytes:
                        workspace.decoded = np.empty(frames * frame_bytes, np.uint8)
                    scratch = workspace.decoded[: frames * frame_bytes].reshape(frames, frame_bytes)
                    if in_scratch != begin:
                        self._decode(shard, data[begin:end], scratch)
                        in_scratch = begin
                    slots[slot : slot + count] = scratch[skip : skip + count]
                if repeats:
                    slots[slot + count : slot + count + repeats] = slots[slot + count - 1]

    def _decode(self, shard: Shard, chunks: memoryview, out: np.ndarray) -> None:
        try:
            # zstandard reports truncated input only through a short count.
            if _workspace.open_stream(chunks, read_across_frames=True).readinto(out.data) == out.size:
                return
            cause = "a chunk is shorter than the index says"
        except zstandard.ZstdError as error:
            cause = str(error)
        raise ShardError(f"{self._reader.store.where(shard.name)} cannot be decoded: {cause}")
