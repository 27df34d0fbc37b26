"""Shard records to tables and a manifest, and putting these in place with the manifest last."""

from collections.abc import Mapping

from playshards.shard_tools.format.calvin_names import MARKER
from playshards.shard_tools.format.contents import Contents, add_episodes
from playshards.shard_tools.format.manifest import MANIFEST, Manifest
from playshards.shard_tools.format.tables import Files
from playshards.shard_tools.storage.destination import Destination
from playshards.shard_tools.storage.stored_file import StoredFile

__all__ = ["Contents", "add_episodes", "add_side_files", "publish"]

_EMPTY_NPZ = b"PK\5\6" + bytes(18)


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
