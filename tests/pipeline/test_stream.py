"""The stream under other people's loaders."""

import copy
from itertools import islice

import pytest
import torch
import webdataset
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

from pipeline import WindowDataset, WindowLoader, WindowStream, collate
from tests.datasets import STATE_ONLY, assert_same, seen

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create", "ignore:'set_vital'")


@pytest.fixture
def dataset(short_shards):
    return WindowDataset(short_shards, STATE_ONLY)


def epoch_orders(dataset, count):
    loader = WindowLoader(WindowStream(dataset), 8)
    return [seen(loader) for _ in range(count)]


@pytest.mark.parametrize("shuffle", ["global", "streaming"])
@pytest.mark.parametrize(("workers", "batch_size"), [(0, 32), (2, 50), (3, 7), (5, 128)])
def test_len_is_exact_and_each_window_comes_once(shards, shuffle, workers, batch_size):
    dataset, windows = WindowDataset(shards / "training", STATE_ONLY), []
    for rank in range(3):
        loader = DataLoader(WindowStream(dataset, shuffle, 0, rank, 3), batch_size, num_workers=workers)
        batches = list(loader)
        assert len(batches) == len(loader)
        windows += seen(batches)
    assert sorted(windows) == sorted(seen(WindowLoader(WindowStream(dataset))))


@pytest.mark.parametrize("steps", [None, 1])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"num_workers": 3},
        {"num_workers": 3, "persistent_workers": True},
        {"num_workers": 2, "persistent_workers": True, "multiprocessing_context": "spawn"},
    ],
)
def test_epochs_advance_and_set_epoch_reaches_the_workers(dataset, options, steps):
    stream = WindowStream(dataset)
    loader = DataLoader(stream, 8, **options)
    expected = [order[: steps and 8 * steps] for order in epoch_orders(dataset, 4)]

    def one_pass():
        torch.manual_seed(0)  # gives every pass's workers the same seeds
        return seen(islice(loader, steps))

    assert [one_pass() for _ in range(3)] == expected[:3]
    stream.set_epoch(2)
    assert [one_pass() for _ in range(2)] == expected[2:]


def test_copies_count_their_own_epochs(dataset):
    stream = WindowStream(dataset)
    first = seen(DataLoader(stream, 8))
    twin = copy.deepcopy(stream)
    assert seen(DataLoader(stream, 8)) == seen(DataLoader(twin, 8)) != first


@pytest.mark.parametrize("shuffle", ["global", "streaming"])
@pytest.mark.parametrize("options", [{}, {"num_workers": 2}, {"num_workers": 2, "persistent_workers": True}])
def test_stateful_dataloader_resumes_at_every_step(dataset, shuffle, options):
    def make():
        return StatefulDataLoader(WindowStream(dataset, shuffle), 16, **options)

    loader = make()
    list(loader)
    batches, states = [], []
    for batch in loader:
        batches.append(batch)
        states.append(loader.state_dict())
    after, following = loader.state_dict(), seen(loader)
    for step, state in enumerate(states, 1):
        resumed = make()
        resumed.load_state_dict(state)
        assert_same(list(resumed), batches[step:])
        assert seen(resumed) == following
    resumed = make()
    resumed.load_state_dict(after)
    assert seen(resumed) == following


def test_our_collate_function_equals_the_default(shards):
    dataset = WindowDataset(shards / "training", key="lang")
    ours = list(DataLoader(WindowStream(dataset), 32, num_workers=2, collate_fn=collate))
    assert_same(ours, list(DataLoader(WindowStream(dataset), 32)))


def test_the_stream_works_in_a_webdataset_pipeline(dataset):
    stages = WindowStream(dataset, batch_size=8), webdataset.to_tuple("idx", "actions"), webdataset.batched(8)
    batches = list(webdataset.WebLoader(webdataset.DataPipeline(*stages), batch_size=None, num_workers=2))
    assert [idx for batch in batches for idx in batch[0].tolist()] == [
        idx for idx, _ in epoch_orders(dataset, 1)[0]
    ]
