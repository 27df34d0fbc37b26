"""What `WindowLoader.explain` says: how a pass went, and the one change that would help most."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from playshards.pipeline.loading import advice
from playshards.pipeline.loading.planner import Planner
from playshards.pipeline.ordering.part import Part
from playshards.pipeline.ordering.plan import Plan
from playshards.pipeline.reading.source import FrameSource
from playshards.shard_tools.sizes import describe_size

_NEGLIGIBLE_WAIT = 0.05
_NEGLIGIBLE_DECODES = 0.05
_POOR_MIXING = 0.75  # of a global shuffle's episodes per batch
_JUDGED_BATCHES = 100


@dataclass(frozen=True)
class Explanation:
    """How a loader's current or latest pass went. It prints as a few plain lines.

    Attributes:
        cache: A sentence that says what fits the machine's frame cache, where it lies, and what limits it.
        cache_dir: The frame cache's folder, or None if it is not used.
        cached_fraction: The share of the frames that have a place in the frame cache.
        cached_bytes: The size of those that are in it so far.
        memory_bytes: The decoded frames in this rank's own memory. The batches in flight come on top.
        budget_bytes: The loader's `decoded_bytes`.
        decodes_per_frame: How often an epoch like this one decodes each frame of the largest camera,
            counting frames that are decoded only to reach a later one. Frames that are held lower it.
        episodes_per_batch: The mean number of distinct episodes in a batch.
        global_episodes_per_batch: The same under a global shuffle.
        waited_seconds: How long the loop has waited for batches after the first.
        waited_fraction: The same, as a share of the time since then.
        advice: The one change that would help most.

    Example:
        >>> print(loader.explain())
    """

    cache: str
    cache_dir: Path | None
    cached_fraction: float
    cached_bytes: int
    memory_bytes: int
    budget_bytes: int
    decodes_per_frame: float
    episodes_per_batch: float
    global_episodes_per_batch: float
    waited_seconds: float
    waited_fraction: float
    advice: str

    def __str__(self) -> str:
        held = describe_size(self.memory_bytes, binary=True)
        budget = describe_size(self.budget_bytes, binary=True)
        return (
            f"Cache: {self.cache}\n"
            f"Memory: this rank holds {held} of decoded frames itself, of a budget of {budget}.\n"
            f"Decoding: each frame is decoded {self.decodes_per_frame:.2f} times per epoch.\n"
            f"Mixing: a batch has {self.episodes_per_batch:.1f} episodes, and "
            f"{self.global_episodes_per_batch:.1f} under a global shuffle.\n"
            f"Waiting: {self.waited_seconds:.1f} s after the first batch, which is "
            f"{self.waited_fraction:.0%} of the time.\n"
            f"Advice: {self.advice}"
        )


def explained(
    planner: Planner, plan: Plan, parts: Sequence[FrameSource], batch_size: int, waited: float, seconds: float
) -> Explanation:
    """`waited` is how much of the `seconds` since the first batch the loop has spent waiting."""
    decodes = _decodes_per_frame(planner.parts(), parts)
    waited_fraction = waited / (seconds or 1)
    episodes, global_episodes = episodes_per_batch(planner.parts(), plan, batch_size)
    if planner.shuffle == "streaming" and episodes < _POOR_MIXING * global_episodes:
        change = 'Use shuffle="auto", which mixes well under any budget.'
    elif waited_fraction < _NEGLIGIBLE_WAIT:
        change = "Change nothing: the loop hardly waits."
    elif not all(part.holds_all() for part in parts):
        change = advice.for_fewer_decodes(planner, parts, decodes)
    elif decodes > _NEGLIGIBLE_DECODES:
        change = "Change nothing: all frames are kept, so later epochs decode none."
    else:
        change = "Give this rank more cores, or run the transforms on a GPU with device=."
    return Explanation(
        cache=advice.describe_cache(parts),
        cache_dir=next((part.cached.folder for part in parts if part.cached.room), None),
        cached_fraction=advice.cached_share(parts),
        cached_bytes=sum(part.cached.filled_bytes() for part in parts),
        memory_bytes=sum(part.memory.held_bytes() for part in parts),
        budget_bytes=planner.decoded_bytes,
        decodes_per_frame=decodes,
        episodes_per_batch=episodes,
        global_episodes_per_batch=global_episodes,
        waited_seconds=waited,
        waited_fraction=waited_fraction,
        advice=change,
    )


def _decodes_per_frame(planned: Sequence[Part], parts: Sequence[FrameSource]) -> float:
    decoded = 0.0
    needed = 0.0
    for part, source in zip(planned, parts):
        stored = source.stored
        if stored.windows and stored.readers:
            camera = advice.largest_field(stored)
            decoded += stored.decoded[camera] / stored.windows * part.quota
            needed += part.frame_counts[camera] / len(part.spec) * part.quota
    return decoded / (needed or 1)


def episodes_per_batch(parts: Sequence[Part], plan: Plan, batch_size: int) -> tuple[float, float]:
    """The mean number of distinct episodes in a batch of this plan, and in one of a global shuffle."""
    size = min(batch_size, len(plan))
    if not size:
        return 0.0, 0.0
    batches = np.unique(np.linspace(0, len(plan) // size - 1, _JUDGED_BATCHES).astype(np.int64))
    steps = (batches[:, None] * size + np.arange(size)).ravel()
    total = sum(part.quota for part in parts)
    episodes = np.empty(len(steps), np.int64)
    expected = 0.0
    for number, (part, share) in enumerate(zip(parts, plan.shares)):
        own = plan.sources[steps] == number
        places = np.flatnonzero(plan.sources == number).searchsorted(steps[own])
        episodes[own] = part.spec.episodes(share.idx[places]) * len(parts) + number
        if part.weights is None:
            mass = part.spec.episode_counts()
        else:
            mass = np.bincount(part.spec.episodes(np.arange(len(part.spec))), part.weights)
        chances = mass / mass.sum() * part.quota / total
        expected += float(np.sum(1 - (1 - chances) ** size))
    return float(np.mean([len(set(batch)) for batch in episodes.reshape(-1, size).tolist()])), expected
