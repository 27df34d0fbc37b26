"""Writing a split as a LeRobot v3.0 dataset."""

import io
import json
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import ExifTags, Image
from tqdm import tqdm

from playshards.shard_tools import limits, ranges
from playshards.shard_tools.codecs.images import StoredImage
from playshards.shard_tools.codecs.video_file import VideoFrame, encode_video
from playshards.shard_tools.codecs.video_joining import JoinedVideo
from playshards.shard_tools.conversion.plan import chosen_episodes
from playshards.shard_tools.errors import ShardError, counted, listed
from playshards.shard_tools.fields import Field, Value
from playshards.shard_tools.format.annotations import DEFAULT_SET
from playshards.shard_tools.format.feature_statistics import (
    feature_statistics,
    sampled_frames,
    sampled_pixels,
)
from playshards.shard_tools.format.field_roles import channels_last, obs_space_of
from playshards.shard_tools.format.split import Split
from playshards.shard_tools.sources.episode_list import plain

_FILE_BYTES, _GROUP_BYTES, _FILES_PER_CHUNK = 100 * limits.MIB, 32 * limits.MIB, 1000
_PLACE = "chunk-{chunk_index:03d}/file-{file_index:03d}"
_COUNTERS = ("frame_index", "episode_index", "index", "task_index")
_PICTURE = pa.struct({"bytes": pa.binary(), "path": pa.string()})
_USUAL_FPS, _PICTURES_PER_EPISODE = 30, 4

NewFile = Callable[[str], Path]


class _Feature(NamedTuple):
    fields: list[Field]  # several are joined
    entry: dict[str, Any]  # of info.json


class LeRobotExport:
    """Some episodes of one split. Making it decides all that can be refused, and writes nothing."""

    def __init__(self, split: Split, episodes: str | None, fps: float | None, video: bool) -> None:
        self._split, self._notes, self._where = split, list[str](), split.store.where("")
        count = len(split.episodes)
        numbers = np.arange(count) if episodes is None else chosen_episodes(episodes, count, self._where)
        stored = ranges.union(split.clips.ranges)  # after --language-only, an episode is in pieces
        self._spans = ranges.intersect(split.episodes[numbers], stored)
        self._origins = [int(n) for n in numbers for _ in ranges.intersect(split.episodes[n, None], stored)]
        if not self._origins:
            raise ShardError(f"{self._where} stores no frame of these episodes")
        if not (fps := fps or split.metadata.get("fps")):
            self._notes.append(f"without a known rate or --fps, {_USUAL_FPS} steps a second are stated")
        self._fps = int(fps) if (fps := float(fps or _USUAL_FPS)).is_integer() else fps
        self._features = self._choose_features(video)
        self._tasks: dict[str, int] = {}
        self._sentences = self._choose_sentences()
        self._anew = Counter[str]()  # by camera, the frames that were encoded anew

    def summary(self) -> list[str]:
        frames = ranges.lengths(self._spans).sum()
        lines = [f"{counted(len(self._spans), 'episode')}, {counted(frames, 'frame')}"]
        for key, (fields, entry) in self._features.items():
            names = " + ".join(field.name for field in fields)
            said = [f"from {names}"] * (names != key)
            if entry["dtype"] in ("image", "video"):
                exact = entry["dtype"] == "image" or fields[0].dtype != np.uint8
                how = "without loss" if exact else "as H.264, with some loss"
                counts = {"copied": frames - self._anew[key], f"encoded anew {how}": self._anew[key]}
                said += [f"{counted(count, 'frame')} {fate}" for fate, count in counts.items() if count]
            lines += [f"{key}: {', '.join(said)}"] * bool(said)
        return lines + self._notes

    def _choose_features(self, as_video: bool) -> dict[str, _Feature]:
        """LeRobot feeds a policy every picture, and all that is named like an observation or an action."""
        split, space, features = self._split, obs_space_of(self._split.manifest, warn=False), {}
        rest, depths = dict(split.fields), split.metadata.get("depth", {})
        for key, group in (("observation.state", "state_obs"), ("action", "actions")):
            if fields := [split.fields[name] for name in space[group]]:
                features[key] = self._numbers(fields, flat=True)
                rest = {name: field for name, field in rest.items() if field not in fields}
            else:
                self._notes.append(f"there is no {key}, which LeRobot's policies need")
        lost = []
        for name, field in rest.items():
            key = name.replace("/", ".")
            is_depth = name in depths or (field.codec == "video" and field.dtype != np.uint8)
            if name in _COUNTERS or (name == "timestamp" and self._has_usual_times()):
                continue
            if is_depth or (name in space["rgb_obs"] and field.dtype == np.uint8):
                if not key.startswith("observation.") or "/" in name:
                    key = "observation.images." + re.sub(r"^(obs(ervations?)?\.)?(images\.)?", "", key)
                info = {"is_depth_map": is_depth, **depths.get(name, {})}
                feature = _camera(field, info, as_video)
            elif (
                (field.dtype == np.uint8 and len(field.shape) > 2)
                or name.startswith("annotation.")
                or field.dtype.kind == "c"
                or not field.frame_bytes
                or len(field.shape) > 5
            ):
                lost.append(name)
                continue
            else:
                taken = re.match(r"observation|action|(task|timestamp|language_(events|persistent))$", key)
                is_lerobots = name.startswith(("observation.", "action.")) and key not in features
                key, feature = f"extra.{key}" if taken and not is_lerobots else key, self._numbers([field])
            if features.setdefault(key, feature) is not feature:
                other = features[key].fields[0].name
                raise ShardError(f"{self._where}: {name} and {other} would both be {key}")
        if lost:
            self._notes.append(f"not carried over, being neither chosen cameras nor numbers: {listed(lost)}")
        if short := [field.name for fields, _ in features.values() for field in fields if field.short]:
            self._notes.append(f"an episode's last step has zeros for {listed(short)}, as it has no value")
        return features

    def _has_usual_times(self) -> bool:
        read = (self._split.read("timestamp", range(first, last + 1)) for first, last in self._spans.tolist())
        return all(np.abs(times.ravel() - np.arange(times.size) / self._fps).max() < 1e-4 for times in read)

    def _numbers(self, fields: list[Field], flat: bool = False) -> _Feature:
        size = sum(field.frame_bytes // field.dtype.itemsize for field in fields)
        shape = [size] if flat else list(fields[0].shape or (1,))
        names = [name for f in fields for name in self._split.metadata.get("names", {}).get(f.name, ())]
        dtype = np.result_type(*(field.dtype for field in fields)).name
        fits = [len(names)] == shape
        return _Feature(fields, {"dtype": dtype, "shape": shape, "names": names if fits else None})

    def _choose_sentences(self) -> tuple[np.ndarray, Sequence[str]]:
        sets = sorted(self._split.manifest.sentence_sets, key=lambda name: name != DEFAULT_SET)
        if sets[1:]:
            self._notes.append(f"the tasks are the sentences of {sets[0]}, and not of {listed(sets[1:])}")
        found = self._split.annotations(sets[0]) if sets else None
        spans = found.ranges if found else ranges.as_ranges([])
        if bare := ranges.lengths(ranges.subtract(self._spans, spans)).sum():
            self._notes.append(f"the task is empty for {counted(bare, 'frame')} without a sentence")
        if ranges.lengths(spans).sum() > ranges.lengths(ranges.union(spans)).sum():
            self._notes.append("where sentences overlap, a frame has the one that is listed last")
        return spans, found.texts if found else []

    def write(self, new_file: NewFile) -> Path:
        """Returns the file that must become info.json."""
        cameras = [key for key, feature in self._features.items() if feature.entry["dtype"] == "video"]
        videos = {key: _VideoFiles(new_file, key, self._fps) for key in cameras}
        rows, writer, files, index = [], None, -1, 0
        for episode, span in enumerate(tqdm(self._spans, "exporting", unit="episode")):
            ids, tasks = np.arange(span[0], span[1] + 1), self._tasks_of(*span)
            for part, table in enumerate(self._tables(ids, episode, index, tasks)):
                if not writer or (not part and Path(writer.where).stat().st_size > _FILE_BYTES):
                    writer, files = writer and writer.close(), files + 1
                    path = new_file(f"data/{_PLACE.format(**_place(files))}.parquet")
                    writer = pq.ParquetWriter(path, table.schema, compression="zstd")
                writer.write_table(table)
            row = {"episode_index": episode, "tasks": list(dict.fromkeys(tasks)), "length": len(ids)}
            row |= {"dataset_from_index": index, "dataset_to_index": (index := index + len(ids))}
            row |= _place(files, "data/") | _place(0, "meta/episodes/")
            for key, files_of_camera in videos.items():
                row |= self._add_video(key, files_of_camera, ids)
            for key, found in self._statistics(span[None], _PICTURES_PER_EPISODE).items():
                row |= {f"stats/{key}/{name}": value for name, value in found.items()}
            rows.append(row)
        assert writer is not None
        writer.close()
        for key, files_of_camera in videos.items():
            self._features[key].entry["info"] |= files_of_camera.finish()
        return self._write_meta(new_file, pa.Table.from_pylist(rows))

    def _tasks_of(self, first: int, last: int) -> list[str]:
        (spans, texts), tasks = self._sentences, np.full(last - first + 1, "", object)
        for row in np.flatnonzero((spans[:, 0] <= last) & (spans[:, 1] >= first)).tolist():
            tasks[max(0, spans[row, 0] - first) : spans[row, 1] - first + 1] = texts[row]
        return tasks.tolist()

    def _tables(self, ids: np.ndarray, episode: int, index: int, tasks: list[str]) -> Iterator[pa.Table]:
        """An episode's rows, as many at a time as memory allows."""
        columns = {key: each for key, each in self._features.items() if each.entry["dtype"] != "video"}
        size = sum(field.frame_bytes for fields, _ in columns.values() for field in fields)
        numbers = np.array([self._tasks.setdefault(task, len(self._tasks)) for task in tasks], np.int64)
        for steps in np.array_split(np.arange(len(ids)), min(len(ids), 1 + len(ids) * size // _GROUP_BYTES)):
            table = {key: self._column(key, ids[steps]) for key in columns}
            table["timestamp"] = (steps / self._fps).astype(np.float32)
            counters = steps, np.full_like(steps, episode), index + steps, numbers[steps]
            yield pa.table(table | dict(zip(_COUNTERS, counters)))

    def _column(self, key: str, ids: np.ndarray) -> pa.Array:
        fields, entry = self._features[key]
        if entry["dtype"] == "image":
            pictures = self._split.stored(fields[0].name, ids)
            return pa.array([{"bytes": self._picture(key, value)} for value in pictures], _PICTURE)
        parts = [self._split.read(field.name, ids).reshape(len(ids), -1) for field in fields]
        column = pa.array(np.concatenate(parts, axis=1).ravel())
        for side in reversed(entry["shape"]) if entry["shape"] != [1] else ():
            column = pa.FixedSizeListArray.from_arrays(column, side)
        return column

    def _picture(self, key: str, value: Value) -> bytes:
        """The stored file if LeRobot would read the same pixels from it, or else one that loses nothing."""
        if isinstance(value, StoredImage) and not value.bgr:
            with Image.open(io.BytesIO(value.data)) as image:
                if image.mode == "RGB" and image.getexif().get(ExifTags.Base.Orientation, 1) == 1:
                    return value.data
        array, file = channels_last(np.asarray(value)[None])[0], io.BytesIO()
        picture = Image.fromarray(array[..., 0] if array.shape[2] == 1 else array)
        picture.save(file, "PNG" if array.dtype.kind == "u" else "TIFF", compress_level=1)
        self._anew[key] += 1
        return file.getvalue()

    def _add_video(self, key: str, files: "_VideoFiles", ids: np.ndarray) -> dict[str, Any]:
        [field] = self._features[key].fields
        stored = self._split.stored(field.name, ids)
        if field.codec == "video":
            frames = [frame for frame in stored if isinstance(frame, VideoFrame)]
            if place := files.add(frames):
                return place
            stored = iter(frames)
        arrays = (channels_last(a[None])[0] if a.ndim > 2 else a for a in map(np.asarray, stored))
        video = encode_video(arrays, self._fps, lossless=False)
        self._anew[key] += len(ids)
        return files.add([video[number] for number in range(len(ids))])

    def _statistics(self, spans: np.ndarray, pictures: int) -> dict[str, dict[str, list[Any]]]:
        found, split, count = {}, self._split, int(ranges.lengths(spans).sum())
        for key, (fields, entry) in self._features.items():
            is_short = any(field.short for field in fields)
            known = ranges.subtract(spans, split.episodes[:, [1, 1]]) if is_short else spans
            if len(known) and "info" in entry:
                ids = ranges.frame_ids(known)
                picked = ids[np.linspace(0, len(ids) - 1, pictures, dtype=int)]
                rows = sampled_pixels(split, fields[0].name, np.c_[picked, picked])
                rows, shape = rows if entry["info"]["is_depth_map"] else rows / 255, [-1, 1, 1]
            elif len(known) and len(entry["shape"]) == 1:
                rows, shape = sampled_frames(split, [field.name for field in fields], known), [-1]
            else:
                continue
            values = feature_statistics([rows], [1]).items()
            found[key] = {name: each.reshape(shape).tolist() for name, each in values} | {"count": [count]}
        return found

    def _write_meta(self, new_file: NewFile, episodes: pa.Table) -> Path:
        values = {name: plain(column[self._origins]) for name, column in self._split.episode_values.items()}
        values["source_episode_index"] = values.pop("episode_index", self._origins)
        for name in sorted(values.keys() - set(episodes.column_names)):
            episodes = episodes.append_column(name, _values_column(values[name]))
        path = new_file(f"meta/episodes/{_PLACE.format(**_place(0))}.parquet")
        pq.write_table(episodes, path, compression="zstd")

        # LeRobot reads the tasks with pandas, which takes its index from this note.
        column = {"name": "task", "pandas_type": "unicode", "numpy_type": "object", "metadata": None}
        note = {"pandas": json.dumps({"index_columns": ["task"], "column_indexes": [], "columns": [column]})}
        tasks = pa.table({"task_index": list(self._tasks.values()), "task": list(self._tasks)}, metadata=note)
        pq.write_table(tasks, new_file("meta/tasks.parquet"))
        statistics = self._statistics(self._spans, 64)
        new_file("meta/stats.json").write_text(json.dumps(statistics, indent=1))
        if spoilt := [key for key, found in statistics.items() if not np.isfinite(found["mean"]).all()]:
            self._notes.append(f"NaN or infinity spoils the statistics of {listed(spoilt)}: see `check`")

        counters = {"timestamp": "float32", **dict.fromkeys(_COUNTERS, "int64")}
        features = {key: feature.entry for key, feature in self._features.items()}
        features |= {key: {"dtype": dtype, "shape": [1], "names": None} for key, dtype in counters.items()}
        info = {
            "codebase_version": "v3.0",
            "robot_type": self._split.metadata.get("robot_type"),
            "total_episodes": len(episodes),
            "total_frames": int(ranges.lengths(self._spans).sum()),
            "total_tasks": len(tasks),
            "chunks_size": _FILES_PER_CHUNK,
            "fps": self._fps,
            "splits": {"train": f"0:{len(episodes)}"},
            "data_path": f"data/{_PLACE}.parquet",
            "video_path": f"videos/{{video_key}}/{_PLACE}.mp4",
            "features": features,
        }
        (draft := new_file("meta/info.json.draft")).write_text(json.dumps(info, indent=1))
        return draft


def _camera(field: Field, info: dict[str, Any], as_video: bool) -> _Feature:
    shape, names = channels_last(np.empty((0, *field.shape))).shape[1:], ["height", "width", "channels"]
    is_video = field.codec == "video" or (as_video and shape[2] == 3 and not info["is_depth_map"])
    entry = {"dtype": "video" if is_video else "image", "shape": shape, "names": names, "info": info}
    return _Feature([field], entry)


def _values_column(values: list[Any]) -> pa.Array:
    """As JSON text where Arrow has no plain type for them."""
    with suppress(pa.ArrowException, OverflowError):
        if "struct" not in str((column := pa.array(values)).type):
            return column
    return pa.array(map(json.dumps, values))


def _place(number: int, prefix: str = "") -> dict[str, int]:
    return dict(zip((f"{prefix}chunk_index", f"{prefix}file_index"), divmod(number, _FILES_PER_CHUNK)))


class _VideoFiles:
    """One camera's files. An episode goes into the open one if it can, or else into the next."""

    def __init__(self, new_file: NewFile, key: str, fps: float) -> None:
        self._new_file, self._prefix, self._fps = new_file, f"videos/{key}/", fps
        self._open, self._number = JoinedVideo(), 0

    def add(self, frames: Sequence[VideoFrame]) -> dict[str, Any]:
        """The episode's entries in meta. There are none if its frames cannot be copied."""
        for video in (self._open, JoinedVideo())[:: 1 if self._open.size < _FILE_BYTES else -1]:
            if (first := video.add(frames)) is not None:
                if video is not self._open:
                    self.finish()
                    self._open, self._number = video, self._number + 1
                ends = {"from_timestamp": first, "to_timestamp": first + len(frames)}
                times = {self._prefix + key: frame / self._fps for key, frame in ends.items()}
                return _place(self._number, self._prefix) | times
        return {}

    def finish(self) -> dict[str, Any]:
        """Write the open file, and describe it as info.json does."""
        with self._new_file(f"{self._prefix}{_PLACE.format(**_place(self._number))}.mp4").open("wb") as file:
            self._open.write(file, self._fps)
        video = self._open.template
        context, (height, width, *colours) = video.stream.codec_context, video.shape
        return {
            "video.height": height,
            "video.width": width,
            "video.channels": 3 if colours else 1,
            "video.codec": context.codec.canonical_name,
            "video.pix_fmt": context.pix_fmt,
            "video.fps": self._fps,
            "has_audio": False,
        }
