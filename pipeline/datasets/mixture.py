"""`Mixture`: several datasets drawn from as one."""

import math
import operator
import warnings
from collections.abc import Mapping, Sequence
from numbers import Real
from typing import Any

import numpy as np
import torch.utils.data

from playshards.pipeline.arguments import Settled, at_least
from playshards.pipeline.batching.assembly import Batch, read_now
from playshards.pipeline.batching.collation import separated
from playshards.pipeline.batching.mixed_layout import MixedLayout, joined
from playshards.pipeline.datasets.window_dataset import WindowDataset
from playshards.pipeline.devices import PLAIN
from playshards.pipeline.ordering.mixture_order import apportioned
from playshards.shard_tools.errors import listed


class Mixture(Settled, torch.utils.data.Dataset[dict[str, Any]]):
    """Several datasets, which a `WindowStream` draws from by weight.

    An epoch has as many windows as the parts have together. A part that is owed more than it has goes on
    with fresh shuffles, whose windows have `is_repeat`. A part that is owed fewer gives a new random choice
    in each epoch. Without weights, every window comes once.

    A batch has the keys of all parts. `batch["source"]` is a list with the name of each sample's part, and
    `batch["idx"]` counts within that part. Vectors are padded with zeros to the widest, and what a part
    lacks is zeros or "". `batch["field_mask"]` is laid out like the batch, and says what is real: bool
    (batch, width) for a vector, and bool (batch,) for a camera or a single number per frame.

    Args:
        parts: `WindowDataset`s by name. Each keeps its own transforms, and so its own normalisation.
            A single dataset is the part "dataset".
        weights: A number from 0 for every part. Only their ratios count. By default, the parts' lengths.
        rename: Per part, new names for its cameras and for its fields under `extra` and `state_info`.
        width: Pad `robot_obs` and `actions` to this many columns, after their transforms.
        cameras: The keys of `rgb_obs`, in order. Every camera must be renamed to one of them. One that no
            part fills is zeros, of the first one's shape.

    Attributes:
        parts: The datasets, by name.
        weights: Each part's share of the draws. They add up to 1.
        draws: How many windows an epoch takes from each part.

    Raises:
        TypeError: If a part is not a `WindowDataset` or has no name.
        ValueError: For a bad weight, an unknown name, a part without windows, or parts whose tensors cannot
            share a batch or do not fit `width` or `cameras`.
            One window of each part is read to find that out.

    Example:
        >>> parts = {"play": WindowDataset("shards/training"), "held": WindowDataset("shards/validation")}
        >>> mixture = Mixture(parts, weights={"play": 3, "held": 1})
        >>> names = next(iter(WindowLoader(WindowStream(mixture))))["source"]
    """

    def __init__(
        self,
        parts: Mapping[str, WindowDataset] | WindowDataset,
        weights: Mapping[str, float] | None = None,
        *,
        rename: Mapping[str, Mapping[str, str]] | None = None,
        width: int | None = None,
        cameras: Sequence[str] | None = None,
    ) -> None:
        parts = {"dataset": parts} if isinstance(parts, WindowDataset) else parts
        _check_parts(parts)
        self.parts = dict(parts)
        self._weighted = weights is not None or any(p.window_weights is not None for p in parts.values())
        lengths = [part.drawn_windows for part in parts.values()]
        numbers = lengths if weights is None else _checked_weights(weights, list(parts))
        self._ends = np.cumsum([len(part) for part in parts.values()])
        self.weights = {name: number / sum(numbers) for name, number in zip(parts, numbers)}
        self.draws = dict(zip(parts, apportioned(sum(lengths), numbers)))
        rename = {} if rename is None else rename
        _check_names("rename", rename, list(parts))
        for name, names in rename.items():
            if not isinstance(names, Mapping) or not all(isinstance(new, str) for new in names.values()):
                raise TypeError(f"rename[{name!r}] must be a dict from old names to new ones, not {names!r}")
        if cameras is not None and (isinstance(cameras, str) or len(set(cameras)) < len(cameras)):
            raise ValueError(f"cameras={cameras!r} must be a list of distinct names")
        samples = {name: _window(part, 0, 0) for name, part in parts.items()}
        self.layout = MixedLayout(
            samples, rename, None if width is None else at_least(1, "width", width), cameras
        )
        self.settle(Mixture)

    def __repr__(self) -> str:
        shares = listed(f"{name} {share:.0%}" for name, share in self.weights.items())
        return f"<Mixture of {len(self):,} windows: {shares}>"

    def __len__(self) -> int:
        return int(self._ends[-1])

    def __getitem__(self, index: int) -> dict[str, Any]:
        """The parts' windows, one part after another. Weights apply only under a `WindowStream`."""
        if not -len(self) <= operator.index(index) < len(self):
            raise IndexError(f"window {index} does not exist: there are {len(self)}")
        source = int(self._ends.searchsorted(index % len(self), "right"))
        part = self.parts[self.layout.names[source]]
        idx = index % len(self) - int(self._ends[source]) + len(part)
        batch = _window(part, idx, int(np.random.randint(1 << 63, dtype=np.uint64)))
        return separated(joined(self.layout, np.array([source]), {source: batch}, PLAIN))[0]

    def __getitems__(self, indices: Sequence[int]) -> list[dict[str, Any]]:
        if self._weighted:
            warnings.warn(
                "a DataLoader's sampler knows nothing of the weights: give it WindowStream(mixture)",
                stacklevel=2,
            )
        return [self[index] for index in indices]


def _window(part: WindowDataset, idx: int, key: int) -> Batch:
    batch_spec = part.batch_spec().resizing_early(part.stored_frames)
    return read_now(batch_spec, batch_spec.spec.windows(np.array([idx]), np.array([key], np.uint64)))


def _check_parts(parts: Mapping[str, WindowDataset]) -> None:
    if not isinstance(parts, Mapping):
        raise TypeError(
            f'Mixture takes datasets by name, such as {{"calvin": a}}, not a {type(parts).__name__}'
        )
    if not parts:
        raise ValueError("a Mixture needs at least one part")
    for name, part in parts.items():
        if not isinstance(name, str) or not isinstance(part, WindowDataset):
            raise TypeError(
                f"the part {name!r} must be a WindowDataset named by a str, not a {type(part).__name__}"
            )
        if not len(part):
            raise ValueError(f"the part {name!r} has no windows of min_window_size={part.min_window_size}")
        if not part.pad and part.min_window_size < part.max_window_size:
            raise ValueError(
                f"the part {name!r} has windows of different sizes, which cannot be mixed: use pad=True"
            )


def _check_names(keyword: str, given: Mapping[str, Any], names: list[str]) -> None:
    if not isinstance(given, Mapping):
        raise TypeError(f"{keyword} must be a dict by the names of the parts, not a {type(given).__name__}")
    if unknown := [repr(name) for name in given if name not in names]:
        raise ValueError(f"{keyword} has {listed(unknown)}, but the parts are {listed(map(repr, names))}")


def _checked_weights(weights: Mapping[str, float], names: list[str]) -> list[float]:
    _check_names("weights", weights, names)
    if absent := [repr(name) for name in names if name not in weights]:
        raise ValueError(f"weights lacks {listed(absent)}: give every part a weight")
    for name, weight in weights.items():
        if not (isinstance(weight, Real) and math.isfinite(weight) and weight >= 0):
            raise ValueError(f"weights[{name!r}]={weight!r} must be a finite number from 0")
    if not any(weights.values()):
        raise ValueError("all weights are 0, so nothing could be drawn")
    return [float(weights[name]) for name in names]
