"""`make_loader`: LeRobot's batches for a loop of one's own."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from playshards.pipeline.training.cameras import Augment
from playshards.pipeline.training.data import TrainingData
from playshards.pipeline.training.features import Size
from playshards.pipeline.training.loader import LeRobotLoader, is_of_version_1
from playshards.pipeline.training.messages import say
from playshards.pipeline.training.samples import Samples, frame_offsets
from playshards.pipeline.training.statistics import Statistics
from playshards.shard_tools.storage.locations import Location


def make_loader(
    source: Location,
    batch_size: int = 32,
    delta_timestamps: Mapping[str, Sequence[float]] | None = None,
    *,
    episodes: Sequence[int] | None = None,
    resize: Size | Mapping[str, Size] | None = None,
    depth_output_unit: str = "mm",
    fps: float | None = None,
    cache_dir: Location | None = None,
    shuffle: bool = True,
    image_transforms: Augment | None = None,
    drop_n_first_frames: int = 0,
    drop_n_last_frames: int = 0,
    max_samples: int = 0,
    normalization: str | Mapping[str, str] = "MEAN_STD",
    use_relative_actions: bool = False,
    relative_exclude_joints: Sequence[str] = ("gripper",),
    **options: Any,
) -> LeRobotLoader:
    """The batches that `lerobot-train` gets, for your own loop. LeRobot need not be installed.

    Args:
        source: A LeRobot dataset's folder or repo id, any other source that `convert` reads, shards, or a
            mixture's YAML file. A source is converted into the cache on first use.
        batch_size: Samples per batch and rank.
        delta_timestamps: For each key that gets a time axis, the seconds from the sample's own frame.
        episodes: The numbers of the episodes to use. By default all.
        resize: (height, width) or "HxW" for all cameras, or a dict of those by key.
        depth_output_unit: "mm" or "m".
        fps: The frame rate of data that records none. Data that records another is loaded at this one.
        cache_dir: Where converted sources lie. By default ~/.cache/playshards/converted.
        shuffle: Whether to shuffle and to follow a mixture's weights. If not, each sample comes once.
        image_transforms: A function of each sample's (T, C, H, W) from each colour camera. If it takes a
            `generator`, as LeRobot's does, its draws follow from the seed and the epoch.
        drop_n_first_frames, drop_n_last_frames: So many frames of each episode begin no sample.
        max_samples: Keep about so many samples, the first ones of each task. With 0, keep all.
        normalization: How you normalise with `meta.stats`: "MEAN_STD", "MIN_MAX", "QUANTILES" or
            "QUANTILE10", or a dict of those by key. It matters only in a mixture of several robots.
        use_relative_actions: Whether your policy subtracts the state from its actions. The action's
            statistics are then those of the differences. The batches still hold absolute actions.
        relative_exclude_joints: The joints that it leaves absolute: those with one of these in their name.
        options: The keywords of `WindowLoader`, such as `seed`, `device`, `threads`, `decoded_bytes`,
            `frame_cache_bytes` and `frame_cache_dir`.

    Raises:
        ShardError: The source is missing or damaged, lacks a chosen episode, or has a feature that cannot
            be loaded.
        ValueError: An argument or the mixture's file is wrong.

    Example:
        >>> loader = make_loader("lerobot/pusht", 32, {"action": [n / 10 for n in range(16)]})
        >>> next(iter(loader))["action"].shape, loader.meta.stats["action"]["mean"].shape
        (torch.Size([32, 16, 2]), (2,))
    """
    root: Location | None = source
    repo_id = None
    if isinstance(source, str):  # it may be either
        root = None
        repo_id = source

    def open_samples(as_in_version_1: bool) -> tuple[Samples, Statistics]:
        data = TrainingData(
            root, repo_id, episodes=episodes, fps=fps, cache_dir=cache_dir, as_in_version_1=as_in_version_1
        )
        if resize is not None:
            data.resize(resize)
        samples = Samples(
            data,
            frame_offsets(delta_timestamps, data.fps),
            shuffle=shuffle,
            image_transforms=image_transforms,
            depth_unit=depth_output_unit,
            drop_n_first_frames=drop_n_first_frames,
            drop_n_last_frames=drop_n_last_frames,
            max_samples=max_samples,
        )
        if data.mixed:
            say("the mixture", *samples.describe().splitlines())
        absolute_joints = relative_exclude_joints if use_relative_actions else None
        return samples, Statistics(samples, normalization, absolute_joints)

    return _ReopeningLoader(open_samples, batch_size, options)


class _ReopeningLoader(LeRobotLoader):
    """It opens its data again if it is given a state of version 1, which knew the data in another form."""

    def __init__(
        self,
        open_samples: Callable[[bool], tuple[Samples, Statistics]],
        batch_size: int,
        options: dict[str, Any],
    ) -> None:
        self._open_samples: Callable[[bool], tuple[Samples, Statistics]] | None = open_samples
        self._options = options
        samples, statistics = open_samples(False)
        super().__init__(samples, batch_size, statistics, **options)

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_open_samples": None}

    def load_state_dict(self, state: Mapping[str, Any], *, restart_changed: bool = False) -> list[str]:
        if self._open_samples and is_of_version_1(state) != self.samples.data.as_in_version_1:
            samples, statistics = self._open_samples(is_of_version_1(state))
            super().__init__(samples, self.batch_size, statistics, **self._options)
        return super().load_state_dict(state, restart_changed=restart_changed)
