"""Which files of a folder are ours. Every command that replaces or removes a file asks here.

A file is ours if the manifest lists it, or a *claim* does. A claim is a small record of names, written
before any of them is and removed after the last. So whatever a kill leaves behind is on record, and
nothing is ever ours by its name alone.
"""

import json
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import PurePosixPath
from typing import Any

from playshards.shard_tools import limits
from playshards.shard_tools.errors import ShardError, listed
from playshards.shard_tools.format.conventions import MARKER
from playshards.shard_tools.format.manifest import (
    MANIFEST,
    PLAN_FILE,
    WORK_FOLDER,
    Manifest,
    NewerFormatError,
    check_name,
    checksum_of,
    shard_name,
)
from playshards.shard_tools.format.tables import TABLES, stored_tables
from playshards.shard_tools.storage.destination import Destination, drafted
from playshards.shard_tools.storage.store import StoredFile

MARKER_CONTENT = b"PK\5\6" + bytes(18)  # an empty npz

_CLAIM = re.compile(r"\.playshards-[0-9a-f]{8}\.claim")
_CLIP_MEMBER = re.compile(rb"\d{9,}\.[^\0]+\0|\./+\.?/?@PaxHeader\0")


class Ownership:
    """What is ours in one split's folder. Making one only reads."""

    def __init__(self, destination: Destination) -> None:
        self.destination = destination
        self._claimed: set[str] = set()
        self._adopted: set[str] = set()
        self._read()

    def _read(self) -> None:
        # In this order, since a file is claimed before it is written, and listed before its claim goes.
        destination = self.destination
        self._entries = self.destination.names()
        claims = {name: _claimed_by(destination, name) for name in filter(_CLAIM.fullmatch, self._entries)}
        self._claims = {name: names for name, names in claims.items() if names}
        self._claimed.update(*self._claims.values())
        self.manifest = find_manifest(destination)
        self._recognised = set(self._adopted)
        self.record_is_lost = False
        if not self.manifest and PLAN_FILE not in self._claimed:
            found = set(_dataset_files(destination, self._entries))
            self.record_is_lost = bool(found - self._claimed)
            self._recognised |= found

    @property
    def names(self) -> set[str]:
        return self._claimed | self._recognised | listed_names(self.manifest)

    def check_is_ours_or_empty(self) -> None:
        visible = [name for name in self._entries if not name.startswith(".") and name != "lost+found"]
        if visible and not self.names:
            self._read()  # another part may have begun while the folder was being listed
            if not self.names:
                raise self._refusal(visible)

    def check_free(self, names: Iterable[str]) -> None:
        """Refuse if writing these files would replace somebody else's, or write into their work folder."""
        if self._foreign(wanted := set(names)):
            self._read()  # another part may have claimed them since
            if suspects := self._foreign(wanted):
                raise self._refusal(sorted(suspects))

    def adopt(self, name: str) -> None:
        """Take a file for ours, once its content has shown that it is, or has been saved elsewhere."""
        self._adopted.add(name)
        self._recognised.add(name)

    def claim(self, names: Iterable[str]) -> None:
        """Put files on record before they are written, or before a manifest stops listing them."""
        new = set(names) - self._claimed
        self.check_free(new)
        if new := new | (self._recognised - self._claimed):
            claim = _claim_name(sorted(new))
            self.destination.write(claim, json.dumps(sorted(new)).encode())
            self._claims[claim] = new
            self._claimed |= new

    def release(self) -> None:
        """Remove all that is ours and that the manifest does not list, and then the claims."""
        if self._claimed:
            self._read()  # other parts have claims and drafts too
        if not self.manifest or not (self._claimed or self._recognised or self._entries):
            return
        destination = self.destination
        surplus = self.names - listed_names(self.manifest)
        for name in (*self._drafts(), *sorted(surplus)):
            destination.remove(name)
        folders = {str(folder) for name in surplus for folder in PurePosixPath(name).parents[:-1]}
        for folder in sorted(folders, reverse=True):
            destination.remove_if_empty(folder)
        for name in self._claims:
            destination.remove(name)
        self._entries = []
        self._claims = {}
        self._claimed = set()
        self._recognised = set()
        self._adopted = set()

    def _drafts(self) -> list[str]:
        """The half-written files of ours that a kill has left."""
        targets = {entry: target for entry in self._entries if (target := drafted(entry))}
        if not targets:
            return []
        ours = {PurePosixPath(name).name for name in self.names}
        return [entry for entry, target in targets.items() if target in ours or _CLAIM.fullmatch(target)]

    def _foreign(self, names: set[str]) -> set[str]:
        if not names:
            return names
        ours = self.names
        unknown = names - ours
        starts_work = any(map(in_work_folder, unknown)) and not any(map(in_work_folder, ours))
        if starts_work and (self.destination.folder or self.destination.names(WORK_FOLDER)):
            unknown.add(WORK_FOLDER)  # an empty one on a server is what our last job left
        return self.destination.taken(unknown)

    def _refusal(self, names: list[str]) -> ShardError:
        return ShardError(
            f"{self.destination.where('')} holds other files ({listed(names, 5)}), which playshards has no "
            "record of writing and will not touch. Give a new folder, or move them away."
        )


def in_work_folder(name: str) -> bool:
    return name.startswith(f"{WORK_FOLDER}/")


def listed_names(manifest: Manifest | None) -> set[str]:
    if not manifest:
        return set()
    return {MANIFEST, *(f.name for f in (*manifest.shards, *manifest.small_files()))}


def find_manifest(destination: Destination) -> Manifest | None:
    """The folder's manifest. None if it is missing or damaged, since either can be rebuilt."""
    if not destination.exists(MANIFEST):
        return None
    content = destination.read_unlisted(MANIFEST, limits.MANIFEST_BYTES)
    try:
        return Manifest.from_bytes(content, destination.where(MANIFEST))
    except NewerFormatError:
        raise
    except ShardError:
        return None


def unfinished_plan(destination: Destination) -> dict[str, Any]:
    """What an unfinished conversion was converting. Empty if there is none, or the file is not ours."""
    with suppress(ShardError, ValueError, TypeError, RecursionError):
        plan = dict(json.loads(destination.read_unlisted(PLAN_FILE, limits.MANIFEST_BYTES)))
        if plan.keys() >= {"split", "profile", "fields", "frames"}:
            return plan
    return {}


def _claim_name(names: Iterable[str]) -> str:
    return f".playshards-{checksum_of(names):08x}.claim"


def _claimed_by(destination: Destination, claim: str) -> set[str]:
    """The names in a claim. None if its job has just removed it, or it fails the checksum in its name."""
    with suppress(ValueError, TypeError, AttributeError, RecursionError):
        names = json.loads(_content(destination, claim))
        if _claim_name(names) == claim:
            return {check_name(name, destination.where(claim)) for name in names}
    return set()


def _dataset_files(destination: Destination, entries: list[str]) -> Iterator[str]:
    """What is left of a dataset that has no manifest and no claim, again judged by content."""
    kinds = {name.partition("-")[0] for name in destination.names(TABLES)}
    tables = [
        file.name
        for kind in filter(re.compile("[a-z_]+").fullmatch, kinds)
        for file in stored_tables(destination, kind)
        if not destination.fault(file)
    ]
    has_marker = MARKER in entries and not destination.fault(StoredFile.of(MARKER, MARKER_CONTENT))
    if not (has_marker or (tables and shard_name(0) in entries)):
        return
    yield from tables
    if has_marker:
        yield MARKER
    if MANIFEST in entries:
        yield MANIFEST
    for name in filter(re.compile(r"[a-z]+(-\d+)+\.tar").fullmatch, entries):
        with suppress(ShardError):
            if _CLIP_MEMBER.match(b"".join(destination.leading(name, 512))):
                yield name


def _content(destination: Destination, name: str) -> bytes:
    try:
        return destination.read_unlisted(name, limits.MANIFEST_BYTES)
    except ShardError:
        return b""
