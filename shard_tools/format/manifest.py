"""manifest.json: what a shard folder holds, with a size and a checksum for each of its files."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from zlib_ng.zlib_ng import crc32

from playshards.shard_tools import limits
from playshards.shard_tools.codecs.table import CODECS
from playshards.shard_tools.errors import MALFORMED, ShardError
from playshards.shard_tools.fields import Field, check_fields
from playshards.shard_tools.storage.store import StoredFile

MANIFEST = "manifest.json"
WORK_FOLDER = "unfinished"
PLAN_FILE = f"{WORK_FOLDER}/plan.json"
FORMAT = "playshards"
VERSION = 4  # the one that is written; all earlier ones are read
SPLITS = ("training", "validation")
_OPTIONAL = (
    "streams",
    "episode_values",
    "metadata",
    "choices",
    "extras",
    "retired",
    "journal",
    "meaning",
    "pixel_scales",
    "exclusions",
)
SHARD_NAME = re.compile(r"shard-\d{6,}\.tar")


def shard_name(number: int) -> str:
    return f"shard-{number:06d}.tar"


def added_shard_name(field_number: int, number: int) -> str:
    """The tar that holds a field added later, for the clips of one shard."""
    return f"field-{field_number:03d}-{number:06d}.tar"


class NewerFormatError(ShardError):
    """The folder is sound, but not ours to read, repair or replace."""


def check_name(name: str, where: str) -> str:
    """Refuse a relative file name that could lead outside its folder."""
    if any(part in ("", ".", "..") for part in name.split("/")) or re.search(r"[\\\0]|^[A-Za-z]:", name):
        raise ShardError(f"{where}: the name {name!r} could lead outside its folder")
    return name


def checksum_of(value: Any) -> int:
    """A checksum of JSON-like content that does not depend on its layout."""
    return crc32(json.dumps(value, sort_keys=True, separators=(",", ":"), default=vars).encode())


def _sorted(value: Any) -> Any:
    """With the keys of its dicts in order, so that the bytes do not depend on how it was put together."""
    if not isinstance(value, dict):
        return value
    return {key: _sorted(value[key]) for key in sorted(value)}


def _check_bounded(content: bytes, where: str) -> None:
    limits.check_size(len(content), limits.MANIFEST_BYTES, where)
    limits.check_count(sum(map(content.count, (b",", b"[", b"{"))), limits.MANIFEST_VALUES, "values", where)


@dataclass(frozen=True)
class Shard(StoredFile):
    content: int  # checksum of the frames themselves, the same under every profile


@dataclass(frozen=True)
class AnnotationEntry:
    sentences: StoredFile | None
    goals: StoredFile | None
    content: int
    attached: bool  # added after conversion, so the source need not have it


@dataclass(frozen=True)
class Manifest:
    """The keys of manifest.json, which docs/format.md describes."""

    split: str
    profile: str
    language_only: bool
    fields: list[Field]
    shards: list[Shard]  # every tar, also those of fields that were added later
    indexes: list[StoredFile]  # one per field
    clips: StoredFile
    episodes: StoredFile
    episodes_content: int
    statistics: StoredFile
    scenes: dict[str, list[int]]
    annotations: dict[str, AnnotationEntry]
    side_files: list[StoredFile]
    left_out: list[dict[str, Any]]  # kind, first, last, cause
    # The rest is stored only where it is set.
    field_shards: dict[str, list[int]] = field(default_factory=dict)  # see shards_of
    streams: dict[str, dict[str, Any]] = field(default_factory=dict)  # what video decoders are set up with
    episode_values: StoredFile | None = None
    metadata: dict[str, Any] = field(default_factory=dict)
    choices: dict[str, Any] = field(default_factory=dict)  # the roles of fields, and how the source was read
    extras: dict[str, Any] = field(default_factory=dict)  # a writer's notes, which readers ignore
    retired: list[StoredFile] = field(default_factory=list)  # superseded tables, kept for open readers
    journal: StoredFile | None = None  # rows that were appended after the tables were written
    meaning: dict[str, Any] = field(default_factory=dict)  # see meaning.py
    pixel_scales: dict[str, dict[str, int]] = field(default_factory=dict)  # see pixel_scales.py
    exclusions: StoredFile | None = None
    version: int = field(default=VERSION, compare=False)  # that it was read in

    def shards_of(self, name: str) -> list[int]:
        """For each shard number of the clips table, the position in `shards` of the tar with this field."""
        return self.field_shards.get(name) or list(range(len(self.shards)))

    @property
    def frame_shards(self) -> list[Shard]:
        """The tars that the frames were first written to, by shard number."""
        return [self.shards[position] for position in self.shards_of(self.fields[0].name)]

    @property
    def added_fields(self) -> list[str]:
        """The fields that `add_field` computed."""
        first = self.shards_of(self.fields[0].name)[0]
        return [name for name, positions in self.field_shards.items() if positions[0] != first]

    @property
    def sentence_sets(self) -> list[str]:
        """The annotation sets that have sentences, and not only rollout goals."""
        return [name for name, entry in self.annotations.items() if entry.sentences]

    @property
    def bad_frames(self) -> list[dict[str, Any]]:
        return [entry for entry in self.left_out if entry["kind"] == "frames"]

    @property
    def stored_bytes(self) -> int:
        return sum(file.size for file in (*self.shards, *self.small_files()))

    def small_files(self) -> Iterator[StoredFile]:
        """Every file but the shards and the manifest."""
        yield from (self.clips, self.episodes, self.statistics, *self.indexes, *self.side_files)
        yield from filter(None, (self.episode_values, self.journal, self.exclusions, *self.retired))
        for entry in self.annotations.values():
            yield from filter(None, (entry.sentences, entry.goals))

    def to_bytes(self) -> bytes:
        body: dict[str, Any] = {"format": FORMAT, "version": VERSION}
        for key, value in vars(self).items():
            if key not in ("version", "field_shards") and (value or key not in _OPTIONAL):
                body[key] = value
        body["fields"] = [each.to_json() for each in self.fields]
        for entry in body["fields"]:
            if entry["name"] in self.field_shards:
                entry["shards"] = self.field_shards[entry["name"]]
        for key in body.keys() & {"annotations", "meaning", "pixel_scales"}:
            body[key] = _sorted(body[key])
        body["crc32"] = checksum_of(body)
        # Indenting is slow, and with a journal the manifest is written for every episode.
        content = json.dumps(body, indent=None if self.journal else 1, default=vars).encode() + b"\n"
        _check_bounded(content, MANIFEST)  # so that nothing is published that could not be opened
        return content

    @classmethod
    def from_bytes(cls, content: bytes, where: str) -> "Manifest":
        _check_bounded(content, where)
        try:
            body = json.loads(content)
            if body["format"] != FORMAT:
                raise ValueError(f"its format is {body['format']!r}")
            if body["version"] > VERSION:
                raise NewerFormatError(
                    f"{where} has format version {body['version']}, but this playshards reads versions "
                    f"up to {VERSION}. Upgrade playshards to open it."
                )
            recorded = body.pop("crc32")
            manifest = cls._from_json(body)
            files = *manifest.shards, *manifest.small_files()
            for name in (*(file.name for file in files), *body["annotations"]):
                check_name(name, where)
            if recorded != checksum_of(body):
                raise ValueError("its checksum does not match")
            _check_sound(manifest, where)
        except MALFORMED as error:
            raise ShardError(f"{where} is damaged or is not a playshards manifest ({error!r})") from None
        return manifest

    @classmethod
    def _from_json(cls, body: dict[str, Any]) -> "Manifest":
        def optional(file: dict[str, Any] | None) -> StoredFile | None:
            if not file:
                return None
            return StoredFile(**file)

        def annotations(entry: dict[str, Any]) -> AnnotationEntry:
            files = optional(entry["sentences"]), optional(entry["goals"])
            return AnnotationEntry(*files, entry["content"], entry["attached"])

        keys = {key: value for key, value in body.items() if key in cls.__dataclass_fields__}
        for key in ("clips", "episodes", "statistics"):
            keys[key] = StoredFile(**body[key])
        for key in ("episode_values", "journal", "exclusions"):
            keys[key] = optional(body.get(key))
        for key in keys.keys() & {"indexes", "side_files", "retired"}:
            keys[key] = [StoredFile(**file) for file in body[key]]
        keys["fields"] = [Field.from_json(entry) for entry in body["fields"]]
        keys["shards"] = [Shard(**shard) for shard in body["shards"]]
        keys["annotations"] = {name: annotations(entry) for name, entry in body["annotations"].items()}
        keys["choices"] = dict(body.get("choices", {}))
        all_shards = list(range(len(body["shards"])))
        keys["field_shards"] = {
            entry["name"]: entry["shards"]
            for entry in body["fields"]
            if entry.get("shards", all_shards) != all_shards
        }
        return cls(**keys)


def _check_sound(manifest: Manifest, where: str) -> None:
    """Refuse what has a sound checksum, but that no writer of ours would have written."""
    if unknown := {each.codec for each in manifest.fields} - CODECS.keys():
        raise NewerFormatError(f"{where} uses the codec {min(unknown)!r}. Upgrade playshards to open it.")
    check_fields(manifest.fields, where)
    if len(manifest.indexes) != len(manifest.fields):
        raise ValueError("it needs one index for each field")
    if not all(type(f.size) is int and f.size >= 0 for f in (*manifest.shards, *manifest.small_files())):
        raise ValueError("a file's size is not a whole number")
    _check_meaning(manifest.meaning)
    if not manifest.field_shards:
        return
    listed = set(range(len(manifest.shards)))
    count = len(manifest.shards_of(manifest.fields[0].name))
    for each in manifest.fields:
        positions = manifest.shards_of(each.name)
        if len(positions) != count or not listed.issuperset(positions):
            raise ValueError(f"{each.name!r} names shards that are not listed")


def _check_meaning(meaning: dict[str, Any]) -> None:
    stated = meaning.get("stated", {})
    if not (stated.get("fps", 1) > 0 and meaning.get("original_episodes", 1) > 0):
        raise ValueError("its rate and its number of episodes must be above 0")
    if not all(black < white for black, white in stated.get("pixel_ranges", {}).values()):
        raise ValueError("a camera's range is reversed")
