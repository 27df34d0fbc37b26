"""`playshards info mix.yaml`. torch is imported only once it runs."""

from typing import Any

from playshards.shard_tools.limits import available_cores


def describe_mixture(path: str) -> tuple[dict[str, Any], str]:
    """What `info` prints of a mixture's file: as JSON, and as the table that a run begins with."""
    from playshards.pipeline.training.data import TrainingData
    from playshards.pipeline.training.samples import Samples
    from playshards.pipeline.training.statistics import parts_by_robot, share_of

    samples = Samples(TrainingData(path, rename_map={}, jobs=available_cores()), {})
    robots = {part.name: robot for robot, parts in parts_by_robot(samples).items() for part in parts}
    datasets = [
        {
            "name": part.name,
            "samples": part.windows.drawn_windows,
            "share": share_of(samples, part),
            "fps": part.windows.fps,
            "robot": robots[part.name],
            "shapes": {key: list(part.dataset.features[key]["shape"]) for key in part.places},
        }
        for part in samples.parts
    ]
    return {"datasets": datasets}, samples.describe()
