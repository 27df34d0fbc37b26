"""Shards as a source, for a smaller, resized or cleaned copy. Frames keep their ids."""

import uuid
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import repeat
from pathlib import PurePosixPath

import numpy as np

from playshards.shard_tools import limits, ranges
from playshards.shard_tools.errors import ShardError
from playshards.shard_tools.fields import Field, Frame
from playshards.shard_tools.format.annotations import AnnotationSet
from playshards.shard_tools.format.conventions import MARKER
from playshards.shard_tools.format.manifest import MANIFEST, WORK_FOLDER, checksum_of
from playshards.shard_tools.format.split import Split, split_locations
from playshards.shard_tools.sources.choices import ROLES
from playshards.shard_tools.sources.episode_list import plain
from playshards.shard_tools.sources.source import Source, SourceSplit, check_wanted
from playshards.shard_tools.storage.destination import Destination
from playshards.shard_tools.storage.locations import Location, absolute_path, is_url


def find_splits(source: Source) -> list[SourceSplit]:
    """A split, or a folder of splits alone: a source may have its own shards in a folder beside its data."""
    is_local = not is_url(source.location)
    if is_local and not source.browser.path.is_dir():
        return []
    if (locations := split_locations(source.location)) == [source.location]:
        content = b""
        with suppress(ShardError):
            content = Destination(source.location).read_unlisted(MANIFEST, limits.MANIFEST_BYTES)
        return [_split(source, source.location, alone=True)] if b'"playshards"' in content else []
    if is_local:
        listing = source.browser[""]
        if listing.has_npz() or sum(name[0] != "." for name in listing.folders) != len(locations):
            return []
    return [_split(source, location, alone=False) for location in locations]


def _split(source: Source, location: Location, alone: bool) -> SourceSplit:
    split = Split(location := location if is_url(location) else absolute_path(location))
    manifest, where = split.manifest, split.store.where("")[:-1]
    check_wanted(source.wanted, split.fields, where)
    kept = {name: field for name, field in split.fields.items() if name in (source.wanted or split.fields)}
    fields = [replace(field, quality=None, resized_from=None) for field in kept.values()]
    checksum = checksum_of([*manifest.shards, *manifest.indexes])
    sets = {
        name: AnnotationSet(split.annotations(name) if entry.sentences else None, split.goals(name) or None)
        for name, entry in manifest.annotations.items()
    }
    files = {file.name.removeprefix(f"{WORK_FOLDER}/"): file for file in manifest.side_files}
    choices, found = {"edition": 1, **manifest.choices}, manifest.choices.get("found", {})
    if "cameras" in choices:
        choices["cameras"] = [name for name in choices["cameras"] if name in kept]
    roles = {role: choices[role] for role in ROLES if role in choices and kept.keys() >= set(choices[role])}
    return SourceSplit(
        manifest.split,
        "" if alone else PurePosixPath(where).name,
        where,
        split.episodes,
        CopiedFrames(location, uuid.uuid4().hex, checksum, fields, split.clips.ranges),
        missing=ranges.subtract(ranges.union(split.episodes), split.clips.ranges),
        scenes=manifest.scenes,
        annotations=sets,
        side_files={name: split.store.read_file(file) for name, file in files.items() if name != MARKER},
        episode_values=plain(split.episode_values),
        metadata=manifest.metadata,
        other_fields=[name for name in split.fields if name not in kept],
        notes=[f"{f.name} was lossy already: {f.describe_codec()}" for f in kept.values() if f.lossy],
        cut=found.get("episodes", ""),
        sentences_from=found.get("sentences", ""),
        choices={"edition": choices["edition"], **roles, "found": found},
        language_only=manifest.language_only,
    )


@lru_cache(1)  # so that a worker loads the indexes once, and not for each shard that it writes
def _opened(location: str, visit: str) -> Split:
    return Split(location)


@dataclass(frozen=True)
class CopiedFrames:
    """The `SourceFrames` of a split. Pictures and video come as they are stored."""

    location: Location
    visit: str  # keeps one conversion from reading through files that an earlier one left open
    checksum: int
    fields: list[Field]
    clips: np.ndarray

    def part(self, clips: np.ndarray) -> "CopiedFrames":
        return replace(self, clips=ranges.intersect(clips, self.clips))

    def frames(self) -> Iterator[tuple[int, Frame | ShardError]]:
        split = _opened(str(self.location), self.visit)
        short = {field.name for field in self.fields if field.short}
        ends = set(split.episodes[:, 1].tolist()) if short else ()
        for first, last in self.clips.tolist():
            ids = range(frame_id := first, last + 1)
            try:
                for values in zip(*(split.stored(field.name, ids) for field in self.fields)):
                    frame = {field.name: value for field, value in zip(self.fields, values)}
                    # Zeros stand for the value that a short field lacks.
                    lacking = {name for name in short if frame_id in ends and not np.any(frame[name])}
                    yield frame_id, {name: value for name, value in frame.items() if name not in lacking}
                    frame_id += 1
            except ShardError as error:
                yield from zip(range(frame_id, last + 1), repeat(error))

    def stamp(self) -> int:
        return self.checksum
