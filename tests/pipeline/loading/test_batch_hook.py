"""`on_batch` and `numpy`."""

import threading
import time
from collections import deque
from functools import partial

import numpy as np
import pytest
import torch

from playshards import WindowDataset, WindowLoader, WindowStream
from playshards.pipeline.devices import CudaDevice, Device


@pytest.fixture
def stream(shards):
    return WindowStream(WindowDataset(shards / "training", key="lang"))


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_the_hook_gets_each_batch_alone_and_its_tensors_reach_the_device(stream, device):
    inside = []
    most = []

    def tokenize(batch):
        inside.append(None)
        time.sleep(0.002)
        most.append(len(inside))
        inside.pop()
        return batch["lang_text"], {"ids": torch.tensor([list(text.encode()) for text in batch["lang_text"]])}

    results = list(WindowLoader(stream, 16, threads=4, device=device, on_batch=tokenize))
    assert [texts for texts, _ in results] == [batch["lang_text"] for batch in WindowLoader(stream, 16)]
    assert {tokens["ids"].device.type for _, tokens in results} == {device}
    assert most == [1] * len(results)


class MetaAsCuda(Device):
    """Hands batches over as CUDA does, on a device that every machine has."""

    hand_over = CudaDevice.hand_over

    def __init__(self):
        super().__init__(torch.device("meta"))
        self.suits_threads = True


class Plain:
    def __init__(self, content):
        self.content = content
        self.on_host = torch.ones(1)


class Slotted:
    __slots__ = ("content",)

    def __init__(self, content):
        self.content = content


def in_object_array(content):
    array = np.empty(1, object)
    array[0] = content
    return array


HOLDERS = {
    "object": Plain,
    "slots": Slotted,
    "deque": lambda content: deque([content]),
    "set": lambda content: {Plain(content)},
    "closure": lambda content: lambda: content,
    "partial": lambda content: partial(print, content),
    "iterator": lambda content: iter([content]),
    "array": in_object_array,
}


@pytest.mark.parametrize("holder", HOLDERS)
def test_every_tensor_of_a_batch_is_recorded_on_the_consumers_stream(stream, monkeypatch, holder):
    made = []
    recorded = []
    monkeypatch.setattr(torch.cuda, "current_stream", lambda device: threading.current_thread())
    monkeypatch.setattr(torch.Tensor, "record_stream", lambda tensor, on: recorded.append((tensor, on)))

    def hook(batch):
        doubled = 2 * batch["actions"]
        made.extend([doubled, batch["rgb_obs"]["rgb_static"]])  # the picture leaves by another way
        return HOLDERS[holder](doubled)

    loader = WindowLoader(stream, 64, threads=2, on_batch=hook)
    loader._device = MetaAsCuda()
    assert len(list(loader)) == len(made) / 2 > 1
    assert {id(tensor) for tensor in made} <= {id(tensor) for tensor, _ in recorded}
    assert {(tensor.device.type, on) for tensor, on in recorded} == {("meta", threading.main_thread())}


def test_a_device_other_than_cuda_is_used_from_the_loops_thread_alone(stream, monkeypatch):
    threads = set()
    move = torch.Tensor.to

    def watched_move(tensor, *arguments, **keywords):
        moved = move(tensor, *arguments, **keywords)
        if moved.is_meta:
            threads.add(threading.current_thread())
        return moved

    def hook(batch):
        threads.add(threading.current_thread())
        return Plain(batch)

    monkeypatch.setattr(torch.Tensor, "to", watched_move)
    loader = WindowLoader(stream.dataset, 16, 3, "meta", decoded_bytes="100kB", on_batch=hook)
    assert all(result.content["rgb_obs"]["rgb_static"].is_meta for result in loader)
    assert threads == {threading.main_thread()}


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
