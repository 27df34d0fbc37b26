"""The ranges that windows lie in: the annotations or the parts of episodes that a dataset's keywords keep."""

import warnings
from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from playshards.pipeline import draws
from playshards.shard_tools import ranges
from playshards.shard_tools.errors import ShardError, listed
from playshards.shard_tools.format.annotations import Annotations
from playshards.shard_tools.format.split import Split


def overlaps(spans: np.ndarray, disjoint: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For each piece of `ranges.intersect(spans, disjoint)`: its row in `spans`, and the piece."""
    counts = disjoint[:, 0].searchsorted(spans[:, 1], "right") - disjoint[:, 1].searchsorted(spans[:, 0])
    return np.repeat(np.arange(len(spans)), counts), ranges.intersect(spans, disjoint)


def episode_ranges(
    split: Split,
    chosen: np.ndarray,
    lang_folder: str,
    *,
    tasks: Sequence[str] | None,
    scenes: Sequence[str] | None,
    frames: ArrayLike | None,
    unannotated: bool,
) -> np.ndarray:
    """The parts of the chosen episodes to keep."""
    kept = split.episodes[chosen]
    if scenes is not None:
        kept = ranges.intersect(kept, _scene_frames(split, scenes))
    if frames is not None:
        kept = ranges.intersect(kept, ranges.union(ranges.parse_ranges(frames, "frames")))
    if tasks is not None:
        annotations = split.annotations(lang_folder)
        kept = ranges.intersect(kept, ranges.union(annotations.ranges[_of_tasks(annotations, tasks)]))
    if unannotated:
        kept = ranges.subtract(kept, split.annotations(lang_folder).ranges)
    return kept


def beginnings(spans: np.ndarray, fraction: float, windowless: int) -> np.ndarray:
    """Shorten the ranges to this share of their windows. One of `windowless` frames has no window yet.

    Episodes are few and long, so each gives its share from its beginning.
    """
    counts = np.maximum(0, ranges.lengths(spans) - windowless)
    shares = np.diff(np.round(fraction * np.cumsum(counts)).astype(np.int64), prepend=0)
    lasts = spans[:, 0] + windowless + shares - 1
    return np.stack([spans[:, 0], lasts], axis=1)[shares > 0]


def annotation_ranges(
    split: Split,
    chosen: np.ndarray,
    annotations: Annotations,
    *,
    tasks: Sequence[str] | None,
    scenes: Sequence[str] | None,
    frames: ArrayLike | None,
    fraction: float,
    trim: bool | None,
) -> tuple[np.ndarray, np.ndarray]:
    """The ranges to keep, and the row of each in `annotations`, which gives it its sentence."""
    spanned = ranges.covered(split.episodes, annotations.ranges)
    in_spanned_episode = ranges.covered(annotations.ranges, split.episodes[spanned])
    # Play data is annotated only here and there. Where sentences span whole episodes, a gap is a loss.
    lacking = np.flatnonzero(chosen & ~spanned)
    if spanned.any() and in_spanned_episode.all() and len(lacking):
        warnings.warn(
            f'episodes {listed(lacking, 10)} have no sentence, so key="lang" leaves '
            "them out. Give them one with `playshards annotate`, or choose the others with episodes=",
            stacklevel=3,
        )

    keep = np.ones(len(annotations.ranges), bool)
    if tasks is not None:
        keep &= _of_tasks(annotations, tasks)
    if not chosen.all():
        keep &= ranges.covered(annotations.ranges, split.episodes[chosen])
    if scenes is not None:
        keep &= ranges.covered(annotations.ranges, _scene_frames(split, scenes))
    if frames is None:
        rows = _share_of(np.flatnonzero(keep), fraction)
        return annotations.ranges[rows], rows

    wanted = ranges.union(ranges.parse_ranges(frames, "frames"))
    inside = ranges.covered(annotations.ranges, wanted)
    if trim is None:
        touching, _ = overlaps(annotations.ranges, wanted)
        inside[touching] |= in_spanned_episode[touching]
    if not trim:
        keep &= inside
    rows = _share_of(np.flatnonzero(keep), fraction)
    places, pieces = overlaps(annotations.ranges[rows], wanted)
    return pieces, rows[places]


def _share_of(rows: np.ndarray, fraction: float) -> np.ndarray:
    """Every fraction takes from the same order, so a smaller one is part of a larger one."""
    places = np.arange(len(rows))[: max(1, round(fraction * len(rows)))]
    return np.sort(rows[draws.permuted(draws.key_of("fraction"), len(rows), places)])


def _of_tasks(annotations: Annotations, tasks: Sequence[str]) -> np.ndarray:
    """Whether each annotation has one of these tasks, or one of these sentences."""
    task_names = set(annotations.tasks)
    known = [*sorted(task_names), *sorted(set(annotations.texts) - task_names)]
    wanted = set(_known(tasks, known, "task"))
    sentences = wanted - task_names  # a task's name never stands for another task's sentence
    pairs = zip(annotations.tasks, annotations.texts)
    return np.array([task in wanted or text in sentences for task, text in pairs], bool)


def _scene_frames(split: Split, scenes: Sequence[str]) -> np.ndarray:
    names = _known(scenes, list(split.scenes), "scene")
    return ranges.union(ranges.as_ranges([split.scenes[name] for name in names]))


def _known(wanted: Sequence[str], present: list[str], kind: str) -> list[str]:
    names = [wanted] if isinstance(wanted, str) else list(wanted)
    if unknown := [repr(name) for name in names if name not in present]:
        raise ShardError(f"the split has no {kind} {listed(unknown)}. It has: {listed(present)}")
    return names
