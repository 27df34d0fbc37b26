"""`LeRobotLoader`: a `WindowLoader` whose batches have LeRobot's keys."""

from collections.abc import Callable, Mapping
from functools import cached_property, partial
from typing import Any

from playshards.pipeline.devices import with_tensors
from playshards.pipeline.loading.loader import WindowLoader
from playshards.pipeline.training.features import is_camera
from playshards.pipeline.training.own_statistics import Stats
from playshards.pipeline.training.samples import Samples
from playshards.pipeline.training.statistics import Statistics
from playshards.pipeline.training.translation import Batch, Translation


class Meta:
    """What it takes to make a policy for the data, as LeRobot's `meta` has it.

    Attributes:
        features: Each key's `dtype`, `shape` and `names`, as in LeRobot's info.json.
        camera_keys: The keys of the cameras, depth included.
        fps: The samples' frame rate, or None if it is unknown.
        tasks: The sentences.
    """

    def __init__(self, samples: Samples, statistics: Statistics) -> None:
        self._statistics = statistics
        self._aliases = samples.data.aliases
        self.features = self._with_aliases(statistics.features)
        self.camera_keys = [key for key, feature in samples.data.features.items() if is_camera(feature)]
        self.fps = samples.data.fps
        self.tasks = samples.data.tasks

    @cached_property
    def stats(self) -> dict[str, Stats]:
        """Each key's statistics, for a normaliser. In a mixture, they are the first robot's."""
        return self._with_aliases(self._statistics.stats)

    @property
    def robot_stats(self) -> dict[str, dict[str, Stats]]:
        """By the robot's name, the statistics of its own states and actions."""
        return {name: robot.stats for name, robot in self._statistics.robots.items()}

    def _with_aliases(self, by_key: dict[str, Any]) -> dict[str, Any]:
        return by_key | {usual: by_key[own] for own, usual in self._aliases.items()}


class LeRobotLoader(WindowLoader):
    """A `WindowLoader` whose batches equal `LeRobotDataset`'s, collated. `make_loader` makes one.

    Args:
        samples: The windows to load.
        batch_size: Samples per batch and rank.
        statistics: Those of the training samples. By default, of `samples`.
        map_robots: Whether the other robots of a mixture are mapped onto the first one's statistics.
        on_batch: A function that gets each translated batch on a loader thread, and returns the loop's.
        numpy: Whether batches hold NumPy arrays in place of tensors.
        options: The other keywords of `WindowLoader`, such as `seed`, `device`, `threads`, `decoded_bytes`,
            `frame_cache_bytes` and `frame_cache_dir`. Decoded frames stay in the host's memory.

    Attributes:
        meta: The `features`, `camera_keys`, `fps`, `tasks`, `stats` and `robot_stats` to make a policy with.

    Example:
        >>> loader = make_loader("shards/training", shuffle=False, drop_n_last_frames=7)
        >>> loader.meta.features["action"]["shape"]
        (7,)
    """

    def __init__(
        self,
        samples: Samples,
        batch_size: int,
        statistics: Statistics | None = None,
        *,
        map_robots: bool = True,
        on_batch: Callable[[Batch], Any] | None = None,
        numpy: bool = False,
        **options: Any,
    ) -> None:
        statistics = statistics or Statistics(samples)
        self.samples = samples
        self.meta = Meta(samples, statistics)
        translate: Callable[[Batch], Any] = Translation(samples, statistics if map_robots else None)
        if numpy:
            translate = partial(_in_turn, translate, _as_arrays)
        if on_batch:
            translate = partial(_in_turn, translate, on_batch)
        options["shuffle"] = "auto" if samples.shuffle else None
        super().__init__(samples.windows, batch_size, frames_on_host=True, on_batch=translate, **options)

    def state_dict(self) -> dict[str, Any]:
        """The position after the batches handed out so far: plain JSON, the same on every rank."""
        return {**super().state_dict(), "as_in_version_1": self.samples.data.as_in_version_1}


def is_of_version_1(state: Any) -> bool:
    """Whether a loader's state needs its `TrainingData` opened `as_in_version_1`."""
    return isinstance(state, Mapping) and (state.get("version") == 1 or bool(state.get("as_in_version_1")))


def _as_arrays(batch: Batch) -> Batch:
    return with_tensors(batch, lambda tensor: tensor.numpy())


def _in_turn(first: Callable[[Batch], Batch], second: Callable[[Batch], Any], batch: Batch) -> Any:
    return second(first(batch))
