"""One dataset, found and opened, under LeRobot's keys and episode numbers."""

import json
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from playshards.pipeline.training import features, keys
from playshards.pipeline.training.features import Feature
from playshards.pipeline.training.keys import ACTION, STATE
from playshards.pipeline.training.messages import say
from playshards.pipeline.training.mixture_file import Entry
from playshards.shard_tools import ranges
from playshards.shard_tools.conversion.cache import is_cached, shards_of
from playshards.shard_tools.conversion.report import left_out_lines
from playshards.shard_tools.errors import MALFORMED, ShardError, listed
from playshards.shard_tools.format.annotations import DEFAULT_SET, Annotations
from playshards.shard_tools.format.split import Split
from playshards.shard_tools.sources.frame_texts import FrameTexts
from playshards.shard_tools.sources.hub import find_source
from playshards.shard_tools.sources.lerobot.description import INFO
from playshards.shard_tools.storage.kept import cache_home
from playshards.shard_tools.storage.locations import Location


@dataclass
class StoredEpisode:
    """An episode up to its last valid action. `first` is a frame id, and `index` is LeRobot's for it."""

    split: Split
    first: int
    length: int
    index: int
    tasks: list[str]


class KeyedDataset:
    """The shards of one entry. A source is converted into the cache first.

    Args:
        excluded: The numbers of episodes to leave out of those that the entry chooses.
        as_in_version_1: As for `TrainingData`.

    Attributes:
        splits: The splits in use. LeRobot trains on all of its own, and of other data one is used.
        info: The info.json of a LeRobot dataset, and otherwise empty.
        fields: The stored fields that make each key.
        features: What each key holds.
        episodes: The `StoredEpisode`s, by number.
        chosen: The numbers of the episodes to use.
    """

    def __init__(
        self,
        entry: Entry,
        excluded: Collection[int] = (),
        cache_dir: Location | None = None,
        jobs: int = 1,
        as_in_version_1: bool = False,
    ) -> None:
        self.entry = entry
        self.name = entry.name
        self._as_in_version_1 = as_in_version_1
        find = partial(find_source, entry.root, entry.repo_id, entry.revision, entry.subfolder)
        wanted = entry.episodes
        if wanted is None and excluded:
            wanted = _declared_episodes(find(episodes=[]))
        if wanted is not None:
            wanted = [number for number in dict.fromkeys(wanted) if number not in excluded]
            self._refuse_none(wanted)
        self.source = find(episodes=wanted)
        if as_in_version_1 and wanted is not None:
            # In a cache of its own, since one that has some of the episodes would group the tars otherwise.
            locations = shards_of(self.source, Path(cache_dir or cache_home() / "converted") / "whole", jobs)
        else:
            locations = shards_of(self.source, cache_dir, jobs, episodes=wanted)
        if not locations:
            raise ShardError(f"{self.name} lacks the episodes {listed(wanted or ())}")
        self.is_converted = is_cached(locations[0])

        splits = [Split(location) for location in locations]
        self.declared = splits[0].metadata.get("lerobot") or {}
        self.info = self.declared.get("info", {})
        has_lerobots_metadata = bool(self.declared) or "robot_type" in splits[0].metadata
        self.from_lerobot = has_lerobots_metadata and "episode_index" in splits[0].episode_values
        self.splits = self._chosen_splits(splits)
        self.sentences = {split: _sentences_of(split) for split in self.splits}

        self.fields = self._keyed_fields()
        self.features = {key: self._feature(key, names) for key, names in self.fields.items()}
        self.episodes = self._stored_episodes(wanted)
        self.chosen = self._chosen_episodes(wanted, excluded)
        self.total_episodes = max(self.info.get("total_episodes", 0), max(self.episodes) + 1)
        if unknown := [number for number in excluded if not 0 <= number < self.total_episodes]:
            say(f"{self.name} has no episodes {listed(sorted(unknown))} to exclude")
        ends = [episode.index + episode.length for episode in self.episodes.values()]
        self.total_frames = max(self.info.get("total_frames", 0), *ends)

    @property
    def is_lerobot_source(self) -> bool:
        """Whether the user named a dataset that LeRobot could read, and not shards of one."""
        return self.is_converted and self.from_lerobot

    def usual_keys(self) -> dict[str, str]:
        """For keys that policies do not know, such as openpi's `actions`, the ones that they do."""
        if not self.from_lerobot:
            return {}
        return keys.usual_keys(self.fields, self.splits[0])

    def rename(self, new_keys: dict[str, str]) -> None:
        self.fields = {new_keys.get(key, key): names for key, names in self.fields.items()}
        self.features = {new_keys.get(key, key): feature for key, feature in self.features.items()}

    def was_resized(self, key: str) -> bool:
        """Whether a camera is stored at another size than it was recorded in."""
        return bool(self.splits[0].field(self.fields[key][0]).resized_from)

    def video(self, key: str) -> dict[str, Any]:
        """The `decoder`, `degrees` and `full_range` of a camera that LeRobot stored as video."""
        return self.declared.get("videos", {}).get(self.fields[key][0], {})

    def _refuse_none(self, numbers: Sequence[int]) -> None:
        if not numbers:
            raise ValueError(f"no episode of {self.name} is chosen")

    def _chosen_splits(self, splits: list[Split]) -> list[Split]:
        wanted = ["train", "training"]
        if self.entry.split:
            wanted = [self.entry.split]
        elif self.from_lerobot or len(splits) == 1:
            return splits
        for split in splits:
            if split.manifest.split in wanted:
                return [split]
        names = listed(split.manifest.split for split in splits)
        raise ShardError(f"{self.name} has the splits {names}: choose a `split` in a mixture's file")

    def _keyed_fields(self) -> keys.KeyedFields:
        split = self.splits[0]
        if not self.from_lerobot:
            return keys.with_entry_applied(keys.keys_of_other_data(split), self.entry, split)
        names = list(self.info.get("features", ()))
        if not self.is_converted:  # shards may have lost fields, or gained some
            stored = [*split.fields, *FrameTexts.columns(split)]
            names = [name for name in dict.fromkeys(names + stored) if name in stored]
        return keys.with_entry_applied(keys.keys_of_lerobot_data(split, names), self.entry, split)

    def _feature(self, key: str, names: list[str]) -> Feature:
        split = self.splits[0]
        name = names[0]
        is_vector = key in (STATE, ACTION)
        if is_vector and (len(names) > 1 or not self.from_lerobot):
            return features.joined_feature(split, names)

        declared = self.info.get("features", {}).get(name, {})
        if name in FrameTexts.columns(split):
            return {"dtype": "string", "names": None, **declared, "shape": (1,)}
        if declared and name not in split.fields:
            raise ShardError(
                f"the feature {name!r} of {self.name}, of dtype {declared['dtype']}, cannot be loaded. "
                f"To train without it, list the dataset in a mixture's file with `rename: {{{name}: null}}`"
            )
        if declared:
            is_camera = features.is_camera(declared)
        else:
            is_camera = not is_vector and features.holds_pictures(split, name)
        if not is_camera:
            return features.stored_feature(split, name, declared)

        camera = features.camera_feature(split, name, declared, self.from_lerobot)
        if self.video(key).get("degrees", 0) % 180:  # LeRobot does not turn the pictures
            height, width, channels = camera["shape"]
            camera["shape"] = (width, height, channels)
        return camera

    def _stored_episodes(self, wanted: Sequence[int] | None) -> dict[int, StoredEpisode]:
        episodes: dict[int, StoredEpisode] = {}
        for split in self.splits:
            firsts = split.episodes[:, 0]
            lengths = self._last_frames(split) - firsts + 1
            rows = zip(firsts.tolist(), lengths.tolist(), self._episode_tasks(split))
            for number, (first, length, tasks) in zip(self._numbers(split, len(episodes)), rows):
                episodes.setdefault(number, StoredEpisode(split, first, length, first, tasks))
        if self.is_converted and wanted is not None:  # what else the cache happens to hold must not matter
            episodes = {number: episodes[number] for number in wanted if number in episodes}

        episodes = dict(sorted(episodes.items()))
        if not self.is_lerobot_source:  # whose frame ids are its indices, whichever episodes are there
            index = 0
            for episode in episodes.values():
                episode.index = index
                index += episode.length
        return episodes

    def _numbers(self, split: Split, first_free: int) -> list[int]:
        """The number by which the user knows each of a split's episodes."""
        if self.from_lerobot:
            numbers = split.episode_values["episode_index"].tolist()
            if None not in numbers and len(set(numbers)) == len(numbers):  # else some were cut, or added
                return numbers
        elif self.is_converted and "episodes" in split.manifest.choices:
            return list(split.manifest.choices["episodes"])
        return list(range(first_free, first_free + len(split.episodes)))

    def _last_frames(self, split: Split) -> np.ndarray:
        """LeRobot's episodes have an action in every step, so ours end at their last valid one."""
        lasts = split.episodes[:, 1]
        for name in self.fields.get(ACTION, ()):
            # Version 1 knew only these two signs. Its windows leave out the other steps all the same.
            if not self._as_in_version_1 or split.field(name).short or "is_last" in split.fields:
                lasts = np.minimum(lasts, split.last_valid(name))
        if count := np.count_nonzero(lasts < split.episodes[:, 1]):
            say(f"in {self.name}, {count:,} last steps have no valid action, and are left out")
        return lasts

    def _episode_tasks(self, split: Split) -> list[list[str]]:
        """What LeRobot lists as each episode's tasks, or else the episode's sentences."""
        sentences = self.sentences[split]
        order = np.argsort(sentences.ranges[:, 0], kind="stable")
        bounds = np.searchsorted(sentences.ranges[order, 0], split.episodes + np.array([0, 1]))
        found = [list(dict.fromkeys(sentences.texts[n] for n in order[begin:end])) for begin, end in bounds]
        if self.from_lerobot:
            for row, tasks in enumerate(split.episode_values.get("tasks", ())):
                if tasks is not None:
                    found[row] = [str(task) for task in np.atleast_1d(tasks)]
        return found

    def _chosen_episodes(self, wanted: Sequence[int] | None, excluded: Collection[int]) -> list[int]:
        if (
            wanted is None
            and self.is_lerobot_source
            and "total_episodes" in self.info
            and not self.entry.split
        ):
            wanted = range(self.info["total_episodes"])
        elif wanted is None:
            wanted = list(self.episodes)
        chosen = [number for number in wanted if number not in excluded]
        if absent := [number for number in chosen if number not in self.episodes]:
            causes = left_out_lines(entry for split in self.splits for entry in split.manifest.left_out)
            problem = f"{self.name} lacks the episodes {listed(absent)}. Choose the episodes without them."
            raise ShardError("\n".join([problem, *causes[:10]]))
        self._refuse_none(chosen)
        return chosen

    def tell_keys(self) -> None:
        """Says which fields make the keys, and where the samples differ from LeRobot's."""
        if self.from_lerobot:
            lines = [f"{key}: {' + '.join(names)}" for key, names in self.fields.items() if names != [key]]
        else:
            lines = [f"{key}: {' + '.join(names)}" for key, names in self.fields.items()]
            used = {name for names in self.fields.values() for name in names}
            lines.append(f"unused: {listed(name for name in self.splits[0].fields if name not in used)}")
        if lines:
            say(f"the keys of {self.name} come from these fields", *lines)
        for key in self.fields:
            video = self.video(key)
            if video.get("full_range") and video["decoder"] in ("av1", "libdav1d", "libaom-av1"):
                say(
                    f"{key} of {self.name} is AV1 in full range, and its samples have the colours that the "
                    "camera saw. LeRobot's own decoder takes it for limited range, and gives more contrast"
                )


def _declared_episodes(source: Location) -> range | None:
    """The numbers of a LeRobot dataset's episodes. Other formats do not tell theirs before they are read."""
    if isinstance(source, Path) and (source / INFO).is_file():
        with suppress(*MALFORMED):  # converting it names the fault
            return range(json.loads((source / INFO).read_bytes())["total_episodes"])
    return None


def _sentences_of(split: Split) -> Annotations:
    """The sentences that become `task`."""
    sets = [name for name, entry in split.manifest.annotations.items() if entry.sentences]
    if DEFAULT_SET in sets:
        return split.annotations(DEFAULT_SET)
    if sets and "lerobot" not in split.metadata:  # whose other sets hold its columns of text
        return split.annotations(sets[0])
    return Annotations(ranges.as_ranges([]), [], [], np.empty((0, 1, 0), np.float32))
