"""The values that a dataset's windows hold of its vectors, read without any camera.

Nothing here depends on a seed or a rank, so every process finds the same numbers.
"""

import math
from collections.abc import Hashable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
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
from playshards.pipeline.transforms.summaries import Sample, spread_draws
from playshards.pipeline.windows.offsets import Layout, Positions, Windows
from playshards.pipeline.windows.outputs import Output
from playshards.pipeline.windows.spec import WindowSpec
from playshards.shard_tools.errors import ShardError
from playshards.shard_tools.format.field_reader import FieldReader
from playshards.shard_tools.format.field_roles import obs_space_of
from playshards.shard_tools.format.split import Split
from playshards.shard_tools.sizes import ceil_div

MOST_COLUMNS = 1024
MOST_WINDOWS = 1 << 18
_FEWEST_WINDOWS = 1 << 12  # of a light dataset among several
_MOST_CALLS = 1 << 14  # of a user's callable, which takes one window at a time
_MOST_VALUES = 1 << 25  # held in memory. Statistics for each step get twice as many
_MOST_ROUNDS = 16
_VALUES_AT_ONCE = 1 << 22
_BLOCK_BITS = 10
_REMOTE_READERS = 32
_KEY = draws.key_of("fitting") + 1


class _Table:
    """A field in memory. Rows are read in blocks when they are first wanted, and the others take no room."""

    def __init__(self, reader: FieldReader, row_count: int) -> None:
        if math.prod(reader.field.shape) > MOST_COLUMNS:
            raise ValueError(
                f"only up to {MOST_COLUMNS:,} numbers a frame have statistics, unlike {reader.field}"
            )
        self._reader = reader
        self._values = np.zeros((row_count, *reader.field.shape), reader.field.dtype)
        self._absent = np.ones(ceil_div(row_count, 1 << _BLOCK_BITS), bool)
        self.all_finite = True  # of the rows read so far

    def take(self, rows: np.ndarray) -> np.ndarray:
        if self._absent.any():
            wanted = np.zeros_like(self._absent)
            wanted[rows >> _BLOCK_BITS] = True
            self._read(np.flatnonzero(wanted & self._absent).tolist())
        return self._values.take(rows, axis=0)

    def _read(self, blocks: list[int]) -> None:
        if self._reader.store.direct:
            for block in blocks:
                self._read_block(block)
        else:
            with ThreadPoolExecutor(_REMOTE_READERS) as pool:
                list(pool.map(self._read_block, blocks))

    def _read_block(self, block: int) -> None:
        first = block << _BLOCK_BITS
        values = self._values[first : first + (1 << _BLOCK_BITS)]
        self._reader.read_into(first + np.arange(len(values)), values)
        self._absent[block] = False
        if not np.isfinite(values).all():
            self.all_finite = False


class DrawnWindows:
    """A dataset's windows, as often as training draws them."""

    def __init__(self, spec: WindowSpec, split: Split, weights: np.ndarray | None) -> None:
        self.spec = spec
        self.split = split
        self.loaded = spec.outputs.names
        self.held_rows: dict[
            int, np.ndarray
        ] = {}  # by layout, since the state and the actions often share one
        self._weights = weights
        self._tables: dict[str, _Table] = {}

    @classmethod
    def of(cls, dataset: Any) -> "DrawnWindows":
        return cls(dataset.batch_spec().spec, dataset.split, dataset.window_weights)

    @property
    def state_fields(self) -> Sequence[str]:
        """The state that the actions' transforms get: the one that is loaded, or else the split's own."""
        return self.loaded["state_obs"] or obs_space_of(self.split.manifest)["state_obs"]

    @property
    def sizes_vary(self) -> bool:
        """Whether a window has another size each time that it is drawn."""
        return self.spec.table.min_size < self.spec.table.max_size and not self.spec.validation

    def outputs(self, group: str, fields: Sequence[str]) -> list[Output]:
        """How the windows read these fields of a group."""
        outputs = self.spec.outputs
        of_group = {"state_obs": outputs.state, "actions": outputs.actions, "extra": outputs.extra}[group]
        return [next(output for output in of_group if output.field == field) for field in fields]

    def every(self) -> np.ndarray:
        """The windows that can be drawn."""
        if self._weights is None:
            return np.arange(len(self.spec))
        return np.flatnonzero(self._weights)

    def choice(self, most: int) -> tuple[np.ndarray, np.ndarray]:
        """At most so many windows that stand for all, and their weights, which add up to 1."""
        idx = self.every()
        if not len(idx):
            raise ValueError(f"{self.split.store.where('')} gives no windows, so they have no statistics")
        weights = np.ones(len(idx))
        if self._weights is not None:
            weights = self._weights[idx]
        if len(idx) <= most:
            return idx, weights / weights.sum()
        return idx[spread_draws(weights, most)], np.full(most, 1 / most)

    def table(self, field: str) -> _Table:
        if field not in self._tables:
            self._tables[field] = _Table(self.split.reader(field), int(self.split.clips.first_rows[-1]))
        return self._tables[field]

    def joined(self, fields: Sequence[str], rows: np.ndarray) -> np.ndarray:
        """The stored values of these fields, side by side, as (*rows.shape, columns)."""
        return _side_by_side([self.table(field).take(rows) for field in fields], rows.shape)


@dataclass(frozen=True)
class Vector:
    """Some fields of a dataset's windows, side by side, as they leave the steps in `before`."""

    windows: DrawnWindows
    outputs: Sequence[Output]
    before: Compose
    labels: Sequence[Hashable]  # of the stored columns
    share: float = 1.0  # of the draws, among the datasets that are pooled. One of 0 is sampled on its own
    paired: bool = False  # the first step gets CALVIN's pair of the actions and the pose

    @property
    def fields(self) -> list[str]:
        return [output.field for output in self.outputs]

    @property
    def layout(self) -> Layout:
        return self.windows.spec.outputs.layouts[self.outputs[0].layout]

    def sample(self, per_step: bool, most: int | None = None) -> Sample:
        """The values of all windows or, if those are too many, of an evenly spread choice."""
        if self._is_stored and not per_step:
            return self._counted_rows(most or self._share_of(MOST_WINDOWS))
        idx, weights = self.windows.choice(most or self._affordable_windows(per_step))
        weights = weights * (self.share or 1)
        by_block = []
        for span, windows, at in self._blocks(idx):
            values, real = self._received(windows, at)
            by_block.append(_without_padding(values, real * weights[span, None], per_step))
        return self._sample_of(by_block, weights.min())

    def extremes(self, per_step: bool) -> Sample:
        """Values among which are the least and the greatest that any window can hold."""
        if self._is_stored and not per_step:
            values = self.windows.joined(self.fields, self._held_rows())[:, None]
            return self._sample_of([_bounds(values, np.ones(values.shape[:2], bool), per_step)], 1.0)
        blocks = self._blocks(self.windows.every(), longest=True)
        by_block = [_bounds(*self._received(windows, at), per_step) for _, windows, at in blocks]
        return self._sample_of(by_block, 1.0)

    def check_finite(self) -> None:
        """Call it after sampling. Only what some window holds counts, so leaving frames out is a remedy."""
        at_start = self.windows.state_fields if needs_state(self.before) else []
        if all(self.windows.table(field).all_finite for field in (*self.fields, *at_start)):
            return
        for _, windows, at in self._blocks(self.windows.every(), longest=True):
            for field in self.fields:
                self._check_rows(field, at.rows.ravel())
            for field in at_start:
                self._check_rows(field, self.windows.spec.start_rows(windows.idx))

    @property
    def _is_stored(self) -> bool:
        """Whether a frame has the same value in every window that holds it."""
        return not self.before.transforms and not self.layout.summed

    @property
    def _row_count(self) -> int:
        return int(self.windows.split.clips.first_rows[-1])

    @property
    def _window_values(self) -> int:
        return len(self.layout.entries) * len(self.labels)

    def _share_of(self, count: int) -> int:
        return min(count, max(_FEWEST_WINDOWS, math.ceil(count * self.share)))

    def _affordable_windows(self, per_step: bool) -> int:
        room = _MOST_VALUES
        if per_step:
            room *= 2
        count = min(MOST_WINDOWS, ceil_div(room, self._window_values))
        if not runs_on_batches(self.before):
            count = min(count, _MOST_CALLS)
        return self._share_of(count)

    def _held_rows(self) -> np.ndarray:
        """The rows that any window can hold."""
        known = self.windows.held_rows
        layout = self.outputs[0].layout
        if layout not in known:
            held = np.zeros(self._row_count, bool)
            for _, _, at in self._blocks(self.windows.every(), longest=True):
                held[at.rows[at.real]] = True
            known[layout] = np.flatnonzero(held)
        return known[layout]

    def _counted_rows(self, most: int) -> Sample:
        """Each frame once, weighted by the windows that hold it. That is far less work than the windows."""
        idx, weights = self.windows.choice(most)
        rounds = 1
        if self.windows.sizes_vary:  # few windows are drawn several times, to even out their sizes
            rounds = min(_MOST_ROUNDS, most // len(idx))
        idx = idx.repeat(rounds)
        weights = weights.repeat(rounds) * ((self.share or 1) / rounds)

        totals = np.zeros(self._row_count)
        for span, _, at in self._blocks(idx):
            first = at.rows.min()
            own = np.bincount((at.rows - first).ravel(), (at.real * weights[span, None]).ravel())
            totals[first : first + len(own)] += own
        rows = np.flatnonzero(totals)
        values = self.windows.joined(self.fields, rows).T.astype(np.float32, order="C")
        return Sample(self.labels, [values], [totals[rows]], weights.min())

    def _blocks(self, idx: np.ndarray, longest: bool = False) -> Iterator[tuple[slice, Windows, Positions]]:
        """These windows, some at a time, with their span of `idx` and the frames that they hold."""
        spec = self.windows.spec
        count = ceil_div(_VALUES_AT_ONCE, self._window_values)
        for begin in range(0, len(idx), count):
            span = slice(begin, begin + count)
            keys = draws.mix(_KEY, begin + np.arange(len(idx[span])))
            windows = spec.windows(idx[span], keys)
            if longest and self.windows.sizes_vary:
                windows = replace(windows, sizes=windows.caps)
            yield span, windows, self.layout.positions(windows, spec.bounds, True)

    def _received(self, windows: Windows, at: Positions) -> tuple[np.ndarray, np.ndarray]:
        """What `before` makes of these windows, as (windows, steps, columns), and which steps are real."""
        stored = at.values(self.windows.joined(self.fields, at.rows))
        state = None
        if needs_state(self.before):
            state = self.windows.joined(self.windows.state_fields, self.windows.spec.start_rows(windows.idx))
        context = WindowContext(windows.keys, at.offsets, state)
        if runs_on_batches(self.before):
            frames = torch.from_numpy(stored.astype(np.float32, copy=False))
            return self.before.on_batch(frames, context).numpy(), at.real
        return self._received_one_by_one(stored, self._pose(windows), at, context)

    def _received_one_by_one(
        self, stored: np.ndarray, pose: np.ndarray | None, at: Positions, context: WindowContext
    ) -> tuple[np.ndarray, np.ndarray]:
        """As in a batch, a callable gets each window's frames once, in time order."""
        results = []
        real = []
        for number in range(len(stored)):
            first, inverse = at.distinct(number)
            given = self._given(stored[number, first], None if pose is None else pose[number, first])
            own_context = context.part(slice(number, number + 1), first)
            result = torch.as_tensor(on_window(self.before, given, own_context)).float()
            result = result.reshape(len(result), -1)
            if len(result) == len(first):
                results.append(result[inverse])
                real.append(torch.tensor(at.real[number]))
            else:
                results.append(result)
                real.append(torch.ones(len(result), dtype=torch.bool))
        return pad_sequence(results, batch_first=True).numpy(), pad_sequence(real, batch_first=True).numpy()

    def _given(self, frames: np.ndarray, pose: np.ndarray | None) -> Any:
        """One window's (frames, columns), in the form in which a batch gives them to a callable."""
        if self.paired:
            return frames, pose
        if self.outputs[0] in self.windows.spec.outputs.extra:
            return torch.from_numpy(frames.reshape(-1, *self.windows.split.field(self.fields[0]).shape))
        return torch.from_numpy(frames.astype(np.float32))

    def _pose(self, windows: Windows) -> np.ndarray | None:
        """The second half of CALVIN's pair."""
        spec = self.windows.spec
        pose = spec.outputs.pose
        if not self.paired or not pose:
            return None
        at = spec.outputs.layouts[pose[0].layout].positions(windows, spec.bounds, True)
        return self.windows.joined([output.field for output in pose], at.rows)

    def _sample_of(self, by_block: list[list[tuple[np.ndarray, np.ndarray]]], unit: float) -> Sample:
        """Join each step's values and weights over the blocks, which it empties to free their memory."""
        values = []
        weights = []
        while pieces := [block.pop(0) for block in by_block if block]:
            values.append(np.concatenate([own for own, _ in pieces], axis=1))
            weights.append(np.concatenate([own for _, own in pieces]))
        labels = self.labels
        if len(values[0]) != len(labels):  # a user's step has added or dropped columns
            labels = [(labels[0], column) for column in range(len(values[0]))]
        return Sample(labels, values, weights, unit)

    def _check_rows(self, field: str, rows: np.ndarray) -> None:
        values = self.windows.joined([field], rows)
        faults = np.argwhere(~np.isfinite(values))
        if not len(faults):
            return
        place, column = faults[0]
        split = self.windows.split
        clip = split.clips.first_rows.searchsorted(rows[place], "right") - 1
        frame = split.clips.ranges[clip, 0] + rows[place] - split.clips.first_rows[clip]
        firsts, lasts = split.episodes.T
        episode = ((firsts <= frame) & (frame <= lasts)).argmax()
        raise ShardError(
            f"{field!r} is {values[place, column]} in column {column} of episode {episode}, at frame {frame} "
            f"of {split.store.where('')}, so it has no statistics. Leave such frames out with "
            "`playshards check --exclude`, or choose other episodes"
        )


def _side_by_side(parts: Sequence[np.ndarray], leading: tuple[int, ...]) -> np.ndarray:
    flat = [part.reshape(*leading, math.prod(part.shape[len(leading) :])) for part in parts]
    if len(flat) == 1:
        return flat[0]
    return np.concatenate(flat, axis=-1)


def _without_padding(
    values: np.ndarray, weights: np.ndarray, per_step: bool
) -> list[tuple[np.ndarray, np.ndarray]]:
    """For each step, or for all at once: the values of any weight as (columns, count), and the weights."""
    if not per_step:
        values = values.reshape(-1, 1, values.shape[2])
        weights = weights.reshape(-1, 1)
    by_step = []
    for step in range(weights.shape[1]):
        real = np.flatnonzero(weights[:, step])
        by_step.append((np.ascontiguousarray(values[real, step].T), weights[real, step]))
    return by_step


def _bounds(values: np.ndarray, real: np.ndarray, per_step: bool) -> list[tuple[np.ndarray, np.ndarray]]:
    """Like `_without_padding`, but with only each step's least and greatest value. It spoils `values`."""
    values = values.astype(np.float32, copy=False)
    values[~real] = np.inf
    least = values.min(axis=0, initial=np.inf)
    values[~real] = -np.inf
    greatest = values.max(axis=0, initial=-np.inf)
    has_values = real.any(axis=0).astype(float)
    return _without_padding(np.stack([least, greatest]), np.stack([has_values, has_values]), per_step)
