"""manifest.json: what a shard folder holds, with a size and a checksum for each of its files."""

import json
import re
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
from zlib_ng.zlib_ng import crc32

from playshards.shard_tools.errors import ShardError
from playshards.shard_tools.fields import Field
from playshards.shard_tools.storage.stored_file import StoredFile

MANIFEST = "manifest.json"
WORK_FOLDER = "unfinished"
PLAN_FILE = f"{WORK_FOLDER}/plan.json"
FORMAT = "playshards"
VERSION = 1
SPLITS = ("training", "validation")
SHARD_NAME = re.compile(r"shard-\d{6,}\.tar")


def shard_name(number: int) -> str:
    return f"shard-{number:06d}.tar"


class NewerFormatError(ShardError):
    """The folder is sound, but not ours to read, repair or replace."""


def check_name(name: str, where: str) -> str:
    """Refuse a relative file name that could lead outside its folder."""
    if any(part in ("", ".", "..") for part in name.split("/")) or re.search(r"[\\\0]|^[A-Za-z]:", name):
        raise ShardError(f"{where}: the name {name!r} could lead outside its folder")
    return name


def checksum_of(value: Any) -> int:
    """A checksum of JSON-like content that does not depend on its layout."""
    return crc32(json.dumps(value, sort_keys=True, separators=(",", ":")).encode())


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
    split: str
    profile: str
    language_only: bool
    fields: list[Field]
    shards: list[Shard]
    indexes: list[StoredFile]  # one per field
    clips: StoredFile
    episodes: StoredFile
    episodes_content: int
    statistics: StoredFile
    scenes: dict[str, list[int]]
    annotations: dict[str, AnnotationEntry]
    side_files: list[StoredFile]
    left_out: list[dict[str, Any]]  # kind, first, last, cause

    @property
    def bad_frames(self) -> list[dict[str, Any]]:
        return [entry for entry in self.left_out if entry["kind"] == "frames"]

    @property
    def stored_bytes(self) -> int:
        return sum(file.size for file in (*self.shards, *self.small_files()))

    def small_files(self) -> Iterator[StoredFile]:
        """Every file but the shards and the manifest."""
        yield from (self.clips, self.episodes, self.statistics, *self.indexes, *self.side_files)
        for entry in self.annotations.values():
            yield from filter(None, (entry.sentences, entry.goals))

    def to_bytes(self) -> bytes:
        body = {"format": FORMAT, "version": VERSION, **asdict(self)}
        body["fields"] = [field.to_json() for field in self.fields]
        body["annotations"] = {name: asdict(entry) for name, entry in sorted(self.annotations.items())}
        return json.dumps({**body, "crc32": checksum_of(body)}, indent=1).encode() + b"\n"

    @classmethod
    def from_bytes(cls, content: bytes, where: str) -> "Manifest":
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
            for name in (
                *(file.name for file in (*manifest.shards, *manifest.small_files())),
                *body["annotations"],
            ):
                check_name(name, where)
            if recorded != checksum_of(body):
                raise ValueError("its checksum does not match")
        except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
            raise ShardError(f"{where} is damaged or is not a playshards manifest ({error!r})") from None
        return manifest

    @classmethod
    def _from_json(cls, body: dict[str, Any]) -> "Manifest":
        def optional(file: dict[str, Any] | None) -> StoredFile | None:
            return StoredFile(**file) if file else None

        return cls(
            split=body["split"],
            profile=body["profile"],
            language_only=body["language_only"],
            fields=[
                Field(f["name"], np.dtype(f["dtype"]), tuple(f["shape"]), f["short"]) for f in body["fields"]
            ],
            shards=[Shard(**shard) for shard in body["shards"]],
            indexes=[StoredFile(**file) for file in body["indexes"]],
            clips=StoredFile(**body["clips"]),
            episodes=StoredFile(**body["episodes"]),
            episodes_content=body["episodes_content"],
            statistics=StoredFile(**body["statistics"]),
            scenes=body["scenes"],
            annotations={
                name: AnnotationEntry(
                    optional(e["sentences"]), optional(e["goals"]), e["content"], e["attached"]
                )
                for name, e in body["annotations"].items()
            },
            side_files=[StoredFile(**file) for file in body["side_files"]],
            left_out=body["left_out"],
        )
