"""The `LeRobotDatasetMetadata` that LeRobot's trainer makes its policy from."""

from pathlib import Path
from typing import Any

import numpy as np
import torch

from playshards.pipeline.lerobot.flags import flags_that_measure_files, flags_that_read_files
from playshards.pipeline.training.own_statistics import why_not_whole
from playshards.pipeline.training.samples import Samples
from playshards.pipeline.training.statistics import Statistics
from playshards.shard_tools.errors import listed

_NEED_THE_RATE = ("cosmos3", "lawam")


def dataset_metadata(cfg: Any, samples: Samples, statistics: Statistics) -> Any:
    """LeRobot's own for a lone v3.0 dataset, and otherwise one without a folder, with our statistics."""
    from lerobot.datasets import LeRobotDatasetMetadata
    from lerobot.utils.constants import IMAGENET_STATS

    data = samples.data
    dataset = data.datasets[0]
    has_folder = dataset.is_lerobot_source and isinstance(dataset.source, Path) and not data.mixed
    if has_folder and dataset.info["codebase_version"] == "v3.0":
        if (flags := flags_that_measure_files(cfg)) and (reason := why_not_whole(samples)):
            raise ValueError(
                f"{listed(flags)} measures all of the dataset's files itself, but {reason}. "
                "Make a dataset of what you train on, with `playshards export`"
            )
        meta = LeRobotDatasetMetadata(cfg.dataset.repo_id, dataset.source, cfg.dataset.revision)
    elif flags := flags_that_read_files(cfg):
        raise ValueError(f"{listed(flags)} reads files itself, so it needs one LeRobot v3.0 dataset")
    else:
        meta = _without_folder(cfg.dataset.repo_id, samples)

    policy = cfg.trainable_config
    if policy.type in _NEED_THE_RATE and not (data.fps or getattr(policy, "fps", None)):
        raise ValueError("this policy needs the frame rate, which the data does not record: give --fps")
    if data.fps != meta.info.fps:
        meta.info.fps = data.fps
    meta.info.features = statistics.features
    meta.stats = {key: dict(own) for key, own in statistics.stats.items()}
    if cfg.dataset.use_imagenet_stats:
        for key in set(meta.camera_keys) - set(meta.depth_keys):
            meta.stats[key] |= {kind: torch.tensor(values) for kind, values in IMAGENET_STATS.items()}
    return meta


def _without_folder(repo_id: str, samples: Samples) -> Any:
    import pandas
    from lerobot.datasets import LeRobotDatasetMetadata
    from lerobot.datasets.utils import DatasetInfo

    data = samples.data
    tools = [dataset.info["tools"] for dataset in data.datasets if dataset.info.get("tools")]
    meta = LeRobotDatasetMetadata.__new__(LeRobotDatasetMetadata)
    meta.repo_id = repo_id
    meta.revision = meta.root = meta.subfolder = None
    meta.info = DatasetInfo(
        codebase_version="v3.0",
        fps=1,  # it takes no None, so the caller sets the rate
        features={},
        total_episodes=data.first_episodes[-1],
        total_frames=data.first_indices[-1],
        total_tasks=len(data.tasks),
        robot_type=data.datasets[0].splits[0].metadata.get("robot_type"),
        tools=next(iter(tools), None),
    )
    meta.episodes = _episode_table(samples)
    meta.tasks = pandas.DataFrame(
        {"task_index": range(len(data.tasks))}, pandas.Index(data.tasks, name="task")
    )
    return meta


def _episode_table(samples: Samples) -> Any:
    """An episode that was not converted has no frames and no tasks."""
    import datasets

    data = samples.data
    count = data.first_episodes[-1]
    tasks: list[list[str]] = [[] for _ in range(count)]
    lengths = np.zeros(count, np.int64)
    begins = np.zeros(count, np.int64)
    for dataset, first_episode, first_index in zip(data.datasets, data.first_episodes, data.first_indices):
        for number, episode in dataset.episodes.items():
            tasks[first_episode + number] = episode.tasks
            lengths[first_episode + number] = episode.length
            begins[first_episode + number] = first_index + episode.index
    columns = {
        "episode_index": np.arange(count),
        "tasks": tasks,
        "length": lengths,
        "dataset_from_index": begins,
        "dataset_to_index": begins + lengths,
    }
    return datasets.Dataset.from_dict(columns)
