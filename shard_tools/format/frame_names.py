"""Saying where a frame lies, in the words of whoever recorded it."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np


def numbered_episodes(episodes: np.ndarray, values: Mapping[str, Sequence[Any] | np.ndarray]) -> np.ndarray:
    """Rows of (first id, last id, number). The number is the source's own, or else counts from 0."""
    numbers = np.asarray(values.get("episode_index", ()))
    if numbers.shape != (len(episodes),) or numbers.dtype.kind not in "iu":
        numbers = np.arange(len(episodes))
    return np.column_stack([episodes, numbers])


def frame_name(numbered: np.ndarray, frame_id: int) -> str:
    """Such as "episode 1, frame 20 (frame id 60)"."""
    holding = numbered[(numbered[:, 0] <= frame_id) & (frame_id <= numbered[:, 1])]
    if not len(holding):
        return f"frame id {frame_id}"
    first, _, number = holding[0].tolist()
    return f"episode {number}, frame {frame_id - first} (frame id {frame_id})"
