"""Telling an HDF5 episode's steps from its other arrays.

Nothing in a file says which arrays have time as their first axis, and one episode's length may equal
another array's by chance. So each name is judged once, by all the episodes together.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any

from playshards.shard_tools import limits
from playshards.shard_tools.errors import ShardError
from playshards.shard_tools.fields import LOSSLESS, Field
from playshards.shard_tools.format.conventions import sentence_names
from playshards.shard_tools.format.field_roles import is_colour
from playshards.shard_tools.sources.array_stores.arrays import is_small, sentence_in, small_values
from playshards.shard_tools.sources.array_stores.hdf5_file import ACTIONS, Array, Group, GroupSteps, opened
from playshards.shard_tools.sources.episode_frames import KeptOpen
from playshards.shard_tools.sources.episode_list import SourceEpisode, Survey, as_sentences
from playshards.shard_tools.sources.frame_texts import runs_of
from playshards.shard_tools.sources.resets import BY_NUMBERS, cut_by, episode_starts
from playshards.shard_tools.sources.source import Source
from playshards.shard_tools.sources.tree import reading

_PICTURE_SIZES = "compress_len"  # ALOHA's, of shape (cameras, time). A picture knows where it ends


class EpisodeMaker:
    def __init__(self, groups: Sequence[Group], source: Source, survey: Survey) -> None:
        self._source = source
        self._survey = survey
        self._surplus = _surplus_rows(groups)
        self._is_alone = len(groups) == 1

    def episodes(self, group: Group, more_values: Mapping[str, Any], files: KeptOpen) -> list[SourceEpisode]:
        """One episode, or several if the group is a whole file that marks resets."""

        def read(name: str) -> Any:
            size = math.prod(group.arrays[name].shape) * 8
            limits.check_size(size, limits.METADATA_BYTES, f"{group.where}: {name}")
            with reading(f"{group.where}: {name}"):
                return files.get(opened, group.file)[group.arrays[name].path][()]

        if not group.steps:
            raise ShardError(f"{group.where} has no steps")
        in_time = {name: array for name, array in group.arrays.items() if name in self._surplus}
        length = group.steps + max(
            (self._surplus[name] for name in in_time if in_time[name].field), default=0
        )
        fields = list(self._fields(group, in_time, length))
        constants = {name: read(name) for name in self._constants(group)}
        own = {**more_values, **group.values, **small_values(constants, self._survey.not_carried)}
        named = (sentence_in(found, self._source.sentences) for found in (constants, group.shared_values))
        sentence, origin = group.sentence or next(filter(None, named), ("", ""))
        texts = self._texts(in_time, read)
        sentences: list[str] = []
        if candidates := sentence_names(texts, self._source.sentences):
            origin = candidates[0]
            sentences = texts[origin]
        texts = {name: rows for name, rows in texts.items() if name != origin and not in_time[name].field}

        starts = self._starts(group, read, fields)
        moved = {name: array.path for name, array in in_time.items() if group.is_numbered}
        columns = [
            name for name in constants if starts and group.arrays[name].shape[:1] == (len(starts) + 1,)
        ]
        return [
            SourceEpisode(
                f"{group.where}, from row {first}" if starts else group.where,
                end - first,
                fields,
                GroupSteps(group.file, group.path, moved, first, end - 1),
                sentences[first:end] or sentence,
                own | {name: constants[name][number] for name in columns},
                origin,
                {name: runs_of(rows[first:end]) for name, rows in texts.items()},
            )
            for number, (first, end) in enumerate(pairwise([0, *starts, length]))
        ]

    def _texts(self, in_time: Mapping[str, Array], read: Callable[[str], Any]) -> dict[str, list[str]]:
        """The arrays with a text for each step. Numbers are taken for text only under a sentence's name."""
        candidates = sentence_names(in_time, self._source.sentences)
        texts = {}
        for name, array in in_time.items():
            may_be_text = name in candidates or (not array.field and array.is_text)
            if may_be_text and len(array.shape) < 3 and (rows := as_sentences(read(name))):
                texts[name] = rows
            elif not array.field:
                self._survey.lost_arrays.add(name)
        return texts

    def _starts(self, group: Group, read: Callable[[str], Any], fields: Sequence[Field]) -> list[int]:
        """The rows after the first at which an episode begins."""
        if group.is_numbered:
            self._survey.cuts.add(BY_NUMBERS)
            return []
        if group.path:
            self._survey.cuts.add("one for each group")
            return []
        if self._source.npz_layout != "whole":
            shapes = {name: array.shape for name, array in group.arrays.items()}
            starts, markers = episode_starts(shapes, read, group.steps, group.where)
            if len(starts) and any(field.short for field in fields):
                raise ShardError(
                    f"{group.where} marks resets in {markers[0]}, but its arrays differ in length"
                )
            if len(starts):
                self._survey.cuts.add(cut_by(markers))
                return starts.tolist()
        self._survey.cuts.add("one for each file")
        return []

    def _fields(self, group: Group, in_time: Mapping[str, Array], length: int) -> Iterator[Field]:
        for name, (shape, field, unwritten, *_) in in_time.items():
            if field and self._source.wants(name):
                if isinstance(field, ShardError):
                    raise field
                if shape[0] != group.steps + self._surplus[name] or shape[0] < length - 1:
                    raise _unequal(group, name)
                is_vital = name in ACTIONS or len(field.shape) > 1 or len(in_time) == 1
                if unwritten and (is_vital or all(array.unwritten for array in in_time.values())):
                    raise ShardError(f"{group.where}: {name} was not written to its end; was it cut off?")
                if unwritten:
                    self._survey.note(f"{name} has rows that were never written, and hold its fill value")
                if field.codec != LOSSLESS and is_colour(field) and not field.codec.endswith("_bgr"):
                    self._survey.note(
                        f"{name} was read as RGB; if its recorder handed RGB arrays to OpenCV, as most of "
                        f"RoboMIND's do, --channels {name}=bgr is right"
                    )
            if isinstance(field, Field):
                yield replace(field, short=shape[0] < length)

    def _constants(self, group: Group) -> Iterator[str]:
        """The arrays to keep as values of the episode."""
        for name, (shape, field, *_) in group.arrays.items():
            if name in self._surplus:
                continue
            is_picture = len(shape) == 3 and shape[2] in (1, 3, 4) and min(shape[:2]) >= 16
            is_series = len(shape) > 1 and (shape[0] > 16 or (len(shape) > 3 and shape[0] > 1))
            holds_files = isinstance(field, Field) and field.codec != LOSSLESS
            is_series = (is_series and not is_picture) or holds_files
            if is_series and self._is_alone and self._source.wants(name):  # another rate, or cut short
                raise _unequal(group, name)
            if name == _PICTURE_SIZES or not all(shape):
                self._survey.not_carried.add(name)
            elif is_series or not is_small(shape):
                self._survey.lost_arrays.add(name)
            else:
                if shape[:1] > (1,):
                    self._survey.note(f"{name} has no row for each step, and is a value of its episode")
                yield name


def _surplus_rows(groups: Sequence[Group]) -> dict[str, int]:
    """For each array in time: how many rows it has beyond the steps. Observations often have one."""
    seen = defaultdict(list)
    for group in groups:
        for name, array in group.arrays.items():
            if group.steps and name != _PICTURE_SIZES:
                seen[name].append((array.shape, group.steps))
    surplus = {}
    for name, cases in seen.items():
        differences = ((shape[0] - steps, shape[0]) for shape, steps in cases if shape and all(shape))
        near = Counter(difference for difference, rows in differences if abs(difference) <= (rows > 1))
        usual = max(near, key=lambda difference: (near[difference], difference == 0), default=0)
        never_changes = len({shape for shape, _ in cases}) == 1
        is_tiny = never_changes and math.prod(cases[0][0]) <= 16  # as a pose is; a tie goes against time
        votes = near[usual] if never_changes else near.total()
        if 2 * votes >= len(cases) + is_tiny:
            surplus[name] = usual
    return surplus


def _unequal(group: Group, name: str) -> ShardError:
    return ShardError(
        f"{group.where}: {name} has {group.arrays[name].shape[0]:,} rows, but {group.counted_from} has "
        f"{group.steps:,}. If that is as it should be, leave one of them out with --fields"
    )
