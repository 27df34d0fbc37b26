"""The one source of frames.

A window's frames come from the first place that has them all: the rows that the rank keeps, the machine's
frame cache, the window's wave, or else the shards. The bytes are the same from each. Only on a device do
waves go before the frame cache, which then fills them, because a frame in a wave crosses the bus just once.
"""

from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from functools import partial

import numpy as np

from playshards.pipeline.reading.cached_read import CachedRead
from playshards.pipeline.reading.divided_read import divided
from playshards.pipeline.reading.fetching import fetcher_for, fetching_threads
from playshards.pipeline.reading.frame_cache import CachedFrames, FrameCache
from playshards.pipeline.reading.frame_table import FrameTable, TableRead
from playshards.pipeline.reading.frames import Frames, Read, ShardFrames
from playshards.pipeline.reading.rank_memory import RankMemory
from playshards.pipeline.reading.waves import RowsRead, Wave, Waves
from playshards.pipeline.threads import NO_THREADS, ThreadJob, ThreadPool
from playshards.pipeline.windows.spec import WindowSpec
from playshards.shard_tools import ranges
from playshards.shard_tools.format.field_reader import Fetcher
from playshards.shard_tools.storage.slot_map import SlotMap


class FrameSource:
    """One dataset's frames for one pass, whose positions are asked for in order.

    Attributes:
        stored: The frames in the shards.
        cached: Those in the machine's frame cache.
        memory: Those in the rank's own memory.
    """

    def __init__(
        self,
        stored: ShardFrames,
        cached: CachedFrames,
        memory: RankMemory,
        fetching: ThreadPool,
        threads: ThreadPool = NO_THREADS,
    ) -> None:
        self.stored = stored
        self.cached = cached
        self.memory = memory
        self._threads = threads
        self._fetcher = fetcher_for(stored.split, cached.blocks, fetching)
        # What the cache serves stays fixed for the pass, since the waves hold just the rest.
        self._cached_slots = {name: file.usable for name, file in cached.files.items()}
        # Not a method: waves that referred back to this source would be freed only by the garbage collector.
        self._from_files = partial(_from_cache_or_shards, stored, cached, self._cached_slots, self._fetcher)
        self._keeping: dict[tuple[str, int], ThreadJob[None]] = {}
        self._waves: Waves | None = None

    def holds_all(self) -> bool:
        """Whether later epochs need not decode."""
        return self.memory.keeps_all or all(map(self.cached.holds_all, self.stored.large_fields()))

    def use_waves(self, spec: WindowSpec, edges: list[int], rows_read: RowsRead) -> None:
        """Decode what is not held a wave at a time. The waves begin at `edges`, which end with the pass."""
        held: dict[str, list[SlotMap]] = {}
        for name in self.stored.large_fields():
            cache_goes_first = self._cache_goes_first(name)
            if cache_goes_first and self.cached.holds_all(name):
                continue
            held[name] = []
            if cache_goes_first:
                held[name].append(self._cached_slots[name])
            if name in self.memory.kept:
                held[name].append(self.memory.kept[name].slots)
        if held:
            wave_rows = partial(_rows_for_wave, rows_read, held, spec)
            self._waves = Waves(self.stored, self._from_files, self._threads, self.memory, edges, wave_rows)

    def horizon(self, begin: int, wanted: int) -> int:
        """Up to which position, at most `wanted`, windows may be planned together with the one at `begin`."""
        if self._waves:
            return self._waves.horizon(begin, wanted)
        if self._fetcher:  # planning starts the fetching
            return begin
        return wanted

    def frames_for(self, begin: int, end: int) -> Frames:
        """The frames of the windows at these positions."""
        if self._waves:
            waves, wave_of_window = self._waves.serving(begin, end)
            if any(waves):  # they count their windows as they decode
                return partial(self._request_in_waves, waves, wave_of_window)
        self.stored.windows += end - begin
        return self.request

    def done_before(self, position: int) -> None:
        """All batches before this position have been made."""
        if self._waves:
            self._waves.done_before(position)

    def request(self, field: str, rows: np.ndarray) -> Read:
        """Read (windows, positions) rows without the help of a wave."""
        if field not in self.memory.kept:
            return self._from_files(field, rows)
        is_kept = self.memory.kept[field].slots.holds(rows)
        return divided(
            self.stored.fields[field], rows, is_kept.astype(int), [self._from_files, self._from_kept]
        )

    def _request_in_waves(
        self, waves: Sequence[Wave | None], wave_of_window: np.ndarray, field: str, rows: np.ndarray
    ) -> Read:
        if field in self.stored.resident:
            return self._from_files(field, rows)
        ways: list[Frames] = [self.request]
        way_of_window = np.zeros(len(rows), int)
        for number, wave in enumerate(waves):
            if wave and field in wave.tables:
                way_of_window[(wave_of_window == number) & wave.tables[field].slots.holds(rows)] = len(ways)
                ways.append(wave.request)
        return divided(self.stored.fields[field], rows, way_of_window, ways)

    def _cache_goes_first(self, field: str) -> bool:
        return field in self._cached_slots and field not in self.memory.device_fields

    def _from_kept(self, field: str, rows: np.ndarray) -> Read:
        table = self.memory.kept[field]
        slots = table.slots.slots_of(rows)
        jobs = []
        for piece in table.absent_pieces(slots):
            if (field, piece) not in self._keeping:
                self._keeping[field, piece] = self._start_keeping(table, piece)
            jobs.append(self._keeping[field, piece])
        return TableRead(table, slots, partial(NO_THREADS.run, jobs))

    def _start_keeping(self, table: FrameTable, piece: int) -> ThreadJob[None]:
        read = self._from_files(table.field.name, table.rows_of_piece(piece)[None])
        return self._threads.start(partial(table.decode, piece, read))


@contextmanager
def frames_now(stored: ShardFrames, spec: WindowSpec, cache: FrameCache | None) -> Iterator[Frames]:
    """The frames for some windows outside any pass, as `dataset[idx]` needs them."""
    cached = cache.open(stored, spec) if cache else CachedFrames()
    with closing(fetching_threads([stored.split])) as fetching:
        yield FrameSource(stored, cached, RankMemory(0), fetching).request


def _from_cache_or_shards(
    stored: ShardFrames,
    cached: CachedFrames,
    slots: dict[str, SlotMap],
    fetcher: Fetcher | None,
    field: str,
    rows: np.ndarray,
) -> Read:
    from_shards = partial(stored.request, fetcher=fetcher)
    if field not in slots:
        return from_shards(field, rows)

    def from_cache(field: str, rows: np.ndarray) -> Read:
        return CachedRead(cached, stored, field, rows, slots[field].slots_of(rows), fetcher)

    is_cached = slots[field].holds(rows)
    return divided(stored.fields[field], rows, is_cached.astype(int), [from_shards, from_cache])


def _rows_for_wave(
    rows_read: RowsRead, held: dict[str, list[SlotMap]], spec: WindowSpec, begin: int, end: int
) -> dict[str, np.ndarray]:
    """For each field, the rows of those windows at these positions that no other place holds whole.

    For each place, such a window has a row that it lacks, and all its rows lie within its width of that.
    """
    rows = rows_read(begin, end)
    needed = {}
    for name, places in held.items():
        needed[name] = rows[name]
        margins = np.array([-1, 1]) * _width(spec, name)
        for slots in places:
            lacking = ranges.subtract(rows[name], slots.spans)
            needed[name] = ranges.intersect(needed[name], ranges.union(lacking + margins))
    return needed


def _width(spec: WindowSpec, field: str) -> int:
    """How far apart two of a window's rows of this field can be."""
    layouts = [spec.outputs.layouts[read.layout] for read in spec.outputs.reads if read.field == field]
    extents = [layout.extent(spec.table.max_size) for layout in layouts]
    return max(highest - lowest for lowest, highest in extents)
