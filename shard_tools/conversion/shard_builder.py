"""Building a plan's shards: a task for each, which a worker runs, and the gathering of their results.

A finished shard leaves a receipt in the work folder. Receipts are how a later run knows what to skip,
and how parts that never talk to each other find out that the last shard is done.
"""

import json
import os
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import BinaryIO, TypeVar

import numpy as np

from playshards.shard_tools import ranges
from playshards.shard_tools.codecs.video_file import VideoFrame
from playshards.shard_tools.conversion.backends import Workers
from playshards.shard_tools.conversion.plan import SKIP_HINT, LeftOut, Plan, left_out_entry
from playshards.shard_tools.errors import ShardError, UnreachableError
from playshards.shard_tools.fields import Field, Frame
from playshards.shard_tools.format.annotations import AnnotationSet
from playshards.shard_tools.format.contents import Contents
from playshards.shard_tools.format.frame_names import frame_name
from playshards.shard_tools.format.manifest import PLAN_FILE, Shard, checksum_of
from playshards.shard_tools.sources.npz.npy_format import load_npz
from playshards.shard_tools.sources.source import SourceFrames
from playshards.shard_tools.storage.destination import Destination
from playshards.shard_tools.writing.ownership import Ownership
from playshards.shard_tools.writing.publishing import staged
from playshards.shard_tools.writing.shard_file import ShardFile, ShardRecord, continued_content

T = TypeVar("T")


def receipt_name(shard: str) -> str:
    return staged(f"{shard}.receipt")


@dataclass(frozen=True)
class ShardTask:
    destination: Destination
    name: str
    clips: np.ndarray
    source: SourceFrames
    fields: list[Field]  # as they are stored
    profile: str
    skip_bad_frames: bool
    plan_checksum: int
    staging: bool
    episodes: np.ndarray  # those that the clips touch, with their numbers, for messages

    def receipt(self) -> tuple[ShardRecord, LeftOut] | None:
        """The record and the frames left out, if the shard and its source files are as they were left."""
        try:
            content = self.destination.read_unlisted(receipt_name(self.name))
            record, notes = ShardRecord.from_arrays(load_npz(content, receipt_name(self.name)))
            size = self.destination.size(record.file.name)
        except (ShardError, KeyError):
            return None
        current = self.plan_checksum, self.source.stamp(), size
        if (notes["plan"], notes["stamp"], record.file.size) != current:
            return None
        if notes["bad"] and not self.skip_bad_frames:
            return None
        return (record, notes["bad"])

    def convert(self) -> bool:
        """Build the shard unless an earlier run did. Returns whether it was written."""
        if (receipt := self.receipt()) and not self.destination.fault(receipt[0].file):
            return False
        stamp = self.source.stamp()
        record, written = self._build(bad := LeftOut())
        notes = {"plan": self.plan_checksum, "stamp": stamp, "bad": bad}
        self.destination.write(receipt_name(self.name), record.to_bytes(notes))
        return written

    def compare(self, published: Shard) -> tuple[bool, bool]:
        """Whether the source still holds a published shard's frames, and whether the shard is intact."""
        content = 0
        for frame_id, frame in self._good_frames([]):
            content = continued_content(content, frame_id, frame, self.fields)
        return content == published.content, self.destination.fault(published) is None

    def repair(self, published: Shard) -> bool:
        """Rebuild a damaged shard. False if the bytes would differ, as they can under another zstd."""
        return self._build([], only_as=published)[0].file == published

    def bad_frames(self) -> LeftOut:
        deque(self._good_frames(bad := LeftOut()), maxlen=0)
        return bad

    def rehearse(self) -> tuple[bool, LeftOut]:
        """Whether the shard in the destination is the one that would be built, and the frames left out."""
        bad: LeftOut = []
        with Path(os.devnull).open("wb") as nowhere:
            return self.destination.fault(self._encode(nowhere, bad).file) is None, bad

    def _encode(self, file: BinaryIO, bad: LeftOut) -> ShardRecord:
        clip_starts = set(self.clips[:, 0].tolist())
        expected = -1
        shard = ShardFile(file, self.name, self.fields, self.profile)
        for frame_id, frame in self._good_frames(bad):
            if frame_id in clip_starts or frame_id != expected:
                shard.end_clip()
            try:
                shard.add(frame_id, frame)
            except ShardError:
                if fault := self._video_fault(frame, decode=True):
                    raise self._refusal(frame_id, fault) from None
                raise
            expected = frame_id + 1
        return shard.finish()

    def _build(self, bad: LeftOut, only_as: Shard | None = None) -> tuple[ShardRecord, bool]:
        with self.destination.draft(self.name) as (file, commit):
            record = self._encode(file, bad)
            needed = only_as in (None, record.file) and self.destination.fault(record.file) is not None
            if needed and self.staging:
                record = replace(record, file=replace(record.file, name=staged(self.name)))
            if needed:
                commit(record.file.name)
        return record, needed

    def _video_fault(self, frame: Frame, decode: bool) -> str:
        """What is wrong with a frame's video, if anything. Only video that is stored otherwise is decoded."""
        for field in self.fields:
            value = frame.get(field.name)
            if not isinstance(value, VideoFrame):
                continue
            try:
                value.check_packets()
                if decode and field.codec != "video":
                    value.pixels()
            except UnreachableError:
                raise
            except ShardError as error:
                return f"camera {field.name}: {error}"
        return ""

    def _refusal(self, frame_id: int, fault: str) -> ShardError:
        return ShardError(f"{frame_name(self.episodes, frame_id)}, {fault}\n{SKIP_HINT}")

    def _good_frames(self, bad: LeftOut) -> Iterator[tuple[int, Frame]]:
        """The source's frames. Bad ones are refused, or under `skip_bad_frames` added to `bad`."""
        for frame_id, frame in self.source.frames():
            if isinstance(frame, ShardError):
                fault = str(frame)
                if not self.skip_bad_frames:
                    raise ShardError(f"{fault}\n{SKIP_HINT}")
            else:
                fault = self._video_fault(frame, decode=self.skip_bad_frames)
                if not fault:
                    yield frame_id, frame
                    continue
                if not self.skip_bad_frames:
                    raise self._refusal(frame_id, fault)
            if bad and bad[-1]["last"] + 1 == frame_id and bad[-1]["cause"] == fault:
                bad[-1]["last"] = frame_id
                continue
            bad.append(left_out_entry("frames", frame_id, frame_id, fault))


@dataclass(frozen=True)
class ShardBuilder:
    """What one run of `convert` answers for in one split."""

    plan: Plan
    destination: Destination
    workers: Workers
    own: list[int]  # the shards that this part answers for
    whole: bool  # whether there are no other parts
    skip_bad_frames: bool
    staging: bool = False  # whether the destination's files must stay as they are until all is built

    @property
    def where(self) -> str:
        return self.destination.where("")[:-1]

    def task(self, number: int) -> ShardTask:
        clips = self.plan.shards[number]
        episodes = self.plan.numbered_episodes
        return ShardTask(
            self.destination,
            self.plan.shard_name(number),
            clips,
            self.plan.source.frames.part(clips),
            self.plan.fields,
            self.plan.profile,
            self.skip_bad_frames,
            checksum_of(self.plan.identity),
            self.staging,
            episodes[(episodes[:, 1] >= clips[0, 0]) & (episodes[:, 0] <= clips[-1, 1])],
        )

    def each(self, verb: str, numbers: Sequence[int], call: Callable[[int], Callable[[], T]]) -> Iterator[T]:
        """The result for each of these shards, in order."""
        sizes = [int(ranges.lengths(self.plan.shards[number]).sum()) for number in numbers]
        return self.workers.map(f"{verb} {self.plan.source.name}", map(call, numbers), sizes, "frame")

    def names_needed(self) -> list[str]:
        """Those of every part, so that whichever publishes may remove the work files of all."""
        shards = [self.plan.shard_name(number) for number in range(len(self.plan.shards))]
        return [PLAN_FILE, *shards, *map(receipt_name, shards), *map(staged, shards if self.staging else ())]

    def build(self, ownership: Ownership, **remarks: str) -> int:
        """Build those of the part's shards that have no receipt. Returns how many were written."""
        ownership.claim(self.names_needed())
        self.destination.write(PLAN_FILE, json.dumps({**self.plan.identity, **remarks}).encode())
        return sum(self.each("converting", self.own, lambda number: self.task(number).convert))

    def gather(self, contents: Contents) -> tuple[list[np.ndarray], LeftOut] | None:
        """Add every shard to `contents`. Returns their clips and bad frames, or None if unfinished."""
        tasks = map(self.task, range(len(self.plan.shards)))
        clips = []
        bad = LeftOut()
        names = [receipt_name(self.plan.shard_name(number)) for number in range(len(self.plan.shards))]
        if len(self.destination.taken(names)) == len(names):
            for record, skipped in filter(None, (task.receipt() for task in tasks)):
                contents.add(record)
                clips.append(record.clips)
                bad += self.plan.without_location(skipped)
        if len(clips) == len(names):
            return clips, bad
        if self.whole:
            raise ShardError(f"{self.plan.source.where} or the shards changed. Run the same command again.")
        return None

    def readable(self) -> tuple[np.ndarray, dict[str, AnnotationSet], LeftOut]:
        """The plan's outcome, without building anything. It reads the source if bad frames are skipped."""
        numbers = self.own if self.skip_bad_frames else []
        found = self.each("reading", numbers, lambda number: self.task(number).bad_frames)
        return self.plan.outcome([entry for bad in found for entry in self.plan.without_location(bad)])
