"""RLDS, read without TensorFlow: the files that dataset_info.json promises, with a record per episode."""

import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, BinaryIO, TypeVar

import numpy as np

from playshards.shard_tools import limits
from playshards.shard_tools.errors import ShardError, counted, listed
from playshards.shard_tools.extras import require
from playshards.shard_tools.fields import Field, Frame, fields_of
from playshards.shard_tools.format.conventions import sentence_names
from playshards.shard_tools.format.manifest import check_name
from playshards.shard_tools.sources.archives import SourceFile
from playshards.shard_tools.sources.browser import Browser, needed_file
from playshards.shard_tools.sources.episode_list import KeptOpen, SourceEpisode, as_sentences, split_of
from playshards.shard_tools.sources.source import (
    Source,
    SourceSplit,
    check_wanted,
    dataset_folders,
    file_name,
    only_folder,
)
from playshards.shard_tools.sources.tfrecord import Example, Feature, Span, check_record, features_of, records
from playshards.shard_tools.sources.tree import Tree, reading

T = TypeVar("T")

INFO, FEATURES = "dataset_info.json", "features.json"
_FILE_NAMES = "{DATASET}-{SPLIT}.{FILEFORMAT}-{SHARD_X_OF_Y}"
_VALUE_BYTES = 16 << 10  # of one value per episode: room for an embedding, but not for a picture


def recognises(source: Source) -> bool:
    return _is_lone_file(source) or bool(dataset_folders(source, _is_dataset))


def find_splits(source: Source) -> list[SourceSplit]:
    if _is_lone_file(source):
        raise ShardError(
            f"{source.location} is a TFRecord file. Give the folder with it, {FEATURES} and {INFO}. "
            "Records without those, such as TF-Agents writes, are not RLDS and cannot be converted."
        )
    browser, folders = source.browser, dataset_folders(source, _is_dataset)
    if any(name.endswith(".tfrecord.spec") for name in browser[folders[0]].files):
        where = browser.tree.where(folders[0])
        raise ShardError(f"{where} holds TF-Agents records, which are not RLDS and cannot be converted")
    root = only_folder(source, folders)
    where = browser.tree.where(root)
    features = _parsed(browser, root + FEATURES, features_of)
    promised = _parsed(browser, root + INFO, _files_by_split)
    require("google_crc32c", "rlds")  # once, and not as a fault of every file
    present = {name: files for name, files in promised.items() if files.keys() & browser[root].files.keys()}
    if not present:
        names = listed((name for files in promised.values() for name in files), 5)
        raise ShardError(f"{where} has none of the files that {INFO} lists: {names}")
    absent = [name for name in promised if name not in present]
    gaps = [f"the split {name} is not carried over: the source has none of its files" for name in absent]
    known = {INFO, FEATURES, *(name for files in present.values() for name in files)}
    reader = EpisodeReader(source, features, where)
    found = {name: _episodes(browser, root, files, reader) for name, files in present.items()}
    if reader.not_carried:
        gaps.append(f"not carried over: {listed(sorted(reader.not_carried))}")
    if reader.varying:
        varying = listed(sorted(reader.varying))
        gaps.append(f"not carried over, being absent at times or of varying shape: {varying}")
    notes = [f"{value} is optional, and some episodes lack it" for value in sorted(reader.absent)]
    splits = (
        split_of(
            reader.without_varying(episodes), name=name, subfolder=check_name(name, f"{where}/{INFO}"),
            where=where, wanted=None, resized=source.resized, in_order=True, bad_episodes=bad, notes=notes,
            cut="one for each record",
            not_carried=browser[root].files.keys() - known, is_rlds=True,
        )
        for name, (episodes, bad) in found.items()
    )  # fmt: skip
    return [replace(split, other_fields=reader.other_fields, gaps=gaps) for split in splits]


def _is_lone_file(source: Source) -> bool:
    """A record starts with a length of 64 bits and a checksum, and then an Example's first tag."""
    return source.head[4:8] == bytes(4) and source.head[12:13] == b"\n" and any(source.head[8:12])


def _is_dataset(browser: Browser, folder: str) -> bool:
    names = browser[folder].files
    has_records = any(".tfrecord" in name for name in names) and not browser[folder].has_npz()
    return has_records or {INFO, FEATURES} <= names.keys()


def _parsed(browser: Browser, name: str, parse: Callable[[Any], T]) -> T:
    where = browser.tree.where(name)
    content = bytes(browser.tree.read(needed_file(browser, name), limits.MANIFEST_BYTES))
    with reading(where):
        return parse(json.loads(content))


def _files_by_split(info: dict[str, Any]) -> dict[str, dict[str, int]]:
    """Each split's files, with the number of episodes in each, or -1 where that entry is no number."""
    if (kind := info.get("fileFormat", "tfrecord")) != "tfrecord":
        raise ValueError(f"its episodes are in {kind} files, and only TFRecord files are supported")
    splits: dict[str, dict[str, int]] = {}
    for split in info["splits"]:
        counts, files = split.get("shardLengths", []), splits.setdefault(split["name"], {})
        if len(counts) > limits.RECORD_FILES:
            raise ValueError(f"a split has {len(counts):,} files, above the limit of {limits.RECORD_FILES:,}")
        for number, count in enumerate(counts):
            name = file_name(
                split.get("filepathTemplate", _FILE_NAMES),
                DATASET=info["name"],
                SPLIT=split["name"],
                FILEFORMAT=kind,
                SHARD_INDEX=f"{number:05d}",
                NUM_SHARDS=f"{len(counts):05d}",
                SHARD_X_OF_Y=f"{number:05d}-of-{len(counts):05d}",
            )
            files[name] = int(count) if str(count).isdecimal() else -1
    return splits


def _episodes(
    browser: Browser, root: str, files: dict[str, int], reader: "EpisodeReader"
) -> tuple[list[SourceEpisode], list[str]]:
    """A split's episodes, and a message for those that are missing or cannot be read."""
    episodes, bad, first = [], [], 0
    for name, count in files.items():
        where, found = browser.tree.where(root + name), 0
        try:
            member = needed_file(browser, root + name)
            with browser.tree.open(member) as file:
                for record in records(file, where):
                    try:
                        place = f"{where} (episode {first + found})"
                        episodes.append(reader.episode(file, member, record, place))
                    except ShardError as error:
                        bad.append(str(error))
                    found += 1
            if count not in (found, -1):
                raise ShardError(f"{where} has {counted(found, 'episode')}, but {INFO} lists {count:,}")
        except ShardError as error:
            start, last = first + found, first + count - 1
            lost = f"episodes {start}-{last}" if start < last else f"episode {start}"
            bad.append(f"{lost}: {error}" if found < count else str(error))
        first += max(count, found)
    return episodes, bad


@dataclass(frozen=True)
class RecordSteps:
    tree: Tree
    file: SourceFile
    record: Span
    length: int
    features: tuple[Feature, ...]
    where: str

    def read(self, fields: Sequence[Field], start: int, stop: int, files: KeptOpen) -> Iterator[Frame]:
        file = files.get(self.tree.open, self.file)
        check_record(file, self.record, self.where)
        example, readers = Example(file, self.record), {}
        names = {field.name for field in fields}
        for feature in (feature for feature in self.features if feature.name in names):
            count, readers[feature.name] = feature.values(example, self.where)
            if count != self.length:
                raise ShardError(f"{self.where} has {self.length} steps, but {count} of {feature.name}")
        for step in range(start, stop):
            yield {field.name: readers[field.name](step) for field in fields}

    def stamp(self) -> Any:
        return self.tree.stamp(self.file)


class EpisodeReader:
    """Makes episodes of a dataset's records, reading as little of each as it can."""

    def __init__(self, source: Source, features: Sequence[Feature], where: str) -> None:
        self._tree, wanted = source.browser.tree, source.wanted
        self.not_carried = {feature.name for feature in features if feature.kind == "other"}
        readable = [feature for feature in features if feature.kind != "other"]
        self._texts = [feature for feature in readable if feature.in_steps and feature.kind == "text"]
        self._per_episode = [feature for feature in readable if not feature.in_steps]
        arrays = [feature for feature in readable if feature.in_steps and feature.kind != "text"]
        check_wanted(wanted, [feature.name for feature in arrays], where)
        self.other_fields = [feature.name for feature in arrays if wanted and feature.name not in wanted]
        self._arrays = tuple(feature for feature in arrays if feature.name not in self.other_fields)
        if not self._arrays:
            raise ShardError(f"{where}: features.json declares no steps of numbers, so this is not RLDS")
        # What varies is left out, unless the user asked for it: then the episodes that differ are refused.
        self._unsure = {f.name: set[Any]() for f in self._arrays if f.may_vary and not wanted}
        self._counters = [feature for feature in self._arrays if not feature.optional] or self._arrays
        texts = {f.name: f for f in readable if f.kind == "text" or ("int" in f.dtype and f.kind != "image")}
        self._sentences = [texts[name] for name in sentence_names(texts, source.sentences)]
        self._declared: dict[str, Field] = {}
        self.absent: set[str] = set()

    @property
    def varying(self) -> set[str]:
        """The arrays that some episodes lack, or whose shape changes."""
        return {name for name, shapes in self._unsure.items() if len(shapes) > 1 or None in shapes}

    def episode(self, file: BinaryIO, member: SourceFile, record: Span, where: str) -> SourceEpisode:
        with reading(where):
            example = Example(file, record)
            smallest = min(self._counters, key=lambda feature: example.size(feature.path))
            length = smallest.values(example, where)[0]
            name, sentence = self._sentence(example, where)
            values = self._values(example, name, where)
            fields = list(self._fields(example, where)) if length else []
        steps = RecordSteps(self._tree, member, record, length, self._arrays, where)
        return SourceEpisode(where, length, fields, steps, sentence, values, name)

    def without_varying(self, episodes: list[SourceEpisode]) -> list[SourceEpisode]:
        varying = self.varying
        return [replace(e, fields=[f for f in e.fields if f.name not in varying]) for e in episodes]

    def _fields(self, example: Example, where: str) -> Iterator[Field]:
        """Once an episode has borne out a declared shape, its field stands for all."""
        for feature in self._arrays:
            if (shapes := self._unsure.get(name := feature.name)) is not None:
                if len(shapes) < 2 and None not in shapes:
                    count, read = feature.values(example, where) if example.size(feature.path) else (0, None)
                    shapes.update({read(step).shape for step in range(count)} if read and count else {None})
                if len(shapes) > 1 or None in shapes:
                    continue
            field = self._declared.get(name) or fields_of({name: feature.sample(example, where)}, where)[0]
            if field.shape == feature.shape:
                self._declared[name] = field
            yield field

    def _sentence(self, example: Example, where: str) -> tuple[str, str | list[str]]:
        for feature in (feature for feature in self._sentences if example.size(feature.path)):
            count, read = feature.values(example, where)
            rows = [read(row) for row in range(count)]
            if texts := rows if feature.kind == "text" else as_sentences(np.array(rows)):
                return feature.name, texts if feature.in_steps and len(set(texts)) > 1 else texts[0]
        return "", ""

    def _values(self, example: Example, sentence: str, where: str) -> dict[str, Any]:
        values: dict[str, Any] = {}
        optional = (feature for feature in (*self._texts, *self._per_episode) if feature.optional)
        absent = {feature.name for feature in optional if not example.size(feature.path)}
        self.absent |= absent
        for feature in (f for f in self._texts if f.name != sentence and f.name not in absent):
            count, read = feature.values(example, where)
            if len(texts := {read(step) for step in range(count)}) == 1:
                values[feature.name] = texts.pop()
            elif texts:
                self.not_carried.add(feature.name)
        present = (feature for feature in self._per_episode if feature.name not in absent)
        for feature in (feature for feature in present if feature.name != sentence or feature.shape):
            if feature.kind == "image" or example.size(feature.path) > _VALUE_BYTES:
                self.not_carried.add(feature.name)
            else:
                count, read = feature.values(example, where)
                found = [read(row) for row in range(count)]
                is_list = feature.kind == "text" and feature.shape
                values[feature.name] = found[0] if count == 1 and not is_list else found
        return values
