"""One RLDS record as an episode."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, BinaryIO

import numpy as np

from playshards.shard_tools.errors import ShardError
from playshards.shard_tools.fields import Field, Frame, fields_of
from playshards.shard_tools.format.conventions import sentence_names
from playshards.shard_tools.sources.episode_list import Episode, OpenFiles, as_sentences
from playshards.shard_tools.sources.rlds.features import Feature
from playshards.shard_tools.sources.rlds.records import Example, Span, check_record
from playshards.shard_tools.sources.source import Source, check_wanted
from playshards.shard_tools.sources.tree import Tree, reading
from playshards.shard_tools.sources.zip_format import Member

_VALUE_BYTES = 16 << 10  # of one value per episode: room for an embedding, but not for a picture


@dataclass(frozen=True)
class RecordSteps:
    tree: Tree
    file: Member
    record: Span
    length: int
    features: tuple[Feature, ...]
    where: str

    def read(self, fields: Sequence[Field], start: int, stop: int, files: OpenFiles) -> Iterator[Frame]:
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
        self._unsure = {
            feature.name: set[Any]() for feature in self._arrays if feature.may_vary and not wanted
        }
        self._counters = [feature for feature in self._arrays if not feature.optional] or self._arrays
        texts = {
            f.name: f for f in readable if f.kind == "text" or (f.kind == "numbers" and "int" in f.dtype)
        }
        self._sentences = [texts[name] for name in sentence_names(texts, source.sentences)]
        self._declared: dict[str, Field] = {}
        self.absent: set[str] = set()

    @property
    def varying(self) -> set[str]:
        """The arrays that some episodes lack, or whose shape changes."""
        return {name for name, shapes in self._unsure.items() if len(shapes) > 1 or None in shapes}

    def episode(self, file: BinaryIO, member: Member, record: Span, where: str) -> Episode:
        with reading(where):
            example = Example(file, record)
            smallest = min(self._counters, key=lambda feature: example.size(feature.path))
            length = smallest.values(example, where)[0]
            name, sentence = self._sentence(example, where)
            values = self._values(example, name, where)
            fields = list(self._fields(example, where)) if length else []
        steps = RecordSteps(self._tree, member, record, length, self._arrays, where)
        return Episode(where, length, fields, steps, sentence, values, name)

    def without_varying(self, episodes: list[Episode]) -> list[Episode]:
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
        absent = {
            f.name for f in (*self._texts, *self._per_episode) if f.optional and not example.size(f.path)
        }
        self.absent |= absent
        for feature in (f for f in self._texts if f.name != sentence and f.name not in absent):
            count, read = feature.values(example, where)
            if len(texts := {read(step) for step in range(count)}) == 1:
                values[feature.name] = texts.pop()
            elif texts:
                self.not_carried.add(feature.name)
        for feature in (
            f for f in self._per_episode if f.name not in absent and (f.name != sentence or f.shape)
        ):
            if feature.kind == "image" or example.size(feature.path) > _VALUE_BYTES:
                self.not_carried.add(feature.name)
            else:
                count, read = feature.values(example, where)
                found = [read(row) for row in range(count)]
                is_list = feature.kind == "text" and feature.shape
                values[feature.name] = found[0] if count == 1 and not is_list else found
        return values
