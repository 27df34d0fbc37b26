"""The records of written shards, gathered into tables and a manifest."""

import io
import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any

import numpy as np

from playshards.shard_tools import ranges
from playshards.shard_tools.codecs.interface import Streams
from playshards.shard_tools.errors import ShardError
from playshards.shard_tools.fields import Field, check_fields
from playshards.shard_tools.format import pixel_scales
from playshards.shard_tools.format.episode_values import EpisodeValues, add_episode_values
from playshards.shard_tools.format.manifest import Manifest, Shard, checksum_of
from playshards.shard_tools.format.pixel_scales import ScaleCounts, may_be_float_camera
from playshards.shard_tools.format.split import Split
from playshards.shard_tools.format.statistics import Moments, merge_into
from playshards.shard_tools.format.tables import Files, add_table
from playshards.shard_tools.storage.store import StoredFile


@dataclass(frozen=True)
class ShardRecord:
    """What the tables need to know about one shard."""

    file: Shard
    clips: np.ndarray  # ranges of frame ids
    chunks: list[np.ndarray]  # per field, its rows of the index
    moments: dict[str, Moments]
    streams: Streams = field(default_factory=dict)
    scales: Mapping[str, ScaleCounts] = field(default_factory=dict)  # of its float cameras

    def to_bytes(self, notes: dict[str, object]) -> bytes:
        moments = {name: asdict(value) for name, value in self.moments.items()}
        body = {
            "file": asdict(self.file),
            "moments": moments,
            "streams": self.streams,
            "scales": self.scales,
            "notes": notes,
        }
        packed = io.BytesIO()
        text = np.frombuffer(json.dumps(body).encode(), np.uint8)
        np.savez(packed, *self.chunks, clips=self.clips, text=text)
        return packed.getvalue()

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, np.ndarray]) -> tuple["ShardRecord", dict]:
        body = json.loads(arrays["text"].tobytes())
        chunks = [arrays[f"arr_{number}"] for number in range(len(arrays) - 2)]
        moments = {name: Moments(**value) for name, value in body["moments"].items()}
        file = Shard(**body["file"])
        return cls(file, arrays["clips"], chunks, moments, body["streams"], body["scales"]), body["notes"]


class Contents:
    """The shards of a split and their tables, growing as shards are added in order of frame id."""

    def __init__(self, fields: Sequence[Field]) -> None:
        self.fields = list(fields)
        self.shards: list[Shard] = []
        self._field_shards: dict[str, list[int]] = {}  # as in the manifest
        self._clips = [np.empty((0, 3), np.int64)]  # first, last, shard number
        self._chunks: list[list[np.ndarray]] = [[] for _ in fields]
        self._moments: dict[str, Moments] = {}
        self._streams: dict[str, dict[str, Any]] = {}
        self._scales = _no_scales(fields)
        self.added_scales = _no_scales(fields)  # of the shards that `add` was given

    @classmethod
    def of(cls, split: Split) -> "Contents":
        manifest = split.manifest
        contents = cls(manifest.fields)
        contents.shards += manifest.shards
        contents._field_shards = {name: list(own) for name, own in manifest.field_shards.items()}
        contents._clips.append(np.column_stack([split.clips.ranges, split.clips.shards]))
        for chunks, name in zip(contents._chunks, split.fields):
            columns = split.index_columns(name)
            dtype = [(name, column.dtype) for name, column in columns.items()]
            chunks.append(np.rec.fromarrays(list(columns.values()), dtype))
        contents._moments = dict(split.moments)
        contents._streams = dict(manifest.streams)
        contents._scales = dict(manifest.pixel_scales)
        return contents

    def add(self, record: ShardRecord) -> None:
        """Add a shard that holds every field, or further clips of the last one."""
        if self.shards and self.shards[-1].name == record.file.name:
            self.shards.pop()
            self._field_shards = {name: own[:-1] for name, own in self._field_shards.items()}
        number = len(self._field_shards.get(self.fields[0].name, self.shards))
        self._clips.append(np.column_stack([record.clips, np.full(len(record.clips), number)]))
        for own in self._field_shards.values():
            own.append(len(self.shards))
        self._take(record, self._chunks)
        self._scales = pixel_scales.added(self._scales, record.scales)
        self.added_scales = pixel_scales.added(self.added_scales, record.scales)

    def remove_field(self, name: str) -> None:
        """Forget a field that was added later, and the tars that hold nothing else."""
        place = [each.name for each in self.fields].index(name)
        del self.fields[place], self._chunks[place], self._field_shards[name]
        self._moments.pop(name, None)
        self._scales.pop(name, None)
        kept = sorted(set().union(*self._field_shards.values()))
        self.shards = [self.shards[position] for position in kept]
        self._field_shards = {n: np.searchsorted(kept, own).tolist() for n, own in self._field_shards.items()}

    def with_field(
        self, manifest: Manifest, files: Files, added: Field, records: Sequence[ShardRecord]
    ) -> Manifest:
        """Add a field from one record for each of `manifest.frame_shards`, with that shard's clips."""
        check_fields([*self.fields, added], "the dataset with the new field")
        clips = np.concatenate(self._clips)
        if len(records) != len(manifest.frame_shards) or any(
            not np.array_equal(record.clips, clips[clips[:, 2] == number, :2])
            for number, record in enumerate(records)
        ):
            raise ValueError(f"the records of {added.name!r} do not have the dataset's clips")
        self._field_shards = {each.name: list(manifest.shards_of(each.name)) for each in self.fields}
        self._field_shards[added.name] = list(range(len(self.shards), len(self.shards) + len(records)))
        self.fields.append(added)
        self._chunks.append([])
        scales = _no_scales([added])
        for record in records:
            self._take(record, self._chunks[-1:])
            scales = pixel_scales.added(scales, record.scales)
        self._scales |= scales
        return replace(manifest, **self._stored(files))

    def manifest(
        self, files: Files, episodes: np.ndarray, episode_values: EpisodeValues | None = None, **entries: Any
    ) -> Manifest:
        """Serialise the tables into `files`. `entries` are the manifest's remaining keys."""
        return Manifest(
            **self._stored(files),
            episodes=add_episodes(files, episodes),
            episodes_content=checksum_of(episodes.tolist()),
            episode_values=add_episode_values(files, episode_values or {}, len(episodes)),
            **entries,
        )

    def _take(self, record: ShardRecord, indexes: list[list[np.ndarray]]) -> None:
        self.shards.append(record.file)
        for chunks, rows in zip(indexes, record.chunks):
            if len(rows):
                chunks.append(rows)
        merge_into(self._moments, record.moments)
        self._streams.update(record.streams)

    def _stored(self, files: Files) -> dict[str, Any]:
        """The manifest's keys that say where the frames lie."""
        clips = np.concatenate(self._clips)
        if not ranges.lengths(clips).sum():
            raise ShardError("no frame could be converted")
        indexes = []
        for chunks in self._chunks:
            rows = np.concatenate(chunks)
            indexes.append(add_table(files, "index", {name: rows[name] for name in rows.dtype.names or ()}))
        moments = [asdict(value) for value in self._moments.values()]
        statistics = {key: [row[key] for row in moments] for key in Moments.__dataclass_fields__}
        return {
            "fields": list(self.fields),
            "shards": list(self.shards),
            "field_shards": {name: list(own) for name, own in self._field_shards.items()},
            "streams": dict(sorted(self._streams.items())),
            "pixel_scales": dict(self._scales),
            "indexes": indexes,
            "clips": add_table(files, "clips", dict(zip(("first", "last", "shard"), clips.T))),
            "statistics": add_table(files, "statistics", {"field": list(self._moments), **statistics}),
        }


def _no_scales(fields: Sequence[Field]) -> dict[str, dict[str, int]]:
    return {each.name: {} for each in fields if may_be_float_camera(each)}


def add_episodes(files: Files, episodes: np.ndarray) -> StoredFile:
    return add_table(files, "episodes", {"first": episodes[:, 0], "last": episodes[:, 1]})
