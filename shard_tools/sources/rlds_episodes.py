"""One record of an RLDS dataset as an episode: what a plan needs to know of it, and reading its steps."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, BinaryIO, cast

import numpy as np

from playshards.shard_tools import limits
from playshards.shard_tools.errors import ShardError, listed
from playshards.shard_tools.fields import Field, Frame, fields_of
from playshards.shard_tools.format.conventions import sentence_names
from playshards.shard_tools.sources.archives import SourceFile
from playshards.shard_tools.sources.episode_frames import KeptOpen
from playshards.shard_tools.sources.episode_list import SourceEpisode, Survey, as_sentences
from playshards.shard_tools.sources.frame_texts import Runs, runs_of
from playshards.shard_tools.sources.source import Source, check_wanted
from playshards.shard_tools.sources.tfrecord import CHECKSUM_BYTES, Example, RecordFeature, Span, check_record
from playshards.shard_tools.sources.tree import Piece, Tree, reading

_VALUE_BYTES = 16 << 10  # of one value per episode: room for an embedding, but not for a picture
_PIECE_BYTES = 2 * limits.MIB  # small records are fetched together, up to about this


@dataclass(frozen=True)
class RecordSteps:
    tree: Tree
    piece: Piece  # of its file, which holds the record
    record: Span  # in the file
    length: int
    features: tuple[RecordFeature, ...]
    where: str

    def read(self, fields: Sequence[Field], start: int, stop: int, files: KeptOpen) -> Iterator[Frame]:
        file = files.get(self.tree.open_piece, self.piece)
        record = Span(self.record.start - self.piece.start, self.record.stop - self.piece.start)
        check_record(file, record, self.where)
        example = Example(file, record)
        features = {feature.name: feature for feature in self.features}
        readers = {}
        for field in fields:
            count, readers[field.name] = features[field.name].values(example, self.where)
            if count != self.length:
                raise ShardError(f"{self.where} has {self.length} steps, but {count} of {field.name}")
        for step in range(start, stop):
            yield {name: read(step) for name, read in readers.items()}

    def stamp(self) -> Any:
        return [self.tree.stamp(self.piece.member), self.record.start]


def with_pieces(episodes: Sequence[SourceEpisode]) -> list[SourceEpisode]:
    """The episodes of one remote file, each with the stretch of that file that is fetched for it."""
    groups: list[list[RecordSteps]] = []
    for episode in episodes:
        steps = cast(RecordSteps, episode.steps)
        if not groups or steps.record.stop - groups[-1][0].record.start > _PIECE_BYTES:
            groups.append([])
        groups[-1].append(steps)
    placed = []
    for group in groups:
        piece = Piece(group[0].piece.member, group[0].record.start, group[-1].record.stop + CHECKSUM_BYTES)
        placed += [replace(steps, piece=piece) for steps in group]
    return [replace(episode, steps=steps, pieces=[steps.piece]) for episode, steps in zip(episodes, placed)]


class EpisodeReader:
    """Makes episodes of a dataset's records, reading as little of each as it can. Threads may share it."""

    def __init__(self, source: Source, features: Sequence[RecordFeature], survey: Survey, where: str) -> None:
        self._tree = source.browser.tree
        self._survey = survey
        self._lost = {feature.name for feature in features if feature.kind == "other"}
        readable = [feature for feature in features if feature.kind != "other"]
        self._texts = [feature for feature in readable if feature.in_steps and feature.kind == "text"]
        self._per_episode = [feature for feature in readable if not feature.in_steps]
        arrays = [feature for feature in readable if feature.in_steps and feature.kind != "text"]
        survey.arrays = {feature.name for feature in arrays}
        check_wanted(source.wanted, survey.arrays, where)
        self._arrays = tuple(feature for feature in arrays if source.wants(feature.name))
        if not self._arrays:
            raise ShardError(f"{where}: features.json declares no steps of numbers, so this is not RLDS")
        # The shapes that were seen of each array that may vary, with None for an episode that lacks it.
        # What does vary is left out, unless the user asked for it: then the episodes that differ are refused.
        self._shapes: dict[str, set[Any]] = {}
        if not source.wanted:
            self._shapes = {feature.name: set() for feature in self._arrays if feature.may_vary}
        self._counters = [feature for feature in self._arrays if not feature.optional] or self._arrays
        texts = {feature.name: feature for feature in readable if _may_be_text(feature)}
        self._sentences = [texts[name] for name in sentence_names(texts, source.sentences)]
        self._declared: dict[str, Field] = {}

    def episode(self, file: BinaryIO, member: SourceFile, record: Span, where: str) -> SourceEpisode:
        with reading(where):
            example = Example(file, record)
            smallest = min(self._counters, key=lambda feature: example.size(feature.path))
            length, _ = smallest.values(example, where)
            name, sentence = self._sentence(example, where)
            texts = dict(self._other_texts(example, name, where))
            values = dict(self._values(example, name, where))
            fields = []
            if length:
                fields = list(self._fields(example, where))
        steps = RecordSteps(self._tree, Piece(member), record, length, self._arrays, where)
        return SourceEpisode(where, length, fields, steps, sentence, values, name, texts, [steps.piece])

    def finish(self) -> None:
        """Name what was left out, and drop the arrays that some episodes lack or whose shape changes."""
        varying = sorted(filter(self._varies, self._shapes))
        gaps = self._survey.gaps
        if self._lost:
            gaps.append(f"not carried over: {listed(sorted(self._lost))}")
        if varying:
            gaps.append(f"not carried over, being absent at times or of varying shape: {listed(varying)}")
            for episodes in self._survey.episodes.values():
                for place, episode in enumerate(episodes):
                    kept = [field for field in episode.fields if field.name not in varying]
                    episodes[place] = replace(episode, fields=kept)

    def _varies(self, name: str) -> bool:
        shapes = self._shapes.get(name, ())
        return len(shapes) > 1 or None in shapes

    def _fields(self, example: Example, where: str) -> Iterator[Field]:
        """Once an episode has borne out a declared shape, its field stands for all."""
        for feature in self._arrays:
            name = feature.name
            if name in self._shapes and not self._varies(name):
                self._shapes[name].update(_shapes_of(feature, example, where))
            if self._varies(name):
                continue
            field = self._declared.get(name) or fields_of({name: feature.sample(example, where)}, where)[0]
            if field.shape == feature.shape:
                self._declared[name] = field
            yield field

    def _sentence(self, example: Example, where: str) -> tuple[str, str | list[str]]:
        """The name of the sentence, and its text for the episode or for each step."""
        for feature in self._sentences:
            if not example.size(feature.path):
                continue
            texts = _all_values(feature, example, where)
            if feature.kind != "text":
                texts = as_sentences(np.array(texts))
            if feature.in_steps and len(set(texts)) > 1:
                return feature.name, texts
            if texts:
                return feature.name, texts[0]
        return "", ""

    def _other_texts(self, example: Example, sentence: str, where: str) -> Iterator[tuple[str, Runs]]:
        for feature in self._texts:
            if self._is_present(feature, example) and feature.name != sentence:
                yield feature.name, runs_of(_all_values(feature, example, where))

    def _values(self, example: Example, sentence: str, where: str) -> Iterator[tuple[str, Any]]:
        for feature in self._per_episode:
            if not self._is_present(feature, example) or (feature.name == sentence and not feature.shape):
                continue
            if feature.kind == "image" or example.size(feature.path) > _VALUE_BYTES:
                self._lost.add(feature.name)
                continue
            found = _all_values(feature, example, where)
            is_list = feature.kind == "text" and feature.shape
            yield feature.name, found[0] if len(found) == 1 and not is_list else found

    def _is_present(self, feature: RecordFeature, example: Example) -> bool:
        if feature.optional and not example.size(feature.path):
            self._survey.note(f"{feature.name} is optional, and some episodes lack it")
            return False
        return True


def _may_be_text(feature: RecordFeature) -> bool:
    """Some datasets spell their sentences as whole numbers."""
    return feature.kind == "text" or ("int" in feature.dtype and feature.kind != "image")


def _all_values(feature: RecordFeature, example: Example, where: str) -> list[Any]:
    count, read = feature.values(example, where)
    return [read(row) for row in range(count)]


def _shapes_of(feature: RecordFeature, example: Example, where: str) -> set[Any]:
    if not example.size(feature.path):
        return {None}
    count, read = feature.values(example, where)
    return {read(step).shape for step in range(count)} or {None}
