"""From what a caller hands `ShardWriter` to the frames, the sentence and the values that a split stores."""

import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from itertools import chain, islice
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from playshards.shard_tools.codecs.images import StoredImage, encode_image
from playshards.shard_tools.codecs.video_file import encode_video
from playshards.shard_tools.editing.new_episodes import (
    EPISODE,
    TASK,
    Numbering,
    default_note,
    default_of,
    main_set,
    renumbered,
    sentences_of,
)
from playshards.shard_tools.errors import ShardError
from playshards.shard_tools.fields import LOSSLESS, Field, Frame, StoredFrame, Value, check_frame
from playshards.shard_tools.format.annotations import DEFAULT_SET, Annotations
from playshards.shard_tools.format.split import Split
from playshards.shard_tools.sources.npz.npy_format import native
from playshards.shard_tools.writing.shard_file import clip_length

Steps = Iterable[Mapping[str, ArrayLike | bytes]] | Mapping[str, Any]

JPEG_QUALITY = 95  # of arrays for a camera that keeps its source's JPEG files


def frames_of(steps: Steps, short: Sequence[str]) -> Iterator[dict[str, Value]]:
    """A frame for each step. Of a dict of arrays, the `short` ones may lack the last step."""
    if isinstance(steps, Mapping):
        steps = _steps_of(steps, short)
    for number, step in enumerate(steps):
        if not isinstance(step, Mapping) or not all(isinstance(name, str) for name in step):
            raise ShardError(f"frame {number} of the episode must be a dict from names to arrays")
        yield {k: _value(value, f"frame {number} of the episode: field {k!r}") for k, value in step.items()}


def _steps_of(arrays: Mapping[str, Any], short: Sequence[str]) -> Iterator[dict[str, Any]]:
    try:
        lengths = {name: len(values) for name, values in arrays.items()}
    except TypeError:
        raise ShardError("an episode as one dict needs arrays with time as their first axis") from None
    count = max(lengths.values(), default=0)
    for name, length in lengths.items():
        if length < count and not (name in short and length == count - 1):
            raise ShardError(f"the episode's arrays differ in their number of steps: {lengths}")
    columns = {name: iter(values) for name, values in arrays.items()}
    for step in range(count):
        yield {name: next(column) for name, column in columns.items() if step < lengths[name]}


def _value(value: ArrayLike | bytes, where: str) -> Value:
    if isinstance(value, bytes):
        return StoredImage(value, where)
    if isinstance(value, StoredFrame):
        return value
    return native(np.asarray(value))


class EpisodeInput:
    """Fits one episode after another to a split. Like a `Recording`, it is out of date after an error."""

    def __init__(self, fields: Sequence[Field], split: Split | None, fps: float | None) -> None:
        self._fields = fields
        self._split = split
        self._numbering = Numbering(fields, split)
        self._fps = fps
        self._value_names: set[str] = set()
        self._defaults = {}
        self.set_name = DEFAULT_SET
        if split:
            self._fps = fps or split.meaning.fps
            self._value_names = set(split.episode_values)
            self._defaults = {name: default_of(split.manifest, name) for name in split.manifest.added_fields}
            self.set_name = main_set(split)

    def frames(self, frames: Iterator[dict[str, Value]], sentence: str) -> Iterator[Frame]:
        completed = self._checked(self._filled(frames, sentence))
        videos = [field.name for field in self._fields if field.codec == "video"]
        if videos:
            return self._with_video(completed, videos)
        return completed

    def annotation(self, sentence: str, embedding: ArrayLike | None) -> Annotations:
        """The sentence, over no frames yet. One that the set has already gets the same task and embedding."""
        task, known = self._sentences.get(sentence, ("", None))
        vectors = known if embedding is None else np.reshape(embedding, (1, 1, -1))
        found = Annotations.checked([(0, 0)], [sentence], [task], vectors, "the episode's sentence")
        _, usual = next(iter(self._sentences.values()), ("", found.embeddings))
        if usual.size != found.embeddings.size:
            raise ShardError(
                f"the set {self.set_name} has embeddings of {usual.size} values, but {sentence!r} has one of "
                f"{found.embeddings.size}. Pass a fitting embedding=."
            )
        vectors = found.embeddings.astype(usual.dtype).reshape(usual.shape)
        self._sentences[sentence] = task, vectors
        return Annotations(found.ranges, found.texts, found.tasks, vectors)

    def values(self, given: Mapping[str, Any], sentence: str) -> dict[str, Any]:
        """The episode's values, with those that LeRobot keeps for each. Call it after the last frame."""
        usual = {}
        if sentence and "tasks" in self._value_names:
            usual["tasks"] = [sentence]
        own = {}
        numbering = self._numbering
        if EPISODE in self._value_names and (EPISODE not in given or numbering.fields):
            if not numbering.fields:  # or else the frames have advanced it
                numbering.next[EPISODE] += 1
            own[EPISODE] = numbering.next[EPISODE] - 1
        self._value_names |= given.keys()
        return {**usual, **given, **own}

    @cached_property
    def _sentences(self) -> dict[str, tuple[str, np.ndarray]]:
        if not self._split or not (found := sentences_of(self._split)):
            return {}
        return dict(zip(found.texts, zip(found.tasks, found.embeddings[:, None])))

    def _filled(self, frames: Iterator[dict[str, Value]], sentence: str) -> Iterator[Frame]:
        """With the added fields and LeRobot's bookkeeping, which the dataset knows better than the caller."""
        first = next(frames)
        numbering = self._numbering
        fields = {f.name: f for f in self._fields}
        constants = {name: value for name, value in self._defaults.items() if name not in first}
        for name, value in constants.items():
            warnings.warn(default_note(name, value), stacklevel=2)
        given = {name: int(np.ravel(first[name])[0]) for name in numbering.rising if name in first}
        offsets = numbering.offsets(given)
        for name in offsets:
            warnings.warn(f"the episode's {name} is in use, so it gets the next free numbers", stacklevel=2)
        starts = {name: numbering.next[name] for name in numbering.rising if name not in first}
        if EPISODE in starts:
            constants[EPISODE] = starts.pop(EPISODE)
        if TASK in numbering.fields and TASK not in first:
            constants[TASK] = numbering.task(sentence)
        if numbering.fields:
            starts["frame_index"] = 0

        for step, frame in enumerate(chain([first], frames)):
            numbers = constants | {name: start + step for name, start in starts.items()}
            if numbering.fields and self._fps:
                numbers["timestamp"] = step / self._fps
            filled = {
                name: np.full(fields[name].shape, number, fields[name].dtype)
                for name, number in numbers.items()
                if name in fields
            }
            own_offsets = {name: offset for name, offset in offsets.items() if name in frame}
            yield filled | renumbered(frame, own_offsets, {})

    def _checked(self, frames: Iterator[Frame]) -> Iterator[Frame]:
        given = [field.as_given for field in self._fields]
        used = self._numbering.next
        lacking = ""
        for number, frame in enumerate(frames):
            if lacking:
                raise ShardError(f"frame {number - 1} of the episode lacks {lacking!r}, as only the last may")
            lacking = next((field.name for field in given if field.short and field.name not in frame), "")
            where = f"frame {number} of the episode"
            check_frame(frame, [field for field in given if field.name in frame or not field.short], where)
            used |= {n: max(used[n], np.asarray(frame[n]).item() + 1) for n in self._numbering.fields}
            yield {f.name: _as_kept(f, frame[f.name], where) for f in self._fields if f.name in frame}

    def _with_video(self, frames: Iterator[Frame], cameras: list[str]) -> Iterator[Frame]:
        """Arrays become video a clip at a time. They are copied, since a caller may fill them again."""
        copies: Iterator[dict[str, Value]] = (
            {k: v if isinstance(v, StoredImage) else np.array(v) for k, v in f.items()} for f in frames
        )
        while clip := list(islice(copies, clip_length([field.as_given for field in self._fields]))):
            for name in cameras:
                having = [frame for frame in clip if name in frame]
                arrays = (np.asarray(frame[name]) for frame in having)
                arrays = (a.reshape(a.shape[:2]) if a.dtype == np.uint16 else a for a in arrays)  # depth
                video = encode_video(arrays, self._fps or 30, lossless=False)
                for number, frame in enumerate(having):
                    frame[name] = video[number]
            yield from clip


def _as_kept(field: Field, value: Value, where: str) -> Value:
    """For a field that keeps a source's picture files, a file of that kind or an array to make a PNG of."""
    if field.codec in (LOSSLESS, "video") or field.lossy or getattr(value, "codec", None) == field.codec:
        return value
    if field.codec.startswith("png"):
        return np.asarray(value)
    bgr = field.codec.endswith("_bgr")
    channels = field.shape[2] if len(field.shape) == 3 else None
    return StoredImage(encode_image(np.asarray(value), JPEG_QUALITY, bgr), where, channels, bgr)
