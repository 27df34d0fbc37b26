"""Text that a source has for each step: how shards keep it, and reading it back by frame.

Text that never changes within an episode is a value of its episode. Any other is an annotation set of the
column's name, with a row for each run of equal steps. The texts of LeRobot's language columns are JSON.
"""

import json
from collections.abc import Iterable, Sequence
from itertools import groupby
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from playshards.shard_tools import ranges
from playshards.shard_tools.errors import ShardError, listed
from playshards.shard_tools.format.annotations import Annotations, AnnotationSet
from playshards.shard_tools.format.split import Split

LANGUAGE_COLUMNS = ("language_persistent", "language_events")
SUBTASKS = "subtasks"

Runs = Sequence[tuple[str, int]]  # each text, with the number of steps in a row that have it


def runs_of(texts: Iterable[str]) -> Runs:
    return [(text, len(list(run))) for text, run in groupby(texts)]


def as_annotations(runs: Sequence[Runs], episodes: np.ndarray, where: str) -> AnnotationSet | None:
    """An annotation for each run of these episodes that has a text. None if there is no such run."""
    spans = []
    texts = []
    for own, (first, last) in zip(runs, episodes.tolist()):
        for text, count in own:
            if text and first <= last:
                spans.append((first, min(first + count - 1, last)))
                texts.append(text)
            first += count
    if not spans:
        return None
    return AnnotationSet(Annotations.checked(spans, texts, None, None, where), None)


class FrameTexts:
    """One text column of a split's source, by frame. Threads may share it, and it can be pickled.

    Args:
        split: An open split.
        name: The column's name in the source, such as "language_events", or the name of an annotation set
            whose rows do not overlap, such as "subtasks".

    Raises:
        ShardError: The split has no such text.

    Example:
        FrameTexts(Split("shards/train"), "subtasks").read([0, 1, 2])
    """

    def __init__(self, split: Split, name: str) -> None:
        known = _stored_texts(split)
        if name not in known:
            raise ShardError(f"{split.store.where('')} has no text {name!r}. It has: {listed(known)}")
        self._is_language = name in LANGUAGE_COLUMNS
        self._where = split.store.where("")
        self._stored = ranges.union(split.clips.ranges)
        rows: list[tuple[list[int], str]] = []
        if name in split.annotation_sets:
            found = split.annotations(name)
            rows += zip(found.ranges.tolist(), found.texts)
        # Episodes that came from a source in which the text never changes have it only as a value.
        is_annotated = ranges.covered(split.episodes, ranges.as_ranges([span for span, _ in rows]))
        for row, value in enumerate(split.episode_values.get(name, ())):
            if value and isinstance(value, str) and not is_annotated[row]:
                rows.append((split.episodes[row].tolist(), value))
        rows.sort()
        self._spans = ranges.as_ranges([span for span, _ in rows])
        self._texts = [text for _, text in rows]
        if (self._spans[1:, 0] <= self._spans[:-1, 1]).any():
            raise ShardError(f"{self._where}: the rows of {name} overlap, so a frame has no single text")

    @staticmethod
    def columns(split: Split) -> list[str]:
        """The features of text and of language that a LeRobot source declared, and that the split holds."""
        stored = _stored_texts(split)
        features = _declared_features(split)
        return [name for name in features if name in stored and features[name] in ("string", "language")]

    def read(self, frame_ids: ArrayLike) -> list[Any]:
        """The text of each frame, which is "" where it has none.

        For `language_persistent` and `language_events`, each frame has a new list of LeRobot's rows instead.

        Raises:
            ShardError: A frame is not stored.
        """
        ids = np.asarray(frame_ids, np.int64).ravel()
        is_stored = ranges.covered(np.stack([ids, ids], axis=1), self._stored)
        if not is_stored.all():
            raise ShardError(f"{self._where} does not hold frames {listed(ids[~is_stored])}")
        texts = [""] * len(ids)
        rows = np.searchsorted(self._spans[:, 0], ids, side="right") - 1
        for place, (frame_id, row) in enumerate(zip(ids.tolist(), rows.tolist())):
            if row >= 0 and frame_id <= self._spans[row, 1]:
                texts[place] = self._texts[row]
        if self._is_language:
            return [json.loads(text or "[]") for text in texts]
        return texts


def _declared_features(split: Split) -> dict[str, Any]:
    """Each feature's dtype."""
    features = split.metadata.get("lerobot", {}).get("info", {}).get("features", {})
    return {name: feature.get("dtype") for name, feature in features.items() if isinstance(feature, dict)}


def _stored_texts(split: Split) -> list[str]:
    sets = [name for name, entry in split.manifest.annotations.items() if entry.sentences]
    values = [name for name, cells in split.episode_values.items() if any(isinstance(c, str) for c in cells)]
    # A language column without a single row leaves no set.
    declared = [name for name in LANGUAGE_COLUMNS if name in _declared_features(split)]
    return list(dict.fromkeys([*sets, *values, *declared]))
