"""Fetching the bytes of shards that have to be waited for, once per machine where there is room.

The frame cache keeps remote bytes as rows of one block each. Only the blocks of fields that are read get a
slot, so a fetch that is widened to a whole piece brings nothing useless.
"""

import threading
from collections.abc import Iterator, Mapping, Sequence
from functools import partial

import numpy as np

from playshards.pipeline.reading.frames import ShardFrames
from playshards.pipeline.threads import ThreadPool
from playshards.shard_tools import ranges
from playshards.shard_tools.format.field_reader import Fetcher, locate
from playshards.shard_tools.format.split import Split
from playshards.shard_tools.sizes import ceil_div
from playshards.shard_tools.storage.slot_file import Rows, SlotFile
from playshards.shard_tools.storage.slot_map import NO_SLOT, first_rows
from playshards.shard_tools.storage.store import Buffer

_REMOTE_REQUESTS = 32
_LOCAL_REQUESTS = 4  # more would only make a disk seek
_BLOCK_BYTES = 4096
_BLOCKS_PER_PIECE = 128


def fetching_threads(splits: Sequence[Split]) -> ThreadPool:
    """Close them without `join`, so that a stalled server holds up nothing."""
    local = all(split.store.folder for split in splits)
    return ThreadPool("playshards-fetch", _LOCAL_REQUESTS if local else _REMOTE_REQUESTS)


def fetcher_for(split: Split, blocks: SlotFile | None, threads: ThreadPool) -> Fetcher | None:
    """None for local files, which the thread that decodes them reads itself."""
    if split.store.direct:
        return None
    read = partial(_read, split, blocks, threads.closed)
    return lambda address, size: threads.start(partial(read, address, size))


def wanted_blocks(key: str, stored: ShardFrames, reached: Mapping[str, np.ndarray], room: int) -> Rows:
    """The blocks that hold these rows of each field. It lists not much more than `room` can take."""
    row_bytes = sum(reader.index.total_bytes for reader in stored.readers.values())
    row_bytes /= stored.split.clips.first_rows[-1]
    most_rows = max(1, int(2 * room / max(1, row_bytes)))
    spans = [ranges.as_ranges([])]
    for name, rows in reached.items():
        if not len(rows):
            continue
        chunks = stored.readers[name].index.chunks_of(first_rows(rows, most_rows))
        _, addresses, sizes = chunks.T
        spans.append(np.stack([addresses, addresses + sizes - 1], axis=1) // _BLOCK_BYTES)
    return Rows(key, _BLOCK_BYTES, ranges.union(np.concatenate(spans)), _piece_starts)


def _piece_starts(spans: np.ndarray) -> np.ndarray:
    pieces = np.stack([ceil_div(spans[:, 0], _BLOCKS_PER_PIECE), spans[:, 1] // _BLOCKS_PER_PIECE], axis=1)
    return ranges.frame_ids(pieces) * _BLOCKS_PER_PIECE


def _read(split: Split, blocks: SlotFile | None, stop: threading.Event, address: int, size: int) -> Buffer:
    if blocks:
        rows = np.arange(address // _BLOCK_BYTES, ceil_div(address + size, _BLOCK_BYTES))
        slots = blocks.usable.slots_of(rows)
        if slots[0] != NO_SLOT and (np.diff(slots) == 1).all():
            blocks.fill(blocks.absent_pieces(slots), partial(_fetched_piece, split, blocks, stop))
            content = np.empty(len(slots) * _BLOCK_BYTES, np.uint8).data
            if blocks.read(int(slots[0]), len(slots), [content]):
                return content[address % _BLOCK_BYTES :][:size]
    shard, offset = locate(split.manifest.shards, address)
    return split.store.read(shard, offset, size, stop)


def _fetched_piece(
    split: Split, blocks: SlotFile, stop: threading.Event, piece: int
) -> Iterator[tuple[int, memoryview]]:
    rows = blocks.rows_of_piece(piece)
    shard, offset = locate(split.manifest.shards, int(rows[0]) * _BLOCK_BYTES)
    size = len(rows) * _BLOCK_BYTES
    content = bytes(split.store.read(shard, offset, min(size, shard.size - offset), stop))
    yield 0, memoryview(content.ljust(size, b"\0"))
