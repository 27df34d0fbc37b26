"""Batches from the parts of a mixture, joined into one."""

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
import torch

from playshards.pipeline.batching.assembly import Batch
from playshards.pipeline.batching.mixed_layout import CAMERA_GROUPS, Leaf, MixedLayout, Path, leaves
from playshards.pipeline.batching.workbench import Workbench


def joined(
    layout: MixedLayout,
    sources: np.ndarray,
    batches: Mapping[int, Batch],
    bench: Workbench,
    without: Collection[Path] = (),
) -> Batch:
    """Sample n is the next one of `batches[sources[n]]`. The caller adds the cameras in `without`."""
    pieces: dict[Path, dict[int, Any]] = {path: {} for path in layout.leaves}
    for part, batch in batches.items():
        for path, value in leaves(batch, layout.renamed[part]):
            pieces[path][part] = value
    places = {part: np.flatnonzero(sources == part) for part in sorted(batches)}
    back = np.argsort(np.concatenate(list(places.values())))
    index = bench.device.move(torch.from_numpy(back))

    mixed: Batch = {group: {} for group in layout.groups}
    masks: Batch = {}
    for path, leaf in layout.leaves.items():
        values = pieces[path]
        if leaf is None:
            texts = [text for part, own in places.items() for text in values.get(part, [""] * len(own))]
            _put(mixed, path, [texts[n] for n in back.tolist()])
            continue
        if path[0] in CAMERA_GROUPS:
            # A list keeps a camera's place in the order of the keys.
            images: Any = [] if path in without else _images(leaf, values, places, len(sources), bench)
            _put(mixed, path, images)
        else:
            stacked = torch.cat([_widened(leaf, values.get(p), len(own), bench) for p, own in places.items()])
            _put(mixed, path, stacked.index_select(0, index.to(stacked.device)))
        if leaf.mask is not None:
            _put(masks, path, bench.device.move(torch.from_numpy(leaf.mask[sources])))
    return {**mixed, "source": [layout.names[part] for part in sources.tolist()], "field_mask": masks}


def _put(batch: Batch, path: Path, value: Any) -> None:
    (batch.setdefault(path[0], {}) if len(path) == 2 else batch)[path[-1]] = value


def _widened(leaf: Leaf, value: torch.Tensor | None, count: int, bench: Workbench) -> torch.Tensor:
    if value is None or not value.numel():
        return bench.device.move(torch.zeros((count, *leaf.shape), dtype=leaf.dtype))
    if value.shape[1:] == leaf.shape and value.dtype == leaf.dtype:
        return value
    wide = value.new_zeros((count, *leaf.shape), dtype=leaf.dtype)
    wide[..., : value.shape[-1]] = value
    return wide


def _images(
    leaf: Leaf,
    values: Mapping[int, torch.Tensor],
    places: Mapping[int, np.ndarray],
    count: int,
    bench: Workbench,
) -> torch.Tensor:
    if bench.device.is_cpu:
        size = leaf.strides[0] * torch.empty(0, dtype=leaf.dtype).element_size()
        memory = torch.from_numpy(bench.allocate((count, size), np.uint8))
        out = memory.view(leaf.dtype).as_strided((count, *leaf.shape), leaf.strides)
    else:
        out = torch.empty_strided(
            (count, *leaf.shape), leaf.strides, dtype=leaf.dtype, device=bench.device.device
        )
    for part, own in places.items():
        for number, place in enumerate(own.tolist()):
            out[place] = values[part][number] if part in values else 0
    return out
