"""What the order needs to know of one dataset, and the stretches that each shuffle cuts it into.

Neighbouring windows share their frames. A *stretch* is a run of such windows, and a *wave* is a group of
stretches whose frames are decoded together. Longer stretches decode less, and more of them mix better.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from fractions import Fraction
from functools import cached_property
from typing import Any, Literal

import numpy as np

from playshards.pipeline.windows.spec import WindowSpec
from playshards.shard_tools import ranges
from playshards.shard_tools.fields import Field
from playshards.shard_tools.sizes import ceil_div

Shuffle = Literal["auto", "global", "streaming"] | None
SHUFFLES = ("auto", "global", "streaming", None)

NO_WAVES = (1, 0)

# The stretches in a wave of "auto". With the fewest, a batch still takes each window from another one.
_FEWEST_STRETCHES = 48
_ENOUGH_STRETCHES = 128
_MOST_STRETCHES = 512
_STRETCHES_OF_A_LIGHT_PART = 4

_LARGE_DATA_BUDGETS = 16  # data of more than so many budgets is often remote, where long reads pay
_LONG_READ = 8
_FRAMES_PER_WASTED_FRAME = 8
_TYPICAL_STRETCH = 256
_STREAMING_MIXING = 6  # the higher, the shorter the stretches of "streaming"


@dataclass(eq=False)
class Part:
    """One dataset of a mixture. A lone dataset is a mixture of one part.

    Attributes:
        name: The part's name in the mixture, or "".
        spec: Its windows.
        weights: The weight of each window, or None.
        quota: How many of its windows an epoch takes.
        fields: The fields that are read, at the size at which their frames are held.
        clip_rows: The first row of each clip.
        key_step: Decoding can begin without waste every so many rows of a clip.
        migrated: The windows that a state of an earlier release had left, and their copy numbers.
    """

    name: str
    spec: WindowSpec
    weights: np.ndarray | None
    quota: int
    fields: Mapping[str, Field]
    clip_rows: np.ndarray
    key_step: int
    migrated: tuple[np.ndarray, np.ndarray] | None = None
    latest_share: tuple[Any, Any] | None = field(default=None, repr=False)  # short epochs ask for it again

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "latest_share": None}

    @cached_property
    def size(self) -> int:
        """How many windows a lap has: all but those of weight 0."""
        if self.weights is None:
            return len(self.spec)
        return int(np.count_nonzero(self.weights))

    @cached_property
    def frame_counts(self) -> dict[str, int]:
        """For each field, how many of its frames the windows can reach."""
        return {name: int(ranges.lengths(rows).sum()) for name, rows in self.spec.reached_rows().items()}

    @cached_property
    def all_bytes(self) -> int:
        """The size of all frames once decoded. Beside cameras, the vectors have memory of their own."""
        fields = list(self.fields.values())
        cameras = [each for each in fields if not each.low_dimensional]
        return sum(each.frame_bytes * self.frame_counts[each.name] for each in cameras or fields)

    def stretch_bytes(self, length: int) -> int:
        """The most decoded bytes that a stretch of this many windows needs."""
        total = 0
        for read in self.spec.outputs.reads:
            layout = self.spec.outputs.layouts[read.layout]
            lowest, highest = layout.extent(self.spec.table.max_size)
            frames = min(length + highest - lowest, length * len(layout.entries))
            total += frames * self.fields[read.field].frame_bytes
        return max(1, total)

    @cached_property
    def row_bytes(self) -> int:
        """What one more window adds to a long stretch."""
        return max(1, sum(self.fields[read.field].frame_bytes for read in self.spec.outputs.reads))

    @cached_property
    def overhang(self) -> int:
        """How many frames a stretch needs beyond one for each of its windows."""
        frames = self.stretch_bytes(_TYPICAL_STRETCH) // self.row_bytes
        return max(0, frames - _TYPICAL_STRETCH)


def divide_budget(parts: Sequence[Part], budget: int) -> list[int]:
    """Each part's memory, in proportion to the bytes that it adds to the batches.

    A part that fits whole takes only what it needs, and leaves the rest to the others.
    """
    claims = {part: part.stretch_bytes(1) * part.quota for part in parts if part.quota}
    budgets = dict.fromkeys(parts, 0)
    for part in sorted(claims, key=lambda part: Fraction(part.all_bytes, claims[part])):
        fair_share = budget * claims[part] // sum(claims.values())
        budgets[part] = min(part.all_bytes, fair_share)
        budget -= budgets[part]
        del claims[part]
    return list(budgets.values())


def choose_stretches(
    part: Part, shuffle: Shuffle, budget: int, readers: int, share: float
) -> tuple[int, int]:
    """The length of a part's stretches, and how many of them make a wave. Two waves fit the budget.

    Args:
        part: The dataset.
        shuffle: The rule to choose by.
        budget: The memory that one reader has for this part.
        readers: How many ranks and workers divide the part among them.
        share: How much of a batch comes from this part.
    """
    if shuffle == "global" or part.all_bytes <= budget:
        return NO_WAVES
    if shuffle == "auto":
        return _stretches_that_mix(part, budget, part.size // readers, share)
    return _long_stretches(part, budget // 2)


def _stretches_that_mix(part: Part, budget: int, windows: int, share: float) -> tuple[int, int]:
    """The longest useful stretches whose waves still mix like a global shuffle."""
    fewest = _of_a_part(_FEWEST_STRETCHES, share)
    enough = _of_a_part(_ENOUGH_STRETCHES, share)
    most = _of_a_part(_MOST_STRETCHES, share)

    # Beyond `enough` stretches a wave gains little, so it grows only into memory that is cheap.
    cheap_bytes = budget // 8
    free_length = 1
    if part.all_bytes > _LARGE_DATA_BUDGETS * budget:
        cheap_bytes = budget // 2
        free_length = min(_LONG_READ, cheap_bytes // (enough * part.stretch_bytes(1)))

    longest_clip = int(np.diff(part.clip_rows).max())
    longest = min(_ideal_length(part, free_length), longest_clip, windows // enough)
    for length in range(longest, 1, -1):
        if length > part.key_step and length % part.key_step:
            continue  # its neighbour would begin between two key frames
        cost = part.stretch_bytes(length)
        wanted = max(enough, min(most, cheap_bytes // cost))
        per_wave = min(wanted, budget // 2 // cost)
        if per_wave < fewest:
            continue
        stretches = windows // length
        smallest_wave = stretches // ceil_div(stretches, per_wave)
        if smallest_wave >= fewest:
            return length, per_wave
    return NO_WAVES


def _of_a_part(stretches: int, share: float) -> int:
    """A part that fills only a share of each batch needs only that share of the stretches."""
    return max(_STRETCHES_OF_A_LIGHT_PART, math.ceil(stretches * share))


def _ideal_length(part: Part, at_least: int) -> int:
    """A length at which little is decoded twice, in whole steps from key frame to key frame."""
    wasted_frames = 0
    if part.overhang:
        wasted_frames = part.overhang + part.key_step - 1
    length = max(1, at_least, _FRAMES_PER_WASTED_FRAME * wasted_frames)
    return ceil_div(length, part.key_step) * part.key_step


def _long_stretches(part: Part, wave_bytes: int) -> tuple[int, int]:
    """Stretches that weigh decoding and mixing alike: the geometric mean of a wave and a stretch's waste."""
    wasted_frames = part.overhang + max(4, part.key_step // 2)
    wave_frames = wave_bytes // part.row_bytes
    length = max(1, math.isqrt(wasted_frames * wave_frames // _STREAMING_MIXING))
    if 2 * length >= part.key_step:
        length = max(1, length // part.key_step) * part.key_step
    while length > 1 and 2 * part.stretch_bytes(length) > wave_bytes:
        length //= 2
    return length, wave_bytes // part.stretch_bytes(length)
