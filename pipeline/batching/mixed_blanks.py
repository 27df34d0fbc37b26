"""Finding the episodes in which a camera shows nothing, as recorders leave one that was not plugged in.

Decoding every episode in advance would take too long. So a glance at the frames that a batch has decoded
anyway picks out dark windows, and only their episodes are looked at.
"""

from typing import Any

import numpy as np
import torch

from playshards.pipeline.batching.batch_spec import BatchSpec
from playshards.pipeline.windows.outputs import Output
from playshards.shard_tools import ranges

_BLACK_LEVEL = 16  # of 255. No pixel of a black frame is brighter
_GLANCED_VALUES = 32
_PROBED_FRAMES = 16


def glance(frames: Any) -> np.ndarray:
    """For each of (windows, positions, ...), the brightest of a few values of its first frame."""
    first = frames[:, 0].reshape(len(frames), -1)
    few = first[:, :: first.shape[1] // _GLANCED_VALUES | 1]
    if torch.is_tensor(few) and few.is_meta:
        return np.full(len(few), np.inf)
    return _on_host(few).max(axis=1)


def _on_host(frames: Any) -> np.ndarray:
    if torch.is_tensor(frames):
        return frames.cpu().numpy()
    return frames


class BlankCamera:
    """One camera of a dataset, and what is known so far of its episodes. Threads may share it.

    Attributes:
        path: Its group and its name in the mixture's batches.
        output: How the dataset reads it.
    """

    def __init__(self, path: tuple[str, str], output: Output, batch_spec: BatchSpec) -> None:
        self.path = path
        self.output = output
        self._spec = batch_spec.spec
        self._split = batch_spec.stored.split
        self._limit = 0.0  # a depth camera that measures nothing gives zeros
        if path[0] == "rgb_obs":
            black, white = batch_spec.pixel_ranges.get(output.field, (0, 255))
            self._limit = black + (white - black) * _BLACK_LEVEL / 255
        self._recorded = self._spec.blank_episodes.get(output.field)  # what `check` has found
        self._is_black: dict[int, bool] = {}

    def may_be_blank(self, brightest: np.ndarray) -> bool:
        """False if a glance rules it out for all these windows, as it nearly always does."""
        return self._recorded is not None or bool((brightest <= self._limit).any())

    def blank_windows(self, frames: Any, brightest: np.ndarray, idx: np.ndarray) -> list[int]:
        """Which of these windows lie in a black episode, given their decoded frames and a glance at them."""
        if not self.may_be_blank(brightest):
            return []
        episodes = self._spec.episodes(idx)
        blank = np.zeros(len(idx), bool)
        if self._recorded is not None:
            blank = self._recorded[episodes]
        for window in np.flatnonzero((brightest <= self._limit) & ~blank).tolist():
            # Only some of an episode's frames are probed, so the window's own must be black too.
            blank[window] = self._black(int(episodes[window])) and self._is_dark(frames[window])
        return np.flatnonzero(blank).tolist()

    def _is_dark(self, frames: Any) -> bool:
        return bool(_on_host(frames).max() <= self._limit)

    def _black(self, episode: int) -> bool:
        if episode not in self._is_black:
            frames = (self._split.read(self.output.field, frame) for frame in self._probed_frames(episode))
            self._is_black[episode] = all(map(self._is_dark, frames))
        return self._is_black[episode]

    def _probed_frames(self, episode: int) -> list[int]:
        """Frames from the episode's first to its last. Excluded ones may not even decode."""
        field = self.output.field
        span = ranges.as_ranges([self._split.episodes[episode, 0], self._split.last_valid(field)[episode]])
        stored = ranges.intersect(span, ranges.union(self._split.clips.ranges))
        frames = ranges.frame_ids(ranges.subtract(stored, self._split.excluded(field)))
        places = np.linspace(0, len(frames) - 1, min(len(frames), _PROBED_FRAMES))
        return frames[places.round().astype(int)].tolist()
