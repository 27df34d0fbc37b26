"""A cache of decoded frames, for windows that come in any order.

Under a full shuffle every frame is equally likely to come next, so evicting one for another would gain
nothing. The cache therefore holds a fixed part of the rows, and fills piece by piece as windows touch it.

A *shared* cache is on the host, serves the DataLoader workers that are forked later too, and outlives them.
Nobody locks it: a piece is marked once it is written, and whoever writes it again writes the same bytes.
"""

import mmap
from collections.abc import Collection
from functools import partial

import numpy as np
import torch

from playshards.pipeline.devices import HOST, Device
from playshards.pipeline.reading.decoded_field import DecodedField, Gather, SlotMap
from playshards.pipeline.reading.divided_read import divided
from playshards.pipeline.reading.frames import FrameSource, Read, ShardFrames
from playshards.pipeline.threads import NO_THREADS, ThreadJob, ThreadPool
from playshards.pipeline.windows.spec import WindowSpec
from playshards.shard_tools import ranges

_PIECE_BYTES = 4 << 20


def _shared_zeros(size: int) -> np.ndarray:
    return np.frombuffer(mmap.mmap(-1, size), np.uint8)


def _first_rows(spans: np.ndarray, count: int) -> np.ndarray:
    before = np.cumsum(ranges.lengths(spans)) - ranges.lengths(spans)
    lasts = np.minimum(spans[:, 1], spans[:, 0] + count - before - 1)
    return np.stack([spans[:, 0], lasts], axis=1)[before < count]


class DecodedCache:
    """At most `budget` bytes of the fields that are not resident anyway. It cannot be pickled."""

    def __init__(
        self,
        spec: WindowSpec,
        stored: ShardFrames,
        budget: int,
        device: Device = HOST,
        device_fields: Collection[str] = (),
        *,
        shared: bool = False,
    ) -> None:
        self.shared, self.steps = shared, stored.steps
        extents = [layout.extent(spec.table.max_size) for layout in spec.outputs.layouts]
        self._widest = max((highest - lowest + 1 for lowest, highest in extents), default=0)
        self.tables: dict[str, DecodedField] = {}
        self.filled: dict[str, np.ndarray] = {}
        reached = spec.reached_rows() if len(spec) and budget > 0 else {}
        sizes = {name: stored.fields[name].frame_bytes for name in reached if name not in stored.resident}
        counts = {name: int(ranges.lengths(reached[name]).sum()) for name in sizes if sizes[name]}
        total = sum(sizes[name] * count for name, count in counts.items())
        for name, count in counts.items():
            if kept := min(count, count * budget // total):
                slots = SlotMap(_first_rows(reached[name], kept), stored, name, _PIECE_BYTES)
                place = device if name in device_fields else HOST
                memory = torch.from_numpy(_shared_zeros(slots.bytes)) if shared else place.empty(slots.bytes)
                self.tables[name] = DecodedField(stored.fields[name], slots, memory, place)
                pieces = len(slots.cuts) - 1
                self.filled[name] = _shared_zeros(pieces) if shared else np.zeros(pieces, np.uint8)

    def beyond(self, name: str, spans: np.ndarray) -> np.ndarray:
        """Of some windows' rows, at least those of the windows that are not wholly in the cache."""
        first = self.tables[name].slots.last_row + 1 if name in self.tables else 0
        if spans[-1, 1] < first:
            return spans[:0]
        return ranges.intersect(spans, np.array([[first - self._widest, spans[-1, 1]]]))

    def held_bytes(self) -> int:
        return sum(
            int(np.diff(table.slots.cuts) @ self.filled[name]) * table.field.frame_bytes
            for name, table in self.tables.items()
        )


class CachedSource(FrameSource):
    """A cache in front of the shards."""

    def __init__(
        self, stored: ShardFrames, fetching: ThreadPool, cache: DecodedCache, threads: ThreadPool
    ) -> None:
        super().__init__(stored, fetching)
        self.cache, self.threads = cache, threads
        self._filling: dict[tuple[str, int], ThreadJob[None]] = {}

    def request(self, field: str, rows: np.ndarray) -> Read:
        direct = partial(super().request, field)
        if field not in self.cache.tables:
            return direct(rows)
        table, held = self.cache.tables[field], self.holds(field, rows).astype(np.int64)
        return divided(table.field, rows, held, [direct, partial(self._gather, table)])

    def holds(self, field: str, rows: np.ndarray) -> np.ndarray:
        """Whether each window lies wholly in the cache, which has the first rows that windows reach."""
        return rows.max(axis=1) <= (
            self.cache.tables[field].slots.last_row if field in self.cache.tables else -1
        )

    def _gather(self, table: DecodedField, rows: np.ndarray) -> Read:
        slots = table.slots.of(rows)
        pieces = table.slots.cuts.searchsorted(slots.ravel(), "right") - 1
        absent = np.unique(pieces[self.cache.filled[table.field.name][pieces] == 0])
        jobs = [self._job(table, piece) for piece in absent.tolist()]
        return Gather(table, slots, partial(NO_THREADS.run, jobs))

    def _job(self, table: DecodedField, piece: int) -> ThreadJob[None]:
        key, filled = (table.field.name, piece), self.cache.filled[table.field.name]
        if key not in self._filling:
            stored, in_place = self.stored, not self.cache.shared
            read = table.request(piece, stored, self) if self.remote else None

            def fill() -> None:
                table.decode(piece, read or table.request(piece, stored), in_place)
                filled[piece] = 1

            self._filling[key] = self.threads.start(fill)
        return self._filling[key]
