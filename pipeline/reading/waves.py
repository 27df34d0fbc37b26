"""Waves of decoded frames, for what the frame cache does not hold.

A wave has the frames of some consecutive positions of a pass. One is served while the next is decoded, into
the memory of the one before. The consumer's thread starts and drops waves. It hands the next wave to the
threads piece by piece, in step with the batches, so that no step bears much of it. A wave's memory is reused
only when all its batches have been made.
"""

import threading
from bisect import bisect_right
from collections.abc import Callable
from functools import partial

import numpy as np

from playshards.pipeline.reading.frame_table import FrameTable, TableRead
from playshards.pipeline.reading.frames import Frames, Read, ShardFrames
from playshards.pipeline.reading.rank_memory import RankMemory
from playshards.pipeline.threads import ThreadJob, ThreadPool

RowsRead = Callable[[int, int], dict[str, np.ndarray]]
"""For the positions from a begin to before an end, each field's rows as sorted, disjoint spans."""

_DECODED_BY = 0.75  # the share of a wave that is served by the time the next has been handed out
_MOST_PIECES_AHEAD = 64  # remote pieces fetched before their turn; a tenth of the budget at most

# Pieces that are decoded in place can be large. Others need memory of their own on the way.
_IN_PLACE_PIECE_BYTES = 32 << 20
_PIECES_PER_THREAD = 4
_STAGED_PIECE_BYTES = 16 << 20
_STAGED_PIECES_PER_BUDGET = 20


class Wave:
    """The tables for this many `windows`, and the jobs that fill them from `frames`."""

    def __init__(
        self,
        tables: dict[str, FrameTable],
        windows: int,
        stored: ShardFrames,
        frames: Frames,
        threads: ThreadPool,
        budget: int,
    ) -> None:
        self.tables = tables
        self._stored = stored
        self._frames = frames
        self._threads = threads
        self._pieces = [(table, piece) for table in tables.values() for piece in range(len(table.cuts) - 1)]
        sizes = np.concatenate([np.diff(table.cuts) * table.field.frame_bytes for table in tables.values()])
        self._share_after = (np.cumsum(sizes) / sizes.sum()).tolist()
        self._windows_per_piece = (sizes / sizes.sum() * windows).tolist()
        self._jobs: list[ThreadJob[None]] = []
        self._is_decoded = False

        self._fetched: list[Read | None] = []
        self._fetching = threading.Lock()
        self._is_remote = not stored.split.store.direct
        if self._is_remote:
            self._ahead = self._pieces_ahead(budget)
            self._fetch_ahead(0)

    def hand_out(self, share: float = 1.0) -> None:
        """Start decoding up to this share of the wave's bytes."""
        for number in range(len(self._jobs), bisect_right(self._share_after, share)):
            self._jobs.append(self._threads.start(partial(self._decode, number)))
            if not self._threads.size:
                self._jobs[-1]()

    def request(self, field: str, rows: np.ndarray) -> Read:
        table = self.tables[field]
        return TableRead(table, table.slots.slots_of(rows), self.wait)

    def wait(self) -> None:
        """Until all that has been handed out is decoded."""
        if not self._is_decoded:
            for job in self._jobs:
                job()
            self._is_decoded = True

    def _decode(self, number: int) -> None:
        read = None
        if self._is_remote:
            self._fetch_ahead(number)
            read = self._fetched[number]
            self._fetched[number] = None
        table, piece = self._pieces[number]
        table.decode(piece, read or self._request(table, piece))
        self._stored.windows += self._windows_per_piece[number]

    def _request(self, table: FrameTable, piece: int) -> Read:
        return self._frames(table.field.name, table.rows_of_piece(piece)[None])

    def _pieces_ahead(self, budget: int) -> int:
        """Fetched pieces wait compressed, at no more than their raw size or that of all fields as stored."""
        split = self._stored.split
        stored_row_bytes = split.manifest.stored_bytes / split.clips.first_rows[-1]
        largest_piece = max(
            np.diff(table.cuts).max() * min(split.fields[name].frame_bytes, stored_row_bytes)
            for name, table in self.tables.items()
        )
        return int(np.clip(budget / 10 / largest_piece, 2, _MOST_PIECES_AHEAD))

    def _fetch_ahead(self, number: int) -> None:
        with self._fetching:
            for table, piece in self._pieces[len(self._fetched) : number + self._ahead]:
                self._fetched.append(self._request(table, piece))


class Waves:
    """A pass's waves. Wave n serves the positions from `edges[n]` to before `edges[n + 1]`."""

    def __init__(
        self,
        stored: ShardFrames,
        frames: Frames,
        threads: ThreadPool,
        memory: RankMemory,
        edges: list[int],
        rows_read: RowsRead,
    ) -> None:
        self._stored = stored
        self._frames = frames
        self._threads = threads
        self._memory = memory
        self._begins = edges[:-1]
        self._ends = edges[1:]
        self._rows_read = rows_read
        if memory.device_fields or not stored.split.store.direct:
            self._piece_bytes = min(_STAGED_PIECE_BYTES, memory.wave_bytes // _STAGED_PIECES_PER_BUDGET)
        else:
            pieces = _PIECES_PER_THREAD * max(2, threads.size)
            self._piece_bytes = min(_IN_PLACE_PIECE_BYTES, memory.wave_bytes // pieces)
        self._plans: dict[int, ThreadJob[dict[str, FrameTable]]] = {}
        self._waves: dict[int, Wave | None] = {}  # None for one that has no rows to hold
        self._requested = edges[0]
        self.done_before(edges[0])

    def horizon(self, begin: int, wanted: int) -> int:
        """Up to which position, at most `wanted`, the wave that serves `begin` is ready to be asked."""
        number = self._wave_at(begin)
        if number not in self._waves:
            return begin
        return min(wanted, self._ends[number])

    def serving(self, begin: int, end: int) -> tuple[list[Wave | None], np.ndarray]:
        """The waves of these positions, and each position's place in that list.

        A wave that is asked for before it has memory is None, and its windows must read the shards.
        """
        self._requested = max(self._requested, end)
        first = self._wave_at(begin)
        last = self._wave_at(end - 1)
        waves = [self._waves.get(number) for number in range(first, last + 1)]
        for wave in filter(None, waves):
            wave.hand_out()
        return waves, np.searchsorted(self._begins[first + 1 : last + 1], np.arange(begin, end), "right")

    def done_before(self, position: int) -> None:
        """All batches before this position have been made."""
        current = self._wave_at(position)
        for number in [number for number in self._waves if number < current]:
            if wave := self._waves.pop(number):
                wave.wait()  # if no batch needed it, it could still be writing to its memory
        self._plans = {number: plan for number, plan in self._plans.items() if number >= current}
        served = (position - self._begins[current]) / max(1, self._ends[current] - self._begins[current])
        self._advance(current, 1.0)
        self._advance(current + 1, served / _DECODED_BY)

    def _wave_at(self, position: int) -> int:
        return bisect_right(self._begins, position) - 1

    def _advance(self, number: int, share: float) -> None:
        """Begin a wave if any of its windows are still to come, and hand this share of it out."""
        is_needed = number < len(self._ends) and self._ends[number] > self._requested
        if is_needed and number not in self._waves:
            self._waves[number] = self._begin(number)
        if wave := self._waves.get(number):
            wave.hand_out(share)

    def _begin(self, number: int) -> Wave | None:
        for planned in range(number, min(number + 2, len(self._begins))):
            if planned not in self._plans:
                self._plans[planned] = self._threads.start(partial(self._plan, planned))
        tables = self._plans.pop(number)()
        if not tables:
            return None
        self._memory.place_wave(number, tables)
        windows = self._ends[number] - self._begins[number]
        return Wave(tables, windows, self._stored, self._frames, self._threads, self._memory.wave_bytes)

    def _plan(self, number: int) -> dict[str, FrameTable]:
        rows = self._rows_read(self._begins[number], self._ends[number])
        return {
            name: FrameTable(self._stored, name, spans, self._piece_bytes)
            for name, spans in rows.items()
            if len(spans)
        }
