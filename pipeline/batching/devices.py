"""Moving a batch to the device it is wanted on, beside the training step."""

from collections.abc import Callable, Iterator, MutableMapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from playshards.pipeline.batching.buffers import BufferPool

_SPARE_STAGING = 8


def with_tensors(value: Any, change: Callable[[torch.Tensor], Any]) -> Any:
    """The value with each tensor in its dicts, lists and tuples changed. Dicts are changed in place."""
    if isinstance(value, torch.Tensor):
        return change(value)
    if isinstance(value, MutableMapping):
        value.update({name: with_tensors(item, change) for name, item in value.items()})
    elif type(value) in (list, tuple):
        return type(value)(with_tensors(item, change) for item in value)
    return value


class Device:
    """A device that tensors reach by a plain, finished copy, or by none if it is the CPU."""

    pinned = False

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.is_cpu = device.type == "cpu"
        self.staging = BufferPool(None, _SPARE_STAGING, pinned=self.pinned)

    def move(self, tensor: torch.Tensor) -> torch.Tensor:
        if self.is_cpu or (self.device.type == "mps" and tensor.dtype in (torch.float64, torch.complex128)):
            return tensor  # MPS has no such types, and rounding would alter the values
        return tensor.to(self.device, non_blocking=self.pinned)

    def empty(self, size: int) -> torch.Tensor:
        """Uninitialised bytes on the device."""
        if self.is_cpu:
            return torch.from_numpy(np.empty(size, np.uint8))  # NumPy asks for huge pages; torch does not
        with self.preparing():
            return torch.empty(size, dtype=torch.uint8, device=self.device)

    def copy(self, staged: np.ndarray, target: torch.Tensor) -> None:
        """Copy into memory from `empty`, and wait until it is there."""
        if self.is_cpu:
            target.numpy()[:] = staged
            return
        with self.preparing():
            target.copy_(torch.from_numpy(staged), non_blocking=self.pinned)

    @contextmanager
    def preparing(self) -> Iterator[None]:
        """Surrounds the making of one batch. When it ends, no copy from host memory is in flight."""
        yield

    def hand_over(self, batch: Any) -> None:
        """Called by the consumer's thread before it uses a batch."""


class CudaDevice(Device):
    """Copies and transforms on its own stream, which a loader thread waits for, not the training loop."""

    pinned = True

    def __init__(self, device: torch.device) -> None:
        if not torch.cuda.is_available():
            raise ValueError(f"device={str(device)!r} was asked for, but torch finds no CUDA device")
        # Threads do not inherit the current device, so it is fixed here.
        super().__init__(
            torch.device("cuda", torch.cuda.current_device() if device.index is None else device.index)
        )
        self._stream = torch.cuda.Stream(self.device)

    @contextmanager
    def preparing(self) -> Iterator[None]:
        with torch.cuda.device(self.device), torch.cuda.stream(self._stream):
            try:
                yield
            finally:
                done = torch.cuda.Event(blocking=True)
                done.record(self._stream)
                done.synchronize()

    def hand_over(self, batch: Any) -> None:
        def record(tensor: torch.Tensor) -> torch.Tensor:
            # Otherwise our stream could reuse the memory while the consumer's kernels still read it.
            tensor.record_stream(torch.cuda.current_stream(self.device))
            return tensor

        with_tensors(batch, record)


HOST = Device(torch.device("cpu"))


def open_device(device: str | int | torch.device | None) -> Device:
    target = torch.device("cpu" if device is None else device)
    return CudaDevice(target) if target.type == "cuda" else Device(target)
