"""`Mixture`: several datasets drawn from as one."""

import math
import operator
import warnings
from collections.abc import Mapping, Sequence
from fractions import Fraction
from itertools import accumulate, pairwise
from numbers import Real
from typing import Any, Literal

import numpy as np
import torch.utils.data

from playshards.pipeline.arguments import at_least
from playshards.pipeline.batching.assembly import BatchRequest, read_now
from playshards.pipeline.batching.collation import separated
from playshards.pipeline.batching.mixed_blanks import BlankCamera
from playshards.pipeline.batching.mixed_layout import MixedLayout, MixedPart, leaves
from playshards.pipeline.batching.mixed_request import MixedRequest
from playshards.pipeline.datasets import mixture_table
from playshards.pipeline.datasets.mixture_robots import (
    KEEPING_APART,
    STATE,
    Member,
    Robot,
    grouped,
    meet,
    pooled_robot,
)
from playshards.pipeline.datasets.mixture_units import check_units
from playshards.pipeline.datasets.window_dataset import WindowDataset
from playshards.pipeline.devices import PLAIN
from playshards.pipeline.reading.source import frames_now
from playshards.shard_tools.errors import listed

_SAME_RATE = 0.005  # relative, so that 29.97 frames a second pass for 30


class Mixture(torch.utils.data.Dataset[dict[str, Any]]):
    """Several datasets, which a `WindowLoader` or a `WindowStream` draws from by weight.

    An epoch has as many windows as the parts have together. No part repeats a window before it has given
    them all, across epochs too. Without weights, every window comes once in each epoch.

    A batch has the keys of all parts. `batch["source"]` is a list with the name of each sample's part, and
    `batch["idx"]` counts within that part. Vectors are padded with zeros to the widest, and what a part
    lacks is zeros or "". `batch["field_mask"]` is laid out like the batch, and says what is real: bool
    (batch, width) for a vector, and bool (batch,) for a camera or a single number per frame. A camera that
    is black for a whole episode counts as lacking there.

    Parts with the same recorded `robot_type` and joint names are one robot. Their joints meet by name, and
    their normalisers without arguments are fitted to all of them together. Other robots have their own.

    Args:
        parts: `WindowDataset`s by name. A single dataset is the part "dataset".
        weights: A number from 0 for every part. Only their ratios count. By default, the parts' lengths.
        rename: Per part, new names for its cameras and for its fields under `extra` and `state_info`.
        width: Pad `robot_obs` and `actions` to this many columns, after their transforms.
        cameras: The keys of `rgb_obs`, in order. Every camera must be renamed to one of them. One that no
            part fills is zeros, of the first one's shape.
        robots: For any of the parts, the name of its robot, in place of what is recorded.
        fps: "own" lets each part keep its rate. By default all must have the same, and a number says which.
            `WindowDataset(fps=...)` gives a part another rate.

    Raises:
        TypeError: A part is not a `WindowDataset` or has no name.
        ValueError: A weight is bad, a name is unknown, a part has no windows, the rates differ, one robot
            comes in two units, or the parts' tensors cannot share a batch or do not fit `width` or `cameras`.

    Warns:
        UserWarning: Two parts each lack a camera of the other's, which may be one camera under two names.

    Example:
        >>> parts = {"play": WindowDataset("shards/training"), "held": WindowDataset("shards/validation")}
        >>> mixture = Mixture(parts, weights={"play": 3, "held": 1})
        >>> names = next(iter(WindowLoader(mixture, 32)))["source"]
    """

    def __init__(
        self,
        parts: Mapping[str, WindowDataset] | WindowDataset,
        weights: Mapping[str, float] | None = None,
        *,
        rename: Mapping[str, Mapping[str, str]] | None = None,
        width: int | None = None,
        cameras: Sequence[str] | None = None,
        robots: Mapping[str, str] | None = None,
        fps: float | Literal["own"] | None = None,
    ) -> None:
        if isinstance(parts, WindowDataset):
            parts = {"dataset": parts}
        _check_parts(parts)
        _check_rates(parts, fps)
        rename = _checked_renaming(rename, list(parts))
        robots = _checked_robots(robots, list(parts))
        if width is not None:
            width = at_least(1, "width", width)
        if cameras is not None and (isinstance(cameras, str) or len(set(cameras)) < len(cameras)):
            raise ValueError(f"cameras={cameras!r} must be a list of distinct names")
        parts = {name: part.with_blank_cameras() for name, part in parts.items()}
        for name, part in parts.items():
            _check_windows(name, part)

        lengths = [part.drawn_windows for part in parts.values()]
        numbers: Sequence[float] = lengths
        if weights is not None:
            numbers = _checked_weights(weights, list(parts))
        self._weights = {name: number / sum(numbers) for name, number in zip(parts, numbers)}
        self._draws = dict(zip(parts, apportioned(sum(lengths), numbers)))

        members = [Member(name, part, robots.get(name), rename.get(name, {})) for name, part in parts.items()]
        self._robots = {}
        for name, group in grouped(members).items():
            meet(group)
            check_units(name, group)
            self._robots[name] = pooled_robot(name, group, self._weights)
        self._parts = {member.name: member.dataset for member in members}
        self._ends = np.cumsum([len(part) for part in parts.values()])

        mixed_parts = [_mixed_part(member, rename.get(member.name, {})) for member in members]
        self._layout = MixedLayout(mixed_parts, width, cameras)
        if cameras is None:
            _warn_of_camera_names(self._layout)

    @property
    def parts(self) -> dict[str, WindowDataset]:
        """The datasets by name. One whose statistics were pooled is a copy, with the robot's `transforms`."""
        return dict(self._parts)

    @property
    def weights(self) -> dict[str, float]:
        """Each part's share of the draws. They add up to 1."""
        return dict(self._weights)

    @property
    def draws(self) -> dict[str, int]:
        """How many windows an epoch takes from each part."""
        return dict(self._draws)

    @property
    def robots(self) -> dict[str, Robot]:
        """Each robot by name, with its `joints` and fitted `transforms`. The first part's comes first."""
        return dict(self._robots)

    @property
    def robot_of(self) -> dict[str, str]:
        """The name of each part's robot."""
        return {part: robot.name for robot in self._robots.values() for part in robot.parts}

    @property
    def layout(self) -> MixedLayout:
        """The shape of its batches. Loaders go by it."""
        return self._layout

    def describe(self, samples: int | None = None) -> str:
        """A table of each part's share, rate, robot, columns and cameras, and how often it will be seen.

        Args:
            samples: How many windows the run will draw, on all ranks together. By default one epoch's.
        """
        if samples is None:
            samples = sum(self._draws.values())
        robot_of = self.robot_of
        rows = [
            mixture_table.row(self._layout, name, part, robot_of[name], self._weights[name], samples)
            for name, part in self._parts.items()
        ]
        lines = mixture_table.aligned([mixture_table.HEADINGS, *rows])
        lines.append(f"Times seen is for {samples:,} samples.")
        lines += mixture_table.missing_camera_lines(self._layout).values()
        return "\n".join(lines)

    def __repr__(self) -> str:
        shares = listed(f"{name} {share:.0%}" for name, share in self._weights.items())
        return f"<Mixture of {len(self):,} windows: {shares}>"

    def __len__(self) -> int:
        return int(self._ends[-1])

    def __getitem__(self, index: int) -> dict[str, Any]:
        """The parts' windows, one part after another. Weights apply only under a loader or a stream."""
        if torch.utils.data.get_worker_info():
            self._refuse_weights()
        if not -len(self) <= operator.index(index) < len(self):
            raise IndexError(f"window {index} does not exist: there are {len(self)}")
        index %= len(self)
        source = int(self._ends.searchsorted(index, "right"))
        part = self._parts[self._layout.names[source]]
        idx = np.array([index - self._ends[source] + len(part)])

        batch_spec = part.batch_spec().resizing_early(part.stored_frames)
        windows = batch_spec.spec.windows(idx, np.random.randint(1 << 63, size=1, dtype=np.uint64))
        with frames_now(batch_spec.stored, batch_spec.spec, part.frame_cache) as frames:
            requests = {source: BatchRequest(batch_spec, windows, frames, np.zeros(1, bool))}
            batch = MixedRequest(self._layout, {}, np.array([source]), requests).batch(slice(0, 1), PLAIN)
        del batch["is_repeat"]
        return separated(batch)[0]

    def __getitems__(self, indices: Sequence[int]) -> list[dict[str, Any]]:
        """How torch's DataLoader asks for the windows that its sampler has chosen."""
        self._refuse_weights()
        return [self[index] for index in indices]

    def _refuse_weights(self) -> None:
        for name, part in self._parts.items():
            if part.window_weights is not None or self._draws[name] != len(part):
                raise ValueError(
                    "a DataLoader's sampler knows nothing of this mixture's weights: "
                    "use WindowLoader(mixture), or give the DataLoader WindowStream(mixture)"
                )


def apportioned(total: int, weights: Sequence[float]) -> list[int]:
    """Whole numbers that add up to the total, each within one of its exact share."""
    sums = list(accumulate(map(Fraction, weights), initial=Fraction(0)))
    ends = [round(total * so_far / sums[-1]) for so_far in sums]
    return [end - begin for begin, end in pairwise(ends)]


def _mixed_part(member: Member, renamed: Mapping[str, str]) -> MixedPart:
    """Read one window of a part, to see the tensors that its transforms give."""
    part = member.dataset
    batch_spec = part.batch_spec().resizing_early(part.stored_frames)
    spec = batch_spec.spec
    first = 0
    if part.window_weights is not None:  # a window that is never drawn may not even decode
        first = int(part.window_weights.argmax())
    sample = read_now(batch_spec, spec.windows(np.array([first]), np.zeros(1, np.uint64)))

    tensors = dict(leaves(sample, renamed))
    columns = {path: places for path, places in member.places.items() if places != list(range(len(places)))}
    for path, places in columns.items():
        is_sliced = path == STATE and part.proprio_state.get("keep_indices") is not None
        if is_sliced or tensors[path].shape[-1] != len(places):
            raise ValueError(
                f"{member.name!r} has the joints of {'/'.join(path)} in another order than its robot's other "
                "parts, and its transforms or proprio_state change the columns, so they cannot meet by name. "
                f"Choose the columns after mixing, or {KEEPING_APART}"
            )
    cameras = [
        BlankCamera((group, renamed.get(output.name, output.name)), output, batch_spec)
        for group, outputs in spec.outputs.images.items()
        for output in outputs
    ]
    return MixedPart(member.name, sample, renamed, columns, cameras)


def _warn_of_camera_names(layout: MixedLayout) -> None:
    if names := mixture_table.parts_with_other_names(layout):
        lines = mixture_table.missing_camera_lines(layout)
        advice = "If they are different cameras, list them all in cameras=."
        warnings.warn(" ".join([*(lines[name] for name in names), advice]), stacklevel=3)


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


def _check_windows(name: str, part: WindowDataset) -> None:
    if not len(part):
        raise ValueError(f"the part {name!r} has no windows of min_window_size={part.min_window_size}")
    if not part.pad and part.min_window_size < part.max_window_size:
        raise ValueError(
            f"the part {name!r} has windows of different sizes, which cannot be mixed: use pad=True"
        )


def _check_rates(parts: Mapping[str, WindowDataset], fps: Any) -> None:
    """A chunk must last as long in every part, unless the user says otherwise."""
    if fps == "own":
        return
    if fps is not None and not (isinstance(fps, Real) and 0 < float(fps) < math.inf):
        raise ValueError(f'fps={fps!r} must be a number above 0, or "own"')
    rates = {name: part.fps for name, part in parts.items()}
    wanted = fps or next(filter(None, rates.values()), None)
    if wanted is None or all(math.isclose(rate or 0, wanted, rel_tol=_SAME_RATE) for rate in rates.values()):
        return
    described = listed(f"{name!r} has {mixture_table.rate_of(part)}" for name, part in parts.items())
    message = (
        f"the parts do not all have the rate {wanted:g} Hz, so a step would not last as long in each: "
        f'{described}. Give each part the same WindowDataset(fps=...), or give the Mixture fps="own" to keep '
        "each one's rate. In a mixture's file, write `fps:` at the top, with a number or `own`"
    )
    if None in rates.values():
        message += ". `playshards convert DEST DEST --fps N` records a rate that is unknown"
    raise ValueError(message)


def _checked_renaming(rename: Any, names: list[str]) -> Mapping[str, Mapping[str, str]]:
    if rename is None:
        return {}
    _check_names("rename", rename, names)
    for name, renamed in rename.items():
        if not isinstance(renamed, Mapping) or not all(isinstance(new, str) for new in renamed.values()):
            raise TypeError(f"rename[{name!r}] must be a dict from old names to new ones, not {renamed!r}")
    return rename


def _checked_robots(robots: Any, names: list[str]) -> Mapping[str, str]:
    if robots is None:
        return {}
    _check_names("robots", robots, names)
    for name, robot in robots.items():
        if not (isinstance(robot, str) and robot):
            raise TypeError(f"robots[{name!r}] must be a robot's name, not {robot!r}")
    return robots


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
