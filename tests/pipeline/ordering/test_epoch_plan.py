"""Seeded property tests of who gets which window. No data is involved."""

import numpy as np
import pytest

from playshards.pipeline import draws
from playshards.pipeline.ordering.epoch_plan import EpochOrder, Leg, Worker, share_length
from playshards.pipeline.ordering.ranks import resolve_rank
from playshards.pipeline.ordering.waves import ClipCosts

SHUFFLES = ["global", "streaming", None]


def random_order(random, shuffle):
    count = int(random.choice([1, 2, 5, 63, 64, 65, 700]))
    of_window = np.repeat(random.integers(30, size=count), random.integers(1, 40, size=count))[:count]
    clips = ClipCosts(of_window, random.integers(1, 100, size=30)) if shuffle == "streaming" else None
    return EpochOrder(count, shuffle, int(random.integers(9)), int(random.integers(9)), clips)


@pytest.mark.slow
@pytest.mark.parametrize("shuffle", SHUFFLES)
def test_ranks_and_workers_take_equal_steps_and_each_window_once(shuffle):
    random = np.random.default_rng(0)
    for _ in range(60):
        order, world = random_order(random, shuffle), int(random.choice([1, 2, 3, 8, 64]))
        workers, batch = int(random.integers(1, 5)), int(random.integers(1, 9))
        leg, fresh = Leg(world, int(random.integers(800, 5000))), []
        length = share_length(order.windows, [leg])
        for rank in range(world):
            shares = [order.share([leg], rank, worker=Worker(n, workers, batch)) for n in range(workers)]
            assert sum(map(len, shares)) == length
            assert sum(-(-len(share) // batch) for share in shares) == -(-length // batch)
            fresh += [idx for share in shares for idx in share.idx[share.laps == 0]]
        assert sorted(fresh) == list(range(order.windows))
        assert length * world - order.windows < world


@pytest.mark.slow
@pytest.mark.parametrize("shuffle", SHUFFLES)
def test_any_history_of_job_sizes_gives_each_window_once(shuffle):
    random = np.random.default_rng(1)
    for _ in range(80):
        order, legs, fresh = random_order(random, shuffle), [], []
        for remaining in reversed(range(random.integers(1, 5))):
            world, pool = int(random.choice([1, 2, 3, 7, 16])), int(random.integers(200, 3000))
            length = share_length(order.windows, [*legs, Leg(world)])
            legs.append(Leg(world, pool, int(random.integers(length + 1)) if remaining else length))
            for rank in range(world):
                share = order.share(legs, rank)
                assert len(share) == length
                fresh += list(share.idx[: legs[-1].taken][share.laps[: legs[-1].taken] == 0])
        assert sorted(fresh) == list(range(order.windows))


def test_two_waves_fit_in_the_pool_and_batches_mix_clips():
    random = np.random.default_rng(2)
    clips = ClipCosts(np.arange(100_000) // 250, random.integers(50, 100, size=400))
    for pool in (200, 1234, 12_000, 10**6):
        share = EpochOrder(100_000, "streaming", 0, 0, clips).share([Leg(2, pool)], 1)
        waves = [np.unique(clips.of_window[idx]) for idx in np.split(share.idx, share.waves[1:])]
        assert max(clips.bytes[wave].sum() for wave in waves) <= pool // 2
        assert sum(map(len, waves)) <= 201
    assert np.mean([len(set(batch)) for batch in clips.of_window[share.idx].reshape(-1, 25)]) > 24


@pytest.mark.slow
def test_the_global_shuffle_is_uniform_and_seeds_share_no_epochs():
    orders = [tuple(EpochOrder(4, "global", 0, epoch).share([Leg(1)], 0).idx) for epoch in range(2400)]
    _, counts = np.unique(orders, axis=0, return_counts=True)
    assert len(counts) == 24
    assert counts.min() > 65
    assert len({draws.key_of("order", seed, epoch) for seed in range(-10, 10) for epoch in range(20)}) == 400


def test_any_places_of_a_permutation_agree_with_the_whole():
    random = np.random.default_rng(3)
    for count in [*range(1, 70), 1023, 1024, 1025, 40_000]:
        whole, places = draws.permuted(count, count, np.arange(count)), random.integers(count, size=50)
        assert np.array_equal(np.sort(whole), np.arange(count))
        assert np.array_equal(draws.permuted(count, count, places), whole[places])


@pytest.mark.parametrize("step", [1, 8, 1000])
def test_neighbours_in_a_long_permutation_are_independent(step):
    tenths = draws.permuted(7, 10**6, np.arange(10**6)) // 10**5
    pairs = np.bincount(10 * tenths[:-step] + tenths[step:])
    assert np.sum((pairs - pairs.mean()) ** 2 / pairs.mean()) < 130  # chi-squared with 81 degrees of freedom


def test_mix_is_splitmix64():
    assert draws.mix(1234567, np.arange(2)).tolist() == [6457827717110365317, 3203168211198807973]


@pytest.mark.parametrize(
    ("environment", "expected"),
    [
        ({"RANK": "3", "WORLD_SIZE": "8"}, (3, 8)),
        ({"SLURM_PROCID": "2", "SLURM_STEP_NUM_TASKS": "4"}, (2, 4)),
        ({"SLURM_PROCID": "0", "SLURM_NTASKS": "4"}, (0, 1)),
        ({"RANK": "5", "WORLD_SIZE": "8", "SLURM_PROCID": "1", "SLURM_STEP_NUM_TASKS": "2"}, (5, 8)),
    ],
)
def test_the_rank_comes_from_the_launcher(monkeypatch, environment, expected):
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    assert resolve_rank() == expected
    assert resolve_rank(world_size=1) == (0, 1)
    with pytest.raises(ValueError, match="rank=2 must be"):
        resolve_rank(2, 2)
