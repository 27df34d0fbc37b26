"""One RLDS record as an episode."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, BinaryIO

from playshards.shard_tools.errors import ShardError
from playshards.shard_tools.fields import Field, Frame, fields_of
from playshards.shard_tools.sources.episode_list import Episode, OpenFiles
from playshards.shard_tools.sources.rlds.features import Feature
from playshards.shard_tools.sources.rlds.records import Example, Span, check_record
from playshards.shard_tools.sources.source import check_wanted
from playshards.shard_tools.sources.tree import Tree, reading
from playshards.shard_tools.sources.zip_format import Member

_SENTENCES = ("language_instruction", "natural_language_instruction", "instruction", "natural_instruction")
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
        for feature in self.features:
            count, readers[feature.name] = feature.values(example, self.where)
            if count != self.length:
                raise ShardError(f"{self.where} has {self.length} steps, but {count} of {feature.name}")
        for step in range(start, stop):
            yield {field.name: readers[field.name](step) for field in fields}

    def stamp(self) -> Any:
        return self.tree.stamp(self.file)


class EpisodeReader:
    """Makes episodes of a dataset's records, reading as little of each as it can."""

    def __init__(
        self, tree: Tree, features: Sequence[Feature], wanted: Sequence[str] | None, where: str
    ) -> None:
        self._tree = tree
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
        texts = [feature for feature in (*self._texts, *self._per_episode) if feature.kind == "text"]
        named = (f.name for name in _SENTENCES for f in texts if f.name.rpartition("/")[2] == name)
        self._sentence = next(named, None)
        self._declared_fields: list[Field] = []

    def episode(self, file: BinaryIO, member: Member, record: Span, where: str) -> Episode:
        with reading(where):
            example = Example(file, record)
            smallest = min(self._arrays, key=lambda feature: example.size(feature.path))
            length = smallest.values(example, where)[0]
            values = self._values(example, where)
            fields = self._fields(example, where) if length else []
        sentence = values.pop(self._sentence, "") if self._sentence else ""
        steps = RecordSteps(self._tree, member, record, length, self._arrays, where)
        return Episode(where, length, fields, steps, sentence, values)

    def _fields(self, example: Example, where: str) -> list[Field]:
        """Once an episode has borne out every declared shape, its fields stand for all."""
        if self._declared_fields:
            return self._declared_fields
        first = {feature.name: feature.sample(example, where) for feature in self._arrays}
        fields = fields_of(first, where)
        if all(first[feature.name].shape == feature.shape for feature in self._arrays):
            self._declared_fields = fields
        return fields

    def _values(self, example: Example, where: str) -> dict[str, Any]:
        values: dict[str, Any] = {}
        for feature in self._texts:
            count, read = feature.values(example, where)
            texts = [read(step) for step in range(count)]
            if len(set(texts)) == 1:
                values[feature.name] = texts[0]
            elif feature.name == self._sentence:
                values[feature.name] = texts
            elif texts:
                self.not_carried.add(feature.name)
        for feature in self._per_episode:
            if feature.kind == "image" or example.size(feature.path) > _VALUE_BYTES:
                self.not_carried.add(feature.name)
            else:
                count, read = feature.values(example, where)
                found = [read(row) for row in range(count)]
                is_list = feature.kind == "text" and feature.shape
                values[feature.name] = found[0] if count == 1 and not is_list else found
        return values
