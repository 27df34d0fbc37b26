"""Where a video field's packets lie, and which of them a set of frames needs.

DROID has 27 million packets for each camera. So their table is read once, a part at a time, and kept
compressed for each shard until a read needs it.
"""

import os
import tempfile
import weakref
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from functools import cached_property
from itertools import pairwise
from typing import Any

import numpy as np
import zstandard

from playshards.shard_tools import limits, ranges
from playshards.shard_tools.codecs.interface import Piece, Streams
from playshards.shard_tools.codecs.video import stream_key
from playshards.shard_tools.format.chunk_index import OFFSET_BITS, Clips, ReadPlan

_HELD_BYTES = 32 * limits.MIB  # about five million packets; further ones go to a temporary file
_UNPACKED_SHARDS = 256

Columns = dict[str, np.ndarray]


class _Blocks:
    """A list of byte strings that takes bounded memory. Threads and forked processes may read it."""

    def __init__(self, blocks: Iterable[bytes] = ()) -> None:
        self._held: list[bytes] = []
        self._size = 0
        self._ends = [0]  # of those in the file
        for block in blocks:
            self.append(block)

    @cached_property
    def _file(self) -> int:
        file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, file.close)
        return file.fileno()

    def append(self, block: bytes) -> None:
        self._size += len(block)
        if self._size <= _HELD_BYTES:
            self._held.append(block)
        else:
            with open(self._file, "ab", closefd=False) as file:
                self._ends.append(self._ends[-1] + file.write(block))

    def __getitem__(self, number: int) -> bytes:
        if number < len(self._held):
            return self._held[number]
        begin = self._ends[number - len(self._held)]
        end = self._ends[number - len(self._held) + 1]
        return os.pread(self._file, end - begin, begin)

    def __reduce__(self) -> tuple[Any, ...]:
        return _Blocks, ([self[number] for number in range(len(self._held) + len(self._ends) - 1)],)


class _ShardPackets:
    """One shard's part of the table, with packets and rows counted from its start."""

    def __init__(self, block: bytes, count: int) -> None:
        self.checksums = np.frombuffer(block, np.uint32, count)
        rest = np.frombuffer(zstandard.decompress(memoryview(block)[4 * count :]), np.int32)
        self.sizes = rest[:count]
        self.leads = rest[count : 2 * count]
        self.of_row = rest[2 * count :].cumsum(dtype=np.int32)
        self.ends = self.sizes.cumsum(dtype=np.int64)

    @staticmethod
    def packed(columns: Columns, of_row: np.ndarray) -> bytes:
        rest = np.concatenate([columns["size"], columns["lead"], np.diff(of_row, prepend=0)]).astype(np.int32)
        return columns["crc32"].astype(np.uint32).tobytes() + zstandard.compress(rest.tobytes(), 1)

    def chunks(self) -> tuple[np.ndarray, np.ndarray]:
        """The rows and the bytes before each chunk, and then those of the whole shard."""
        rows = np.r_[0, np.bincount(self.of_row, minlength=len(self.leads)).cumsum()]
        starts = np.r_[_chunk_starts(self.leads, rows), len(self.leads)]
        return rows[starts], np.r_[0, self.ends][starts]


def _chunk_starts(leads: np.ndarray, rows_before: np.ndarray) -> np.ndarray:
    """Key frames that no frame of the clip follows are part of the next chunk."""
    keys = np.flatnonzero(leads == 0)
    return keys[np.diff(rows_before[keys], prepend=-1) > 0]


class PacketIndex:
    """What `ChunkIndex` is for other codecs. A chunk is the run of packets from one key frame to the next.

    Its plans are finer: a read starts at a key frame, and ends with the last packet that is wanted.

    Raises:
        ValueError: The table does not fit the clips.
    """

    def __init__(self, parts: Iterable[Columns], clips: Clips, streams: Streams) -> None:
        self._clip_rows = clips.first_rows
        opens = np.r_[True, np.diff(clips.shards) != 0]
        self._shard_of_clip = opens.cumsum() - 1
        first_clips = np.r_[np.flatnonzero(opens), len(opens)]
        self._shard_rows = clips.first_rows[first_clips]
        self._blocks = _Blocks()
        self._counts = list[int]()
        self._unpacked = dict[int, _ShardPackets]()
        # For each clip: its first packet in its shard, the address of a shard's byte 0, and its settings.
        self._clips = np.empty((len(opens), 3), np.int64)
        self._is_start = np.zeros(clips.first_rows[-1], bool)
        shard_bytes = [0]
        shards = _by_shard(parts, np.diff(self._shard_rows).tolist())
        for (begin, end), columns in zip(pairwise(first_clips.tolist()), shards, strict=True):
            frames = columns["frames"]
            first_rows = clips.first_rows[begin : end + 1] - clips.first_rows[begin]
            before = np.r_[0, frames.cumsum(dtype=np.int64)]
            ends = columns["size"].cumsum(dtype=np.int64)
            # A clip's last packet is always one of its own frames.
            starts = before.searchsorted(first_rows)
            places = np.repeat(first_rows[:-1], np.diff(starts)) + columns["first"]
            order = np.repeat(places, frames).argsort(kind="stable")
            of_row = np.repeat(np.arange(len(frames)), frames)[order]
            self._blocks.append(_ShardPackets.packed(columns, of_row))
            self._counts.append(len(frames))
            firsts = starts[:-1]
            shard = int(clips.shards[begin]) << OFFSET_BITS
            origins = shard + columns["offset"][firsts] - (ends[firsts] - columns["size"][firsts])
            self._clips[begin:end] = np.column_stack([firsts, origins, columns["stream"][firsts]])
            self._is_start[clips.first_rows[begin] + before[_chunk_starts(columns["lead"], before)]] = True
            shard_bytes.append(int(ends[-1]))
        self._is_start = np.packbits(self._is_start, bitorder="little")
        self._bytes_before = np.cumsum(shard_bytes)
        self._settings = {key: streams[stream_key(key)] for key in np.unique(self._clips[:, 2]).tolist()}

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_unpacked": {}}

    @property
    def total_bytes(self) -> int:
        return int(self._bytes_before[-1])

    @cached_property
    def step(self) -> int:
        counts = Counter[int]()
        for span in pairwise(self._shard_rows.tolist()):
            lengths = np.diff(self.starts_within(np.array([span]) - [0, 1]), append=span[1])
            counts.update(dict(zip(*(each.tolist() for each in np.unique(lengths, return_counts=True)))))
        lengths = np.array(sorted(counts))
        reached = np.cumsum([counts[n] for n in sorted(counts)])
        return int(lengths[reached.searchsorted([(reached[-1] - 1) // 2, reached[-1] // 2], "right")].mean())

    def starts_within(self, spans: np.ndarray) -> np.ndarray:
        rows = ranges.frame_ids(spans)
        return rows[self._is_start[rows >> 3] >> (rows & 7) & 1 == 1]

    def stored_bytes(self, spans: np.ndarray) -> np.ndarray:
        bounds = np.empty(spans.size, np.int64)
        for shard, places, rows in self._in_shards(spans.ravel()):
            first_rows, before = self._shard(shard).chunks()
            chunks = first_rows.searchsorted(rows, "right") - 1
            bounds[places] = self._bytes_before[shard] + before[chunks + places % 2]
        return bounds[1::2] - bounds[::2]

    def chunks_of(self, spans: np.ndarray) -> np.ndarray:
        found = [np.empty((0, 3), np.int64)]
        shards = np.stack([self._shard_rows[:-1], self._shard_rows[1:] - 1], axis=1)
        for shard, _, rows in self._in_shards(ranges.intersect(ranges.union(spans), shards).ravel()):
            first_rows, before = self._shard(shard).chunks()
            chunks = ranges.frame_ids(ranges.union(first_rows.searchsorted(rows, "right").reshape(-1, 2) - 1))
            firsts = first_rows[chunks] + self._shard_rows[shard]
            origins = self._clips[self._clip_rows.searchsorted(firsts, "right") - 1, 1]
            found.append(np.stack([firsts, origins + before[chunks], np.diff(before)[chunks]], axis=1))
        return np.concatenate(found)

    def plan(self, rows: np.ndarray, read_bytes: int | None = None) -> ReadPlan:
        # Most windows are a frame or two, for which plain Python is quicker than arrays.
        reads: list[list[int]] = []
        pieces: list[Piece] = []
        window_reads = [0]
        clips = self._clip_rows.searchsorted(rows, "right") - 1
        inner = rows - self._shard_rows[self._shard_of_clip[clips]]
        for window, own in enumerate(zip(clips.tolist(), inner.tolist())):
            by_clip = defaultdict(list)
            for slot, (clip, row) in enumerate(zip(*own), window * rows.shape[1]):
                by_clip[clip].append((slot, row))
            for clip, places in sorted(by_clip.items()):
                shard = self._shard(self._shard_of_clip[clip])
                start, origin, stream = self._clips[clip].tolist()
                for first, last, wanted in _runs(shard, places):
                    sizes = shard.sizes[first : last + 1].tolist()
                    checksums = shard.checksums
                    address = origin + shard.ends.item(first) - sizes[0]
                    seed = checksums.item(first - 1)
                    read = [address, sum(sizes), 0 if first == start else seed, checksums.item(last)]
                    reads.append([*read, len(pieces), len(pieces) + 1])
                    pieces.append([self._settings[stream], sizes, wanted])
            window_reads.append(len(reads))
        decoded = sum(len(sizes) for _, sizes, _ in pieces)
        return ReadPlan(reads, pieces, window_reads, max(read[1] for read in reads), decoded)

    def clip_packets(self, clip: int) -> tuple[list[int], dict[str, Any], np.ndarray]:
        """A read of all packets of a clip, its decoder's settings, and each of its rows' packet in it."""
        number = self._shard_of_clip[clip]
        start, origin, stream = self._clips[clip].tolist()
        shard = self._shard(number)
        begin, end = self._clip_rows[clip : clip + 2] - self._shard_rows[number]
        packets = shard.of_row[begin:end]
        first = shard.ends.item(start) - shard.sizes.item(start)
        last = packets.max()
        read = [origin + first, shard.ends.item(last) - first, 0, shard.checksums.item(last)]
        return read, self._settings[stream], packets - start

    def _shard(self, number: int) -> _ShardPackets:
        if (shard := self._unpacked.get(number)) is None:
            if len(self._unpacked) >= _UNPACKED_SHARDS:
                self._unpacked = {}
            self._unpacked[number] = shard = _ShardPackets(self._blocks[number], self._counts[number])
        return shard

    def _in_shards(self, rows: np.ndarray) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
        """Each shard that holds some of these rows, with their places in `rows` and in the shard."""
        if not len(rows):
            return
        shards = self._shard_rows.searchsorted(rows, "right") - 1
        order = shards.argsort(kind="stable")
        for places in np.split(order, np.flatnonzero(np.diff(shards[order])) + 1):
            shard = int(shards[places[0]])
            yield shard, places, rows[places] - self._shard_rows[shard]


def _runs(shard: _ShardPackets, places: list[tuple[int, int]]) -> list[list[Any]]:
    """The (first, last) packets to decode for some (slot, row) of one clip, and the slots for each packet.

    Runs that touch are joined, which spares restarting the decoder.
    """
    packets = [(shard.of_row.item(row), slot) for slot, row in places]
    runs: list[list[Any]] = []
    for entry, packet, slot in sorted((n - shard.leads.item(n), n, slot) for n, slot in packets):
        if not runs or entry > runs[-1][1] + 1:
            runs.append([entry, packet, {}])
        run = runs[-1]
        run[1] = max(run[1], packet)
        run[2].setdefault(packet - run[0], []).append(slot)
    return runs


def _by_shard(parts: Iterable[Columns], shard_rows: list[int]) -> Iterator[Columns]:
    """Cut a table that comes in parts anew, into the packets of these numbers of rows."""
    held: Columns = {}
    done = 0
    for part in parts:
        held = {name: np.concatenate([held[name], part[name]]) for name in part} if held else part
        ends = held["frames"].cumsum(dtype=np.int64)
        begin = 0
        rows = 0
        while done < len(shard_rows) and (end := int(ends.searchsorted(rows + shard_rows[done]))) < len(ends):
            if ends[end] != (rows := rows + shard_rows[done]):
                raise ValueError("a packet is in two shards")
            yield {name: column[begin : end + 1] for name, column in held.items()}
            begin = end + 1
            done = done + 1
        held = {name: column[begin:] for name, column in held.items()}
    if held and len(held["frames"]):
        raise ValueError("packets are left over")
