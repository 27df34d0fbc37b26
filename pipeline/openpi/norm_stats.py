"""Each robot's statistics: those that the run began with, those of the assets, or measured ones."""

from collections.abc import Collection, Mapping
from contextlib import closing

import numpy as np

from playshards.pipeline.openpi.checkpoints import Robot
from playshards.pipeline.openpi.inputs import Inputs, dataset_numbers, loader_for_all
from playshards.pipeline.openpi.recipe import NormStats, Recipe, through
from playshards.pipeline.training.messages import say
from playshards.pipeline.training.samples import Samples
from playshards.pipeline.training.statistics import joints_of, parts_by_robot
from playshards.pipeline.transforms.summaries import Sample, summarised
from playshards.shard_tools.errors import ShardError, listed

VECTORS = ("state", "actions")
KINDS = ("mean", "std", "q01", "q99")
MOST_SAMPLES = 1 << 15  # of each robot. The transforms take them one at a time
_BATCH_SIZE = 256


def robots_of(samples: Samples, assets: NormStats | None, saved: Mapping[str, Robot]) -> dict[str, Robot]:
    """The robots by name, with the statistics that are known. The checkpoint is served as the first.

    Args:
        assets: The statistics in the configuration's assets, which are taken to be the first robot's.
        saved: The robots of the checkpoint that is resumed.
    """
    robots = dict(saved)
    present = parts_by_robot(samples)
    for name, parts in present.items():
        datasets = list(dict.fromkeys(part.dataset.name for part in parts))
        joints = joints_of(samples, parts[0])
        known = [own for own, robot in saved.items() if own == name or set(robot.datasets) & set(datasets)]
        if len(saved) == len(present) == 1:
            known = list(saved)  # the data may have moved
        if known:
            robot = robots[known[0]]
            _check_joints(name, joints, robot)
            robot.datasets = list(dict.fromkeys(robot.datasets + datasets))
        elif assets and not robots:
            _check_finite(assets)
            say(f"the statistics of {name} are those in the assets")
            robots[name] = Robot(datasets, joints, stats=assets)
        else:
            robots[name] = Robot(datasets, joints, stats={})
    return robots


def _check_joints(name: str, joints: Mapping[str, list[str] | None], robot: Robot) -> None:
    for key, names in joints.items():
        if names and robot.joints.get(key) not in (None, names):
            raise ValueError(
                f"{key} of {name} has the columns {listed(names)}, but this run began with "
                f"{listed(robot.joints[key] or ())}. Begin a new run from this checkpoint's weights"
            )


def _check_finite(stats: NormStats) -> None:
    for key, own in stats.items():
        if not all(np.isfinite(values).all() for values in own.values()):
            raise ValueError(
                f"the statistics of {key} in the assets hold NaN or infinity. "
                "Delete that norm_stats.json to have them measured"
            )


def measured(recipe: Recipe, inputs: Inputs, samples: Samples, datasets: Collection[str]) -> NormStats:
    """The statistics of one robot's datasets, as they come from the configuration's data transforms.

    They are over the samples that an epoch draws, or a random choice of `MOST_SAMPLES` of them. The steps
    that pad a chunk count, as they do in openpi's loss. `samples` should have no cameras.
    """
    parts = [part for part in samples.parts if part.dataset.name in datasets]
    numbers = {part.number for part in parts}
    fewest = min(MOST_SAMPLES, sum(part.windows.drawn_windows for part in parts))
    loader = loader_for_all(samples, _BATCH_SIZE)
    found: dict[str, list[np.ndarray]] = {key: [] for key in VECTORS}
    while len(found["state"]) < fewest:  # an epoch has few samples of a robot with a low weight
        with closing(loader.batches()) as batches:
            for batch in batches:
                columns = inputs.columns(batch)
                for row, number in enumerate(dataset_numbers(batch)):
                    if number in numbers:
                        sample = through(recipe.data_steps, inputs.sample(columns, row, number))
                        for key in VECTORS:
                            found[key].append(np.asarray(sample[key], np.float32))
                if len(found["state"]) >= MOST_SAMPLES:
                    break
    say(f"measured the statistics of {listed(datasets)} on {len(found['state']):,} samples")
    return {key: _summary(key, np.stack(found.pop(key))) for key in VECTORS}


def _summary(key: str, values: np.ndarray) -> dict[str, np.ndarray]:
    check_finite(key, values)
    rows = values.reshape(-1, values.shape[-1])
    labels = range(rows.shape[1])
    by_column = summarised([Sample(labels, [rows.T], [np.ones(len(rows))], 1.0)], KINDS)
    table = np.stack([by_column[label][:, 0] for label in labels], axis=1)
    return dict(zip(KINDS, table))


def check_finite(key: str, values: np.ndarray) -> None:
    if not np.isfinite(values).all():
        raise ShardError(
            f"a sample has NaN or infinity in its {key}. Convert the data, run `playshards check --exclude` "
            "on the shards, and give those as --data"
        )
