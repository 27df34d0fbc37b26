"""Moving a batch to the device it is wanted on, beside the training step."""

import copy
import gc
from collections import deque
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from contextlib import contextmanager
from dataclasses import dataclass, fields, is_dataclass
from types import FrameType, FunctionType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import torch

from playshards.pipeline.buffers import BufferPool
from playshards.pipeline.threads import NO_THREADS, ThreadPool

_SPARE_STAGING = 8


def with_tensors(value: Any, change: Callable[[torch.Tensor], Any]) -> Any:
    """The value with each tensor in its containers and records changed. Dicts are changed in place."""
    if isinstance(value, torch.Tensor):
        return change(value)
    if isinstance(value, Mapping):
        changed = {name: with_tensors(item, change) for name, item in value.items()}
        if not isinstance(value, MutableMapping):
            return changed
        for name, item in changed.items():
            value[name] = item
        return value
    if isinstance(value, list | tuple | deque):
        items = [with_tensors(item, change) for item in value]
        if isinstance(value, deque):
            return deque(items, value.maxlen)
        if hasattr(value, "_fields"):  # a named tuple
            return type(value)(*items)
        return type(value)(items)
    if isinstance(value, SimpleNamespace):
        return _with_attributes(value, list(vars(value)), change)
    if is_dataclass(value) and not isinstance(value, type):
        return _with_attributes(value, [field.name for field in fields(value)], change)
    return value


def _with_attributes(record: Any, names: list[str], change: Callable[[torch.Tensor], Any]) -> Any:
    record = copy.copy(record)
    for name in names:
        object.__setattr__(record, name, with_tensors(getattr(record, name), change))  # it may be frozen
    return record


def tensors_in(value: Any) -> Iterator[torch.Tensor]:
    """Every tensor that a value keeps alive, in objects of any kind, but not through classes or modules."""
    seen = set()
    waiting = [value]
    while waiting:
        item = waiting.pop()
        if id(item) in seen or isinstance(item, str | type | ModuleType | FrameType):
            continue
        seen.add(id(item))
        if isinstance(item, torch.Tensor):
            yield item
        elif isinstance(item, FunctionType):  # without its globals, which lead to the whole program
            waiting += [item.__closure__, item.__defaults__, item.__kwdefaults__]
        elif isinstance(item, np.ndarray) and item.dtype == object:
            waiting += item.ravel().tolist()
        else:
            waiting += gc.get_referents(item)


class Device:
    """A device that tensors reach by a plain, finished copy, or by none if it is the CPU.

    Attributes:
        suits_threads: Whether a loader's threads may use it. torch crashes if two threads use MPS.
    """

    pinned = False

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.is_cpu = device.type == "cpu"
        self.suits_threads = device.type in ("cpu", "cuda")
        self.staging = BufferPool(None, _SPARE_STAGING, pinned=self.pinned)

    def move(self, tensor: torch.Tensor) -> torch.Tensor:
        if self.is_cpu or (self.device.type == "mps" and tensor.dtype in (torch.float64, torch.complex128)):
            return tensor  # MPS has no such types, and rounding would alter the values
        return tensor.to(self.device, non_blocking=self.pinned)

    def empty(self, size: int) -> torch.Tensor:
        """Uninitialised bytes on the device, which any thread may write to, whatever the caller's mode."""
        with torch.inference_mode(False):
            if self.is_cpu:
                return torch.from_numpy(np.empty(size, np.uint8))  # NumPy asks for huge pages; torch does not
            with self.preparing():
                return torch.empty(size, dtype=torch.uint8, device=self.device)

    def free_bytes(self) -> float:
        """How much more the device can hold, if it has memory of its own and says so."""
        return float("inf")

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
        if device.index is None:
            device = torch.device("cuda", torch.cuda.current_device())
        super().__init__(device)
        self._stream = torch.cuda.Stream(self.device)

    def __reduce__(self) -> tuple[Any, ...]:
        return CudaDevice, (self.device,)  # a stream cannot be pickled

    def free_bytes(self) -> float:
        unused = torch.cuda.memory_reserved(self.device) - torch.cuda.memory_allocated(self.device)
        return torch.cuda.mem_get_info(self.device)[0] + unused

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
        # Otherwise our stream could reuse the memory while the consumer's kernels still read it.
        consumers_stream = torch.cuda.current_stream(self.device)
        for tensor in tensors_in(batch):
            if tensor.device == self.device:
                tensor.record_stream(consumers_stream)


HOST = Device(torch.device("cpu"))


def open_device(device: str | int | torch.device | None) -> Device:
    target = torch.device("cpu" if device is None else device)
    if target.type == "cuda":
        return CudaDevice(target)
    return Device(target)


@dataclass(frozen=True)
class Workspace:
    """The memory, threads and device that a batch is made with. The default is plain and serial."""

    allocate: Callable[[tuple[int, ...], Any], np.ndarray] = np.empty
    threads: ThreadPool = NO_THREADS
    device: Device = HOST


PLAIN = Workspace()
