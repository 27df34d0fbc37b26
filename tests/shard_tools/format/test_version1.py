"""Shards and states of format version 1 must open in every later release. Never regenerate these files."""

import hashlib
import json
from pathlib import Path

import pytest

from playshards import Split, WindowDataset, WindowLoader, WindowStream, verify

FOLDER = Path(__file__).parents[2] / "data/version1"
EXPECTED = json.loads((FOLDER / "expected.json").read_text())


def summary(batch):
    tensors = [
        batch["rgb_obs"]["rgb_static"],
        batch["depth_obs"]["depth_static"],
        batch["actions"],
        batch["lang"],
    ]
    tensors += [batch["robot_obs"], batch["state_info"]["scene_obs"]]
    digest = hashlib.sha256(b"".join(tensor.numpy().tobytes() for tensor in tensors)).hexdigest()[:12]
    return [*(batch[key].tolist() for key in ("idx", "window_size", "is_repeat")), digest]


def stream(case, rank):
    dataset = WindowDataset(FOLDER / "training", **case["dataset"])
    return WindowStream(dataset, rank=rank, **case["stream"])


def test_the_shards_are_whole():
    split = Split(FOLDER / "training")
    assert verify(FOLDER / "training") == []
    assert split.episodes.tolist() == [[300, 360], [100, 139], [140, 147], [400, 430], [500, 540]]
    assert split.scenes == {"A": [0, 350], "B": [351, 999]}
    assert split.annotations().texts == ["do thing 0", "do thing 1", "do thing 2"]
    assert split.goals()["task_0"]["ann"] == ["do it"]
    assert split.side_file(".hydra/merged_config.yaml") == b"env: {}\n"
    assert split.statistics["actions"] == EXPECTED["statistics"]


@pytest.mark.parametrize("case", EXPECTED["loaders"], ids=lambda case: case["name"])
def test_a_loader_state_gives_the_same_windows_in_the_same_order(case):
    for rank, expected in enumerate(case["batches"]):
        loader = WindowLoader(stream(case, rank), **case["loader"])
        loader.load_state_dict(case["state"])
        assert list(map(summary, loader)) == expected


def test_a_streams_state_gives_the_same_order():
    case = EXPECTED["stream"]
    windows = iter(stream(case, 1))
    windows.load_state_dict(case["state"])
    assert [[window["idx"], window["window_size"]] for window in windows] == case["windows"]
