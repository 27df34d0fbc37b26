"""Whether a dataset's frames are a source's: frame by frame, or episode by episode wherever they lie."""

import hashlib
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain

import numpy as np

from playshards.shard_tools import limits, ranges
from playshards.shard_tools.codecs.table import as_stored
from playshards.shard_tools.conversion.backends import Workers
from playshards.shard_tools.editing.new_episodes import counters
from playshards.shard_tools.errors import ShardError, listed
from playshards.shard_tools.fields import Field, Frame
from playshards.shard_tools.format.field_reader import FrameRequest
from playshards.shard_tools.format.manifest import checksum_of
from playshards.shard_tools.format.split import Split
from playshards.shard_tools.sources.source import SourceFrames
from playshards.shard_tools.writing.shard_file import continued_content

SEALS = "seals"  # in a manifest's extras: by shard, what `_seal` gave when a source was last appended

_STEP_BYTES = 192 * limits.MIB  # decoded at once
_TASK_FRAMES = 1024
_FIRST_FRAME = [0, 0]  # the columns of an episode's range that make up the range to compare
_LAST_FRAME = [1, 1]
_ALL_FRAMES = [0, 1]

Values = dict[str, np.ndarray]
Keys = dict[int, bytes]  # for each episode's row, a digest of all that has been read of it


@dataclass(frozen=True)
class DatasetFrames:
    """Some frames of a dataset. Their reads are planned beforehand, so that no worker loads the indexes."""

    ids: np.ndarray
    reads: dict[str, FrameRequest]
    step: int

    @classmethod
    def of(cls, split: Split, fields: Sequence[Field], spans: np.ndarray) -> "DatasetFrames":
        ids = ranges.frame_ids(spans)
        fitting = _STEP_BYTES // max(1, sum(field.frame_bytes for field in fields))
        step = min(len(ids), 256, max(8, fitting // 8 * 8))
        padded = np.pad(ids, (0, -len(ids) % step), "edge")
        rows = split.clips.rows(padded).reshape(-1, step)
        return cls(ids, {field.name: split.reader(field.name).request(rows) for field in fields}, step)

    def frames(self) -> Iterator[tuple[int, Values]]:
        for number, begin in enumerate(range(0, len(self.ids), self.step)):
            block = {name: read.result(slice(number, number + 1))[0] for name, read in self.reads.items()}
            for row, frame_id in enumerate(self.ids[begin : begin + self.step].tolist()):
                yield frame_id, {name: values[row].copy() for name, values in block.items()}
            del block  # before the next is decoded


@dataclass(frozen=True)
class ExpectedFrames:
    """Some frames of a source, as a reader would get them once they were stored in these fields."""

    source: SourceFrames
    fields: Sequence[Field]

    def frames(self) -> Iterator[tuple[int, Values | ShardError]]:
        for frame_id, frame in self.source.frames():
            if isinstance(frame, ShardError):
                yield frame_id, frame
            else:
                yield frame_id, self._as_stored(frame)

    def _as_stored(self, frame: Frame) -> Values | ShardError:
        values = {}
        for field in self.fields:
            if field.name not in frame:
                values[field.name] = np.zeros(field.shape, field.dtype)
                continue
            try:
                values[field.name] = as_stored(field, frame[field.name])
            except ShardError as error:
                return error
        return values


Part = Callable[[np.ndarray], DatasetFrames | ExpectedFrames]


def _differences(stored: DatasetFrames, expected: ExpectedFrames, where: str) -> list[str]:
    faults = []
    try:
        for (frame_id, ours), (_, theirs) in zip(stored.frames(), expected.frames(), strict=True):
            if isinstance(theirs, ShardError):
                faults.append(str(theirs))
            elif names := [name for name in ours if ours[name].tobytes() != theirs[name].tobytes()]:
                faults.append(f"{where}: frame {frame_id} differs from the source in {listed(names)}")
    except ShardError as error:  # a shard that does not decode must not hide what is wrong with the others
        return [f"{error} (in frames {stored.ids[0]}-{stored.ids[-1]})"]
    return list(dict.fromkeys(faults))


def _digests(part: DatasetFrames | ExpectedFrames) -> bytearray:
    """64 bits for each frame, which are 0 if it cannot be read."""
    digests = bytearray()
    for _, frame in part.frames():
        if isinstance(frame, ShardError):
            digests += bytes(8)
            continue
        digest = hashlib.sha256()
        for value in frame.values():
            digest.update(value.tobytes())
        digests += digest.digest()[:8]
    return digests


def _seal(part: SourceFrames, fields: Sequence[Field], content: int, known: int | None) -> int | None:
    """If the source's frames give a shard's `content`, a checksum of that and of their files' stamps.

    The frames are not read if that checksum is the `known` one.
    """
    seal = checksum_of([content, part.stamp()])
    if seal == known:
        return seal
    running = 0
    for frame_id, frame in part.frames():
        if isinstance(frame, ShardError):
            return None
        running = continued_content(running, frame_id, frame, fields)
    if running != content:
        return None
    return seal


class Comparison:
    """A dataset and a source, in the fields that they share. Workers read the frames."""

    def __init__(self, split: Split, source: SourceFrames, workers: Workers) -> None:
        self._split = split
        self._source = source
        self._workers = workers
        offered = {(field.name, field.dtype, field.shape) for field in source.fields}
        self.fields = [f for f in split.fields.values() if (f.name, f.dtype, f.as_given.shape) in offered]
        self.seals: dict[str, int] = dict(split.manifest.extras.get(SEALS, {}))  # `find` adds to them

    def differences(self, within: np.ndarray) -> list[str]:
        """A message for each stored frame in these ranges that differs, or that the source cannot give."""
        split = self._split
        parts = {}
        for shard, clips in zip(split.manifest.frame_shards, split.clips.by_shard()):
            if len(part := ranges.intersect(clips, within)):
                parts[split.store.where(shard.name)] = part
        calls = (
            partial(_differences, self._stored(self.fields, part), self._expected(self.fields, part), where)
            for where, part in parts.items()
        )
        found = self._workers.map(f"comparing {split.manifest.split}", calls, [1] * len(parts), "shard")
        return list(chain.from_iterable(found))

    def unreadable(self, spans: np.ndarray) -> np.ndarray:
        """The ranges within these that the source cannot give."""
        ids, digests = self._read(partial(self._expected, self.fields), spans)
        return ranges.runs(ids[digests == 0])

    def differing(self, spans: np.ndarray) -> np.ndarray:
        """The ranges within these whose frames are not the same on both sides."""
        ids, ours = self._read(partial(self._stored, self.fields), spans)
        _, theirs = self._read(partial(self._expected, self.fields), spans)
        return ranges.runs(ids[ours != theirs])

    def find(
        self, episodes: np.ndarray, *, trust_checksums: bool = False, pictures: bool = True
    ) -> np.ndarray:
        """For each of the source's episodes, the row of a stored one with the same frames, or -1.

        Counters are ignored, since appending changes them. A stored episode answers for one at most.

        Args:
            episodes: Ranges of the source's frame ids.
            trust_checksums: Where the source still gives a shard's checksum, read and decode nothing of it.
            pictures: Whether to compare them too, and not only the vectors.
        """
        found = np.full(len(episodes), -1)
        if trust_checksums:
            found = self._found_in_place(episodes)
        stored = self._split.episodes
        ours = _keyed_by_length(stored, np.setdiff1d(np.arange(len(stored)), found))
        theirs = _keyed_by_length(episodes, np.flatnonzero(found < 0))
        for fields, columns in self._rounds(pictures):
            common = set(ours.values()) & set(theirs.values())
            ours = self._refined(ours, common, partial(self._stored, fields), stored[:, columns])
            theirs = self._refined(theirs, common, partial(self._expected, fields), episodes[:, columns])
        holders = defaultdict(list)
        for row, key in reversed(ours.items()):
            holders[key].append(row)
        for row, key in theirs.items():
            if holders[key]:
                found[row] = holders[key].pop()
        return found

    def _rounds(self, pictures: bool) -> list[tuple[list[Field], list[int]]]:
        """What to compare, the cheapest first, since each round rules out most of the pairs that are left."""
        ignored = counters(self.fields)
        fields = [field for field in self.fields if field.name not in ignored] or self.fields
        vectors = [field for field in fields if field.low_dimensional]
        if not pictures:
            if not vectors:
                raise ShardError("there are only pictures to compare")
            fields = vectors
        if vectors in ([], fields):
            return [(fields, _FIRST_FRAME), (fields, _ALL_FRAMES)]
        # Many episodes start from one pose, but few end in one.
        return [
            (vectors, _FIRST_FRAME),
            (vectors, _LAST_FRAME),
            (fields, _FIRST_FRAME),
            (fields, _ALL_FRAMES),
        ]

    def _found_in_place(self, episodes: np.ndarray) -> np.ndarray:
        """As `find`, for episodes that have the same ids on both sides and lie in unchanged shards."""
        split = self._split
        rows = {(first, last): row for row, (first, last) in enumerate(split.episodes.tolist())}
        found = np.array([rows.get((first, last), -1) for first, last in episodes.tolist()], np.int64)
        fields = [field for field in split.manifest.fields if field.name not in split.manifest.added_fields]
        if not set(fields) <= set(self.fields):
            return np.full(len(episodes), -1)
        in_place = ranges.union(episodes[found >= 0])
        shards = [
            (shard, clips)
            for shard, clips in zip(split.manifest.frame_shards, split.clips.by_shard())
            if len(clips) and np.array_equal(ranges.intersect(clips, in_place), clips)
        ]
        calls = (
            partial(_seal, self._source.part(clips), fields, shard.content, self.seals.get(shard.name))
            for shard, clips in shards
        )
        sizes = [int(ranges.lengths(clips).sum()) for _, clips in shards]
        seals = self._workers.map(f"comparing {split.manifest.split}", calls, sizes, "frame")
        unchanged = [ranges.as_ranges([])]
        for seal, (shard, clips) in zip(seals, shards):
            if seal is not None:
                unchanged.append(clips)
                self.seals[shard.name] = seal
        found[~ranges.covered(episodes, np.concatenate(unchanged))] = -1
        return found

    def _refined(self, keys: Keys, common: set[bytes], part: Part, spans: np.ndarray) -> Keys:
        """The keys that both sides have, each continued with the frames of its row of `spans`."""
        rows = [row for row, key in keys.items() if key in common]
        ids, digests = self._read(part, spans[rows])
        places = np.searchsorted(ids, spans[rows]).tolist()
        return {
            row: hashlib.sha256(keys[row] + digests[first : last + 1].tobytes()).digest()
            for row, (first, last) in zip(rows, places)
        }

    def _stored(self, fields: Sequence[Field], spans: np.ndarray) -> DatasetFrames:
        return DatasetFrames.of(self._split, fields, spans)

    def _expected(self, fields: Sequence[Field], spans: np.ndarray) -> ExpectedFrames:
        return ExpectedFrames(self._source.part(spans), fields)

    def _read(self, part: Part, spans: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The ids of the frames in these ranges, and a digest of each."""
        ids = ranges.frame_ids(ranges.union(spans))
        tasks = [ids[begin : begin + _TASK_FRAMES] for begin in range(0, len(ids), _TASK_FRAMES)]
        calls = (partial(_digests, part(ranges.runs(task))) for task in tasks)
        found = self._workers.map("comparing", calls, list(map(len, tasks)), "frame")
        return ids, np.frombuffer(b"".join(found), np.uint64)


def _keyed_by_length(episodes: np.ndarray, rows: np.ndarray) -> Keys:
    lengths = ranges.lengths(episodes[rows])
    return {row: length.to_bytes(8, "little") for row, length in zip(rows.tolist(), lengths.tolist())}
