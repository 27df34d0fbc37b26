"""What a window says about itself besides its frames: its index, size, sentence and scene."""

from collections.abc import Mapping, Sequence

import numpy as np

from playshards.pipeline.windows.offsets import Windows
from playshards.shard_tools import ranges
from playshards.shard_tools.format.annotations import Annotations
from playshards.shard_tools.format.window_table import WindowTable


class Labels:
    """`annotations` is given for language windows only, and `rows` is then the annotation of each range."""

    def __init__(
        self,
        table: WindowTable,
        scenes: Mapping[str, Sequence[int]],
        annotations: Annotations | None,
        rows: np.ndarray,
        aux_lang_loss_window: int,
    ) -> None:
        self.annotations, self.rows = annotations, rows
        self._table, self._aux_lang_loss_window = table, aux_lang_loss_window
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
            later, count = windows.idx + self._aux_lang_loss_window, len(self._table)
            in_later_annotation = self._table.owners[np.minimum(later, count - 1)] > windows.owners
            labels["use_for_aux_lang_loss"] = (later >= count) | in_later_annotation
            rows = self.rows[windows.owners].tolist()
            labels["lang_text"] = [self.annotations.texts[row] for row in rows]
            labels["task"] = [self.annotations.tasks[row] for row in rows]
        if len(self._scene_ranges):
            starts = windows.starts[:, None]
            inside = (self._scene_ranges[:, 0] <= starts) & (starts <= self._scene_ranges[:, 1])
            scenes = np.where(inside.any(axis=1), inside.argmax(axis=1), -1)
            labels["scene"] = self._scene_names[scenes].tolist()
        return labels
