"""What a LeRobot dataset says of its episodes in its meta folder. Only this file knows the layouts apart."""

import json
import math
import re
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

from playshards.shard_tools import limits
from playshards.shard_tools.errors import ShardError
from playshards.shard_tools.sources.archives import SourceFile
from playshards.shard_tools.sources.browser import Browser, files_below, needed_file, read_json
from playshards.shard_tools.sources.lerobot.parquet_rows import open_parquet
from playshards.shard_tools.sources.source import file_name
from playshards.shard_tools.sources.tree import reading

T = TypeVar("T")

INFO = "meta/info.json"
VERSIONS = ("v2.0", "v2.1", "v3.0")
_BOOKKEEPING = ("data/", "videos/", "meta/", "dataset_from_index", "dataset_to_index", "length")


class VideoPlace(NamedTuple):
    """An episode's file of one camera, and its seconds in that."""

    file: str
    begin: float = 0.0
    end: float = math.inf


@dataclass(frozen=True)
class ListedEpisode:
    index: int
    length: int
    data_file: str
    videos: dict[str, VideoPlace | ShardError]  # by camera; an error says what is wrong with its entries
    values: dict[str, Any]


class Description:
    """An entry that is wrong costs only the episodes that need it."""

    def __init__(self, browser: Browser, root: str) -> None:
        self._browser = browser
        self._root = root
        self._where = browser.tree.where(root + INFO)
        self.info = read_json(browser, root + INFO)
        self.version = self._checked_version()
        self.shared_files = self.version == "v3.0"  # whether a file holds several episodes
        self.files = [root + INFO]  # those that were read
        self.notes: list[str] = []
        self.fps = _entry(self.info, "fps", _positive, "a number above 0", self._where)
        features = _entry(self.info, "features", dict, "a table of features", self._where)
        self.features = {name: _table_or_empty(entry) for name, entry in features.items()}
        videos = files_below(browser, root, "videos")
        self.video_folders = {part for file in videos for part in file.name[len(root) :].split("/")[1:-1]}
        filmed = self.video_folders.union(self.features_of("video"))
        self.cameras = [name for name in self.features if name in filmed]
        self.total_episodes = 0
        if self.info.get("total_episodes") is not None:
            self.total_episodes = _count(self.info, "total_episodes", self._where)
        self.splits = self._read_splits()
        self.task_faults: list[str] = []
        self.tasks = self._read_tasks()
        self.bad_episodes: list[tuple[int | None, str]] = []  # with their numbers, where these are known
        self.episodes = sorted(self._read_episodes(), key=lambda entry: entry.index)

    @property
    def indices(self) -> set[int]:
        """Of the episodes that meta lists, well or badly."""
        spoilt = {index for index, _ in self.bad_episodes if index is not None}
        return spoilt.union(entry.index for entry in self.episodes)

    def features_of(self, dtype: str) -> list[str]:
        return [name for name, feature in self.features.items() if feature.get("dtype") == dtype]

    def depth_settings(self, name: str) -> dict[str, Any] | None:
        """What a camera's feature says of its codes, if it is one of depth."""
        feature = self.features[name]
        settings = _table_or_empty(feature.get("video_info")) | _table_or_empty(feature.get("info"))
        if settings.get("is_depth_map") or settings.get("video.is_depth_map"):
            return settings
        return None

    def files_of(self, episodes: Collection[int] | None) -> list[str]:
        """The data and video files that these episodes, or all, are said to lie in."""
        cameras = self.features_of("video")
        names = set()
        for entry in self.episodes:
            if episodes is None or entry.index in episodes:
                places = [entry.videos[camera] for camera in cameras]
                names.add(entry.data_file)
                names.update(place.file for place in places if isinstance(place, VideoPlace))
        return sorted(names)

    def _checked_version(self) -> str:
        version = _entry(self.info, "codebase_version", str, "text", self._where)
        if version not in VERSIONS:
            raise ShardError(
                f"{self._where} describes a LeRobot dataset of version {version}, and only "
                f"{', '.join(VERSIONS)} can be read. LeRobot has scripts that convert between its versions."
            )
        folders = self._browser[self._root].folders
        storage = self.info.get("storage_format")
        if not storage and "data" not in folders and any(name.endswith(".lance") for name in folders):
            storage = "lance"
        if storage and storage != "lerobot":
            raise ShardError(
                f"{self._where} describes a dataset in LeRobot's {str(storage).capitalize()} storage, which "
                "is not supported. Convert the dataset of Parquet and MP4 files that it was made from."
            )
        return version

    def _read_splits(self) -> dict[str, range]:
        given = _table_or_empty(self.info.get("splits"))
        splits = dict.fromkeys(given, range(0))
        for name in splits:
            if bounds := re.fullmatch(r"\s*(\d{0,18})\s*:\s*(\d{0,18})\s*", str(given[name])):
                splits[name] = range(int(bounds[1] or 0), int(bounds[2] or limits.FRAME_ID))
            elif len(splits) > 1:
                self.notes.append(f"{INFO} gives {given[name]!r} for the split {name}, which is not a range")
        return splits

    def _read_tasks(self) -> dict[int, str]:
        """Version 3 keeps the text as a pandas index, which may have no name."""
        name = "meta/tasks.parquet" if self.shared_files else "meta/tasks.jsonl"
        member = needed_file(self._browser, self._root + name)
        tasks = {}
        for where, row in self._rows(member, self.task_faults.append):
            with _reported(self.task_faults.append):
                index = _count(row, "task_index", where)
                text = row.get("task", row.get("__index_level_0__"))
                if not isinstance(text, str):
                    raise ShardError(f"{where}: task {index} has no text")
                tasks[index] = text
        return tasks

    def _read_episodes(self) -> Iterator[ListedEpisode]:
        def report(fault: str) -> None:
            self.bad_episodes.append((None, fault))

        for file in self._episode_files():
            for where, row in self._rows(file, report):
                with _reported(report):
                    index = _count(row, "episode_index", where)
                    try:
                        yield self._episode(index, row, where)
                    except ShardError as error:
                        self.bad_episodes.append((index, f"episode {index}: {error}"))

    def _episode_files(self) -> list[SourceFile]:
        if not self.shared_files:
            return [needed_file(self._browser, f"{self._root}meta/episodes.jsonl")]
        below = files_below(self._browser, f"{self._root}meta/", "episodes")
        files = [file for file in below if file.name.endswith(".parquet")]
        return files or [needed_file(self._browser, f"{self._root}meta/episodes/chunk-000/file-000.parquet")]

    def _episode(self, index: int, row: dict[str, Any], where: str) -> ListedEpisode:
        videos: dict[str, VideoPlace | ShardError] = {}
        for name in self.cameras:
            try:
                videos[name] = self._video_place(name, index, row, where)
            except ShardError as error:
                videos[name] = error
        values = {key: value for key, value in row.items() if not key.startswith(_BOOKKEEPING)}
        data_file = self._path("data_path", "data", index, row, where)
        return ListedEpisode(index, _count(row, "length", where), data_file, videos, values)

    def _video_place(self, camera: str, index: int, row: dict[str, Any], where: str) -> VideoPlace:
        prefix = f"videos/{camera}"
        begin = 0.0
        end = math.inf
        if self.shared_files:
            begin = _entry(row, f"{prefix}/from_timestamp", _finite, "a time", where)
            with suppress(ShardError):  # LeRobot reads without it
                end = _entry(row, f"{prefix}/to_timestamp", _finite, "a time", where)
        return VideoPlace(self._path("video_path", prefix, index, row, where, camera), begin, end)

    def _path(
        self, key: str, prefix: str, index: int, row: dict[str, Any], where: str, camera: str = ""
    ) -> str:
        """Recorders mix the versions' names for a chunk and for a file, so a template may have either."""
        if self.shared_files:
            chunk = _count(row, f"{prefix}/chunk_index", where)
            file = _count(row, f"{prefix}/file_index", where)
        else:
            info = {"chunks_size": 1000, **self.info}
            chunk = int(index // _entry(info, "chunks_size", _positive, "a count", self._where))
            file = index
        names = {"chunk_index": chunk, "episode_chunk": chunk, "file_index": file, "episode_index": index}
        return _entry(
            self.info,
            key,
            lambda template: file_name(template, video_key=camera, **names),
            "a template of LeRobot's names",
            self._where,
        )

    def _rows(self, member: SourceFile, report: Callable[[str], None]) -> list[tuple[str, Any]]:
        """Each row with its place. What cannot be read is reported."""
        tree = self._browser.tree
        where = tree.where(member.name)
        self.files.append(member.name)
        rows: list[tuple[str, Any]] = []
        if member.name.endswith(".parquet"):
            with _reported(report), open_parquet(tree, member) as file:
                columns = [name for name in file.schema_arrow.names if not name.startswith("stats/")]
                table = file.read(columns, use_threads=False).to_pylist()
                rows += [(f"row {number} of {where}", row) for number, row in enumerate(table)]
            return rows
        for number, line in enumerate(tree.read_metadata(member).splitlines(), 1):
            place = f"line {number} of {where}"
            if line.strip():
                with _reported(report), reading(place):
                    rows.append((place, json.loads(line)))
        return rows


@contextmanager
def _reported(report: Callable[[str], None]) -> Iterator[None]:
    try:
        yield
    except ShardError as error:
        report(str(error))


def _table_or_empty(value: Any) -> dict[str, Any]:
    if isinstance(value, dict):
        return value
    return {}


def _entry(row: Any, key: str, parse: Callable[[Any], T], kind: str, where: str) -> T:
    if not isinstance(row, dict) or key not in row:
        raise ShardError(f"{where} lacks the entry {key!r}")
    try:
        return parse(row[key])
    except (ValueError, TypeError, LookupError, ArithmeticError):
        raise ShardError(
            f"{where} is not as LeRobot writes it: its entry {key!r} is {row[key]!r:.200}, "
            f"which is not {kind}"
        ) from None


def _count(row: Any, key: str, where: str) -> int:
    return _entry(row, key, _whole, "a whole number", where)


def _finite(value: Any) -> float:
    number = float(value)
    if not math.isfinite(number):
        raise ValueError
    return number


def _positive(value: Any) -> float:
    number = _finite(value)
    if number <= 0:
        raise ValueError
    return number


def _whole(value: Any) -> int:
    number = _finite(value)
    if not 0 <= number < 2**53 or number % 1:
        raise ValueError
    return int(number)
