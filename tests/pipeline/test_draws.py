"""Random numbers from keys."""

from collections import Counter

import numpy as np
import pytest

from playshards.pipeline import draws


def test_the_global_shuffle_is_uniform_and_seeds_share_no_epochs():
    orders = Counter(tuple(draws.permutation(draws.key_of("order", 0, epoch), 4)) for epoch in range(24_000))
    assert len(orders) == 24
    assert sum((count - 1000) ** 2 / 1000 for count in orders.values()) < 45  # chi-squared, 23 degrees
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


def test_a_key_is_splitmix64_of_its_parts_in_turn():
    assert draws.key_of(1, 0) == draws.mix(int(draws.mix(0, np.array([1]))[0]), np.array([0]))[0]
