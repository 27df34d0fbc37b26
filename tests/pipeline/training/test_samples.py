"""What the launchers ask of `TrainingData` and `Samples` beyond `make_loader`."""

import cProfile
import pstats

import numpy as np
import pytest
import torch

from playshards import WindowLoader, convert
from playshards.pipeline.training.data import TrainingData
from playshards.pipeline.training.loader import LeRobotLoader
from playshards.pipeline.training.samples import Samples
from playshards.pipeline.training.statistics import Statistics
from playshards.pipeline.training.translation import Translation
from playshards.shard_tools.editing.exclusions import exclude
from playshards.shard_tools.format.exclusion_table import Exclusion
from tests.pipeline.training.arms import STATE, STEPS, TOP, V3, WRIST, joined, mixture, write_arm


def test_only_kept_keys_are_read_and_letterboxing_keeps_the_aspect():
    data = TrainingData(V3)
    data.keep_keys([WRIST, "action"])
    data.resize((8, 8), letterbox=True)
    got = joined(LeRobotLoader(Samples(data, {}, shuffle=False), 8))
    assert not {TOP, STATE, "seat"} & set(got)
    assert got[WRIST].dtype == torch.uint8
    assert got[WRIST].any(3).any(1).any(0).tolist() == [False, *[True] * 6, False]


def test_without_cameras_the_samples_are_the_same(tmp_path):
    convert(write_arm(tmp_path / "arm", episodes=1), tmp_path / "shards")
    exclude(tmp_path / "shards/train", [Exclusion(TOP, 4, 6)])
    samples = Samples(TrainingData(tmp_path / "shards"), {TOP: [0, 1], "action": [0, 1]}, shuffle=False)
    lean = joined(LeRobotLoader(samples.without_cameras(), 8))
    whole = joined(LeRobotLoader(samples, 8))
    assert lean["index"].tolist() == np.delete(np.arange(STEPS), [3, 4, 5, 6]).tolist()
    assert set(whole) - set(lean) == {TOP, f"{TOP}_is_pad"}
    assert torch.equal(lean["action"], whole["action"])


@pytest.mark.parametrize("robots", [["arm"], ["arm", "other"]])
def test_translating_a_batch_makes_no_call_per_sample(tmp_path, robots):
    entries = [{"root": write_arm(tmp_path / robot, robot=robot)} for robot in robots]
    samples = Samples(TrainingData(mixture(tmp_path, *entries)), {"action": [0, 1]})
    translate = Translation(samples, Statistics(samples))
    calls = []
    for batch_size in (8, 8, 80):  # the first warms up
        windows = next(iter(WindowLoader(samples.windows, batch_size, threads=0)))
        profile = cProfile.Profile()
        assert len(profile.runcall(translate, windows)["task"]) == batch_size
        calls.append(pstats.Stats(profile).total_calls)
    assert calls[1] == calls[2]
