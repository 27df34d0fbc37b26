"""Saved states must resume with each remaining window once, in every later release.

Never regenerate the files that these tests read. orders_left.json has checksums of the windows that
playshards 1.2 itself gave one rank after each state of orders.json and auto/. states2.json is of version 2.
"""

import json
import shutil
import zlib
from itertools import islice
from pathlib import Path

import pytest

from playshards import Mixture, WindowDataset, WindowLoader, WindowStream
from playshards.shard_tools.editing.exclusions import exclude
from playshards.shard_tools.format.exclusion_table import Exclusion
from tests.datasets import seen

DATA = Path(__file__).parent / "data"
CASES = json.loads((DATA / "orders.json").read_text())
AUTO_CASES = json.loads((DATA / "auto/orders.json").read_text())
FIRST_RELEASE = json.loads((DATA / "version1/expected.json").read_text())
LEFT = json.loads((DATA / "orders_left.json").read_text())


def loaders(case, state, world_size, **keywords):
    folder = DATA / case.get("folder", "version1/training")
    # The episodes that a writer has recorded now keep their last frame by default.
    parts = {
        name: WindowDataset(folder, **{"include_last_frame": False, **own})
        for name, own in case["parts"].items()
    }
    windows = Mixture(parts, weights=case["weights"]) if len(parts) > 1 else parts["only"]
    keywords = {name: value for name, value in case["stream"].items() if name != "pool_bytes"} | keywords
    made = [
        WindowLoader(windows, 4, rank=rank, world_size=world_size, **keywords) for rank in range(world_size)
    ]
    if state:
        for loader in made:
            loader.load_state_dict(json.loads(json.dumps(state)))
    return made


def windows_of(batches):
    return [
        [source, idx, size]
        for batch in batches
        for source, idx, size in zip(
            batch.get("source") or [""] * 4, batch["idx"].tolist(), batch["window_size"].tolist()
        )
    ]


def checksum(windows):
    return zlib.crc32(json.dumps(sorted(windows)).encode())


@pytest.mark.parametrize("case", CASES + AUTO_CASES, ids=lambda case: case["name"])
def test_a_state_gives_the_windows_that_it_had_left_at_their_sizes(case):
    (loader,) = loaders(case, case["state"], 1)
    assert checksum(windows_of(loader)) == LEFT[case["name"]]
    assert loader.epoch == case["state"]["epoch"] + 1
    assert loader.state_dict()["migrated_from"] is None


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["name"])
def test_those_are_the_windows_that_three_ranks_got_but_for_their_fillers(case):
    frozen = windows_of(
        {"source": source, "idx": Listed(idx), "window_size": Listed(sizes)}
        for rank in case["batches"]
        for source, idx, sizes in rank
    )
    for window in windows_of(loaders(case, case["state"], 1)[0]):
        frozen.remove(window)
    assert len(frozen) < 3


class Listed(list):
    def tolist(self):
        return self


@pytest.mark.parametrize("case", CASES + AUTO_CASES, ids=lambda case: case["name"])
def test_the_rest_of_that_epoch_can_be_saved_and_resumed_under_another_shuffle(case):
    first = loaders(case, case["state"], 2, shuffle="global")
    windows = [window for loader in first for window in windows_of(islice(loader, 3))]
    (second,) = loaders(case, first[0].state_dict(), 1, shuffle="auto")
    assert checksum(windows + windows_of(second)) == LEFT[case["name"]]


def first_releases_stream(case, rank):
    keywords = {name: value for name, value in case["stream"].items() if name != "pool_bytes"}
    return WindowStream(WindowDataset(DATA / "version1/training", **case["dataset"]), rank=rank, **keywords)


@pytest.mark.parametrize("case", FIRST_RELEASE["loaders"], ids=lambda case: case["name"])
def test_a_state_of_the_first_release_gives_each_remaining_window_once(case):
    found, expected = [], []
    for rank, frozen in enumerate(case["batches"]):
        loader = WindowLoader(first_releases_stream(case, rank), **case["loader"])
        loader.load_state_dict(case["state"])
        batches = list(loader)
        assert len(batches) == len(frozen)
        found += seen(batches)
        expected += [(i, size) for batch in frozen for i, size, is_repeat in zip(*batch[:3]) if not is_repeat]
    assert sorted(found) == sorted(expected)


def test_a_streams_state_of_the_first_release_gives_the_same_order():
    case = FIRST_RELEASE["stream"]
    first, second = iter(first_releases_stream(case, 1)), iter(first_releases_stream(case, 1))
    first.load_state_dict(case["state"])
    windows = list(islice(first, 4))
    second.load_state_dict(first.state_dict())
    assert [[window["idx"], window["window_size"]] for window in [*windows, *second]] == case["windows"]


def test_what_was_excluded_since_is_left_out_of_the_rest(tmp_path):
    (case,) = (case for case in AUTO_CASES if case["name"] == "single frames")
    (whole,) = loaders(case, case["state"], 1)
    shutil.copytree(DATA / "auto/training", tmp_path / "training")
    exclude(tmp_path / "training", [Exclusion(None, 100, 900, "by hand")])
    (fewer,) = loaders(case | {"folder": tmp_path / "training"}, case["state"], 1)

    def frames(loader):
        return sorted(loader.dataset.episode_lookup[[idx for _, idx, _ in windows_of(loader)]].tolist())

    assert frames(fewer) == [frame for frame in frames(whole) if not 100 <= frame <= 900]


@pytest.mark.parametrize(
    "case", json.loads((DATA / "states2.json").read_text()), ids=lambda case: case["name"]
)
def test_a_state_of_version_2_goes_on_in_its_order_or_on_other_ranks(case):
    orders = [json.dumps(windows_of(loader)) for loader in loaders(case, case["state"], 2)]
    assert [zlib.crc32(order.encode()) for order in orders] == case["checksums"]
    assert checksum(windows_of(loaders(case, case["state"], 1)[0])) == case["left"]
