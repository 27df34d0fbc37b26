"""`Recipe`: what an openpi configuration asks of its data, in terms that need no openpi."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

Sample = dict[str, Any]
Step = Callable[[Sample], Sample]
NormStats = dict[str, dict[str, np.ndarray]]  # for "state" and "actions": "mean", "std", "q01" and "q99"


@dataclass(frozen=True)
class Recipe:
    """A sample goes through `data_steps`, then the normaliser, and then `model_steps`.

    Attributes:
        name: The configuration's name.
        repo_id: The data that it names, if any.
        keys: The keys that it reads of a sample, or None if it does not list them.
        chunk_keys: The keys that hold the next `horizon` steps.
        prompt_from_task: Whether a sample has its sentence under "prompt".
        normaliser: Makes the step that normalises with the given statistics.
        stats: The statistics in its assets, if there are any.
        picture_size: What the model steps scale pictures to, or None if they do not.
        picture_steps: The model steps up to and including that scaling.
        shapes: The shapes that the model needs of a finished sample's keys.
        masks_absent_cameras: Whether the model is told to ignore a camera that a robot lacks.
        batch_size: Samples per step, on all devices together.
    """

    name: str
    repo_id: str | None
    keys: Sequence[str] | None
    chunk_keys: Sequence[str]
    horizon: int
    prompt_from_task: bool
    data_steps: Sequence[Step]
    normaliser: Callable[[NormStats], Step]
    stats: NormStats | None
    model_steps: Sequence[Step]
    picture_size: tuple[int, int] | None
    picture_steps: Sequence[Step]
    shapes: Mapping[str, tuple[int, ...]]
    masks_absent_cameras: bool
    batch_size: int
    seed: int


def through(steps: Sequence[Step], sample: Sample) -> Sample:
    for step in steps:
        sample = step(sample)
    return sample


def leaves(sample: Sample, prefix: str = "") -> dict[str, np.ndarray]:
    """A nested sample's values as arrays, under paths such as "image/base_0_rgb"."""
    found: dict[str, np.ndarray] = {}
    for name, value in sample.items():
        if isinstance(value, dict):
            found |= leaves(value, f"{prefix}{name}/")
        else:
            found[f"{prefix}{name}"] = np.asarray(value)
    return found
