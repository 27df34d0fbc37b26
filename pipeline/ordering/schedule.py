"""Which part each step of a rank draws from.

A step takes one window for each rank, all from the same part, so a position is the same on every rank.
A schedule first deals its `quotas` exactly, and from then on follows its `weights` without end. Both are
functions of the step, so any step is as quick to reach as the first.

Saved states are positions in these schedules. Any change to this arithmetic needs a migration.
"""

from collections.abc import Sequence

import numpy as np

from playshards.shard_tools.sizes import ceil_div

FILLER = -1  # in place of a part, where the quotas have no window left for a rank


def first_ranks(quotas: Sequence[int], ranks: int) -> list[int]:
    """For each part, the rank to begin with, so that the windows which do not divide evenly go round."""
    spare = [quota % ranks for quota in quotas]
    return [sum(spare[:number]) % ranks for number in range(len(quotas))]


def counts_before(step: int, quotas: Sequence[int], weights: Sequence[int], ranks: int) -> list[int]:
    """How many windows all ranks together have taken from each part before this step."""
    even, spare = _divided(quotas, ranks)
    spare_steps = max(0, step - sum(even))
    later_steps = max(0, spare_steps - ceil_div(len(spare), ranks))
    counts = ranks * np.array(_counts(even, step - spare_steps))
    counts += np.bincount(spare[: spare_steps * ranks], minlength=len(quotas))
    counts += ranks * np.array(_counts(weights, later_steps))
    return counts.tolist()


def parts_at(
    steps: range, quotas: Sequence[int], weights: Sequence[int], ranks: int, rank: int
) -> np.ndarray:
    """The number of the part that a rank draws from at each of these steps, or FILLER."""
    even, spare = _divided(quotas, ranks)
    even_end = sum(even)
    quotas_end = even_end + ceil_div(len(spare), ranks)
    own_spare = np.append(spare[rank::ranks], FILLER)

    even_steps = np.arange(steps.start, min(steps.stop, even_end))
    spare_steps = np.arange(max(steps.start, even_end), min(steps.stop, quotas_end)) - even_end
    later_steps = np.arange(max(steps.start, quotas_end), steps.stop) - quotas_end
    pieces = [_parts(even, even_steps), own_spare[spare_steps], _parts(weights, later_steps)]
    return np.concatenate(pieces, dtype=np.int32)


def _divided(quotas: Sequence[int], ranks: int) -> tuple[list[int], np.ndarray]:
    """The steps that each part fills for all ranks, and the part of each window that is left over."""
    spare = np.repeat(np.arange(len(quotas)), [quota % ranks for quota in quotas])
    return [quota // ranks for quota in quotas], spare


# The parts are halved again and again. Each half gets its share of any number of steps, rounded.


def _counts(weights: Sequence[int], steps: int) -> list[int]:
    """How many of the first steps each part gets."""
    if len(weights) == 1:
        return [steps]
    if not steps:
        return [0] * len(weights)
    middle = len(weights) // 2
    total = sum(weights)
    in_first_half = (steps * sum(weights[:middle]) + total // 2) // total
    return _counts(weights[:middle], in_first_half) + _counts(weights[middle:], steps - in_first_half)


def _parts(weights: Sequence[int], steps: np.ndarray) -> np.ndarray:
    """The part of each of these steps."""
    parts = np.zeros(len(steps), np.int32)
    if len(weights) == 1 or not len(steps):
        return parts
    middle = len(weights) // 2
    total = sum(weights)
    first_weight = sum(weights[:middle])
    steps = steps % total  # the pattern repeats, and this keeps the products within 64 bits
    before = (steps * first_weight + total // 2) // total
    after = ((steps + 1) * first_weight + total // 2) // total
    in_first_half = after > before
    parts[in_first_half] = _parts(weights[:middle], before[in_first_half])
    parts[~in_first_half] = middle + _parts(weights[middle:], (steps - before)[~in_first_half])
    return parts
