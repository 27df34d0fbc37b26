"""Where frames lie, and which reads fetch a set of them. Pure arithmetic.

Stored frames are numbered in order of id, without gaps, as *rows*. An *address* is a shard's number
and a byte offset in one integer, so bytes that are adjacent in a shard have adjacent addresses.
"""

from dataclasses import dataclass

import numpy as np

from playshards.shard_tools.codecs.interface import Piece
from playshards.shard_tools.ranges import frame_ids, lengths, union

OFFSET_BITS = 40
OFFSET_MASK = (1 << OFFSET_BITS) - 1


class Clips:
    """The runs of consecutive frames that are stored together: (first, last) frame ids, and shard numbers."""

    def __init__(self, ranges: np.ndarray, shards: np.ndarray) -> None:
        self.ranges = ranges
        self.shards = shards
        self._firsts = np.ascontiguousarray(ranges[:, 0])
        self.first_rows = np.r_[0, np.cumsum(lengths(ranges))]  # ends with the number of rows

    def holding(self, frame_ids: np.ndarray) -> np.ndarray:
        """The clip of each stored frame."""
        return np.searchsorted(self._firsts, frame_ids, side="right") - 1

    def by_shard(self) -> list[np.ndarray]:
        """The ranges of the clips of each shard number, up to the last that has any."""
        return np.split(self.ranges, np.searchsorted(self.shards, np.arange(1, self.shards[-1] + 1)))

    def rows(self, frame_ids: np.ndarray) -> np.ndarray:
        clips = self.holding(frame_ids)
        return self.first_rows[clips] + (frame_ids - self._firsts[clips])


@dataclass(frozen=True)
class ReadPlan:
    """Plain lists, which the decoding loop walks faster than arrays.

    A read is (address, size, checksum seed, checksum, first piece, end piece).
    """

    reads: list[list[int]]
    pieces: list[Piece]
    window_reads: list[int]  # window i has reads window_reads[i] .. window_reads[i + 1]
    largest_read: int
    decoded_frames: int  # also those that only lead to a wanted one


class ChunkIndex:
    """The chunks of one field, in row order. `clips.shards` are positions in `manifest.shards`."""

    def __init__(self, columns: dict[str, np.ndarray], clips: Clips, *, join_chunks: bool = True) -> None:
        if columns["frames"].sum() != clips.first_rows[-1]:
            raise ValueError("it has another number of frames")
        self._join_chunks = join_chunks
        self.first_rows: np.ndarray = np.r_[0, np.cumsum(columns["frames"], dtype=np.int64)]
        clip_starts = self.holding(clips.first_rows)
        self.addresses = columns["offset"]
        self.addresses += np.repeat(clips.shards.astype(np.int64) << OFFSET_BITS, np.diff(clip_starts))
        self.sizes = columns["size"]
        self.checksums = columns["crc32"]
        self.seeds = np.roll(self.checksums, 1)
        self.seeds[clip_starts[:-1]] = 0

    @property
    def total_bytes(self) -> int:
        return int(self.sizes.sum())

    @property
    def step(self) -> int:
        """The median number of frames in a chunk."""
        return int(np.median(np.diff(self.first_rows)))

    def starts_within(self, spans: np.ndarray) -> np.ndarray:
        """The rows in these (first, last) spans at which chunks start."""
        firsts, ends = self.first_rows.searchsorted(spans + np.array([0, 1])).T
        return self.first_rows[frame_ids(np.stack([firsts, ends - 1], axis=1))]

    def chunks_of(self, spans: np.ndarray) -> np.ndarray:
        """(first row, address, size) of each chunk that holds a row of these spans, in order."""
        chunks = frame_ids(union(self.holding(spans)))
        return np.stack([self.first_rows[chunks], self.addresses[chunks], self.sizes[chunks]], axis=1)

    def holding(self, rows: np.ndarray) -> np.ndarray:
        """The chunk of each row."""
        return np.subtract(self.first_rows.searchsorted(rows, side="right"), 1)

    def stored_bytes(self, spans: np.ndarray) -> np.ndarray:
        """The size of the chunks that hold each (first, last) span of rows."""
        first, last = self.holding(spans).T
        before = np.r_[0, np.cumsum(self.sizes, dtype=np.int64)]
        return before[last + 1] - before[first]

    def plan(self, rows: np.ndarray, read_bytes: int | None = None) -> ReadPlan:
        """Plan to fill an array of (windows, positions) frames, touching only the chunks that hold them.

        With `read_bytes`, long runs are cut into reads of about that size.
        """
        windows, width = rows.shape
        flat = rows.ravel()
        chunks = self.holding(flat)

        # Split each window into runs of consecutive frames of one chunk, each with the repeats of its last.
        step = np.empty_like(flat)
        np.subtract(flat[1:], flat[:-1], out=step[1:])
        step[::width] = -1
        repeated = step == 0
        continues = step == 1
        continues[1:] &= (chunks[1:] == chunks[:-1]) & ~repeated[:-1]
        slot = np.flatnonzero(~(repeated | continues))
        repeats = np.add.reduceat(repeated, slot, dtype=np.int64)
        count = np.add.reduceat(continues, slot, dtype=np.int64) + 1
        chunk = chunks[slot]
        skip = flat[slot] - self.first_rows[chunk]
        frames = self.first_rows[chunk + 1] - self.first_rows[chunk]
        begin = self.addresses[chunk]
        end = begin + self.sizes[chunk]

        # Runs of one window that lie side by side in a shard share a read.
        adjacent = begin[1:] == end[:-1]
        opens_read = slot % width == 0
        opens_read[1:] |= ~(adjacent | (chunk[1:] == chunk[:-1]))
        if read_bytes:
            opens_read[1:] |= begin[1:] // read_bytes != begin[:-1] // read_bytes

        # Runs whose frames follow on from one chunk into the next share a piece.
        opens_piece = opens_read | (not self._join_chunks)
        opens_piece[1:] |= ~(adjacent & (skip[1:] == 0) & ((skip + count == frames) & (repeats == 0))[:-1])

        first, last = _groups(opens_piece)
        read_first, read_last = _groups(opens_read[first])
        origin = begin[first[read_first]]
        base = np.repeat(origin, read_last - read_first + 1)
        pieces = [
            begin[first] - base,
            end[last] - base,
            np.add.reduceat(frames, first),
            skip[first],
            np.add.reduceat(count, first),
            slot[first],
            repeats[last],
        ]
        head = first[read_first]
        tail = last[read_last]
        reads = [
            origin,
            end[tail] - origin,
            self.seeds[chunk[head]],
            self.checksums[chunk[tail]],
            read_first,
            read_last + 1,
        ]
        window_reads = np.searchsorted(slot[head], np.arange(0, (windows + 1) * width, width))
        rows_of = [np.array(columns).T.tolist() for columns in (reads, pieces)]
        decoded = int(pieces[3].sum() + pieces[4].sum())
        return ReadPlan(rows_of[0], rows_of[1], window_reads.tolist(), int(reads[1].max()), decoded)


def _groups(opens: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The first and last element of each group, given which elements open one."""
    first = np.flatnonzero(opens)
    last = np.empty_like(first)
    last[:-1] = first[1:] - 1
    last[-1] = len(opens) - 1
    return first, last
