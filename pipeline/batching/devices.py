"""Moving a batch to the device it is wanted on, beside the training step."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch


class Device:
    """A device that tensors reach by a plain, finished copy, or by none if it is the CPU."""

    pinned = False

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.is_cpu = device.type == "cpu"

    def move(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor if self.is_cpu else tensor.to(self.device, non_blocking=self.pinned)

    @contextmanager
    def preparing(self) -> Iterator[None]:
        """Surrounds the making of one batch. When it ends, no copy from host memory is in flight."""
        yield

    def hand_over(self, batch: Mapping[str, Any]) -> None:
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

    def hand_over(self, batch: Mapping[str, Any]) -> None:
        for value in batch.values():
            if isinstance(value, Mapping):
                self.hand_over(value)
            elif isinstance(value, torch.Tensor):
                # Otherwise our stream could reuse the memory while the consumer's kernels still read it.
                value.record_stream(torch.cuda.current_stream(self.device))


def open_device(device: str | int | torch.device | None) -> Device:
    target = torch.device("cpu" if device is None else device)
    return CudaDevice(target) if target.type == "cuda" else Device(target)
