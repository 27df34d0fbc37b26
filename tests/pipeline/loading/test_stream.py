"""The stream under other people's loaders."""

import copy
from itertools import islice

import pytest
import torch
import webdataset
from torch.utils.data import DataLoader, default_collate

from playshards import WindowDataset, WindowLoader, WindowStream
from tests.datasets import STATE_ONLY, assert_same, seen

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create", "ignore:'set_vital'")


@pytest.fixture
def dataset(short_shards):
    return WindowDataset(short_shards, STATE_ONLY)


def epoch_orders(dataset, count):
    loader = WindowLoader(WindowStream(dataset), 8)
    return [seen(loader) for _ in range(count)]


@pytest.mark.slow
@pytest.mark.parametrize("shuffle", ["auto", "streaming", None])
@pytest.mark.parametrize(("workers", "batch_size"), [(0, 32), (2, 50), (3, 7), (5, 128)])
def test_len_is_exact_and_each_window_comes_once(shards, shuffle, workers, batch_size):
    dataset, windows = WindowDataset(shards / "training", STATE_ONLY), []
    for rank in range(3):
        loader = DataLoader(
            WindowStream(dataset, shuffle, 0, rank, 3, decoded_bytes=60_000, batch_size=batch_size),
            batch_size,
            num_workers=workers,
        )
        batches = list(loader)
        assert len(batches) == len(loader)
        windows += seen(batches)
    assert sorted(windows) == sorted(seen(WindowLoader(WindowStream(dataset))))


@pytest.mark.slow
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
    stream = WindowStream(dataset, batch_size=8)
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


@pytest.mark.slow
@pytest.mark.parametrize("shuffle", ["global", "streaming"])
@pytest.mark.parametrize("options", [{}, {"num_workers": 2}, {"num_workers": 2, "persistent_workers": True}])
def test_stateful_dataloader_resumes_at_every_step(dataset, shuffle, options):
    torchdata = pytest.importorskip("torchdata.stateful_dataloader")

    def make():
        return torchdata.StatefulDataLoader(
            WindowStream(dataset, shuffle, decoded_bytes=40_000, batch_size=16), 16, **options
        )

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


@pytest.mark.slow
def test_a_dataloader_over_the_dataset_equals_single_windows_and_respects_subclasses(shards):
    class Labelled(WindowDataset):
        def __getitem__(self, index):
            return {**super().__getitem__(index), "label": 7}

    for kind in (WindowDataset, Labelled):
        dataset = kind(shards / "validation", key="lang")
        batches = list(DataLoader(dataset, 50))
        assert_same(batches[1], default_collate([dataset[idx] for idx in range(50, 100)]))


@pytest.mark.slow
def test_the_stream_works_in_a_webdataset_pipeline(dataset):
    stages = WindowStream(dataset, batch_size=8), webdataset.to_tuple("idx", "actions"), webdataset.batched(8)
    batches = list(webdataset.WebLoader(webdataset.DataPipeline(*stages), batch_size=None, num_workers=2))
    assert [idx for batch in batches for idx in batch[0].tolist()] == [
        idx for idx, _ in epoch_orders(dataset, 1)[0]
    ]


@pytest.mark.slow
def test_several_workers_need_the_batch_size(dataset):
    with pytest.raises(ValueError, match="give the WindowStream the same batch_size"):
        next(iter(DataLoader(WindowStream(dataset), 8, num_workers=2)))


def test_a_streams_state_resumes_under_another_shuffle(dataset):
    first = iter(WindowStream(dataset, "streaming", decoded_bytes=40_000))
    found = [window["idx"] for window in islice(first, 20)]
    second = iter(WindowStream(dataset))
    second.load_state_dict(first.state_dict())
    assert sorted(found + [window["idx"] for window in second]) == [*range(len(dataset))]
