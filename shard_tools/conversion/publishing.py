"""Shard records to tables and a manifest, and putting these in place with the manifest last."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import Any

import numpy as np

from playshards.shard_tools import ranges
from playshards.shard_tools.codecs.lossless import CHUNK
from playshards.shard_tools.conversion.shard_file import ShardRecord
from playshards.shard_tools.errors import ShardError
from playshards.shard_tools.fields import Field
from playshards.shard_tools.format.calvin_names import MARKER
from playshards.shard_tools.format.manifest import MANIFEST, Manifest, Shard, checksum_of
from playshards.shard_tools.format.split import Split, read_moments
from playshards.shard_tools.format.statistics import Moments, merge_into
from playshards.shard_tools.format.tables import Files, add_table, read_columns
from playshards.shard_tools.storage.destination import Destination
from playshards.shard_tools.storage.stored_file import StoredFile

_EMPTY_NPZ = b"PK\5\6" + bytes(18)


class Contents:
    """The shards of a split and their tables, growing as shards are added in order of frame id."""

    def __init__(self, fields: Sequence[Field]) -> None:
        self.fields = list(fields)
        self.shards: list[Shard] = []
        self._clips = [np.empty((0, 3), np.int64)]  # first, last, shard
        self._chunks: list[list[np.ndarray]] = [[] for _ in fields]
        self._moments: dict[str, Moments] = {}

    @classmethod
    def of(cls, split: Split) -> "Contents":
        contents = cls(split.manifest.fields)
        contents.shards += split.manifest.shards
        contents._clips.append(np.column_stack([split.clips.ranges, split.clips.shards]))
        for chunks, file in zip(contents._chunks, split.manifest.indexes):
            columns = read_columns(split.store, file)
            chunks.append(np.rec.fromarrays([columns[name] for name in CHUNK.names or ()], dtype=CHUNK))
        contents._moments = read_moments(split.store, split.manifest)
        return contents

    def add(self, record: ShardRecord) -> None:
        self._clips.append(np.column_stack([record.clips, np.full(len(record.clips), len(self.shards))]))
        self.shards.append(record.file)
        for chunks, rows in zip(self._chunks, record.chunks):
            chunks.append(rows)
        merge_into(self._moments, record.moments)

    def manifest(self, files: Files, episodes: np.ndarray, **entries: Any) -> Manifest:
        """Serialise the tables into `files`. `entries` are the manifest's remaining fields."""
        clips = np.concatenate(self._clips)
        if not ranges.lengths(clips).sum():
            raise ShardError("no frame could be converted")
        indexes = []
        for chunks in self._chunks:
            rows = np.concatenate(chunks)
            indexes.append(add_table(files, "index", {name: rows[name] for name in CHUNK.names or ()}))
        moments = [asdict(value) for value in self._moments.values()]
        statistics = {key: [row[key] for row in moments] for key in Moments.__dataclass_fields__}
        return Manifest(
            fields=self.fields,
            shards=list(self.shards),
            indexes=indexes,
            clips=add_table(files, "clips", dict(zip(("first", "last", "shard"), clips.T))),
            episodes=add_episodes(files, episodes),
            episodes_content=checksum_of(episodes.tolist()),
            statistics=add_table(files, "statistics", {"field": list(self._moments), **statistics}),
            **entries,
        )


def add_episodes(files: Files, episodes: np.ndarray) -> StoredFile:
    return add_table(files, "episodes", {"first": episodes[:, 0], "last": episodes[:, 1]})


def add_side_files(files: Files, contents: Mapping[str, bytes]) -> list[StoredFile]:
    added = {StoredFile.of(name, data): data for name, data in {MARKER: _EMPTY_NPZ, **contents}.items()}
    files.update(added)
    return list(added)


def publish(
    destination: Destination, manifest: Manifest, files: Files, replacing: Manifest | None = None
) -> None:
    for file, content in files.items():
        destination.ensure(file, content)
    content = manifest.to_bytes()
    destination.ensure(StoredFile.of(MANIFEST, content), content)
    if replacing:
        kept = {file.name for file in manifest.small_files()}
        for name in {file.name for file in replacing.small_files()} - kept:
            destination.remove(name)
