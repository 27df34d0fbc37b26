"""Making a new state of a dataset the current one. Swapping the manifest is the one step that does it.

A file of a new dataset that needs a name of the old one is first *staged* in the work folder. It is
published from there, and takes its own name once the old dataset is gone.

`ShardWriter` extends its last shard and the journal in place. What lies beyond their published size is an
episode that is being written, or whose writer was killed, and the next edit cuts it off.
"""

import io
import tarfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, TypeVar

from zlib_ng.zlib_ng import crc32

from playshards.shard_tools.errors import ShardError
from playshards.shard_tools.format.conventions import MARKER
from playshards.shard_tools.format.manifest import MANIFEST, WORK_FOLDER, Manifest
from playshards.shard_tools.format.split import Split, open_manifest
from playshards.shard_tools.format.tables import TABLES, Files
from playshards.shard_tools.storage import kept
from playshards.shard_tools.storage.destination import Destination
from playshards.shard_tools.storage.locations import Location
from playshards.shard_tools.storage.store import Store, StoredFile
from playshards.shard_tools.writing.ownership import (
    MARKER_CONTENT,
    Ownership,
    find_manifest,
    in_work_folder,
    listed_names,
)

F = TypeVar("F", bound=StoredFile)

TAR_END = bytes(2 * tarfile.BLOCKSIZE)
OPEN_SHARD = "open_shard"  # in a manifest's extras: {name, frames, crc32 of all before the tar's end}
RETIRED_ANNOTATIONS = 16  # a recorder may replace these after every episode, so not all can be kept


def staged(name: str) -> str:
    return f"{WORK_FOLDER}/{name}"


def unstaged(file: F) -> F:
    return replace(file, name=file.name.removeprefix(staged("")))


def add_side_files(files: Files, contents: Mapping[str, bytes]) -> list[StoredFile]:
    added = {StoredFile.of(name, data): data for name, data in {MARKER: MARKER_CONTENT, **contents}.items()}
    files.update(added)
    return list(added)


def current_files(manifest: Manifest) -> list[StoredFile]:
    """The small files that a new reader needs."""
    retired = set(manifest.retired)
    return [file for file in manifest.small_files() if file not in retired]


def publish(ownership: Ownership, manifest: Manifest, files: Files) -> None:
    """Write what is missing of `files`, swap the manifest, and remove what is ours and no longer listed."""
    destination = ownership.destination
    needed = set(current_files(manifest))
    missing = {file: content for file, content in files.items() if file in needed and destination.fault(file)}
    dropped = listed_names(ownership.manifest) - listed_names(manifest)
    ownership.claim({file.name for file in missing} | dropped)
    for file, content in missing.items():
        destination.write(file.name, content)
    if manifest != ownership.manifest:
        if not ownership.manifest:
            ownership.check_free([MANIFEST])
        manifest = _with_meaning(destination, ownership.manifest, manifest)
        destination.write(MANIFEST, manifest.to_bytes())
        ownership.manifest = manifest
    ownership.release()


def _with_meaning(destination: Destination, earlier: Manifest | None, manifest: Manifest) -> Manifest:
    """Record what the data means. This is also what takes an edited split from an older format to today's."""
    is_recorded = "original_episodes" in manifest.meaning
    if is_recorded and manifest.journal:  # an episode must not cost more as the split grows
        return manifest
    store = Store(destination.location, destination.options)
    if earlier and not is_recorded:
        before_the_edit = Split.over(store, earlier).meaning.of_episodes()
        manifest = replace(manifest, meaning=before_the_edit | manifest.meaning)
    return Split.over(store, manifest).meaning.recorded()


def publish_edit(ownership: Ownership, manifest: Manifest, files: Files) -> None:
    """Publish, and keep the files that are superseded: a reader that is open may still need them."""
    earlier = ownership.manifest
    if not earlier:
        return publish(ownership, manifest, files)
    before = [*earlier.retired, *current_files(earlier), *earlier.shards]
    names = listed_names(replace(manifest, retired=[]))
    retired = [StoredFile(f.name, f.size, f.crc32) for f in dict.fromkeys(before) if f.name not in names]
    annotations = [f for f in retired if f.name.startswith((f"{TABLES}/sentences", f"{TABLES}/goals"))]
    expired = set(annotations[:-RETIRED_ANNOTATIONS])
    publish(ownership, replace(manifest, retired=[file for file in retired if file not in expired]), files)


def check_unchanged(ownership: Ownership) -> None:
    """For a job that looked at the folder before it took the lock."""
    if find_manifest(ownership.destination) != ownership.manifest:
        raise ShardError(f"{ownership.destination.where('')} changed meanwhile. Run the same command again.")


def settle(ownership: Ownership) -> None:
    """Finish a publication from the work folder, and undo what a killed `ShardWriter` had begun."""
    if not (manifest := ownership.manifest):
        return
    for file, end in growing_files(manifest).items():
        if has_grown(ownership.destination, file):
            ownership.destination.replace_end(file.name, file.size - len(end), io.BytesIO(end))
    if not (moving := [f for f in (*manifest.shards, *manifest.side_files) if in_work_folder(f.name)]):
        return
    ownership.claim(unstaged(file).name for file in moving)
    for file in moving:
        ownership.destination.remove(unstaged(file).name)
        ownership.destination.copy(file.name, unstaged(file).name)
    shards = list(map(unstaged, manifest.shards))
    side_files = list(map(unstaged, manifest.side_files))
    publish(ownership, replace(manifest, shards=shards, side_files=side_files), {})


@contextmanager
def editing(dest: Location, options: Mapping[str, Any] | None) -> Iterator[tuple[Ownership, Split]]:
    """A finished split, which nobody else edits meanwhile."""
    destination = Destination(dest, options)
    check_is_not_cached(destination)
    with destination.locked():
        open_manifest(destination)  # explains a folder that is not one
        ownership = Ownership(destination)
        settle(ownership)
        yield ownership, Split.of(destination)


def check_is_not_cached(destination: Destination) -> None:
    if not destination.folder:
        return
    if any((parent / kept.NOTE).is_file() for parent in destination.folder.resolve().parents):
        raise ShardError(
            f"{destination.where('')} lies in the cache of conversions, where a change would be lost. "
            "Make shards of your own with `playshards convert`, and change those."
        )


def growing_files(manifest: Manifest) -> dict[StoredFile, bytes]:
    """Each with the published bytes at its end that the next episode overwrites."""
    name = manifest.extras.get(OPEN_SHARD, {}).get("name")
    files: dict[StoredFile, bytes] = {shard: TAR_END for shard in manifest.shards if shard.name == name}
    if manifest.journal:
        files[manifest.journal] = b""
    return files


def has_grown(destination: Destination, file: StoredFile) -> bool:
    return destination.exists(file.name) and destination.size(file.name) > file.size


def published_fault(destination: Destination, file: StoredFile, end: bytes | None) -> str | None:
    """What is wrong with a file, if anything. `end` is what `growing_files` has for it."""
    if not (fault := destination.fault(file)) or end is None or not has_grown(destination, file):
        return fault
    running = 0
    for piece in destination.leading(file.name, file.size - len(end)):
        running = crc32(piece, running)
    if crc32(end, running) == file.crc32:
        return None
    return fault
