"""What a LeRobot dataset says about itself in its meta folder. Only this file knows the versions apart."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from playshards.shard_tools import limits
from playshards.shard_tools.errors import ShardError
from playshards.shard_tools.sources.browser import Browser
from playshards.shard_tools.sources.dataset_folder import file_name, files_below, needed_file
from playshards.shard_tools.sources.lerobot.parquet_rows import open_parquet
from playshards.shard_tools.sources.tree import reading
from playshards.shard_tools.sources.zip_format import Member

INFO = "meta/info.json"
VERSIONS = ("v2.0", "v2.1", "v3.0")
_BOOKKEEPING = ("data/", "videos/", "meta/", "dataset_from_index", "dataset_to_index", "length")


@dataclass(frozen=True)
class ListedEpisode:
    index: int
    length: int
    data_file: str
    videos: dict[str, tuple[str, float, float]]  # by camera: the file, and the episode's seconds in it
    values: dict[str, Any]


@dataclass(frozen=True)
class Description:
    shared_files: bool  # whether a file holds several episodes
    fps: float
    features: dict[str, dict[str, Any]]
    cameras: list[str]  # the features that are videos
    tasks: dict[int, str]
    episodes: list[ListedEpisode]
    total_episodes: int
    splits: dict[str, range]
    metadata: dict[str, Any]
    files: list[str]  # those that were read


def read_description(browser: Browser, root: str) -> Description:
    member = needed_file(browser, root + INFO)
    where = browser.tree.where(member.name)
    with _understanding(where):
        info = json.loads(bytes(browser.tree.read(member, limits.MANIFEST_BYTES)))
        if (version := info["codebase_version"]) not in VERSIONS:
            raise ShardError(
                f"{where} describes a LeRobot dataset of version {version}, and only {', '.join(VERSIONS)} "
                "can be read. LeRobot has scripts that convert between its versions."
            )
        features = {name: dict(feature) for name, feature in info["features"].items()}
        cameras = [name for name, feature in features.items() if feature["dtype"] == "video"]
        if not (fps := float(info["fps"])) > 0:
            raise ValueError(f"its fps is {fps}")
        total = int(info.get("total_episodes", 0))
        splits = {
            name: range(*map(int, span.split(":"))) for name, span in (info.get("splits") or {}).items()
        }
        names = {name: feature["names"] for name, feature in features.items() if feature.get("names")}
    shared = version == "v3.0"
    tasks_file = needed_file(browser, root + ("meta/tasks.parquet" if shared else "meta/tasks.jsonl"))
    with _understanding(browser.tree.where(tasks_file.name)):
        tasks = {int(row["task_index"]): _text_of(row) for row in _rows(browser, tasks_file)}
    lists = _episode_lists(browser, root) if shared else [needed_file(browser, f"{root}meta/episodes.jsonl")]
    episodes = []
    for file in lists:
        with _understanding(f"{browser.tree.where(file.name)}, with the paths in {INFO},"):
            read = _in_shared_files if shared else _in_own_files
            episodes += [read(row, info, cameras) for row in _rows(browser, file)]
    metadata = {
        "fps": info["fps"],
        "names": {
            name: _flat(names[name]) for name in names if features[name]["dtype"] not in ("video", "image")
        },
        "robot_type": info.get("robot_type"),
    }
    files = [file.name for file in (member, tasks_file, *lists)]
    return Description(shared, fps, features, cameras, tasks, episodes, total, splits, metadata, files)


def _text_of(task: dict[str, Any]) -> str:
    """Version 3 keeps the text as a pandas index, which may have no name."""
    if not isinstance(text := task.get("task", task.get("__index_level_0__")), str):
        raise ValueError(f"task {task['task_index']} has no text")
    return text


def _in_own_files(row: dict[str, Any], info: dict[str, Any], cameras: list[str]) -> ListedEpisode:
    index = int(row["episode_index"])
    place = {"episode_index": index, "episode_chunk": index // int(info.get("chunks_size", 1000))}
    videos = {
        name: (file_name(info["video_path"], video_key=name, **place), 0.0, float("inf")) for name in cameras
    }
    return ListedEpisode(
        index, int(row["length"]), file_name(info["data_path"], **place), videos, _values(row)
    )


def _in_shared_files(row: dict[str, Any], info: dict[str, Any], cameras: list[str]) -> ListedEpisode:
    def place(prefix: str) -> dict[str, int]:
        return {key: int(row[f"{prefix}/{key}"]) for key in ("chunk_index", "file_index")}

    videos = {
        name: (
            file_name(info["video_path"], video_key=name, **place(f"videos/{name}")),
            float(row[f"videos/{name}/from_timestamp"]),
            float(row[f"videos/{name}/to_timestamp"]),
        )
        for name in cameras
    }
    data_file = file_name(info["data_path"], **place("data"))
    return ListedEpisode(int(row["episode_index"]), int(row["length"]), data_file, videos, _values(row))


def _values(row: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in row.items() if not key.startswith(_BOOKKEEPING)}


def _flat(names: Any) -> list[Any]:
    """Joint names come as a list, a list in a list, or lists by group such as {"motors": [...]}."""
    if isinstance(names, dict):
        if all(isinstance(place, int) for place in names.values()):
            return sorted(names, key=names.__getitem__)
        names = list(names.values())
    return [name for part in names for name in _flat(part)] if isinstance(names, list) else [names]


def _episode_lists(browser: Browser, root: str) -> list[Member]:
    files = [
        file for file in files_below(browser, f"{root}meta/", "episodes") if file.name.endswith(".parquet")
    ]
    return files or [needed_file(browser, f"{root}meta/episodes/chunk-000/file-000.parquet")]


def _rows(browser: Browser, member: Member) -> Iterator[dict[str, Any]]:
    if member.name.endswith(".parquet"):
        with open_parquet(browser.tree, member) as file:
            columns = [name for name in file.schema_arrow.names if not name.startswith("stats/")]
            yield from file.read(columns, use_threads=False).to_pylist()
        return
    for number, line in enumerate(browser.tree.read_metadata(member).splitlines(), 1):
        if line.strip():
            with reading(f"line {number} of {browser.tree.where(member.name)}"):
                row = json.loads(line)
            yield row


@contextmanager
def _understanding(where: str) -> Iterator[None]:
    try:
        with reading(where):
            yield
    except KeyError as error:
        raise ShardError(f"{where} lacks the entry {error}") from None
    except (
        TypeError,
        AttributeError,
        IndexError,
        ArithmeticError,
        RecursionError,
        pa.ArrowException,
    ) as error:
        raise ShardError(f"{where} is not as LeRobot writes it: {error}") from None
