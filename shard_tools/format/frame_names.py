"""Saying where a frame lies, in the words of whoever recorded it."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np


def numbered_episodes(episodes: np.ndarray, values: Mapping[str, Sequence[Any] | np.ndarray]) -> np.ndarray:
    """Rows of (first id, last id, place, number). The number is the source's own, or else the place."""
    places = np.arange(len(episodes))
    numbers = np.asarray(values.get("episode_index", ()))
    if numbers.shape != (len(episodes),) or numbers.dtype.kind not in "iu":
        numbers = places
    return np.column_stack([episodes, places, numbers])


def frame_name(numbered: np.ndarray, frame_id: int) -> str:
    """Such as "episode 1, frame 20 (frame id 60)"."""
    holding = numbered[(numbered[:, 0] <= frame_id) & (frame_id <= numbered[:, 1])]
    if not len(holding):
        return f"frame id {frame_id}"
    first, _, place, number = holding[0].tolist()
    episode = f"episode {place}"
    if number != place:
        episode += f" (episode_index {number})"
    return f"{episode}, frame {frame_id - first} (frame id {frame_id})"
