"""Limits on what a dataset may hold, checked before memory is spent, and on the cores that a process has."""

import os

from playshards.shard_tools.errors import ShardError

MIB = 1 << 20

FRAME_BYTES = 64 * MIB  # a CALVIN frame has 0.6 MiB
METADATA_BYTES = 1024 * MIB  # ABCD's annotations with the widest embeddings have about 100 MiB
MANIFEST_BYTES = 64 * MIB
MANIFEST_VALUES = 3 * 10**6  # a shard takes four; parsed, each needs some 100 bytes
YAML_BYTES = 4 * MIB
FIELDS = 1024
FRAMES = 10**9  # in one split; ABCD has 2.3 million
CHUNK_BYTES = 1024 * MIB  # of an HDF5 or Zarr array, unpacked; PushT's largest has 17 MiB
VALUE_NUMBERS = 1024
VALUE_CHARACTERS = 4096  # of one value of an episode; larger ones are named
FRAME_ID = 10**15
EPISODES = 2_000_000  # in one split; the largest in Open X-Embodiment has under a million
ARRAYS = 16 * FIELDS  # in one npz, of which --fields may choose some
RECORD_FILES = 99_999  # in one RLDS split, whose names count them in five digits
FOLDER_DEPTH = 64
SIDE_FILES = 10_000
SIDE_BYTES = 128 * MIB  # CALVIN has five, of a few kB
UNPACKED_BYTES = 128 * MIB
UNPACKED_RATIO = 500  # beyond the first, only constant data shrinks that much


def check_size(size: int, limit: int, what: str) -> None:
    if size > limit:
        raise ShardError(f"{what} takes {size / MIB:,.0f} MiB, above the limit of {limit // MIB:,} MiB")


def check_unpacked(size: int, packed_size: int, what: str) -> None:
    """Refuse a small input that stands for a huge one."""
    limit = UNPACKED_BYTES + UNPACKED_RATIO * packed_size
    check_size(size, limit, f"{what}, unpacked from {packed_size:,} bytes,")


def check_count(count: int, limit: int, things: str, where: str) -> None:
    if count > limit:
        raise ShardError(f"{where} has {count:,} {things}, above the limit of {limit:,}")


def available_cores() -> int:
    """The cores this process may use, which under Slurm are fewer than the machine's."""
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1
