"""Seeded property tests of the range, window and read arithmetic, against plain loops."""

import numpy as np
import pytest

from playshards.shard_tools import ranges
from playshards.shard_tools.conversion.plan import deal_clips
from playshards.shard_tools.format.chunk_index import ChunkIndex, Clips
from playshards.shard_tools.format.statistics import Moments
from playshards.shard_tools.format.window_table import WindowTable, fnv1_32


def random_ranges(random, most=6, span=90, longest=30):
    firsts = random.integers(span, size=random.integers(most + 1))
    return np.stack([firsts, firsts + random.integers(longest, size=len(firsts))], axis=1)


def as_set(rows):
    return {i for first, last in rows for i in range(first, last + 1)}


@pytest.mark.slow
def test_range_operations_equal_set_operations():
    random = np.random.default_rng(0)
    for _ in range(300):
        one, other = random_ranges(random), random_ranges(random)
        assert ranges.frame_ids(ranges.union(one)).tolist() == sorted(as_set(one))
        in_order = ranges.frame_ids(one).tolist()
        assert ranges.frame_ids(ranges.subtract(one, other)).tolist() == [
            i for i in in_order if i not in as_set(other)
        ]
        both = ranges.intersect(one, ranges.union(other))
        assert ranges.frame_ids(both).tolist() == [i for i in in_order if i in as_set(other)]
        assert ranges.covered(one, other).tolist() == [as_set([row]) <= as_set(other) for row in one]


def test_starts_and_caps_follow_the_rules():
    random = np.random.default_rng(1)
    for _ in range(500):
        spans, stride = random_ranges(random, span=25, longest=20), int(random.integers(1, 4))
        low = int(random.integers(1, 6))
        high = low + int(random.integers(8))
        windows = [(s, last) for first, last in spans.tolist() for s in range(first, last + 1 - low, stride)]
        starts, spread, caps = [start for start, _ in windows], high - low, []
        for idx, (start, last) in enumerate(windows):
            if idx + spread >= len(starts):
                cap = low + len(starts) - 1 - idx
            elif starts[idx + spread] == start + spread:
                cap = high
            else:
                cap = low + next(r for r in range(spread) if starts[idx + r + 1] != start + r + 1)
            caps.append(min(cap, last - start))
        table = WindowTable(spans, low, high, stride)
        assert (table.starts.tolist(), table.caps.tolist()) == (starts, caps)


def test_fnv_vectors():
    assert (fnv1_32("0"), fnv1_32("12345")) == (805325712, 3850988899)


def test_clips_hold_each_frame_once_and_stay_inside_an_episode():
    random = np.random.default_rng(2)
    for _ in range(100):
        stored = ranges.union(
            np.r_[random_ranges(random, span=3000, longest=900), [[0, 5]]], join_adjacent=False
        )
        clips = np.concatenate(deal_clips(stored, 64))
        assert ranges.frame_ids(clips).tolist() == sorted(as_set(stored))
        assert ranges.lengths(clips).max() <= 64
        assert set(stored[:, 0]) <= set(clips[:, 0])


@pytest.mark.slow
def test_a_read_plan_fills_every_slot_from_just_the_chunks_needed():
    random = np.random.default_rng(3)
    for _ in range(300):
        # A pretend chunk stores one byte per frame, and three chunks make a member.
        frames = random.integers(1, 6, size=12)
        firsts = np.cumsum(frames) - frames
        offsets = firsts + np.arange(12) // 3 * 10
        columns = {"frames": frames, "offset": offsets.copy(), "size": frames, "crc32": np.arange(1, 13)}
        clips = Clips(np.stack([firsts[::3], (firsts + frames - 1)[2::3]], axis=1), np.zeros(4, int))
        file = np.full(200, -1)
        file[np.repeat(offsets, frames) + ranges.counting(frames)] = np.arange(frames.sum())
        steps = random.choice([1, 1, 1, 1, 1, 0, 0, 3, -2], size=(3, random.integers(1, 20)))
        rows = np.clip(
            np.cumsum(steps, axis=1) + random.integers(frames.sum(), size=(3, 1)), 0, frames.sum() - 1
        )

        index = ChunkIndex(columns, clips)
        plan, out = index.plan(rows), np.full(rows.size, -2)
        for window in random.permutation(3):
            for address, size, seed, checksum, *own in plan.reads[
                plan.window_reads[window] : plan.window_reads[window + 1]
            ]:
                data = file[address : address + size]
                touched = index.holding(data)
                assert set(touched) <= set(index.holding(rows[window]))
                assert (seed, checksum) == (touched[0] if touched[0] % 3 else 0, touched[-1] + 1)
                for begin, end, count_decoded, skip, count, slot, repeats in plan.pieces[slice(*own)]:
                    assert end - begin == count_decoded
                    assert slot // rows.shape[1] == (slot + count + repeats - 1) // rows.shape[1] == window
                    out[slot : slot + count] = data[begin:end][skip : skip + count]
                    out[slot + count : slot + count + repeats] = out[slot + count - 1]
        assert out.tolist() == rows.ravel().tolist()


def test_merged_moments_equal_those_of_the_whole():
    values = np.random.default_rng(4).normal(1e6, 0.01, size=(100, 3))
    summary = Moments.of(values[:7]).merged(Moments.of(values[7:])).summary()
    for name in ("mean", "std", "min", "max"):
        assert summary[name] == pytest.approx(getattr(values, name)(axis=0), rel=1e-6)
