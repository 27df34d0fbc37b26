"""States saved from waves, mixtures, weights and held-out episodes must resume alike in every later release.

Never regenerate tests/data/orders.json or tests/data/auto.
"""

import json
import zlib
from pathlib import Path

import pytest

from playshards import Mixture, WindowDataset, WindowLoader, WindowStream

DATA = Path(__file__).parent / "data"


def loader(case, rank, world_size):
    folder = DATA / case.get("folder", "version1/training")
    parts = {name: WindowDataset(folder, **own) for name, own in case["parts"].items()}
    windows = Mixture(parts, weights=case["weights"]) if len(parts) > 1 else parts["only"]
    return WindowLoader(WindowStream(windows, rank=rank, world_size=world_size, **case["stream"]), 4)


def remainder(case, rank):
    resumed = loader(case, rank, world_size=3)
    resumed.load_state_dict(case["state"])
    return [[b.get("source"), b["idx"].tolist(), b["window_size"].tolist()] for b in resumed]


@pytest.mark.parametrize(
    "case", json.loads((DATA / "orders.json").read_text()), ids=lambda case: case["name"]
)
def test_a_state_of_two_ranks_gives_three_the_same_windows_in_the_same_order(case):
    assert [remainder(case, rank) for rank in range(3)] == case["batches"]


@pytest.mark.parametrize(
    "case", json.loads((DATA / "auto/orders.json").read_text()), ids=lambda case: case["name"]
)
def test_so_does_a_state_of_the_auto_shuffle_or_of_weights(case):
    """Stretches need thousands of windows, so only a checksum of each rank's is kept."""
    assert [zlib.crc32(json.dumps(remainder(case, rank)).encode()) for rank in range(3)] == case["checksums"]
