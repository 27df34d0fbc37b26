"""The one shape that batches of a mixture have, and the parts' batches joined into it."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any

import numpy as np
import torch

from playshards.pipeline.batching.assembly import Batch
from playshards.pipeline.buffers import stacked_strides
from playshards.pipeline.devices import Workspace
from playshards.shard_tools.errors import listed

Path = tuple[str, ...]

CAMERA_GROUPS = ("rgb_obs", "depth_obs")
_VECTORS = ("robot_obs", "actions", "lang", "state_info", "extra")


def leaves(batch: Mapping[str, Any], renamed: Mapping[str, str]) -> Iterator[tuple[Path, Any]]:
    for name, value in batch.items():
        if isinstance(value, Mapping):
            yield from (((name, renamed.get(field, field)), item) for field, item in value.items())
        else:
            yield (name,), value


@dataclass(frozen=True)
class Leaf:
    """One tensor of a sample. `mask` has a row per part, which says what of it the part has."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    mask: np.ndarray | None


class MixedLayout:
    """`samples` has a batch of one from each part. A leaf of `None` is a list of texts."""

    def __init__(
        self,
        samples: Mapping[str, Batch],
        rename: Mapping[str, Mapping[str, str]],
        width: int | None,
        cameras: Sequence[str] | None,
    ) -> None:
        self.names = list(samples)
        self.renamed = [dict(rename.get(name, {})) for name in samples]
        self.groups = list(dict.fromkeys(k for s in samples.values() for k in s if isinstance(s[k], Mapping)))
        found: dict[Path, dict[str, Any]] = {}
        for (part, sample), renamed in zip(samples.items(), self.renamed):
            _check_renaming(part, sample, renamed)
            for path, value in leaves(sample, renamed):
                found.setdefault(path, {})[part] = value[0]
        if unmasked := [repr(n) for n, s in samples.items() if "mask" in self.groups and "mask" not in s]:
            raise ValueError(
                f"some parts have offsets, and so a mask, but not {listed(unmasked)}: give those offsets={{}}"
            )
        self.leaves = {path: self._leaf(path, values) for path, values in found.items()}
        for path in (("robot_obs",), ("actions",)) if width else ():
            self._widen(path, found.get(path, {}), width or 0)
        if cameras is not None:
            self._fix_cameras(found, list(cameras))

    def _widen(self, path: Path, values: Mapping[str, torch.Tensor], width: int) -> None:
        for part, value in values.items():
            if value.shape[-1] > width:
                raise ValueError(
                    f"{path[0]} has {value.shape[-1]} columns in {part!r}, more than width={width}"
                )
        leaf = self.leaves.get(path)
        if leaf and leaf.mask is not None:
            mask = np.pad(leaf.mask, [(0, 0), (0, width - leaf.shape[-1])])
            self.leaves[path] = replace(leaf, shape=(*leaf.shape[:-1], width), mask=mask)

    def _fix_cameras(self, found: Mapping[Path, Mapping[str, Any]], cameras: list[str]) -> None:
        for path in found:
            if path[0] == "rgb_obs" and path[1] not in cameras:
                part = next(iter(found[path]))
                raise ValueError(
                    f"{part!r} has the camera {path[1]!r}, which is not in cameras={cameras}: give "
                    f"rename={{{part!r}: {{{path[1]!r}: ...}}}}, or leave it out of that part's obs_space"
                )
        filled = [name for name in cameras if ("rgb_obs", name) in found]
        if cameras and not filled:
            raise ValueError(f"cameras={cameras} needs a part with a camera, to know their shape")
        for name in cameras:
            for group in ("rgb_obs", "mask") if "mask" in self.groups else ("rgb_obs",):
                first = self.leaves[group, filled[0]]
                assert first
                empty = replace(first, mask=np.zeros(len(self.names), bool) if group == "rgb_obs" else None)
                self.leaves[group, name] = self.leaves.pop((group, name), empty)  # last, so in this order

    def _leaf(self, path: Path, values: dict[str, Any]) -> Leaf | None:
        if not torch.is_tensor(next(iter(values.values()))):
            return None
        values = {part: value for part, value in values.items() if value.numel()} or values
        widest = max(values.values(), key=torch.numel)
        is_vector = path[0] in _VECTORS and widest.ndim > (path[0] != "lang")
        for part, value in values.items():
            alike = value.ndim == widest.ndim and value.shape[:-1] == widest.shape[:-1]
            if not (alike if is_vector else value.shape == widest.shape) or not _mixes(value, widest, path):
                raise ValueError(_mismatch(path, part, value, values, widest))
        mask = np.array([name in values for name in self.names])
        if is_vector:
            widths = [[values[name].shape[-1] if name in values else 0] for name in self.names]
            mask = np.arange(widest.shape[-1]) < np.array(widths)
        dtype = reduce(torch.promote_types, (value.dtype for value in values.values()))
        masked = path[0] in (*_VECTORS, *CAMERA_GROUPS) and widest.numel()
        return Leaf(tuple(widest.shape), stacked_strides(widest), dtype, mask if masked else None)


def _mixes(value: torch.Tensor, other: torch.Tensor, path: Path) -> bool:
    """Whether one dtype holds both without altering a value or, for images, its meaning."""
    if path[0] in CAMERA_GROUPS:
        return value.dtype == other.dtype
    return value.is_floating_point() == other.is_floating_point()


def _mismatch(path: Path, part: str, value: Any, values: Mapping[str, Any], other: Any) -> str:
    other_part = next(name for name, candidate in values.items() if candidate is other)
    if value.shape[:1] != other.shape[:1]:
        remedy = "give the parts the same max_window_size and offsets"
    elif path[0] in CAMERA_GROUPS:
        remedy = "make them alike with transforms such as Resize, or keep them apart with rename="
    else:
        remedy = "keep them apart with rename="
    return (
        f"{'/'.join(path)} cannot be mixed: it is {value.dtype} {tuple(value.shape)} in {part!r} and "
        f"{other.dtype} {tuple(other.shape)} in {other_part!r}: {remedy}"
    )


def _check_renaming(part: str, sample: Batch, renamed: Mapping[str, str]) -> None:
    fields = list(dict.fromkeys(p[1] for p, _ in leaves(sample, {}) if len(p) == 2 and p[0] != "mask"))
    if unknown := [repr(name) for name in renamed if name not in fields]:
        raise ValueError(
            f"rename[{part!r}] has {listed(unknown)}, but that part's named fields are {listed(fields)}. "
            "States and actions need no renaming: every part gives them as robot_obs and actions"
        )
    paths = [path for path, _ in leaves(sample, renamed)]
    if clashes := ["/".join(path) for path in dict.fromkeys(paths) if paths.count(path) > 1]:
        raise ValueError(f"rename[{part!r}] gives two fields one name: {listed(clashes)}")


def joined(
    layout: MixedLayout,
    sources: np.ndarray,
    batches: Mapping[int, Batch],
    workspace: Workspace,
    without: Collection[Path] = (),
) -> Batch:
    """Sample n is the next one of `batches[sources[n]]`. The caller adds the cameras in `without`."""
    pieces: dict[Path, dict[int, Any]] = {path: {} for path in layout.leaves}
    for part, batch in batches.items():
        for path, value in leaves(batch, layout.renamed[part]):
            pieces[path][part] = value
    places = {part: np.flatnonzero(sources == part) for part in sorted(batches)}
    back = np.argsort(np.concatenate(list(places.values())))
    index = workspace.device.move(torch.from_numpy(back))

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
            images: Any = [] if path in without else _images(leaf, values, places, len(sources), workspace)
            _put(mixed, path, images)
        else:
            stacked = torch.cat(
                [_widened(leaf, values.get(p), len(own), workspace) for p, own in places.items()]
            )
            _put(mixed, path, stacked.index_select(0, index.to(stacked.device)))
        if leaf.mask is not None:
            _put(masks, path, workspace.device.move(torch.from_numpy(leaf.mask[sources])))
    return {**mixed, "source": [layout.names[part] for part in sources.tolist()], "field_mask": masks}


def _put(batch: Batch, path: Path, value: Any) -> None:
    (batch.setdefault(path[0], {}) if len(path) == 2 else batch)[path[-1]] = value


def _widened(leaf: Leaf, value: torch.Tensor | None, count: int, workspace: Workspace) -> torch.Tensor:
    if value is None or not value.numel():
        return workspace.device.move(torch.zeros((count, *leaf.shape), dtype=leaf.dtype))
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
    workspace: Workspace,
) -> torch.Tensor:
    if workspace.device.is_cpu:
        size = leaf.strides[0] * torch.empty(0, dtype=leaf.dtype).element_size()
        memory = torch.from_numpy(workspace.allocate((count, size), np.uint8))
        out = memory.view(leaf.dtype).as_strided((count, *leaf.shape), leaf.strides)
    else:
        out = torch.empty_strided(
            (count, *leaf.shape), leaf.strides, dtype=leaf.dtype, device=workspace.device.device
        )
    for part, own in places.items():
        for number, place in enumerate(own.tolist()):
            out[place] = values[part][number] if part in values else 0
    return out
