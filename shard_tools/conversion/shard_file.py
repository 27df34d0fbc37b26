"""Frames to one tar shard, and the record of where everything in it lies.

The tar is laid out here with `tarfile`'s headers: importing webdataset's writer would import torch,
at 2 s and 200 MB for each conversion process.
"""

import io
import json
import tarfile
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import BinaryIO

import numpy as np
from zlib_ng.zlib_ng import crc32

from playshards.shard_tools import limits
from playshards.shard_tools.codecs.lossless import CHUNK, MemberEncoder, member_name
from playshards.shard_tools.fields import Field, Frame
from playshards.shard_tools.format.manifest import Shard
from playshards.shard_tools.format.statistics import Moments, has_statistics, merge_into

CLIP_FRAMES = 256
CLIP_BYTES = 192 * limits.MIB
CLIPS_PER_SHARD = 16


def clip_length(fields: Sequence[Field]) -> int:
    """Frames in a full clip: fewer where frames are so large that a clip would strain memory."""
    fitting = CLIP_BYTES // max(1, sum(field.frame_bytes for field in fields))
    return min(CLIP_FRAMES, max(8, fitting // 8 * 8))


def continued_content(content: int, frame_id: int, frame: Frame, fields: Sequence[Field]) -> int:
    """Add a frame to the checksum that tells whether a source still holds what a shard does."""
    content = crc32(frame_id.to_bytes(8, "little"), content)
    for field in fields:
        if field.name in frame:
            content = crc32(np.ascontiguousarray(frame[field.name]).reshape(-1).data, content)
    return content


@dataclass(frozen=True)
class ShardRecord:
    """What the tables need to know about one shard."""

    file: Shard
    clips: np.ndarray  # ranges of frame ids
    chunks: list[np.ndarray]  # per field, rows of CHUNK
    moments: dict[str, Moments]

    def to_bytes(self, notes: dict[str, object]) -> bytes:
        moments = {name: asdict(value) for name, value in self.moments.items()}
        text = json.dumps({"file": asdict(self.file), "moments": moments, "notes": notes})
        packed = io.BytesIO()
        np.savez(packed, *self.chunks, clips=self.clips, text=np.frombuffer(text.encode(), np.uint8))
        return packed.getvalue()

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, np.ndarray]) -> tuple["ShardRecord", dict]:
        body = json.loads(arrays["text"].tobytes())
        chunks = [arrays[f"arr_{number}"] for number in range(len(arrays) - 2)]
        moments = {name: Moments(**value) for name, value in body["moments"].items()}
        return cls(Shard(**body["file"]), arrays["clips"], chunks, moments), body["notes"]


class ShardFile:
    """Writes clips to an open file. The same frames always give the same bytes."""

    def __init__(self, file: BinaryIO, name: str, fields: Sequence[Field], profile: str) -> None:
        self._file, self._name, self._fields = file, name, fields
        self._encoders = [MemberEncoder(field, profile) for field in fields]
        self._size = self._crc32 = self._content = 0
        self._clips: list[list[int]] = []
        self._clip_open = False
        self._chunks: list[list[np.ndarray]] = [[np.empty(0, CHUNK)] for _ in fields]
        self._values: dict[str, list[np.ndarray]] = {f.name: [] for f in fields if has_statistics(f)}
        self._moments: dict[str, Moments] = {}

    def add(self, frame_id: int, frame: Frame) -> None:
        """Append a frame to the open clip. A short field that the frame lacks is stored as zeros."""
        if not self._clip_open:
            self._clips.append([frame_id, frame_id])
            self._clip_open = True
        self._clips[-1][1] = frame_id
        self._content = continued_content(self._content, frame_id, frame, self._fields)
        for field, encoder in zip(self._fields, self._encoders):
            value = frame.get(field.name)
            encoder.add(np.zeros(field.shape, field.dtype) if value is None else value)
            if value is not None and field.name in self._values:
                self._values[field.name].append(value.copy())

    def end_clip(self) -> None:
        if not self._clip_open:
            return
        self._clip_open = False
        for field, encoder, chunks in zip(self._fields, self._encoders, self._chunks):
            pieces, rows = encoder.finish()
            member = tarfile.TarInfo(member_name(f"{self._clips[-1][0]:09d}", field.name))
            member.size = sum(map(len, pieces))
            self._write(member.tobuf(tarfile.PAX_FORMAT))
            rows["offset"] += self._size
            chunks.append(rows)
            for piece in (*pieces, bytes(-member.size % tarfile.BLOCKSIZE)):
                self._write(piece)
        merge_into(self._moments, {name: Moments.of(np.stack(v)) for name, v in self._values.items() if v})
        self._values = {name: [] for name in self._values}

    def finish(self) -> ShardRecord:
        self.end_clip()
        self._write(bytes(2 * tarfile.BLOCKSIZE))
        file = Shard(self._name, self._size, self._crc32, self._content)
        clips = np.array(self._clips, np.int64).reshape(-1, 2)
        return ShardRecord(file, clips, [np.concatenate(rows) for rows in self._chunks], self._moments)

    def _write(self, data: bytes) -> None:
        self._file.write(data)
        self._size += len(data)
        self._crc32 = crc32(data, self._crc32)
