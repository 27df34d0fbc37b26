"""`Samples`: chosen episodes and offsets, as a `WindowDataset` or a `Mixture`."""

import copy
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from playshards.pipeline.datasets.mixture import Mixture
from playshards.pipeline.datasets.window_dataset import WindowDataset
from playshards.pipeline.training.cameras import Augment, camera_steps
from playshards.pipeline.training.data import Episodes, TrainingData
from playshards.pipeline.training.keys import ACTION, COUNTERS, STATE
from playshards.pipeline.training.parts import Offsets, Part, Place
from playshards.shard_tools import ranges
from playshards.shard_tools.errors import listed
from playshards.shard_tools.format.split import Split

_TOLERANCE_SECONDS = 1e-4


def frame_offsets(delta_timestamps: Mapping[str, Sequence[float]] | None, fps: float | None) -> Offsets:
    """LeRobot's `delta_timestamps`, in steps of this rate."""
    offsets = {}
    for key, seconds in (delta_timestamps or {}).items():
        if not fps and np.any(seconds):
            raise ValueError("this data records no frame rate, so delta_timestamps needs fps=")
        rate = fps or 1
        steps = np.array(seconds, np.float64) * rate
        on_steps = abs(steps - steps.round()) / rate <= _TOLERANCE_SECONDS
        if steps.ndim != 1 or not len(steps) or not on_steps.all():
            raise ValueError(f"delta_timestamps[{key!r}] must list multiples of 1/{rate:g} s, not {seconds}")
        offsets[key] = steps.round().astype(int).tolist()
    return offsets


class Samples:
    """The windows that a trainer's settings ask for.

    Args:
        offsets: For each key that gets a time axis, the steps from the sample's own frame.
        episodes: For each dataset, the numbers of the episodes to use. By default, those that it chose.
        shuffle: Whether to shuffle and to follow the weights. If not, each sample comes once.
        image_transforms: A function of each sample's (T, C, H, W) from each colour camera.
        depth_unit: "mm" or "m".
        drop_n_first_frames, drop_n_last_frames: So many steps of each episode begin no sample.
        max_samples: Keep about so many samples, the first ones of each task. With 0, keep all.
        action_key, state_key: The keys that the policy takes as its action and state, if not the usual.

    Attributes:
        parts: A `Part` for each split that has samples.
        windows: The one part's `WindowDataset`, or the `Mixture` of all.
        places: Where each key lies in a batch of `windows`.
    """

    def __init__(
        self,
        data: TrainingData,
        offsets: Offsets,
        *,
        episodes: Episodes | None = None,
        shuffle: bool = True,
        image_transforms: Augment | None = None,
        depth_unit: str = "mm",
        drop_n_first_frames: int = 0,
        drop_n_last_frames: int = 0,
        max_samples: int = 0,
        action_key: str | None = None,
        state_key: str = STATE,
    ) -> None:
        if min(drop_n_first_frames, drop_n_last_frames, max_samples) < 0:
            raise ValueError("drop_n_first_frames, drop_n_last_frames and max_samples cannot be negative")
        if depth_unit not in ("m", "mm"):
            raise ValueError(f'depth_output_unit={depth_unit!r} must be "m" or "mm"')
        own_keys = {usual: own for own, usual in data.aliases.items()}
        self.data = data
        self.offsets = {own_keys.get(key, key): steps for key, steps in offsets.items()}
        self.episodes = episodes or data.chosen
        self.shuffle = shuffle
        self.depth_unit = depth_unit
        self.action_key = action_key or own_keys.get(ACTION, ACTION)
        self.state_key = state_key
        self._augment = image_transforms

        self.parts = self._opened_parts(drop_n_first_frames, drop_n_last_frames)
        if max_samples or self._has_undrawn_windows():
            self._keep_drawn(max_samples)
        self._join_parts()
        if unknown := [repr(key) for key in self.offsets if key not in (*self.places, *self.absent_keys)]:
            raise ValueError(f"delta_timestamps has {listed(unknown)}, but takes {listed(self.places)}")

    @property
    def absent_keys(self) -> list[str]:
        """The keys that a policy expects, but that none of these samples has."""
        present = {key for part in self.parts for key in part.dataset.features}
        return [key for key in self.data.features if key not in present]

    def describe(self, draws: int | None = None) -> str:
        """The table of the datasets, with how often each is seen in so many draws, or else in an epoch."""
        if isinstance(self.windows, Mixture):
            return self.windows.describe(draws)
        return self._mixture().describe(draws)

    def without_cameras(self) -> "Samples":
        """The same samples with no camera, which are quick to read. A camera's exclusions still count."""
        lean = copy.copy(self)
        lean._drop_cameras()  # noqa: SLF001
        return lean

    def _drop_cameras(self) -> None:
        self.data = copy.copy(self.data)
        self.data.keep_keys(self.data.features.keys() - set(self.data.camera_keys))
        self.offsets = {key: steps for key, steps in self.offsets.items() if key in self.data.features}
        starts = [ranges.runs(part.drawn_starts()) for part in self.parts]
        self.parts = [self._new_part(part.number, part.split) for part in self.parts]
        for part, own in zip(self.parts, starts):
            self._open(part, own, weighted=self.shuffle)
        self._join_parts()

    def _join_parts(self) -> None:
        self._is_mixture = self.data.mixed or len(self.parts) > 1
        self.places = self._joined_places()
        self.windows: WindowDataset | Mixture = self.parts[0].windows
        if self._is_mixture:
            self.windows = self._mixture()

    def _new_part(self, number: int, split: Split) -> Part:
        roles = {self.state_key: "robot_obs", self.action_key: "actions"}
        return Part(self.data, number, split, self.episodes[number], roles)

    def _opened_parts(self, drop_first: int, drop_last: int) -> list[Part]:
        parts = []
        for number, dataset in enumerate(self.data.datasets):
            for split in dataset.splits:
                part = self._new_part(number, split)
                starts = part.starts_within(drop_first, drop_last)
                if len(starts):
                    self._open(part, starts, weighted=True)
                    if part.windows.drawn_windows:
                        parts.append(part)
            is_last = number == len(self.data.datasets) - 1
            has_none = not any(part.dataset is dataset for part in parts)
            if (has_none and self.shuffle) or (is_last and not parts):
                raise ValueError(f"no sample of {dataset.name} is left once frames are dropped or excluded")
        return parts

    def _open(self, part: Part, starts: np.ndarray, weighted: bool) -> None:
        steps = {
            key: camera_steps(self.data, part.dataset, key, self.depth_unit, self._augment)
            for key in self.data.camera_keys
            if key in part.places
        }
        part.open(starts, self.offsets, steps, weighted)

    def _has_undrawn_windows(self) -> bool:
        """Whether the loader would serve windows that must not come."""
        if not self.shuffle and any(part.dataset.entry.weights for part in self.parts):
            return True  # those of weight 0
        # A `Mixture` of one dataset's splits would bring black cameras back, which no key would mask.
        joins_splits = len(self.parts) > 1 and not self.data.mixed
        return joins_splits and any(part.split.exclusions for part in self.parts)

    def _keep_drawn(self, max_samples: int) -> None:
        """Keeps only the windows that can be drawn, and of those the first of each task if that is asked."""
        starts = [part.drawn_starts() for part in self.parts]
        if max_samples:
            starts = _first_of_each_task(self.parts, starts, max_samples)
        kept = [(part, own) for part, own in zip(self.parts, starts) if len(own)]
        for part, own in kept:
            self._open(part, ranges.runs(own), weighted=self.shuffle)
        self.parts = [part for part, _ in kept]

    def _joined_places(self) -> dict[str, Place]:
        """In a mixture, each field is renamed to its key."""
        places = {}
        for part in self.parts:
            for key, place in part.places.items():
                if key in COUNTERS and self.data.mixed:
                    continue
                places[key] = place
                if place.name and self._is_mixture:
                    places[key] = Place(place.group, key)
        return places

    def _mixture(self) -> Mixture:
        rename = {}
        robots = {}
        for part in self.parts:
            rename[part.name] = {place.name: key for key, place in part.places.items() if place.name}
            if part.dataset.entry.robot:
                robots[part.name] = part.dataset.entry.robot
            elif len(part.dataset.splits) > 1:  # they are of one robot, whatever is recorded
                robots[part.name] = part.windows.robot_type or part.dataset.name
        # With these given it does not warn of cameras that parts lack, which `describe` tells.
        cameras = [key for key, place in self.places.items() if place.group == "rgb_obs"]
        windows = {part.name: part.windows for part in self.parts}
        fps: Any = self.data.file_fps
        return Mixture(windows, self._weights(), rename=rename, cameras=cameras, robots=robots, fps=fps)

    def _weights(self) -> dict[str, float] | None:
        """A dataset's weight is shared among its splits by their sizes."""
        if not (self.shuffle and self.parts[0].dataset.entry.weight):
            return None
        totals: Counter[int] = Counter()
        for part in self.parts:
            totals[part.number] += part.windows.drawn_windows
        return {
            part.name: (part.dataset.entry.weight or 0) * part.windows.drawn_windows / totals[part.number]
            for part in self.parts
        }


def _first_of_each_task(parts: list[Part], starts: list[np.ndarray], total: int) -> list[np.ndarray]:
    """Of each part's starts, those that remain when every task has an equal share of the total."""
    tasks = [part.tasks_at(own) for part, own in zip(parts, starts)]
    distinct = np.unique(np.concatenate(tasks)).tolist()
    room = dict.fromkeys(distinct, max(1, total // len(distinct)))
    kept = []
    for own_starts, own_tasks in zip(starts, tasks):
        keep = np.zeros(len(own_starts), bool)
        for task in np.unique(own_tasks).tolist():
            taken = np.flatnonzero(own_tasks == task)[: room[task]]
            keep[taken] = True
            room[task] -= len(taken)
        kept.append(own_starts[keep])
    return kept
