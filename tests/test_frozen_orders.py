"""States saved from decoded waves, mixtures and held-out episodes must resume alike in every later release.

Never regenerate tests/data/orders.json.
"""

import json
from pathlib import Path

import pytest

from playshards import Mixture, WindowDataset, WindowLoader, WindowStream

DATA = Path(__file__).parent / "data"


def loader(case, rank, world_size):
    parts = {name: WindowDataset(DATA / "version1/training", **own) for name, own in case["parts"].items()}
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
