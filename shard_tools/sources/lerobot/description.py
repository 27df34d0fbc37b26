"""What a LeRobot dataset says about itself in its meta folder. Only this file knows the versions apart."""

import json
import math
import re
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any, TypeVar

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


@dataclass(frozen=True)
class ListedEpisode:
    index: int
    length: int
    data_file: str
    # By camera: the file and the episode's seconds in it, or what is wrong with these entries.
    videos: dict[str, tuple[str, float, float] | ShardError]
    values: dict[str, Any]


class Description:
    """An entry that is wrong costs only the episodes that need it."""

    def __init__(self, browser: Browser, root: str) -> None:
        self._browser, self._root = browser, root
        self._where = where = browser.tree.where(root + INFO)
        self._info = info = read_json(browser, root + INFO)
        self._check_kind()
        self.files = [root + INFO]  # those that were read
        self.notes: list[str] = []
        self.version: str = info["codebase_version"]
        self.shared_files = self.version == "v3.0"  # whether a file holds several episodes
        self.fps = _entry(info, "fps", _positive, "a number above 0", where)
        features = _entry(info, "features", dict, "a table of features", where)
        self.features = {name: entry if isinstance(entry, dict) else {} for name, entry in features.items()}
        videos = files_below(browser, root, "videos")
        self.video_folders = {part for file in videos for part in file.name[len(root) :].split("/")[1:-1]}
        filmed = self.video_folders | {name for name, f in self.features.items() if f.get("dtype") == "video"}
        self.cameras = [name for name in self.features if name in filmed]
        self.total_episodes = (
            0 if info.get("total_episodes") is None else _count(info, "total_episodes", where)
        )
        self.splits = self._read_splits()
        self.task_faults: list[str] = []
        self.tasks = self._read_tasks()
        self.bad_episodes: list[tuple[int | None, str]] = []  # with their numbers, where these are known
        self.episodes = self._read_episodes()

    @property
    def metadata(self) -> dict[str, Any]:
        pictures = {name for name, feature in self.features.items() if feature.get("dtype") == "image"}
        vectors = {name: f for name, f in self.features.items() if name not in {*pictures, *self.cameras}}
        depth = {name: self.depth_settings(name) for name in sorted({*pictures, *self.cameras})}
        depth = {name: settings for name, settings in depth.items() if settings is not None}
        return {
            "fps": self._info["fps"] if isinstance(self._info["fps"], int) else self.fps,
            "names": {name: _flat(f["names"]) for name, f in vectors.items() if f.get("names")},
            "robot_type": self._info.get("robot_type"),
            **({"depth": depth} if depth else {}),
        }

    def depth_settings(self, name: str) -> dict[str, Any] | None:
        """What a camera's feature says of its codes, if it is one of depth."""
        feature = self.features[name]
        parts = [part for key in ("video_info", "info") if isinstance(part := feature.get(key), dict)]
        settings = {key: value for part in parts for key, value in part.items()}
        return settings if settings.get("is_depth_map") or settings.get("video.is_depth_map") else None

    def files_of(self, episodes: Collection[int] | None) -> list[str]:
        """The data and video files that these episodes, or all, are said to lie in."""
        filmed = [name for name in self.cameras if self.features[name].get("dtype") == "video"]
        names = set()
        for entry in self.episodes:
            if episodes is None or entry.index in episodes:
                places = [entry.videos[camera] for camera in filmed]
                names.add(entry.data_file)
                names.update(place[0] for place in places if not isinstance(place, ShardError))
        return sorted(names)

    def _check_kind(self) -> None:
        if (version := _entry(self._info, "codebase_version", str, "text", self._where)) not in VERSIONS:
            raise ShardError(
                f"{self._where} describes a LeRobot dataset of version {version}, and only "
                f"{', '.join(VERSIONS)} can be read. LeRobot has scripts that convert between its versions."
            )
        lance = any(name.endswith(".lance") for name in self._browser[self._root].folders)
        lance = lance and "data" not in self._browser[self._root].folders
        if (storage := self._info.get("storage_format") or ("lance" if lance else "lerobot")) != "lerobot":
            raise ShardError(
                f"{self._where} describes a dataset in LeRobot's {str(storage).capitalize()} storage, which "
                "is not supported. Convert the dataset of Parquet and MP4 files that it was made from."
            )

    def _read_splits(self) -> dict[str, range]:
        given = self._info.get("splits")
        splits = dict.fromkeys(given if isinstance(given, dict) else (), range(0))
        for name in splits:
            if bounds := re.fullmatch(r"\s*(\d{0,18})\s*:\s*(\d{0,18})\s*", str(given[name])):
                splits[name] = range(int(bounds[1] or 0), int(bounds[2] or limits.FRAME_ID))
            elif len(splits) > 1:
                self.notes.append(f"{INFO} gives {given[name]!r} for the split {name}, which is not a range")
        return splits

    def _read_tasks(self) -> dict[int, str]:
        """Version 3 keeps the text as a pandas index, which may have no name."""
        tasks, name = {}, "meta/tasks.parquet" if self.shared_files else "meta/tasks.jsonl"
        for where, row in self._rows(needed_file(self._browser, self._root + name), self.task_faults.append):
            with _reported(self.task_faults.append):
                index = _count(row, "task_index", where)
                if not isinstance(text := row.get("task", row.get("__index_level_0__")), str):
                    raise ShardError(f"{where}: task {index} has no text")
                tasks[index] = text
        return tasks

    def _read_episodes(self) -> list[ListedEpisode]:
        browser, root, episodes = self._browser, self._root, []
        below = files_below(browser, f"{root}meta/", "episodes") if self.shared_files else ()
        first = "meta/episodes/chunk-000/file-000.parquet" if self.shared_files else "meta/episodes.jsonl"
        for file in [f for f in below if f.name.endswith(".parquet")] or [needed_file(browser, root + first)]:
            for where, row in self._rows(file, lambda fault: self.bad_episodes.append((None, fault))):
                index = None
                try:
                    index = _count(row, "episode_index", where)
                    episodes.append(self._episode(index, row, where))
                except ShardError as error:
                    self.bad_episodes.append((index, f"episode {index}: " * (index is not None) + str(error)))
        return episodes

    def _episode(self, index: int, row: dict[str, Any], where: str) -> ListedEpisode:
        videos: dict[str, tuple[str, float, float] | ShardError] = {}
        for name in self.cameras:
            try:
                begin, end = 0.0, float("inf")
                if self.shared_files:
                    begin = _entry(row, f"videos/{name}/from_timestamp", _finite, "a time", where)
                    with suppress(ShardError):  # LeRobot reads without it
                        end = _entry(row, f"videos/{name}/to_timestamp", _finite, "a time", where)
                videos[name] = self._path("video_path", f"videos/{name}", index, row, where, name), begin, end
            except ShardError as error:
                videos[name] = error
        values = {key: value for key, value in row.items() if not key.startswith(_BOOKKEEPING)}
        data_file = self._path("data_path", "data", index, row, where)
        return ListedEpisode(index, _count(row, "length", where), data_file, videos, values)

    def _path(
        self, key: str, prefix: str, index: int, row: dict[str, Any], where: str, camera: str = ""
    ) -> str:
        """Recorders mix the versions' names for a chunk and for a file, so a template may have either."""
        if self.shared_files:
            chunk = _count(row, f"{prefix}/chunk_index", where)
            file = _count(row, f"{prefix}/file_index", where)
        else:
            info = {"chunks_size": 1000, **self._info}
            chunk, file = int(index // _entry(info, "chunks_size", _positive, "a count", self._where)), index
        names = {"chunk_index": chunk, "episode_chunk": chunk, "file_index": file, "episode_index": index}
        return _entry(
            self._info,
            key,
            lambda template: file_name(template, video_key=camera, **names),
            "a template of LeRobot's names",
            self._where,
        )

    def _rows(self, member: SourceFile, report: Callable[[str], None]) -> list[tuple[str, Any]]:
        """Each row with its place. What cannot be read is reported."""
        tree, where = self._browser.tree, self._browser.tree.where(member.name)
        self.files.append(member.name)
        rows: list[tuple[str, Any]] = []
        if member.name.endswith(".parquet"):
            with _reported(report), open_parquet(tree, member) as file:
                columns = [name for name in file.schema_arrow.names if not name.startswith("stats/")]
                table = file.read(columns, use_threads=False).to_pylist()
                rows += [(f"row {number} of {where}", row) for number, row in enumerate(table)]
        else:
            for number, line in enumerate(tree.read_metadata(member).splitlines(), 1):
                with _reported(report), reading(place := f"line {number} of {where}"):
                    rows += [(place, json.loads(line))] if line.strip() else []
        return rows


@contextmanager
def _reported(report: Callable[[str], None]) -> Iterator[None]:
    try:
        yield
    except ShardError as error:
        report(str(error))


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
    if not math.isfinite(number := float(value)):
        raise ValueError
    return number


def _positive(value: Any) -> float:
    if (number := _finite(value)) <= 0:
        raise ValueError
    return number


def _whole(value: Any) -> int:
    if not 0 <= (number := _finite(value)) < 2**53 or number % 1:
        raise ValueError
    return int(number)


def _flat(names: Any) -> list[Any]:
    """Joint names come as a list, a list in a list, or lists by group such as {"motors": [...]}."""
    if isinstance(names, dict):
        if all(isinstance(place, int) for place in names.values()):
            return sorted(names, key=names.__getitem__)
        names = list(names.values())
    return [name for part in names for name in _flat(part)] if isinstance(names, list) else [names]
