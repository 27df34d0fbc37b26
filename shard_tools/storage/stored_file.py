"""A file as a manifest records it: enough to tell whether the bytes under its name are the right ones."""

from dataclasses import dataclass

from zlib_ng.zlib_ng import crc32


@dataclass(frozen=True)
class StoredFile:
    name: str
    size: int
    crc32: int

    @classmethod
    def of(cls, name: str, content: bytes) -> "StoredFile":
        return cls(name, len(content), crc32(content))
