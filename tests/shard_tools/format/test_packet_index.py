"""The index of a video, on made-up tables, against plain loops over the same rows."""

import pickle

import numpy as np
import pytest

from playshards.shard_tools.format import packet_index
from playshards.shard_tools.format.chunk_index import OFFSET_BITS, Clips
from playshards.shard_tools.format.packet_index import PacketIndex

COLUMNS = ("frames", "offset", "size", "crc32", "first", "lead", "stream")
STREAMS = {f"{key:08x}": {"name": key} for key in range(3)}


def made_up(random):
    """The table, the clips, and for each row its packet and the (first row, address, size) of its chunk."""
    table, spans, shards, packets, chunks = [], [], np.sort(random.integers(6, size=14)), [], []
    for clip, shard in enumerate(shards.tolist()):
        offset, first_row, stream = 100_000 * clip, len(packets), random.integers(3)
        for _ in range(random.integers(1, 5)):
            sizes = random.integers(1, 999, random.integers(1, 7)).tolist()
            uses = [*random.choice([0, 1, 1, 1, 2], len(sizes) - 1), 1]
            chunk, firsts = [len(packets), (shard << OFFSET_BITS) + offset, sum(sizes)], {}
            for lead in random.permutation(len(sizes)).tolist():
                firsts[lead] = len(packets) - first_row
                packets += [len(table) + lead] * uses[lead]
            chunks += [chunk] * sum(uses)
            for lead, size in enumerate(sizes):
                table.append((uses[lead], offset, size, random.integers(1 << 32), firsts[lead], lead, stream))
                offset += size
        spans.append((first_row, len(packets) - 1))
    return np.array(table), Clips(np.array(spans), shards), packets, np.array(chunks)


def parts(table, cuts):
    return [dict(zip(COLUMNS, part.T)) for part in np.split(table, cuts)]


@pytest.mark.parametrize("seed", range(12))
def test_it_answers_as_the_whole_table_does_however_little_it_holds(seed, monkeypatch):
    monkeypatch.setattr(packet_index, "_HELD_BYTES", 300 * seed)
    monkeypatch.setattr(packet_index, "_UNPACKED_SHARDS", 1 + seed % 3)
    random = np.random.default_rng(seed)
    table, clips, packets, chunks = made_up(random)
    index = PacketIndex(parts(table, np.sort(random.integers(len(table), size=seed))), clips, STREAMS)
    index, starts = pickle.loads(pickle.dumps(index)), np.unique(chunks[:, 0]).tolist()
    assert index.step == int(np.median(np.diff([*starts, len(packets)])))
    assert index.total_bytes == table[:, 2].sum()

    spans = np.sort(random.integers(len(packets), size=(9, 2)))
    held = [np.unique(chunks[first : last + 1], axis=0) for first, last in spans]
    assert index.stored_bytes(spans).tolist() == [own[:, 2].sum() for own in held]
    assert index.chunks_of(spans[:2]).tolist() == np.unique(np.concatenate(held[:2]), axis=0).tolist()
    assert index.starts_within(spans[:1]).tolist() == [n for n in starts if spans[0, 0] <= n <= spans[0, 1]]

    rows = np.minimum(
        random.integers(len(packets), size=(5, 1)) + random.integers(9, size=6), len(packets) - 1
    )
    plan, found = index.plan(rows), {}
    for (address, size, seed, checksum, _, _), (settings, sizes, wanted) in zip(plan.reads, plan.pieces):
        [first] = np.flatnonzero(table[:, 1] == address % (1 << OFFSET_BITS))
        own = table[first : first + len(sizes)]
        assert (own[0, 5], sizes, size, checksum) == (0, own[:, 2].tolist(), sum(sizes), own[-1, 3])
        assert seed == (table[first - 1, 3] if own[0, 1] % 100_000 else 0)
        assert (address >> OFFSET_BITS, settings["name"]) == (clips.shards[own[0, 1] // 100_000], own[0, 6])
        found |= {slot: first + number for number, slots in wanted.items() for slot in slots}
    assert found == {slot: packets[row] for slot, row in enumerate(rows.ravel())}


@pytest.mark.parametrize("change", [lambda table: table[:-1], lambda table: np.r_[table, table[-1:]]])
def test_a_table_of_other_frames_is_refused(change):
    table, clips, _, _ = made_up(np.random.default_rng(0))
    with pytest.raises(ValueError):
        PacketIndex(parts(change(table), []), clips, STREAMS)
