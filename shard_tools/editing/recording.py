"""Committing one episode after another to a split, each at a cost that does not grow with the split."""

import io
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import chain, islice
from typing import Any, BinaryIO

import numpy as np
from zlib_ng.zlib_ng import crc32

from playshards.shard_tools import limits, ranges
from playshards.shard_tools.editing.new_episodes import (
    APPENDED,
    extended_manifest,
    main_set,
    next_frame_id,
    next_shard_number,
    sentences_of,
)
from playshards.shard_tools.fields import Field, Frame
from playshards.shard_tools.format import pixel_scales
from playshards.shard_tools.format.annotations import Annotations, AnnotationSet
from playshards.shard_tools.format.contents import Contents, ShardRecord
from playshards.shard_tools.format.journal import journal_line, journal_name
from playshards.shard_tools.format.manifest import Manifest, Shard, shard_name
from playshards.shard_tools.format.meaning import check_same_scale
from playshards.shard_tools.format.split import Split
from playshards.shard_tools.format.statement import Statement
from playshards.shard_tools.format.statistics import Moments, merge_into
from playshards.shard_tools.format.tables import Files
from playshards.shard_tools.storage.store import StoredFile
from playshards.shard_tools.writing.ownership import Ownership
from playshards.shard_tools.writing.publishing import (
    OPEN_SHARD,
    TAR_END,
    add_side_files,
    publish,
    publish_edit,
)
from playshards.shard_tools.writing.shard_file import CLIPS_PER_SHARD, ShardFile, clip_length

EPISODES_WITHOUT_JOURNAL = 16  # tables this short cost no more to rewrite
JOURNAL_BYTES = 16 * limits.MIB  # which takes a reader half a second
REMOTE_SHARD_BYTES = 64 * limits.MIB  # an object store cannot append, so the open shard is uploaded whole

Sets = dict[str, Annotations]  # an episode's sentence, under the name of its set


class Recording:
    """What a writer knows of a split. It is out of date after an error, or an edit by anybody else."""

    def __init__(
        self,
        ownership: Ownership,
        split: Split | None,
        fields: Sequence[Field],
        profile: str,
        name: str,
        statement: Statement,
    ) -> None:
        self._ownership = ownership
        self._destination = ownership.destination
        self._fields = fields
        self._profile = profile
        self._name = name
        self._statement = statement
        self._open_shard: dict[str, Any] = {}
        self._next_id = 0
        self._moments: dict[str, Moments] = {}
        self._episodes = 0
        self._episodes_crc = 0  # of the episodes as a JSON list that is not closed yet
        self._journaled = 0
        self._value_names: set[str] = set()
        self._sets: set[str] = set()
        if split:
            self._take_up(split)

    def _take_up(self, split: Split) -> None:
        self._open_shard = split.manifest.extras.get(OPEN_SHARD, {})
        self._next_id = next_frame_id(split, split.scenes)
        self._moments = dict(split.moments)
        self._episodes = len(split.episodes)
        self._episodes_crc = crc32(_text(split.episodes)[:-1])
        self._value_names = set(split.episode_values)
        if split.journal:
            self._journaled = len(split.journal.rows[0])
        sentences = sentences_of(split)
        if sentences and sentences.texts:
            self._sets = {main_set(split)}

    @property
    def manifest(self) -> Manifest | None:
        return self._ownership.manifest

    def store(self, frames: Iterator[Frame]) -> tuple[int, int]:
        """Write an episode's frames, which `commit` then publishes. Returns its first and last id."""
        first = self._next_id
        self._records: list[ShardRecord] = []
        for frame in frames:
            self._records.append(self._store(chain([frame], frames), self._records))
        return first, self._next_id - 1

    def commit(self, span: tuple[int, int], sets: Sets, values: dict[str, Any]) -> None:
        episode = ranges.as_ranges(span)
        for record in self._records:
            merge_into(self._moments, record.moments)
            if self.manifest:
                check_same_scale(self.manifest, record.scales, self._destination.where(""))
        self._episodes_crc = crc32((b"," if self._episodes else b"[") + _text(episode[0]), self._episodes_crc)
        self._episodes += 1
        journal = self.manifest and self.manifest.journal
        is_long = 2 * (self._journaled + 1) >= self._episodes or (journal and journal.size > JOURNAL_BYTES)
        # A line of the journal can only extend a table that exists.
        is_new = not (sets.keys() <= self._sets and values.keys() <= self._value_names)
        if self._episodes <= EPISODES_WITHOUT_JOURNAL or is_long or is_new:
            self._write_tables(episode, sets, values)
        else:
            self._write_journal(episode, sets, values)
        self._sets |= sets.keys()
        self._value_names |= values.keys()

    def _write_tables(self, episode: np.ndarray, sets: Sets, values: dict[str, Any]) -> None:
        """Publish with every row in the tables, and no journal."""
        files: Files = {}
        split = None
        contents = Contents(self._fields)
        if self.manifest:
            split = Split.of(self._destination)
            contents = Contents.of(split)
        for record in self._records:
            contents.add(record)
        columns = {name: [value] for name, value in values.items()}
        whole_sets = {name: AnnotationSet(found, None) for name, found in sets.items()}
        if split:
            manifest = extended_manifest(split, contents, files, episode, columns, whole_sets)
        else:
            manifest = contents.manifest(
                files,
                episode,
                columns,
                split=self._name,
                profile=self._profile,
                language_only=False,
                scenes={},
                side_files=add_side_files(files, {}),
                left_out=[],
                meaning={"include_last_frame": True},
                annotations={name: found.entry(files, attached=False) for name, found in whole_sets.items()},
            )
        manifest = self._statement.applied(manifest, self._destination.where(""))
        publish_edit(self._ownership, replace(manifest, extras=self._extras(manifest)), files)
        self._journaled = 0

    def _write_journal(self, episode: np.ndarray, sets: Sets, values: dict[str, Any]) -> None:
        earlier = self.manifest
        records = self._records
        files = Files()
        assert earlier
        shards = list(earlier.shards)
        field_shards = dict(earlier.field_shards)
        clips = []
        scales = earlier.pixel_scales
        for record in records:
            scales = pixel_scales.added(scales, record.scales)
            if record.file.name == shards[-1].name:
                shards[-1] = record.file
            else:
                field_shards = {name: [*own, len(shards)] for name, own in field_shards.items()}
                shards.append(record.file)
            number = len(field_shards.get(self._fields[0].name, shards)) - 1
            clips.append(np.column_stack([record.clips, np.full(len(record.clips), number)]))
        indexes = map(np.concatenate, zip(*(record.chunks for record in records)))
        line = journal_line([episode, np.concatenate(clips), *indexes], self._moments, sets, values)
        if journal := earlier.journal:
            self._destination.replace_end(journal.name, journal.size, io.BytesIO(line))
            journal = StoredFile(journal.name, journal.size + len(line), crc32(line, journal.crc32))
        else:
            journal = StoredFile.of(journal_name(self._episodes - 1), line)
            files[journal] = line
        streams = {key: value for record in records for key, value in record.streams.items()}
        manifest = replace(
            earlier,
            shards=shards,
            field_shards=field_shards,
            journal=journal,
            extras=self._extras(earlier),
            episodes_content=crc32(b"]", self._episodes_crc),
            streams={**earlier.streams, **streams},
            pixel_scales=scales,
        )
        manifest = self._statement.applied(manifest, self._destination.where(""))
        publish(self._ownership, manifest, files)
        self._journaled += 1

    def _extras(self, manifest: Manifest) -> dict[str, Any]:
        return {**manifest.extras, APPENDED: True, OPEN_SHARD: self._open_shard}

    def _store(self, frames: Iterator[Frame], earlier: Sequence[ShardRecord]) -> ShardRecord:
        """Put as many frames as it has room for into the open shard, or into a new one."""
        clip_frames = clip_length(self._fields)
        destination = self._destination
        room = CLIPS_PER_SHARD * clip_frames - self._open_shard.get("frames", 0)
        last = None
        if self.manifest and self._open_shard and not earlier:
            last = self.manifest.shards[-1]
        if last and room > 0 and (destination.folder or last.size < REMOTE_SHARD_BYTES):
            fitting = islice(frames, room + -room % clip_frames)
            with destination.draft(last.name) as (file, _):  # an error must not reach the shard
                record = self._encode(file, last.name, fitting, last.content)
                return self._joined(last, record, file)
        name = shard_name(next_shard_number(self._ownership, [record.file.name for record in earlier]))
        self._ownership.claim([name])
        with destination.draft(name) as (draft, commit):
            self._open_shard = {"name": name, "frames": 0, "crc32": 0}
            record = self._encode(draft, name, islice(frames, CLIPS_PER_SHARD * clip_frames), 0)
            commit()
        return record

    def _encode(self, file: BinaryIO, name: str, frames: Iterator[Frame], content: int) -> ShardRecord:
        shard = ShardFile(file, name, self._fields, self._profile, content)
        clip_frames = clip_length(self._fields)
        for number, frame in enumerate(frames):
            if number % clip_frames == 0:
                shard.end_clip()
            shard.add(self._next_id, frame)
            self._next_id += 1
        record = shard.finish()
        file.seek(0)
        running = self._open_shard["crc32"]
        size = record.file.size - len(TAR_END)
        for offset in range(0, size, limits.MIB):
            running = crc32(file.read(min(limits.MIB, size - offset)), running)
        count = self._open_shard["frames"] + int(ranges.lengths(record.clips).sum())
        self._open_shard = {"name": name, "frames": count, "crc32": running}
        return record

    def _joined(self, last: Shard, record: ShardRecord, file: BinaryIO) -> ShardRecord:
        """Add a small tar's members to the open shard, and return their record there."""
        kept = last.size - len(TAR_END)
        file.seek(0)
        self._destination.replace_end(last.name, kept, file)
        for rows in record.chunks:
            rows["offset"] += kept
        checksum = crc32(TAR_END, self._open_shard["crc32"])
        return replace(record, file=replace(record.file, size=kept + record.file.size, crc32=checksum))


def _text(numbers: np.ndarray) -> bytes:
    return str(numbers.tolist()).replace(" ", "").encode()
