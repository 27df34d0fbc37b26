"""What a window says about itself besides its frames: its index, size, sentence and scene."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np

from playshards.pipeline.windows.offsets import Windows
from playshards.shard_tools import ranges
from playshards.shard_tools.format.annotations import Annotations


class Labels:
    """`annotations` is given for language windows only.

    `rows` is then the annotation of each range, and `near_end` marks each window that is among the last few
    of its annotation. `more` computes further labels, by name.
    """

    def __init__(
        self,
        scenes: Mapping[str, Sequence[int]],
        annotations: Annotations | None,
        rows: np.ndarray,
        near_end: np.ndarray,
    ) -> None:
        self.annotations, self.rows, self._near_end = annotations, rows, near_end
        self.more: dict[str, Callable[[Windows], np.ndarray]] = {}
        self._scene_names = np.array([*scenes, ""], dtype=object)
        self._scene_ranges = ranges.as_ranges(list(scenes.values()))

    def embeddings(self, windows: Windows) -> np.ndarray:
        if not self.annotations:
            return np.empty((len(windows.idx), 0), np.float32)
        return self.annotations.embeddings[self.rows[windows.owners], 0].astype(np.float32)

    def of(self, windows: Windows) -> dict[str, np.ndarray | list[str]]:
        labels: dict[str, np.ndarray | list[str]] = {
            "idx": windows.idx.astype(np.int64),
            "window_size": windows.sizes,
        }
        if self.annotations:
            labels["use_for_aux_lang_loss"] = self._near_end[windows.idx]
            rows = self.rows[windows.owners].tolist()
            labels["lang_text"] = [self.annotations.texts[row] for row in rows]
            labels["task"] = [self.annotations.tasks[row] for row in rows]
        if len(self._scene_ranges):
            starts = windows.starts[:, None]
            inside = (self._scene_ranges[:, 0] <= starts) & (starts <= self._scene_ranges[:, 1])
            scenes = np.where(inside.any(axis=1), inside.argmax(axis=1), -1)
            labels["scene"] = self._scene_names[scenes].tolist()
        return labels | {name: compute(windows) for name, compute in self.more.items()}
