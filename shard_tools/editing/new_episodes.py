"""What `ShardWriter` and `convert --append` share: fitting new episodes into a finished split."""

import dataclasses
import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from playshards.shard_tools import ranges
from playshards.shard_tools.codecs.images import height_axis
from playshards.shard_tools.codecs.table import Size, stored_fields
from playshards.shard_tools.errors import ShardError, listed
from playshards.shard_tools.fields import LOSSLESS, Field, Frame, Value
from playshards.shard_tools.format.annotations import DEFAULT_SET, Annotations, AnnotationSet
from playshards.shard_tools.format.contents import Contents
from playshards.shard_tools.format.manifest import SHARD_NAME, AnnotationEntry, Manifest, checksum_of
from playshards.shard_tools.format.split import Split
from playshards.shard_tools.format.tables import Files
from playshards.shard_tools.sources.source import SourceFrames
from playshards.shard_tools.storage.store import Store
from playshards.shard_tools.writing.ownership import Ownership, listed_names
from playshards.shard_tools.writing.publishing import OPEN_SHARD

APPENDED = "appended"  # in a manifest's extras: the split is no longer the conversion of one source
APPENDS = "appends"  # likewise: each source's `FittedFrames.fitting`, so that its shards can be rebuilt
DEFAULTS = "defaults"  # likewise: see `default_of`
EPISODE = "episode_index"
TASK = "task_index"

_KEPT = (  # the keys of a manifest that new episodes leave as they are
    "split",
    "profile",
    "language_only",
    "scenes",
    "side_files",
    "left_out",
    "metadata",
    "choices",
    "meaning",
    "exclusions",
)


def default_of(manifest: Manifest, name: str) -> Any:
    """The value of an added field in frames that come later."""
    return manifest.extras.get(DEFAULTS, {}).get(name, 0)


def default_note(name: str, default: Any) -> str:
    return f"new episodes have {default} in the added field {name}, until add_field replaces it"


def with_default(manifest: Manifest, name: str, default: Any) -> Manifest:
    defaults = manifest.extras.get(DEFAULTS, {}) | {name: default}
    return replace(manifest, extras=manifest.extras | {DEFAULTS: defaults})


def fields_to_append(
    earlier: Manifest,
    given: Sequence[Field],
    codec: Mapping[str, str] | None,
    resize: Mapping[str, Size] | None,
) -> list[Field]:
    """New frames' fields, stored as the dataset's own are unless asked otherwise."""
    offered = {field.as_given for field in given}
    codecs = {}
    sizes = {}
    for field in (field for field in earlier.fields if field.as_given in offered):
        if field.quality:
            codecs[field.name] = f"jpeg:{field.quality}"
        elif field.codec == LOSSLESS:
            codecs[field.name] = LOSSLESS
        if field.resized_from:
            sizes[field.name] = field.shape[height_axis(field.resized_from) :][:2]
    return stored_fields(given, {**codecs, **(codec or {})}, {**sizes, **(resize or {})})


def check_takes_episodes(store: Store, earlier: Manifest, fields: Sequence[Field], where: str) -> None:
    if earlier.language_only:
        raise ShardError(f"{store.where('')} is language-only, so it takes no episodes")
    given = set(fields)
    filled = set(earlier.added_fields) - {field.name for field in fields}
    if given != (stored := {field for field in earlier.fields if field.name not in filled}):
        raise ShardError(
            f"{where} does not have the fields of {store.where('')}: it would give "
            f"{described(given - stored)} where the dataset has {described(stored - given)}"
        )


def described(fields: set[Field]) -> str:
    texts = []
    for field in fields:
        text = f"{field} as {field.describe_codec()}"
        if field.short:
            text += ", a step short"
        texts.append(text)
    return listed(sorted(texts))


def next_frame_id(split: Split, own_scenes: Collection[str]) -> int:
    """The first id after the stored frames, and after any scene that would wrongly take the new ones in."""
    ends = [span[1] for name, span in split.scenes.items() if name not in own_scenes]
    return max([int(split.episodes.max()), *ends]) + 1


def next_shard_number(ownership: Ownership, written: Sequence[str] = ()) -> int:
    """Past the listed shards, and past any file that is named like one but is not ours."""
    listed_here = {name.rpartition("/")[2] for name in listed_names(ownership.manifest)}
    names = listed_here | set(written) | (set(ownership.destination.names()) - ownership.names)
    return max((int(re.sub(r"\D", "", n)) + 1 for n in filter(SHARD_NAME.fullmatch, names)), default=0)


def extended_manifest(
    split: Split,
    contents: Contents,
    files: Files,
    episodes: np.ndarray,
    values: Mapping[str, list[Any]],
    annotations: Mapping[str, AnnotationSet],
    **changes: Any,
) -> Manifest:
    """The split's manifest with further episodes, which `contents` has gained, their values and sentences."""
    earlier = split.episode_values
    before = [None] * len(split.episodes)
    after = [None] * len(episodes)
    columns = {k: [*earlier.get(k, before), *values.get(k, after)] for k in sorted({*earlier, *values})}
    kept = {key: getattr(split.manifest, key) for key in _KEPT}
    kept["annotations"] = joined_sets(split, annotations, files)
    manifest = contents.manifest(files, np.concatenate([split.episodes, episodes]), columns, **kept)
    extras = {key: value for key, value in split.manifest.extras.items() if key != OPEN_SHARD}
    if len(episodes):
        extras[APPENDED] = True
    return replace(manifest, extras=extras, **changes)


def without_journal(split: Split, files: Files) -> Manifest:
    """The split's manifest with the journal's rows in the tables. Its last shard stays open."""
    if not split.journal:
        return split.manifest
    manifest = extended_manifest(split, Contents.of(split), files, ranges.as_ranges([]), {}, {})
    return replace(manifest, extras=split.manifest.extras)


def joined_sets(
    split: Split, additions: Mapping[str, AnnotationSet], files: Files
) -> dict[str, AnnotationEntry]:
    """The split's annotation sets, with those of its journal and then these sentences after their own."""
    entries = dict(split.manifest.annotations)
    journaled = {}
    if split.journal:
        journaled = dict.fromkeys(split.journal.sentences, AnnotationSet(None, None))
    for name, found in {**journaled, **additions}.items():
        earlier = entries.get(name)
        if not earlier:
            entries[name] = found.entry(files, attached=False)
            continue
        sentences = found.sentences
        if earlier.sentences and sentences:
            sentences = joined(split.annotations(name), sentences, f"{split.store.where('')}: the set {name}")
        elif earlier.sentences:
            sentences = split.annotations(name)
        goals = (found.goals or {}) | split.goals(name)
        entries[name] = AnnotationSet(sentences, goals).entry(files, attached=earlier.attached)
    return entries


def joined(first: Annotations, second: Annotations, where: str) -> Annotations:
    if not first.texts or not second.texts:
        if first.texts:
            return first
        return second
    if first.embeddings.shape[1:] != second.embeddings.shape[1:]:
        raise ShardError(
            f"{where} has embeddings of {first.embeddings.shape[-1]} values, but the new sentences have "
            f"{second.embeddings.shape[-1]}"
        )
    return Annotations(
        np.concatenate([first.ranges, second.ranges]),
        first.texts + second.texts,
        first.tasks + second.tasks,
        np.concatenate([first.embeddings, second.embeddings]),
    )


def main_set(split: Split) -> str:
    """The annotation set that takes the sentences of new episodes."""
    with suppress(ShardError):
        return split.annotation_set(DEFAULT_SET)
    return DEFAULT_SET


def sentences_of(split: Split) -> Annotations | None:
    if main_set(split) in split.manifest.sentence_sets:
        return split.annotations()
    return None


def counters(fields: Iterable[Field]) -> list[str]:
    """LeRobot's fields that number episodes, frames and tasks, which mean nothing outside their dataset."""
    numbers = {f.name for f in fields if f.dtype.kind in "iu" and f.frame_bytes == f.dtype.itemsize}
    return [name for name in (EPISODE, "index", TASK) if name in numbers and EPISODE in numbers]


class Numbering:
    """The numbers that a split's counters have used, so that new episodes get their own."""

    def __init__(self, fields: Iterable[Field], split: Split | None) -> None:
        self.fields = counters(fields)
        self.rising = [name for name in self.fields if name != TASK]
        self.next = dict.fromkeys([*self.fields, EPISODE], 0)
        self._tasks: dict[str, int] = {}
        if split:
            self._take_up(split)

    def _take_up(self, split: Split) -> None:
        for name in self.fields:
            self.next[name] = int(split.moments[name].max[0]) + 1
        for number in split.episode_values.get(EPISODE, np.empty(0)).tolist():
            if type(number) is int:
                self.next[EPISODE] = max(self.next[EPISODE], number + 1)
        if TASK in self.fields and (found := sentences_of(split)):
            firsts = dict(zip(found.texts, found.ranges[:, 0]))
            self._tasks = dict(zip(firsts, split.read(TASK, list(firsts.values())).ravel().tolist()))

    def offsets(self, lowest: Mapping[str, int]) -> dict[str, int]:
        """What to add to counters that start at these numbers, where they are in use."""
        return {name: self.next[name] - n for name, n in lowest.items() if n < self.next[name]}

    def task(self, sentence: str, wanted: int = 0) -> int:
        """The number that the sentence has, or else a free one."""
        if sentence not in self._tasks:
            self._tasks[sentence] = max(self.next[TASK], wanted)
            self.next[TASK] = self._tasks[sentence] + 1
        return self._tasks[sentence]


def renumbered(frame: Frame, offsets: Mapping[str, int], tasks: Mapping[str, int]) -> dict[str, Value]:
    """The frame with `offsets` added to its counters, and its task's number looked up in `tasks`."""
    numbers = {name: np.asarray(frame[name]).item() + offset for name, offset in offsets.items()}
    if tasks and (task := str(np.asarray(frame[TASK]).item())) in tasks:
        numbers[TASK] = tasks[task]
    result = dict(frame)
    for name, number in numbers.items():
        if number > np.iinfo(dtype := frame[name].dtype).max:
            raise ShardError(f"{name} would be {number}, which is too large for {dtype}")
        result[name] = np.full(frame[name].shape, number, dtype)
    return result


@dataclass(frozen=True)
class FittedFrames:
    """A source as it is appended. All but `source` are JSON values."""

    source: SourceFrames
    shift: int = 0  # added to its frame ids
    offsets: Mapping[str, int] = dataclasses.field(default_factory=dict)  # added to its counters
    tasks: Mapping[str, int] = dataclasses.field(default_factory=dict)  # from its numbers to the dataset's
    filled: Sequence[tuple[dict[str, Any], Any]] = ()  # the added fields that it lacks, with their defaults

    @property
    def fields(self) -> list[Field]:
        return [*self.source.fields, *(Field.from_json(entry) for entry, _ in self.filled)]

    def part(self, clips: np.ndarray) -> "FittedFrames":
        return replace(self, source=self.source.part(clips - self.shift))

    def frames(self) -> Iterator[tuple[int, Frame | ShardError]]:
        filled = {f["name"]: np.full(f["shape"], default, f["dtype"]) for f, default in self.filled}
        for frame_id, frame in self.source.frames():
            if not isinstance(frame, ShardError):
                frame = renumbered(frame, self.offsets, self.tasks) | filled
            yield frame_id + self.shift, frame

    def stamp(self) -> int:
        return checksum_of([self.source.stamp(), self.fitting()])

    def fitting(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if value and key != "source"}
