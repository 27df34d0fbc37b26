"""HDF5 as a source: robomimic, LIBERO, Isaac Lab, ALOHA and home-made files."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, suppress
from pathlib import PurePosixPath
from posixpath import basename
from typing import Any

import numpy as np

from playshards.shard_tools import limits
from playshards.shard_tools.errors import ShardError
from playshards.shard_tools.format.conventions import SPLIT_NAMES, is_action, split_in
from playshards.shard_tools.sources.archives import SourceFile
from playshards.shard_tools.sources.array_stores import hdf5_file
from playshards.shard_tools.sources.array_stores.arrays import is_small, rate_in, robot_in, small_values
from playshards.shard_tools.sources.array_stores.hdf5_episodes import EpisodeMaker
from playshards.shard_tools.sources.array_stores.hdf5_file import Group, Hdf5File, opened
from playshards.shard_tools.sources.browser import needed_file
from playshards.shard_tools.sources.episode_frames import KeptOpen
from playshards.shard_tools.sources.episode_list import Fault, Survey, kept_apart, plain
from playshards.shard_tools.sources.source import Source, SourceSplit
from playshards.shard_tools.sources.tree import reading

_SIGNATURE = b"\x89HDF\r\n\x1a\n"
_SUFFIXES = (".h5", ".hdf5", ".hdf")  # files so named count whatever they hold, so that none is passed over
_MOST_MISSES = 3  # after this many files of a suffix that are not HDF5, its other files are not opened
_MASKS = "mask/"
_NAMES_ATTRIBUTES = ("names", "joint_names", "columns")

Masks = dict[str, set[str]]  # the names of the episodes' groups, by mask


def find_splits(source: Source) -> list[SourceSplit]:
    files = _files(source)
    if not files:
        return []
    hdf5_file.h5py()
    survey = Survey()
    groups: list[Group] = []
    masks: dict[Hdf5File, Masks] = {}
    unreadable: dict[Hdf5File, str] = {}
    for file in files:
        try:
            with opened(file) as root, reading(file.where):
                paths, outside = hdf5_file.episode_groups(root, file.where)
                masks[file] = _masks(file, paths, outside, survey)
                groups += _surveyed(source, file, root, paths, outside, survey)
        except ShardError as error:
            unreadable[file] = str(error)

    strays = _strays(groups)
    files = [file for file in files if file not in strays]
    groups = [group for group in groups if group.file not in strays]
    survey.metadata = _metadata(groups)
    maker = EpisodeMaker(groups, source, survey)
    spoilt: list[tuple[str, Group, str]] = []
    with closing(KeptOpen()) as open_files:
        for group in groups:
            within = {name: basename(group.path) in demos for name, demos in masks[group.file].items()}
            more = {name: value for name, value in group.shared_values.items() if name not in survey.metadata}
            more |= {_MASKS + name: is_in for name, is_in in within.items() if name not in SPLIT_NAMES}
            splits = [name for name in within if within[name] and name in SPLIT_NAMES]
            for split in splits or [_split_by_path(group, is_only_file=len(files) == 1)]:
                try:
                    survey.episodes[split] += maker.episodes(group, more, open_files)
                except ShardError as error:
                    spoilt.append((split, group, str(error)))
            open_files.close_unused()

    # A bad file counts as one episode if every other file is one.
    wheres = {episode.where for episodes in survey.episodes.values() for episode in episodes}
    in_a_file = 1 if wheres <= {file.where for file in files} else None
    for file, message in unreadable.items():
        survey.faults[split_in(file.member.name)].append(Fault(message, file.where, in_a_file))
    for split, group, message in spoilt:
        count = 1 if group.path or group.is_numbered else in_a_file
        survey.faults[split].append(Fault(message, group.where, count))
    survey.not_carried.update(source.browser.leftovers({file.member.name for file in files}))
    return survey.splits(source)


def _split_by_path(group: Group, is_only_file: bool) -> str:
    home = group.file.member.name
    if is_only_file:  # a lone test.hdf5 is no test split
        home = home.rpartition("/")[0]
    return split_in(f"{home}/{group.path}")


def _files(source: Source) -> list[Hdf5File]:
    browser = source.browser
    misses: Counter[str] = Counter()

    def is_hdf5(file: SourceFile) -> bool:
        suffix = PurePosixPath(file.name).suffix.lower()
        if suffix in _SUFFIXES:
            return True
        if misses[suffix] < _MOST_MISSES and not browser.tree.zipped:  # there a look would mean unpacking it
            with suppress(ShardError):
                head = browser.tree.head(file)
                if any(head.startswith(_SIGNATURE, offset) for offset in (0, 512, 1024, 2048)):
                    return True
        misses[suffix] += 1
        return False

    def find(folder: str) -> list[str]:
        return [file.name for file in sorted(browser[folder].files.values()) if is_hdf5(file)]

    return [Hdf5File(browser.tree, needed_file(browser, name)) for name in browser.search(find)]


def _strays(groups: Sequence[Group]) -> set[Hdf5File]:
    """Files such as statistics, which share neither a table nor a numbered name with the episodes."""

    def signs(group: Group) -> set[str]:
        series = re.sub(r"\d+", "0", group.file.member.name)
        return {series, *(name for name, array in group.arrays.items() if len(array.shape) > 1)}

    acting = (group for group in groups if is_action(name := group.counted_from) and name in signs(group))
    usual = {sign for group in acting for sign in signs(group)}
    return {group.file for group in groups if usual and not group.path and not signs(group) & usual}


def _masks(file: Hdf5File, paths: list[str], outside: dict[str, Any], survey: Survey) -> Masks:
    """robomimic's lists of episodes, which are taken out of `outside`."""
    lists = {}
    for name in [name for name in outside if name.startswith(_MASKS) and outside[name].dtype.kind in "SO"]:
        limits.check_count(outside[name].size, limits.EPISODES, f"episodes in {name}", file.where)
        demos = plain(np.ravel(outside.pop(name)[()]))
        lists[name.removeprefix(_MASKS)] = list(map(str, demos))
    splits = {name: demos for name, demos in lists.items() if name in SPLIT_NAMES}
    present = set(map(basename, paths))
    for name, demos in splits.items():
        for demo in sorted(set(demos) - present):
            survey.faults[name].append(Fault(f"{file.where} lacks {demo}, which {_MASKS}{name} lists"))
    return {name: set(demos) for name, demos in (lists | kept_apart(splits, survey)).items()}


def _surveyed(
    source: Source, file: Hdf5File, root: Any, paths: list[str], outside: Mapping[str, Any], survey: Survey
) -> Iterator[Group]:
    small = {name: array[()] for name, array in outside.items() if array.size and is_small(array.shape)}
    survey.lost_arrays.update(outside.keys() - small.keys())
    shared: dict[str, dict[str, Any]] = {}
    for path in paths:
        if (home := path.rpartition("/")[0]) not in shared:
            found = dict(small)
            for parent in reversed(PurePosixPath(path).parents):
                found |= hdf5_file.attributes(root[str(parent)])
            shared[home] = small_values(found, survey.not_carried)
        try:
            yield from hdf5_file.groups_in(source, file, root, path, shared[home], survey.not_carried)
        except ShardError as error:
            fault = Fault(str(error), file.place(path), 1 if path else None)
            survey.faults[split_in(f"{file.member.name}/{path}")].append(fault)


def _metadata(groups: Sequence[Group]) -> dict[str, Any]:
    """What all episodes have in common above their own groups, the frame rate, and the names of columns."""
    if not groups:
        return {}
    first = groups[0]
    shared = {id(group.shared_values): group.shared_values for group in groups}.values()  # each once
    own = {name: value for name, value in first.shared_values.items() if name not in ("fps", "names")}
    metadata = {name: own[name] for name in own if all(other.get(name) == own[name] for other in shared)}
    rates = {rate_in(group.values) for group in groups} - {None} or set(map(rate_in, shared))
    if len(rates) == 1 and None not in rates:
        metadata["fps"] = rates.pop()
    if len(robots := set(map(robot_in, shared))) == 1 and all(robots):
        metadata["robot_type"] = robots.pop()
    named = ((name, first.values.get(f"{name}/{key}")) for name in first.arrays for key in _NAMES_ATTRIBUTES)
    if names := {name: columns for name, columns in named if isinstance(columns, list)}:
        metadata["names"] = names
    return metadata
