"""Batches into single windows and back, for torch's DataLoader."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.utils.data import default_collate, get_worker_info
from torch.utils.data._utils.collate import default_collate_fn_map

from playshards.pipeline.batching.shared_batches import SharedBatch, shared_tensor
from playshards.pipeline.buffers import stacked_strides

_SMALLEST_SHARED_BYTES = 1 << 20
_SCALARS = ("idx", "window_size", "is_repeat", "use_for_aux_lang_loss")


class _Window(dict[str, Any]):
    """A dict that torch's default collation hands to us.

    If its split names no scenes, its scene is "" in a batch beside windows that have one.
    """

    def __missing__(self, key: str) -> str:
        if key != "scene":
            raise KeyError(key)
        return ""

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)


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
    return [_Window(zip(batch, values)) for values in zip(*columns)]


def collate(windows: Sequence[Any]) -> Any:
    """A `collate_fn` that gives the same values as torch's default, but faster in DataLoader workers.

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
        return _batch({name: collate([window[name] for window in windows]) for name in windows[0]})
    if not _is_worth_sharing(windows):
        return default_collate(list(windows))
    if (odd := _odd_one(windows)) is not None:
        raise ValueError(f"windows of {tuple(first.shape)} and {tuple(odd.shape)} cannot share a batch")
    return _stacked(windows, stacked_strides(first))


def _collate_by_default(windows: Sequence[Mapping[str, Any]], **_: Any) -> dict[str, Any]:
    """Just what torch's default gives, contiguous tensors and errors included, but in reused memory."""
    windows = _with_scenes_alike(windows)
    batch: dict[str, Any] = {}
    for name, first in windows[0].items():
        values = [window[name] for window in windows]
        if type(first) is dict:
            batch[name] = _collate_by_default(values)
        elif _is_worth_sharing(values) and _odd_one(values) is None:
            batch[name] = _stacked(values, torch.empty(len(values), *first.shape, device="meta").stride())
        else:
            batch[name] = default_collate(values)
    return _batch(batch)


# This table is torch's documented way to extend its default collation.
default_collate_fn_map[_Window] = _collate_by_default


def _with_scenes_alike(windows: Sequence[Mapping[str, Any]]) -> list[Mapping[str, Any]]:
    """If any window has a scene, all have."""
    if any("scene" in window for window in windows):
        return [{"scene": "", **window} for window in windows]
    return [dict(window) for window in windows]


def _batch(values: dict[str, Any]) -> dict[str, Any]:
    if get_worker_info():
        return SharedBatch(values)
    return values


def _is_worth_sharing(values: Sequence[Any]) -> bool:
    """Whether these are large, plain tensors that a worker will send."""
    first = values[0]
    if not get_worker_info() or any(type(value) is not torch.Tensor for value in values):
        return False
    is_plain = first.is_cpu and first.layout == torch.strided and not first.requires_grad
    return is_plain and len(values) * first.numel() * first.element_size() >= _SMALLEST_SHARED_BYTES


def _odd_one(tensors: Sequence[torch.Tensor]) -> torch.Tensor | None:
    """A tensor whose dtype or shape is not the first one's."""
    kind = (tensors[0].dtype, tensors[0].shape)
    return next((tensor for tensor in tensors if (tensor.dtype, tensor.shape) != kind), None)


def _stacked(tensors: Sequence[torch.Tensor], strides: Sequence[int]) -> torch.Tensor:
    batch = shared_tensor(tensors[0].dtype, (len(tensors), *tensors[0].shape), strides)
    if batch is None:
        return default_collate(list(tensors))
    for row, tensor in zip(batch, tensors):
        row.copy_(tensor)
    return batch
