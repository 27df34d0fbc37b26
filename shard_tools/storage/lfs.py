"""The stand-ins that a clone without Git LFS leaves in place of large files."""

from playshards.shard_tools.errors import ShardError

LARGEST_POINTER = 1024  # bytes, by the specification
_START = b"version https://git-lfs"


def check_not_pointer(head: bytes | memoryview, where: str) -> None:
    """Refuse a file whose first bytes are those of a Git LFS pointer."""
    if head[: len(_START)] == _START:
        raise ShardError(f"{where} is only a Git LFS pointer: run `git lfs pull`")
