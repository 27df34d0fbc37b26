"""One split's conversion, from whatever state its destination is in.

    empty or unfinished   build the shards that have no receipt; publish once all have one
    finished              compare with the source, refuse other data, repair what is damaged

Parts run this at the same time without locks. That is safe because every write is atomic, and any two
processes that write the same file write the same bytes.
"""

import json
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from tqdm import tqdm

from shard_tools import ranges
from shard_tools.conversion.backends import Workers
from shard_tools.conversion.plan import Plan
from shard_tools.conversion.shard_task import BadFrames, ShardTask
from shard_tools.destination import Destination
from shard_tools.errors import ShardError, listed
from shard_tools.manifest import (
    MANIFEST,
    PLAN_FILE,
    WORK_FOLDER,
    AnnotationEntry,
    Manifest,
    NewerFormatError,
    checksum_of,
)
from shard_tools.publishing import MARKER, Contents, add_episodes, add_side_files, publish
from shard_tools.shard_file import shard_name
from shard_tools.sources.layout import HYDRA_FOLDER, STATISTICS_FILE
from shard_tools.store import MissingFileError
from shard_tools.tables import TABLES, Files

_SHARD = re.compile(r"shard-\d{6,}\.tar")


class OtherDataError(ShardError):
    pass


@dataclass
class SplitReport:
    """What a conversion did to one split."""

    destination: str
    frames: int
    shards: int
    shards_written: int = 0
    finished: bool = False
    stored_bytes: int = 0
    left_out: list[dict[str, Any]] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


@dataclass
class SplitJob:
    plan: Plan
    destination: Destination
    own: list[int]  # the shards that this part answers for
    whole: bool  # whether there are no other parts
    skip_bad_frames: bool
    overwrite: bool
    progress: bool

    def __post_init__(self) -> None:
        frames = sum(self._frames(number) for number in range(len(self.plan.shards)))
        notes = list(self.plan.source.notes)
        self.report = SplitReport(self.destination.where("")[:-1], frames, len(self.plan.shards), notes=notes)
        self._published: Manifest | None = None
        self._damaged: list[int] = []
        self._replace = False

    def check(self, workers: Workers) -> None:
        """Find out what the destination holds, and refuse it if it is something else. Writes nothing."""
        try:
            self._published = self._find_manifest()
            if self._published:
                self._check_metadata(self._published)
                self._check_frames(self._published, workers)
            else:
                self._check_unfinished()
        except OtherDataError:
            if not self.overwrite:
                raise
            self._replace = True

    def run(self, workers: Workers) -> None:
        published = self._published
        if self._replace:
            self._clear()
            published = None
        own_names = {shard_name(number) for number in self.own}
        self.destination.remove_drafts(lambda name: self.whole or name.removesuffix(".receipt") in own_names)
        manifest = published and self._repair(published, workers)
        if not manifest:
            manifest = self._convert(workers, published)
        if manifest:
            if self.destination.names(WORK_FOLDER) or not published:
                self.destination.remove_drafts()
            self.destination.remove_folder(WORK_FOLDER)
            self.report.finished, self.report.left_out = True, manifest.left_out
            self.report.stored_bytes = manifest.stored_bytes

    def _find_manifest(self) -> Manifest | None:
        if not self.destination.exists(MANIFEST):
            return None
        content = self.destination.read_unlisted(MANIFEST)
        try:
            return Manifest.from_bytes(content, self.destination.where(MANIFEST))
        except NewerFormatError:
            raise
        except ShardError:
            return None  # to be rebuilt, like a missing one

    def _refuse(self, difference: str, state: str = "a finished") -> OtherDataError:
        return OtherDataError(
            f"{self.report.destination} holds {state} conversion with {difference}. "
            "Choose another destination, or pass --overwrite to replace it."
        )

    def _check_identity(self, found: dict[str, Any], state: str) -> None:
        def shown(value: Any) -> str:
            return (
                listed(f"{f['name']} {f['dtype']}{f['shape']}" for f in value)
                if type(value) is list
                else value
            )

        for key, value in found.items():
            ours = self.plan.identity.get(key)
            if value != ours:
                hashed = key in ("episodes", "frames")
                raise self._refuse(
                    f"other {key}" if hashed else f"{key} {shown(value)}, not {shown(ours)}", state
                )

    def _check_unfinished(self) -> None:
        try:
            found = dict(json.loads(self.destination.read_unlisted(PLAN_FILE)))
        except (MissingFileError, ValueError, TypeError):
            found = {}
        self._check_identity(found, "an unfinished")
        names = [
            name for name in self.destination.names() if not name.startswith(".") and name != "lost+found"
        ]
        if (
            names
            and not {WORK_FOLDER, MARKER} & set(names)
            and not (TABLES in names and shard_name(0) in names)
        ):
            raise ShardError(
                f"{self.report.destination} holds other files ({listed(names, 5)}). Give a new folder."
            )

    def _check_metadata(self, published: Manifest) -> None:
        options = {
            "split": published.split,
            "profile": published.profile,
            "language_only": published.language_only,
        }
        self._check_identity({**options, "fields": [f.to_json() for f in published.fields]}, "a finished")
        episodes, annotations, _ = self.plan.outcome(published.bad_frames)
        if checksum_of(episodes.tolist()) != published.episodes_content:
            raise self._refuse("other episodes")
        if len(self.plan.shards) != len(published.shards):
            raise self._refuse("other frames")
        if self.plan.source.scenes != published.scenes:
            raise self._refuse("other scene ranges")
        if differing := set(add_side_files({}, self.plan.source.side_files)) ^ set(published.side_files):
            raise self._refuse(f"another {listed(sorted({file.name for file in differing}))}")
        for name, found in annotations.items():
            entry = published.annotations.get(name)
            if entry and not found.agrees_with(entry):
                raise self._refuse(
                    f"other annotations in {name} (`playshards annotate --replace` swaps just these)"
                )

    def _check_frames(self, published: Manifest, workers: Workers) -> None:
        def compare(number: int) -> Callable[[], tuple[bool, bool]]:
            return partial(self._task(number).compare, published.shards[number])

        for number, (same, intact) in self._each(workers, "checking", self.own, compare):
            if not same:
                clips = self.plan.shards[number]
                raise self._refuse(f"other data in frames {clips[0, 0]}-{clips[-1, 1]}")
            if not intact:
                self._damaged.append(number)

    def _clear(self) -> None:
        # A plan that matches no other goes in first, so that the same command clears again after a kill.
        self.destination.write(PLAN_FILE, json.dumps({"state": "half removed"}).encode())
        self.destination.remove(MANIFEST)
        for folder in (TABLES, HYDRA_FOLDER):
            self.destination.remove_folder(folder)
        receipts = [
            f"{WORK_FOLDER}/{name}"
            for name in self.destination.names(WORK_FOLDER)
            if name.endswith(".receipt")
        ]
        for name in (STATISTICS_FILE, *filter(_SHARD.fullmatch, self.destination.names()), *receipts):
            self.destination.remove(name)

    def _repair(self, published: Manifest, workers: Workers) -> Manifest | None:
        """Rewrite just the damaged files and add new annotation sets. None if the index needs rebuilding."""

        def repair(number: int) -> Callable[[], bool]:
            return partial(self._task(number).repair, published.shards[number])

        restored = [same for _, same in self._each(workers, "repairing", self._damaged, repair)]
        self.report.shards_written += sum(restored)
        episodes, annotations, _ = self.plan.outcome(published.bad_frames)
        files: Files = {}
        add_episodes(files, episodes)
        add_side_files(files, self.plan.source.side_files)
        entries = dict(published.annotations)
        for name, entry in published.annotations.items():
            if any(self.destination.fault(file) for file in filter(None, (entry.sentences, entry.goals))):
                if entry.attached or name not in annotations:
                    raise ShardError(
                        f"{self.report.destination}: the annotation set {name} is damaged, and is not the "
                        "source's. Restore it with `playshards annotate --replace`, then convert again."
                    )
                del entries[name]
        for name in sorted(annotations.keys() - entries.keys()):
            entries[name] = annotations[name].entry(files, attached=False)
            self.report.notes.append(f"wrote the annotation set {name}")
        manifest = replace(published, annotations=entries)
        damaged = [file for file in manifest.small_files() if self.destination.fault(file)]
        if all(restored) and all(file in files for file in damaged):
            publish(self.destination, manifest, {file: files[file] for file in damaged}, replacing=published)
            self.report.notes += [f"wrote {file.name}" for file in damaged]
            return manifest
        if not self.whole:
            raise ShardError(
                f"{self.report.destination} needs its index rebuilt: convert once without --part"
            )
        self.report.notes.append("rebuilt the index")
        return None

    def _convert(self, workers: Workers, published: Manifest | None) -> Manifest | None:
        self._write_plan()
        try:
            done = self._each(workers, "converting", self.own, lambda number: self._task(number).convert)
            self.report.shards_written += sum(written for _, written in done)
            manifest = self._publish(published)
        except ShardError:
            # The part that publishes clears the work folder, perhaps from under this one.
            if self.whole or not (manifest := self._find_manifest()):
                raise
        if not manifest and self.whole:
            raise ShardError(
                f"{self.plan.source.where} or the shards changed meanwhile. Run the same command again."
            )
        return manifest or self._find_manifest()

    def _publish(self, published: Manifest | None) -> Manifest | None:
        receipts = {f"{shard_name(number)}.receipt" for number in range(len(self.plan.shards))}
        if not receipts <= set(self.destination.names(WORK_FOLDER)):
            return None
        source = self.plan.source
        contents = Contents(source.frames.fields)
        bad: BadFrames = []
        for number in range(len(self.plan.shards)):
            if not (receipt := self._task(number).receipt()):
                return None
            contents.add(receipt.record)
            bad += [{**frames, "cause": self.plan.relative(frames["cause"])} for frames in receipt.bad_frames]
        episodes, annotations, left_out = self.plan.outcome(bad)
        files: Files = {}
        earlier: dict[str, AnnotationEntry] = published.annotations if published else {}
        kept = {name: entry for name, entry in earlier.items() if entry.attached or name not in annotations}
        entries = {
            name: found.entry(files, attached=False)
            for name, found in annotations.items()
            if name not in kept
        }
        manifest = contents.manifest(
            files,
            episodes,
            split=source.name,
            profile=self.plan.profile,
            language_only=self.plan.language_only,
            scenes=source.scenes,
            annotations=entries | kept,
            side_files=add_side_files(files, source.side_files),
            left_out=left_out,
        )
        publish(self.destination, manifest, files, replacing=published)
        return manifest

    def _write_plan(self) -> None:
        try:
            self.destination.write(PLAN_FILE, json.dumps(self.plan.identity).encode())
        except ShardError:
            if self.whole or not self._find_manifest():
                raise

    def _task(self, number: int) -> ShardTask:
        clips = self.plan.shards[number]
        return ShardTask(
            self.destination, shard_name(number), clips, self.plan.source.frames.part(clips),
            self.plan.profile, self.skip_bad_frames, checksum_of(self.plan.identity),
        )  # fmt: skip

    def _frames(self, number: int) -> int:
        return int(ranges.lengths(self.plan.shards[number]).sum())

    def _each(
        self, workers: Workers, verb: str, numbers: list[int], call: Callable[[int], Callable[[], Any]]
    ) -> Iterator[tuple[int, Any]]:
        total, label = sum(map(self._frames, numbers)), f"{verb} {self.plan.source.name}"
        with tqdm(desc=label, total=total, unit="frame", disable=not (self.progress and total)) as bar:
            for position, result in workers.run(map(call, numbers)):
                bar.update(self._frames(numbers[position]))
                yield numbers[position], result
