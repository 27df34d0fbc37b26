"""The frames of a list of episodes, each of which its format knows how to read."""

from collections.abc import Callable, Collection, Generator, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, closing
from dataclasses import dataclass, replace
from itertools import repeat
from typing import Any, NamedTuple, Protocol, TypeVar

import numpy as np

from playshards.shard_tools import ranges
from playshards.shard_tools.codecs.images import height_axis
from playshards.shard_tools.errors import ShardError
from playshards.shard_tools.fields import Field, Frame, check_frame
from playshards.shard_tools.format.manifest import checksum_of
from playshards.shard_tools.sources.tree import Piece, Tree, reading

T = TypeVar("T")


class KeptOpen:
    """Keeps a file open for as long as one episode after another asks for it."""

    def __init__(self) -> None:
        self._open: dict[Hashable, tuple[Any, ExitStack]] = {}
        self._used: set[Hashable] = set()

    def get(self, opener: Callable[..., AbstractContextManager[T]], *arguments: Hashable) -> T:
        """What `with opener(*arguments)` gives."""
        key = (opener, *arguments)
        if key not in self._open:
            stack = ExitStack()
            self._open[key] = stack.enter_context(opener(*arguments)), stack
        self._used.add(key)
        return self._open[key][0]

    def close_unused(self) -> None:
        for key in self._open.keys() - self._used:
            _, stack = self._open.pop(key)
            stack.close()
        self._used.clear()

    def close(self) -> None:
        self._used.clear()
        self.close_unused()


class Steps(Protocol):
    """Reads one episode. It is pickled for workers, so it is small and holds no open file."""

    def read(self, fields: Sequence[Field], start: int, stop: int, files: KeptOpen) -> Iterator[Frame]:
        """The steps from `start` to before `stop`, one at a time. The last step lacks its short fields."""

    def stamp(self) -> Any:
        """A JSON value that is cheap to get, changes with the episode's files, and tells it from others."""


class Reader(NamedTuple):
    where: str
    steps: Steps
    fields: Sequence[Field]  # as this episode has them
    pieces: Sequence[Piece]  # what to fetch ahead, if the source is remote


@dataclass(frozen=True)
class EpisodeFrames:
    """The `SourceFrames` of a list of episodes."""

    tree: Tree
    fields: list[Field]
    readers: Sequence[Reader]
    episodes: np.ndarray
    needed: np.ndarray
    resized: Collection[str]

    def part(self, clips: np.ndarray) -> "EpisodeFrames":
        needed = ranges.union(clips)
        row_spans = np.searchsorted(self.episodes[:, 0], needed, side="right") - 1
        rows = np.unique(ranges.frame_ids(row_spans))
        readers = [self.readers[row] for row in rows]
        return replace(self, readers=readers, episodes=self.episodes[rows], needed=needed)

    def frames(self) -> Iterator[tuple[int, Frame | ShardError]]:
        rows = self.tree.looking_ahead([reader.pieces for reader in self.readers])
        with closing(rows), closing(KeptOpen()) as files:
            for row in rows:
                episode = self.episodes[row]
                for first, last in ranges.intersect(episode[None], self.needed).tolist():
                    frame_id = first
                    try:
                        for frame in self._checked(self.readers[row], episode, first, last, files):
                            yield frame_id, frame
                            frame_id += 1
                    except ShardError as error:
                        self.tree.check_reachable()
                        files.close()
                        yield from zip(range(frame_id, last + 1), repeat(error))
                files.close_unused()

    def stamp(self) -> int:
        return checksum_of([reader.steps.stamp() for reader in self.readers])

    def _checked(
        self, reader: Reader, episode: np.ndarray, first: int, last: int, files: KeptOpen
    ) -> Generator[Frame, None, None]:
        """Some frames of an episode, in the split's dtypes, each checked against its fields."""
        begin, end = episode.tolist()
        where = reader.where
        recast = self._stored_otherwise(reader.fields)
        with reading(where):
            frames = iter(reader.steps.read(reader.fields, first - begin, last - begin + 1, files))
            for frame_id in range(first, last + 1):
                frame = next(frames, None)
                if frame is None:
                    raise ShardError(f"{where} ends after {frame_id - begin} of its {end - begin + 1} steps")
                expected = [field for field in reader.fields if not field.short or frame_id < end]
                if self.resized:
                    expected = [self._at_its_size(field, frame) for field in expected]
                check_frame(frame, expected, where)
                if recast:
                    frame = {
                        **frame,
                        **{f.name: _cast(frame[f.name], f, where) for f in recast if f.name in frame},
                    }
                yield frame

    def _stored_otherwise(self, own: Sequence[Field]) -> list[Field]:
        """The split's fields of which an episode has another dtype, or a number in place of a list of one."""
        by_name = {field.name: field for field in own}
        return [
            field
            for field in self.fields
            if field.dtype != by_name[field.name].dtype or len(field.shape) != len(by_name[field.name].shape)
        ]

    def _at_its_size(self, field: Field, frame: Frame) -> Field:
        """A camera that is to be resized may have any size in any frame."""
        if field.name in self.resized and field.name in frame:
            sized = replace(field, shape=frame[field.name].shape)
            if differs_in_size_at_most(field, sized):
                return sized
        return field


def _cast(value: Any, field: Field, where: str) -> np.ndarray:
    """Floats may be rounded to a narrower float. Any other change of a value is refused."""
    with np.errstate(all="ignore"):
        cast = np.asarray(value).astype(field.dtype)
    is_kept = cast == value
    if field.dtype.kind == "f":
        is_kept = np.isfinite(cast) == np.isfinite(value)
    if not np.all(is_kept):
        raise ShardError(f"{where}: {field.name} has a value that its dtype, {field.dtype}, cannot hold")
    return cast.reshape(field.shape)


def differs_in_size_at_most(one: Field, other: Field) -> bool:
    """Whether two fields are one camera, with the same channels."""
    if (one.name, one.dtype, len(one.shape)) != (other.name, other.dtype, len(other.shape)):
        return False
    channels = slice(2, 3)
    if height_axis(one.shape):
        channels = slice(0, 1)
    return len(one.shape) in (2, 3) and one.shape[channels] == other.shape[channels]
