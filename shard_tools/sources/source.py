"""What a format is given, and what it tells a conversion."""

import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple, Protocol

import numpy as np

from playshards.shard_tools import ranges
from playshards.shard_tools.errors import ShardError, counted, listed
from playshards.shard_tools.fields import Field, Frame
from playshards.shard_tools.format.annotations import AnnotationSet
from playshards.shard_tools.format.exclusion_table import Exclusion
from playshards.shard_tools.sources.browser import Browser
from playshards.shard_tools.storage.locations import Location

# How to read npz files of episodes: by what they mark, each as one episode, or as (episodes, time, ...).
NPZ_LAYOUTS = ("auto", "whole", "stacked")
_TEMPLATE = re.compile(r"(?:[^{}]|\{\w+(?::0?\d{0,2}d?)?\}){1,1000}")


@dataclass(frozen=True)
class Source:
    """A dataset of a format not yet known, and what the user asked of it."""

    location: Location
    wanted: Sequence[str] | None = None  # the fields to read; by default all
    npz_layout: str = "auto"
    sentences: str | None = None  # the name of their text; by default the conventions choose
    resized: Collection[str] = ()  # the cameras that are to be resized, so their sizes may differ
    episodes: Sequence[int] | None = None  # sorted; a format may save itself the reading of the others
    storage_options: Mapping[str, Any] | None = None  # for fsspec, if the location is a URL

    @cached_property
    def browser(self) -> Browser:
        """The source's files. All formats share it, so a folder is listed once."""
        return Browser(self.location, self.storage_options)

    def wants(self, field: str) -> bool:
        return not self.wanted or field in self.wanted


class SourceFrames(Protocol):
    """The frames of a split. It is pickled for workers, so it holds no open file."""

    @property
    def fields(self) -> list[Field]: ...

    def part(self, clips: np.ndarray) -> "SourceFrames":
        """A source that knows only the frames of these sorted ranges: small enough to send to a worker."""

    def frames(self) -> Iterator[tuple[int, Frame | ShardError]]:
        """Each frame of a part in order of id, or what is wrong with it.

        A picture that the source holds compressed comes as it is stored, and is decoded by whoever needs it.
        """

    def stamp(self) -> int:
        """Changes when one of the part's files does."""


class Numbering(NamedTuple):
    """The numbers that a split's episodes would have if none were spoilt."""

    rows: list[int]  # for each number, its row among the episodes, or -1
    faults: dict[int, str]  # what is wrong with each of the latter
    doubt: str = ""  # a fault that stands for an unknown count of episodes, at which the numbers end


@dataclass(frozen=True)
class SourceSplit:
    """One split of a source: all that is known without reading its frames."""

    name: str
    subfolder: str  # where it goes under the destination; empty for the destination itself
    where: str
    episodes: np.ndarray  # rows of (first, last) frame ids
    frames: SourceFrames
    missing: np.ndarray = field(default_factory=lambda: ranges.as_ranges([]))  # frames that have no file
    missing_names: list[str] = field(default_factory=list)  # the files of each row of `missing`
    bad_files: list[str] = field(default_factory=list)  # episodes that cannot be converted, with the cause
    numbering: Numbering | None = None  # if there are such episodes, and the format knows their places
    scenes: dict[str, list[int]] = field(default_factory=dict)
    annotations: dict[str, AnnotationSet] = field(default_factory=dict)
    annotation_files: Mapping[str, str] = field(default_factory=dict)  # by set, where one file holds it
    side_files: dict[str, bytes] = field(default_factory=dict)
    episode_values: dict[str, list[Any]] = field(default_factory=dict)  # JSON values, one for each episode
    metadata: dict[str, Any] = field(default_factory=dict)  # JSON values: "fps", "names" by field, others
    meaning: dict[str, Any] = field(default_factory=dict)  # what the format says, in the manifest's words
    exclusions: list[Exclusion] = field(default_factory=list)
    other_fields: list[str] = field(default_factory=list)  # the fields that were not asked for
    notes: list[str] = field(default_factory=list)  # for the summary: remarks, and side files left behind
    gaps: list[str] = field(default_factory=list)  # as notes, about data that is not converted
    cut: str = ""  # how the episodes were told apart, such as "one for each file"
    sentences_from: str = ""  # the name of their text in the source
    choices: dict[str, Any] = field(default_factory=dict)  # the manifest's
    language_only: bool = False  # it holds only its annotated frames

    def needing(self, frames: np.ndarray) -> "SourceSplit":
        """The split, with only these sorted, disjoint ranges counted as missing where they have no file."""
        needed = [len(ranges.intersect(row[None], frames)) > 0 for row in self.missing]
        names = [name for name, is_needed in zip(self.missing_names, needed) if is_needed]
        return replace(self, missing=ranges.intersect(self.missing, frames), missing_names=names)

    def only(self, rows: Sequence[int]) -> "SourceSplit":
        """The split with only these of its episodes. Their frames keep their ids."""
        episodes = self.episodes[list(rows)]
        sets = dict(self.annotations)
        for name, found in self.annotations.items():
            if found.sentences:
                inside = ranges.covered(found.sentences.ranges, episodes)
                sets[name] = AnnotationSet(found.sentences.select(inside), found.goals)
        values = {name: [column[row] for row in rows] for name, column in self.episode_values.items()}
        split = self.needing(ranges.union(episodes))
        return replace(split, episodes=episodes, numbering=None, annotations=sets, episode_values=values)

    def annotation_file(self, name: str) -> str:
        return self.annotation_files.get(name, self.where)


def check_wanted(wanted: Collection[str] | None, present: Collection[str], where: str) -> None:
    if unknown := [repr(name) for name in wanted or () if name not in present]:
        raise ShardError(f"{where} has no field {listed(unknown)}. It has: {listed(sorted(present))}")


def check_chosen(numbers: Sequence[int], count: int, where: str) -> None:
    if numbers[-1] >= count:
        raise ShardError(f"{where} has no episode {numbers[-1]}: its episodes are 0 to {count - 1}")


def not_chosen(count: int) -> list[str]:
    """The gap that a choice of episodes leaves, if any."""
    if not count:
        return []
    return [f"only the source holds the {counted(count, 'episode')} not chosen"]


def file_name(template: str, **values: object) -> str:
    """Fill in a description's template, in which a value may be padded to under 100 places, and no more."""
    if not _TEMPLATE.fullmatch(template):
        raise ValueError(f"{template[:200]!r} is not a template for file names")
    return template.format(**values)
