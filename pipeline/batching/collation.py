"""Batches into single windows and back, for torch's DataLoader.

Default collation takes fresh shared memory for every batch, and the page faults cost several times what
decoding does. With `collate`, each worker keeps its blocks. A block's first bytes count how often it was sent
and, written only by the receiver, how often it was released. It is reused when the counts agree and nothing
in the worker refers to it either, so what a user holds is never overwritten.
"""

import os
from collections.abc import Mapping, Sequence
from functools import partial
from multiprocessing.reduction import ForkingPickler
from typing import Any

import numpy as np
import torch
from torch.utils.data import default_collate, get_worker_info
from torch.utils.data._utils.collate import default_collate_fn_map

from playshards.pipeline.buffers import stacked_strides, watched

_SENT = 0  # the places of a block's two counts
_RELEASED = 1
_HEADER_BYTES = 64
_SMALLEST_SHARED_BYTES = 1 << 20
_MOST_BLOCKS = 32  # a user who keeps more batches than this gets fresh memory for the rest
_SCALARS = ("idx", "window_size", "is_repeat", "use_for_aux_lang_loss")


class _WithoutScene(dict[str, Any]):
    """A window of a split that names no scenes. In a batch beside windows that have one, its scene is ""."""

    def __missing__(self, key: str) -> str:
        if key != "scene":
            raise KeyError(key)
        return ""

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)


def _with_scenes_alike(windows: Sequence[Mapping[str, Any]]) -> list[Mapping[str, Any]]:
    """If any window has a scene, all have."""
    if any("scene" in window for window in windows):
        return [{"scene": "", **window} for window in windows]
    return [dict(window) for window in windows]


# Default collation goes by the first window's keys. This table is torch's documented way to extend it.
default_collate_fn_map[_WithoutScene] = lambda windows, **_: default_collate(_with_scenes_alike(windows))


def separated(batch: Mapping[str, Any]) -> list[dict[str, Any]]:
    """A batch's windows, as views. One value per window becomes a Python scalar, as CALVIN's `idx` is."""
    count = len(batch["idx"])

    def column(value: Any, scalars: bool) -> Sequence[Any]:
        if isinstance(value, dict):
            columns = {name: column(item, False) for name, item in value.items()}
            return [{name: values[number] for name, values in columns.items()} for number in range(count)]
        if isinstance(value, list):
            return value
        if scalars:
            return value.tolist()
        return value.unbind()

    columns = [column(value, name in _SCALARS) for name, value in batch.items()]
    kind = dict if "scene" in batch else _WithoutScene
    return [kind(zip(batch, values)) for values in zip(*columns)]


def collate(windows: Sequence[Any]) -> Any:
    """A `collate_fn` that gives the same batches as torch's default, but faster in DataLoader workers.

    Args:
        windows: Windows of a dataset or a stream.

    Returns:
        Their batch: tensors gain a first axis, and strs become lists. Images stay channels-last in memory.
        If only some windows have a scene, that of the others is "".

    Raises:
        ValueError: The windows differ in their other keys, or in the shape of a large tensor.

    Example:
        >>> DataLoader(stream, batch_size=32, num_workers=2, collate_fn=collate)
    """
    first = windows[0]
    if isinstance(first, Mapping):
        windows = _with_scenes_alike(windows)
        for window in windows:
            if differing := window.keys() ^ windows[0].keys():
                raise ValueError(
                    f"only some windows have {sorted(map(str, differing))}, so they cannot share a batch. "
                    "Give the datasets the same key, obs_space and offsets, or use a Mixture"
                )
        return {name: collate([window[name] for window in windows]) for name in windows[0]}
    if not isinstance(first, torch.Tensor) or not get_worker_info():
        return default_collate(list(windows))
    size = len(windows) * first.numel() * first.element_size()
    block = _free_block(size) if size >= _SMALLEST_SHARED_BYTES else None
    if block is None:
        return default_collate(list(windows))
    batch = block.lease((first.dtype, (len(windows), *first.shape), stacked_strides(first)))
    for row, window in zip(batch, windows):
        if (window.dtype, window.shape) != (first.dtype, first.shape):
            raise ValueError(
                f"windows of {tuple(first.shape)} and {tuple(window.shape)} cannot share a batch"
            )
        row.copy_(window)
    return batch


def _tensor(
    memory: np.ndarray, dtype: torch.dtype, shape: Sequence[int], strides: Sequence[int]
) -> torch.Tensor:
    return torch.from_numpy(memory[_HEADER_BYTES:]).view(dtype).as_strided(shape, strides)


class _Block:
    """Shared memory that a worker fills with one tensor of a batch, again and again."""

    def __init__(self, size: int) -> None:
        self.size = size
        self.in_use = False
        self.memory = torch.zeros(_HEADER_BYTES + size, dtype=torch.uint8).share_memory_()
        self.counts = self.memory.numpy()

    def lease(self, layout: tuple[Any, ...]) -> "_SharedBatch":
        self.in_use = True
        memory = watched(self.counts, partial(setattr, self, "in_use", False))
        batch = _tensor(memory, *layout).as_subclass(_SharedBatch)
        batch.block = self
        return batch


class _SharedBatch(torch.Tensor):
    """Arrives as a plain tensor. Anything computed from it is plain too, and is sent the usual way."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]  # noqa: SLF001
    block: _Block


_blocks: list[_Block] = []
# What a release adds to a block's count. A fork sets it to 0 for the batches that it inherits.
_release_step = [np.ones(1, np.uint8)]


def _disown_inherited() -> None:
    """A forked worker inherits the batches that its parent holds, and must not count them as released."""
    _blocks.clear()
    _release_step[0][:] = 0
    _release_step[0] = np.ones(1, np.uint8)


def _free_block(size: int) -> _Block | None:
    for block in _blocks:
        if block.size == size and not block.in_use and block.counts[_SENT] == block.counts[_RELEASED]:
            return block
    if len(_blocks) == _MOST_BLOCKS:
        return None
    _blocks.append(_Block(size))
    return _blocks[-1]


def _send(batch: _SharedBatch) -> tuple[Any, ...]:
    batch.block.counts[_SENT : _SENT + 1] += 1
    return _receive, (batch.block.memory, batch.dtype, tuple(batch.shape), batch.stride())


def _receive(memory: torch.Tensor, *layout: Any) -> torch.Tensor:
    counts = memory.numpy()
    released = counts[_RELEASED : _RELEASED + 1]
    return _tensor(watched(counts, partial(np.add, released, _release_step[0], out=released)), *layout)


ForkingPickler.register(_SharedBatch, _send)
os.register_at_fork(after_in_child=_disown_inherited)
