"""RLDS, read without TensorFlow: the files that dataset_info.json promises, with a record per episode."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, BinaryIO

import numpy as np

from playshards.shard_tools import limits
from playshards.shard_tools.errors import ShardError, counted, listed
from playshards.shard_tools.extras import require
from playshards.shard_tools.fields import Field, Frame, fields_of
from playshards.shard_tools.format.conventions import sentence_names
from playshards.shard_tools.format.manifest import check_name
from playshards.shard_tools.sources.archives import SourceFile
from playshards.shard_tools.sources.browser import Browser, needed_file, read_json
from playshards.shard_tools.sources.episode_list import KeptOpen, SourceEpisode, Survey, as_sentences
from playshards.shard_tools.sources.source import Source, SourceSplit, check_wanted, file_name
from playshards.shard_tools.sources.tfrecord import (
    Example,
    RecordFeature,
    Span,
    check_record,
    features_of,
    records,
)
from playshards.shard_tools.sources.tree import Tree, reading

INFO, FEATURES = "dataset_info.json", "features.json"
_FILE_NAMES = "{DATASET}-{SPLIT}.{FILEFORMAT}-{SHARD_X_OF_Y}"
_VALUE_BYTES = 16 << 10  # of one value per episode: room for an embedding, but not for a picture


def find_splits(source: Source) -> list[SourceSplit]:
    browser = source.browser
    # A record starts with a length of 64 bits and a checksum, and then an Example's first tag.
    if browser.head[4:8] == bytes(4) and browser.head[12:13] == b"\n" and any(browser.head[8:12]):
        raise ShardError(
            f"{source.location} is a TFRecord file. Give the folder with it, {FEATURES} and {INFO}. "
            "Records without those, such as TF-Agents writes, are not RLDS and cannot be converted."
        )
    if not (folders := browser.dataset_folders(_is_dataset)):
        return []
    if any(name.endswith(".tfrecord.spec") for name in browser[folders[0]].files):
        where = browser.tree.where(folders[0])
        raise ShardError(f"{where} holds TF-Agents records, which are not RLDS and cannot be converted")
    root = browser.only(folders)
    where = browser.tree.where(root)
    with reading(browser.tree.where(root + FEATURES)):
        features = features_of(read_json(browser, root + FEATURES))
    with reading(browser.tree.where(root + INFO)):
        promised = _files_by_split(read_json(browser, root + INFO))
    require("google_crc32c", "rlds")  # once, and not as a fault of every file
    present = {name: files for name, files in promised.items() if files.keys() & browser[root].files.keys()}
    if not present:
        names = listed((name for files in promised.values() for name in files), 5)
        raise ShardError(f"{where} has none of the files that {INFO} lists: {names}")
    survey = Survey(cuts={"one for each record"}, is_rlds=True)
    survey.not_carried = set(browser[root].files).difference({INFO, FEATURES}, *present.values())
    for name in (name for name in promised if name not in present):
        survey.gaps.append(f"the split {name} is not carried over: the source has none of its files")
    reader = EpisodeReader(source, features, survey, where)
    for name, files in present.items():
        survey.episodes[name], survey.faults[name] = _episodes(browser, root, files, reader)
    reader.finish()
    return [survey.split(source, name, name, check_name(name, f"{where}/{INFO}"), where) for name in present]


def _is_dataset(browser: Browser, folder: str) -> bool:
    names = browser[folder].files
    has_records = any(".tfrecord" in name for name in names) and not browser[folder].has_npz()
    return has_records or {INFO, FEATURES} <= names.keys()


def _files_by_split(info: dict[str, Any]) -> dict[str, dict[str, int]]:
    """Each split's files, with the number of episodes in each, or -1 where that entry is no number."""
    if (kind := info.get("fileFormat", "tfrecord")) != "tfrecord":
        raise ValueError(f"its episodes are in {kind} files, and only TFRecord files are supported")
    splits: dict[str, dict[str, int]] = {}
    for split in info["splits"]:
        counts, files = split.get("shardLengths", []), splits.setdefault(split["name"], {})
        if len(counts) > limits.RECORD_FILES:
            raise ValueError(f"a split has {len(counts):,} files, above the limit of {limits.RECORD_FILES:,}")
        template, total = split.get("filepathTemplate", _FILE_NAMES), f"{len(counts):05d}"
        names = {"SPLIT": split["name"], "NUM_SHARDS": total}
        for number, count in enumerate(counts):
            place = {"SHARD_INDEX": f"{number:05d}", "SHARD_X_OF_Y": f"{number:05d}-of-{total}"}
            name = file_name(template, DATASET=info["name"], FILEFORMAT=kind, **names, **place)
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
    features: tuple[RecordFeature, ...]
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

    def __init__(self, source: Source, features: Sequence[RecordFeature], survey: Survey, where: str) -> None:
        self._tree, self._survey, wanted = source.browser.tree, survey, source.wanted
        self._lost = {feature.name for feature in features if feature.kind == "other"}
        readable = [feature for feature in features if feature.kind != "other"]
        self._texts = [feature for feature in readable if feature.in_steps and feature.kind == "text"]
        self._per_episode = [feature for feature in readable if not feature.in_steps]
        arrays = [feature for feature in readable if feature.in_steps and feature.kind != "text"]
        survey.arrays = {feature.name for feature in arrays}
        check_wanted(wanted, survey.arrays, where)
        self._arrays = tuple(feature for feature in arrays if not wanted or feature.name in wanted)
        if not self._arrays:
            raise ShardError(f"{where}: features.json declares no steps of numbers, so this is not RLDS")
        # What varies is left out, unless the user asked for it: then the episodes that differ are refused.
        self._unsure = {f.name: set[Any]() for f in self._arrays if f.may_vary and not wanted}
        self._counters = [feature for feature in self._arrays if not feature.optional] or self._arrays
        texts = {f.name: f for f in readable if f.kind == "text" or ("int" in f.dtype and f.kind != "image")}
        self._sentences = [texts[name] for name in sentence_names(texts, source.sentences)]
        self._declared: dict[str, Field] = {}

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

    def finish(self) -> None:
        """Name what was left out, and drop the arrays that some episodes lack or whose shape changes."""
        varying = sorted(name for name, shapes in self._unsure.items() if len(shapes) > 1 or None in shapes)
        for cause, names in (("", self._lost), (", being absent at times or of varying shape", varying)):
            self._survey.gaps += [f"not carried over{cause}: {listed(sorted(names))}"] if names else []
        for episodes in self._survey.episodes.values():
            episodes[:] = (
                replace(e, fields=[f for f in e.fields if f.name not in varying]) for e in episodes
            )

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
        for name in sorted(absent):
            self._survey.note(f"{name} is optional, and some episodes lack it")
        for feature in (f for f in self._texts if f.name != sentence and f.name not in absent):
            count, read = feature.values(example, where)
            if len(texts := {read(step) for step in range(count)}) == 1:
                values[feature.name] = texts.pop()
            elif texts:
                self._lost.add(feature.name)
        present = (feature for feature in self._per_episode if feature.name not in absent)
        for feature in (feature for feature in present if feature.name != sentence or feature.shape):
            if feature.kind == "image" or example.size(feature.path) > _VALUE_BYTES:
                self._lost.add(feature.name)
            else:
                count, read = feature.values(example, where)
                found = [read(row) for row in range(count)]
                is_list = feature.kind == "text" and feature.shape
                values[feature.name] = found[0] if count == 1 and not is_list else found
        return values
