"""What can be wrong within one episode, judged against what is usual in its dataset."""

import hashlib
import re
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any
from uuid import uuid4

import numpy as np

from playshards.shard_tools import limits, ranges
from playshards.shard_tools.fields import Field
from playshards.shard_tools.format.field_roles import channels_last, obs_space_of
from playshards.shard_tools.format.split import Split

_ASSUMED_FPS = 15
_SAMPLED_PIECES, _PIECE_FRAMES, _SAMPLED_EPISODES = 128, 256, 8
_USUAL = 0.8  # the share of the sampled pieces that define what is usual; the others may be the bad ones
_OUTLIER, _JUMP, _MOVED, _STILL = 4.0, 0.5, 0.1, 0.01  # in spreads
_JUMP_STEPS, _GAP_STEPS = 5.0, 1.75  # times the usual step
_BLACK, _SAME_SCENE = 16, 4.0  # grey levels
# A codec renders a repeated frame anew at each key frame. The lower bound serves video that is itself clean.
_VIDEO_NOISE, _VIDEO_CHANGE, _VIDEO_SPECKS = (1.0, 0.05), 40, 16  # mean levels; levels; values
_ROWS = 32  # of each picture are looked at, which keeps checking nearly as quick as decoding
_BLOCK_BYTES = 8 * limits.MIB
_CLOCK = re.compile(r"(^|[/._])time(_?stamps?)?(_[mun]?s)?$", re.IGNORECASE)

IDLE_KINDS = ("pause", "idle_start", "idle_end")

_Found = tuple[str, str | None, int, int, str]  # a finding's kind, field, first and last step, and detail


@dataclass(frozen=True)
class Finding:
    kind: str
    episode: int
    frames: tuple[int, int]  # ids, with both ends included
    field: str | None
    detail: str


@dataclass(frozen=True)
class UsualValues:
    """For each column of a field: its range, its largest step, and the spread that changes are judged by."""

    low: np.ndarray
    high: np.ndarray
    step: np.ndarray
    spread: np.ndarray

    @classmethod
    def of(cls, pieces: list[np.ndarray]) -> "UsualValues":
        def usual(largest: list[np.ndarray]) -> np.ndarray:
            return np.nan_to_num(np.nanquantile(largest, _USUAL, axis=0, method="inverted_cdf"))

        def top(piece: np.ndarray) -> np.ndarray:
            # Of so few pieces none is left out, so each must lose its own spikes.
            return np.nanmax(piece, axis=0) if len(pieces) >= 5 else np.nanquantile(piece, 0.98, axis=0)

        with warnings.catch_warnings():
            warnings.simplefilter("ignore", RuntimeWarning)  # of columns that are all NaN
            high, low = (sign * usual([top(sign * p) for p in pieces]) for sign in (1, -1))
            step = usual([np.nanmax(np.abs(np.diff(p, axis=0, prepend=p[:1])), axis=0) for p in pieces])
        spread = np.abs(high - low)
        # A joint that mostly rests would otherwise be judged by its noise.
        return cls(low, high, step, np.maximum(spread, np.median(spread[spread > 0]) if spread.any() else 0))


def read_columns(split: Split, name: str, first: int, last: int) -> np.ndarray:
    """A field as (frames, columns), with NaN for infinity. It ends early if the last frame has no value."""
    values = _read(split, name, np.arange(first, last + 1 - (split.fields[name].short and last > first)))
    columns = values.reshape(len(values), -1).astype(np.float64)
    columns[np.isinf(columns)] = np.nan
    return columns


def column_names(split: Split, name: str) -> list[str]:
    count, names = int(np.prod(split.fields[name].shape)), split.metadata.get("names", {}).get(name)
    return list(map(str, names)) if names and len(names) == count else [f"{name}[{n}]" for n in range(count)]


def stored_runs(split: Split) -> np.ndarray:
    """A row of (episode, first, last) for each episode or, in a language-only split, each stored part."""
    episodes = split.episodes
    if not split.manifest.language_only:
        return np.c_[np.arange(len(episodes)), episodes]
    runs, order = ranges.intersect(episodes, ranges.union(split.clips.ranges)), episodes[:, 0].argsort()
    return np.c_[order[episodes[order, 0].searchsorted(runs[:, 0], "right") - 1], runs]


class EpisodeChecks:
    """Learns what is usual from a sample of a split. Sent to a worker, it opens the split there."""

    def __init__(self, split: Split, cameras: Sequence[str] | None) -> None:
        space, fields, runs = obs_space_of(split.manifest, warn=False), split.fields, stored_runs(split)
        pictures = [*space["rgb_obs"], *space["depth_obs"]]
        self.cameras = pictures if cameras is None else list(cameras)
        self.split, self._visit, self._depths = split, uuid4().hex, space["depth_obs"]
        self._floats = [
            name
            for name, field in fields.items()
            if field.dtype.kind in "fc" and name not in (*pictures, *self.cameras) and field.frame_bytes
        ]
        self._clocks = [n for n, field in fields.items() if _CLOCK.search(n) and field.shape in ((), (1,))]
        fps = split.metadata.get("fps")
        self.second = max(5, round(fps)) if isinstance(fps, int | float) and fps > 0 else _ASSUMED_FPS
        self._shortest = min(np.median(ranges.lengths(split.episodes)) / 3, 3 * self.second)

        counts = -(-ranges.lengths(runs[:, 1:]) // _PIECE_FRAMES)
        firsts = runs[:, 1].repeat(counts) + ranges.counting(counts) * _PIECE_FRAMES
        pieces = np.c_[firsts, np.minimum(firsts + _PIECE_FRAMES - 1, runs[:, 2].repeat(counts))]
        self._usual = {
            name: UsualValues.of([read_columns(split, name, *p) for p in _spaced(pieces, _SAMPLED_PIECES)])
            for name in dict.fromkeys([*space["state_obs"], *space["actions"]])
            if fields[name].frame_bytes and fields[name].dtype.kind != "c"
        }
        self._moving = [name for name, usual in self._usual.items() if usual.spread.any()]
        self._measured = [name for name in self._moving if name in space["state_obs"]]
        self.still_cameras = [name for name in self.cameras if self._mostly_still(name, runs)]

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"split": str(self.split.store.location)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, split=_opened(state["split"], state["_visit"]))

    def findings(self, episode: int, first: int, last: int) -> list[Finding]:
        values = {name: read_columns(self.split, name, first, last) for name in self._usual}
        found: list[_Found] = []
        for name in self._floats:
            if name in values:
                bad = np.isnan(values[name]).any(axis=1)
            else:
                bad = np.concatenate([_not_finite(block) for block in self._blocks(name, first, last)])
            found += [("nan", name, a, b, "NaN or infinite") for a, b in self._spans(bad)]
        for name, columns in values.items():
            found += self._strays(name, columns)
        for name in self._clocks:
            found += self._gaps(name, first, last)
        for name in self.cameras:
            found += self._pictures(name, first, last, values)
        found += self._idling(values)
        if (length := int(np.diff(self.split.episodes[episode])[0]) + 1) <= self._shortest:
            found.append(("too_short", None, 0, last - first, f"{length} frames"))
        return [Finding(kind, episode, (first + a, first + b), of, text) for kind, of, a, b, text in found]

    def fingerprint(self, first: int, last: int) -> bytes:
        """A digest of the states and actions or, if none move, of three frames of each camera."""
        digest = hashlib.blake2b(str(last - first).encode(), digest_size=16)
        for name in self._moving or self.cameras:
            ids = np.arange(first, last + 1) if self._moving else _three(first, last)
            digest.update(_read(self.split, name, ids).tobytes())
        return digest.digest() if self._moving or self.cameras else str(first).encode()

    def look_alike(self, one: Sequence[int], other: Sequence[int]) -> bool:
        """Whether the cameras show the same in two ranges, even if each was compressed by itself."""
        ids = np.c_[_three(*one), _three(*other)]
        pairs = (self._levels(n, _read(self.split, n, pair)) for n in self.cameras for pair in ids)
        return all(_changes(pair)[0] <= _SAME_SCENE for pair in pairs)

    def _spans(self, flagged: np.ndarray) -> list[list[int]]:
        """Flagged steps that lie close together count as one finding."""
        if not len(steps := np.flatnonzero(flagged)):
            return []
        reach = self.second // 2
        return (ranges.union(np.c_[steps, steps + reach]) - [0, reach]).tolist()

    def _strays(self, name: str, values: np.ndarray) -> Iterator[_Found]:
        usual = self._usual[name]
        low, high = usual.low - _OUTLIER * usual.spread, usual.high + _OUTLIER * usual.spread
        outside, steps = (values < low) | (values > high), np.abs(np.diff(values, axis=0, prepend=values[:1]))
        jumps = steps > np.maximum(_JUMP_STEPS * usual.step, _JUMP * usual.spread)
        if not (usual.spread.any() and (outside.any() or jumps.any())):
            return
        # Neither a switch, such as a gripper's, nor an angle that passes from pi to -pi is a fault.
        gradual = ~np.isin(values, (-1, 0, 1)).all(axis=0)
        near_pi = (np.abs(values) > 2.5) & (np.abs(values) < np.pi + 0.01)
        turned = values - np.sign(values) * 2 * np.pi
        outside &= gradual & ~(near_pi & (turned >= low) & (turned <= high))
        jumps &= gradual & ~(near_pi & np.roll(near_pi, 1, axis=0)) & ~outside & ~np.roll(outside, 1, axis=0)
        names = column_names(self.split, name)
        for kind, flagged, sizes in (("outlier", outside, np.abs(values)), ("jump", jumps, steps)):
            for a, b in self._spans(flagged.any(axis=1)):
                worst = np.where(flagged[a : b + 1], sizes[a : b + 1] / usual.spread, -1)
                row, column = divmod(int(worst.argmax()), len(names))
                value, before = values[[a + row, a + row - 1], column]
                if kind == "outlier":
                    usually = f"{usual.low[column]:.3g} to {usual.high[column]:.3g}"
                    yield kind, name, a, b, f"{names[column]} is {value:.3g}, usually {usually}"
                else:
                    yield kind, name, a - 1, b, f"{names[column]} from {before:.3g} to {value:.3g}"

    def _gaps(self, name: str, first: int, last: int) -> Iterator[_Found]:
        steps = np.diff(read_columns(self.split, name, first, last)[:, 0])
        if len(known := steps[~np.isnan(steps)]) and (usual := np.median(known)) > 0:
            for a, b in self._spans((steps > _GAP_STEPS * usual) | (steps <= 0)):
                worst = steps[a + np.nanargmax(np.abs(steps[a : b + 1] - usual))]
                yield "gap", name, a, b + 1, f"a step of {worst:.3g}, usually {usual:.3g}"

    def _motion(self, values: dict[str, np.ndarray], names: list[str]) -> np.ndarray:
        """These fields side by side, in spreads."""
        length = min(len(values[name]) for name in names)
        return np.hstack([values[name][:length] / self._usual[name].spread for name in names])

    def _idling(self, values: dict[str, np.ndarray]) -> Iterator[_Found]:
        """Seconds in which no joint and no action changes by a hundredth of its spread.

        It takes a state to tell, since a constant action may be a constant speed.
        """
        if not self._measured or len(motion := self._motion(values, self._moving)) < (second := self.second):
            return
        starts = np.flatnonzero((np.abs(motion[second - 1 :] - motion[: 1 - second]) <= _STILL).all(axis=1))
        for step in range(1, second - 1):
            if not len(starts):
                return
            starts = starts[(np.abs(motion[starts + step] - motion[starts]) <= _STILL).all(axis=1)]
        for a, b in ranges.union(np.c_[starts, starts + second - 1], join_adjacent=False).tolist():
            kind = "idle_start" if a == 0 else "idle_end" if b == len(motion) - 1 else "pause"
            if kind != "pause" or b - a + 1 >= 2 * second:
                yield kind, None, a, b, f"nothing moves for {b - a + 1} frames"

    def _levels(self, name: str, frames: np.ndarray) -> np.ndarray:
        """Some rows of each frame, with floats in 0..1 scaled to grey levels."""
        pictures = channels_last(frames)
        stride = max(1, pictures.shape[1] // _ROWS)
        rows = pictures[:, stride // 2 :: stride].reshape(len(frames), -1)
        if rows.dtype == np.uint8:
            return rows
        scale = 255 if rows.dtype.kind == "f" and name not in self._depths else 1
        return np.nan_to_num(rows.astype(np.float32), posinf=0, neginf=0) * np.float32(scale)

    def _mostly_still(self, name: str, runs: np.ndarray) -> bool:
        frames = (_read(self.split, name, _three(*run[1:])) for run in _spaced(runs, _SAMPLED_EPISODES))
        still = [_one_picture(self.split.fields[name], own) for own in frames if own.any()]
        return 2 * sum(still) > len(still)

    def _pictures(self, name: str, first: int, last: int, values: dict[str, np.ndarray]) -> Iterator[_Found]:
        measures, before = [], None
        for block in self._blocks(name, first, last):
            rows = self._levels(name, block)
            across = np.inf if before is None else _changes(np.stack([before, rows[0]]))
            brightest = rows.max(axis=1) if rows.dtype == np.uint8 else np.abs(rows).max(axis=1)
            measures.append([np.r_[across, _changes(rows)], brightest, _not_finite(block)])
            before = rows[-1].copy()
        change, brightest, not_finite = np.hstack(measures)
        black = (brightest <= (0 if name in self._depths else _BLACK)) & (not_finite == 0)
        yield from (("nan", name, a, b, "NaN or infinite") for a, b in self._spans(not_finite))
        for a, b in self._spans(black):
            yield "black", name, a, b, f"{black[a : b + 1].sum()} black frames"
        open_to_doubt = ~black & (not_finite == 0) & (name not in self.still_cameras)
        for noise in _VIDEO_NOISE if self.split.fields[name].codec == "video" else [0]:
            for a, b in ranges.runs(np.flatnonzero((change <= noise) & open_to_doubt)).tolist():
                if b - a + 1 < max(4, self.second // 3) or not self._moves(values, a - 1, b):
                    continue
                # A camera that wakes up leaps to the present, whereas a still scene begins to move gently.
                leaps = b + 1 == len(change) or change[b + 1] >= np.median(change[change > noise]) / 2
                ids = first + _three(a, b)
                if leaps and _one_picture(self.split.fields[name], _read(self.split, name, ids)):
                    open_to_doubt[a : b + 1] = False
                    yield "frozen", name, a, b, f"one picture for {b - a + 2} frames"

    def _moves(self, values: dict[str, np.ndarray], a: int, b: int) -> bool:
        """Whether the robot moves far and for long in these steps, as far as is known."""
        if not (names := self._measured or self._moving):
            return True
        motion = self._motion({name: values[name][a : b + 1] for name in names}, names)
        moving = (np.abs(np.diff(motion, axis=0)) > _STILL / 10).any(axis=1)
        return bool(moving.sum() >= max(4, self.second // 3) and (np.abs(motion - motion[0]) > _MOVED).any())

    def _blocks(self, name: str, first: int, last: int) -> Iterator[np.ndarray]:
        """A range's frames in one reused array. Blocks end at key frames, so none is decoded twice."""
        reader, field = self.split.reader(name), self.split.fields[name]
        row = int(self.split.clips.rows(np.array([first]))[0])
        end = row + last + 1 - first - (field.short and last > first)
        most = max(1, 32 * _BLOCK_BYTES // field.frame_bytes)  # only video with few key frames nears it
        buffer = np.empty((min(most, end - row), *field.shape), field.dtype)
        cuts = np.r_[reader.starts_within(np.array([[row, end - 1]])), end]
        while row < end:
            wanted = min(end, row + max(1, _BLOCK_BYTES // field.frame_bytes))
            stop = min(row + most, int(cuts[cuts.searchsorted(wanted)]))
            reader.read_into(np.arange(row, stop), buffer[: stop - row])
            yield buffer[: stop - row]
            row = stop


@lru_cache(1)  # once for each process and check, since sending the index with every task would cost more
def _opened(location: str, visit: str) -> Split:
    return Split(location)


def _one_picture(field: Field, frames: np.ndarray) -> bool:
    """In every pixel. A sensor's noise tells a still scene from a repeated frame, unless it is video."""
    if field.codec != "video":
        return bool((frames == frames[0]).all())
    return bool((np.abs(np.diff(frames.astype(np.int32), axis=0)) > _VIDEO_CHANGE).sum() <= _VIDEO_SPECKS)


def _read(split: Split, name: str, ids: np.ndarray) -> np.ndarray:
    """As `Split.read`, for ids that are known to be stored."""
    frames = np.empty((len(ids), *split.fields[name].shape), split.fields[name].dtype)
    split.reader(name).read_into(split.clips.rows(ids), frames)
    return frames


def _not_finite(frames: np.ndarray) -> np.ndarray:
    if frames.dtype.kind not in "fc":
        return np.zeros(len(frames), bool)
    return ~np.isfinite(frames).reshape(len(frames), -1).all(axis=1)


def _changes(rows: np.ndarray) -> np.ndarray:
    """The mean difference of each row from the one before."""
    differences = np.maximum(rows[1:], rows[:-1]) - np.minimum(rows[1:], rows[:-1])
    return differences.sum(axis=1, dtype=np.uint32 if rows.dtype == np.uint8 else float) / rows.shape[1]


def _three(first: int, last: int) -> np.ndarray:
    return np.array([first, (first + last) // 2, last])


def _spaced(rows: np.ndarray, count: int) -> np.ndarray:
    return rows[np.linspace(0, len(rows) - 1, min(count, len(rows))).astype(int)]
