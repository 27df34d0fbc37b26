"""A folder behind an fsspec URL, as one process sees it. Each method is one attempt, with no retries."""

import asyncio
import inspect
import os
import posixpath
import selectors
import threading
import warnings
from collections.abc import Callable, Mapping
from functools import cache
from typing import Any, TypeVar

import fsspec

from playshards.shard_tools import limits
from playshards.shard_tools.extras import require

T = TypeVar("T")

TIMEOUT = 60.0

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
        if len(protocols) == 1 and fsspec.get_filesystem_class(protocols[0]).async_impl:
            options = {"loop": _event_loop(os.getpid()), **options}
        elif protocols[0] in _OWN_TIMEOUT:
            options = {"timeout": timeout, **options}
        elif timeout != TIMEOUT:
            warnings.warn(
                f"timeout={timeout:g} has no effect on {protocols[0]}://, whose requests cannot be "
                "interrupted. Set that back end's own limit instead.",
                stacklevel=2,
            )
        self._url, self._options = url, options
        self._connect()
        self._is_shared = self.filesystem.async_impl or protocols[0] in _THREAD_SAFE
        self._turn, self._failed = _turns.setdefault(os.getpid(), threading.RLock()), False
        # fsspec can only interrupt its asynchronous back ends. The others would read ahead by megabytes.
        self._deadline: dict[str, Any] = {"timeout": timeout} if self.filesystem.async_impl else {}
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
        return self.filesystem.cat_file(self.path(name), start=start, end=end, **self._read_options)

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
