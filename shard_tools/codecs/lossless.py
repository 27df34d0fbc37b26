"""The lossless codec: arrays of any dtype and shape, under zstd.

A member is the npy header as one zstd frame, then one zstd frame per chunk. A chunk that would not shrink, as
a noisy camera's, is *raw*: a frame of uncompressed blocks (RFC 8878). Its headers follow from its size alone,
so a reader knows where the pixels lie without parsing. benchmarks/codec_choices.py measures the settings.
"""

import io
import struct
import threading
from collections.abc import Callable
from functools import lru_cache, partial
from typing import NamedTuple

import numpy as np
import zstandard

from playshards.shard_tools.codecs import interface
from playshards.shard_tools.codecs.interface import Decoder, Encoder, InPlace, Member, Piece, Slots
from playshards.shard_tools.errors import UndecodableError
from playshards.shard_tools.fields import Field, Value

PROFILES = ("fast", "small")
IMAGE_CHUNK_FRAMES = 8
LOW_DIMENSIONAL_CHUNK_FRAMES = 32
SHORT_CHUNK_BYTES = 96 << 10
_WORTHWHILE_RATIO = {"fast": 0.75, "small": 0.9}
_RAW_FROM_RATIO = {"fast": 0.9, "small": 1.0}
_GROUPS_PER_TRIAL = 3  # a search for matches that has just failed is not repeated at once
_CHEAP_SURPLUS = 3
_SCRATCH_BYTES = 2 << 20
_BLOCK_BYTES = 128 << 10  # zstd's largest
_FRAME_HEADER = struct.Struct("<LBL")
_MAGIC = 0xFD2FB528
_ONE_SEGMENT_WITH_SIZE = 0xA0
_MOST_BLOCKS = 512  # with their headers, as many buffers as one read can fill
_DISCARDED = [memoryview(bytearray(size)) for size in range(16)]  # never read, so threads may share them


def check_profile(profile: str) -> None:
    if profile not in PROFILES:
        raise ValueError(f"profile={profile!r} must be one of {PROFILES}")


def short_chunk_frames(field: Field) -> int:
    return max(1, SHORT_CHUNK_BYTES // max(1, field.frame_bytes))


class RawLayout(NamedTuple):
    """A run of equal chunks, as a header and a span of the decoded bytes for each block."""

    headers: list[bytes]
    spans: list[slice]
    stored_bytes: int


@lru_cache(256)
def raw_layout(chunk_bytes: int, chunks: int = 1) -> RawLayout:
    headers = []
    spans = []
    for origin in range(0, chunks * chunk_bytes, chunk_bytes):
        for begin in range(0, chunk_bytes, _BLOCK_BYTES):
            end = min(chunk_bytes, begin + _BLOCK_BYTES)
            opening = b"" if begin else _FRAME_HEADER.pack(_MAGIC, _ONE_SEGMENT_WITH_SIZE, chunk_bytes)
            headers.append(opening + ((end - begin) << 3 | (end == chunk_bytes)).to_bytes(3, "little"))
            spans.append(slice(origin + begin, origin + end))
    return RawLayout(headers, spans, chunks * chunk_bytes + sum(map(len, headers)))


def raw_chunk(content: memoryview) -> bytes:
    headers, spans, _ = raw_layout(len(content))
    return b"".join(part for header, span in zip(headers, spans) for part in (header, content[span]))


def raw_targets(chunk_bytes: int, chunks: int, size: int, target: memoryview) -> InPlace | None:
    """How to read a run of raw chunks straight into the target, if `size` stored bytes could be one.

    Its checksum is taken with the headers that we expect, so a match also proves that it was raw.
    """
    one = raw_layout(chunk_bytes)
    if size != chunks * one.stored_bytes or chunks * len(one.spans) > _MOST_BLOCKS:
        return None
    headers, spans, _ = raw_layout(chunk_bytes, chunks)
    buffers = 2 * [target[span] for span in spans]
    buffers[::2], buffers[1::2] = [_DISCARDED[len(header)] for header in headers], buffers[: len(spans)]
    checked: list[bytes | memoryview] = [*buffers]
    checked[::2] = headers
    return InPlace(buffers, checked)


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
            -1000,
            enable_ldm=long_matches,
            ldm_min_match=32,
            ldm_hash_rate_log=4,
            ldm_hash_log=max(10, field.frame_bytes.bit_length() - 2),
            ldm_bucket_size_log=3,
        )
    return zstandard.ZstdCompressor(compression_params=parameters).compress


class LosslessEncoder(Encoder):
    """Compresses one field of one clip as its frames arrive, holding at most a chunk of them raw."""

    def __init__(self, field: Field, profile: str) -> None:
        self._field = field
        self._profile = profile
        self._compress = _compressor(field, profile, long_matches=True)
        self._compress_short = _compressor(field, profile, long_matches=False)
        group = LOW_DIMENSIONAL_CHUNK_FRAMES if field.low_dimensional else IMAGE_CHUNK_FRAMES
        self._waiting = np.empty((group, *field.shape), field.dtype)
        self._count = self._groups_until_trial = 0
        self._chunks: list[tuple[int, bytes]] = []

    @property
    def held_bytes(self) -> int:
        return sum(len(data) for _, data in self._chunks)

    def add(self, value: Value) -> None:
        self._waiting[self._count] = value
        self._count += 1
        if self._count == len(self._waiting):
            self._flush()

    def _flush(self) -> None:
        frames = self._waiting[: self._count]
        self._count = 0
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

    def finish(self) -> Member:
        if self._count:
            self._flush()
        chunks = self._chunks
        self._chunks = []
        header = io.BytesIO()
        shape = (sum(frames for frames, _ in chunks), *self._field.shape)
        np.lib.format.write_array_header_1_0(
            header, {"descr": self._field.dtype.str, "fortran_order": False, "shape": shape}
        )
        opening = self._compress(header.getvalue())
        return Member([opening, *(data for _, data in chunks)], interface.chunk_rows(chunks, len(opening)))


class _ThreadDecompressor(threading.local):
    def __init__(self) -> None:
        self.open_stream = zstandard.ZstdDecompressor().stream_reader


_per_thread = _ThreadDecompressor()


class LosslessDecoder(Decoder):
    """Relies on being given pieces from last to first. The unwanted frames at a chunk's start can then go
    into the slots before the wanted ones, which are written later, and nothing has to be copied twice.
    """

    joins_chunks = True

    def in_place(self, size: int, pieces: list[Piece], slots: Slots) -> InPlace | None:
        _, _, frames, skip, count, slot, repeats = pieces[0]
        begin = slot - slots.first - skip
        if slots.steps:
            return None
        if size <= frames * slots.stride or len(pieces) > 1 or begin < 0 or frames > skip + count + repeats:
            return None
        chunks, rest = divmod(frames, step := short_chunk_frames(self.field))
        target = slots.memory[begin * slots.stride :]
        if rest:
            return None
        return raw_targets(step * slots.stride, chunks, size, target)

    def decode(self, data: memoryview | None, pieces: list[Piece], slots: Slots) -> None:
        # Decoding empties the CPU's caches, so each Python call here costs several times the usual.
        # Hence the plain locals and memoryviews.
        frame_array, memory, stride, first_slot, steps = slots
        try:
            for begin, end, frames, skip, count, slot, repeats in reversed(pieces):
                slot -= first_slot
                if data is not None and steps:
                    self._through(slots, data[begin:end], skip, frame_array[slot : slot + count])
                elif data is not None:
                    # Stopping inside a chunk costs zstd an inner copy, dearer than a few more frames.
                    surplus = frames - skip - count
                    stop = slot + count + (surplus if surplus <= min(repeats, _CHEAP_SURPLUS) else 0)
                    target = memory[(slot - skip if skip <= slot else slot) * stride : stop * stride]
                    stream = _per_thread.open_stream(data[begin:end], end - begin, True)
                    if skip > slot:
                        stream.seek(skip * stride)
                    # zstandard reports truncated input only through a short count.
                    if stream.readinto(target) != len(target):
                        raise UndecodableError("a chunk is shorter than the index says")
                if repeats:
                    frame_array[slot + count : slot + count + repeats] = frame_array[slot + count - 1]
        except zstandard.ZstdError as error:
            raise UndecodableError(error) from None

    def _through(self, slots: Slots, data: memoryview, skip: int, out: np.ndarray) -> None:
        assert slots.steps
        group = max(1, _SCRATCH_BYTES // self.field.frame_bytes)
        stream = _per_thread.open_stream(data, len(data), True)
        stream.seek(skip * self.field.frame_bytes)
        for part in (out[begin : begin + group] for begin in range(0, len(out), group)):
            frames = slots.scratch(self.field, len(part))
            if stream.readinto(frames.reshape(-1).view(np.uint8).data) != frames.nbytes:
                raise UndecodableError("a chunk is shorter than the index says")
            slots.steps.apply(frames, part)


def _decode_member(data: bytes) -> np.ndarray:
    with zstandard.ZstdDecompressor().stream_reader(data, read_across_frames=True) as member:
        return np.lib.format.read_array(member, allow_pickle=False)


CODEC = interface.Codec(".npy.zst", LosslessEncoder, LosslessDecoder, _decode_member)
