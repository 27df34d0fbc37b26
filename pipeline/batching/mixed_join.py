"""The parts' batches, joined into one batch of a mixture's layout."""

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
import torch

from playshards.pipeline.batching.assembly import Batch
from playshards.pipeline.batching.mixed_layout import CAMERA_GROUPS, Leaf, MixedLayout, Path, leaves
from playshards.pipeline.devices import Workspace

Places = Mapping[int, np.ndarray]  # by part, where its samples lie in the batch


def joined(
    layout: MixedLayout,
    sources: np.ndarray,
    batches: Mapping[int, Batch],
    workspace: Workspace,
    without: Collection[Path],
) -> Batch:
    """Sample n is the next one of `batches[sources[n]]`. The caller adds the cameras in `without`."""
    pieces: dict[Path, dict[int, Any]] = {path: {} for path in layout.leaves}
    for part, batch in batches.items():
        for path, value in leaves(batch, layout.renamed[part]):
            pieces[path][part] = value
    places = {part: np.flatnonzero(sources == part) for part in batches}
    # Where each sample lies when the parts' are laid end to end.
    order = np.argsort(np.concatenate(list(places.values())))
    index = workspace.device.move(torch.from_numpy(order))

    mixed: Batch = {group: {} for group in layout.groups}
    masks: Batch = {}
    for path, leaf in layout.leaves.items():
        if leaf is None:
            _put(mixed, path, _texts(pieces[path], places, order))
            continue
        if path in without:
            _put(mixed, path, [])  # which keeps the camera's place in the order of the keys
        elif path[0] in CAMERA_GROUPS:
            _put(mixed, path, _images(leaf, pieces[path], places, len(sources), workspace))
        else:
            stacked = _end_to_end(leaf, pieces[path], places, workspace)
            _put(mixed, path, stacked.index_select(0, index.to(stacked.device)))
        if leaf.mask is not None:
            _put(masks, path, workspace.device.move(torch.from_numpy(leaf.mask[sources])))
    mixed["source"] = [layout.names[part] for part in sources.tolist()]
    mixed["field_mask"] = masks
    return mixed


def _put(batch: Batch, path: Path, value: Any) -> None:
    if len(path) == 2:
        batch = batch.setdefault(path[0], {})
    batch[path[-1]] = value


def _texts(values: Mapping[int, list[str]], places: Places, order: np.ndarray) -> list[str]:
    texts = []
    for part, own in places.items():
        texts += values.get(part, [""] * len(own))
    return [texts[number] for number in order.tolist()]


def _end_to_end(
    leaf: Leaf, values: Mapping[int, torch.Tensor], places: Places, workspace: Workspace
) -> torch.Tensor:
    """The parts' values, one part after another, each in the leaf's columns and dtype."""
    widened = []
    for part, own in places.items():
        value = values.get(part)
        shape = (len(own), *leaf.shape)
        if value is None or not value.numel():
            widened.append(workspace.device.move(torch.zeros(shape, dtype=leaf.dtype)))
        elif value.shape == shape and value.dtype == leaf.dtype and part not in leaf.columns:
            widened.append(value)
        else:
            wide = value.new_zeros(shape, dtype=leaf.dtype)
            wide[..., leaf.columns.get(part, slice(value.shape[-1]))] = value.to(leaf.dtype)
            widened.append(wide)
    return torch.cat(widened)


def _images(
    leaf: Leaf, values: Mapping[int, torch.Tensor], places: Places, count: int, workspace: Workspace
) -> torch.Tensor:
    shape = (count, *leaf.shape)
    if workspace.device.is_cpu:
        window_bytes = leaf.strides[0] * torch.empty(0, dtype=leaf.dtype).element_size()
        memory = torch.from_numpy(workspace.allocate((count, window_bytes), np.uint8))
        out = memory.view(leaf.dtype).as_strided(shape, leaf.strides)
    else:
        out = torch.empty_strided(shape, leaf.strides, dtype=leaf.dtype, device=workspace.device.device)
    # Window by window these are block copies, where an index would go by element.
    for part, own in places.items():
        for number, place in enumerate(own.tolist()):
            if part in values:
                out[place] = values[part][number]
            else:
                out[place] = 0
    return out
