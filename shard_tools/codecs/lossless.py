"""Frames of one field to a tar member, `<clip>.<field>.npy.zst`, and a whole member back to an array.

A member is the npy header as one zstd frame, then one zstd frame per chunk. docs/benchmarks.md has
the measurements behind the settings.
"""

import io
from collections.abc import Callable
from functools import partial
from urllib.parse import quote

import numpy as np
import zstandard
from zlib_ng.zlib_ng import crc32

from playshards.shard_tools.codecs.raw_chunks import raw_chunk
from playshards.shard_tools.fields import Field

PROFILES = ("fast", "small")
SUFFIX = ".npy.zst"
IMAGE_CHUNK_FRAMES = 8
LOW_DIMENSIONAL_CHUNK_FRAMES = 32
SHORT_CHUNK_BYTES = 96 << 10
_WORTHWHILE_RATIO = {"fast": 0.75, "small": 0.9}
_RAW_FROM_RATIO = {"fast": 0.9, "small": 1.0}
_GROUPS_PER_TRIAL = 3  # a search for matches that has just failed is not repeated at once

CHUNK = np.dtype([("frames", "u2"), ("offset", "i8"), ("size", "u4"), ("crc32", "u4")])


def check_profile(profile: str) -> None:
    if profile not in PROFILES:
        raise ValueError(f"profile={profile!r} must be one of {PROFILES}")


def member_name(clip_key: str, field: str) -> str:
    return f"{clip_key}.{quote(field, safe='')}{SUFFIX}"


def short_chunk_frames(field: Field) -> int:
    return max(1, SHORT_CHUNK_BYTES // max(1, field.frame_bytes))


def _compressor(field: Field, profile: str, *, long_matches: bool) -> Callable[[memoryview | bytes], bytes]:
    # The window must reach back to the previous video frame, where nearly all matches are.
    window_log = min(27, max(21, (2 * field.frame_bytes).bit_length()))
    settings = partial(zstandard.ZstdCompressionParameters.from_level, window_log=window_log)
    if profile == "small":
        parameters = settings(3, enable_ldm=window_log > 21)
    elif field.low_dimensional:
        parameters = settings(-1)
    else:
        # So low a level finds next to nothing itself, which leaves only long matches: they decode as copies.
        # Their table needs to hold only a few frames, and is quicker for staying in the CPU's cache.
        parameters = settings(
            -1000, enable_ldm=long_matches, ldm_min_match=32, ldm_hash_rate_log=4,
            ldm_hash_log=max(10, field.frame_bytes.bit_length() - 2), ldm_bucket_size_log=3,
        )  # fmt: skip
    return zstandard.ZstdCompressor(compression_params=parameters).compress


class MemberEncoder:
    """Compresses one field of one clip as its frames arrive, holding at most a chunk of them raw."""

    def __init__(self, field: Field, profile: str) -> None:
        self._field, self._profile = field, profile
        self._compress = _compressor(field, profile, long_matches=True)
        self._compress_short = _compressor(field, profile, long_matches=False)
        group = LOW_DIMENSIONAL_CHUNK_FRAMES if field.low_dimensional else IMAGE_CHUNK_FRAMES
        self._waiting = np.empty((group, *field.shape), field.dtype)
        self._count = self._groups_until_trial = 0
        self._chunks: list[tuple[int, bytes]] = []

    def add(self, frame: np.ndarray) -> None:
        self._waiting[self._count] = frame
        self._count += 1
        if self._count == len(self._waiting):
            self._flush()

    def _flush(self) -> None:
        frames, self._count = self._waiting[: self._count], 0
        step = short_chunk_frames(self._field)
        always_together = self._field.low_dimensional or step >= len(frames)
        if always_together or not self._groups_until_trial:
            together = self._compress(frames.reshape(-1).data)
            if always_together or len(together) < _WORTHWHILE_RATIO[self._profile] * frames.nbytes:
                self._chunks.append((len(frames), together))
                return
            self._groups_until_trial = _GROUPS_PER_TRIAL
        self._groups_until_trial -= 1
        # Frames of a moving or noisy camera gain little from sharing a chunk, and short chunks spare a
        # window from reading and decoding its neighbours.
        for begin in range(0, len(frames), step):
            part = frames[begin : begin + step]
            content = part.reshape(-1).view(np.uint8).data
            packed = self._compress_short(content)
            shrunk = len(packed) < _RAW_FROM_RATIO[self._profile] * len(content)
            self._chunks.append((len(part), packed if shrunk else raw_chunk(content)))

    def finish(self) -> tuple[list[bytes], np.ndarray]:
        """The member's bytes in pieces, and its chunks with offsets from its start. Resets the encoder."""
        if self._count:
            self._flush()
        chunks, self._chunks = self._chunks, []
        header = io.BytesIO()
        shape = (sum(frames for frames, _ in chunks), *self._field.shape)
        np.lib.format.write_array_header_1_0(
            header, {"descr": self._field.dtype.str, "fortran_order": False, "shape": shape}
        )
        pieces = [self._compress(header.getvalue())]
        rows, offset, running = [], len(pieces[0]), 0
        for frames, data in chunks:
            # Each checksum continues the previous one, so one pass checks any run of chunks.
            running = crc32(data, running)
            rows.append((frames, offset, len(data), running))
            pieces.append(data)
            offset += len(data)
        return pieces, np.array(rows, dtype=CHUNK)


def decode_member(key: str, data: bytes) -> np.ndarray | None:
    """A handler for `webdataset.WebDataset(...).decode(...)` that turns each member into an array."""
    if not key.endswith(SUFFIX):
        return None
    with zstandard.ZstdDecompressor().stream_reader(data, read_across_frames=True) as member:
        return np.lib.format.read_array(member, allow_pickle=False)
