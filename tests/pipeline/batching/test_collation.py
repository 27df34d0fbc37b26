"""Batches from DataLoader workers lie in reused memory, and are what torch would have made."""

import copy
from functools import partial

import pytest
import torch
from torch.utils.data import DataLoader, default_collate

from playshards import ShardDataset, WindowDataset, WindowLoader, WindowStream, collate
from playshards.pipeline.batching import shared_batches
from tests.datasets import assert_same

pytestmark = pytest.mark.slow


def enlarged(frames):
    return frames.movedim(1, 3).repeat(1, 5, 5, 1).movedim(3, 1)


def halved_images(function, windows):
    batch = function(windows)
    return {**batch, "rgb_obs": {"rgb_static": batch["rgb_obs"]["rgb_static"][:, ::2]}}


@pytest.mark.parametrize("function", [collate, default_collate])
@pytest.mark.parametrize(
    ("halved", "options"),
    [(False, {}), (False, {"persistent_workers": True, "multiprocessing_context": "spawn"}), (True, {})],
)
def test_batches_equal_the_loaders_and_what_is_held_is_spared(shards, function, halved, options):
    dataset = WindowDataset(shards / "training", transforms={"rgb_static": enlarged})
    if halved:
        function = partial(halved_images, function)
    loader = DataLoader(WindowStream(dataset, batch_size=8), 8, num_workers=2, collate_fn=function, **options)
    reference = WindowLoader(WindowStream(dataset), 8)
    held = []
    for _ in range(2):
        for number, (batch, expected) in enumerate(zip(loader, reference, strict=True)):
            if halved:
                expected["rgb_obs"] = {"rgb_static": expected["rgb_obs"]["rgb_static"][:, ::2]}
            assert_same(batch, expected)
            assert type(batch["rgb_obs"]["rgb_static"]) is torch.Tensor
            if number % 7 == 0:
                held.append([images["rgb_obs"]["rgb_static"][1, 2:] for images in (batch, expected)])
    assert all(torch.equal(*pair) for pair in held)


def count_blocks(function, windows):
    return function(windows), len(shared_batches._blocks)


@pytest.mark.parametrize("function", [collate, default_collate])
def test_a_worker_reuses_its_shared_memory(shards, function):
    dataset = WindowDataset(shards / "training", transforms={"rgb_static": enlarged})
    loader = DataLoader(WindowStream(dataset), 8, num_workers=1, collate_fn=partial(count_blocks, function))
    counts = [count for _, count in loader]
    assert 1 <= counts[-1] <= 8 < len(counts)


def by_torch_alone(windows):
    return default_collate([dict(window) for window in windows])


def test_a_stock_dataloader_gives_torchs_own_types_and_strides(shards):
    dataset = ShardDataset(shards / "validation", key="lang", transforms={"rgb_static": enlarged})
    stock = list(DataLoader(dataset, 8, num_workers=1))  # more batches are held than there are blocks
    expected = list(DataLoader(dataset, 8, num_workers=1, collate_fn=by_torch_alone))
    assert_same(stock, expected)
    for batch, reference in zip(stock, expected):
        assert type(batch) is type(batch["rgb_obs"]) is dict
        assert batch["rgb_obs"]["rgb_static"].stride() == reference["rgb_obs"]["rgb_static"].stride()


def rearranged(windows):
    """What users' own functions do with the default's batch."""
    batch = default_collate(windows)
    images = batch["rgb_obs"]["rgb_static"].add_(1)
    batch["copy"] = copy.deepcopy(images)
    batch["same"] = images
    batch["first"] = images[0]
    batch["later"] = images[1:]
    return [images[:, 0]], batch


def test_a_users_function_may_do_anything_with_the_defaults_batch(shards):
    dataset = WindowDataset(shards / "validation", transforms={"rgb_static": enlarged})
    found = DataLoader(dataset, 8, num_workers=1, collate_fn=rearranged)
    for batch, expected in zip(found, DataLoader(dataset, 8, collate_fn=rearranged), strict=True):
        assert_same(list(batch), list(expected))


def test_unequal_windows_get_torchs_own_error(shards):
    dataset = WindowDataset(shards / "training", pad=False, transforms={"rgb_static": enlarged})
    with pytest.raises(RuntimeError, match=r"equal size|not resizable"):
        list(DataLoader(dataset, 16, num_workers=1))
