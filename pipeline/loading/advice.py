"""What a pass's frames cost, in words, and the one change that would help most."""

import shlex
from collections.abc import Sequence

from playshards.pipeline.loading.planner import Planner
from playshards.pipeline.ordering.ranks import host_bytes
from playshards.pipeline.reading.frames import ShardFrames
from playshards.pipeline.reading.source import FrameSource
from playshards.shard_tools.sizes import ceil_div, describe_size
from playshards.shard_tools.storage import cache_folder
from playshards.shard_tools.storage.machine import memory_limit

WASTEFUL_DECODES = 1.4

_FEW_KEY_FRAMES = 16
_MOST_OF_MEMORY = 0.8  # the share that the cache can have, before its pages are read from the disk again
_SMALL_SIZE = (224, 224)


def cached_share(parts: Sequence[FrameSource]) -> float:
    """The share of all frames, by their size, that have a place in the frame cache."""
    wanted = sum(part.cached.wanted_bytes() for part in parts)
    if not wanted:
        return 0.0
    return 1 - sum(part.cached.lacking_bytes() for part in parts) / wanted


def describe_cache(parts: Sequence[FrameSource]) -> str:
    """What fits the frame cache, and where that lies."""
    used = [part.cached for part in parts if part.cached.folder]
    if not used:
        if any(part.stored.large_fields() for part in parts):
            return "The frame cache is off."
        return "The frame cache is not needed, since all fields stay in memory."
    neediest = max(used, key=lambda cached: (bool(cached.trouble), cached.lacking_bytes()))
    if neediest.room is None:
        return f"The frame cache in {neediest.folder} holds nothing: {neediest.trouble}."
    size = describe_size(sum(cached.wanted_bytes() for cached in used), binary=True)
    share = cached_share(parts)
    if share == 1:
        return f"All {size} of frames fit the frame cache in {neediest.folder}."
    limit = f"it may hold {describe_size(neediest.room.bytes, binary=True)}, which is {neediest.room.cause}"
    return (
        f"{int(100 * share)}% of the {size} of frames fit the frame cache in {neediest.folder}: "
        f"{neediest.trouble or limit}."
    )


def opening_line(planner: Planner, parts: Sequence[FrameSource]) -> str:
    if cached_share(parts) == 1:
        outlook = "Each is decoded once on this machine."
    elif all(part.holds_all() for part in parts):
        outlook = "Each rank keeps the frames that it lacks in its own memory."
    else:
        outlook = f"Frames that it lacks are decoded in every epoch. {for_fewer_decodes(planner, parts)}"
    return f"{describe_cache(parts)} {outlook}"


def cause_of_wait(parts: Sequence[FrameSource] | None) -> str:
    """Why a first batch is late. `parts` is None while the pass is being planned."""
    if parts is None:
        return (
            "the indexes are being read and the epoch is being planned, which takes longer for more frames."
        )
    causes = []
    for part in parts:
        store = part.stored.split.store
        if not store.folder:
            causes.append(f"frames are being fetched from {store.where('')}")
        if part.memory.wave_bytes and not part.holds_all():
            size = describe_size(part.memory.wave_bytes // 2, binary=True)
            causes.append(f"a first wave of up to {size} is being decoded, so that batches mix well")
        if part.stored.readers and _has_few_key_frames(part.stored):
            causes.append(_describe_key_frames(part.stored))
    if not causes:
        return "its frames are being read, decoded and transformed."
    return "; ".join(list(dict.fromkeys(causes))[:3]) + "."


def for_fewer_decodes(planner: Planner, parts: Sequence[FrameSource], decodes: float = 1.0) -> str:
    """The best change where not all frames are held. `decodes` is how often an epoch decodes each."""
    if advice := _for_more_cache(planner, parts):
        return advice
    quotas = [part.quota for part in planner.parts()]
    unheld = [(part.stored, quota) for part, quota in zip(parts, quotas) if not part.holds_all()]
    stored, _ = max(
        unheld, key=lambda pair: pair[0].readers[largest_field(pair[0])].field.frame_bytes * pair[1]
    )
    camera = largest_field(stored)
    everything = sum(part.all_bytes for part in planner.parts())
    own_room = host_bytes() // 2
    if decodes > WASTEFUL_DECODES and planner.shuffle == "global":
        return 'Use shuffle="auto", which decodes most frames only once.'
    if planner.decoded_bytes < everything <= own_room:
        return f"Give decoded_bytes={_as_argument(everything)}, so that each rank holds all frames."
    if _has_few_key_frames(stored):
        return (
            f"{_describe_key_frames(stored)}. Make a copy whose frames decode singly, with "
            f"`playshards convert SHARDS NEW --codec {shlex.quote(camera)}=jpeg`."
        )
    if decodes > WASTEFUL_DECODES and 2 * planner.decoded_bytes <= own_room:
        larger = _as_argument(min(own_room, 4 * planner.decoded_bytes))
        return f"Give a larger budget, such as decoded_bytes={larger}, so that less is decoded."
    if size := _smaller_size(stored):
        name = shlex.quote(camera)
        return (
            "Train on a small copy, which decodes several times as fast: "
            f"`playshards convert SHARDS NEW --resize {name}={size[0]}x{size[1]} --codec {name}=jpeg`."
        )
    if stored.split.store.fetches_every_read:
        return "Give the dataset a cache_dir, so that later epochs read a local disk."
    return "Give this job more memory, or more cores."


def largest_field(stored: ShardFrames) -> str:
    return max(stored.readers, key=lambda name: stored.readers[name].field.frame_bytes)


def _for_more_cache(planner: Planner, parts: Sequence[FrameSource]) -> str | None:
    """How the frame cache would hold all frames, if the job's memory can."""
    needed = 0
    for part, planned in zip(parts, planner.parts()):
        needed += part.cached.wanted_bytes() or planned.all_bytes
    if needed > _MOST_OF_MEMORY * memory_limit().bytes:
        return None
    cached = next(part.cached for part in parts if not part.holds_all())
    if cached.folder is None:
        return "Leave out frame_cache_bytes=0, so that later epochs decode less."
    if cached.room is None or cached.trouble or cached.room.cause in cache_folder.LIMITS_OF_THE_PLACE:
        size = describe_size(2 * needed, binary=True)
        return f"Give frame_cache_dir, a folder on a local disk with {size} free, to hold all frames."
    lacking = sum(part.cached.lacking_bytes() for part in parts)
    # Other data may share the cache, and the lists of its rows take a little room too.
    enough = (cached.room.bytes + lacking) * 101 // 100
    return f"Give frame_cache_bytes={_as_argument(enough)}, to hold all frames."


def _has_few_key_frames(stored: ShardFrames) -> bool:
    reader = stored.readers[largest_field(stored)]
    return reader.field.codec == "video" and reader.step > _FEW_KEY_FRAMES


def _describe_key_frames(stored: ShardFrames) -> str:
    camera = largest_field(stored)
    return f"{camera} has a key frame only every {stored.readers[camera].step} frames"


def _smaller_size(stored: ShardFrames) -> tuple[int, ...] | None:
    """The size that a camera is trained on, or else a usual one, if it is stored at twice that or more."""
    camera = largest_field(stored)
    shape = stored.readers[camera].field.shape
    size: tuple[int, ...] = _SMALL_SIZE
    if camera in stored.steps:
        size = stored.steps[camera].steps.size(*shape[:2])
    if len(shape) == 3 and shape[0] * shape[1] >= 2 * size[0] * size[1]:
        return size
    return None


def _as_argument(size: int) -> str:
    return f'"{ceil_div(size, 1 << 20)}MiB"'
