"""Writing the files of a LeRobot v3.0 dataset."""

import json
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from tqdm import tqdm

from playshards.shard_tools import limits, ranges
from playshards.shard_tools.codecs.video_file import VideoFrame, encode_video
from playshards.shard_tools.codecs.video_joining import JoinedVideo
from playshards.shard_tools.commands import export_columns, export_statistics
from playshards.shard_tools.commands.episode_numbers import EpisodeNumbers
from playshards.shard_tools.commands.export_contents import COUNTERS, ExportContents
from playshards.shard_tools.commands.export_statistics import Statistics
from playshards.shard_tools.errors import counted, listed
from playshards.shard_tools.sources.episode_list import plain
from playshards.shard_tools.sources.frame_texts import FrameTexts

_FILE_BYTES = 100 * limits.MIB
_GROUP_BYTES = 32 * limits.MIB
_FILES_PER_CHUNK = 1000
_PICTURES = 64  # for the statistics of the whole dataset
_PICTURES_PER_EPISODE = 4
_PLACE = "chunk-{chunk_index:03d}/file-{file_index:03d}"
_COMPRESSION = "snappy"  # as LeRobot writes; its web visualiser reads no other

NewFile = Callable[[str], Path]  # from a name in the dataset to the path that may be written


class LeRobotExport:
    def __init__(self, contents: ExportContents) -> None:
        self._contents = contents
        self._split = contents.split
        self._tasks = export_columns.Tasks(contents)
        self._texts = {name: FrameTexts(contents.split, name) for name in contents.texts}
        self._notes = contents.notes + self._tasks.notes
        self._encoded_anew = Counter[str]()  # frames, by camera

    def summary(self) -> list[str]:
        spans = self._contents.spans
        frames = int(ranges.lengths(spans).sum())
        lines = [f"{counted(len(spans), 'episode')}, {counted(frames, 'frame')}"]
        for key, feature in self._contents.features.items():
            remarks = []
            if feature.names != [key]:
                remarks.append(f"from {' + '.join(feature.names)}")
            anew = self._encoded_anew[key]
            if feature.is_camera and anew < frames:
                remarks.append(f"{counted(frames - anew, 'frame')} copied")
            if anew and (feature.entry["dtype"] == "image" or feature.is_depth):
                remarks.append(f"{counted(anew, 'frame')} encoded anew without loss")
            elif anew:
                remarks.append(f"{counted(anew, 'frame')} encoded anew as H.264, with some loss")
            if remarks:
                lines.append(f"{key}: {', '.join(remarks)}")
        return lines + self._notes

    def write(self, new_file: NewFile) -> Path:
        """Write all but info.json, and return the file that must become it."""
        contents = self._contents
        cameras = [key for key, feature in contents.features.items() if feature.entry["dtype"] == "video"]
        videos = {key: _VideoFiles(new_file, key, contents.fps) for key in cameras}
        data = _DataFiles(new_file)
        rows = []
        all_counters = []
        index = 0
        for episode, (first, last) in enumerate(tqdm(contents.spans.tolist(), "exporting", unit="episode")):
            ids = np.arange(first, last + 1)
            tasks = self._tasks.of_frames(first, last)
            counters = self._counters(episode, index, tasks)
            row = {"episode_index": episode, "tasks": list(dict.fromkeys(tasks)), "length": len(ids)}
            row |= data.add(self._tables(episode, ids, counters))
            row |= {"dataset_from_index": index, "dataset_to_index": index + len(ids)}
            for key, files in videos.items():
                row |= self._add_video(key, files, ids)
            for key, found in self._statistics([episode], counters, _PICTURES_PER_EPISODE).items():
                row |= {f"stats/{key}/{name}": value for name, value in found.items()}
            rows.append(row | _place(0, "meta/episodes/"))
            all_counters.append(counters)
            index += len(ids)
        data.close()
        for key, files in videos.items():
            self._describe_video(key, files.finish())
        joined = {key: np.concatenate([counters[key] for counters in all_counters]) for key in COUNTERS}
        return self._write_meta(new_file, pa.Table.from_pylist(rows), joined)

    def _counters(self, episode: int, first_index: int, tasks: list[str]) -> dict[str, np.ndarray]:
        steps = np.arange(len(tasks))
        return {
            "timestamp": (steps / self._contents.fps).astype(np.float32),
            "frame_index": steps,
            "episode_index": np.full_like(steps, episode),
            "index": first_index + steps,
            "task_index": np.array([self._tasks.numbers[task] for task in tasks], np.int64),
        }

    def _tables(self, episode: int, ids: np.ndarray, counters: dict[str, np.ndarray]) -> Iterator[pa.Table]:
        """An episode's rows, as many at a time as memory allows."""
        contents = self._contents
        features = {key: each for key, each in contents.features.items() if each.entry["dtype"] != "video"}
        row_bytes = sum(field.frame_bytes for feature in features.values() for field in feature.fields)
        groups = min(len(ids), 1 + len(ids) * row_bytes // _GROUP_BYTES)
        first_step = int(ids[0] - self._split.episodes[contents.origins[episode], 0])
        old_fps = self._split.meaning.fps or contents.fps
        for steps in np.array_split(np.arange(len(ids)), groups):
            columns = {}
            for key, feature in features.items():
                if feature.is_camera:
                    columns[key] = self._picture_column(key, ids[steps])
                else:
                    columns[key] = export_columns.number_column(self._split, feature, ids[steps])
            for name, texts in self._texts.items():
                cells = texts.read(ids[steps])
                columns[name] = export_columns.text_column(name, cells, first_step, old_fps, contents.fps)
            columns |= {key: pa.array(values[steps]) for key, values in counters.items()}
            yield export_columns.table_of(columns, features)

    def _picture_column(self, key: str, ids: np.ndarray) -> pa.Array:
        camera = self._contents.features[key]
        cells = []
        for value in self._split.stored(camera.names[0], ids):
            content = export_columns.stored_picture(value)
            if content is None:
                content = export_columns.lossless_picture(
                    export_columns.pixels_of(self._split, camera, value)
                )
                self._encoded_anew[key] += 1
            cells.append({"bytes": content})
        return pa.array(cells, export_columns.PICTURE)

    def _add_video(self, key: str, files: "_VideoFiles", ids: np.ndarray) -> dict[str, Any]:
        camera = self._contents.features[key]
        stored = self._split.stored(camera.names[0], ids)
        if camera.fields[0].codec == "video":
            frames = [frame for frame in stored if isinstance(frame, VideoFrame)]
            if place := files.add(frames):
                return place
            stored = iter(frames)
        pictures = (export_columns.pixels_of(self._split, camera, value) for value in stored)
        video = encode_video(pictures, self._contents.fps, lossless=False)
        self._encoded_anew[key] += len(ids)
        return files.add([video[number] for number in range(len(ids))])

    def _describe_video(self, key: str, found: dict[str, Any]) -> None:
        """Put the facts of a camera's files into its entry, unless the source's words for them still hold."""
        contents = self._contents
        entry = contents.features[key].entry
        is_as_declared = entry == contents.declared_entry(key) and contents.fps == contents.declared["fps"]
        if self._encoded_anew[key] or not is_as_declared:
            entry["info"] = (entry.get("info") or {}) | found

    def _statistics(
        self, episodes: list[int], counters: dict[str, np.ndarray], pictures: int
    ) -> dict[str, Statistics]:
        spans = self._contents.spans[episodes]
        origins = [self._contents.origins[episode] for episode in episodes]
        found = {}
        for key, feature in self._contents.features.items():
            found[key] = export_statistics.of_feature(self._split, feature, spans, origins, pictures)
        for key, values in counters.items():
            found[key] = export_statistics.of_rows(values[:, None], len(values))
        return {key: export_statistics.typed_as_declared(self._split, key, own) for key, own in found.items()}

    def _write_meta(self, new_file: NewFile, episodes: pa.Table, counters: dict[str, np.ndarray]) -> Path:
        path = new_file(f"meta/episodes/{_PLACE.format(**_place(0))}.parquet")
        pq.write_table(self._with_values(episodes), path, compression=_COMPRESSION)
        tasks = _task_table(self._tasks.numbers)
        pq.write_table(tasks, new_file("meta/tasks.parquet"), compression=_COMPRESSION)

        statistics = self._statistics(list(range(len(episodes))), counters, _PICTURES)
        new_file("meta/stats.json").write_text(json.dumps(statistics, indent=1))
        if spoilt := [key for key, found in statistics.items() if not np.isfinite(found["mean"]).all()]:
            self._notes.append(
                f"NaN or infinity spoils the statistics of {listed(spoilt)}: run `playshards check --exclude`"
            )
        # Not in info.json, from which LeRobot drops what it does not know when it records.
        if relative := self._contents.relative_actions():
            new_file("meta/playshards.json").write_text(json.dumps({"relative_actions": relative}, indent=1))
        draft = new_file("meta/info.json.draft")
        draft.write_text(json.dumps(self._info(), indent=1))
        return draft

    def _with_values(self, episodes: pa.Table) -> pa.Table:
        """The table of episodes, with what the source said of each."""
        origins = self._contents.origins
        values = {name: plain(column[origins]) for name, column in self._split.episode_values.items()}
        numbers = EpisodeNumbers(self._split)
        values["source_episode_index"] = values.pop("episode_index", [numbers[row] for row in origins])
        for name in sorted(values.keys() - {*episodes.column_names, *self._texts}):
            episodes = episodes.append_column(name, _values_column(values[name]))
        return episodes

    def _info(self) -> dict[str, Any]:
        contents = self._contents
        features = {key: feature.entry for key, feature in contents.features.items()}
        features |= {name: contents.declared_entry(name) for name in self._texts}
        for key, dtype in COUNTERS.items():
            features[key] = (contents.declared_entry(key) or {"names": None}) | {"dtype": dtype, "shape": [1]}
        # A policy takes its cameras in the order of the features, so the source's is kept.
        order = [key for key in contents.declared.get("features", ()) if key in features]
        info = {
            "codebase_version": "v3.0",
            "robot_type": self._split.metadata.get("robot_type"),
            "total_episodes": len(contents.spans),
            "total_frames": int(ranges.lengths(contents.spans).sum()),
            "total_tasks": len(self._tasks.numbers),
            "chunks_size": _FILES_PER_CHUNK,
            "fps": contents.fps,
            "splits": {"train": f"0:{len(contents.spans)}"},
            "data_path": f"data/{_PLACE}.parquet",
            "video_path": f"videos/{{video_key}}/{_PLACE}.mp4",
            "features": dict.fromkeys(order) | features,
        }
        if tools := contents.declared.get("tools"):
            info["tools"] = tools
        return info


def _task_table(numbers: dict[str, int]) -> pa.Table:
    """LeRobot reads the tasks with pandas, which takes its index from the table's metadata."""
    column = {"name": "task", "pandas_type": "unicode", "numpy_type": "object", "metadata": None}
    metadata = {"pandas": json.dumps({"index_columns": ["task"], "column_indexes": [], "columns": [column]})}
    return pa.table({"task_index": list(numbers.values()), "task": list(numbers)}, metadata=metadata)


def _values_column(values: list[Any]) -> pa.Array:
    """As JSON text where Arrow has no plain type for them."""
    with suppress(pa.ArrowException, OverflowError):
        column = pa.array(values)
        if "struct" not in str(column.type):
            return column
    return pa.array(map(json.dumps, values))


def _place(number: int, prefix: str = "") -> dict[str, int]:
    chunk, file = divmod(number, _FILES_PER_CHUNK)
    return {f"{prefix}chunk_index": chunk, f"{prefix}file_index": file}


class _DataFiles:
    """The Parquet files of the rows. An episode goes into the open one, unless that is full."""

    def __init__(self, new_file: NewFile) -> None:
        self._new_file = new_file
        self._writer: pq.ParquetWriter | None = None
        self._number = 0

    def add(self, tables: Iterator[pa.Table]) -> dict[str, int]:
        """Write an episode's rows, and return its entries in meta."""
        if self._writer and Path(self._writer.where).stat().st_size > _FILE_BYTES:
            self.close()
            self._number += 1
        for table in tables:
            if not self._writer:
                path = self._new_file(f"data/{_PLACE.format(**_place(self._number))}.parquet")
                self._writer = pq.ParquetWriter(path, table.schema, compression=_COMPRESSION)
            self._writer.write_table(table)
        return _place(self._number, "data/")

    def close(self) -> None:
        if self._writer:
            self._writer.close()
        self._writer = None


class _VideoFiles:
    """One camera's files. An episode goes into the open one if it can, or else into the next."""

    def __init__(self, new_file: NewFile, key: str, fps: float) -> None:
        self._new_file = new_file
        self._prefix = f"videos/{key}/"
        self._fps = fps
        self._open = JoinedVideo()
        self._number = 0

    def add(self, frames: Sequence[VideoFrame]) -> dict[str, Any]:
        """The episode's entries in meta. There are none if its frames cannot be copied."""
        candidates = [self._open, JoinedVideo()]
        if self._open.size >= _FILE_BYTES:
            candidates.reverse()  # some frames can only follow those before them, so the full file stays
        for video in candidates:
            first = video.add(frames)
            if first is None:
                continue
            if video is not self._open:
                self.finish()
                self._open = video
                self._number += 1
            return _place(self._number, self._prefix) | {
                f"{self._prefix}from_timestamp": first / self._fps,
                f"{self._prefix}to_timestamp": (first + len(frames)) / self._fps,
            }
        return {}

    def finish(self) -> dict[str, Any]:
        """Write the open file, and describe it as info.json does."""
        with self._new_file(f"{self._prefix}{_PLACE.format(**_place(self._number))}.mp4").open("wb") as file:
            self._open.write(file, self._fps)
        video = self._open.template
        context = video.stream.codec_context
        height, width, *colours = video.shape
        return {
            "video.height": height,
            "video.width": width,
            "video.channels": 3 if colours else 1,
            "video.codec": context.codec.canonical_name,
            "video.pix_fmt": context.pix_fmt,
            "video.fps": self._fps,
            "has_audio": False,
        }
