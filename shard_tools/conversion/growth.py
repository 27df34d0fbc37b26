"""The two files that `ShardWriter` extends in place: its last shard, and the journal.

The manifest says how much of each is published. Anything beyond that is an episode that is being written,
or whose writer was killed. It is no part of the dataset, and the next edit cuts it off.
"""

import io
import tarfile

from zlib_ng.zlib_ng import crc32

from playshards.shard_tools.format.manifest import Manifest
from playshards.shard_tools.storage.destination import Destination
from playshards.shard_tools.storage.stored_file import StoredFile

TAR_END = bytes(2 * tarfile.BLOCKSIZE)
OPEN_SHARD = "open_shard"  # in a manifest's extras: {name, frames, crc32 of all before the tar's end}


def growing_files(manifest: Manifest) -> dict[StoredFile, bytes]:
    """Each with the published bytes at its end that the next episode overwrites."""
    name = manifest.extras.get(OPEN_SHARD, {}).get("name")
    files: dict[StoredFile, bytes] = {shard: TAR_END for shard in manifest.shards if shard.name == name}
    return files | ({manifest.journal: b""} if manifest.journal else {})


def has_grown(destination: Destination, file: StoredFile) -> bool:
    return destination.exists(file.name) and destination.size(file.name) > file.size


def cut_back(destination: Destination, manifest: Manifest) -> None:
    for file, end in growing_files(manifest).items():
        if has_grown(destination, file):
            destination.replace_end(file.name, file.size - len(end), io.BytesIO(end))


def published_fault(destination: Destination, file: StoredFile, end: bytes | None) -> str | None:
    """What is wrong with a file, if anything. `end` is what `growing_files` has for it."""
    if not (fault := destination.fault(file)) or end is None or not has_grown(destination, file):
        return fault
    running = 0
    for piece in destination.leading(file.name, file.size - len(end)):
        running = crc32(piece, running)
    return None if crc32(end, running) == file.crc32 else fault
