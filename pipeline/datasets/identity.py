"""The checksum by which a saved loader state knows its frames."""

from collections.abc import Iterable, Sequence

from playshards.shard_tools.format.manifest import Manifest, checksum_of


def data_checksum(manifest: Manifest, fields: Sequence[str], saved: object = None) -> int:
    """A checksum of the episodes and of the tars that hold these fields.

    Some states also counted the tars of other fields that had been added by then. If `saved` is such a
    checksum of this split, it is the result.
    """

    def checksum(shards: Iterable[int]) -> int:
        return checksum_of([manifest.episodes_content, [manifest.shards[n].content for n in shards]])

    read = sorted({n for name in (manifest.fields[0].name, *fields) for n in manifest.shards_of(name)})
    for numbers in manifest.field_shards.values():
        end = max(numbers, default=0) + 1
        if end > max(read, default=0) and checksum(range(end)) == saved:
            return checksum(range(end))
    return checksum(read)
