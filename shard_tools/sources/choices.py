"""Applying what the user chose to a source of any format, and recording it for the manifest."""

import copy
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from playshards.shard_tools.codecs.images import StoredImage, height_axis, swapped
from playshards.shard_tools.errors import ShardError, listed
from playshards.shard_tools.fields import LOSSLESS, Field, Frame, Value
from playshards.shard_tools.format.annotations import DEFAULT_SET
from playshards.shard_tools.format.conventions import ACTION_NAMES
from playshards.shard_tools.format.field_roles import is_colour
from playshards.shard_tools.format.manifest import Manifest
from playshards.shard_tools.sources.episode_list import annotations_of
from playshards.shard_tools.sources.frame_texts import LANGUAGE_COLUMNS
from playshards.shard_tools.sources.source import (
    Numbering,
    SourceFrames,
    SourceSplit,
    check_chosen,
    not_chosen,
)

ROLES = ("cameras", "state", "action")


def remembered(manifest: Manifest | None, *, same_source: bool = False) -> dict[str, Any]:
    """The choices of a dataset that hold for a later command. Some hold only for the source they were for."""
    if not manifest:
        return {}
    kept = [*ROLES, "sentences", "channels"]
    if same_source:
        kept += ["npz_layout", "episodes", "resized"]
    return {name: value for name, value in manifest.choices.items() if name in kept}


def checked(choices: Mapping[str, Any]) -> dict[str, Any]:
    """The choices that were made, as JSON values."""
    made = {name: value for name, value in choices.items() if value is not None}
    for role in made.keys() & {*ROLES, "resized"}:
        if isinstance(made[role], str):
            made[role] = [made[role]]
        made[role] = list(made[role])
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
    if orders:
        made["channels"] = {name: orders[name].lower() for name in sorted(orders)}
    return made


def with_choices(split: SourceSplit, choices: Mapping[str, Any]) -> SourceSplit:
    fields = {field.name: field for field in split.frames.fields}
    _check_named_fields(choices, fields)
    if "sentences" in choices:
        split = _with_sentences(split, choices["sentences"])
    if "episodes" in choices and "episodes" not in split.choices:  # else the format has read only those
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
    return replace(split, choices={**split.choices, **choices, "found": found})


def _check_named_fields(choices: Mapping[str, Any], fields: Mapping[str, Field]) -> None:
    for flag in (*ROLES, "channels"):
        for name in choices.get(flag, ()):
            if name not in fields:
                raise ShardError(f"--{flag} names {name!r}, but the fields to convert are {listed(fields)}")
            if flag == "cameras" and len(fields[name].shape) not in (2, 3):
                raise ShardError(f"--cameras names {fields[name]}, which is not a picture")
            if flag == "channels" and not is_colour(fields[name]):
                raise ShardError(f"--channels names {fields[name]}, which is not a picture in colour")


def _with_sentences(split: SourceSplit, name: str) -> SourceSplit:
    """A format looks for the name among its texts. It may also be a set, or a value of the episodes."""
    if not name:
        lost = [f"only the source holds the sentences of {name}" for name in split.annotations]
        return replace(split, annotations={}, sentences_from="", gaps=split.gaps + lost)
    if name == split.sentences_from:
        return split
    values = split.episode_values
    sets = [key for key in split.annotations if key not in LANGUAGE_COLUMNS]
    texts = [key for key in values if any(isinstance(value, str) for value in values[key])]
    if name in sets:
        found = {DEFAULT_SET: split.annotations[name]}
    elif name in texts:
        sentences = [value if isinstance(value, str) else "" for value in values[name]]
        found = annotations_of(sentences, split.episodes, split.where)
    else:
        known = listed(dict.fromkeys([*sets, *texts]))
        raise ShardError(f"--sentences names {name!r}, but {split.where} has no such text. It has: {known}")
    return replace(split, annotations=split.annotations | found, sentences_from=name)


def _with_episodes(split: SourceSplit, numbers: list[int]) -> SourceSplit:
    """Frames keep their ids, so that sentences, scenes and a later `verify` need no map between the two."""
    numbering = split.numbering or Numbering(list(range(len(split.episodes))), {})
    if split.bad_files and not split.numbering:
        numbering = Numbering([], {}, split.bad_files[0])
    if numbering.doubt and numbers[-1] >= len(numbering.rows):
        raise ShardError(
            f"{numbering.doubt}\nSo --episodes cannot tell which episode has the number {numbers[-1]}. "
            "Convert with --skip-bad-frames alone, and then choose from those shards."
        )
    check_chosen(numbers, len(numbering.rows), split.where)
    faults = list(dict.fromkeys(numbering.faults[number] for number in numbers if number in numbering.faults))
    rows = [numbering.rows[number] for number in numbers if number not in numbering.faults]
    if not rows:
        raise ShardError(
            "\n".join([f"none of the chosen episodes of {split.where} can be read", *faults[:20]])
        )
    others = max(len(numbering.rows) - len(numbers), len(split.episodes) - len(rows))
    return replace(split.only(rows), bad_files=faults, gaps=split.gaps + not_chosen(others))


@dataclass(frozen=True)
class SwappedFrames:
    """A source with red and blue swapped in some cameras. JPEG and PNG files stay as they are."""

    source: SourceFrames
    names: list[str]

    @property
    def fields(self) -> list[Field]:
        fields = {field.name: field for field in self.source.fields}
        for name in self.names:
            fields[name] = replace(fields[name], codec=_swapped_codec(fields[name].codec))
        return list(fields.values())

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
    if codec.endswith("_bgr"):
        return codec.removesuffix("_bgr")
    return f"{codec}_bgr"


def _swapped(value: Value) -> Value:
    if isinstance(value, StoredImage):
        value = copy.copy(value)
        value.bgr = not value.bgr
        value.codec = _swapped_codec(value.codec)
        return value
    return swapped(np.asarray(value), 0 if height_axis(value.shape) else 2)
