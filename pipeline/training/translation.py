"""From a batch of windows to LeRobot's keys, dtypes and shapes. It works on whole batches, for speed."""

from typing import Any

import numpy as np
import torch

from playshards.pipeline.training.features import Feature, is_camera, is_text
from playshards.pipeline.training.keys import ACTION, COUNTERS, STATE
from playshards.pipeline.training.parts import Place
from playshards.pipeline.training.robots import VectorMap
from playshards.pipeline.training.samples import Samples
from playshards.pipeline.training.statistics import Statistics, joints_of

Batch = dict[str, Any]
_DTYPES = {"float32": torch.float32, "bool": torch.bool}  # LeRobot gives all other numbers as int64


class Translation:
    """A function from a batch of `samples.windows` to what LeRobot's loader would have collated.

    With `statistics`, the states and actions of a mixture's robots are mapped onto the first robot's.
    """

    def __init__(self, samples: Samples, statistics: Statistics | None) -> None:
        data = samples.data
        self._samples = samples
        self._features = data.features
        self._tasks = np.array(data.tasks, object)
        self._part_numbers = {part.name: number for number, part in enumerate(samples.parts)}
        self._dataset_numbers = np.array([part.number for part in samples.parts])
        self._texts = [key for key, feature in data.features.items() if is_text(feature)]
        self._counters = [key for key in COUNTERS if key in data.features and key not in samples.places]
        self._tensors = [key for key in data.features if key not in (*self._texts, *self._counters)]

        # LeRobot gives a vector of one number as a scalar, which policies cannot use as a state or an action.
        self._scalars = {key for key in self._tensors if data.features[key]["shape"] == (1,)}
        if data.mixed or not data.datasets[0].from_lerobot:
            self._scalars -= {STATE, ACTION}

        self._maps: dict[str, VectorMap] = {}
        self._relative: tuple[torch.Tensor, torch.Tensor] | None = None  # each part's columns, the policy's
        if statistics and data.mixed:
            self._prepare_maps(statistics)

    def __call__(self, windows: Batch) -> Batch:
        idx = windows["idx"].cpu().numpy()
        parts = np.zeros(len(idx), np.int64)
        if len(self._part_numbers) > 1:
            parts = np.fromiter(map(self._part_numbers.get, windows["source"]), np.int64)

        values = {key: self._values(windows, key) for key in self._tensors}
        if self._maps:
            self._map_robots(values, windows, torch.from_numpy(parts))
        batch = self._labels(idx, parts)
        for key, tensor in values.items():
            batch[key] = self._shaped(key, tensor)
            if key in self._samples.offsets:
                batch[f"{key}_is_pad"] = self._padding(windows, key)
        if self._samples.data.mixed:
            batch["dataset_index"] = torch.from_numpy(self._dataset_numbers[parts])
            for key in self._samples.data.camera_keys:
                batch[f"{key}_padding_mask"] = self._real(windows, key)[:, 0]
        for own, usual in self._samples.data.aliases.items():
            batch[usual] = batch[own]
            if own in self._samples.offsets:
                batch[f"{usual}_is_pad"] = batch[f"{own}_is_pad"]
        return batch

    def _prepare_maps(self, statistics: Statistics) -> None:
        samples = self._samples
        robots = {part.name: statistics.robot_of(part) for part in samples.parts}
        joints = {part.name: joints_of(samples, part) for part in samples.parts}
        first = next(iter(statistics.robots.values()))
        for key in statistics.robot_keys:
            own_joints = {name: own.get(key) for name, own in joints.items()}
            policy = statistics.policy_stats[key]
            self._maps[key] = VectorMap(key, policy, statistics.modes[key], robots, own_joints, first)
        if statistics.is_relative:
            width = self._features[samples.action_key]["shape"][0]
            own = [robot.relative + [False] * (width - len(robot.relative)) for robot in robots.values()]
            # The policy subtracts the state from every column but those that the first robot's names exempt.
            by_policy = first.relative + [True] * (width - len(first.relative))
            self._relative = torch.tensor(own), torch.tensor(by_policy)

    def _values(self, windows: Batch, key: str) -> torch.Tensor:
        """A key as (batch, steps, ...), with zeros for whatever these datasets lack."""
        feature = self._features[key]
        place = self._samples.places.get(key)
        if place is None:
            return self._zeros(len(windows["idx"]), key, feature).to(windows["idx"].device)
        values = _at(windows, place)
        if is_camera(feature):
            return values
        values = values.to(_DTYPES.get(feature["dtype"], torch.int64))
        if len(feature["shape"]) > 1:
            return values.reshape(*values.shape[:2], *feature["shape"])
        return _widened(values.reshape(*values.shape[:2], -1), feature["shape"][0])

    def _zeros(self, count: int, key: str, feature: Feature) -> torch.Tensor:
        steps = len(self._samples.offsets.get(key, [0]))
        if is_camera(feature):
            height, width, channels = feature["shape"]
            return torch.zeros(count, steps, channels, height, width, dtype=torch.uint8)
        return torch.zeros(count, steps, *feature["shape"], dtype=_DTYPES.get(feature["dtype"], torch.int64))

    def _real(self, windows: Batch, key: str) -> torch.Tensor:
        """(batch, columns): what each sample has of a vector. A camera counts as one column."""
        count = len(windows["idx"])
        place = self._samples.places.get(key)
        if place is None:
            return windows["idx"].new_zeros((count, 1), dtype=torch.bool)
        return _at(windows["field_mask"], place).reshape(count, -1)

    def _padding(self, windows: Batch, key: str) -> torch.Tensor:
        if place := self._samples.places.get(key):
            return ~windows["mask"][place.label]
        return torch.ones(len(windows["idx"]), len(self._samples.offsets[key]), dtype=torch.bool)

    def _shaped(self, key: str, values: torch.Tensor) -> torch.Tensor:
        if values.device.type != "cpu":  # some policies need it, and only on a CPU does it cost much
            values = values.contiguous()
        if key in self._scalars:
            values = values[..., 0]
        # LeRobot drops the time axis of a video's single frame, even if that was asked for.
        is_lone_frame = self._features[key]["dtype"] == "video" and values.shape[1] == 1
        if key not in self._samples.offsets or is_lone_frame:
            return values[:, 0]
        return values

    def _map_robots(self, values: Batch, windows: Batch, parts: torch.Tensor) -> None:
        action_key = self._samples.action_key
        for key, vector_map in self._maps.items():
            values[key] = vector_map.ordered(values[key], parts)
        if self._relative:
            values[action_key] = values[action_key] - self._anchors(values, self._relative[0][parts, None])
        for key, vector_map in self._maps.items():
            real = _widened(self._real(windows, key)[:, None], values[key].shape[2])
            values[key] = vector_map.mapped(values[key], vector_map.ordered(real, parts), parts)
        if self._relative:
            values[action_key] = values[action_key] + self._anchors(values, self._relative[1])

    def _anchors(self, values: Batch, columns: torch.Tensor) -> torch.Tensor:
        """What relative actions count from: these columns of the state at each sample's own frame."""
        state_key = self._samples.state_key
        step = np.abs(self._samples.offsets.get(state_key, [0])).argmin()
        width = columns.shape[-1]
        state = _widened(values[state_key][:, step, None, :width], width)
        return state * columns.to(state.device)

    def _labels(self, idx: np.ndarray, parts: np.ndarray) -> Batch:
        """The task, the texts, and the counters that are not stored."""
        if len(self._part_numbers) == 1:
            labels = self._samples.parts[0].labels(idx)
        else:
            labels = self._mixed_labels(idx, parts)
        batch: Batch = {"task": self._tasks[labels["task_index"]].tolist()}
        for key in self._counters:
            dtype = _DTYPES.get(self._features[key]["dtype"], torch.int64)
            batch[key] = torch.from_numpy(labels[key]).to(dtype)
        for key in self._texts:
            batch[key] = labels.get(key) or self._no_texts(key, len(idx))
        return batch

    def _mixed_labels(self, idx: np.ndarray, parts: np.ndarray) -> Batch:
        places = {number: np.flatnonzero(parts == number) for number in np.unique(parts).tolist()}
        pieces = [self._samples.parts[number].labels(idx[own]) for number, own in places.items()]
        back = np.argsort(np.concatenate(list(places.values())))
        labels: Batch = {key: np.concatenate([own[key] for own in pieces])[back] for key in self._counters}
        labels["task_index"] = np.concatenate([own["task_index"] for own in pieces])[back]
        for key in self._texts:
            texts: list[Any] = []
            for piece, own in zip(pieces, places.values()):
                texts += piece.get(key) or self._no_texts(key, len(own))
            labels[key] = [texts[place] for place in back.tolist()]
        return labels

    def _no_texts(self, key: str, count: int) -> list[Any]:
        if self._features[key]["dtype"] == "language":
            return [[] for _ in range(count)]
        return [""] * count


def _at(batch: Batch, place: Place) -> torch.Tensor:
    if place.name:
        return batch[place.group][place.name]
    return batch[place.group]


def _widened(values: torch.Tensor, width: int) -> torch.Tensor:
    if values.shape[-1] == width:
        return values
    return torch.nn.functional.pad(values, (0, width - values.shape[-1]))
