"""Shared memory that a DataLoader's worker fills with batches again and again.

torch takes fresh shared memory for every batch, and its page faults cost several times what decoding does.
Here each worker keeps its blocks. A block's first bytes count how often it was sent and, written only by the
receiver, how often it was released. It is reused when the counts agree and nothing in the worker refers to it
either, so what a user holds is never overwritten.
"""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from multiprocessing.reduction import ForkingPickler
from typing import Any

import numpy as np
import torch

from playshards.pipeline.buffers import watched

_SENT = 0  # the places of a block's two counts
_RELEASED = 1
_HEADER_BYTES = 64
_MOST_BLOCKS = 32  # a user who keeps more batches than this gets fresh memory for the rest


class SharedBatch(dict[str, Any]):
    """A worker's batch. It arrives as a plain dict, whose tensors from `shared_tensor` were not copied.

    Such a tensor that is sent in any other container arrives whole too, as a copy.
    """


def shared_tensor(dtype: torch.dtype, shape: Sequence[int], strides: Sequence[int]) -> torch.Tensor | None:
    """A dense, uninitialised tensor in one of this worker's blocks, or None if all are taken."""
    size = torch.Size(shape).numel() * torch.empty(0, dtype=dtype).element_size()
    block = next((block for block in _blocks.values() if block.size == size and block.is_free()), None)
    if block is None:
        if len(_blocks) == _MOST_BLOCKS:
            return None
        block = _Block(size)
        _blocks[block.address] = block
    block.in_use = True
    return _tensor(watched(block.bytes, partial(setattr, block, "in_use", False)), dtype, shape, strides)


class _Block:
    """Its `address` is that of the tensor in it, which begins after the counts."""

    def __init__(self, size: int) -> None:
        self.size = size
        self.in_use = False
        self.memory = torch.zeros(_HEADER_BYTES + size, dtype=torch.uint8).share_memory_()
        self.bytes = self.memory.numpy()
        self.address = self.memory.data_ptr() + _HEADER_BYTES

    def is_free(self) -> bool:
        return not self.in_use and self.bytes[_SENT] == self.bytes[_RELEASED]


@dataclass
class _Sending:
    """What is pickled in place of a tensor in a block."""

    block: _Block
    tensor: torch.Tensor

    def __reduce__(self) -> tuple[Any, ...]:
        self.block.bytes[_SENT : _SENT + 1] += 1
        tensor = self.tensor
        return _receive, (self.block.memory, tensor.dtype, tuple(tensor.shape), tensor.stride())


_blocks: dict[int, _Block] = {}  # by their addresses
# What a release adds to a block's count. A fork sets it to 0 for the batches that it inherits.
_release_step = [np.ones(1, np.uint8)]


def _send(batch: SharedBatch) -> tuple[Any, ...]:
    items = dict(batch)
    for name, value in batch.items():
        is_plain = type(value) is torch.Tensor and value.layout == torch.strided and not value.requires_grad
        if is_plain and value.data_ptr() in _blocks:
            items[name] = _Sending(_blocks[value.data_ptr()], value)
    return dict, (items,)


def _receive(memory: torch.Tensor, *layout: Any) -> torch.Tensor:
    block = memory.numpy()
    released = block[_RELEASED : _RELEASED + 1]
    return _tensor(watched(block, partial(np.add, released, _release_step[0], out=released)), *layout)


def _tensor(
    block: np.ndarray, dtype: torch.dtype, shape: Sequence[int], strides: Sequence[int]
) -> torch.Tensor:
    return torch.from_numpy(block[_HEADER_BYTES:]).view(dtype).as_strided(shape, strides)


def _disown_inherited() -> None:
    """A forked worker inherits the batches that its parent holds, and must not count them as released."""
    _blocks.clear()
    _release_step[0][:] = 0
    _release_step[0] = np.ones(1, np.uint8)


ForkingPickler.register(SharedBatch, _send)
os.register_at_fork(after_in_child=_disown_inherited)
