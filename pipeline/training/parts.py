"""The windows of one split, and what their places in it say of them."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from playshards.pipeline.datasets.window_dataset import WindowDataset
from playshards.pipeline.training.cameras import holds_distances
from playshards.pipeline.training.data import TrainingData
from playshards.pipeline.training.features import is_camera, is_text
from playshards.pipeline.training.keys import COUNTERS
from playshards.pipeline.training.messages import say
from playshards.pipeline.transforms import Compose
from playshards.pipeline.windows.outputs import STATE_INFO
from playshards.shard_tools import ranges
from playshards.shard_tools.errors import ShardError, listed
from playshards.shard_tools.format.split import Split
from playshards.shard_tools.sources.frame_texts import FrameTexts

Offsets = Mapping[str, Sequence[int]]
_GROUP_NAMES = ("actions", "robot_obs", "state_obs", "state_info", "rgb_obs", "depth_obs", "extra")


class Place(NamedTuple):
    """Where a key lies in a batch of windows. The state and the action are groups without names."""

    group: str
    name: str = ""

    @property
    def label(self) -> str:
        """Its name in `offsets` and in the mask."""
        return self.name or self.group


class Part:
    """The chosen episodes of one split of the dataset with this `number`.

    Attributes:
        places: The `Place` of each key that is a tensor.
        windows: The `WindowDataset`, once `open` has made it.
    """

    windows: WindowDataset

    def __init__(
        self, data: TrainingData, number: int, split: Split, chosen: Sequence[int], roles: Mapping[str, str]
    ) -> None:
        self._data = data
        self.number = number
        self.dataset = data.datasets[number]
        self.split = split
        self.name = self.dataset.name
        if len(self.dataset.splits) > 1:
            self.name += f"/{split.manifest.split}"
        self.places = self._places(roles)
        self._texts = {
            key: FrameTexts(split, self.dataset.fields[key][0])
            for key, feature in self.dataset.features.items()
            if is_text(feature) and key in data.features
        }

        rows = []
        for episode_number in chosen:
            episode = self.dataset.episodes[episode_number]
            if episode.split is split and episode.length:
                rows.append((episode.first, episode.length, episode.index, episode_number))
        table = np.array(sorted(rows), np.int64).reshape(-1, 4)
        self._firsts, self._lengths, self._indices, self._numbers = table.T.copy()
        self._spans = np.stack([self._firsts, self._firsts + self._lengths - 1], axis=1)
        self._task_firsts, self._task_numbers = self._task_table()

    def starts_within(self, drop_first: int, drop_last: int) -> np.ndarray:
        """The ranges of frames that begin a sample, when each episode loses so many steps at its ends."""
        stored, sampled = self._data.rates[self.number]
        if stored and sampled:
            drop_first = math.ceil(drop_first * stored / sampled)
            drop_last = math.ceil(drop_last * stored / sampled)
        too_short = self._lengths <= drop_first + drop_last
        if too_short.any():
            numbers = listed(self._numbers[too_short])
            say(f"dropping frames leaves nothing of the episodes {numbers} of {self.dataset.name}")
        return self._spans[~too_short] + np.array([drop_first, -drop_last])

    def open(
        self, starts: np.ndarray, offsets: Offsets, steps: Mapping[str, list[Any]], weighted: bool
    ) -> None:
        """Makes `windows`, which begin in the ranges `starts`. `steps` transform the cameras, by key."""
        fields = self.dataset.fields
        rate = self._data.rates[self.number]
        chosen_starts = None
        if ranges.lengths(starts).sum() < ranges.lengths(self._spans).sum():
            chosen_starts = ranges.frame_ids(starts)
        window_offsets = {place.label: offsets.get(key, [0]) for key, place in self.places.items()}
        self.windows = WindowDataset(
            self.split.store.location,
            self._obs_space(),
            transforms={fields[key][0]: Compose(own) for key, own in steps.items() if own},
            offsets={**window_offsets, "state_info": [0]},
            min_window_size=1,
            max_window_size=1,
            include_last_frame=True,
            relative_actions=self._relative_actions(),
            validation=False,
            frames=self._spans,
            starts=chosen_starts,
            weights=self.dataset.entry.weights if weighted else None,
            fps=rate.sampled,
            stored_fps=rate.stored,
        )
        if self._data.mixed:  # a camera that is black for a whole episode is masked there
            self.windows = self.windows.with_blank_cameras()
        self._spec = self.windows.batch_spec().spec

    def drawn_starts(self) -> np.ndarray:
        """The sorted ids of the frames at which a window begins that can be drawn."""
        starts = self.windows.episode_lookup
        if self.windows.window_weights is not None:
            starts = starts[self.windows.window_weights > 0]
        return np.unique(starts)

    def tasks_at(self, frames: np.ndarray) -> np.ndarray:
        """The place in the data's `tasks` of each frame's sentence."""
        return self._task_numbers[self._task_firsts.searchsorted(frames, "right") - 1]

    def labels(self, idx: np.ndarray) -> dict[str, Any]:
        """The counters of these windows as arrays, and their texts as lists."""
        frames = self._spec.start_frames(idx)
        episodes = self._firsts.searchsorted(frames, "right") - 1
        steps = frames - self._firsts[episodes]
        labels = {
            "frame_index": steps,
            "episode_index": self._numbers[episodes] + self._data.first_episodes[self.number],
            "index": self._indices[episodes] + steps + self._data.first_indices[self.number],
            "task_index": self.tasks_at(frames),
        }
        if fps := self._data.rates[self.number].stored:
            labels["timestamp"] = steps / fps
        for key, texts in self._texts.items():
            labels[key] = texts.read(frames)
        return labels

    def _places(self, roles: Mapping[str, str]) -> dict[str, Place]:
        dataset = self.dataset
        if "actions" not in (roles.get(key) for key in dataset.fields):
            raise ShardError(
                f"{dataset.name} has no action among its fields, {listed(self.split.fields)}. "
                "List it in a mixture's file, with `action: [FIELD, ...]`"
            )
        places = {}
        for key, feature in dataset.features.items():
            name = dataset.fields[key][0]
            if key not in self._data.features or is_text(feature):
                continue
            # A mixture computes its counters. It reads the stored ones all the same, so that a dataset's
            # windows, and with them its saved place, are the same alone and beside others.
            if key in COUNTERS and self._data.mixed and self._data.as_in_version_1:
                continue
            if key in roles:
                places[key] = Place(roles[key])
            elif name in _GROUP_NAMES:
                raise ShardError(f"the field {name!r} of {dataset.name} can only be the state or the action")
            elif not is_camera(feature):
                places[key] = Place("extra", name)
            elif holds_distances(dataset, key):
                places[key] = Place("depth_obs", name)
            else:
                places[key] = Place("rgb_obs", name)
        return places

    def _obs_space(self) -> dict[str, list[str]]:
        space: dict[str, list[str]] = {}
        for key, place in self.places.items():
            group = place.group.replace("robot_obs", "state_obs")
            space.setdefault(group, []).extend(self.dataset.fields[key])
        # No key needs these fields, so a fault in them must not cost a sample. Without one they stay,
        # since saved states count them among the fields.
        if any(exclusion.field in STATE_INFO for exclusion in self.split.exclusions):
            space["state_info"] = []
        return space

    def _relative_actions(self) -> bool | None:
        """With None, the shards say whether actions are deltas, which are padded with rest."""
        if self.dataset.entry.relative_actions is not None:
            return self.dataset.entry.relative_actions
        rate = self._data.rates[self.number]
        if self.dataset.is_lerobot_source and not self._data.mixed and rate.sampled == rate.stored:
            return False  # LeRobot repeats the last action, whatever it means
        return None

    def _task_table(self) -> tuple[np.ndarray, np.ndarray]:
        """The frames at which the task may change, and its number from each on. A later sentence wins."""
        sentences = self.dataset.sentences[self.split]
        numbers = {text: number for number, text in enumerate(self._data.tasks)}
        bounds = sentences.ranges + np.array([0, 1])
        firsts = np.union1d(bounds, [0])
        tasks = np.full(len(firsts), numbers.get("", 0))
        for (begin, end), text in zip(firsts.searchsorted(bounds).tolist(), sentences.texts):
            tasks[begin:end] = numbers[text]
        return firsts, tasks
