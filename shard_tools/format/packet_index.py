"""Where a video field's packets lie, and which of them a set of frames needs. Pure arithmetic."""

import numpy as np

from playshards.shard_tools import ranges
from playshards.shard_tools.codecs.interface import Piece, Streams
from playshards.shard_tools.codecs.video import stream_key
from playshards.shard_tools.format.chunk_index import ChunkIndex, Clips, ReadPlan


class PacketIndex(ChunkIndex):
    """As a `ChunkIndex`, its chunks are the runs of packets from one key frame to the next.

    Its plans are finer: a read starts at a key frame, and ends with the last packet that is wanted.
    """

    def __init__(self, columns: dict[str, np.ndarray], clips: Clips, streams: Streams) -> None:
        frames, self._leads = columns["frames"], columns["lead"]
        self._sizes, self._checksums = columns["size"], columns["crc32"]
        before = np.r_[0, np.cumsum(frames, dtype=np.int64)]
        # A clip's last packet is always one of its own frames.
        self._clip_starts: np.ndarray = np.asarray(np.searchsorted(before, clips.first_rows))
        self._settings = [
            streams[stream_key(key)] for key in columns["stream"][self._clip_starts[:-1]].tolist()
        ]

        first_rows = np.repeat(clips.first_rows[:-1], np.diff(self._clip_starts)) + columns["first"]
        self._packets = np.repeat(np.arange(len(frames)), frames)[np.argsort(np.repeat(first_rows, frames))]

        # Key frames that no frame of the clip follows are part of the next chunk.
        keys = np.flatnonzero(self._leads == 0)
        self._chunk_starts = starts = keys[np.diff(before[keys], prepend=-1) > 0]
        chunks = {
            "frames": np.diff(before[np.r_[starts, len(frames)]]),
            "offset": columns["offset"][starts],
            "size": np.add.reduceat(self._sizes, starts, dtype=np.int64),
            "crc32": self._checksums[np.r_[starts[1:], len(frames)] - 1],
        }
        super().__init__(chunks, clips)

    def plan(self, rows: np.ndarray, read_bytes: int | None = None) -> ReadPlan:
        reads: list[list[int]] = []
        pieces: list[Piece] = []
        window_reads = [0]
        for window, packets in enumerate(self._packets[rows]):
            # Spans that touch share a read, which spares restarting the decoder, but only within a clip.
            apart = np.searchsorted(self._clip_starts, packets, side="right")[:, None] * len(self._sizes)
            spans = ranges.union(np.stack([packets - self._leads[packets], packets], 1) + apart) % len(
                self._sizes
            )
            wanted: list[dict[int, list[int]]] = [{} for _ in spans]
            owners = np.searchsorted(spans[:, 0], packets, side="right") - 1
            places = zip(owners.tolist(), (packets - spans[owners, 0]).tolist())
            for slot, (owner, number) in enumerate(places, window * len(packets)):
                wanted[owner].setdefault(number, []).append(slot)
            chunks = np.searchsorted(self._chunk_starts, spans[:, 0], side="right") - 1
            clips = np.searchsorted(self._clip_starts, spans[:, 0], side="right") - 1
            for (first, last), chunk, clip, slots in zip(spans.tolist(), chunks, clips, wanted):
                address = int(self.addresses[chunk]) + int(
                    self._sizes[self._chunk_starts[chunk] : first].sum()
                )
                seed = 0 if first == self._clip_starts[clip] else int(self._checksums[first - 1])
                sizes = self._sizes[first : last + 1].tolist()
                reads.append(
                    [address, sum(sizes), seed, int(self._checksums[last]), len(pieces), len(pieces) + 1]
                )
                pieces.append([self._settings[clip], sizes, slots])
            window_reads.append(len(reads))
        return ReadPlan(reads, pieces, window_reads, max(read[1] for read in reads))
