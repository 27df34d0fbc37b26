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
from playshards.shard_tools.fields import Field
from playshards.shard_tools.format.field_reader import FrameRequest
from playshards.shard_tools.format.split import Split
from playshards.shard_tools.sources.source import SourceFrames

_STEP_BYTES = 192 * limits.MIB  # decoded at once
_TASK_FRAMES = 1024

Values = dict[str, np.ndarray]


@dataclass(frozen=True)
class DatasetFrames:
    """Some frames of a dataset. Their reads are planned beforehand, so that no worker loads the indexes."""

    ids: np.ndarray
    reads: dict[str, FrameRequest]
    step: int

    @classmethod
    def of(cls, split: Split, fields: Sequence[Field], spans: np.ndarray) -> "DatasetFrames":
        ids = ranges.frame_ids(spans)
        step = min(len(ids), 256, max(8, _STEP_BYTES // max(1, sum(f.frame_bytes for f in fields)) // 8 * 8))
        rows = split.clips.rows(np.pad(ids, (0, -len(ids) % step), "edge")).reshape(-1, step)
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
            try:
                if isinstance(frame, ShardError):
                    raise frame
                values = {
                    f.name: as_stored(f, frame[f.name]) if f.name in frame else np.zeros(f.shape, f.dtype)
                    for f in self.fields
                }
            except ShardError as error:
                yield frame_id, error
            else:
                yield frame_id, values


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
        digest = hashlib.sha256()
        for value in () if isinstance(frame, ShardError) else frame.values():
            digest.update(value.tobytes())
        digests += bytes(8) if isinstance(frame, ShardError) else digest.digest()[:8]
    return digests


class Comparison:
    """A dataset and a source, in the fields that they share. Workers read the frames."""

    def __init__(self, split: Split, source: SourceFrames, workers: Workers) -> None:
        self._split = split
        self._source = source
        self._workers = workers
        offered = {(field.name, field.dtype, field.shape) for field in source.fields}
        self.fields = [f for f in split.fields.values() if (f.name, f.dtype, f.as_given.shape) in offered]

    def differences(self, within: np.ndarray) -> list[str]:
        """A message for each stored frame in these ranges that differs, or that the source cannot give."""
        split = self._split
        clips = self._split.clips
        parts = {
            split.store.where(shard.name): part
            for number, shard in enumerate(split.manifest.frame_shards)
            if len(part := ranges.intersect(clips.ranges[clips.shards == number], within))
        }
        calls = (partial(_differences, self._stored(p), self._expected(p), w) for w, p in parts.items())
        found = self._workers.map(f"comparing {split.manifest.split}", calls, [1] * len(parts), "shard")
        return list(chain.from_iterable(found))

    def unreadable(self, spans: np.ndarray) -> np.ndarray:
        """The ranges within these that the source cannot give."""
        ids, digests = self._read(self._expected, spans)
        return ranges.runs(ids[digests == 0])

    def differing(self, spans: np.ndarray) -> np.ndarray:
        """The ranges within these whose frames are not the same on both sides."""
        ids, digests = self._read(self._stored, spans)
        return ranges.runs(ids[digests != self._read(self._expected, spans)[1]])

    def find(self, episodes: np.ndarray) -> np.ndarray:
        """For each of the source's episodes, the row of a stored one with the same frames, or -1.

        Counters are ignored, since appending changes them. A stored episode answers for one at most. Lengths,
        and then first frames, rule out most pairs.
        """
        fields = [field for field in self.fields if field.name not in counters(self.fields)] or self.fields
        sides: list[tuple[Part, np.ndarray]] = [
            (partial(DatasetFrames.of, self._split, fields), self._split.episodes),
            (lambda spans: ExpectedFrames(self._source.part(spans), fields), episodes),
        ]
        keys = [dict(enumerate(ranges.lengths(spans).tolist())) for _, spans in sides]
        for columns in ([0, 0], [0, 1]):
            common = set(keys[0].values()) & set(keys[1].values())
            for side, (part, spans) in enumerate(sides):
                rows = [row for row, key in keys[side].items() if key in common]
                ids, digests = self._read(part, chosen := spans[rows][:, columns])
                keys[side] = {
                    row: _continued(keys[side][row], digests[first : last + 1])
                    for row, (first, last) in zip(rows, np.searchsorted(ids, chosen).tolist())
                }
        holders = defaultdict(list)
        for row, key in reversed(keys[0].items()):
            holders[key].append(row)
        found = np.full(len(episodes), -1)
        for row, key in keys[1].items():
            found[row] = holders[key].pop() if holders[key] else -1
        return found

    def _stored(self, spans: np.ndarray) -> DatasetFrames:
        return DatasetFrames.of(self._split, self.fields, spans)

    def _expected(self, spans: np.ndarray) -> ExpectedFrames:
        return ExpectedFrames(self._source.part(spans), self.fields)

    def _read(self, part: Part, spans: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The ids of the frames in these ranges, and a digest of each."""
        ids = ranges.frame_ids(ranges.union(spans))
        tasks = [ids[begin : begin + _TASK_FRAMES] for begin in range(0, len(ids), _TASK_FRAMES)]
        calls = (partial(_digests, part(ranges.runs(task))) for task in tasks)
        found = self._workers.map("comparing", calls, list(map(len, tasks)), "frame")
        return ids, np.frombuffer(b"".join(found), np.uint64)


def _continued(key: int, digests: np.ndarray) -> int:
    return int.from_bytes(hashlib.sha256(f"{key} ".encode() + digests.tobytes()).digest()[:16], "little")
