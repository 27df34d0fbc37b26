"""A split made from a list of episodes. The rules that hold for every format are kept here."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, closing
from dataclasses import dataclass, field, replace
from itertools import groupby, islice, repeat
from typing import Any, Protocol, TypeVar

import numpy as np

from playshards.shard_tools import limits, ranges
from playshards.shard_tools.codecs.images import height_axis
from playshards.shard_tools.errors import ShardError, counted, listed
from playshards.shard_tools.fields import LOSSLESS, Field, Frame, check_fields, check_frame
from playshards.shard_tools.format.annotations import DEFAULT_SET, Annotations, AnnotationSet
from playshards.shard_tools.format.manifest import checksum_of
from playshards.shard_tools.sources.source import Source, SourceSplit, check_wanted
from playshards.shard_tools.sources.tree import reading

T = TypeVar("T")

_NO_SPLIT, _MOST_NOTES = "unsplit", 20
_USE_THE_LAST_STEP = (
    "by CALVIN's rule no window holds an episode's last step, where a final reward may lie; "
    "load with include_last_frame=True to use it"
)
_LEAVE_THE_LAST_STEP = (
    "no window holds an episode's last step, which is right here: as in RLDS, the action where is_last is "
    "set is not valid, so do not train on it"
)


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
            self._open.pop(key)[1].close()
        self._used.clear()

    def close(self) -> None:
        self._used.clear()
        self.close_unused()


class Steps(Protocol):
    """Reads one episode. It is pickled for workers, so it is small and holds no open file."""

    def read(self, fields: Sequence[Field], start: int, stop: int, files: KeptOpen) -> Iterator[Frame]:
        """The steps from `start` to before `stop`, one at a time. The last step lacks its short fields."""

    def stamp(self) -> Any:
        """A JSON value that is cheap to get, and changes when the episode's files do."""


Reader = tuple[str, Steps, Sequence[Field]]  # where an episode is, and the fields as it has them


@dataclass(frozen=True)
class SourceEpisode:
    where: str  # names it in messages, and gives its place in the natural order
    length: int
    fields: Sequence[Field]
    steps: Steps
    sentence: str | Sequence[str] = ""  # one for the episode, or one for each step
    values: Mapping[str, Any] = field(default_factory=dict)  # numbers, text, or small arrays of these
    sentence_from: str = ""  # the name of its text in the source


def natural_key(name: str) -> tuple[list[Any], str]:
    """Sorts demo_2 before demo_10."""
    parts = re.split(r"([0-9]{1,99})", name)
    return [int(part) if number % 2 else part for number, part in enumerate(parts)], name


@dataclass
class Survey:
    """What a format found in a source. Episodes and faults are by split, or under ""."""

    episodes: dict[str, list[SourceEpisode]] = field(default_factory=lambda: defaultdict(list))
    faults: dict[str, list[str]] = field(default_factory=lambda: defaultdict(list))  # one for each episode
    arrays: set[str] = field(default_factory=set)  # that could be fields, but that the episodes may not list
    lost_arrays: set[str] = field(default_factory=set)
    gaps: list[str] = field(default_factory=list)  # about other data that is not converted
    not_carried: set[str] = field(default_factory=set)  # attributes and other files
    cuts: set[str] = field(default_factory=set)  # the ways in which episodes were told apart
    notes: dict[str, None] = field(default_factory=dict)  # each once, in order
    metadata: dict[str, Any] = field(default_factory=dict)
    is_rlds: bool = False

    def note(self, remark: str) -> None:
        self.notes[remark] = None

    def add(self, other: "Survey") -> None:
        self.episodes[""] += other.episodes[""]
        self.arrays |= other.arrays
        self.lost_arrays |= other.lost_arrays
        self.cuts |= other.cuts
        self.notes |= other.notes
        self.faults[""] += other.faults[""]

    def filled_splits(self) -> list[str]:
        """The splits that have episodes, or else "". The first gets the faults of all that have none."""
        keys = [key for key, episodes in self.episodes.items() if episodes] or [""]
        self.faults[keys[0]] += [f for key in sorted(self.faults.keys() - keys) for f in self.faults.pop(key)]
        return keys

    def splits(self, source: Source) -> list[SourceSplit]:
        """The splits by name, with their episodes in natural order."""
        self.episodes = {
            key: sorted(episodes, key=lambda episode: natural_key(episode.where))
            for key, episodes in sorted(self.episodes.items())
        }
        keys, path = self.filled_splits(), source.browser.path
        folders, stem = [key or _NO_SPLIT * (len(keys) > 1) for key in keys], path.name.partition(".")[0]
        return [self.split(source, key, to or stem, to, str(path)) for key, to in zip(keys, folders)]

    def split(self, source: Source, key: str, name: str, subfolder: str, where: str) -> SourceSplit:
        """The episodes of one split, with their frames numbered from 0.

        Empty episodes, and those whose fields are not the usual ones, join its faults.
        """
        wanted, resized, found = source.wanted, tuple(source.resized), self.episodes.get(key, [])
        faults = [_fault(episode) for episode in found]
        bad = [*self.faults[key], *filter(None, faults)]
        if not (found := [episode for episode, fault in zip(found, faults) if not fault]):
            raise ShardError("\n".join([f"{where} has no episode that can be read", *bad[:20]]))
        present = {f.name for episode in found for f in episode.fields}
        check_wanted(wanted, present, where)
        chosen = [tuple(f for f in episode.fields if not wanted or f.name in wanted) for episode in found]
        common = _common_sizes({f for own in chosen for f in own if f.name in resized})
        kinds = [frozenset(common.get(f, f) for f in own) if common else frozenset(own) for own in chosen]
        usual = Counter(kinds).most_common(1)[0][0]
        fields = sorted(usual, key=lambda f: f.name)
        check_fields(fields, where)
        bad += [_unlike(e.where, own, fields) for e, own, kind in zip(found, chosen, kinds) if kind != usual]
        alike = [(episode, own) for episode, own, kind in zip(found, chosen, kinds) if kind == usual]
        readers = [(episode.where, episode.steps, own if common else fields) for episode, own in alike]
        found = [episode for episode, _ in alike]

        limits.check_count(len(found), limits.EPISODES, "episodes", where)
        limits.check_count(sum(episode.length for episode in found), limits.FRAMES, "frames", where)
        spans = ranges.end_to_end([episode.length for episode in found])
        keys = sorted({key for episode in found for key in episode.values})
        lost = listed(sorted(self.lost_arrays), 10)
        gaps = [f"not carried over, being neither numbers per step nor small values: {lost}"]
        return SourceSplit(
            name,
            subfolder,
            where,
            spans,
            EpisodeFrames(fields, readers, spans, spans, resized),
            bad_files=bad,
            annotations=annotations_of([episode.sentence for episode in found], spans, where),
            episode_values={key: [plain(episode.values.get(key)) for episode in found] for key in keys},
            metadata=plain(self.metadata),
            other_fields=sorted((present | self.arrays) - set(wanted)) if wanted else [],
            notes=list(self._notes(subfolder, fields, common.values())),
            gaps=self.gaps + gaps * bool(self.lost_arrays),
            cut="; or ".join(sorted(self.cuts)[:3]),
            sentences_from=", ".join(sorted({episode.sentence_from for episode in found} - {""})),
            advice=_LEAVE_THE_LAST_STEP if self.is_rlds or "is_last" in present else _USE_THE_LAST_STEP,
        )

    def _notes(self, subfolder: str, fields: list[Field], mixed: Collection[Field]) -> Iterator[str]:
        if subfolder == _NO_SPLIT:
            yield "these episodes belong to none of the source's splits"
        yield from islice(self.notes, _MOST_NOTES)
        if len(self.notes) > _MOST_NOTES:
            yield f"and {counted(len(self.notes) - _MOST_NOTES, 'more such remark')}"
        yield from (f"{f.name} has several sizes, which are all resized" for f in fields if f in mixed)
        for name in (f.name for f in fields if f.short):
            yield f"{name} is a step shorter than its episodes; windows pad that step"
        if self.not_carried:
            yield f"not carried over: {listed(sorted(self.not_carried, key=natural_key), 10)}"


def _fault(episode: SourceEpisode) -> str:
    if re.search(r"[\ud800-\udfff]", "".join(episode.sentence)):
        return f"{episode.where} has a sentence that is not Unicode text"
    return f"{episode.where} has no steps" if episode.length < 1 else ""


def _common_sizes(cameras: set[Field]) -> dict[Field, Field]:
    """For each camera that comes in several sizes, one field that stands for them: the largest, decoded."""
    common = {}
    for camera in cameras:
        if len(sizes := {f.shape for f in cameras if _differs_in_size_at_most(f, camera)}) > 1:
            common[camera] = replace(camera, shape=max(sizes), codec=LOSSLESS)
    return common


def _differs_in_size_at_most(one: Field, other: Field) -> bool:
    if (one.name, one.dtype, len(one.shape)) != (other.name, other.dtype, len(other.shape)):
        return False
    axis = 0 if height_axis(one.shape) else 2
    return len(one.shape) in (2, 3) and one.shape[axis : axis + 1] == other.shape[axis : axis + 1]


def _unlike(where: str, own: Sequence[Field], usual: Sequence[Field]) -> str:
    odd = listed(f"{f}{' a step short' * f.short}" for f in own if f not in usual)
    absent = listed(f"{f}{' a step short' * f.short}" for f in usual if f not in own)
    sized = [f.name for f in own for g in usual if f.shape != g.shape and _differs_in_size_at_most(f, g)]
    hint = "".join(f"; --resize {name}=HxW makes them alike" for name in sized)
    return f"{where} has {odd} where others have {absent}{hint}"


def as_sentences(column: Any) -> list[str]:
    """The text in each row: a string, or UTF-8 bytes padded with zeros. Empty if the rows are neither."""
    if isinstance(column, np.ndarray) and column.dtype.kind in "iu":
        if column.ndim != 2 or column.shape[1] < 16 or not ((column >= 0) & (column < 256)).all():
            return []
        texts = [row.tobytes().rstrip(b"\0").decode(errors="surrogateescape") for row in column.astype("u1")]
        return texts if any(texts) and all(text.isprintable() for text in set(texts)) else []
    rows = [row[0] if isinstance(row, list) and len(row) == 1 else row for row in plain(column)]
    return rows if all(isinstance(row, str) for row in rows) else []


def plain(value: Any) -> Any:
    """NumPy's values and bytes as JSON values."""
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, Mapping):
        return {str(key): plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    if isinstance(value, bytes):
        return value.decode(errors="backslashreplace")
    return value if value is None or isinstance(value, str | int | float) else str(value)


def annotations_of(
    sentences: Sequence[str | Sequence[str]], episodes: np.ndarray, where: str
) -> dict[str, AnnotationSet]:
    """An annotation for each run of steps that have the same sentence."""
    rows, texts = [], []
    for sentence, first, length in zip(sentences, episodes[:, 0].tolist(), ranges.lengths(episodes).tolist()):
        if isinstance(sentence, str):
            runs = [(sentence, length)]
        else:
            runs = [(text, len(list(run))) for text, run in groupby(sentence[:length])]
        for text, count in runs:
            if text.strip():
                rows.append((first, first + count - 1))
                texts.append(text)
            first += count
    found = Annotations.checked(rows, texts, None, None, where)
    return {DEFAULT_SET: AnnotationSet(found, None)} if rows else {}


@dataclass(frozen=True)
class EpisodeFrames:
    """The `SourceFrames` of a list of episodes."""

    fields: list[Field]
    readers: Sequence[Reader]
    episodes: np.ndarray
    needed: np.ndarray
    resized: Collection[str]

    def part(self, clips: np.ndarray) -> "EpisodeFrames":
        needed = ranges.union(clips)
        rows = np.unique(ranges.frame_ids(np.searchsorted(self.episodes[:, 0], needed, side="right") - 1))
        readers = [self.readers[row] for row in rows]
        return replace(self, readers=readers, episodes=self.episodes[rows], needed=needed)

    def frames(self) -> Iterator[tuple[int, Frame | ShardError]]:
        with closing(KeptOpen()) as files:
            for reader, episode in zip(self.readers, self.episodes):
                for first, last in ranges.intersect(episode[None], self.needed).tolist():
                    frame_id = first
                    try:
                        for frame in self._checked(reader, episode, first, last, files):
                            yield frame_id, frame
                            frame_id += 1
                    except ShardError as error:
                        files.close()
                        yield from zip(range(frame_id, last + 1), repeat(error))
                files.close_unused()

    def stamp(self) -> int:
        return checksum_of([steps.stamp() for _, steps, _ in self.readers])

    def _checked(
        self, reader: Reader, episode: np.ndarray, first: int, last: int, files: KeptOpen
    ) -> Iterator[Frame]:
        (where, steps, fields), (begin, end) = reader, episode.tolist()
        with reading(where):
            frames = iter(steps.read(fields, first - begin, last - begin + 1, files))
            for frame_id in range(first, last + 1):
                if (frame := next(frames, None)) is None:
                    raise ShardError(f"{where} ends after {frame_id - begin} of its {end - begin + 1} steps")
                expected = [f for f in fields if not f.short or frame_id < end]
                for place, own in enumerate(expected if self.resized else ()):
                    if own.name in self.resized and own.name in frame:
                        sized = replace(own, shape=frame[own.name].shape)
                        expected[place] = sized if _differs_in_size_at_most(own, sized) else own
                check_frame(frame, expected, where)
                yield frame
