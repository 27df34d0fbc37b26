"""A folder behind an fsspec URL, as one process sees it, and the repeating of requests that fail.

Each method of a folder is one attempt. `with_retries` repeats one at the pace that the server asks for.
"""

import asyncio
import inspect
import os
import posixpath
import random
import re
import selectors
import string
import threading
import time
import warnings
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager, suppress
from email.utils import parsedate_to_datetime
from functools import cache
from typing import Any, TypeVar
from urllib.parse import quote

import fsspec
import tenacity
from fsspec.asyn import sync

from playshards.shard_tools import limits
from playshards.shard_tools.errors import ShardError
from playshards.shard_tools.extras import require
from playshards.shard_tools.storage.locations import split_folder

T = TypeVar("T")

TIMEOUT = 60.0
LONGEST_WAIT = 300  # seconds; a server that asks for more is down, not busy

_LASTING = (FileNotFoundError, NotADirectoryError, PermissionError, ShardError)
_CACHES = {"blockcache", "cached", "filecache", "simplecache"}
_EXTRAS = {"s3": ("s3fs", "s3"), "s3a": ("s3fs", "s3"), "hf": ("huggingface_hub", "hub")}
_OWN_TIMEOUT = {"ftp", "sftp", "ssh"}
_THREAD_SAFE = {"hf", "memory"}  # beside the asynchronous back ends

# A forked child that dropped a file system would close connections that its parent still uses.
_never_dropped: dict[int, Any] = {}
# One lock for each process, because fsspec gives two folders on one server the same connection.
_turns: dict[int, Any] = {}


class RemoteFolder:
    def __init__(self, url: str, options: Mapping[str, Any], timeout: float) -> None:
        protocols = _protocols(url)
        for protocol in _EXTRAS.keys() & protocols:
            require(*_EXTRAS[protocol])
        is_asynchronous = fsspec.get_filesystem_class(protocols[-1]).async_impl
        if is_asynchronous and len(protocols) > 1:
            inner = {"loop": _event_loop(os.getpid()), **options.get(protocols[-1], {})}
            options = {**options, protocols[-1]: inner}
        if is_asynchronous and len(protocols) == 1:
            options = {"loop": _event_loop(os.getpid()), **options}
        elif protocols[0] in _OWN_TIMEOUT:
            options = {"timeout": timeout, **options}
        elif timeout != TIMEOUT:
            warnings.warn(
                f"timeout={timeout:g} has no effect on {protocols[0]}://, whose requests cannot be "
                "interrupted. Set that back end's own limit instead.",
                stacklevel=2,
            )
        self._url = url
        self._options = options
        self._is_hub = protocols[0] == "hf"
        self._connect()
        self._is_shared = self.filesystem.async_impl or protocols[0] in _THREAD_SAFE
        self._turn = _turns.setdefault(os.getpid(), threading.RLock())
        self._failed = False
        # fsspec can only interrupt its asynchronous back ends. The others would read ahead by megabytes.
        self._deadline: dict[str, Any] = {}
        if self.filesystem.async_impl:
            self._deadline["timeout"] = timeout
        self._read_options = self._deadline or {"cache_type": "none"}

    def run(self, request: Callable[..., T], *args: Any) -> T:
        """Make a request. A back end with one connection, such as FTP, serves one thread at a time."""
        if self._is_shared:
            return request(*args)
        with self._turn:
            if self._failed:  # the connection may be closed, or in the middle of a reply
                _never_dropped.pop(id(self.filesystem), None)
                self.filesystem.clear_instance_cache()
                self._connect()
                self._failed = False
            try:
                return request(*args)
            except BaseException as error:
                self._failed = not isinstance(error, FileNotFoundError)
                raise

    def path(self, name: str) -> str:
        return posixpath.join(self._root, name)

    def size(self, name: str) -> int:
        self.filesystem.invalidate_cache()
        return self.filesystem.info(self.path(name), **self._deadline)["size"]

    def read_range(self, name: str, start: int, end: int, file_size: int) -> bytes:
        options = self._read_options
        if self._is_hub:  # it would ask its API for the size, and those requests are rationed
            options = options | {"size": file_size}
        return self.filesystem.cat_file(self.path(name), start=start, end=end, **options)

    def read_whole(self, name: str, limit: int, where: str) -> bytes:
        limits.check_size(self.size(name), limit, where)
        return self.filesystem.cat_file(self.path(name), **self._read_options)

    def _connect(self) -> None:
        self.filesystem, self._root = fsspec.core.url_to_fs(self._url, **self._options)
        _never_dropped[id(self.filesystem)] = self.filesystem


def _protocols(url: str) -> list[str]:
    """The protocols of a chain such as `zip://training::s3://bucket/shards.zip`, outermost first."""
    links = url.split("::")
    protocols = [link.partition("://")[0] for link in links]
    for protocol in protocols[:-1]:
        if protocol in _CACHES:
            raise ValueError(
                f"fsspec's {protocol} cannot be shared between threads. "
                f"Leave out '{protocol}::', and give cache_dir= to keep what was read on local disk"
            )
        options = inspect.signature(fsspec.get_filesystem_class(protocol).__init__).parameters
        if "target_protocol" not in options:  # it does not read from another file system
            raise ValueError("fsspec would cut this URL at its '::'. Choose a name without one")
    return protocols


@cache
def _event_loop(process: int) -> asyncio.AbstractEventLoop:
    """fsspec's own loop uses epoll, whose list of sockets a forked child shares, and empties as it exits."""
    loop = asyncio.SelectorEventLoop(selectors.PollSelector())
    threading.Thread(target=loop.run_forever, name="playshards-network", daemon=True).start()
    return loop


class RefusedError(PermissionError):
    """Status 401 or 403, which a bucket that may not be listed also gives for a file that is not there."""


class _StatusError(OSError):
    def __init__(self, reply: Any) -> None:
        message = f"the server answers {reply.status} {reply.reason}"
        if wait := reply.headers.get("Retry-After"):
            message += f" (Retry-After: {wait})"
        super().__init__(message)
        self.headers = reply.headers


class WebFolder(RemoteFolder):
    """It uses fsspec's session and options, but makes the requests itself: fsspec downloads a reply before
    it looks at its status or size, and its `info` reports every failure as a missing file.
    """

    def __init__(self, url: str, options: Mapping[str, Any], timeout: float) -> None:
        super().__init__(url.partition("://")[0] + "://", options, timeout)
        self._root, query = split_folder(url)
        self._query = quote(query.partition("#")[0], safe=string.punctuation)

    def path(self, name: str) -> str:
        return f"{self._root}/{quote(name)}{self._query}"

    def size(self, name: str) -> int:
        return sync(self.filesystem.loop, self._size, name, **self._deadline)

    def read_range(self, name: str, start: int, end: int, file_size: int) -> bytes:
        span = None
        if end - start != file_size:  # a whole file can come from a server that knows no Range
            span = f"{start}-{end - 1}"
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
                raise PermissionError("the server ignores Range requests, which are needed to read from it")
            if reply.status == 416:
                return b""
            content = await _body(reply, count)
            return content[:count]  # the file may have grown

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
    if "Content-Encoding" in reply.headers:
        return 0
    return reply.content_length or 0


async def _body(reply: Any, most: int) -> bytes:
    """The reply's body. If that is longer than `most` bytes, only a little more is downloaded."""
    pieces = []
    size = 0
    while size <= most and (piece := await reply.content.readany()):
        pieces.append(piece)
        size += len(piece)
    return b"".join(pieces)


def with_retries(request: Callable[[], T], retries: int, stop: threading.Event | None = None) -> T:
    """The request's result, or its last error. Setting `stop` ends the pauses and the attempts."""
    stop = stop or threading.Event()

    def pause(seconds: float) -> None:
        if stop.wait(seconds):
            raise ShardError("the read was abandoned")

    return tenacity.Retrying(
        stop=tenacity.stop_after_attempt(retries + 1),
        wait=_seconds_to_wait,
        sleep=pause,
        retry=tenacity.retry_if_exception(_may_pass),
        reraise=True,
    )(request)


def _may_pass(error: BaseException) -> bool:
    if not isinstance(error, Exception) or isinstance(error, _LASTING):
        return False
    status = getattr(error, "status", None) or getattr(response_to(error), "status_code", None)
    return status not in (401, 403) and retry_after(error) <= LONGEST_WAIT


def _seconds_to_wait(state: tenacity.RetryCallState) -> float:
    assert state.outcome
    # The jitter keeps ranks apart. It must not draw from the generator that the user has seeded.
    backoff = min(10, 0.1 * 2 ** min(state.attempt_number, 8)) * random.SystemRandom().uniform(0.5, 1.5)
    return retry_after(state.outcome.exception()) + backoff


def response_to(error: BaseException | None) -> Any:
    """The reply that led to an error, which HTTP libraries leave on it or on one of its causes."""
    while error is not None:
        response = getattr(error, "response", None)
        if response is not None:
            return response
        error = error.__cause__
    return None


def retry_after(error: BaseException | None) -> float:
    """The seconds for which the reply behind an error asks to be left alone, or 0 if it does not say."""
    headers = _headers_of(error)
    value = headers.get("retry-after", "")
    with suppress(ValueError):
        return max(0, float(value))
    with suppress(ValueError):
        return max(0, parsedate_to_datetime(value).timestamp() - time.time())
    # The Hub names the end of its counting window in every reply, but it matters only once none is left.
    window = re.search(r"\br=0;\s*t=(\d+)", headers.get("ratelimit", ""))
    if window:
        return int(window[1])
    return 0


def _headers_of(error: BaseException | None) -> Mapping[str, str]:
    response = response_to(error)
    if isinstance(response, dict):  # botocore's
        return response.get("ResponseMetadata", {}).get("HTTPHeaders", {})
    return getattr(error, "headers", None) or getattr(response, "headers", None) or {}
