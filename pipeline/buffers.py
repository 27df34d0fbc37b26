"""Batch memory that is reused once nothing refers to it.

Fresh memory costs a page fault per page, more than decoding into it. A lease is one NumPy array over a
pooled block. Every view, tensor and storage made from it keeps that array alive, so the block comes
back exactly when the last of them is gone, and whatever a user still holds is never overwritten.
"""

import math
from collections import defaultdict, deque
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import DTypeLike

SPARE_GROUPS = 32  # blocks kept for single windows, which a DataLoader holds until it has a batch of them


class _Lease:
    __slots__ = ("__array_interface__", "__del__", "_block")

    def __init__(self, block: np.ndarray, when_released: Callable[[], object]) -> None:
        self.__array_interface__ = block.__array_interface__
        self._block = block
        self.__del__ = when_released


def watched(block: np.ndarray, when_released: Callable[[], object]) -> np.ndarray:
    """The block as a lease. `when_released` must be a built-in, or a `partial` of one.

    Python delivers Ctrl-C to whatever Python code runs next, and discards it if that is a finalizer.
    """
    return np.asarray(_Lease(block, when_released))


def stacked_strides(item: torch.Tensor) -> tuple[int, ...]:
    """Strides for a stack of such items in their own memory order, so that copying one in is a plain copy."""
    return (item.numel(), *torch.empty_like(item, device="meta").stride())


class BufferPool:
    """Keeps up to `spare` free blocks of each size. Without a `batch_size`, the sizes double.

    A pickled copy begins empty.
    """

    def __init__(self, batch_size: int | None, spare: int, pinned: bool = False) -> None:
        self._batch_size = batch_size
        self._spare = spare
        self._pinned = pinned
        self._free: dict[int, deque[np.ndarray]] = defaultdict(partial(deque, maxlen=spare))

    def __reduce__(self) -> tuple[Any, ...]:
        return BufferPool, (self._batch_size, self._spare, self._pinned)

    def lease(self, shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
        """An uninitialised array whose first axis is the batch. A short last batch uses a full block."""
        window_bytes = math.prod(shape[1:]) * np.dtype(dtype).itemsize
        next_power_of_two = 1 << int(shape[0] - 1).bit_length()
        capacity = max(shape[0], self._batch_size or next_power_of_two) * window_bytes
        free = self._free[capacity]
        try:
            block = free.pop()
        except IndexError:
            block = self._allocate(capacity)
        lease = watched(block, partial(free.append, block))
        return lease[: shape[0] * window_bytes].view(dtype).reshape(shape)

    def _allocate(self, size: int) -> np.ndarray:
        if self._pinned:
            return torch.empty(size, dtype=torch.uint8, pin_memory=True).numpy()
        return np.empty(size, np.uint8)  # NumPy asks for huge pages; torch does not
