"""Converting a source for the cache: the wanted episodes, around the tars that earlier entries have.

The result has the source's order and frame ids, whatever was converted first. A tar is taken over even
if its frames have other ids by now, since readers go by the tables and not by the names of its members.
"""

import os
import re
import shutil
import zipfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from playshards.shard_tools import ranges
from playshards.shard_tools.codecs.table import stored_fields
from playshards.shard_tools.conversion.backends import Workers
from playshards.shard_tools.conversion.plan import SKIP_HINT, LeftOut, Plan, faults_of, make_plan
from playshards.shard_tools.conversion.report import condensed
from playshards.shard_tools.conversion.shard_builder import ShardBuilder
from playshards.shard_tools.conversion.split_conversion import SplitConversion
from playshards.shard_tools.errors import MALFORMED, ShardError, listed
from playshards.shard_tools.fields import Field
from playshards.shard_tools.format.contents import Contents, ShardRecord
from playshards.shard_tools.format.conventions import MARKER
from playshards.shard_tools.format.manifest import checksum_of
from playshards.shard_tools.sources.npz.npy_format import load_npz
from playshards.shard_tools.sources.source import SourceFrames, SourceSplit
from playshards.shard_tools.storage.destination import Destination
from playshards.shard_tools.writing.ownership import find_manifest
from playshards.shard_tools.writing.shard_file import continued_content

# What a conversion that was killed may leave, apart from the source's side files.
WORK_PATTERNS = (
    r"manifest\.json",
    r"shard-\d+\.tar(\.receipt)?",
    r"tables/[a-z_]+-[0-9a-f-]+\.parquet",
    r"unfinished/plan\.json",
    re.escape(MARKER),
    r"[^/]+\.records",
    r"\.playshards-[0-9a-f]{8}\.claim",
    r"\.[^/]+\.[0-9a-f]{8}\.draft",
)


@dataclass(frozen=True)
class Origin:
    """Where a tar's frames came from."""

    split: str
    fields: int  # a checksum of the fields as they are stored
    episode: int  # the number of the episode with its first frame
    step: int  # that frame's place in the episode
    first_id: int  # that frame's id when the tar was written, which the checksum of its content includes
    stamp: int  # of the source's files


@dataclass(frozen=True)
class StoredShard:
    """A tar of an earlier entry."""

    path: Path
    record: ShardRecord
    origin: Origin

    @property
    def spans(self) -> np.ndarray:
        return ranges.union(self.record.clips)


def records_name(split_folder: Path) -> Path:
    """The zip beside a split's folder, with the record and the origin of each of its tars."""
    return split_folder.with_name(f"{split_folder.name}.records")


def stored_shards(split_folder: Path) -> list[StoredShard]:
    """The tars of an entry's split that are as they were left."""
    shards = []
    try:
        with zipfile.ZipFile(records_name(split_folder)) as archive:
            for name in archive.namelist():
                record, notes = ShardRecord.from_arrays(load_npz(archive.read(name), name))
                path = split_folder / name
                if path.is_file() and _size_and_time(path) == notes["tar"]:
                    shards.append(StoredShard(path, record, Origin(**notes["origin"])))
    except (OSError, zipfile.BadZipFile, ShardError, *MALFORMED):
        return []
    return shards


def _size_and_time(path: Path) -> list[int]:
    status = path.stat()
    return [status.st_size, status.st_mtime_ns]


@dataclass(frozen=True)
class SplitUpdate:
    plan: Plan
    reused: dict[int, StoredShard]  # by their numbers in the plan
    held: list[int]  # the number of each episode of the plan
    lacking: list[int]  # the split's other episodes

    @property
    def identity(self) -> Any:
        return [self.plan.identity, sorted(self.reused)]

    def run(self, folder: Path, workers: Workers) -> None:
        destination = Destination(folder)
        if not self.held or find_manifest(destination):
            return
        new = [number for number in range(len(self.plan.shards)) if number not in self.reused]
        builder = _ReusingBuilder(self.plan, destination, workers, new, True, False, update=self)
        SplitConversion(builder, False, []).run()

    def origin_of(self, number: int, stamp: int) -> Origin:
        """The origin of a tar that is built for this plan."""
        source = self.plan.source
        first = int(self.plan.shards[number][0, 0])
        row = int(np.argmax((source.episodes[:, 0] <= first) & (first <= source.episodes[:, 1])))
        step = first - int(source.episodes[row, 0])
        return Origin(source.name, _checksum(self.plan.fields), self.held[row], step, first, stamp)


@dataclass(frozen=True)
class _ReusingBuilder(ShardBuilder):
    """Builds the shards that are its own, and links the others."""

    update: SplitUpdate = field(kw_only=True)

    def gather(self, contents: Contents) -> tuple[list[np.ndarray], LeftOut]:
        folder = Path(self.destination.location)
        clips = []
        with zipfile.ZipFile(records_name(folder), "w") as archive:
            for number in range(len(self.plan.shards)):
                record, origin = self._finished_shard(number, folder)
                notes: dict[str, object] = {
                    "origin": vars(origin),
                    "tar": _size_and_time(folder / record.file.name),
                }
                archive.writestr(record.file.name, record.to_bytes(notes))
                contents.add(record)
                clips.append(record.clips)
        return clips, []

    def _finished_shard(self, number: int, folder: Path) -> tuple[ShardRecord, Origin]:
        if shard := self.update.reused.get(number):
            name = self.plan.shard_name(number)
            _link(shard.path, folder / name)
            return replace(shard.record, file=replace(shard.record.file, name=name)), shard.origin
        task = self.task(number)
        stamp = task.source.stamp()
        receipt = task.receipt()
        if not receipt:
            raise ShardError(f"{self.plan.source.where} changed while it was converted. Run this again.")
        return receipt[0], self.update.origin_of(number, stamp)


def _link(old: Path, new: Path) -> None:
    new.unlink(missing_ok=True)
    try:
        os.link(old, new)
    except OSError:  # the file system has no hard links
        shutil.copyfile(old, new)


def plan_updates(
    splits: list[SourceSplit], wanted: set[int] | None, stored: Sequence[StoredShard], workers: Workers
) -> list[SplitUpdate]:
    """What to convert and what to take over, for each split. `wanted` is None for all episodes."""
    updates = [_plan_update(split, wanted, stored, workers) for split in splits]
    if not any(update.held for update in updates):
        faults = condensed(fault for split in splits for fault in split.bad_files)
        problem = f"{splits[0].where} has none of the episodes {listed(sorted(wanted or ()))}"
        raise ShardError("\n".join([problem, *faults[:10]]))
    return updates


def _plan_update(
    source: SourceSplit, wanted: set[int] | None, stored: Sequence[StoredShard], workers: Workers
) -> SplitUpdate:
    numbers = _episode_numbers(source)
    is_wanted = np.array([wanted is None or number in wanted for number in numbers.tolist()])
    needed = ranges.union(source.episodes[is_wanted])
    # LeRobot trains on the chosen episodes of a partial download, so the others may be absent.
    faults = faults_of(replace(source, bad_files=[]).needing(needed))
    if not _is_lerobot(source):
        faults += source.bad_files
    if faults:
        raise ShardError("\n".join([*condensed(faults), SKIP_HINT]))

    whole = make_plan(source, stored_fields(source.frames.fields, None, None), "fast", source.language_only)
    reused = _still_valid(_moved(stored, whole, numbers), whole, needed, workers)
    reused_frames = ranges.union(np.concatenate([ranges.as_ranges([]), *(shard.spans for shard in reused)]))
    rows = np.flatnonzero(is_wanted | _overlaps(source.episodes, reused_frames))
    new_frames = ranges.subtract(ranges.union(source.episodes[rows]), reused_frames)

    shards = [shard.record.clips for shard in reused]
    # A tar must not reach over episodes that may be wanted later, or they could not be put between.
    skipped = ranges.subtract(np.concatenate(whole.shards), new_frames)[:, 0]
    if wanted is not None:  # also over those that were not surveyed, or not downloaded
        skipped = np.union1d(skipped, source.episodes[1:, 0][np.diff(numbers) != 1])
    for clips in whole.shards:
        shards += _cut_before(ranges.intersect(clips, new_frames), skipped)
    order = sorted(range(len(shards)), key=lambda place: shards[place][0, 0])
    plan = replace(whole, source=_only(source, rows, numbers), shards=[shards[place] for place in order])
    by_number = {number: reused[place] for number, place in enumerate(order) if place < len(reused)}
    return SplitUpdate(plan, by_number, numbers[rows].tolist(), np.delete(numbers, rows).tolist())


def _is_lerobot(source: SourceSplit) -> bool:
    return "episode_index" in source.episode_values and "robot_type" in source.metadata


def _episode_numbers(source: SourceSplit) -> np.ndarray:
    if _is_lerobot(source):
        return np.array(source.episode_values["episode_index"], np.int64)
    return np.arange(len(source.episodes))


def _checksum(fields: Sequence[Field]) -> int:
    return checksum_of([each.to_json() for each in fields])


def _overlaps(spans: np.ndarray, disjoint: np.ndarray) -> np.ndarray:
    """Whether each range has a frame in the sorted, disjoint ranges."""
    return np.searchsorted(disjoint[:, 1], spans[:, 0]) < np.searchsorted(
        disjoint[:, 0], spans[:, 1], "right"
    )


def _moved(stored: Sequence[StoredShard], whole: Plan, numbers: np.ndarray) -> Iterator[StoredShard]:
    """The split's tars with the ids that their frames would have now, if the source has such frames."""
    episodes = dict(zip(numbers.tolist(), whole.source.episodes.tolist()))
    frames = ranges.union(np.concatenate(whole.shards))
    fields = _checksum(whole.fields)
    for shard in stored:
        origin = shard.origin
        if origin.split != whole.source.name or origin.fields != fields or origin.episode not in episodes:
            continue
        first, last = episodes[origin.episode]
        if first + origin.step > last:
            continue
        shift = first + origin.step - shard.record.clips[0, 0]
        moved = replace(shard, record=replace(shard.record, clips=shard.record.clips + shift))
        extent = ranges.as_ranges([moved.spans[0, 0], moved.spans[-1, 1]])
        if np.array_equal(ranges.intersect(extent, frames), moved.spans):
            yield moved


def _still_valid(
    candidates: Iterator[StoredShard], whole: Plan, needed: np.ndarray, workers: Workers
) -> list[StoredShard]:
    """The tars that hold what the source does, in order, and no two with the same frame.

    Where the source's files were touched, a tar with needed frames is compared with them: many episodes
    may share a file to which one was added.
    """
    valid = []
    doubtful = []
    comparisons = []
    for shard in candidates:
        part = whole.source.frames.part(shard.spans)
        stamp = part.stamp()
        if stamp == shard.origin.stamp:
            valid.append(shard)
        elif _overlaps(shard.spans, needed).any():
            doubtful.append(replace(shard, origin=replace(shard.origin, stamp=stamp)))
            shift = shard.origin.first_id - int(shard.spans[0, 0])
            comparisons.append(partial(_content, part, whole.fields, shift))
    sizes = [int(ranges.lengths(shard.spans).sum()) for shard in doubtful]
    contents = list(workers.map(f"comparing {whole.source.name}", comparisons, sizes, "frame"))
    valid += [shard for shard, content in zip(doubtful, contents) if content == shard.record.file.content]

    disjoint: list[StoredShard] = []
    for shard in sorted(valid, key=lambda shard: shard.spans[0, 0]):
        if not disjoint or shard.spans[0, 0] > disjoint[-1].spans[-1, 1]:
            disjoint.append(shard)
    return disjoint


def _content(part: SourceFrames, fields: list[Field], shift: int) -> int | None:
    """The checksum that a tar of these frames has, with their ids shifted. None if one cannot be read."""
    content = 0
    for frame_id, frame in part.frames():
        if isinstance(frame, ShardError):
            return None
        content = continued_content(content, frame_id + shift, frame, fields)
    return content


def _cut_before(clips: np.ndarray, frame_ids: np.ndarray) -> list[np.ndarray]:
    """The clips in groups, of which none reaches from before one of these sorted ids to it or past it."""
    if not len(clips):
        return []
    groups = np.searchsorted(frame_ids, clips[:, 0], side="right")
    return np.split(clips, np.flatnonzero(np.diff(groups)) + 1)


def _only(source: SourceSplit, rows: np.ndarray, numbers: np.ndarray) -> SourceSplit:
    """The split with only the episodes in these rows."""
    if len(rows) == len(numbers) and "episodes" not in source.choices:
        return source
    return replace(source.only(rows.tolist()), choices=source.choices | {"episodes": numbers[rows].tolist()})
