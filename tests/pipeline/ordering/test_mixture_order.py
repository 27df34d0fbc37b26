"""Seeded property tests of who gets which window of a mixture. No data is involved."""

from collections import Counter

import numpy as np
import pytest

from playshards.pipeline.ordering.epoch_plan import FILLER, EpochOrder, Leg, Worker, share_length
from playshards.pipeline.ordering.mixture_order import MixtureOrder, apportioned
from playshards.pipeline.ordering.waves import ClipCosts

SHUFFLES = ["global", "streaming", None]


def mixed_order(sizes, weights, shuffle, epoch=0):
    def clips(size):
        return ClipCosts(np.arange(size) // 9, np.full(size, 10)) if shuffle == "streaming" else None

    orders = [EpochOrder(size, shuffle, seed, epoch, clips(size)) for seed, size in enumerate(sizes)]
    quotas = apportioned(sum(sizes), weights)
    return MixtureOrder(
        orders, quotas, lambda leg, workers: [leg.per_worker(workers)] * len(sizes), epoch
    ), quotas


def random_mixture(random, shuffle):
    sizes = random.choice([1, 2, 7, 64, 150], random.integers(1, 5)).tolist()
    weights = sizes if random.random() < 0.3 else [1, *random.choice([0, 0.1, 1, 5], len(sizes) - 1)]
    return sizes, *mixed_order(sizes, weights, shuffle)


def drawn(share, count=None):
    """(part, window, lap) of the first draws, without the fillers."""
    taken = np.bincount(share.sources[:count], minlength=len(share.parts))
    assert np.bincount(share.sources, minlength=len(taken)).tolist() == [len(part) for part in share.parts]
    return [
        (source, idx, lap)
        for source, (part, end) in enumerate(zip(share.parts, taken))
        for idx, lap in zip(part.idx[:end].tolist(), part.laps[:end].tolist())
        if lap != FILLER
    ]


def assert_whole_epoch(found, sizes, quotas):
    assert len(set(found)) == len(found)
    expected = {
        (source, lap): min(size, quota - lap * size)
        for source, (size, quota) in enumerate(zip(sizes, quotas))
        for lap in range(-(-quota // size))
    }
    assert Counter((source, lap) for source, _, lap in found) == expected
    assert all(0 <= idx < sizes[source] for source, idx, _ in found)


@pytest.mark.parametrize("shuffle", SHUFFLES)
def test_ranks_and_workers_take_equal_steps_and_each_draw_once(shuffle):
    random = np.random.default_rng(0)
    for _ in range(12):
        sizes, order, quotas = random_mixture(random, shuffle)
        leg, workers, batch = Leg(int(random.choice([1, 2, 5])), 300), *random.integers(1, 4, 2).tolist()
        length, found = share_length(sum(sizes), [leg]), []
        for rank in range(leg.world_size):
            shares = [order.share([leg], rank, worker=Worker(n, workers, batch)) for n in range(workers)]
            assert sum(map(len, shares)) == length
            assert sum(-(-len(share) // batch) for share in shares) == -(-length // batch)
            found += [draw for share in shares for draw in drawn(share)]
        assert_whole_epoch(found, sizes, quotas)


@pytest.mark.parametrize("shuffle", SHUFFLES)
def test_any_history_of_job_sizes_gives_the_same_draws(shuffle):
    random = np.random.default_rng(1)
    for _ in range(12):
        (sizes, order, quotas), legs, found = random_mixture(random, shuffle), [], []
        for remaining in reversed(range(random.integers(1, 4))):
            world, pool = int(random.choice([1, 2, 3, 7])), int(random.integers(20, 300))
            length = share_length(sum(sizes), [*legs, Leg(world)])
            legs.append(Leg(world, pool, int(random.integers(length + 1)) if remaining else length))
            for rank in range(world):
                share = order.share(legs, rank)
                assert len(share) == length
                found += drawn(share, legs[-1].taken)
        assert_whole_epoch(found, sizes, quotas)
        assert sorted(found) == sorted(drawn(order.share([Leg(1, 100)], 0)))


@pytest.mark.parametrize("parts", [2, 5, 50])
def test_any_1000_draws_are_within_two_points_of_the_weights(parts):
    random = np.random.default_rng(parts)
    weights = random.random(parts) ** 4 + np.eye(parts)[0] * parts / 5
    order, _ = mixed_order(random.integers(200, 1200, parts).tolist(), weights.tolist(), "global")
    sources = order.share([Leg(3)], 1, length=6000).sources  # on into further rounds
    counts = np.cumsum(np.eye(parts)[sources], axis=0)
    assert np.abs((counts[1000:] - counts[:-1000]) / 1000 - weights / weights.sum()).max() < 0.02


@pytest.mark.parametrize("shuffle", ["global", "streaming"])
def test_a_part_that_gives_only_some_windows_gives_others_in_other_epochs(shuffle):
    shares = [mixed_order([90, 10], [1, 1], shuffle, epoch)[0].share([Leg(1, 100)], 0) for epoch in range(12)]
    assert {idx for share in shares for idx in share.parts[0].idx.tolist()} == set(range(90))
