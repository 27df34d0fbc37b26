"""What `check` reports, and the exclusions that follow from it."""

from dataclasses import dataclass

import numpy as np

from playshards.shard_tools import ranges
from playshards.shard_tools.format.exclusion_table import BLANK_CAMERA, Exclusion

IDLE_KINDS = ("pause", "idle_start", "idle_end")
KINDS = (  # worst first
    "undecodable",
    "nan",
    "outlier",
    "jump",
    "frozen",
    "black",
    "gap",
    "duplicate",
    "too_short",
    "missing_sentence",
    *IDLE_KINDS,
)
WHOLE_EPISODE = BLANK_CAMERA.removeprefix("black: ")  # the detail of a camera that shows nothing else


@dataclass(frozen=True)
class Finding:
    kind: str
    episode: int  # its row in the split
    runs: np.ndarray  # the faulty frames, as rows of (first, last) id; they lie close together
    field: str | None
    detail: str

    @property
    def frames(self) -> tuple[int, int]:
        """The ids of the first and the last faulty frame."""
        return int(self.runs[0, 0]), int(self.runs[-1, 1])

    def exclusions(self) -> list[Exclusion]:
        """Exactly the faulty frames, in the field at fault. A gap in the clock is a gap in every field."""
        field = None if self.kind == "gap" else self.field
        cause = f"{self.kind}: {self.detail}"
        return [Exclusion(field, first, last, cause) for first, last in self.runs.tolist()]


def clusters(flagged: np.ndarray, reach: int) -> list[np.ndarray]:
    """The flagged steps, in groups that count as one finding: at most `reach` others lie between two."""
    steps = np.flatnonzero(flagged)
    if not len(steps):
        return []
    return np.split(steps, np.flatnonzero(np.diff(steps) > reach + 1) + 1)


def frame_count(spans: list[np.ndarray]) -> int:
    """How many frames lie in any of these ranges."""
    return int(ranges.lengths(ranges.union(np.concatenate([ranges.as_ranges([]), *spans]))).sum())
