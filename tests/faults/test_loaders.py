"""Streams and loaders ignore nothing silently, and survive a fork."""

import multiprocessing

import pytest

from pipeline import JointLoader, WindowDataset, WindowLoader, WindowStream


def test_a_subclass_whose_getitem_is_bypassed_is_told_the_hook(short_shards):
    class Doubled(WindowDataset):
        def __getitem__(self, index):
            window = super().__getitem__(index)
            return {**window, "actions": 2 * window["actions"]}

    with pytest.warns(UserWarning, match=r"Doubled\.__getitem__.*on_batch"):
        WindowStream(Doubled(short_shards))


def test_arguments_without_effect_warn(short_shards):
    dataset = WindowDataset(short_shards)
    with pytest.warns(UserWarning, match="pool_bytes has an effect only"):
        WindowStream(dataset, "global", pool_bytes=1 << 20)
    with pytest.warns(UserWarning, match="give batch_size to the WindowLoader"):
        WindowLoader(WindowStream(dataset, batch_size=8))


def test_a_loader_has_its_dataset(short_shards):
    dataset = WindowDataset(short_shards)
    loader = WindowLoader(WindowStream(dataset))
    assert loader.dataset is dataset
    assert JointLoader({"vis": loader}).dataset == {"vis": dataset}


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["loader", "stream"])
def test_an_iterator_that_is_continued_after_a_fork_raises_and_a_new_one_works(shards, kind):
    stream = WindowStream(WindowDataset(shards / "training"), "streaming", pool_bytes=600_000)
    source = WindowLoader(stream, 8, threads=2) if kind == "loader" else stream
    begun = iter(source)
    next(begun)

    def carry_on():
        with pytest.raises(RuntimeError, match="before a fork"):
            list(begun)
        assert len(list(source)) == len(source)

    child = multiprocessing.get_context("fork").Process(target=carry_on)
    child.start()
    child.join(30)
    child.kill()
    assert child.exitcode == 0
    assert len(list(begun)) == len(source) - 1
