"""A LeRobot dataset's splits: the episodes that it lists, matched with the files that it has."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator

import numpy as np

from playshards.shard_tools import limits, ranges
from playshards.shard_tools.errors import ShardError, listed
from playshards.shard_tools.fields import LOSSLESS, Field
from playshards.shard_tools.format.manifest import check_name
from playshards.shard_tools.sources.archives import SourceFile
from playshards.shard_tools.sources.browser import Browser, files_below, find_file, needed_file
from playshards.shard_tools.sources.episode_list import SourceEpisode, Survey
from playshards.shard_tools.sources.lerobot.description import INFO, Description, ListedEpisode
from playshards.shard_tools.sources.lerobot.parquet_rows import EpisodeRows, episodes_in
from playshards.shard_tools.sources.lerobot.steps import LeRobotSteps, VideoSpan, open_video
from playshards.shard_tools.sources.source import Source, SourceSplit, check_wanted

_PROBED_VIDEOS = 3  # of each camera, so that one odd file does not decide its size
_PROBED_FOR_SIZES = 64  # of a camera that is to be resized


def find_splits(source: Source) -> list[SourceSplit]:
    folders = source.browser.dataset_folders(_is_dataset)
    return _Dataset(source, source.browser.only(folders)).splits() if folders else []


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
    def __init__(self, source: Source, root: str) -> None:
        self._source, self._root, self._wanted = source, root, source.wanted
        self._browser, self._tree = source.browser, source.browser.tree
        self._where = self._tree.where(root)
        self._description = description = Description(self._browser, root)
        self._survey = Survey(cuts={"as meta lists them"}, notes=dict.fromkeys(description.notes))
        self._faults: dict[str, ShardError] = {}  # by data file
        self._rows: dict[int | str, list[EpisodeRows]] = defaultdict(list)  # by episode, or by its own file
        self._survey_data_files()
        self._all_rows = [rows for found in self._rows.values() for rows in found]
        self._present = {name for rows in self._all_rows for name in rows.columns}
        self._lost_cameras: dict[str, str] = {}  # with the cause
        self._cameras = self._find_cameras()
        self._spans = {camera.name: self._video_spans(camera.name) for camera in self._cameras}
        self._present |= set(description.cameras)
        if self._rows:
            check_wanted(self._wanted, self._present, self._where)

    def splits(self) -> list[SourceSplit]:
        survey, description = self._survey, self._description
        for index, fault in description.bad_episodes:
            for name in [""] if index is None else self._split_names(index):
                survey.faults[name].append(fault)
        counts = Counter(entry.index for entry in description.episodes)
        for entry in sorted(description.episodes, key=lambda entry: entry.index):
            for name in self._split_names(entry.index):
                try:
                    if counts[entry.index] > 1:
                        raise ShardError(f"{self._where}/meta lists it {counts[entry.index]} times")
                    survey.episodes[name].append(self._episode(entry, self._rows_of(entry)))
                except ShardError as error:
                    survey.faults[name].append(f"episode {entry.index}: {error}")
        indices = {*counts, *(index for index, _ in description.bad_episodes if index is not None)}
        keys, info = survey.filled_splits(), self._tree.where(self._root + INFO)
        if len(indices) < (total := description.total_episodes):  # as when a file of meta is cut or absent
            counted = ranges.as_ranges([0, min(total, limits.FRAME_ID) - 1])
            absent = listed(
                ranges.described(ranges.subtract(counted, ranges.runs(np.array(sorted(indices)))))
            )
            survey.faults[keys[0]].append(
                f"{info} counts {total:,} episodes, but meta does not list {absent}"
            )
        survey.arrays, survey.gaps = self._present - self._lost_cameras.keys(), list(self._gaps(indices))
        survey.not_carried, survey.metadata = self._unread_files(), description.metadata
        own = (self._tree.path / self._root).name
        return [survey.split(self._source, k, k or own, k and check_name(k, info), self._where) for k in keys]

    def _gaps(self, indices: set[int]) -> Iterator[str]:
        description = self._description
        for name, cause in self._lost_cameras.items():
            yield f"the camera {name} is not carried over: {cause}"
        unread = {name for rows in self._all_rows for name in rows.unread}
        texts = {name for rows in self._all_rows for name in (*rows.texts, rows.tasks_from)}
        if columns := sorted((unread | (description.features.keys() - texts)) - self._present):
            yield f"not carried over, being absent or neither numbers nor pictures: {listed(columns)}"
        folders = description.video_folders - {*description.cameras}
        if cameras := sorted(name for name in folders if not name.startswith(("chunk", "."))):
            yield f"not carried over, since {INFO} does not list them: the videos of {listed(cameras)}"
        known = {self._root + entry.data_file for entry in description.episodes} | indices
        if unlisted := [key for key in (*self._rows, *self._faults) if key not in known]:
            names = (f"episode {k}" if isinstance(k, int) else k.removeprefix(self._root) for k in unlisted)
            yield f"not carried over, since meta does not list them: {listed(names)}"

    def _split_names(self, index: int) -> list[str]:
        """LeRobot itself ignores its splits, so the range of a lone one is often out of date."""
        splits = self._description.splits
        if len(splits) < 2:
            return list(splits) or [""]
        return [name for name, span in splits.items() if index in span] or ["unassigned"]

    def _episode(self, entry: ListedEpisode, rows: EpisodeRows) -> SourceEpisode:
        where = self._tree.where(rows.file.name)
        if rows.fault:
            raise rows.fault
        if len(rows.rows) != entry.length:
            raise ShardError(f"{where} has {len(rows.rows):,} rows for it, but meta lists {entry.length:,}")
        tasks, videos = self._description.tasks, {}
        if unknown := {task for task in rows.tasks if not isinstance(task, str)} - tasks.keys():
            lacking = f"{where} has the {rows.tasks_from} {min(unknown)}, which meta's tasks lack"
            raise ShardError(": ".join([lacking, *self._description.task_faults[:1]]))
        for camera, spans in self._spans.items():
            if isinstance(place := spans[entry.index], ShardError):
                raise place
            videos[camera] = needed_file(self._browser, self._root + place[0]), place[1]
        sentences = [tasks.get(task, task) for task in rows.tasks]
        if not sentences and (named := entry.values.get("tasks")):  # a recorder that writes no task_index
            sentences = [str(named[0] if isinstance(named, list) else named)]
        steps = LeRobotSteps(
            self._tree,
            entry.index,
            rows.file,
            rows.rows,
            videos,
            self._description.fps,
            rows.timestamps,
            self._source.resized,
        )
        return SourceEpisode(
            f"{where} (episode {entry.index})",
            entry.length,
            (*rows.fields, *self._cameras),
            steps,
            sentences[0] if len(sentences) == 1 else sentences,
            rows.texts | entry.values,
            rows.tasks_from or "tasks" * bool(sentences),
        )

    def _video_spans(self, camera: str) -> dict[int, tuple[str, VideoSpan] | ShardError]:
        """Each episode's place in its video file, unless another episode claims it too."""
        fps, files = self._description.fps, defaultdict(list)
        spans: dict[int, tuple[str, VideoSpan] | ShardError] = {}
        for entry in self._description.episodes:
            if isinstance(place := entry.videos[camera], ShardError):
                spans[entry.index] = place
            else:
                name, begin, end = place
                files[name].append((begin, end if end >= begin else math.inf, entry.length, entry.index))
        for name, claims in files.items():
            claims.sort()
            begins = [begin for begin, *_ in claims] + [math.inf]
            stamps = next((rows.timestamps for rows in self._rows.get(claims[0][3], ())), None)
            bounds = begins[0] + (stamps[0] if stamps is not None and 0 < stamps[0] < 1 else 0), claims[-1][1]
            rivals, reach = defaultdict(set), (-math.inf, 0)
            for (begin, end, length, index), next_begin in zip(claims, begins[1:]):
                if length and begin < reach[0] and index != reach[1]:
                    rivals[index].add(reach[1])
                    rivals[reach[1]].add(index)
                if length:
                    reach = max(reach, (max(min(end, begin + length / fps) - 0.5 / fps, begin + 1e-6), index))
                spans[index] = name, VideoSpan(begin, end, next_begin, *bounds)
            for index, others in rivals.items():
                spans[index] = ShardError(
                    f"meta gives the same seconds of {self._tree.where(self._root + name)} to it and to "
                    f"episode{'s' * (len(others) > 1)} {listed(sorted(others))}"
                )
        return spans

    def _rows_of(self, entry: ListedEpisode) -> EpisodeRows:
        """Rows are found by their episode_index, since merged datasets often name the wrong file."""
        name = self._root + entry.data_file
        found = self._rows.get(entry.index if self._description.shared_files else name, [])
        if len(found) > 1:
            found = [rows for rows in found if rows.file.name == name]
        if len(found) == 1:
            return found[0]
        where = self._tree.where(needed_file(self._browser, name).name)
        amount = "scattered" if found else "no"
        raise self._faults.get(name) or ShardError(f"{where} has {amount} rows for it")

    def _survey_data_files(self) -> None:
        named = dict.fromkeys(self._root + entry.data_file for entry in self._description.episodes)
        members = {member for name in named if (member := find_file(self._browser, name))}
        members |= {m for m in files_below(self._browser, self._root, "data") if m.name.endswith(".parquet")}
        shared, fps = self._description.shared_files, self._description.fps
        for member in sorted(members):
            try:
                for rows in episodes_in(self._source, member, shared, fps):
                    self._rows[member.name if rows.index is None else rows.index].append(rows)
            except ShardError as error:
                self._faults[member.name] = error

    def _find_cameras(self) -> list[Field]:
        """The files decide what is a camera. As in LeRobot, pictures in a column come before videos."""
        cameras, description = [], self._description
        for name in description.cameras:
            if name in self._present and description.features[name].get("dtype") != "video":
                continue
            places = [entry.videos[name] for entry in description.episodes]
            files = dict.fromkeys(place[0] for place in places if not isinstance(place, ShardError))
            members = list(filter(None, (find_file(self._browser, self._root + file) for file in files)))
            if not members:
                cause = "the source has none of its videos" if files or not places else str(places[0])
                if name in (self._wanted or ()):
                    raise ShardError(f"{self._where}: the camera {name} cannot be converted: {cause}")
                self._lost_cameras[name] = cause
            elif not self._wanted or name in self._wanted:
                cameras.append(self._camera(name, members))
        return cameras

    def _camera(self, name: str, members: list[SourceFile]) -> Field:
        shape = self._description.features[name].get("shape")
        depth = self._description.depth_settings(name) is not None or "depth" in name.lower()
        depth = depth or (isinstance(shape, list) and 1 in shape)
        count = _PROBED_FOR_SIZES if name in self._source.resized else _PROBED_VIDEOS
        kinds, faults = [], []
        for member in members[:: max(1, len(members) // count) if name in self._source.resized else 1]:
            try:
                with open_video(self._tree, member, depth) as video:
                    kinds.append((video.dtype, video.shape, video.bits, video.settings.get("turns")))
            except ShardError as error:
                faults.append(error)
            if len(kinds) == count:
                break
        if not kinds:
            raise faults[0]
        dtype, shape, bits, turns = Counter(kinds).most_common(1)[0][0]
        if dtype != np.uint8:
            self._survey.note(f"{name} is read as its {bits}-bit codes, in one channel of uint16")
        elif bits > 8:
            self._survey.note(f"{name} has {bits} bits, but is read as RGB of 8 bits, as LeRobot reads it")
        if turns:
            self._survey.note(f"{name} is rotated by {90 * turns} degrees, as its videos ask")
        mixed = name in self._source.resized and any(kind[1] != shape for kind in kinds)
        return Field(name, dtype, shape, codec=LOSSLESS if mixed else "video")

    def _unread_files(self) -> set[str]:
        top = self._browser[self._root]
        names = {member.name for member in files_below(self._browser, self._root, "meta")}
        names = {name.removeprefix(self._root) for name in names - set(self._description.files)}
        names |= top.files.keys() | {f"{name}/" for name in top.folders - {"data", "meta", "videos"}}
        return {name for name in names if not name.startswith(".")}
