"""`on_batch` and `numpy`."""

import time

import numpy as np
import pytest
import torch

from playshards import WindowDataset, WindowLoader, WindowStream


@pytest.fixture
def stream(shards):
    return WindowStream(WindowDataset(shards / "training", key="lang"))


def test_the_hook_gets_each_batch_alone_and_its_tensors_reach_the_device(stream):
    inside, most = [], []

    def tokenize(batch):
        inside.append(None)
        time.sleep(0.002)
        most.append(len(inside))
        inside.pop()
        return batch["lang_text"], {"ids": torch.tensor([list(text.encode()) for text in batch["lang_text"]])}

    results = list(WindowLoader(stream, 16, threads=4, device="meta", on_batch=tokenize))
    assert [texts for texts, _ in results] == [batch["lang_text"] for batch in WindowLoader(stream, 16)]
    assert {tokens["ids"].device.type for _, tokens in results} == {"meta"}
    assert most == [1] * len(results)


def test_numpy_batches_have_the_same_values_and_stay_intact(stream):
    def hook(batch):
        return {**batch, "kind": type(batch["actions"]), "ones": torch.ones(2)}

    arrays = list(WindowLoader(stream, 16, numpy=True, on_batch=hook))
    for batch, tensors in zip(arrays, WindowLoader(stream, 16), strict=True):
        assert batch["kind"] is type(batch["ones"]) is type(batch["rgb_obs"]["rgb_static"]) is np.ndarray
        assert np.array_equal(batch["rgb_obs"]["rgb_static"], tensors["rgb_obs"]["rgb_static"].numpy())
        assert (batch["idx"].dtype, batch["lang_text"]) == (np.int64, tensors["lang_text"])


def test_mistakes_are_named(stream):
    with pytest.raises(TypeError, match="must return the batch"):
        next(iter(WindowLoader(stream, on_batch=lambda batch: None)))
    with pytest.raises(TypeError, match="must be a function"):
        WindowLoader(stream, on_batch="tokenize")
    with pytest.raises(ValueError, match="leave out device or numpy"):
        WindowLoader(stream, device="meta", numpy=True)
