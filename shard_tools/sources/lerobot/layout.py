"""A LeRobot dataset's splits: the episodes that it lists, matched with the files that it has."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from playshards.shard_tools import limits, ranges
from playshards.shard_tools.errors import ShardError, listed
from playshards.shard_tools.format.manifest import check_name
from playshards.shard_tools.sources.archives import SourceFile
from playshards.shard_tools.sources.browser import Browser, files_below, find_file, needed_file
from playshards.shard_tools.sources.episode_list import Fault, SourceEpisode, Survey, kept_apart
from playshards.shard_tools.sources.lerobot.data_files import DataFiles, EpisodeRows
from playshards.shard_tools.sources.lerobot.description import INFO, Description, ListedEpisode, VideoPlace
from playshards.shard_tools.sources.lerobot.metadata import declared_dtypes, metadata_of
from playshards.shard_tools.sources.lerobot.steps import LeRobotSteps
from playshards.shard_tools.sources.lerobot.videos import Camera, probed_camera, video_spans
from playshards.shard_tools.sources.source import Source, SourceSplit, check_chosen, check_wanted, not_chosen
from playshards.shard_tools.sources.tree import Piece

_UNASSIGNED = "unassigned"


def find_splits(source: Source) -> list[SourceSplit]:
    folders = source.browser.dataset_folders(_is_dataset)
    if not folders:
        return []
    return _Dataset(source, source.browser.only(folders)).splits()


def _is_dataset(browser: Browser, folder: str) -> bool:
    """A partial download may lack the description, and is then told so."""
    first_files = ("data/chunk-000/episode_000000.parquet", "data/chunk-000/file-000.parquet")
    if any(find_file(browser, folder + name) for name in first_files):
        return True
    info = find_file(browser, folder + INFO)
    if not info:
        return False
    with browser.tree.open(info) as file:
        return b'"codebase_version"' in file.read(limits.MIB)


class _Dataset:
    """If episodes were chosen, only their files are opened, and only their faults count."""

    def __init__(self, source: Source, root: str) -> None:
        self._source = source
        self._root = root
        self._browser = source.browser
        self._tree = source.browser.tree
        self._where = self._tree.where(root)
        self._description = Description(self._browser, root)
        self._survey = Survey(
            cuts={"as meta lists them"},
            notes=dict.fromkeys(self._description.notes),
            declared_dtypes=declared_dtypes(self._description),
            last_action_valid=True,  # LeRobot trains on every step, also of data that was RLDS
        )
        self._chosen = self._chosen_indices()
        self._entries = [entry for entry in self._description.episodes if self._is_chosen(entry.index)]

        self._faults: dict[str, ShardError] = {}  # by data file
        self._rows: dict[int | str, list[EpisodeRows]] = defaultdict(list)  # by episode, or by its own file
        self._survey_data_files()
        self._all_rows = [rows for found in self._rows.values() for rows in found]
        self._present = {name for rows in self._all_rows for name in rows.columns}

        self._lost_cameras: dict[str, str] = {}  # with the cause
        self._cameras = dict(self._find_cameras())
        self._spans = {
            name: video_spans(self._description, name, self._first_time, self._where_is)
            for name in self._cameras
        }
        self._present |= set(self._description.cameras)
        if self._rows:
            check_wanted(source.wanted, self._present, self._where)

    def splits(self) -> list[SourceSplit]:
        survey = self._survey
        description = self._description
        for name, indices in self._members().items():
            self._add_split(name, set(indices))
        keys = survey.filled_splits()
        survey.faults[keys[0]] += map(Fault, self._faults_of_meta())
        for camera in self._cameras.values():
            survey.notes |= dict.fromkeys(camera.notes)
        videos = {name: camera.facts for name, camera in self._cameras.items()}
        survey.metadata = metadata_of(self._browser, self._root, description, videos, survey.note)
        survey.arrays = self._present - self._lost_cameras.keys()
        survey.gaps = list(self._gaps())
        survey.not_carried = self._unread_files()
        return [self._split(key) for key in keys]

    def _split(self, key: str) -> SourceSplit:
        name = (self._tree.path / self._root).name
        if key:
            name = check_name(key, self._where_is(INFO))
        split = self._survey.split(self._source, key, name, key, self._where)
        if self._chosen is None:
            return split
        others = not_chosen(len(self._description.indices - self._chosen))
        return replace(split, choices={"episodes": self._source.episodes}, gaps=split.gaps + others)

    def _chosen_indices(self) -> set[int] | None:
        """The numbers of `--episodes` count the episodes in order, whatever gaps their indices have."""
        numbers = self._source.episodes
        if numbers is None:
            return None
        description = self._description
        indices: Sequence[int] = sorted(description.indices)
        if len(indices) < description.total_episodes:
            indices = range(description.total_episodes)
        check_chosen(numbers, len(indices), self._where)
        return {indices[number] for number in numbers}

    def _is_chosen(self, index: int) -> bool:
        return self._chosen is None or index in self._chosen

    def _where_is(self, name: str) -> str:
        return self._tree.where(self._root + name)

    def _members(self) -> dict[str, list[int]]:
        """The indices in each split. LeRobot ignores splits, so the range of a lone one is often outdated."""
        splits = self._description.splits
        indices = sorted(self._description.indices)
        if len(splits) < 2:
            return {next(iter(splits), ""): indices}
        members = {name: [index for index in indices if index in span] for name, span in splits.items()}
        assigned = set().union(*members.values())
        members = kept_apart(members, self._survey)
        members.setdefault(_UNASSIGNED, []).extend(index for index in indices if index not in assigned)
        return dict(sorted(members.items(), key=lambda item: item[1][:1]))

    def _add_split(self, name: str, indices: set[int]) -> None:
        faults = self._survey.faults[name]
        for index, fault in self._description.bad_episodes:
            if index in indices and self._is_chosen(index):
                faults.append(Fault(fault))
        entries = [entry for entry in self._description.episodes if entry.index in indices]
        counts = Counter(entry.index for entry in entries)
        skipped = 0
        for entry in entries:
            if not self._is_chosen(entry.index):
                skipped += entry.length
                continue
            try:
                if counts[entry.index] > 1:
                    raise ShardError(f"{self._where}/meta lists it {counts[entry.index]} times")
                self._survey.episodes[name].append(self._episode(entry, self._rows_of(entry), skipped))
                skipped = 0
            except ShardError as error:
                faults.append(Fault(f"episode {entry.index}: {error}"))

    def _faults_of_meta(self) -> list[str]:
        """What is wrong with the list of episodes, as when one of its files is cut or absent."""
        description = self._description
        indices = description.indices
        total = description.total_episodes
        unreadable = [fault for index, fault in description.bad_episodes if index is None]
        if self._chosen is None:
            needed = ranges.as_ranges([0, min(total, limits.FRAME_ID) - 1])
            if len(indices) >= total:
                return unreadable
        else:
            needed = ranges.runs(np.array(sorted(self._chosen)))
            if self._chosen <= indices and (total or not unreadable):
                return []
        absent = ranges.described(ranges.subtract(needed, ranges.runs(np.array(sorted(indices)))))
        if not absent:
            return unreadable
        return [
            *unreadable,
            f"{self._where_is(INFO)} counts {total:,} episodes, but meta does not list {listed(absent)}",
        ]

    def _gaps(self) -> Iterator[str]:
        description = self._description
        for name, cause in self._lost_cameras.items():
            yield f"the camera {name} is not carried over: {cause}"
        unread = {name for rows in self._all_rows for name in rows.unread}
        texts = {name for rows in self._all_rows for name in rows.texts}
        declared = description.features.keys() - description.features_of("language")  # it may have no rows
        if columns := sorted((unread | (declared - texts)) - self._present):
            yield f"not carried over, being absent or neither numbers nor pictures: {listed(columns)}"
        folders = description.video_folders - {*description.cameras}
        if cameras := sorted(name for name in folders if not name.startswith(("chunk", "."))):
            yield f"not carried over, since {INFO} does not list them: the videos of {listed(cameras)}"
        known = {self._root + entry.data_file for entry in description.episodes} | description.indices
        unlisted = [key for key in (*self._rows, *self._faults) if key not in known]
        names = [f"episode {key}" for key in unlisted if isinstance(key, int)]
        names += [key.removeprefix(self._root) for key in unlisted if isinstance(key, str)]
        if names:
            yield f"not carried over, since meta does not list them: {listed(names)}"

    def _episode(self, entry: ListedEpisode, rows: EpisodeRows, skipped_frames: int) -> SourceEpisode:
        where = self._tree.where(rows.file.name)
        if rows.fault:
            raise rows.fault
        if len(rows.rows) != entry.length:
            raise ShardError(f"{where} has {len(rows.rows):,} rows for it, but meta lists {entry.length:,}")
        sentence, sentence_from = self._sentence(entry, rows, where)
        videos = {}
        for camera, spans in self._spans.items():
            place = spans[entry.index]
            if isinstance(place, ShardError):
                raise place
            name, span = place
            videos[camera] = needed_file(self._browser, self._root + name), span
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
            (*rows.fields, *(camera.field for camera in self._cameras.values())),
            steps,
            sentence,
            entry.values,
            sentence_from,
            rows.texts,
            pieces=[Piece(rows.file), *(Piece(member) for member, _ in videos.values())],
            skipped_frames=skipped_frames,
        )

    def _sentence(self, entry: ListedEpisode, rows: EpisodeRows, where: str) -> tuple[str | list[str], str]:
        """An episode's sentence, or one for each step, and the name under which the source has it."""
        tasks = self._description.tasks
        if unknown := {task for task in rows.tasks if not isinstance(task, str)} - tasks.keys():
            lacking = f"{where} has the {rows.tasks_from} {min(unknown)}, which meta's tasks lack"
            raise ShardError(": ".join([lacking, *self._description.task_faults[:1]]))
        sentences = [tasks.get(task, task) for task in rows.tasks]
        if len(sentences) > 1:
            return sentences, rows.tasks_from
        if sentences:
            return sentences[0], rows.tasks_from
        named = entry.values.get("tasks")  # of a recorder that writes no task_index
        if not named:
            return "", ""
        if isinstance(named, list):
            named = named[0]
        return str(named), "tasks"

    def _key_of(self, entry: ListedEpisode) -> int | str:
        """Rows are found by their episode_index, since merged datasets often name the wrong file."""
        if self._description.shared_files:
            return entry.index
        return self._root + entry.data_file

    def _rows_of(self, entry: ListedEpisode) -> EpisodeRows:
        name = self._root + entry.data_file
        found = self._rows.get(self._key_of(entry), [])
        if len(found) > 1:
            found = [rows for rows in found if rows.file.name == name]
        if len(found) == 1:
            return found[0]
        where = self._tree.where(needed_file(self._browser, name).name)
        amount = "scattered" if found else "no"
        raise self._faults.get(name) or ShardError(f"{where} has {amount} rows for it")

    def _first_time(self, index: int) -> float:
        for rows in self._rows.get(index, ()):
            if rows.timestamps is not None:
                return rows.timestamps[0]
        return 0

    def _listed_files(self, names: Iterable[str]) -> list[SourceFile]:
        """Those of the named files that are there, each once."""
        members = (find_file(self._browser, self._root + name) for name in dict.fromkeys(names))
        return [member for member in members if member]

    def _survey_data_files(self) -> None:
        files = DataFiles(self._source, self._description)
        named = set(self._listed_files(entry.data_file for entry in self._entries))
        below = {
            file for file in files_below(self._browser, self._root, "data") if file.name.endswith(".parquet")
        }
        if self._chosen is None:
            self._add_rows(files, sorted(named | below))
            return
        self._add_rows(files, sorted(named))
        if self._description.shared_files and any(entry.index not in self._rows for entry in self._entries):
            self._add_rows(files, sorted(below - named))

    def _add_rows(self, files: DataFiles, members: list[SourceFile]) -> None:
        for found, member in zip(files.surveyed(members), members):
            if isinstance(found, ShardError):
                self._faults[member.name] = found
                continue
            for rows in found:
                self._rows[member.name if rows.index is None else rows.index].append(rows)

    def _find_cameras(self) -> Iterator[tuple[str, Camera]]:
        """The files decide what is a camera. As in LeRobot, pictures in a column come before videos."""
        description = self._description
        for name in description.cameras:
            if name in self._present and description.features[name].get("dtype") != "video":
                continue
            files = self._videos_of(name, self._entries) or self._videos_of(name, description.episodes)
            if files:
                if self._source.wants(name):
                    yield name, probed_camera(self._source, description, name, files)
                continue
            places = [entry.videos[name] for entry in description.episodes]
            cause = "the source has none of its videos"
            if places and not any(isinstance(place, VideoPlace) for place in places):
                cause = str(places[0])
            if name in (self._source.wanted or ()):
                raise ShardError(f"{self._where}: the camera {name} cannot be converted: {cause}")
            self._lost_cameras[name] = cause

    def _videos_of(self, camera: str, entries: Sequence[ListedEpisode]) -> list[SourceFile]:
        places = (entry.videos[camera] for entry in entries)
        return self._listed_files(place.file for place in places if isinstance(place, VideoPlace))

    def _unread_files(self) -> set[str]:
        top = self._browser[self._root]
        names = {member.name for member in files_below(self._browser, self._root, "meta")}
        names = {name.removeprefix(self._root) for name in names - set(self._description.files)}
        names |= top.files.keys() | {f"{name}/" for name in top.folders - {"data", "meta", "videos"}}
        return {name for name in names if not name.startswith(".")}
