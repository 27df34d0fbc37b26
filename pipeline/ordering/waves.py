"""Cutting windows into stretches, and serving the stretches in waves.

Saved states are positions in these orders. Any change to this arithmetic needs a migration.
"""

from itertools import pairwise

import numpy as np

from playshards.pipeline import draws
from playshards.pipeline.ordering.part import Part
from playshards.shard_tools import ranges
from playshards.shard_tools.sizes import ceil_div

_BLOCK = 1 << 18  # windows handled at once, which bounds temporary memory
_HALF = 32  # of a 64-bit number's bits


def runs(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Where each run of equal values begins, and its length."""
    begins = np.flatnonzero(np.r_[True, values[1:] != values[:-1]])
    return begins, np.diff(begins, append=len(values))


def stretch_begins(part: Part, idx: np.ndarray, length: int, key_step: int) -> np.ndarray:
    """Where stretches begin among these windows. Each has at most `length` windows, within as many rows."""
    found = [np.empty(0, np.int64)]
    for begin in range(0, len(idx), _BLOCK):
        rows = part.spec.start_rows(idx[begin : begin + _BLOCK])
        found.append(begin + _cuts(rows, part.clip_rows, length, key_step))
    return np.concatenate(found)


def _cuts(rows: np.ndarray, clip_rows: np.ndarray, length: int, key_step: int) -> np.ndarray:
    """Cut each run of neighbouring rows into equal stretches, which begin at key frames where they can."""
    step = key_step if length >= key_step else 1
    clip_firsts = clip_rows[clip_rows.searchsorted(rows, "right") - 1]
    gaps = np.diff(rows)
    apart = (gaps < 0) | (gaps >= length)
    other_key_frames = np.diff(clip_firsts) % step != 0
    run_begins = np.flatnonzero(np.r_[True, apart | other_key_frames])
    run_counts = np.diff(run_begins, append=len(rows))

    # How far each window lies from the key frame before its run. A window that is drawn again counts too.
    distances = np.cumsum(np.r_[0, np.maximum(1, gaps)])
    leads = (rows - clip_firsts)[run_begins] % step
    distances -= np.repeat(distances[run_begins] - leads, run_counts)

    spans = distances[run_begins + run_counts - 1] + 1
    equal_lengths = ceil_div(spans, ceil_div(spans, length))
    lengths = ceil_div(equal_lengths, step) * step
    stretch_in_run = distances // np.repeat(lengths, run_counts)
    opens = np.r_[True, np.diff(stretch_in_run) != 0]
    opens[run_begins] = True
    return np.flatnonzero(opens)


def shuffled_in_waves(
    begins: np.ndarray, count: int, per_wave: int, key: int
) -> tuple[np.ndarray, np.ndarray]:
    """The order in which to serve `count` windows that are cut at `begins`, and where each wave begins."""
    shuffled = draws.permutation(key, len(begins))
    lengths = np.diff(begins, append=count)[shuffled]
    begins = begins[shuffled]
    places = np.r_[0, np.cumsum(lengths)]

    # Equal waves, so that none is a small remainder.
    wave_count = ceil_div(len(begins), per_wave)
    first_stretches = np.arange(wave_count + 1) * len(begins) // wave_count
    waves_at_once = max(1, _BLOCK * wave_count // count)

    order = np.empty(count, np.int64)
    for first_wave, end_wave in pairwise([*range(0, wave_count, waves_at_once), wave_count]):
        edges = first_stretches[first_wave : end_wave + 1]
        own = slice(edges[0], edges[-1])
        windows = np.repeat(begins[own], lengths[own]) + ranges.counting(lengths[own])
        waves = np.repeat(np.arange(len(edges) - 1), np.diff(places[edges]))
        moments = _moments(draws.mix(key + 1, windows), lengths[own])
        order[places[own.start] : places[own.stop]] = windows[
            np.argsort(waves << _HALF | moments, kind="stable")
        ]
    return order, places[first_stretches[:-1]]


def _moments(random: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """When each window of some stretches is served, from 0 to 2**32 within its wave.

    The stretches are visited in rounds. Two windows of one stretch lie at least half a round apart, so a
    batch rarely has both.
    """
    upper = (random >> np.uint64(_HALF)).astype(np.int64)
    within_half_a_round = (random & np.uint64((1 << (_HALF - 1)) - 1)).astype(np.int64)
    stretches = np.repeat(np.arange(len(lengths)), lengths)
    rounds = np.empty(len(random), np.int64)
    rounds[np.argsort(stretches << _HALF | upper, kind="stable")] = ranges.counting(lengths)

    first_windows = np.cumsum(lengths) - lengths
    phases = (draws.mix(random[first_windows], 0) >> np.uint64(_HALF)).astype(np.int64)
    moments = (rounds << _HALF) + phases[stretches] + within_half_a_round
    round_counts = lengths[stretches]
    return moments % (round_counts << _HALF) // round_counts
