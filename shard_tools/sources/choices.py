"""Applying what the user chose to a source of any format, and recording it for the manifest."""

import copy
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from playshards.shard_tools import ranges
from playshards.shard_tools.codecs.images import StoredImage, height_axis, swapped
from playshards.shard_tools.errors import ShardError, counted, listed
from playshards.shard_tools.fields import LOSSLESS, Field, Frame, Value
from playshards.shard_tools.format.annotations import DEFAULT_SET, AnnotationSet
from playshards.shard_tools.format.conventions import ACTION_NAMES, EDITION
from playshards.shard_tools.format.field_roles import is_colour
from playshards.shard_tools.format.manifest import Manifest
from playshards.shard_tools.sources.episode_list import annotations_of
from playshards.shard_tools.sources.source import SourceFrames, SourceSplit

ROLES = ("cameras", "state", "action")


def remembered(manifest: Manifest | None, *, same_source: bool = False) -> dict[str, Any]:
    """The choices of a dataset that hold for a later command. Some hold only for the source they were for."""
    kept = ("edition", *ROLES, "sentences", "channels", *("npz_layout", "episodes", "resized") * same_source)
    choices = {"edition": 1, **manifest.choices} if manifest else {}
    return {name: value for name, value in choices.items() if name in kept}


def checked(choices: Mapping[str, Any]) -> dict[str, Any]:
    """The choices that were made, as JSON values."""
    made = {name: value for name, value in choices.items() if value is not None}
    for role in made.keys() & {*ROLES, "resized"}:
        made[role] = [made[role]] if isinstance(made[role], str) else list(made[role])
    if len(set(made.get("action", ())) & set(ACTION_NAMES)) > 1:
        raise ValueError(f"action={made['action']} must be one action, whole or in parts")
    if not isinstance(made.get("sentences", ""), str):
        raise ValueError(f"sentences={made['sentences']!r} must be one name, or '' for no sentences")
    orders = made.pop("channels", {})
    if not isinstance(orders, Mapping) or {str(order).lower() for order in orders.values()} - {"rgb", "bgr"}:
        raise ValueError(f"channels={orders!r} must give 'rgb' or 'bgr' for each camera that it names")
    if "episodes" in made:
        numbers = np.array(list(made["episodes"]))
        if numbers.dtype.kind not in "iu" or numbers.min() < 0:
            raise ValueError(f"episodes={made['episodes']!r} must be one or more whole numbers from 0")
        made["episodes"] = np.unique(numbers).tolist()
    if not made.get("resized"):
        made.pop("resized", None)
    return made | ({"channels": {name: orders[name].lower() for name in sorted(orders)}} if orders else {})


def with_choices(split: SourceSplit, choices: Mapping[str, Any]) -> SourceSplit:
    fields = {field.name: field for field in split.frames.fields}
    for flag in (*ROLES, "channels"):
        for name in choices.get(flag, ()):
            if name not in fields:
                raise ShardError(f"--{flag} names {name!r}, but the fields to convert are {listed(fields)}")
            if flag == "cameras" and len(fields[name].shape) not in (2, 3):
                raise ShardError(f"--cameras names {fields[name]}, which is not a picture")
            if flag == "channels" and not is_colour(fields[name]):
                raise ShardError(f"--channels names {fields[name]}, which is not a picture in colour")
    if "sentences" in choices:
        split = _with_sentences(split, choices["sentences"])
    if "episodes" in choices:
        split = _with_episodes(split, choices["episodes"])
    orders = {name: "bgr" for name, field in fields.items() if field.codec.endswith("_bgr")}
    orders |= dict.fromkeys(split.choices.get("found", {}).get("bgr", ()), "bgr")
    given = choices.get("channels", {})
    if changed := [name for name, order in given.items() if order != orders.get(name, "rgb")]:
        decoded = [name for name in changed if fields[name].codec == "video"]
        notes = [f"{name} is stored decoded, since its video has the other order" for name in decoded]
        split = replace(split, frames=SwappedFrames(split.frames, changed), notes=split.notes + notes)
    bgr = sorted(name for name, order in (orders | given).items() if order == "bgr" and name in fields)
    found = {"episodes": split.cut, "sentences": split.sentences_from, "bgr": bgr}
    found = {name: value for name, value in found.items() if value}
    return replace(split, choices={"edition": EDITION, **split.choices, **choices, "found": found})


def _with_sentences(split: SourceSplit, name: str) -> SourceSplit:
    """A format looks for the name among its texts. It may also be a set, or a value of the episodes."""
    if not name:
        lost = [f"only the source holds the sentences of {name}" for name in split.annotations]
        return replace(split, annotations={}, sentences_from="", gaps=split.gaps + lost)
    if name == split.sentences_from:
        return split
    values = split.episode_values
    texts = [key for key in values if any(isinstance(value, str) for value in values[key])]
    if name in split.annotations:
        found = {DEFAULT_SET: split.annotations[name]}
    elif name in texts:
        sentences = [value if isinstance(value, str) else "" for value in values[name]]
        found = annotations_of(sentences, split.episodes, split.where)
    else:
        known = listed([*split.annotations, *texts])
        raise ShardError(f"--sentences names {name!r}, but {split.where} has no such text. It has: {known}")
    return replace(split, annotations=split.annotations | found, sentences_from=name)


def _with_episodes(split: SourceSplit, numbers: list[int]) -> SourceSplit:
    """Frames keep their ids, so that sentences, scenes and a later `verify` need no map between the two."""
    if split.bad_files:
        raise ShardError(
            f"{split.bad_files[0]}\nSo --episodes cannot tell which episode has which number. Convert with "
            "--skip-bad-frames alone, and then choose from those shards."
        )
    if numbers[-1] >= (count := len(split.episodes)):
        raise ShardError(f"{split.where} has no episode {numbers[-1]}: its episodes are 0 to {count - 1}")
    episodes, sets = split.episodes[numbers], dict(split.annotations)
    for name, found in split.annotations.items():
        if found.sentences:
            inside = ranges.covered(found.sentences.ranges, episodes)
            sets[name] = AnnotationSet(found.sentences.select(inside), found.goals)
    values = {key: [column[row] for row in numbers] for key, column in split.episode_values.items()}
    others = count - len(numbers)
    gaps = split.gaps + [f"only the source holds the {counted(others, 'episode')} not chosen"] * (others > 0)
    split = split.needing(ranges.union(episodes))
    return replace(split, episodes=episodes, annotations=sets, episode_values=values, gaps=gaps)


@dataclass(frozen=True)
class SwappedFrames:
    """A source with red and blue swapped in some cameras. JPEG and PNG files stay as they are."""

    source: SourceFrames
    names: list[str]

    @property
    def fields(self) -> list[Field]:
        fields = self.source.fields
        return [replace(f, codec=_swapped_codec(f.codec)) if f.name in self.names else f for f in fields]

    def part(self, clips: np.ndarray) -> "SwappedFrames":
        return SwappedFrames(self.source.part(clips), self.names)

    def frames(self) -> Iterator[tuple[int, Frame | ShardError]]:
        for frame_id, frame in self.source.frames():
            if not isinstance(frame, ShardError):
                frame = {**frame, **{name: _swapped(frame[name]) for name in frame.keys() & self.names}}
            yield frame_id, frame

    def stamp(self) -> int:
        return self.source.stamp() + sum(",".join(self.names).encode())


def _swapped_codec(codec: str) -> str:
    if codec in (LOSSLESS, "video"):
        return LOSSLESS
    return codec.removesuffix("_bgr") if codec.endswith("_bgr") else f"{codec}_bgr"


def _swapped(value: Value) -> Value:
    if isinstance(value, StoredImage):
        value = copy.copy(value)
        value.bgr, value.codec = not value.bgr, _swapped_codec(value.codec)
        return value
    return swapped(np.asarray(value), 0 if height_axis(value.shape) else 2)
