"""One dataset as LeRobot sees it: its features, its episodes and its own statistics."""

import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from playshards.pipeline.lerobot.cache import say, shards_of
from playshards.pipeline.lerobot.mix_file import MixEntry
from playshards.shard_tools import ranges
from playshards.shard_tools.conversion.report import left_out_lines
from playshards.shard_tools.errors import ShardError, listed
from playshards.shard_tools.fields import LOSSLESS
from playshards.shard_tools.format.annotations import DEFAULT_SET, Annotations
from playshards.shard_tools.format.field_roles import channels_last, is_colour, obs_space_of
from playshards.shard_tools.format.split import Split
from playshards.shard_tools.sources.lerobot.description import INFO
from playshards.shard_tools.storage.locations import Location, shown

STATE, ACTION = "observation.state", "action"
COUNTERS = ("timestamp", "frame_index", "episode_index", "index", "task_index")
Feature = dict[str, Any]  # as in LeRobot's info.json


class StoredEpisode(NamedTuple):
    split: Split
    row: int
    first: int
    length: int
    tasks: list[str]


def is_camera(feature: Feature) -> bool:
    return feature["dtype"] in ("video", "image")


def is_depth(feature: Feature) -> bool:
    info = {**(feature.get("video_info") or {}), **(feature.get("info") or {})}
    return bool(info.get("is_depth_map") or info.get("video.is_depth_map"))


def _sentences_of(split: Split) -> Annotations:
    if not (sets := [name for name, entry in split.manifest.annotations.items() if entry.sentences]):
        return Annotations(ranges.as_ranges([]), [], [], np.empty((0, 1, 0), np.float32))
    return split.annotations(DEFAULT_SET if DEFAULT_SET in sets else sets[0])


class DatasetView:
    """`features` describes each key of a sample, and `fields` names the stored fields that make it."""

    def __init__(self, entry: MixEntry, cache_dir: Location | None, jobs: int) -> None:
        self.entry, self.name = entry, shown(entry.source)
        splits = [Split(location) for location in shards_of(entry.source, cache_dir, jobs)]
        source, first = entry.source, splits[0]
        self.folder = source if isinstance(source, Path) and (source / INFO).exists() else None
        self.info = json.loads((self.folder / INFO).read_bytes()) if self.folder else {}
        converted = "episode_index" in first.episode_values and "robot_type" in first.metadata
        self.from_lerobot = bool(self.info) or converted
        self.splits = self._chosen_splits(splits)
        self._split = self.splits[0]
        self.metadata = self._split.metadata
        self.sentences = {split: _sentences_of(split) for split in self.splits}
        self.fields = self._keyed_fields()
        self.features = {key: self._feature(key, names) for key, names in self.fields.items()}
        self.episodes = self._stored_episodes()
        self.total_episodes = max(int(self.info.get("total_episodes", 0)), max(self.episodes) + 1)
        if not self.from_lerobot:
            lines = [f"{key}: {' + '.join(names)}" for key, names in self.fields.items()]
            used = {name for names in self.fields.values() for name in names}
            lines.append(f"unused: {listed(name for name in self._split.fields if name not in used)}")
            say("\n  ".join([f"the keys of {self.name} come from these fields", *lines]))

    def check_episodes(self, numbers: Sequence[int]) -> None:
        if absent := [number for number in numbers if number not in self.episodes]:
            causes = left_out_lines(entry for split in self.splits for entry in split.manifest.left_out)
            problem = f"{self.name} lacks the episodes {listed(absent)}. Choose the episodes without them."
            raise ShardError("\n".join([problem, *causes[:10]]))

    def own_statistics(self) -> dict[str, dict[str, np.ndarray]]:
        """What LeRobot would load, or what its migration would make of version 2.1's."""
        if not self.folder:
            return {}
        file, lines = self.folder / "meta/stats.json", self.folder / "meta/episodes_stats.jsonl"
        if self.info["codebase_version"] == "v2.1" and lines.exists():
            episodes = [json.loads(line)["stats"] for line in lines.read_bytes().splitlines() if line.strip()]
            names = dict.fromkeys(name for episode in episodes for name in episode)
            found = {name: _pooled([each[name] for each in episodes if name in each]) for name in names}
        else:
            found = json.loads(file.read_bytes()) if file.exists() else {}
        return {
            key: {kind: np.atleast_1d(np.array(values)) for kind, values in found[names[0]].items()}
            for key, names in self.fields.items()
            if len(names) == 1 and names[0] in found
        }

    def _chosen_splits(self, splits: list[Split]) -> list[Split]:
        if self.entry.split is None and (self.from_lerobot or len(splits) == 1):
            return splits  # LeRobot trains on every episode, whatever its split
        wanted = [self.entry.split] if self.entry.split else ["train", "training"]
        if not (chosen := [split for split in splits if split.manifest.split in wanted]):
            names = listed(split.manifest.split for split in splits)
            raise ShardError(f"{self.name} has the splits {names}: choose a `split` in a mixture's file")
        return chosen[:1]

    def _stored_episodes(self) -> dict[int, StoredEpisode]:
        episodes: dict[int, StoredEpisode] = {}
        for split, sentences in self.sentences.items():
            if self.folder and (cut := [gap for gap in split.manifest.left_out if gap["kind"] == "frames"]):
                advice = "To train around them, convert it with --skip-bad-frames, and give the shards."
                raise ShardError("\n".join([f"{self.name} has bad frames. {advice}", *left_out_lines(cut)]))
            values = split.episode_values if self.from_lerobot else {}
            numbers = list(values.get("episode_index", ()))
            if None in numbers or len(set(numbers)) != len(split.episodes):  # episodes were cut, or added
                numbers = list(range(len(episodes), len(episodes) + len(split.episodes)))
            order = np.argsort(sentences.ranges[:, 0], kind="stable")
            bounds = np.searchsorted(sentences.ranges[order, 0], split.episodes + np.array([0, 1]))
            lengths = ranges.lengths(split.episodes) - self._ends_without_action(split)
            for row, (first, length) in enumerate(zip(split.episodes[:, 0].tolist(), lengths.tolist())):
                tasks = values["tasks"][row] if "tasks" in values else None
                if tasks is None:
                    tasks = dict.fromkeys(sentences.texts[n] for n in order[slice(*bounds[row])])
                texts = [tasks] if isinstance(tasks, str) else list(map(str, tasks))
                episodes.setdefault(int(numbers[row]), StoredEpisode(split, row, first, length, texts))
        return dict(sorted(episodes.items()))

    def _ends_without_action(self, split: Split) -> np.ndarray:
        """Whether each episode's last step has no action, or one that RLDS calls invalid."""
        ends = np.full(len(split.episodes), any(split.field(n).short for n in self.fields.get(ACTION, ())))
        if "is_last" in split.fields and not self.from_lerobot:
            ends |= split.read("is_last", split.episodes[:, 1]).reshape(len(ends), -1).any(1)
        if ends.any():
            say(f"in {self.name}, {ends.sum():,} last steps have no valid action, and are left out")
        return ends

    def _keyed_fields(self) -> dict[str, list[str]]:
        stored = self._split.fields
        if self.from_lerobot:
            keyed = {name: [name] for name in self.info.get("features", stored)}
        else:
            space = obs_space_of(self._split.manifest, warn=False)
            cameras = [name for name in space["rgb_obs"] if is_colour(stored[name])]
            keyed = {STATE: space["state_obs"], ACTION: space["actions"]}
            keyed |= {_camera_key(name, cameras): [name] for name in cameras}
        joined = {STATE: self.entry.state, ACTION: self.entry.action}
        keyed |= {key: list(names) for key, names in joined.items() if names is not None}
        renamed = {}
        for old, new in self.entry.rename.items():
            key = old if old in keyed else next((key for key in keyed if keyed[key] == [old]), old)
            if key not in keyed and old not in stored:
                known = listed(dict.fromkeys([*keyed, *stored]))
                raise ShardError(f"rename has {old!r}, but {self.name} has only {known}")
            renamed[key] = new
            keyed.setdefault(key, [old])
        fields = {}
        for old, names in keyed.items():
            if names and (new := renamed.get(old, old)) and (new not in COUNTERS or names[0] in stored):
                if new in fields:
                    raise ShardError(f"rename gives two features of {self.name} one name: {new}")
                fields[new] = names
        return fields

    def _feature(self, key: str, names: list[str]) -> Feature:
        """The files decide shapes, since recorders often declare them wrongly."""
        split, name = self._split, names[0]
        declared = self.info.get("features", {}).get(name, {}) if len(names) == 1 else {}
        if name not in split.fields and declared:
            texts = [each.episode_values.get(name, [None]) for each in self.splits]
            if declared["dtype"] == "string" and all(isinstance(t, str) for own in texts for t in own):
                return {**declared, "shape": (1,)}
            raise ShardError(
                f"the feature {name!r} of {self.name}, of dtype {declared['dtype']}, cannot be loaded. "
                f"To train without it, list the dataset in a mixture's file with `rename: {{{name}: null}}`"
            )
        fields = [split.field(name) for name in names]
        space, first = obs_space_of(split.manifest, warn=False), fields[0]
        depths = self.metadata.get("depth") or {}
        pictured = first.codec != LOSSLESS or name in (*space["rgb_obs"], *space["depth_obs"], *depths)
        if is_camera(declared) if declared else pictured and key not in (STATE, ACTION):
            in_video = first.codec == "video" or first.lossy or not self.from_lerobot
            camera = {"dtype": "video" if in_video else "image", **declared}
            if not declared and name in (*depths, *space["depth_obs"]):
                camera["info"] = {**depths.get(name, {}), "is_depth_map": True}
            shape = channels_last(np.empty((0, *first.shape))).shape[1:]
            return {**camera, "shape": shape, "names": ["height", "width", "channels"]}
        whole = first.dtype.kind != "f" and not str(declared.get("dtype")).startswith("float")
        if key in (STATE, ACTION) and not (self.from_lerobot and len(names) == 1):
            whole, shape = False, (sum(int(np.prod(each.shape)) for each in fields),)
        else:
            shape = first.shape or (1,)
        labels = (self.metadata.get("names") or {}).get(name) if len(names) == 1 else None
        dtype = first.dtype.name if whole else "float32"
        return {"names": labels, **declared, "dtype": dtype, "shape": shape}


def _camera_key(name: str, cameras: list[str]) -> str:
    """Policies know a camera by this prefix."""
    if name.startswith("observation.image"):
        return name
    ends = [camera.rpartition("/")[2] for camera in cameras]
    short = name.rpartition("/")[2] if len(set(ends)) == len(ends) else name
    return "observation.images." + re.sub(r"\W", "_", short)


def _pooled(episodes: list[dict[str, Any]]) -> dict[str, np.ndarray]:
    low, high, mean, std, count = (
        np.array([episode[kind] for episode in episodes]) for kind in ("min", "max", "mean", "std", "count")
    )
    overall = np.average(mean, 0, count.ravel())
    spread = np.sqrt(np.average(std**2 + (mean - overall) ** 2, 0, count.ravel()))
    return {"min": low.min(0), "max": high.max(0), "mean": overall, "std": spread, "count": count.sum(0)}
