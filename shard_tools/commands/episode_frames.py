"""Reading an episode for `check` and `preview`, which must get past frames that do not decode."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from playshards.shard_tools import limits, ranges
from playshards.shard_tools.commands.findings import Finding
from playshards.shard_tools.errors import UndecodableFrameError
from playshards.shard_tools.format.annotations import DEFAULT_SET
from playshards.shard_tools.format.split import Split
from playshards.shard_tools.sources.frame_texts import FrameTexts

_BLOCK_BYTES = 8 * limits.MIB
_LARGEST_BLOCK_BYTES = 32 * _BLOCK_BYTES  # only video with few key frames nears it


@dataclass(frozen=True)
class Run:
    """An episode, or consecutive frames of one. Its *steps* count from 0."""

    split: Split
    episode: int
    first: int
    last: int

    def __len__(self) -> int:
        return self.last + 1 - self.first

    def valid_steps(self, name: str) -> int:
        """How many steps have a value in a field. An episode's last may hold only a placeholder."""
        return min(self.last, int(self.split.last_valid(name)[self.episode])) + 1 - self.first

    def columns(self, name: str) -> np.ndarray:
        """A field's valid steps as (steps, columns), with NaN for infinity."""
        values = read_frames(self.split, name, self.first + np.arange(self.valid_steps(name)))
        columns = values.reshape(len(values), column_count(self.split, name)).astype(np.float64)
        columns[np.isinf(columns)] = np.nan
        return columns

    def three_frames(self, name: str) -> np.ndarray:
        """The first, the middle and the last."""
        return read_frames(self.split, name, np.array([self.first, (self.first + self.last) // 2, self.last]))

    def blocks(self, name: str) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """A field's valid steps in one reused array, and whether each frame failed to decode.

        Blocks end at key frames, so that no frame is decoded twice.
        """
        field = self.split.fields[name]
        row = int(self.split.clips.rows(np.array([self.first]))[0])
        end = row + self.valid_steps(name)
        if row == end:
            return
        usual_rows = max(1, _BLOCK_BYTES // field.frame_bytes)
        most_rows = max(1, _LARGEST_BLOCK_BYTES // field.frame_bytes)
        buffer = np.empty((min(most_rows, end - row), *field.shape), field.dtype)
        cuts = np.r_[self.split.reader(name).starts_within(np.array([[row, end - 1]])), end]
        while row < end:
            next_cut = int(cuts[cuts.searchsorted(min(end, row + usual_rows))])
            stop = min(row + most_rows, next_cut)
            block = buffer[: stop - row]
            yield block, _read_rows(self.split, name, np.arange(row, stop), block)
            row = stop

    def finding(self, kind: str, steps: np.ndarray, field: str | None, detail: str) -> Finding:
        """A finding at these sorted steps."""
        return Finding(kind, self.episode, ranges.runs(self.first + steps), field, detail)

    def throughout(self, kind: str, detail: str) -> Finding:
        return Finding(kind, self.episode, ranges.as_ranges([self.first, self.last]), None, detail)


def stored_runs(split: Split) -> np.ndarray:
    """A row of (episode, first, last) for each episode or, in a language-only split, each stored part."""
    episodes = split.episodes
    if not split.manifest.language_only:
        return np.c_[np.arange(len(episodes)), episodes]
    parts = ranges.intersect(episodes, ranges.union(split.clips.ranges))
    order = episodes[:, 0].argsort()
    owners = order[episodes[order, 0].searchsorted(parts[:, 0], "right") - 1]
    return np.c_[owners, parts]


def spaced_runs(split: Split, rows: np.ndarray, count: int) -> list[Run]:
    """Up to `count` evenly spaced ones among rows of (episode, first, last)."""
    places = np.linspace(0, len(rows) - 1, min(count, len(rows))).astype(int)
    return [Run(split, *row) for row in rows[places].tolist()]


def sentence_sets(split: Split) -> list[str]:
    """The annotation sets that describe the task, with the usual one first. Others hold columns of text."""
    columns = FrameTexts.columns(split)
    names = [name for name in split.manifest.sentence_sets if name not in columns]
    return sorted(names, key=lambda name: name != DEFAULT_SET)


def column_count(split: Split, name: str) -> int:
    return int(np.prod(split.fields[name].shape))


def column_names(split: Split, name: str) -> list[str]:
    count = column_count(split, name)
    names = split.metadata.get("names", {}).get(name)
    if names and len(names) == count:
        return list(map(str, names))
    return [f"{name}[{number}]" for number in range(count)]


def read_frames(split: Split, name: str, ids: np.ndarray) -> np.ndarray:
    """As `Split.read`, for ids that are known to be stored, but with zeros for what does not decode."""
    frames = np.empty((len(ids), *split.fields[name].shape), split.fields[name].dtype)
    _read_rows(split, name, split.clips.rows(ids), frames)
    return frames


def not_finite(frames: np.ndarray) -> np.ndarray:
    """Whether each frame holds NaN or infinity."""
    if frames.dtype.kind not in "fc":
        return np.zeros(len(frames), bool)
    return np.asarray(~np.isfinite(frames).all(axis=tuple(range(1, frames.ndim))))


def _read_rows(split: Split, name: str, rows: np.ndarray, out: np.ndarray) -> np.ndarray:
    """Fill `out`, and return whether each row failed to decode. Halving finds those with few attempts."""
    try:
        split.reader(name).read_into(rows, out)
    except UndecodableFrameError:
        if len(rows) == 1:
            out[:] = 0
            return np.ones(1, bool)
        half = len(rows) // 2
        before = _read_rows(split, name, rows[:half], out[:half])
        after = _read_rows(split, name, rows[half:], out[half:])
        return np.r_[before, after]
    return np.zeros(len(rows), bool)
