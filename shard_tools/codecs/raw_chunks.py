"""Chunks that would not shrink, as a noisy camera's: zstd frames of uncompressed blocks (RFC 8878).

Their headers follow from their size alone, so a reader knows where the pixels lie without parsing.
"""

import struct
from functools import lru_cache
from typing import NamedTuple

from playshards.shard_tools.codecs.interface import InPlace

_BLOCK_BYTES = 128 << 10  # zstd's largest
_FRAME_HEADER = struct.Struct("<LBL")
_MAGIC, _ONE_SEGMENT_WITH_SIZE = 0xFD2FB528, 0xA0
_MOST_BLOCKS = 512  # with their headers, as many buffers as one read can fill
_DISCARDED = [memoryview(bytearray(size)) for size in range(16)]  # never read, so threads may share them


class RawLayout(NamedTuple):
    """A run of equal chunks, as a header and a span of the decoded bytes for each block."""

    headers: list[bytes]
    spans: list[slice]
    stored_bytes: int


@lru_cache(256)
def raw_layout(chunk_bytes: int, chunks: int = 1) -> RawLayout:
    headers, spans = [], []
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
