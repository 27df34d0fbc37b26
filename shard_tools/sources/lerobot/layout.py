"""A LeRobot dataset's splits: the episodes that it lists, matched with the files that it has."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from playshards.shard_tools import limits, ranges
from playshards.shard_tools.errors import ShardError, listed
from playshards.shard_tools.fields import Field
from playshards.shard_tools.format.manifest import check_name
from playshards.shard_tools.sources.browser import Browser
from playshards.shard_tools.sources.dataset_folder import (
    dataset_folders,
    files_below,
    find_file,
    needed_file,
    only_folder,
)
from playshards.shard_tools.sources.episode_list import Episode, split_of
from playshards.shard_tools.sources.lerobot.data_file import EpisodeRows, survey
from playshards.shard_tools.sources.lerobot.description import INFO, ListedEpisode, read_description
from playshards.shard_tools.sources.lerobot.steps import LeRobotSteps, open_video
from playshards.shard_tools.sources.source import Source, SourceSplit, check_wanted
from playshards.shard_tools.sources.zip_format import Member

_PROBED_VIDEOS = 3  # of each camera, so that one odd file does not decide its size


def recognises(source: Source) -> bool:
    return bool(dataset_folders(source, _is_dataset))


def find_splits(source: Source) -> list[SourceSplit]:
    root = only_folder(source, dataset_folders(source, _is_dataset))
    return _Dataset(source.browser, root, source.wanted).splits()


def _is_dataset(browser: Browser, folder: str) -> bool:
    """A partial download may lack the description, and is then told so."""
    first_files = ("data/chunk-000/episode_000000.parquet", "data/chunk-000/file-000.parquet")
    if any(find_file(browser, folder + name) for name in first_files):
        return True
    if not (info := find_file(browser, folder + INFO)):
        return False
    with browser.tree.open(info) as file:
        return b'"codebase_version"' in file.read(limits.MIB)


class _Dataset:
    def __init__(self, browser: Browser, root: str, wanted: Sequence[str] | None) -> None:
        self._browser, self._tree, self._root, self._wanted = browser, browser.tree, root, wanted
        self._where = self._tree.where(root)
        self._description = read_description(browser, root)
        self._lost_cameras: dict[str, str] = {}  # with the cause
        self._cameras = self._find_cameras()
        self._faults: dict[str, ShardError] = {}  # by data file
        self._rows: dict[int | str, list[EpisodeRows]] = defaultdict(list)  # by episode, or by its own file
        self._survey_data_files()
        self._present = {name for found in self._rows.values() for rows in found for name in rows.columns}
        self._present |= set(self._description.cameras)
        if self._rows:
            check_wanted(wanted, self._present, self._where)

    def splits(self) -> list[SourceSplit]:
        episodes, bad = self._episodes_by_split()
        if not episodes:
            faults = [fault for messages in bad.values() for fault in messages]
            raise ShardError("\n".join([f"{self._where} has no episode that can be read", *faults[:20]]))
        homeless = [fault for name in sorted(bad.keys() - episodes.keys()) for fault in bad[name]]
        bad[next(iter(episodes))] += homeless + self._unlisted_episodes()
        others = sorted(self._present - {*self._wanted, *self._lost_cameras}) if self._wanted else []
        splits = (
            split_of(
                found,
                name=name or (self._tree.path / self._root).name,
                subfolder=name and check_name(name, self._tree.where(self._root + INFO)),
                where=self._where,
                wanted=self._wanted,
                in_order=True,
                bad_episodes=bad[name],
                not_carried=self._unread_files(),
                metadata=self._description.metadata,
            )
            for name, found in episodes.items()
        )
        return [replace(split, other_fields=others, gaps=self._gaps()) for split in splits]

    def _episodes_by_split(self) -> tuple[dict[str, list[Episode]], dict[str, list[str]]]:
        """The episodes that can be converted, and what is wrong with the others."""
        episodes: dict[str, list[Episode]] = defaultdict(list)
        bad: dict[str, list[str]] = defaultdict(list)
        counts = Counter(entry.index for entry in self._description.episodes)
        for entry in sorted(self._description.episodes, key=lambda entry: entry.index):
            for name in self._split_names(entry.index):
                try:
                    if counts[entry.index] > 1:
                        raise ShardError(f"{self._where}/meta lists it {counts[entry.index]} times")
                    episodes[name] += [self._episode(entry, self._rows_of(entry))]
                except ShardError as error:
                    bad[name].append(f"episode {entry.index}: {error}")
        return {name: found for name, found in episodes.items() if found}, bad

    def _gaps(self) -> list[str]:
        gaps = [
            f"the camera {name} is not carried over: {cause}" for name, cause in self._lost_cameras.items()
        ]
        if columns := {name for found in self._rows.values() for rows in found for name in rows.unread}:
            gaps.append(
                f"not carried over, being absent or neither numbers nor pictures: {listed(sorted(columns))}"
            )
        named = {self._root + entry.data_file for entry in self._description.episodes}
        known = named | {entry.index for entry in self._description.episodes}
        if unlisted := [key for key in (*self._rows, *self._faults) if key not in known]:
            names = (
                f"episode {key}" if isinstance(key, int) else key.removeprefix(self._root) for key in unlisted
            )
            gaps.append(f"not carried over, since meta does not list them: {listed(names)}")
        return gaps

    def _split_names(self, index: int) -> list[str]:
        """LeRobot itself ignores its splits, so the range of a lone one is often out of date."""
        splits = self._description.splits
        if len(splits) < 2:
            return list(splits) or [""]
        return [name for name, span in splits.items() if index in span] or ["unassigned"]

    def _episode(self, entry: ListedEpisode, rows: EpisodeRows) -> Episode:
        where = self._tree.where(rows.file.name)
        if len(rows.rows) != entry.length:
            raise ShardError(f"{where} has {len(rows.rows):,} rows for it, but meta lists {entry.length:,}")
        if unknown := set(rows.task_indices) - self._description.tasks.keys():
            raise ShardError(f"{where} has the task_index {min(unknown)}, which meta's tasks lack")
        videos = {}
        for camera in self._cameras:
            name, begin, end = entry.videos[camera.name]
            videos[camera.name] = needed_file(self._browser, self._root + name), begin, end
        sentences = [self._description.tasks[number] for number in rows.task_indices]
        if not sentences:  # a recorder that writes no task_index
            sentences = [str(task) for task in entry.values.get("tasks") or ()][:1]
        return Episode(
            f"{where} (episode {entry.index})",
            entry.length,
            (*rows.fields, *self._cameras),
            LeRobotSteps(
                self._tree, entry.index, rows.file, rows.rows, videos, self._description.fps, rows.timestamps
            ),
            sentences[0] if len(sentences) == 1 else sentences,
            rows.texts | entry.values,
        )

    def _rows_of(self, entry: ListedEpisode) -> EpisodeRows:
        """Rows are found by their episode_index, since merged datasets often name the wrong file."""
        name = self._root + entry.data_file
        found = self._rows.get(entry.index if self._description.shared_files else name, [])
        if len(found) > 1:
            found = [rows for rows in found if rows.file.name == name]
        if len(found) == 1:
            return found[0]
        where = self._tree.where(needed_file(self._browser, name).name)
        raise self._faults.get(name) or ShardError(
            f"{where} has {'scattered' if found else 'no'} rows for it"
        )

    def _survey_data_files(self) -> None:
        named = dict.fromkeys(self._root + entry.data_file for entry in self._description.episodes)
        members = {member for name in named if (member := find_file(self._browser, name))}
        members |= {m for m in files_below(self._browser, self._root, "data") if m.name.endswith(".parquet")}
        for member in sorted(members):
            try:
                for rows in survey(self._tree, member, self._description, self._wanted):
                    self._rows[member.name if rows.index is None else rows.index].append(rows)
            except ShardError as error:
                self._faults[member.name] = error

    def _find_cameras(self) -> list[Field]:
        cameras = []
        for name in self._description.cameras:
            files = dict.fromkeys(self._root + entry.videos[name][0] for entry in self._description.episodes)
            members = [member for file in files if (member := find_file(self._browser, file))]
            if _is_depth(self._description.features[name]) or not members:
                cause = "it is a video of depth" if members else "the source has none of its videos"
                if name in (self._wanted or ()):
                    raise ShardError(f"{self._where}: the camera {name} cannot be converted: {cause}")
                self._lost_cameras[name] = cause
            elif not self._wanted or name in self._wanted:
                cameras.append(Field(name, np.dtype(np.uint8), self._video_shape(members), codec="video"))
        return cameras

    def _video_shape(self, members: list[Member]) -> tuple[int, ...]:
        shapes, faults = [], []
        for member in members:
            try:
                with open_video(self._tree, member) as video:
                    shapes.append(video.shape)
            except ShardError as error:
                faults.append(error)
            if len(shapes) == _PROBED_VIDEOS:
                break
        if not shapes:
            raise faults[0]
        return Counter(shapes).most_common(1)[0][0]

    def _unlisted_episodes(self) -> list[str]:
        """A fault if meta lists fewer episodes than it counts, as when one of its files is cut or absent."""
        total, indices = (
            self._description.total_episodes,
            [entry.index for entry in self._description.episodes],
        )
        if len(indices) >= total:
            return []
        absent = ranges.subtract(
            ranges.as_ranges([0, min(total, limits.FRAME_ID) - 1]), ranges.runs(np.unique(indices))
        )
        where = self._tree.where(self._root + INFO)
        return [
            f"{where} counts {total:,} episodes, but meta does not list {listed(ranges.described(absent))}"
        ]

    def _unread_files(self) -> set[str]:
        top = self._browser[self._root]
        names = {member.name for member in files_below(self._browser, self._root, "meta")}
        names = {name.removeprefix(self._root) for name in names - set(self._description.files)}
        names |= top.files.keys() | {f"{name}/" for name in top.folders - {"data", "meta", "videos"}}
        return {name for name in names if not name.startswith(".")}


def _is_depth(feature: dict[str, Any]) -> bool:
    """Grey video of more than 8 bits holds distances, which decoding to RGB would change."""
    return str((feature.get("info") or {}).get("video.pix_fmt")).startswith("gray1")
