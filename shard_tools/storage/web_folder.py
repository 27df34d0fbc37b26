"""A folder on a web server.

It uses fsspec's session and options, but makes the requests itself: fsspec downloads a reply before it
looks at its status or size, and its `info` reports every failure as a missing file.
"""

import string
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from typing import Any
from urllib.parse import quote

from fsspec.asyn import sync

from playshards.shard_tools import limits
from playshards.shard_tools.storage.locations import split_folder
from playshards.shard_tools.storage.remote_folder import RemoteFolder


class RefusedError(PermissionError):
    """Status 401 or 403, which a bucket that may not be listed also gives for a file that is not there."""


class _StatusError(OSError):
    def __init__(self, reply: Any) -> None:
        wait = reply.headers.get("Retry-After")
        advice = f" (Retry-After: {wait})" if wait else ""
        super().__init__(f"the server answers {reply.status} {reply.reason}{advice}")
        self.headers = reply.headers


class WebFolder(RemoteFolder):
    def __init__(self, url: str, options: Mapping[str, Any], timeout: float) -> None:
        super().__init__(url.partition("://")[0] + "://", options, timeout)
        self._root, query = split_folder(url)
        self._query = quote(query.partition("#")[0], safe=string.punctuation)

    def path(self, name: str) -> str:
        return f"{self._root}/{quote(name)}{self._query}"

    def size(self, name: str) -> int:
        return sync(self.filesystem.loop, self._size, name, **self._deadline)

    def read_range(self, name: str, start: int, end: int, file_size: int) -> bytes:
        span = None if end - start == file_size else f"{start}-{end - 1}"  # small files need no Range
        return sync(self.filesystem.loop, self._read_range, name, span, end - start, **self._deadline)

    def read_whole(self, name: str, limit: int, where: str) -> bytes:
        return sync(self.filesystem.loop, self._read_whole, name, limit, where, **self._deadline)

    async def _size(self, name: str) -> int:
        async with self._get(name, "0-0") as reply:  # a signed URL is seldom signed for HEAD too
            total = reply.headers.get("Content-Range", "").rpartition("/")[2]
            if total.isdigit():
                await _body(reply, 1)  # so that the connection can be used again
                return int(total)
        async with self._get(name) as reply:
            return _stated_size(reply) or sum([len(piece) async for piece in reply.content.iter_any()])

    async def _read_range(self, name: str, span: str | None, count: int) -> bytes:
        async with self._get(name, span) as reply:
            if span and reply.status == 200:  # the whole shard is on its way
                raise PermissionError("the server ignores Range requests, which shards need")
            return b"" if reply.status == 416 else (await _body(reply, count))[:count]  # it may have grown

    async def _read_whole(self, name: str, limit: int, where: str) -> bytes:
        async with self._get(name) as reply:
            limits.check_size(_stated_size(reply), limit, where)
            content = await _body(reply, limit)
            limits.check_size(len(content), limit, f"the beginning alone of {where}")
            return content

    @asynccontextmanager
    async def _get(self, name: str, span: str | None = None) -> AsyncIterator[Any]:
        options = dict(self.filesystem.kwargs)
        # A server that compresses a reply sends the whole file, whatever range was asked for.
        headers = {**(options.pop("headers", None) or {}), "Accept-Encoding": "identity"}
        if span:
            headers["Range"] = f"bytes={span}"
        url = self.filesystem.encode_url(f"{self._root}/{quote(name)}")
        signed = type(url)(f"{url}{self._query}", encoded=True)  # a signature must arrive letter for letter
        session = await self.filesystem.set_session()
        async with session.get(signed, headers=headers, **options) as reply:
            if reply.status in (404, 410):
                raise FileNotFoundError
            if reply.status in (401, 403):
                raise RefusedError(
                    f"the server answers {reply.status} {reply.reason}. "
                    "Check the credentials, and whether the URL's signature has expired"
                )
            if reply.status >= 300 and not (span and reply.status == 416):  # 416: past the file's end
                raise _StatusError(reply)
            yield reply


def _stated_size(reply: Any) -> int:
    return 0 if "Content-Encoding" in reply.headers else reply.content_length or 0


async def _body(reply: Any, most: int) -> bytes:
    """The reply's body. If that is longer than `most` bytes, only a little more is downloaded."""
    pieces, size = [], 0
    while size <= most and (piece := await reply.content.readany()):
        pieces.append(piece)
        size += len(piece)
    return b"".join(pieces)
