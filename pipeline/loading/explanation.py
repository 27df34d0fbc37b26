"""What `WindowLoader.explain` says: how a pass went, and the one change that would help most."""

import math
from dataclasses import dataclass

from playshards.pipeline.loading.planner import POOR_MIXING, Part, Planner
from playshards.pipeline.ordering.epoch_plan import EpochPlan
from playshards.pipeline.ordering.ranks import host_bytes
from playshards.pipeline.reading.frames import ShardFrames
from playshards.shard_tools.sizes import describe_size

_WASTEFUL, _FEW_KEY_FRAMES, _NEGLIGIBLE_WAIT = 1.4, 16, 0.05


@dataclass
class PassRecord:
    """What a loader remembers of its latest pass."""

    plan: EpochPlan
    stored: list[ShardFrames]  # each part's, which count what they decode
    waited: float = 0.0
    seconds: float = 0.0  # both since the first batch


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


def explained(planner: Planner, record: PassRecord, batch_size: int, memory_bytes: int) -> Explanation:
    decoded = needed = 0.0
    work = {}  # per part and camera, the bytes that an epoch decodes
    for part, stored in zip(planner.parts, record.stored):
        if stored.windows and stored.readers:
            camera = max(stored.readers.values(), key=lambda reader: reader.field.frame_bytes).field
            own = stored.decoded[camera.name] / stored.windows * part.quota
            decoded += own
            needed += part.frame_counts[camera.name] / len(part.dataset) * part.quota
            work[part, camera.name] = own * camera.frame_bytes
    decodes, waiting = decoded / (needed or 1), record.waited / (record.seconds or 1)
    mixing = planner.mixing(record.plan, batch_size)
    if planner.shuffle == "streaming" and mixing[0] < POOR_MIXING * mixing[1]:
        advice = 'Use shuffle="auto", which mixes well under any budget.'
    elif waiting < _NEGLIGIBLE_WAIT or not work:
        advice = "Change nothing: the loop hardly waits."
    else:
        advice = _for_speed(planner, decodes, *max(work, key=work.__getitem__))
    return Explanation(memory_bytes, planner.decoded_bytes, decodes, *mixing, record.waited, waiting, advice)


def _for_speed(planner: Planner, decodes: float, part: Part, camera: str) -> str:
    reader, held = part.stored.readers[camera], part.batch_spec().stored.fields[camera]
    everything, room = sum(each.all_bytes() for each in planner.parts), host_bytes() // 2
    if planner.shuffle != "auto" and (decodes > _WASTEFUL or not planner.decoded_bytes):
        return 'Use shuffle="auto", which decodes most frames only once.'
    if planner.decoded_bytes < everything <= room:
        size = math.ceil(everything / 2**20)
        return f'Give decoded_bytes="{size}MiB", which holds all frames, so that later epochs decode none.'
    if decodes > _WASTEFUL and reader.field.codec == "video" and reader.step > _FEW_KEY_FRAMES:
        return (
            f"{camera} has a key frame only every {reader.step} frames. Make a copy whose frames decode "
            "singly, with `playshards convert SHARDS NEW --codec jpeg`."
        )
    if decodes > _WASTEFUL and 2 * planner.decoded_bytes <= room:
        size = min(room, 4 * planner.decoded_bytes) >> 20
        return f'Give a larger budget, such as decoded_bytes="{max(1, size)}MiB", so that less is decoded.'
    if planner.decoded_bytes < everything and 2 * held.frame_bytes < reader.field.frame_bytes:
        return (
            f"{camera} is decoded at {reader.field.frame_bytes // held.frame_bytes} times the size that is "
            "trained on. Make a smaller copy, with `playshards convert SHARDS NEW --resize`."
        )
    if not part.stored.split.store.folder and planner.decoded_bytes < everything:
        return "Give the dataset a cache_dir, so that later epochs read a local disk."
    return "Give this rank more cores, or run the transforms on a GPU with device=."
