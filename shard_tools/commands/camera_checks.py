"""What can be wrong with the pictures of an episode."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from playshards.shard_tools import ranges
from playshards.shard_tools.commands.episode_frames import Run, not_finite, spaced_runs, stored_runs
from playshards.shard_tools.commands.findings import WHOLE_EPISODE, Finding, clusters
from playshards.shard_tools.fields import Field
from playshards.shard_tools.format.field_roles import channels_last, obs_space_of
from playshards.shard_tools.format.split import Split

_SAMPLED_EPISODES = 8
_ROWS = 32  # of each picture are looked at, which keeps checking nearly as quick as decoding
# In grey levels:
_BLACK = 16
_SAME_SCENE = 4.0
# A codec renders a repeated frame anew at each key frame. The lower bound serves video that is itself clean.
_VIDEO_NOISE = (1.0, 0.05)
_VIDEO_CHANGE = 40
_VIDEO_SPECKS = 16  # how many values may change by more than that in a repeated frame


class _Measures(NamedTuple):
    """A value for each step of one camera."""

    change: np.ndarray  # the mean difference from the picture before
    brightest: np.ndarray
    not_finite: np.ndarray
    undecodable: np.ndarray


class CameraChecks:
    """`second` is the number of frames in a second."""

    def __init__(self, split: Split, cameras: Sequence[str], second: int) -> None:
        self.cameras = list(cameras)
        self._second = second
        self._depths = obs_space_of(split.manifest)["depth_obs"]
        colours = [name for name in cameras if name not in self._depths]
        self._pixel_ranges = {name: split.meaning.pixel_range(name) for name in colours}
        sample = spaced_runs(split, stored_runs(split), _SAMPLED_EPISODES)
        self.still_cameras = [name for name in cameras if _is_mostly_still(name, sample)]

    def findings(self, run: Run, robot_moves: Callable[[int, int], bool]) -> Iterator[Finding]:
        """`robot_moves` says whether it does so from one step to another."""
        reach = self._second // 2
        for name in self.cameras:
            if not run.valid_steps(name):
                continue
            measures = self._measure(run, name)
            for steps in clusters(measures.undecodable, reach):
                yield run.finding("undecodable", steps, name, "the picture does not decode")
            for steps in clusters(measures.not_finite, reach):
                yield run.finding("nan", steps, name, "NaN or infinite")

            is_sound = ~measures.undecodable & ~measures.not_finite
            is_black = is_sound & (measures.brightest <= (0 if name in self._depths else _BLACK))
            if is_black.all():
                yield run.finding("black", np.arange(len(is_black)), name, WHOLE_EPISODE)
                continue
            for steps in clusters(is_black, reach):
                yield run.finding("black", steps, name, f"{len(steps)} black frames")
            if name not in self.still_cameras:
                yield from self._frozen(run, name, measures.change, is_sound & ~is_black, robot_moves)

    def look_alike(self, one: Run, other: Run) -> bool:
        """Whether the cameras show the same in two runs, even if each was compressed by itself."""
        for name in self.cameras:
            ours = self._levels(name, one.three_frames(name))
            theirs = self._levels(name, other.three_frames(name))
            if (_differences(ours, theirs) > _SAME_SCENE).any():
                return False
        return True

    def _measure(self, run: Run, name: str) -> _Measures:
        parts = []
        before = None
        for block, undecodable in run.blocks(name):
            levels = self._levels(name, block)
            change = np.r_[np.inf, _differences(levels[1:], levels[:-1])]
            if before is not None:
                change[:1] = _differences(levels[:1], before)
            before = levels[-1:].copy()
            parts.append(_Measures(change, levels.max(axis=1), not_finite(block), undecodable))
        return _Measures(*map(np.concatenate, zip(*parts)))

    def _frozen(
        self,
        run: Run,
        name: str,
        change: np.ndarray,
        suspects: np.ndarray,
        robot_moves: Callable[[int, int], bool],
    ) -> Iterator[Finding]:
        """The repeats of a picture among the suspected steps."""
        field = run.split.fields[name]
        noise_levels = _VIDEO_NOISE if field.codec == "video" else (0,)
        for noise in noise_levels:
            for first, last in ranges.runs(np.flatnonzero(suspects & (change <= noise))).tolist():
                steps = np.arange(first, last + 1)
                if len(steps) < max(4, self._second // 3) or not robot_moves(first - 1, last):
                    continue
                # A camera that wakes up leaps to the present, whereas a still scene begins to move gently.
                leaps = last + 1 == len(change) or change[last + 1] >= np.median(change[change > noise]) / 2
                repeats = Run(run.split, run.episode, run.first + first, run.first + last)
                if leaps and _are_one_picture(field, repeats.three_frames(name)):
                    suspects[steps] = False
                    yield run.finding("frozen", steps, name, f"one picture for {len(steps) + 1} frames")

    def _levels(self, name: str, frames: np.ndarray) -> np.ndarray:
        """Some rows of each frame, as (frames, values): grey levels from 0 to 255, or distances."""
        pictures = channels_last(frames)
        stride = max(1, pictures.shape[1] // _ROWS)
        rows = pictures[:, stride // 2 :: stride].reshape(len(frames), -1)
        if rows.dtype == np.uint8:
            return rows
        values = np.nan_to_num(rows.astype(np.float32), posinf=0, neginf=0)
        if name in self._depths:
            return np.abs(values)
        black, white = self._pixel_ranges[name]
        return (values - np.float32(black)) * np.float32(255 / (white - black))


def _is_mostly_still(name: str, sample: list[Run]) -> bool:
    still = []
    for run in sample:
        frames = run.three_frames(name)
        if frames.any():
            still.append(_are_one_picture(run.split.fields[name], frames))
    return 2 * sum(still) > len(still)


def _are_one_picture(field: Field, frames: np.ndarray) -> bool:
    """In every pixel. A sensor's noise tells a still scene from a repeated frame, unless it is video."""
    if field.codec != "video":
        return bool((frames == frames[0]).all())
    changes = np.abs(np.diff(frames.astype(np.int32), axis=0))
    return bool((changes > _VIDEO_CHANGE).sum() <= _VIDEO_SPECKS)


def _differences(one: np.ndarray, other: np.ndarray) -> np.ndarray:
    """The mean difference of each pair of rows. Bytes stay bytes, which is several times quicker."""
    differences = np.maximum(one, other) - np.minimum(one, other)
    total_type = np.uint32 if one.dtype == np.uint8 else np.float64
    return differences.sum(axis=1, dtype=total_type) / one.shape[1]
