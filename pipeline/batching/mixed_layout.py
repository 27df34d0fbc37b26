"""The one shape that batches of a mixture have, worked out from a sample of each part."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import reduce
from typing import Any

import numpy as np
import torch

from playshards.pipeline.batching.assembly import Batch
from playshards.pipeline.batching.buffers import stacked_strides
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

    def __init__(self, samples: Mapping[str, Batch], rename: Mapping[str, Mapping[str, str]]) -> None:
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
