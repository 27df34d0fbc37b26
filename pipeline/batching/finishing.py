"""The last steps of a batch: cutting it from a larger one, the user's hook, and NumPy arrays."""

import threading
from collections.abc import Callable
from typing import Any

import torch

from playshards.pipeline.batching.assembly import Batch
from playshards.pipeline.batching.devices import Device, with_tensors

Hook = Callable[[Batch], Any]


def sliced(batch: Batch, windows: slice) -> Batch:
    """Some of a batch's windows, as views."""
    return {name: sliced(v, windows) if isinstance(v, dict) else v[windows] for name, v in batch.items()}


def in_batches(group: Batch, size: int) -> list[Batch]:
    """Views of `size` windows each. Every torch call may hand the GIL over, so each tensor takes only one."""
    firsts = range(0, len(group["idx"]), size)

    def parts(value: Any) -> Any:
        if isinstance(value, dict):
            columns = {name: parts(item) for name, item in value.items()}
            return [{name: column[n] for name, column in columns.items()} for n in range(len(firsts))]
        return [value[n : n + size] for n in firsts] if isinstance(value, list) else value.unsafe_split(size)

    return parts(group)


class Finishing:
    """For one pass."""

    def __init__(self, on_batch: Hook | None, numpy: bool, device: Device) -> None:
        self._on_batch, self._numpy = on_batch, numpy
        self._convert = _array if numpy else device.move
        self._one_at_a_time = threading.Lock()  # tokenizers, for one, fail when two threads call them

    def __call__(self, batch: Batch) -> Any:
        if self._numpy:
            batch = with_tensors(batch, _array)
        if self._on_batch is None:
            return batch
        with self._one_at_a_time:
            result = self._on_batch(batch)
        if result is None:
            raise TypeError("on_batch returned None: it must return the batch")
        return with_tensors(result, self._convert)


def _array(tensor: torch.Tensor) -> Any:
    return tensor.detach().numpy()
