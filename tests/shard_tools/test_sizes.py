import numpy as np
import pytest

from playshards.shard_tools.sizes import describe_size, parse_size


@pytest.mark.parametrize(
    ("given", "size"),
    [
        (0, 0),
        (np.int64(7), 7),
        (2e9, 2_000_000_000),
        ("4096", 4096),
        ("12 B", 12),
        ("8GiB", 8 << 30),
        (" 1.5 gib ", 3 << 29),
        ("500MB", 500_000_000),
        ("4.1GB", 4_100_000_000),
        ("2kB", 2000),
        ("1TiB", 1 << 40),
    ],
)
def test_a_size_is_a_number_or_text(given, size):
    assert parse_size(given, "cache_bytes") == size


@pytest.mark.parametrize("given", ["8G", "GiB", "", "-1GB", "1.5", "1,5GB", -1, True, None, np.inf, np.nan])
def test_what_is_no_size_is_refused_by_the_arguments_name(given):
    with pytest.raises(ValueError, match=r"cache_bytes=.*8GiB"):
        parse_size(given, "cache_bytes")


def test_sizes_are_described_in_either_kind_of_unit():
    assert [describe_size(n) for n in (999, 1000, 8 << 30)] == ["999 B", "1.0 kB", "8.6 GB"]
    assert describe_size(8 << 30, binary=True) == "8.0 GiB"
