"""The statistics of what a normaliser receives, measured on a dataset's windows without their cameras.

Nothing here depends on a seed or a rank, so every process finds the same numbers.
"""

from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence

from playshards.pipeline import draws
from playshards.pipeline.transforms.base import (
    Compose,
    WindowContext,
    needs_state,
    on_window,
    runs_on_batches,
)
from playshards.pipeline.windows.offsets import Layout, Positions, Windows
from playshards.pipeline.windows.spec import WindowSpec
from playshards.shard_tools import ranges
from playshards.shard_tools.errors import ShardError
from playshards.shard_tools.format.split import Split
from playshards.shard_tools.format.statistics import QUANTILES

# So many windows put a quantile's standard error at 0.02% in rank, even for one step of a chunk.
SAMPLE = 1 << 18
_DRAWS_PER_WINDOW = 256  # with weights, if the sample has room
_VALUES_AT_ONCE = 1 << 22
_ROWS_AT_ONCE = 1 << 13
_REMOTE_READERS = 32
_KEY = draws.key_of("fitting")

Block = tuple[np.ndarray, np.ndarray]  # float32 (windows, steps, columns), and which steps are real


class WindowSample:
    """A dataset's windows, as often as training draws them."""

    def __init__(self, spec: WindowSpec, split: Split, weights: np.ndarray | None) -> None:
        self._spec, self._split = spec, split
        self._all = self._drawn = np.arange(len(spec)) if weights is None else np.flatnonzero(weights)
        self._tables: dict[str, np.ndarray] = {}
        if not len(self._all):
            raise ValueError('fit="windows" has nothing to fit to: the dataset has no windows')
        shares = np.ones(len(spec)) if weights is None else weights[self._all].astype(float)
        if len(shares) > SAMPLE or np.ptp(shares):
            # One draw from each of `count` equal parts of the total weight.
            count, ends = min(SAMPLE, _DRAWS_PER_WINDOW * len(shares)), shares.cumsum()
            places = (np.arange(count) + draws.uniform(draws.mix(_KEY, np.arange(count)))) / count
            self._drawn = self._all[ends[:-1].searchsorted(places * ends[-1], "right")]

    def measure(
        self,
        fields: Sequence[str],
        layout: Layout,
        before: Compose,
        *,
        state: Sequence[str],
        paired_with: Sequence[str] | None,
        per_step: bool,
        extremes: bool,
    ) -> dict[str, np.ndarray]:
        """Of the joined fields after `before`: mean, std and quantiles, or else min and max of all windows.

        With `paired_with`, the first step gets CALVIN's pair of the actions and those fields.
        """
        state = state if needs_state(before) else []
        self._check_finite(fields, layout)
        self._check_finite(state, Layout.parse([0], "", 1))

        def received(windows: Windows, at: Positions) -> Block:
            stored = self._joined(fields, at.rows)
            start = self._joined(state, self._spec.start_rows(windows.idx))
            context = WindowContext(windows.keys, at.offsets, start if state else None)
            if paired_with is None and runs_on_batches(before):
                return before.on_batch(torch.from_numpy(stored).float(), context).numpy(), at.real
            pose, results, real = self._joined(paired_with or (), at.rows), [], []
            for number in range(len(stored)):
                first, inverse = at.distinct(number)
                given: Any = torch.from_numpy(stored[number, first]).float()
                if paired_with is not None:
                    given = stored[number, first], pose[number, first] if paired_with else None
                result = torch.as_tensor(
                    on_window(before, given, context.part(slice(number, number + 1), first))
                )
                laid_out = len(result) == len(first)
                results.append((result[inverse] if laid_out else result).float().unsqueeze(-1).flatten(1))
                real.append(torch.tensor(at.real[number] if laid_out else [True] * len(result)))
            return pad_sequence(results, True).numpy(), pad_sequence(real, True).numpy()

        columns = sum(self._table(name).shape[1] for name in fields)
        blocks = (received(*found) for found in self._windows(layout, columns, every=extremes))
        counts, found = (
            _extremes(blocks, per_step) if extremes else _summary(blocks, per_step, len(self._drawn))
        )
        if not len(known := np.flatnonzero(counts)):
            raise ValueError(f'fit="windows" has nothing to fit to: all of {", ".join(fields)} is padding')
        # A step that is padding in every window is normalised like the last one that is not.
        steps = known[(known.searchsorted(np.arange(len(counts)), "right") - 1).clip(0)] if per_step else 0
        if len(bad := np.argwhere(~np.isfinite([values[steps] for values in found.values()]))):
            raise ValueError(f"{before} makes column {bad[0, -1]} of {', '.join(fields)} NaN or infinite")
        return {name: values[steps] for name, values in found.items()}

    def _windows(self, layout: Layout, columns: int, *, every: bool) -> Iterator[tuple[Windows, Positions]]:
        """The sample, or every window at its longest, a block at a time."""
        idx = self._all if every else self._drawn
        count = _VALUES_AT_ONCE // (len(layout.entries) * columns) + 1
        for begin in range(0, len(idx), count):
            own = idx[begin : begin + count]
            windows = self._spec.windows(own, draws.mix(_KEY + 1, begin + np.arange(len(own))))
            if every and not self._spec.validation:
                windows = replace(windows, sizes=windows.caps)
            yield windows, layout.positions(windows, self._spec.bounds, True)

    def _joined(self, fields: Sequence[str], rows: np.ndarray) -> np.ndarray:
        parts = [self._table(name).take(rows, axis=0) for name in fields]
        return parts[0] if len(parts) == 1 else np.concatenate(parts or [np.empty((*rows.shape, 0))], axis=-1)

    def _table(self, name: str) -> np.ndarray:
        """A field as (rows, columns). Rows that no window can reach are not read, and take no memory."""
        if name not in self._tables:
            reader, bounds = self._split.reader(name), self._spec.bounds
            if not reader.field.low_dimensional:
                raise ValueError(f'fit="windows" needs a vector, unlike {reader.field}')
            far = any(layout.leaves_range for layout in self._spec.outputs.layouts)
            spans = np.stack([bounds.firsts, bounds.episode_lasts if far else bounds.lasts], axis=1)
            table = np.zeros((self._split.clips.first_rows[-1], *reader.field.shape), reader.field.dtype)
            runs = [
                (begin, min(last + 1, begin + _ROWS_AT_ONCE))
                for first, last in ranges.union(spans + bounds.row_shifts[:, None]).tolist()
                for begin in range(first, last + 1, _ROWS_AT_ONCE)
            ]
            with ThreadPoolExecutor(1 if reader.store.direct else _REMOTE_READERS) as pool:
                list(pool.map(lambda run: reader.read_into(np.arange(*run), table[slice(*run)]), runs))
            self._tables[name] = table.reshape(len(table), -1)
        return self._tables[name]

    def _check_finite(self, fields: Sequence[str], layout: Layout) -> None:
        """Only what some window holds counts, so leaving an episode out is a remedy."""
        for name in fields:
            if not (bad := ~np.isfinite(self._table(name)).all(axis=1)).any():
                continue
            for windows, at in self._windows(layout, 8, every=True):
                for window, position in np.argwhere(bad[at.rows] & at.real)[:1]:
                    frame = windows.starts[window] + at.offsets[window, position]
                    values = self._table(name)[at.rows[window, position]]
                    firsts, lasts = self._split.episodes.T
                    column = np.isfinite(values).argmin()
                    episode = ((firsts <= frame) & (frame <= lasts)).argmax()
                    raise ShardError(
                        f"{name!r} is {values[column]} in column {column} of episode {episode}, at frame "
                        f"{frame}, so no normaliser can be fitted to it. Leave it out with `episodes`"
                    )


def _extremes(blocks: Iterable[Block], per_step: bool) -> tuple[np.ndarray, dict[str, np.ndarray]]:
    counts, low, high = np.array(0), np.array(np.inf), np.array(-np.inf)
    for values, real in blocks:
        values[~real] = np.inf
        least = values.min(axis=0)
        values[~real] = -np.inf
        most, count = values.max(axis=0), real.sum(axis=0)
        if not per_step:
            least, most, count = least.min(axis=0)[None], most.max(axis=0)[None], count.sum()[None]
        counts, low, high = counts + count, np.minimum(low, least), np.maximum(high, most)
    return counts, {"min": low, "max": high}


def _summary(
    blocks: Iterable[Block], per_step: bool, windows: int
) -> tuple[np.ndarray, dict[str, np.ndarray]]:
    """The quantiles are those of `np.quantile`, for which only the outermost values of each end are kept."""
    counts, sums, squares, longest = np.array(0), np.array(0.0), np.array(0.0), 1
    origin, ends, share = None, list[np.ndarray](), QUANTILES["q01"]
    for values, real in blocks:
        if not per_step:
            longest = max(longest, real.shape[1])
            values, real = values.reshape(-1, 1, values.shape[2]), real.reshape(-1, 1)
        series = np.ascontiguousarray(values.transpose(1, 2, 0))  # (steps, columns, windows)
        step, window = np.nonzero(~real.T)
        padding, counts = (step, slice(None), window), counts + real.sum(axis=0)[:, None]
        if origin is None:  # sums of what lies near the mean lose no digits
            series[padding] = 0
            origin = (series.sum(axis=2, dtype=float) / counts.clip(1)).astype(np.float32)[..., None]
            ends = [series[..., :0]] * 2
        deviations = series - origin
        deviations[padding] = 0
        sums = sums + deviations.sum(axis=2).astype(float)
        squares = squares + np.square(deviations, out=deviations).sum(axis=2).astype(float)
        kept = int(share * windows * longest) + 2
        for end, candidates in enumerate((series, np.negative(series, out=deviations))):
            candidates[padding] = np.inf
            joined = np.concatenate([ends[end], candidates], axis=2)
            joined.partition(min(kept, joined.shape[2]) - 1)
            ends[end] = joined[..., :kept].copy()
    assert origin is not None
    count = counts.clip(1)
    place = (share * (count - 1))[..., None]
    neighbours = np.minimum(place.astype(int) + np.arange(2), count[..., None] - 1)
    pairs = (np.take_along_axis(np.sort(end), neighbours, 2).astype(float) for end in ends)
    with np.errstate(invalid="ignore"):  # of steps that are all padding
        low, high = (pair[..., 0] + np.diff(pair)[..., 0] * (place[..., 0] % 1) for pair in pairs)
    std = np.sqrt((squares / count - (sums / count) ** 2).clip(0))
    return counts[:, 0], {"mean": origin[..., 0] + sums / count, "std": std, "q01": low, "q99": -high}
