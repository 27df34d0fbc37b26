"""`TrainingData`: one dataset or a mixture, with one set of keys, one clock and one list of tasks."""

import math
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from playshards.pipeline.training.features import Feature, Size, is_camera, met, parse_picture_size
from playshards.pipeline.training.keyed_dataset import KeyedDataset
from playshards.pipeline.training.keys import ACTION, COUNTERS
from playshards.pipeline.training.messages import say
from playshards.pipeline.training.mixture_file import (
    OWN_RATES,
    Entry,
    is_mixture_file,
    is_rate,
    read_mixture_file,
)
from playshards.shard_tools import ranges
from playshards.shard_tools.errors import listed
from playshards.shard_tools.storage.locations import Location, shown

Episodes = list[list[int]]  # for each dataset, the numbers of some of its episodes


class Rate(NamedTuple):
    """A dataset's frames a second, as it is stored and in its samples. None is unknown."""

    stored: float | None
    sampled: float | None


class TrainingData:
    """Finds the data, converts what is needed, and opens it.

    Args:
        root, repo_id, revision, subfolder: As LeRobot's flags. A mixture's file may stand for the root.
        episodes, exclude_episodes: Which episodes of a lone dataset to use.
        fps: The rate of data that records none. If all of it has one, the rate of the samples.
        rename_map: For a LeRobot policy, the keys that its trainer renames, if any. Other keys that it does
            not know, such as openpi's `actions`, then get the usual names. With None, samples have both.
        cache_dir, jobs: Where sources are converted to, and by how many processes.
        as_in_version_1: Whether to open the data so that a loader state of version 1 fits it. Sources are
            then converted whole, and a mixture does not read the stored counters.

    Attributes:
        datasets: A `KeyedDataset` for each entry.
        features: Each key's `dtype`, `shape` and `names`, as in LeRobot's info.json.
        aliases: The usual key for each that was kept as it is stored. Samples have both.
        fps: The rate of the first dataset's samples, or None if it is unknown.
        tasks: The sentences.
    """

    def __init__(
        self,
        root: Location | None,
        repo_id: str | None = None,
        revision: str | None = None,
        subfolder: str | None = None,
        *,
        episodes: Sequence[int] | None = None,
        exclude_episodes: Collection[int] = (),
        fps: float | None = None,
        rename_map: Mapping[str, str] | None = None,
        cache_dir: Location | None = None,
        jobs: int = 1,
        as_in_version_1: bool = False,
    ) -> None:
        if not (fps is None or is_rate(fps)):
            raise ValueError(f"fps={fps!r} must be above 0")
        entries, self.file_fps = _entries(root, repo_id, revision, subfolder)
        if episodes is not None or exclude_episodes:
            if len(entries) > 1 or entries[0].episodes is not None:
                raise ValueError(
                    "a mixture takes no episodes or exclude_episodes: list `episodes` in its file"
                )
            entries = [replace(entries[0], episodes=episodes)]

        excluded = set(exclude_episodes)
        self.as_in_version_1 = as_in_version_1
        self.datasets = [KeyedDataset(entry, excluded, cache_dir, jobs, as_in_version_1) for entry in entries]
        self.mixed = len(entries) > 1
        self.letterbox = False
        self.aliases = self._settle_keys(rename_map)
        for dataset in self.datasets:
            dataset.tell_keys()
        self.rates = _rates(self.datasets, self.file_fps, fps)
        self.fps = self.rates[0].sampled
        self.features = self._joined_features()
        self.tasks = self._tasks()

        # Episodes and frames are numbered on from one dataset to the next.
        self.first_episodes = np.cumsum([0, *(each.total_episodes for each in self.datasets)]).tolist()
        self.first_indices = np.cumsum([0, *(each.total_frames for each in self.datasets)]).tolist()

    @property
    def camera_keys(self) -> list[str]:
        return [key for key, feature in self.features.items() if is_camera(feature)]

    @property
    def chosen(self) -> Episodes:
        return [dataset.chosen for dataset in self.datasets]

    def resize(self, sizes: Size | Mapping[str, Size], letterbox: bool = False) -> None:
        """Gives all cameras one size, or some each their own. `letterbox` keeps the aspect, and pads."""
        self.letterbox = letterbox
        if not isinstance(sizes, Mapping):
            sizes = dict.fromkeys(self.camera_keys, parse_picture_size(sizes))
        if unknown := sizes.keys() - set(self.camera_keys):
            raise ValueError(f"resize has {listed(unknown)}, but the cameras are {listed(self.camera_keys)}")
        for key, size in sizes.items():
            channels = self.features[key]["shape"][2]
            self.features[key] = {**self.features[key], "shape": (*parse_picture_size(size), channels)}

    def keep_keys(self, keys: Collection[str]) -> None:
        """Leaves all other features unread, apart from the counters. Cameras then come as uint8."""
        kept = {key: feature for key, feature in self.features.items() if key in keys or key in COUNTERS}
        self.features = _with_cameras_as_bytes(kept)
        self.aliases = {own: usual for own, usual in self.aliases.items() if own in kept}

    def keep_features(self, saved: Mapping[str, Feature], mixed: bool) -> None:
        """Gives samples the features that a resumed policy was made for, whichever datasets came or went."""
        features = {key: {**feature, "shape": tuple(feature["shape"])} for key, feature in saved.items()}
        for dataset in self.datasets:
            for key in dataset.features.keys() & features.keys():
                needed = met(features[key], dataset.features[key], key, dataset.name)["shape"]
                if needed != features[key]["shape"]:
                    raise ValueError(
                        f"{key} has {needed[0]} columns in {dataset.name}, but the policy was made for "
                        f"{features[key]['shape'][0]}. Leave that dataset out, or begin a new run"
                    )
        if unused := [key for key in self.features if key not in features and key not in COUNTERS]:
            say(f"the policy was made without {listed(unused)}, so they are not loaded")
        self.mixed = self.mixed or mixed
        if self.mixed:
            features = _with_cameras_as_bytes(features)
        self.features = self._with_counters(features)

    def held_out(self, share: float) -> tuple[Episodes, Episodes]:
        """The episodes to train on, and as in LeRobot each task's last ones, for evaluation."""
        training: Episodes = []
        evaluation: Episodes = []
        for dataset in self.datasets:
            by_task = defaultdict(list)
            for number in dataset.chosen:
                first_task = "".join(dataset.episodes[number].tasks[:1])
                by_task[first_task].append(number)
            training.append([])
            evaluation.append([])
            for numbers in by_task.values():
                cut = len(numbers) - math.ceil(len(numbers) * share)
                training[-1] += numbers[:cut]
                evaluation[-1] += numbers[cut:]
            if not training[-1]:
                raise ValueError(f"eval_split={share} leaves no episode of {dataset.name} to train on")
        return training, evaluation

    def _settle_keys(self, rename_map: Mapping[str, str] | None) -> dict[str, str]:
        """Renames the keys that policies do not know, or else returns their usual ones as aliases."""
        aliases: dict[str, str] = {}
        for dataset in self.datasets:
            if dataset.fields.get(ACTION) == [ACTION]:
                continue  # it follows LeRobot's names, so any other key is meant
            usual = dataset.usual_keys()
            if rename_map is None and not any(ACTION in each.fields for each in self.datasets):
                aliases |= usual
            elif not self.as_in_version_1:
                taken = {*(rename_map or {}), *(rename_map or {}).values()}
                dataset.rename({own: new for own, new in usual.items() if not {own, new} & taken})
        return aliases

    def _joined_features(self) -> dict[str, Feature]:
        features: dict[str, Feature] = {}
        for dataset in self.datasets:
            for key, feature in dataset.features.items():
                features[key] = met(features.get(key, feature), feature, key, dataset.name)
        if self.mixed:
            features = _with_cameras_as_bytes(features)
        return self._with_counters(features)

    def _with_counters(self, features: dict[str, Feature]) -> dict[str, Feature]:
        for key in COUNTERS:
            if self.mixed or key not in features:
                features[key] = {"dtype": "int64", "shape": (1,), "names": None}
        features["timestamp"] = {**features["timestamp"], "dtype": "float32"}
        if not all(rate.stored for rate in self.rates):
            del features["timestamp"]
        return features

    def _tasks(self) -> list[str]:
        texts = []
        has_gaps = False
        for dataset in self.datasets:
            for split, sentences in dataset.sentences.items():
                texts += sentences.texts
                has_gaps |= not ranges.covered(split.episodes, sentences.ranges).all()
        if has_gaps:
            texts.append("")
        return list(dict.fromkeys(texts))


def _entries(
    root: Location | None, repo_id: str | None, revision: str | None, subfolder: str | None
) -> tuple[list[Entry], float | str | None]:
    """The datasets that these flags name, and the `fps` of their file if there is one."""
    name = root or repo_id or ""
    if not is_mixture_file(name):
        return [Entry(shown(name), root, repo_id, revision, subfolder)], None
    if revision or subfolder:
        raise ValueError("a mixture takes no revision or subfolder: give them in its file's entries")
    return read_mixture_file(Path(name).expanduser())


def _with_cameras_as_bytes(features: dict[str, Feature]) -> dict[str, Feature]:
    """Video comes as uint8, and other pictures as float32. Cameras that share a batch must agree."""
    for key, feature in features.items():
        if is_camera(feature):
            features[key] = {**feature, "dtype": "video"}
    return features


def _rates(datasets: list[KeyedDataset], file_fps: float | str | None, fps: float | None) -> list[Rate]:
    """An `fps` of an entry or of the caller states a rate that is unknown, and changes one that is known."""
    recorded_rates = [dataset.splits[0].meaning.fps for dataset in datasets]
    stated_rates = [recorded or each.entry.fps for recorded, each in zip(recorded_rates, datasets)]
    clock = None
    if not isinstance(file_fps, str):
        clock = file_fps
    if fps and all(stated_rates):
        if file_fps is None:
            clock = fps
        elif fps not in (file_fps, *stated_rates):
            raise ValueError(f"fps={fps:g} contradicts `fps: {file_fps}` in the mixture's file. Drop one")

    rates = []
    for dataset, recorded, stated in zip(datasets, recorded_rates, stated_rates):
        stored = stated or fps
        if clock and not stored:
            raise ValueError(
                f"{dataset.name} records no frame rate, so it cannot be brought to {clock:g} frames a "
                f"second. Give its own rate as `fps` in its entry, or put `fps: {OWN_RATES}` at the top"
            )
        if clock and recorded and dataset.entry.fps not in (None, recorded, clock):
            raise ValueError(
                f"{dataset.name} was recorded at {recorded:g} frames a second and is wanted at {clock:g}, "
                f"but its entry says `fps: {dataset.entry.fps}`. Leave that out"
            )
        rates.append(Rate(stored, clock or dataset.entry.fps or stored))
    return rates
