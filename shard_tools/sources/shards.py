"""Shards as a source, for a smaller, resized or cleaned copy. Frames keep their ids."""

import dataclasses
import uuid
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import repeat
from pathlib import PurePosixPath
from typing import Any

import numpy as np

from playshards.shard_tools import limits, ranges
from playshards.shard_tools.errors import ShardError, UnreachableError
from playshards.shard_tools.fields import Field, Frame
from playshards.shard_tools.format.annotations import AnnotationSet
from playshards.shard_tools.format.conventions import MARKER
from playshards.shard_tools.format.manifest import MANIFEST, WORK_FOLDER, checksum_of
from playshards.shard_tools.format.meaning import STATED, float_cameras, stated_of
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
    locations = split_locations(source.location, source.storage_options)
    if locations == [source.location]:
        if not _has_our_manifest(source):
            return []
        return [_split(source, source.location, alone=True)]
    if is_local:
        listing = source.browser[""]
        if listing.has_npz() or sum(name[0] != "." for name in listing.folders) != len(locations):
            return []
    return [_split(source, location, alone=False) for location in locations]


def _has_our_manifest(source: Source) -> bool:
    folder = Destination(source.location, source.storage_options)
    try:
        return b'"playshards"' in folder.read_unlisted(MANIFEST, limits.MANIFEST_BYTES)
    except ShardError:
        return False


def _split(source: Source, location: Location, alone: bool) -> SourceSplit:
    if not is_url(location):
        location = absolute_path(location)
    split = Split(location, storage_options=source.storage_options)
    manifest = split.manifest
    where = split.store.where("")[:-1]
    check_wanted(source.wanted, split.fields, where)
    kept = {name: field for name, field in split.fields.items() if source.wants(name)}
    frames = CopiedFrames(
        location,
        source.storage_options,
        uuid.uuid4().hex,
        checksum_of([*manifest.shards, *manifest.indexes]),
        [replace(field, quality=None, resized_from=None) for field in kept.values()],
        split.clips.ranges,
    )
    files = {file.name.removeprefix(f"{WORK_FOLDER}/"): file for file in manifest.side_files}
    found = manifest.choices.get("found", {})
    return SourceSplit(
        manifest.split,
        "" if alone else PurePosixPath(where).name,
        where,
        split.episodes,
        frames,
        missing=ranges.subtract(ranges.union(split.episodes), split.clips.ranges),
        scenes=manifest.scenes,
        annotations={name: _annotation_set(split, name) for name in manifest.annotations},
        side_files={name: split.store.read_file(file) for name, file in files.items() if name != MARKER},
        episode_values=plain(split.episode_values),
        metadata=manifest.metadata,
        meaning=_meaning(split, kept, is_whole=source.episodes is None),
        exclusions=[row for row in split.exclusions if row.field is None or row.field in kept],
        other_fields=[name for name in split.fields if name not in kept],
        notes=[f"{f.name} was lossy already: {f.describe_codec()}" for f in kept.values() if f.lossy],
        cut=found.get("episodes", ""),
        sentences_from=found.get("sentences", ""),
        choices={**_roles(manifest.choices, kept), "found": found},
        language_only=manifest.language_only,
    )


def _annotation_set(split: Split, name: str) -> AnnotationSet:
    sentences = None
    if name in split.manifest.sentence_sets:
        sentences = split.annotations(name)
    return AnnotationSet(sentences, split.goals(name) or None)


def _roles(choices: Mapping[str, Any], kept: Collection[str]) -> dict[str, list[str]]:
    """The roles that the user chose, as far as the copy has their fields."""
    roles = {role: choices[role] for role in ROLES if role in choices}
    if "cameras" in roles:
        roles["cameras"] = [name for name in roles["cameras"] if name in kept]
    return {role: names for role, names in roles.items() if all(name in kept for name in names)}


def _meaning(split: Split, kept: Collection[str], is_whole: bool) -> dict[str, Any]:
    """All that is known of the split, since fewer fields or episodes may no longer show it."""
    recorded = split.meaning.recorded().meaning
    kinds = {name: kind for name, kind in recorded["relative_actions"].items() if name in kept}
    meaning = split.meaning.of_episodes() | {"relative_actions": kinds}
    stated = stated_of(recorded, kept)
    for name in float_cameras(split.manifest):
        if name in kept and not is_whole:
            with suppress(ShardError):  # it is unclear, and the chosen episodes may be clearer
                stated.setdefault("pixel_ranges", {}).update({name: list(split.meaning.pixel_range(name))})
    stated = {key: value for key, value in stated.items() if value}
    if stated:
        meaning[STATED] = stated
    return meaning


_last_opened: dict[str, Split] = {}  # so that a worker loads the indexes once, and not for each shard


@dataclass(frozen=True)
class CopiedFrames:
    """The `SourceFrames` of a split. Pictures and video come as they are stored."""

    location: Location
    storage_options: Mapping[str, Any] | None = dataclasses.field(repr=False)
    visit: str  # keeps one conversion from reading through files that an earlier one left open
    checksum: int
    fields: list[Field]
    clips: np.ndarray

    def part(self, clips: np.ndarray) -> "CopiedFrames":
        return replace(self, clips=ranges.intersect(clips, self.clips))

    def frames(self) -> Iterator[tuple[int, Frame | ShardError]]:
        split = self._opened()
        short = {field.name for field in self.fields if field.short}
        ends = set(split.episodes[:, 1].tolist()) if short else ()
        for first, last in self.clips.tolist():
            frame_id = first
            columns = (split.stored(field.name, range(first, last + 1)) for field in self.fields)
            try:
                for values in zip(*columns):
                    frame = {field.name: value for field, value in zip(self.fields, values)}
                    # Zeros stand for the value that a short field lacks.
                    lacking = {name for name in short if frame_id in ends and not np.any(frame[name])}
                    yield frame_id, {name: value for name, value in frame.items() if name not in lacking}
                    frame_id += 1
            except UnreachableError:
                raise
            except ShardError as error:
                yield from zip(range(frame_id, last + 1), repeat(error))

    def stamp(self) -> int:
        return self.checksum

    def _opened(self) -> Split:
        split = _last_opened.get(self.visit)
        if split is None:
            split = Split(self.location, storage_options=self.storage_options)
            _last_opened.clear()
            _last_opened[self.visit] = split
        return split
