"""`Statistics`: what a policy's normaliser gets, by one rule for all data."""

import math
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch

from playshards.pipeline.datasets.mixture import Mixture
from playshards.pipeline.training import own_statistics
from playshards.pipeline.training.cameras import distances, holds_distances
from playshards.pipeline.training.features import Feature, column_names, is_camera, is_of_the_robot, is_text
from playshards.pipeline.training.keys import COUNTERS
from playshards.pipeline.training.messages import say
from playshards.pipeline.training.own_statistics import Stats
from playshards.pipeline.training.parts import Part
from playshards.pipeline.training.robots import (
    MODES,
    Robot,
    stats_from_json,
    stats_to_json,
    with_room_for_others,
)
from playshards.pipeline.training.samples import Samples
from playshards.pipeline.transforms import RelativeToState
from playshards.pipeline.transforms.window_statistics import measure
from playshards.shard_tools import ranges
from playshards.shard_tools.errors import ShardError, listed
from playshards.shard_tools.format.feature_statistics import (
    feature_statistics,
    sampled_frames,
    sampled_pixels,
)

KINDS = ("min", "max", "mean", "std", "q01", "q10", "q50", "q90", "q99")
_ENVIRONMENT_STATE = "observation.environment_state"  # the one other vector that LeRobot's policies read


class Statistics:
    """The statistics of the samples that are trained on. They are measured when they are first asked for.

    A LeRobot dataset's own serve only if all of it is used and they describe it.

    Args:
        modes: How the policy normalises: one of `robots.MODES`, or a dict of those by key.
        absolute_joints: Give a list if the policy subtracts the state from its actions. It leaves the joints
            whose names contain one of these words as they are.
        saved: What `to_json` gave when the run began. The robots in it keep their statistics.
    """

    def __init__(
        self,
        samples: Samples,
        modes: str | Mapping[str, str] = "MEAN_STD",
        absolute_joints: Sequence[str] | None = None,
        saved: Mapping[str, Any] | None = None,
    ) -> None:
        self._samples = samples
        self._features = samples.data.features
        self._absolute_joints = absolute_joints
        self._saved = saved
        roles = (samples.action_key, samples.state_key)
        vectors = {key: feature for key, feature in self._features.items() if len(feature["shape"]) == 1}
        self.robot_keys = [key for key in vectors if key in roles or is_of_the_robot(key, vectors[key])]
        if isinstance(modes, str):
            modes = dict.fromkeys(self.robot_keys, modes)
        if unknown := [repr(mode) for mode in modes.values() if mode not in MODES]:
            raise ValueError(f"normalization has {unknown[0]}, but can only be {listed(MODES)}")
        self.modes = {key: modes.get(key, "MEAN_STD") for key in self.robot_keys}

    @cached_property
    def stats(self) -> dict[str, Stats]:
        """For each key of numbers, the statistics for the policy's normaliser."""
        stats = dict(self._own)
        for key, feature in self._features.items():
            if key in self.robot_keys:
                stats[key] = self.policy_stats[key]
            elif key not in stats and key not in COUNTERS and not is_text(feature):
                stats[key] = self._measured(key, self._samples.parts)
        return stats

    @cached_property
    def policy_stats(self) -> dict[str, Stats]:
        """The statistics of the states and actions alone, which are the first robot's."""
        if self._saved:
            return stats_from_json(self._saved["policy"])
        first, *others = self.robots.values()
        if not others:
            return first.stats
        return {
            key: with_room_for_others(first.stats.get(key), self._features[key]["shape"][0])
            for key in self.robot_keys
        }

    @cached_property
    def robots(self) -> dict[str, Robot]:
        """Each robot by name. The first is the one that the policy is right for as it is."""
        robots = {}
        if self._saved:
            robots = {name: Robot.from_json(saved) for name, saved in self._saved["robots"].items()}
        for name, parts in parts_by_robot(self._samples).items():
            datasets = list(dict.fromkeys(part.dataset.name for part in parts))
            known = [robot for robot in robots.values() if set(robot.datasets) & set(datasets)]
            if not known and name in robots:
                known = [robots[name]]
            if known:
                known[0].datasets = list(dict.fromkeys(known[0].datasets + datasets))
                for key in self._keys_of(parts):
                    if key not in known[0].stats:
                        known[0].stats[key] = self._measured(key, parts)
            else:
                robots[name] = self._new_robot(datasets, parts)
        return robots

    @property
    def is_relative(self) -> bool:
        return self._absolute_joints is not None

    @property
    def features(self) -> dict[str, Feature]:
        """The policy's. In a mixture, the state's and the action's columns have the first robot's names."""
        features = dict(self._features)
        if not self._samples.data.mixed:
            return features
        first = next(iter(self.robots.values()))
        for key, names in (first.joints | {self._samples.action_key: first.action_names}).items():
            if key in features:
                spare = [f"column_{n}" for n in range(len(names or ()), features[key]["shape"][0])]
                features[key] = {**features[key], "names": names and names + spare}
        return features

    def robot_of(self, part: Part) -> Robot:
        return next(robot for robot in self.robots.values() if part.dataset.name in robot.datasets)

    def to_json(self) -> dict[str, Any]:
        return {
            "modes": self.modes,
            "policy": stats_to_json(self.policy_stats),
            "robots": {name: robot.to_json() for name, robot in self.robots.items()},
        }

    def _keys_of(self, parts: list[Part]) -> list[str]:
        return [key for key in self.robot_keys if any(key in part.places for part in parts)]

    def _new_robot(self, datasets: list[str], parts: list[Part]) -> Robot:
        samples = self._samples
        joints = joints_of(samples, parts[0])
        relative = self._relative_columns(parts)
        stats = {}
        for key in self._keys_of(parts):
            stats[key] = self._own.get(key, {})
            is_state_or_action = key in (samples.action_key, samples.state_key)
            needs_quantiles = is_state_or_action or self.modes[key].startswith("QUANTILE")
            if not stats[key] or (needs_quantiles and "q01" not in stats[key]):
                stats[key] = self._measured(key, parts) | stats[key]
        return Robot(datasets, joints, relative, stats, self._action_names(parts))

    def _action_names(self, parts: list[Part]) -> list[str] | None:
        key = self._samples.action_key
        widest = max((part.dataset.features[key] for part in parts), key=lambda feature: feature["shape"])
        return joints_of(self._samples, parts[0])[key] or column_names(widest)

    def _relative_columns(self, parts: list[Part]) -> list[bool]:
        """Which columns of a robot's action are taken from its state, by LeRobot's rule."""
        samples = self._samples
        features = [part.dataset.features for part in parts]
        width = max(own[samples.action_key]["shape"][0] for own in features)
        if self._absolute_joints is None:
            return [False] * width
        state_width = max(own.get(samples.state_key, {"shape": (0,)})["shape"][0] for own in features)
        is_first = samples.parts[0] in parts and not self._saved
        if is_first and state_width < width:
            raise ValueError(
                f"relative actions need a state with a column for each of the action's {width}, "
                f"but that of {parts[0].dataset.name} has {state_width}"
            )
        if not is_first and (state_width < width or parts[0].windows.relative_actions):
            return [False] * width  # this robot's actions are not positions of its state

        words = [word.lower() for word in self._absolute_joints if word]
        names = [str(name).lower() for name in self._action_names(parts) or ()]
        names += [""] * (width - len(names))
        return [not any(word in name for word in words) for name in names[:width]]

    @cached_property
    def _own(self) -> dict[str, Stats]:
        """Those of a LeRobot dataset's own statistics that may serve. It says why the others may not."""
        samples = self._samples
        if self._saved:  # the checkpoint's normaliser has its statistics
            return {}
        if not any(dataset.declared.get("statistics") for dataset in samples.data.datasets):
            say("statistics are measured on the samples, since the data brings none along")
            return {}
        if reason := own_statistics.why_not_whole(samples):
            say(f"statistics are measured on the samples, not taken from meta/, since {reason}")
            return {}

        own = {}
        unfit = []
        for key, declared in own_statistics.declared_statistics(samples).items():
            if is_text(self._features[key]):
                continue
            label = key
            if key == samples.action_key and self.is_relative:
                label = f"the relative {key}"
                actual = self._measured(key, samples.parts)
            else:
                actual = own_statistics.stored_statistics(samples, key)
            if own_statistics.may_serve(samples, key, declared, actual):
                own[key] = declared
            else:
                unfit.append(label)
        if unfit:
            say(f"the statistics in meta/ do not describe {listed(unfit)}, so they are measured anew")
        return own

    def _measured(self, key: str, parts: list[Part]) -> Stats:
        """Over the samples of these parts, as often as each is drawn."""
        samples = self._samples
        feature = self._features[key]
        having = [part for part in parts if key in part.places]
        if not having:  # a resumed policy keeps the statistics that it has
            return {}
        shares = [share_of(samples, part) for part in having]
        shape: tuple[int, ...]
        if is_camera(feature):
            pixels = [self._pixels(part, key) for part in having]
            stats = feature_statistics(pixels, shares)
            shape = (feature["shape"][2], 1, 1)
        else:
            stats = self._measured_vector(key, having, shares)
            shape = feature["shape"] if len(feature["shape"]) > 1 else (-1,)
        count = sum(part.windows.drawn_windows for part in having)
        return {kind: stats[kind].reshape(shape) for kind in KINDS} | {"count": np.array([count])}

    def _measured_vector(self, key: str, parts: list[Part], shares: list[float]) -> Stats:
        samples = self._samples
        place = parts[0].places[key]
        if place.name:
            try:
                return _measured_extra(parts, key, shares)
            except ShardError as error:
                if key == _ENVIRONMENT_STATE:
                    raise
                say(f"{key} is left unnormalised, which is harmless unless the policy reads it", str(error))
                return with_room_for_others(None, math.prod(self._features[key]["shape"]))
        after = []
        if key == samples.action_key and any(relative := self._relative_columns(parts)):
            columns = np.flatnonzero(relative).tolist()
            after.append(RelativeToState(columns, state_columns=columns))
        if isinstance(samples.windows, Mixture) and key in self.robot_keys:
            robot = samples.windows.robots[samples.windows.robot_of[parts[0].name]]
            return robot.measure(place.group, KINDS, after=after)
        return measure([part.windows for part in parts], place.group, KINDS, weights=shares, after=after)

    def _pixels(self, part: Part, key: str) -> np.ndarray:
        """(pixels, channels) from some of a camera's frames, in the units of a sample."""
        name = part.places[key].name
        frames = _own_frames(part, name)
        if not len(frames):  # it is black throughout
            return np.zeros((1, self._features[key]["shape"][2]))
        pixels = sampled_pixels(part.split, name, frames).astype(np.float32)
        if holds_distances(part.dataset, key):
            return distances(part.dataset, key, self._samples.depth_unit, torch.from_numpy(pixels)).numpy()
        black, white = part.split.meaning.pixel_range(name)
        return ((pixels - black) / (white - black)).clip(0, 1)


def parts_by_robot(samples: Samples) -> dict[str, list[Part]]:
    if not isinstance(samples.windows, Mixture):
        part = samples.parts[0]
        return {part.dataset.entry.robot or part.windows.robot_type or part.name: [part]}
    return {
        name: [part for part in samples.parts if part.name in robot.parts]
        for name, robot in samples.windows.robots.items()
    }


def joints_of(samples: Samples, part: Part) -> dict[str, list[str] | None]:
    """The names of the state's and the action's columns, in the order of this part's batches."""
    names: Mapping[str, Any] = {"robot_obs": part.windows.state_names, "actions": part.windows.action_names}
    if isinstance(samples.windows, Mixture):
        names = samples.windows.robots[samples.windows.robot_of[part.name]].joints
    joints = {}
    for key, group in ((samples.state_key, "robot_obs"), (samples.action_key, "actions")):
        own = list(names.get(group) or ())
        joints[key] = own if own and all(own) and len(set(own)) == len(own) else None
    return joints


def share_of(samples: Samples, part: Part) -> float:
    if isinstance(samples.windows, Mixture):
        return samples.windows.weights[part.name]
    return 1.0


def _measured_extra(parts: list[Part], key: str, shares: list[float]) -> Stats:
    """Of a key that is neither the state nor the action."""
    names = [part.places[key].name for part in parts]
    is_vector = all(part.split.field(name).low_dimensional for part, name in zip(parts, names))
    if is_vector and len(set(names)) == 1:
        return measure([part.windows for part in parts], names[0], KINDS, weights=shares)
    # `measure` takes one name, and nothing as large as a point cloud. The samples' own frames stand in.
    rows = [sampled_frames(part.split, [name], _own_frames(part, name)) for part, name in zip(parts, names)]
    if not all(np.isfinite(own).all() for own in rows):
        raise ShardError(f"{key} holds NaN or infinity")
    return feature_statistics(rows, shares)


def _own_frames(part: Part, field: str) -> np.ndarray:
    """The ranges of frames at which samples begin, and at which the field is not excluded."""
    return ranges.subtract(ranges.runs(part.drawn_starts()), part.split.excluded(field))
