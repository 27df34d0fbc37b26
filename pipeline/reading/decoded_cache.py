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
        self.tables: dict[str, DecodedField] = {}
        self.filled: dict[str, np.ndarray] = {}
        reached = spec.reached_rows() if len(spec) else {}
        sizes = {name: stored.fields[name].frame_bytes for name in reached if name not in stored.resident}
        counts = {name: int(ranges.lengths(reached[name]).sum()) for name in sizes if sizes[name]}
        total = sum(sizes[name] * count for name, count in counts.items())
        for name, count in counts.items():
            if kept := min(count, count * budget // total):
                slots = SlotMap(_first_rows(reached[name], kept), stored, name, _PIECE_BYTES)
                place = device if name in device_fields else HOST
                memory = torch.from_numpy(_shared_zeros(slots.bytes)) if shared else place.empty(slots.bytes)
                self.tables[name] = DecodedField(stored, name, slots, memory, place)
                pieces = len(slots.cuts) - 1
                self.filled[name] = _shared_zeros(pieces) if shared else np.zeros(pieces, np.uint8)


class CachedSource(FrameSource):
    """A cache in front of the shards."""

    def __init__(
        self, stored: ShardFrames, fetching: ThreadPool, cache: DecodedCache, threads: ThreadPool
    ) -> None:
        super().__init__(stored, fetching)
        self._cache, self._threads = cache, threads
        self._filling: dict[tuple[str, int], ThreadJob[None]] = {}

    def request(self, field: str, rows: np.ndarray) -> Read:
        direct = partial(super().request, field)
        if field not in self._cache.tables:
            return direct(rows)
        table = self._cache.tables[field]
        held = np.asarray(table.slots.holds(rows).all(axis=1), np.int64)
        return divided(table.field, rows, held, [direct, partial(self._gather, table)])

    def _gather(self, table: DecodedField, rows: np.ndarray) -> Read:
        slots = table.slots.of(rows)
        pieces = table.slots.cuts.searchsorted(slots.ravel(), "right") - 1
        absent = np.unique(pieces[self._cache.filled[table.field.name][pieces] == 0])
        jobs = [self._job(table, piece) for piece in absent.tolist()]
        return Gather(table, slots, partial(NO_THREADS.run, jobs))

    def _job(self, table: DecodedField, piece: int) -> ThreadJob[None]:
        key, filled = (table.field.name, piece), self._cache.filled[table.field.name]
        if key not in self._filling:
            read = table.request(piece, self) if self.remote else None

            def fill() -> None:
                table.decode(piece, read, in_place=False)
                filled[piece] = 1

            self._filling[key] = self._threads.start(fill)
        return self._filling[key]
