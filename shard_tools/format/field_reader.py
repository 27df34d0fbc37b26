"""Putting rows of a field into the caller's array: the index plans, bytes are checked, the codec decodes.

Reading, checksums, decoding and copying all release the GIL. A `FrameRequest` is immutable, so threads
share its windows out.
"""

import numpy as np

from playshards.shard_tools import limits
from playshards.shard_tools.codecs.interface import Slots, UndecodableError
from playshards.shard_tools.codecs.table import CODECS
from playshards.shard_tools.errors import ShardError
from playshards.shard_tools.fields import Field
from playshards.shard_tools.format.checked_reads import CheckedReads, Fetcher, Pending
from playshards.shard_tools.format.chunk_index import OFFSET_BITS, ChunkIndex, Clips
from playshards.shard_tools.format.manifest import Manifest
from playshards.shard_tools.format.packet_index import PacketIndex
from playshards.shard_tools.storage.store import Store

__all__ = ["Fetcher", "FieldReader", "FrameRequest", "Pending"]

_LONG_RUN = 64  # rows; shorter runs are read at once
_LOCAL_READ_BYTES = limits.MIB  # still in the CPU's cache when it is checked and decoded


class FieldReader:
    """One field of a split. *Rows* number the stored frames in order of id, without gaps."""

    def __init__(
        self, store: Store, manifest: Manifest, field: Field, columns: dict[str, np.ndarray], clips: Clips
    ) -> None:
        self.store, self.shards, self.field = store, manifest.shards, field
        if columns["frames"].sum() != clips.first_rows[-1]:
            raise ShardError(
                f"{store.where('')} is damaged: the index of {field.name!r} does not fit the clips"
            )
        self.decoder = CODECS[field.codec].decoder(field)
        self.index = (
            PacketIndex(columns, clips, manifest.streams)
            if field.codec == "video"
            else ChunkIndex(columns, clips, join_chunks=self.decoder.joins_chunks)
        )

    @property
    def starts(self) -> np.ndarray:
        """The rows at which chunks start, or a video's key frames, and then the number of rows.

        Reading from one of these up to another decodes nothing in vain. In an open GOP the GOP before is
        decoded too.
        """
        return self.index.first_rows

    def read_into(self, rows: np.ndarray, out: np.ndarray, fetcher: Fetcher | None = None) -> None:
        """Put these rows, in any order, into a contiguous array of shape (len(rows), *field shape)."""
        if (out.dtype, out.shape) != (
            self.field.dtype,
            (len(rows), *self.field.shape),
        ) or not out.flags.carray:
            raise ValueError(f"{len(rows)} rows of {self.field} need a contiguous array of just that kind")
        if len(rows):
            self.request(np.asarray(rows)[None], fetcher).fill(out[None], 0)

    def request(self, rows: np.ndarray, fetcher: Fetcher | None = None) -> "FrameRequest":
        """Prepare to read (windows, positions) rows. With a fetcher, their bytes start to arrive now."""
        return FrameRequest(self, rows, fetcher)


class FrameRequest:
    def __init__(self, reader: FieldReader, rows: np.ndarray, fetcher: Fetcher | None) -> None:
        # Not the index, so that a request is small enough to send to another process.
        self._store, self._shards, self._decoder = reader.store, reader.shards, reader.decoder
        self.shape = (*rows.shape, *reader.field.shape)
        in_steps = rows.shape[1] > _LONG_RUN and reader.store.direct and not fetcher
        self._plan = plan = reader.index.plan(rows, _LOCAL_READ_BYTES if in_steps else None)
        self._pending = (
            [fetcher.fetch(address, size) for address, size, *_ in plan.reads] if fetcher else None
        )

    def result(self, windows: slice | None = None) -> np.ndarray:
        """All windows, or a slice of them, in a new array."""
        first, end, _ = (windows or slice(None)).indices(self.shape[0])
        frames = np.empty((end - first, *self.shape[1:]), self._decoder.field.dtype)
        self.fill(frames, first)
        return frames

    def fill(self, out: np.ndarray, first_window: int, spare: int = 0) -> None:
        """Fill a contiguous array with as many windows as it holds, from this one on. It fills backwards.

        The first `spare` places of `out` get no window, but may be scribbled on, which saves a copy.
        """
        if not out.size:
            return
        plan, decoder, field = self._plan, self._decoder, self._decoder.field
        memory = out.reshape(-1).view(np.uint8).data
        frames = np.frombuffer(memory, field.dtype).reshape(-1, *field.shape)
        slots = Slots(frames, memory, field.frame_bytes, (first_window - spare) * self.shape[1])
        numbers = range(plan.window_reads[first_window], plan.window_reads[first_window + len(out) - spare])
        reads = CheckedReads(self._store, self._shards, plan, self._pending, numbers.start)
        for number in reversed(numbers):
            address, size, _, _, first_piece, end_piece = plan.reads[number]
            pieces = plan.pieces[first_piece:end_piece]
            data = reads.get(number, None if self._pending else decoder.in_place(size, pieces, slots))
            try:
                decoder.decode(data, pieces, slots)
            except UndecodableError as error:
                where = self._store.where(self._shards[address >> OFFSET_BITS].name)
                raise ShardError(f"{where} cannot be decoded: field {field.name!r}: {error}") from None
