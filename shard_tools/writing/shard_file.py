"""Frames to one tar shard, and the record of where everything in it lies.

The tar is laid out here with `tarfile`'s headers: importing webdataset's writer would import torch,
at 2 s and 200 MB for each conversion process.
"""

import tarfile
from collections import Counter
from collections.abc import Sequence
from typing import Any, BinaryIO

import numpy as np
from zlib_ng.zlib_ng import crc32

from playshards.shard_tools import limits
from playshards.shard_tools.codecs.images import resized
from playshards.shard_tools.codecs.interface import CHUNK
from playshards.shard_tools.codecs.table import CODECS, member_name
from playshards.shard_tools.fields import Field, Frame, StoredFrame, Value
from playshards.shard_tools.format.contents import ShardRecord
from playshards.shard_tools.format.manifest import Shard
from playshards.shard_tools.format.pixel_scales import may_be_float_camera, scale_of
from playshards.shard_tools.format.statistics import Moments, has_statistics, merge_into

CLIP_FRAMES = 256
CLIP_BYTES = 192 * limits.MIB
CLIPS_PER_SHARD = 16
_CHEAP_CUT = 0.03  # the share of a clip's bytes that the next clip may have to store again


def clip_length(fields: Sequence[Field]) -> int:
    """Frames in a full clip: fewer where frames are so large that a clip would strain memory."""
    fitting = CLIP_BYTES // max(1, sum(field.frame_bytes for field in fields if field.codec != "video"))
    return min(CLIP_FRAMES, max(8, fitting // 8 * 8))


def fewest_clips(fields: Sequence[Field]) -> int:
    """The clips that a shard should have at least. A shard that starts between key frames repeats a GOP."""
    if any(field.codec == "video" for field in fields):
        return CLIPS_PER_SHARD
    return 1


def continued_content(content: int, frame_id: int, frame: Frame, fields: Sequence[Field]) -> int:
    """Add a frame to the checksum that tells whether a source still holds what a shard does."""
    content = crc32(frame_id.to_bytes(8, "little"), content)
    for field in fields:
        if isinstance(value := frame.get(field.name), StoredFrame):
            content = crc32(value.fingerprint(), content)
        elif value is not None:
            content = crc32(np.ascontiguousarray(value).reshape(-1).data, content)
    return content


class ShardFile:
    """Writes clips to an open file. The same frames always give the same bytes.

    `fields` are as they are to be stored, and frames are as the source gives them. `content` continues the
    content checksum of earlier frames.
    """

    def __init__(
        self, file: BinaryIO, name: str, fields: Sequence[Field], profile: str, content: int = 0
    ) -> None:
        self._file = file
        self._name = name
        self._fields = fields
        self._encoders = [CODECS[field.codec].encoder(field, profile) for field in fields]
        self._has_video = any(field.codec == "video" for field in fields)
        self._size = 0
        self._crc32 = 0
        self._content = content
        self._clips: list[list[int]] = []
        self._clip_open = self._cut_wanted = False
        self._chunks: list[list[np.ndarray]] = [[] for _ in fields]
        self._streams: dict[str, dict[str, Any]] = {}
        self._values: dict[str, list[np.ndarray]] = {f.name: [] for f in fields if has_statistics(f)}
        self._moments: dict[str, Moments] = {}
        self._scales = {field.name: Counter[str]() for field in fields if may_be_float_camera(field)}

    def add(self, frame_id: int, frame: Frame) -> None:
        """Append a frame to the open clip. A short field that the frame lacks is stored as zeros."""
        values = [
            resized(field, frame[field.name]) if field.name in frame else np.zeros(field.shape, field.dtype)
            for field in self._fields
        ]
        if self._clip_open and self._has_video and self._cuts_before(frame_id, values):
            self.end_clip(force=True)
        if not self._clip_open:
            self._clips.append([frame_id, frame_id])
            self._clip_open = True
        self._clips[-1][1] = frame_id
        self._content = continued_content(self._content, frame_id, frame, self._fields)
        for field, encoder, value in zip(self._fields, self._encoders, values):
            encoder.add(value)
            if field.name in self._scales:
                self._scales[field.name][scale_of(np.asarray(value))] += 1
        for name in self._values.keys() & frame.keys():
            self._values[name].append(np.array(frame[name]))

    def end_clip(self, force: bool = False) -> None:
        """End the open clip. With video, that waits for a frame at or near a key frame, unless forced."""
        self._cut_wanted = self._clip_open and self._has_video and not force
        if self._cut_wanted or not self._clip_open:
            return
        self._clip_open = False
        for field, encoder, chunks in zip(self._fields, self._encoders, self._chunks):
            parts, rows, streams = encoder.finish()
            member = tarfile.TarInfo(member_name(f"{self._clips[-1][0]:09d}", field))
            member.size = sum(map(len, parts))
            self._write(member.tobuf(tarfile.PAX_FORMAT))
            rows["offset"] += self._size
            chunks.append(rows)
            self._streams.update(streams)
            for part in (*parts, bytes(-member.size % tarfile.BLOCKSIZE)):
                self._write(part)
        merge_into(self._moments, {name: Moments.of(np.stack(v)) for name, v in self._values.items() if v})
        self._values = {name: [] for name in self._values}

    def finish(self) -> ShardRecord:
        self.end_clip(force=True)
        self._write(bytes(2 * tarfile.BLOCKSIZE))
        file = Shard(self._name, self._size, self._crc32, self._content)
        clips = np.array(self._clips, np.int64).reshape(-1, 2)
        chunks = [np.concatenate(rows) if rows else np.empty(0, CHUNK) for rows in self._chunks]
        return ShardRecord(file, clips, chunks, self._moments, self._streams, self._scales)

    def _cuts_before(self, frame_id: int, values: list[Value]) -> bool:
        pairs = list(zip(self._encoders, values))
        if frame_id != self._clips[-1][1] + 1 or not all(encoder.can_follow(v) for encoder, v in pairs):
            return True
        if not self._cut_wanted:
            return False
        cost = sum(encoder.cost_of_cut(value) for encoder, value in pairs)
        return cost <= _CHEAP_CUT * sum(encoder.held_bytes for encoder in self._encoders)

    def _write(self, data: bytes) -> None:
        self._file.write(data)
        self._size += len(data)
        self._crc32 = crc32(data, self._crc32)
