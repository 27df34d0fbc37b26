"""Reading a source's files from a URL.

Planning a conversion looks at a little of each file, and gets that by ranges. Converting needs nearly all
of it, and gets temporary local copies of the pieces that it is about to read.
"""

import hashlib
import os
import threading
import uuid
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

from playshards.shard_tools import limits
from playshards.shard_tools.errors import ShardError, UnreachableError
from playshards.shard_tools.sources.archives import SourceFile
from playshards.shard_tools.sources.tree import Piece, Tree, reading
from playshards.shard_tools.storage import fetched_files
from playshards.shard_tools.storage.lfs import check_not_pointer
from playshards.shard_tools.storage.listed_store import CONNECTIONS, ListedStore
from playshards.shard_tools.storage.locations import shown, split_folder
from playshards.shard_tools.storage.range_file import RANGE_BYTES, open_by_ranges
from playshards.shard_tools.storage.store import StoredFile

T = TypeVar("T")
R = TypeVar("R")

_AHEAD_BYTES = 64 * limits.MIB  # of one process, beyond the pieces that it is reading
_PIECES_AT_ONCE = 8
_RANGES_AT_ONCE = CONNECTIONS // _PIECES_AT_ONCE  # of each of those


class RemoteTree(Tree):
    """A member's `size` is the listing's, and its `crc32` is that of the version which the listing gave."""

    is_remote = True

    def __init__(self, url: str, options: Mapping[str, Any] | None) -> None:
        super().__init__(Path(split_folder(shown(url))[0]), zipped=False)  # the path only gives names
        self.store = ListedStore(url, options)
        self._visit = uuid.uuid4().hex  # keeps a conversion from using copies of an earlier one
        self._failure = ""
        self._bytes_until_trim = 0

    def __getstate__(self) -> dict[str, Any]:
        """Each task gets a tree of its own, and may fetch too little to reach the next trim."""
        return vars(self) | {"_bytes_until_trim": 0}

    def where(self, name: str) -> str:
        return self.store.where(name).rstrip("/")

    @contextmanager
    def open_piece(self, piece: Piece) -> Iterator[BinaryIO]:
        where = self.where(piece.member.name)
        with self._copy_of(piece) as path, reading(where), path.open("rb") as file:
            check_not_pointer(os.pread(file.fileno(), 64, 0), where)
            yield file

    def as_path(self, member: SourceFile) -> AbstractContextManager[Path]:
        return self._copy_of(Piece(member))

    def map(self, function: Callable[[T], R], items: Iterable[T], copied_bytes: int = 0) -> Iterator[R]:
        fitting = fetched_files.KEPT_BYTES // max(1, copied_bytes)
        pool = ThreadPoolExecutor(max(1, min(fitting, CONNECTIONS)), "playshards-source")
        running: deque[Future[R]] = deque()
        try:
            for item in items:
                running.append(pool.submit(function, item))
                if len(running) == 2 * CONNECTIONS:
                    yield running.popleft().result()
            while running:
                yield running.popleft().result()
        except KeyboardInterrupt:
            self._failure = "the conversion was interrupted"  # which ends the threads at their next request
            raise
        finally:
            pool.shutdown(cancel_futures=True)

    def looking_ahead(self, needs: Sequence[Sequence[Piece]]) -> Generator[int, None, None]:
        pool = ThreadPoolExecutor(_PIECES_AT_ONCE, "playshards-fetch")
        stop = threading.Event()
        held: dict[Piece, ExitStack] = {}
        try:
            for position in range(len(needs)):
                due = _due_pieces(needs, position)
                for piece in held.keys() - set(due):
                    held.pop(piece).close()
                new = [piece for piece in due if piece not in held]
                # All are reserved before any is fetched, since a fetch makes room for itself.
                for piece in new:
                    held[piece] = ExitStack()
                    held[piece].enter_context(self._reserved(piece))
                for piece in new:
                    pool.submit(self._fetch_ahead, piece, stop)
                yield position
        finally:
            stop.set()
            pool.shutdown(cancel_futures=True)
            for reservation in held.values():
                reservation.close()

    def check_reachable(self) -> None:
        if self._failure:
            raise UnreachableError(self._failure)

    @contextmanager
    def requesting(self, stop: threading.Event | None = None) -> Iterator[None]:
        """Remember the failure of a request, which a parser or a reader may take for damage in a file."""
        self.check_reachable()
        try:
            yield
        except ShardError as error:
            if not (stop and stop.is_set()):
                self._failure = self._failure or str(error)
            raise

    def _version(self, member: SourceFile) -> list[int]:
        return [member.size, member.crc32]

    def _read(self, member: SourceFile, limit: int) -> bytes:
        limits.check_size(member.size, limit, self.where(member.name))
        return self._read_range(member, 0, member.size)

    @contextmanager
    def _open(self, member: SourceFile) -> Iterator[BinaryIO]:
        with open_by_ranges(partial(self._read_range, member), member.size) as file:
            yield file

    def _read_range(
        self, member: SourceFile, start: int, size: int, stop: threading.Event | None = None
    ) -> bytes:
        file = StoredFile(member.name, member.size, member.crc32)
        with self.requesting(stop):
            return bytes(self.store.read(file, start, size, stop))

    @contextmanager
    def _reserved(self, piece: Piece) -> Iterator[Path]:
        key = hashlib.sha256(ascii((self._visit, piece)).encode()).hexdigest()[:32]
        with ExitStack() as stack:
            with self.requesting(), self._writing(piece):
                path = stack.enter_context(fetched_files.reserved(key, _size_of(piece)))
            yield path

    @contextmanager
    def _copy_of(self, piece: Piece, stop: threading.Event | None = None) -> Iterator[Path]:
        with self._reserved(piece) as path:
            with self.requesting(stop), self._writing(piece):
                fetched_files.ensure(path, partial(self._fill, piece, stop))
            yield path

    def _fetch_ahead(self, piece: Piece, stop: threading.Event) -> None:
        with suppress(ShardError), self._copy_of(piece, stop):  # the reader is told of any failure
            pass

    def _fill(self, piece: Piece, stop: threading.Event | None, descriptor: int) -> None:
        size = _size_of(piece)
        self._make_room(size)

        def copy_range(offset: int) -> None:
            if stop and stop.is_set():
                raise ShardError("the read was abandoned")
            data = self._read_range(piece.member, piece.start + offset, min(RANGE_BYTES, size - offset), stop)
            while data:
                written = os.pwrite(descriptor, data, offset)
                offset += written
                data = data[written:]

        with ThreadPoolExecutor(_RANGES_AT_ONCE, "playshards-range") as pool:
            list(pool.map(copy_range, range(0, size, RANGE_BYTES)))

    def _make_room(self, size: int) -> None:
        """Trimming lists all copies, so it is done only once for many small ones."""
        self._bytes_until_trim -= fetched_files.counted_bytes(size)
        if self._bytes_until_trim < 0:
            self._bytes_until_trim = fetched_files.KEPT_BYTES // 16
            fetched_files.trim()

    @contextmanager
    def _writing(self, piece: Piece) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise ShardError(
                f"cannot keep a temporary copy of {self.where(piece.member.name)}: {error.strerror}. "
                "Set TMPDIR to a local folder with more room."
            ) from None


def _size_of(piece: Piece) -> int:
    return (piece.stop or piece.member.size) - piece.start


def _due_pieces(needs: Sequence[Sequence[Piece]], position: int) -> list[Piece]:
    """The pieces at a position, and as many of the following as may be fetched ahead, in order."""
    due = dict.fromkeys(needs[position])
    room = _AHEAD_BYTES
    for later in needs[position + 1 : position + CONNECTIONS]:
        new = [piece for piece in later if piece not in due]
        room -= sum(fetched_files.counted_bytes(_size_of(piece)) for piece in new)
        if room < 0:
            break
        due.update(dict.fromkeys(new))
    return list(due)
