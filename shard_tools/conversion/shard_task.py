"""One shard's share of a conversion, as a worker runs it.

A finished shard leaves a receipt in the work folder. Receipts are how a later run knows what to skip,
and how parts that never talk to each other find out that the last shard is done.
"""

import os
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from playshards.shard_tools.conversion.plan import SKIP_HINT, left_out_entry
from playshards.shard_tools.conversion.publishing import staged
from playshards.shard_tools.conversion.shard_file import ShardFile, ShardRecord, continued_content
from playshards.shard_tools.errors import ShardError
from playshards.shard_tools.fields import Field, Frame
from playshards.shard_tools.format.manifest import Shard
from playshards.shard_tools.sources.npz.npy_format import load_npz
from playshards.shard_tools.sources.source import FrameSource
from playshards.shard_tools.storage.destination import Destination

BadFrames = list[dict[str, Any]]


def receipt_name(shard: str) -> str:
    return staged(f"{shard}.receipt")


@dataclass(frozen=True)
class Receipt:
    record: ShardRecord
    bad_frames: BadFrames


@dataclass(frozen=True)
class ShardTask:
    destination: Destination
    name: str
    clips: np.ndarray
    source: FrameSource
    fields: list[Field]  # as they are stored
    profile: str
    skip_bad_frames: bool
    plan_checksum: int
    staging: bool

    @property
    def receipt_name(self) -> str:
        return receipt_name(self.name)

    def receipt(self) -> Receipt | None:
        """The receipt, if it is sound, and the shard and its source files are as it left them."""
        try:
            content = self.destination.read_unlisted(self.receipt_name)
            record, notes = ShardRecord.from_arrays(load_npz(content, self.receipt_name))
            size = self.destination.size(record.file.name)
        except (ShardError, KeyError):
            return None
        current = self.plan_checksum, self.source.stamp(), size
        if (notes["plan"], notes["stamp"], record.file.size) != current:
            return None
        return None if notes["bad"] and not self.skip_bad_frames else Receipt(record, notes["bad"])

    def convert(self) -> bool:
        """Build the shard unless an earlier run did. Returns whether it was written."""
        if (receipt := self.receipt()) and not self.destination.fault(receipt.record.file):
            return False
        stamp = self.source.stamp()
        bad: BadFrames = []
        record, written = self._build(bad)
        self.destination.write(
            self.receipt_name, record.to_bytes({"plan": self.plan_checksum, "stamp": stamp, "bad": bad})
        )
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

    def rehearse(self) -> tuple[bool, BadFrames]:
        """Whether the shard in the destination is the one that would be built, and the frames left out."""
        bad: BadFrames = []
        with Path(os.devnull).open("wb") as nowhere:
            return self.destination.fault(self._encode(nowhere, bad).file) is None, bad

    def _encode(self, file: BinaryIO, bad: BadFrames) -> ShardRecord:
        clip_starts, expected = set(self.clips[:, 0].tolist()), -1
        shard = ShardFile(file, self.name, self.fields, self.profile)
        for frame_id, frame in self._good_frames(bad):
            if frame_id in clip_starts or frame_id != expected:
                shard.end_clip()
            shard.add(frame_id, frame)
            expected = frame_id + 1
        return shard.finish()

    def _build(self, bad: BadFrames, only_as: Shard | None = None) -> tuple[ShardRecord, bool]:
        with self.destination.draft(self.name) as (file, commit):
            record = self._encode(file, bad)
            needed = only_as in (None, record.file) and self.destination.fault(record.file) is not None
            if needed and self.staging:
                record = replace(record, file=replace(record.file, name=staged(self.name)))
            if needed:
                commit(record.file.name)
        return record, needed

    def _good_frames(self, bad: BadFrames) -> Iterator[tuple[int, Frame]]:
        for frame_id, frame in self.source.frames():
            if not isinstance(frame, ShardError):
                yield frame_id, frame
            elif not self.skip_bad_frames:
                raise ShardError(f"{frame}\n{SKIP_HINT}")
            elif bad and (bad[-1]["last"] + 1, bad[-1]["cause"]) == (frame_id, str(frame)):
                bad[-1]["last"] = frame_id
            else:
                bad.append(left_out_entry("frames", frame_id, frame_id, str(frame)))
