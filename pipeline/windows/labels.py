"""What a window says about itself besides its frames."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np

from playshards.pipeline.windows.offsets import Windows
from playshards.shard_tools import ranges
from playshards.shard_tools.format.annotations import Annotations


class Labels:
    """The index, size, scene and sentence of windows.

    Args:
        scenes: The split's scenes.
        annotations: Given for language windows only, as are the next two.
        rows: The annotation of each range.
        aux_steps: Per range, the step from which on its windows have `use_for_aux_lang_loss`.

    Attributes:
        more: Functions that compute further labels, by name.
    """

    def __init__(
        self,
        scenes: Mapping[str, Sequence[int]],
        annotations: Annotations | None,
        rows: np.ndarray,
        aux_steps: np.ndarray,
    ) -> None:
        self.annotations = annotations
        self.rows = rows
        self.more: dict[str, Callable[[Windows], np.ndarray]] = {}
        self._aux_steps = aux_steps
        self._scene_names = np.array([*scenes, ""], dtype=object)
        self._scene_ranges = ranges.as_ranges(list(scenes.values()))

    def embeddings(self, windows: Windows) -> np.ndarray:
        if not self.annotations:
            return np.empty((len(windows.idx), 0), np.float32)
        return self.annotations.embeddings[self.rows[windows.owners], 0].astype(np.float32)

    def of(self, windows: Windows) -> dict[str, np.ndarray | list[str]]:
        """A value for each window, by the keys of a batch."""
        labels: dict[str, np.ndarray | list[str]] = {
            "idx": windows.idx.astype(np.int64),
            "window_size": windows.sizes,
        }
        if self.annotations:
            rows = self.rows[windows.owners].tolist()
            labels["use_for_aux_lang_loss"] = windows.steps >= self._aux_steps[windows.owners]
            labels["lang_text"] = [self.annotations.texts[row] for row in rows]
            labels["task"] = [self.annotations.tasks[row] for row in rows]
        if len(self._scene_ranges):
            labels["scene"] = self._scenes_at(windows.starts)
        for name, compute in self.more.items():
            labels[name] = compute(windows)
        return labels

    def _scenes_at(self, frames: np.ndarray) -> list[str]:
        firsts, lasts = self._scene_ranges.T
        inside = (firsts <= frames[:, None]) & (frames[:, None] <= lasts)
        scenes = np.where(inside.any(axis=1), inside.argmax(axis=1), -1)
        return self._scene_names[scenes].tolist()
