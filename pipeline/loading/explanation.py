"""What `WindowLoader.explain` says: how a pass went, and the one change that would help most."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from playshards.pipeline.loading.planner import Planner
from playshards.pipeline.ordering.part import Part
from playshards.pipeline.ordering.plan import Plan
from playshards.pipeline.ordering.ranks import host_bytes
from playshards.pipeline.reading.frames import ShardFrames
from playshards.shard_tools.sizes import describe_size

_WASTEFUL_DECODES = 1.4
_FEW_KEY_FRAMES = 16
_NEGLIGIBLE_WAIT = 0.05
_POOR_MIXING = 0.75  # of a global shuffle's episodes per batch
_JUDGED_BATCHES = 100


@dataclass
class PassRecord:
    """What a loader remembers of its latest pass. The times count from the first batch."""

    plan: Plan
    stored: list[ShardFrames]  # each part's, which count what they decode
    held_bytes: Callable[[], int]
    waited: float = 0.0
    seconds: float = 0.0

    def end(self) -> None:
        """Keep the last figure, and let go of the pass."""
        held = self.held_bytes()
        self.held_bytes = lambda: held


@dataclass(frozen=True)
class Explanation:
    """How a loader's current or latest pass went. It prints as a few plain lines.

    Attributes:
        memory_bytes: The decoded frames that are held. The batches in flight come on top.
        budget_bytes: The stream's `decoded_bytes`, or 0.
        decodes_per_frame: How often an epoch decodes each frame of the largest camera, counting frames
            that are decoded only to reach a later one. Frames kept from earlier epochs lower it.
        episodes_per_batch: The mean number of distinct episodes in a batch.
        global_episodes_per_batch: The same under a global shuffle.
        waited_seconds: How long the loop has waited for batches after the first.
        waited_fraction: The same, as a share of the time since then.
        advice: The one change that would help most.

    Example:
        >>> print(loader.explain())
    """

    memory_bytes: int
    budget_bytes: int
    decodes_per_frame: float
    episodes_per_batch: float
    global_episodes_per_batch: float
    waited_seconds: float
    waited_fraction: float
    advice: str

    def __str__(self) -> str:
        held, budget = (describe_size(size, binary=True) for size in (self.memory_bytes, self.budget_bytes))
        return (
            f"Memory: {held} of decoded frames, of a budget of {budget}.\n"
            f"Decoding: each frame is decoded {self.decodes_per_frame:.2f} times per epoch.\n"
            f"Mixing: a batch has {self.episodes_per_batch:.1f} episodes, and "
            f"{self.global_episodes_per_batch:.1f} under a global shuffle.\n"
            f"Waiting: {self.waited_seconds:.1f} s after the first batch, which is "
            f"{self.waited_fraction:.0%} of the time.\n"
            f"Advice: {self.advice}"
        )


def explained(planner: Planner, record: PassRecord, batch_size: int) -> Explanation:
    decoded = 0.0
    needed = 0.0
    work = []  # for each part: the bytes that an epoch decodes of its largest camera, and that camera
    for part, stored in zip(planner.parts(), record.stored):
        if stored.windows and stored.readers:
            camera = max(stored.readers.values(), key=lambda reader: reader.field.frame_bytes).field
            own = stored.decoded[camera.name] / stored.windows * part.quota
            decoded += own
            needed += part.frame_counts[camera.name] / len(part.spec) * part.quota
            work.append((own * camera.frame_bytes, stored, camera.name))
    decodes = decoded / (needed or 1)
    waiting = record.waited / (record.seconds or 1)
    episodes, global_episodes = episodes_per_batch(planner.parts(), record.plan, batch_size)
    if planner.shuffle == "streaming" and episodes < _POOR_MIXING * global_episodes:
        advice = 'Use shuffle="auto", which mixes well under any budget.'
    elif waiting < _NEGLIGIBLE_WAIT or not work:
        advice = "Change nothing: the loop hardly waits."
    else:
        _, stored, name = max(work, key=lambda entry: entry[0])
        advice = _for_speed(planner, decodes, stored, name)
    return Explanation(
        record.held_bytes(),
        planner.decoded_bytes,
        decodes,
        episodes,
        global_episodes,
        record.waited,
        waiting,
        advice,
    )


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
        of_range = np.unique(part.spec.bounds.episode_lasts, return_inverse=True)[1]
        of_window = of_range[part.spec.table.owners]
        episodes[own] = of_window[share.idx[places]] * len(parts) + number
        mass = np.bincount(of_window, part.weights)
        chances = mass / mass.sum() * part.quota / total
        expected += float(np.sum(1 - (1 - chances) ** size))
    return float(np.mean([len(set(batch)) for batch in episodes.reshape(-1, size).tolist()])), expected


def _for_speed(planner: Planner, decodes: float, stored: ShardFrames, camera: str) -> str:
    reader = stored.readers[camera]
    held = stored.fields[camera]
    everything = sum(part.all_bytes for part in planner.parts())
    room = host_bytes() // 2
    if planner.shuffle == "global" and decodes > _WASTEFUL_DECODES:
        return 'Use shuffle="auto", which decodes most frames only once.'
    if planner.decoded_bytes < everything <= room:
        size = math.ceil(everything / 2**20)
        return f'Give decoded_bytes="{size}MiB", which holds all frames, so that later epochs decode none.'
    if decodes > _WASTEFUL_DECODES and reader.field.codec == "video" and reader.step > _FEW_KEY_FRAMES:
        return (
            f"{camera} has a key frame only every {reader.step} frames. Make a copy whose frames decode "
            "singly, with `playshards convert SHARDS NEW --codec jpeg`."
        )
    if decodes > _WASTEFUL_DECODES and 2 * planner.decoded_bytes <= room:
        size = min(room, 4 * planner.decoded_bytes) >> 20
        return f'Give a larger budget, such as decoded_bytes="{max(1, size)}MiB", so that less is decoded.'
    if planner.decoded_bytes < everything and 2 * held.frame_bytes < reader.field.frame_bytes:
        return (
            f"{camera} is decoded at {reader.field.frame_bytes // held.frame_bytes} times the size that is "
            "trained on. Make a smaller copy, with `playshards convert SHARDS NEW --resize`."
        )
    if not stored.split.store.folder and planner.decoded_bytes < everything:
        return "Give the dataset a cache_dir, so that later epochs read a local disk."
    return "Give this rank more cores, or run the transforms on a GPU with device=."
