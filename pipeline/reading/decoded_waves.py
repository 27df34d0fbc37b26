"""Waves of decoded frames: one is served while the next is decoded into the memory of the one before.

The consumer's thread starts and drops waves. It hands the next wave to the threads piece by piece, in step
with the batches, so that no step bears much of it. A wave's memory is reused only when all its batches have
been made. A batch that is asked for before its wave has memory reads the shards instead. Windows
that a cache holds come from there, and need no room in a wave.
"""

import threading
from bisect import bisect_right
from collections.abc import Callable, Collection
from functools import partial

import numpy as np
import torch

from playshards.pipeline.devices import HOST, Device
from playshards.pipeline.reading.decoded_cache import CachedSource, DecodedCache
from playshards.pipeline.reading.decoded_field import DecodedField, Gather, SlotMap
from playshards.pipeline.reading.divided_read import divided
from playshards.pipeline.reading.frames import Frames, FrameSource, Read, ShardFrames
from playshards.pipeline.threads import ThreadJob, ThreadPool

_ALIGNMENT = 64
_PIECE_BYTES, _PIECES_PER_BUDGET = 16 << 20, 20  # where a piece needs memory of its own on the way
_IN_PLACE_BYTES, _PIECES_PER_THREAD = 32 << 20, 4
_DECODED_BY = 0.75  # the share of a wave that is served by the time the next has been handed out
_MOST_PIECES_AHEAD = 64  # remote pieces fetched before their turn; a tenth of the budget at most


class WaveMemory:
    """Room for two waves. It is kept from epoch to epoch, since fresh memory costs more than decoding."""

    def __init__(self, budget: int, device: Device, device_fields: Collection[str]) -> None:
        self.budget, self.device, self.device_fields = budget, device, device_fields
        self._blocks: dict[tuple[int, Device], torch.Tensor] = {}

    def tables(self, wave: int, slots: dict[str, SlotMap], stored: ShardFrames) -> dict[str, DecodedField]:
        tables = {}
        places = {name: self.device if name in self.device_fields else HOST for name in slots}
        for place in set(places.values()):
            names = [name for name in slots if places[name] is place]
            begins = np.cumsum([0, *(-(-slots[name].bytes // _ALIGNMENT) * _ALIGNMENT for name in names)])
            block = self._block((wave % 2, place), int(begins[-1]))
            for name, begin in zip(names, begins.tolist()):
                tables[name] = DecodedField(stored.fields[name], slots[name], block[begin:], place)
        return tables

    def held_bytes(self) -> int:
        return sum(map(len, self._blocks.values()))

    def _block(self, key: tuple[int, Device], size: int) -> torch.Tensor:
        if key not in self._blocks or len(self._blocks[key]) < size:
            self._blocks.pop(key, None)
            self._blocks[key] = key[1].empty(max(size, min(size + size // 4, self.budget // 2)))
        return self._blocks[key]


class _Wave:
    def __init__(
        self,
        tables: dict[str, DecodedField],
        source: FrameSource,
        windows: int,
        threads: ThreadPool,
        budget: int,
    ) -> None:
        self._tables, self._threads = tables, threads
        self._stored, self._fetcher = source.stored, source.fetcher
        pieces = [(table, piece) for table in tables.values() for piece in range(len(table.slots.cuts) - 1)]
        sizes = np.concatenate([np.diff(t.slots.cuts) * t.field.frame_bytes for t in tables.values()])
        self._pieces, self._shares = pieces, (np.cumsum(sizes) / sizes.sum()).tolist()
        self._windows = (sizes / sizes.sum() * windows).tolist()  # that each piece stands for
        self._jobs: list[ThreadJob[None]] = []
        self._decoded = False
        self._ahead = self._pieces_ahead(budget) if self._fetcher else 0
        self._fetched: list[Read | None] = []
        self._fetching = threading.Lock()
        self._fetch_ahead(0)

    def hand_out(self, share: float = 1.0) -> None:
        """Start decoding up to this share of the wave's bytes."""
        for number in range(len(self._jobs), bisect_right(self._shares, share)):
            self._jobs.append(self._threads.start(partial(self._decode, number)))
            if not self._threads.size:
                self._jobs[-1]()

    def request(self, field: str, rows: np.ndarray) -> Read:
        return Gather(self._tables[field], self._tables[field].slots.of(rows), self.wait)

    def _decode(self, number: int) -> None:
        (table, piece), read = self._pieces[number], None
        if self._fetcher:
            self._fetch_ahead(number)
            read, self._fetched[number] = self._fetched[number], None
        table.decode(piece, read or table.request(piece, self._stored))
        self._stored.windows += self._windows[number]

    def _pieces_ahead(self, budget: int) -> int:
        """They wait compressed, at no more than their raw size or that of all fields as stored."""
        split = self._stored.split
        all_fields = split.manifest.stored_bytes / split.clips.first_rows[-1]
        largest = max(
            np.diff(table.slots.cuts).max() * min(split.fields[name].frame_bytes, all_fields)
            for name, table in self._tables.items()
        )
        return int(np.clip(budget / 10 / largest, 2, _MOST_PIECES_AHEAD))

    def _fetch_ahead(self, number: int) -> None:
        with self._fetching:
            for table, piece in self._pieces[len(self._fetched) : number + self._ahead]:
                self._fetched.append(table.request(piece, self._stored, self._fetcher))

    def wait(self) -> None:
        if not self._decoded:
            for job in self._jobs:
                job()
            self._decoded = True


class DecodedWaves(CachedSource):
    """Wave n serves the positions from `edges[n]` to `edges[n + 1]`, which hold the rows of `rows_read`.

    With `short_stretches`, a wave would read each vector's chunk again and again, so those stay resident.
    """

    def __init__(
        self,
        stored: ShardFrames,
        fetching: ThreadPool,
        cache: DecodedCache,
        threads: ThreadPool,
        memory: WaveMemory,
        edges: list[int],
        rows_read: Callable[[int, int], dict[str, np.ndarray]],
        short_stretches: bool,
    ) -> None:
        super().__init__(stored, fetching, cache, threads)
        self._rows_read, self._memory = rows_read, memory
        self._begins, self._ends, begin = edges[:-1], edges[1:], edges[0]
        # Waves that referred back to this source would be freed only by the garbage collector.
        self._shards = FrameSource(stored, fetching)
        # Planning a piece or a field holds the GIL however small it is, which light windows would notice.
        self._piece_bytes = min(_PIECE_BYTES, memory.budget // _PIECES_PER_BUDGET)
        few = not self.remote and stored.resident_needs() <= self._piece_bytes
        kept = stored.resident if few or short_stretches else {}
        self._fields = [
            name for name, field in stored.fields.items() if field.frame_bytes and name not in kept
        ]
        if not self.remote and not memory.device_fields:
            self._piece_bytes = min(
                _IN_PLACE_BYTES, memory.budget // _PIECES_PER_THREAD // max(2, threads.size)
            )
        self._plans: dict[int, ThreadJob[dict[str, SlotMap]]] = {}
        self._waves: dict[int, _Wave] = {}
        self._requested = begin
        self.done_before(begin)

    def horizon(self, begin: int, wanted: int) -> int:
        number = self._wave_at(begin)
        return min(wanted, self._ends[number]) if number in self._waves else begin

    def frames_for(self, begin: int, end: int) -> Frames:
        self._requested = max(self._requested, end)
        numbers = range(self._wave_at(begin), self._wave_at(end - 1) + 1)
        waves = [self._waves.get(number) for number in numbers]
        for wave in filter(None, waves):
            wave.hand_out()
        self.stored.windows += 0 if any(waves) else end - begin
        sources: list[Frames] = [*(wave.request if wave else self.request for wave in waves), self.request]
        own = np.searchsorted(self._begins[numbers.start + 1 : numbers.stop], np.arange(begin, end), "right")

        def request(field: str, rows: np.ndarray) -> Read:
            if field not in self._fields:
                return self.request(field, rows)
            places = np.where(self.holds(field, rows), len(waves), own)
            return divided(self.stored.fields[field], rows, places, [partial(ask, field) for ask in sources])

        return request

    def done_before(self, position: int) -> None:
        current = self._wave_at(position)
        for number in [number for number in self._waves if number < current]:
            self._waves.pop(number).wait()  # if no batch needed it, it could still be writing to its memory
        self._plans = {number: plan for number, plan in self._plans.items() if number >= current}
        served = (position - self._begins[current]) / max(1, self._ends[current] - self._begins[current])
        for number, share in ((current, 1.0), (current + 1, served / _DECODED_BY)):
            if (
                number not in self._waves
                and number < len(self._ends)
                and self._ends[number] > self._requested
            ):
                self._begin_wave(number)
            if number in self._waves:
                self._waves[number].hand_out(share)

    def _wave_at(self, position: int) -> int:
        return bisect_right(self._begins, position) - 1

    def _begin_wave(self, number: int) -> None:
        for planned in range(number, min(number + 2, len(self._begins))):
            if planned not in self._plans:
                self._plans[planned] = self.threads.start(partial(self._plan, planned))
        if slots := self._plans.pop(number)():
            windows = self._ends[number] - self._begins[number]
            tables = self._memory.tables(number, slots, self.stored)
            self._waves[number] = _Wave(tables, self._shards, windows, self.threads, self._memory.budget)

    def _plan(self, number: int) -> dict[str, SlotMap]:
        spans = self._rows_read(self._begins[number], self._ends[number])
        spans = {name: self.cache.beyond(name, spans[name]) for name in self._fields}
        return {n: SlotMap(own, self.stored, n, self._piece_bytes) for n, own in spans.items() if len(own)}
