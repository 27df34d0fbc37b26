"""The one shape that the batches of a mixture have."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import reduce
from typing import Any

import numpy as np
import torch

from playshards.pipeline.batching.assembly import Batch
from playshards.pipeline.batching.mixed_blanks import BlankCamera
from playshards.pipeline.buffers import stacked_strides
from playshards.shard_tools.errors import listed

Path = tuple[str, ...]  # the keys that lead to a value in a batch, such as ("rgb_obs", "wrist")

CAMERA_GROUPS = ("rgb_obs", "depth_obs")
_VECTORS = ("robot_obs", "actions", "lang", "state_info", "extra")


def leaves(batch: Mapping[str, Any], renamed: Mapping[str, str]) -> Iterator[tuple[Path, Any]]:
    """Each tensor or list of a part's batch, with its path in the mixture's."""
    for key, value in batch.items():
        if isinstance(value, dict):
            for name, item in value.items():
                yield (key, renamed.get(name, name)), item
        else:
            yield (key,), value


@dataclass(frozen=True)
class MixedPart:
    """What the layout must know of one dataset."""

    name: str
    sample: Batch  # a batch of one window
    renamed: Mapping[str, str]
    columns: Mapping[Path, list[int]]  # where its columns go, for each vector whose order changes
    cameras: Sequence[BlankCamera]


@dataclass(frozen=True)
class Leaf:
    """One tensor of a sample."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    mask: np.ndarray | None  # a row for each part, which says what of the tensor the part has
    columns: Mapping[int, list[int]] = field(default_factory=dict)  # by part, where their order changes


class MixedLayout:
    """The tensors that a batch has, whichever parts it draws from.

    Attributes:
        names: The parts' names. Parts are numbered in this order.
        renamed: For each part, the new names of its fields.
        cameras: For each part, its cameras.
        groups: The keys of a batch that hold dicts.
        leaves: Each tensor by its path. None stands for a list of texts.
    """

    def __init__(self, parts: Sequence[MixedPart], width: int | None, cameras: Sequence[str] | None) -> None:
        self.names = [part.name for part in parts]
        self.renamed = [dict(part.renamed) for part in parts]
        self.cameras = [part.cameras for part in parts]
        groups = (key for part in parts for key, value in part.sample.items() if isinstance(value, dict))
        self.groups = list(dict.fromkeys(groups))
        unmasked = [repr(part.name) for part in parts if "mask" not in part.sample]
        if unmasked and "mask" in self.groups:
            raise ValueError(
                f"some parts have offsets, and so a mask, but not {listed(unmasked)}: give those offsets={{}}"
            )

        found: dict[Path, dict[int, Any]] = {}
        for number, part in enumerate(parts):
            _check_renaming(part)
            for path, value in leaves(part.sample, part.renamed):
                found.setdefault(path, {})[number] = value[0]
        self.leaves = {path: self._leaf(path, values, parts) for path, values in found.items()}
        if width is not None:
            self._widen(("robot_obs",), found, width)
            self._widen(("actions",), found, width)
        if cameras is not None:
            self._fix_cameras(found, list(cameras))

    def holders(self, path: Path) -> np.ndarray:
        """Whether each part has this camera or, for a vector, each of its columns."""
        leaf = self.leaves.get(path)
        if leaf is None or leaf.mask is None:
            return np.zeros(len(self.names), bool)
        return leaf.mask

    def _leaf(self, path: Path, values: dict[int, Any], parts: Sequence[MixedPart]) -> Leaf | None:
        if not any(map(torch.is_tensor, values.values())):
            return None
        values = {part: value for part, value in values.items() if value.numel()} or values
        widest_part = max(values, key=lambda part: values[part].numel())
        widest = values[widest_part]
        has_time_axis = path[0] != "lang"
        is_vector = path[0] in _VECTORS and widest.ndim > has_time_axis
        for part, value in values.items():
            if not _can_share(path, value, widest, is_vector):
                raise ValueError(_mismatch(path, self.names[part], value, self.names[widest_part], widest))

        dtype = reduce(torch.promote_types, (value.dtype for value in values.values()))
        leaf = Leaf(tuple(widest.shape), stacked_strides(widest), dtype, None)
        if path[0] not in (*_VECTORS, *CAMERA_GROUPS) or not widest.numel():
            return leaf
        if not is_vector:
            return replace(leaf, mask=np.isin(np.arange(len(parts)), list(values)))

        columns = {part: parts[part].columns[path] for part in values if path in parts[part].columns}
        mask = np.zeros((len(parts), widest.shape[-1]), bool)
        for part, value in values.items():
            mask[part, columns.get(part, slice(value.shape[-1]))] = True
        return replace(leaf, mask=mask, columns=columns)

    def _widen(self, path: Path, found: Mapping[Path, Mapping[int, Any]], width: int) -> None:
        leaf = self.leaves.get(path)
        if leaf is None or leaf.mask is None:
            return
        for part, value in found[path].items():
            if value.shape[-1] > width:
                raise ValueError(
                    f"{path[0]} has {value.shape[-1]} columns in {self.names[part]!r}, "
                    f"more than width={width}"
                )
        mask = np.pad(leaf.mask, [(0, 0), (0, width - leaf.shape[-1])])
        self.leaves[path] = replace(leaf, shape=(*leaf.shape[:-1], width), mask=mask)

    def _fix_cameras(self, found: Mapping[Path, Mapping[int, Any]], cameras: list[str]) -> None:
        """Make these the keys of `rgb_obs`, in this order."""
        for path, values in found.items():
            if path[0] == "rgb_obs" and path[1] not in cameras:
                part = self.names[min(values)]
                raise ValueError(
                    f"{part!r} has the camera {path[1]!r}, which is not in cameras={cameras}: give "
                    f"rename={{{part!r}: {{{path[1]!r}: ...}}}}, or leave it out of that part's obs_space"
                )
        if not cameras:
            return
        filled = [name for name in cameras if ("rgb_obs", name) in found]
        if not filled:
            raise ValueError(f"cameras={cameras} needs a part with a camera, to know their shape")

        model = self.leaves["rgb_obs", filled[0]]
        assert model is not None
        unfilled = {"rgb_obs": replace(model, mask=np.zeros(len(self.names), bool))}
        if model_mask := self.leaves.get(("mask", filled[0])):
            unfilled["mask"] = model_mask
        for name in cameras:
            for group, leaf in unfilled.items():
                self.leaves[group, name] = self.leaves.pop((group, name), leaf)  # which moves it to the end


def _can_share(path: Path, value: torch.Tensor, other: torch.Tensor, is_vector: bool) -> bool:
    """Whether one tensor can hold both without altering a value or, for images, its meaning."""
    if path[0] in CAMERA_GROUPS:
        return value.shape == other.shape and value.dtype == other.dtype
    if value.is_floating_point() != other.is_floating_point():
        return False
    if is_vector:
        return value.ndim == other.ndim and value.shape[:-1] == other.shape[:-1]
    return value.shape == other.shape


def _mismatch(path: Path, part: str, value: torch.Tensor, other_part: str, other: torch.Tensor) -> str:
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


def _check_renaming(part: MixedPart) -> None:
    named = (path for path, _ in leaves(part.sample, {}) if len(path) == 2 and path[0] != "mask")
    fields = list(dict.fromkeys(name for _, name in named))
    if unknown := [repr(name) for name in part.renamed if name not in fields]:
        raise ValueError(
            f"rename[{part.name!r}] has {listed(unknown)}, but that part's named fields are "
            f"{listed(fields)}. States and actions need no renaming: they are robot_obs and actions"
        )
    paths = [path for path, _ in leaves(part.sample, part.renamed)]
    if clashes := ["/".join(path) for path in dict.fromkeys(paths) if paths.count(path) > 1]:
        raise ValueError(f"rename[{part.name!r}] gives two fields one name: {listed(clashes)}")
