"""One dataset or a mixture as a policy sees it: one set of features, episodes, tasks and statistics."""

import math
import re
from collections import defaultdict
from collections.abc import Container, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch

from playshards.pipeline import process_rgb
from playshards.pipeline.lerobot.cache import say
from playshards.pipeline.lerobot.cameras import distances, holds_distances, unit_factor
from playshards.pipeline.lerobot.mix_file import MixEntry, read_mixture
from playshards.pipeline.lerobot.view import ACTION, COUNTERS, STATE, DatasetView, is_camera, is_depth
from playshards.shard_tools import ranges
from playshards.shard_tools.errors import ShardError, listed
from playshards.shard_tools.format import feature_statistics as measuring
from playshards.shard_tools.format.split import Split
from playshards.shard_tools.storage.locations import Location

Size = str | Sequence[int]
USUAL_FPS = 30


class Corpus:
    """What LeRobot calls `meta`. In a mixture, episodes and frames are numbered on from dataset to dataset.

    Attributes:
        features: Each key's `dtype`, `shape` and `names`, as in LeRobot's info.json.
        camera_keys: The keys of the cameras, depth included.
        fps: The frame rate of the first dataset.
        tasks: The sentences.
        stats: Each key's statistics, for a normaliser.
    """

    def __init__(
        self,
        source: Location,
        resize: Size | Mapping[str, Size] | None = None,
        depth_unit: str = "mm",
        fps: float | None = None,
        cache_dir: Location | None = None,
        jobs: int = 1,
    ) -> None:
        if depth_unit not in ("m", "mm"):
            raise ValueError(f'depth_output_unit={depth_unit!r} must be "m" or "mm"')
        if not (fps is None or 0 < fps < math.inf):
            raise ValueError(f"fps={fps!r} must be above 0")
        sizes = {k: _size(s) for k, s in resize.items()} if isinstance(resize, Mapping) else {}
        size = None if resize is None or isinstance(resize, Mapping) else _size(resize)
        listing = isinstance(source, Path) and source.suffix.lower() in (".yaml", ".yml")
        entries = read_mixture(Path(source)) if listing else [MixEntry(source)]
        self.views = views = [DatasetView(entry, cache_dir, jobs) for entry in entries]
        self.mixed, self.depth_unit = len(views) > 1, depth_unit

        self.rates = [view.metadata.get("fps") or fps or USUAL_FPS for view in views]
        self.fps, self.knows_fps = self.rates[0], bool(fps or views[0].metadata.get("fps"))
        if fps and fps not in self.rates:
            raise ValueError(f"fps={fps:g} is for data that records no frame rate, but this has {self.fps:g}")
        if len(set(self.rates)) > 1:
            say(f"the frame rates are {listed(self.rates)}. A chunk has the same number of frames in each")

        self.features = self._joined_features()
        self.camera_keys = [key for key, feature in self.features.items() if is_camera(feature)]
        if unknown := sizes.keys() - set(self.camera_keys):
            raise ValueError(f"resize has {listed(unknown)}, but the cameras are {listed(self.camera_keys)}")
        for key in self.camera_keys:
            height, width, channels = self.features[key]["shape"]
            self.features[key]["shape"] = (*(sizes.get(key) or size or (height, width)), channels)

        self.first_episodes = np.cumsum([0, *(view.total_episodes for view in views)]).tolist()
        self.lengths = np.zeros(self.first_episodes[-1], np.int64)  # 0 for an episode that was not downloaded
        for view, first in zip(views, self.first_episodes):
            self.lengths[np.array(list(view.episodes)) + first] = [e.length for e in view.episodes.values()]
        spoken = [pair for view in views for pair in view.sentences.items()]
        silent = not all(ranges.covered(split.episodes, own.ranges).all() for split, own in spoken)
        self.tasks = list(dict.fromkeys([*(text for _, own in spoken for text in own.texts), *[""] * silent]))

    def chosen(self, episodes: Sequence[int] | None = None, excluded: Container[int] = ()) -> list[list[int]]:
        """For each dataset, the numbers of the episodes to use."""
        if (episodes is not None or excluded) and (self.mixed or self.views[0].entry.episodes is not None):
            raise ValueError("a mixture takes no episodes or exclude_episodes: list `episodes` in its file")
        found = []
        for view in self.views:
            declared = range(view.total_episodes) if view.folder and not view.entry.split else view.episodes
            numbers = next(each for each in (episodes, view.entry.episodes, declared) if each is not None)
            found.append([number for number in dict.fromkeys(numbers) if number not in excluded])
            view.check_episodes(found[-1])
            if not found[-1]:
                raise ValueError(f"no episode of {view.name} is chosen")
        return found

    def held_out(self, chosen: list[list[int]], share: float) -> tuple[list[list[int]], list[list[int]]]:
        """The episodes to train on, and each task's last ones, for evaluation."""
        training, evaluation = [], []
        for view, numbers in zip(self.views, chosen):
            by_task = defaultdict(list)
            for number in numbers:
                by_task["".join(view.episodes[number].tasks[:1])].append(number)
            cuts = [(own, len(own) - math.ceil(len(own) * share)) for own in by_task.values()]
            training.append([number for own, cut in cuts for number in own[:cut]])
            evaluation.append([number for own, cut in cuts for number in own[cut:]])
            if not training[-1]:
                raise ValueError(f"eval_split={share} leaves no episode of {view.name} to train on")
        return training, evaluation

    @cached_property
    def stats(self) -> dict[str, dict[str, np.ndarray]]:
        """A lone LeRobot dataset keeps its own. Whatever else a normaliser could need is measured."""
        view = self.views[0]
        stats = {} if self.mixed or view.entry.episodes is not None else view.own_statistics()
        for key, feature in self.features.items():
            if key in stats and is_depth(feature):
                factor = unit_factor(feature, self.depth_unit)
                stats[key] = {kind: v if kind == "count" else v * factor for kind, v in stats[key].items()}
            needed = key not in stats or (key in (STATE, ACTION) and "q01" not in stats[key])
            if needed and feature["dtype"] != "string" and key not in COUNTERS:
                stats[key] = self._measured(key) | stats.get(key, {})
        return stats

    def _measured(self, key: str) -> dict[str, np.ndarray]:
        samples, weights, count = [], [], 0
        for view in self.views:
            numbers = view.episodes if view.entry.episodes is None else dict.fromkeys(view.entry.episodes)
            episodes = [view.episodes[number] for number in numbers]
            count += (frames := sum(episode.length for episode in episodes))
            for split in view.splits:
                own = [[e.first, e.first + e.length - 1] for e in episodes if e.split is split]
                if len(spans := ranges.as_ranges(own)):
                    samples.append(self._values(view, split, key, spans))
                    weights.append(ranges.lengths(spans).sum() * (view.entry.weight or frames) / frames)
        shape = self.features[key]["shape"]
        shape = (shape[2], 1, 1) if key in self.camera_keys else shape
        found = measuring.feature_statistics(samples, weights)
        return {kind: values.reshape(shape) for kind, values in found.items()} | {"count": np.array([count])}

    def _values(self, view: DatasetView, split: Split, key: str, spans: np.ndarray) -> np.ndarray:
        if key not in view.fields:
            return np.zeros((1000, 0))  # enough rows that no quantile is interpolated far from zero
        if key not in self.camera_keys:
            values = measuring.sampled_frames(split, view.fields[key], spans)
            if key in (STATE, ACTION) and not np.isfinite(values).all():
                raise ShardError(f"{key} of {view.name} holds NaN or infinity, so it has no statistics")
            return values
        pixels = measuring.sampled_pixels(split, view.fields[key][0], spans)
        if holds_distances(view, key):
            return distances(view, key, self.depth_unit, torch.from_numpy(pixels.astype(np.float32))).numpy()
        as_bytes = process_rgb({key: pixels[None, :, None]}, {"rgb_obs": [key]}, {})["rgb_obs"][key]
        return as_bytes[0, :, :, 0].T.numpy() / 255

    def _joined_features(self) -> dict[str, dict[str, Any]]:
        """A camera has the size of the first of its name, and a vector the width of the widest."""
        features: dict[str, dict[str, Any]] = {}
        for view in self.views:
            for key, feature in view.features.items():
                known = features.setdefault(key, dict(feature))
                if _kind(known) != _kind(feature):
                    raise ShardError(
                        f"{key} is {feature['dtype']} {feature['shape']} in {view.name}, but {known['dtype']}"
                        f" {known['shape']} before it. Keep them apart with `rename`"
                    )
                if not is_camera(known):
                    dtype = "float32" if feature["dtype"] == "float32" else known["dtype"]
                    known.update(max(known, feature, key=lambda each: each["shape"]), dtype=dtype)
                elif self.mixed:
                    known["dtype"] = "video"  # which comes as uint8
        for key in (key for key in COUNTERS if self.mixed or key not in features):
            dtype = "float32" if key == "timestamp" else "int64"
            features[key] = {"dtype": dtype, "shape": (1,), "names": None}
        return features


def _kind(feature: dict[str, Any]) -> tuple[Any, ...]:
    """What features must have in common to share a key."""
    if is_camera(feature):
        return "depth" if is_depth(feature) else "colour", feature["shape"][2]
    return feature["dtype"] == "string", len(feature["shape"]) == 1 or feature["shape"]


def _size(size: Size) -> tuple[int, int]:
    text = size if isinstance(size, str) else "x".join(map(str, np.ravel(size)))
    if not (found := re.fullmatch(r"([1-9]\d{0,3})[xX]([1-9]\d{0,3})", text)):
        raise ValueError(f"resize={size!r} must be a height and a width, such as 224x224")
    return int(found[1]), int(found[2])
