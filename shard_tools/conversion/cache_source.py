"""What the cache asks of a source without reading it: whether it is one, its name, and whether it changed."""

import hashlib
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath

from playshards.shard_tools import limits
from playshards.shard_tools.errors import ShardError
from playshards.shard_tools.format.manifest import MANIFEST, PLAN_FILE, shard_name
from playshards.shard_tools.format.split import split_locations
from playshards.shard_tools.sources import hub
from playshards.shard_tools.sources.lerobot.description import INFO
from playshards.shard_tools.storage.destination import Destination
from playshards.shard_tools.storage.listed_store import ListedStore
from playshards.shard_tools.storage.locations import Location, is_web, local_path, shown

_BOOKKEEPING = (".git", ".cache")  # of Git and of the Hub's client, which change them without the data
_HUB_REVISION = re.compile(r"(?<=/snapshots)/[0-9a-f]{40}(?=/|$)")


def is_source(location: Location) -> bool:
    """Whether a location holds something other than shards, be those finished, unfinished or damaged."""
    if is_web(location):  # its files need not be listed, and so a change could go unnoticed
        return False
    if local_path(location) and is_lerobot_folder(location):  # even if it was converted into a subfolder
        return True
    try:
        return not any(map(_holds_shards, _places_of_splits(location)))
    except ShardError:
        if hub.is_on_hub(location):  # out of reach, but it may have been downloaded
            return True
        raise


def is_lerobot_folder(location: Location) -> bool:
    path = local_path(location)
    if path:
        return (path / INFO).is_file()
    return Destination(location).exists(INFO)


def _places_of_splits(location: Location) -> list[Location]:
    path = local_path(location)
    if path is None:
        return split_locations(location)
    if not path.is_dir():
        return []
    with os.scandir(path) as entries:  # it needs no call for each of a million files
        return [path, *(entry.path for entry in entries if entry.is_dir())]


def _holds_shards(location: Location) -> bool:
    folder = Destination(location)
    if folder.exists(shard_name(0)) or folder.exists(PLAN_FILE):
        return True
    if not folder.exists(MANIFEST):
        return False
    return b'"playshards"' in folder.read_unlisted(
        MANIFEST, limits.MANIFEST_BYTES
    )  # other tools have one too


def prefix_of(source: Location) -> str:
    """How the names of a source's entries begin. The revisions of a download from the Hub share it."""
    lasting = _HUB_REVISION.sub("", shown(source)).rstrip("/")
    name = re.sub(r"[^\w-]", "_", PurePosixPath(lasting).name, flags=re.ASCII)[:80]
    return f"{name}-{hashlib.sha256(os.fsencode(lasting)).hexdigest()[:12]}-"


def stamp_of(source: Location) -> str:
    """A digest that changes with any of the source's files."""
    if path := local_path(source):
        files = _local_files(path)
    else:
        files = _remote_files(ListedStore(str(source)), "")
    digest = hashlib.sha256()
    for file in files:
        digest.update(ascii(file).encode())
    return digest.hexdigest()


def _local_files(top: Path) -> Iterator[tuple[object, ...]]:
    """Copying tools can keep a file's time of modification, but not its time of change."""
    paths = [str(top)] if top.is_file() else []
    for folder, below, names in os.walk(top, followlinks=True):
        below[:] = sorted(name for name in below if name not in _BOOKKEEPING)
        paths += [f"{folder}/{name}" for name in sorted(names)]
    for path in paths:
        with suppress(OSError):  # a link to nothing
            status = os.stat(path)  # noqa: PTH116 (there may be millions)
            yield path, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _remote_files(store: ListedStore, folder: str) -> Iterator[tuple[object, ...]]:
    for entry in sorted(store.entries(folder)):
        if not entry.is_folder:
            yield folder, *entry
        elif entry.name not in _BOOKKEEPING:
            yield from _remote_files(store, f"{folder}{entry.name}/")
