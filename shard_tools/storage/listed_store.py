"""A folder at a URL whose files no manifest lists, so that the server is asked for them."""

import posixpath
from collections.abc import Mapping
from typing import Any, NamedTuple
from urllib.parse import unquote

import fsspec.config
from zlib_ng.zlib_ng import crc32

from playshards.shard_tools.errors import ShardError
from playshards.shard_tools.storage.locations import is_web
from playshards.shard_tools.storage.store import MissingFileError, Store

CONNECTIONS = 32  # of one process

# What back ends call the thing that changes with a file's content, the surest first.
_VERSION_KEYS = ("ETag", "etag", "generation", "blob_id", "mtime", "LastModified", "last_modified", "modify")


class Entry(NamedTuple):
    name: str  # empty for the listed path itself, if that is a file
    is_folder: bool
    size: int = 0
    version: int = 0  # a checksum that changes with the file, where the server tells


class ListedStore(Store):
    def __init__(self, url: str, options: Mapping[str, Any] | None = None) -> None:
        options = dict(options or {})
        if url.startswith(("s3://", "s3a://")):  # botocore would make all but ten requests wait
            given = (fsspec.config.conf.get("s3", {}) | options).get("config_kwargs") or {}
            options["config_kwargs"] = {"max_pool_connections": CONNECTIONS, **given}
        super().__init__(url, options)

    def entries(self, folder: str) -> list[Entry]:
        """What a folder holds. Its name ends with a slash, or is empty for the top."""
        if is_web(self.location):
            return self._linked_entries(folder)
        try:
            return self._attempt(folder, self._listed_entries, folder)
        except MissingFileError:  # to an object store, an empty folder is an absent one
            return []

    def _listed_entries(self, folder: str) -> list[Entry]:
        filesystem, path = self._remote(folder)
        path = path.rstrip("/") or path
        filesystem.invalidate_cache(path)
        entries = []
        for found in filesystem.ls(path, detail=True):
            is_folder = found["type"] == "directory"
            version = next((found[key] for key in _VERSION_KEYS if found.get(key)), "")
            name = posixpath.basename(found["name"].rstrip("/"))
            if found["name"].strip("/") == path.strip("/"):
                if is_folder or found["name"].endswith("/"):  # some tools mark a folder with an empty object
                    continue
                name = ""
            entries.append(Entry(name, is_folder, found.get("size") or 0, crc32(str(version).encode())))
        return entries

    def _linked_entries(self, folder: str) -> list[Entry]:
        """A web server's index page gives names alone, so each size takes a request."""
        filesystem, url = self._remote(folder)
        try:
            links = self._attempt(folder, filesystem.ls, url, False)
        except ShardError as error:
            raise type(error)(
                f"{error}. On a web server, a source other than shards needs index pages"
            ) from None
        entries = []
        for link in links:
            name = unquote(link.removeprefix(url))
            own = name.removesuffix("/")
            if own in ("", ".", "..") or "/" in own or "?" in link:
                continue
            if name.endswith("/"):
                entries.append(Entry(own, is_folder=True))
            else:
                entries.append(Entry(own, is_folder=False, size=self.size(folder + own)))
        return entries
