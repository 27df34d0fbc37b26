"""The drop-in class under the configurations of FLOWER and MDT, against a plain reading of the npz files."""

import pickle

import hydra
import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

from playshards import ShardDataset, ShardError, WindowLoader, WindowStream
from playshards.shard_tools.format.window_table import fnv1_32
from tests.datasets import OBS_SPACE, assert_same, read_npz

CAMERAS = ["rgb_static", "rgb_gripper"]
FLOWER = {
    "_target_": "playshards.calvin.ShardDataset",
    "key": "lang",
    "save_format": "npz",
    "batch_size": 4,
    "num_workers": 0,
    "obs_space": {**OBS_SPACE, "depth_obs": []},
    "proprio_state": {"n_state_obs": 8, "keep_indices": [[0, 7], [14, 15]]},
    "lang_folder": "lang_annotations",
    "min_window_size": 10,
    "max_window_size": 10,
    "pad": False,
    "obs_seq_len": 1,
    "action_seq_len": 10,
    "future_range": 1,
    "use_extracted_rel_actions": True,
}
MDT = FLOWER | {
    "obs_space": {**OBS_SPACE, "rgb_obs": [*CAMERAS, "gen_static", "gen_gripper"]},
    "min_window_size": 21,
    "max_window_size": 50,
    "window_sampling_strategy": "geometric",
    "geometric_p_value": 0.1,
    "img_gen_frame_diff": 3,
}

pytestmark = pytest.mark.filterwarnings("error::UserWarning", "ignore:episodes 2 are too short")


def instance(config, folder, **changes):
    return hydra.utils.instantiate(config | changes, datasets_dir=folder)


def assert_holds(window, folder, observed, acted):
    for name in CAMERAS:
        assert np.array_equal(window["rgb_obs"][name].movedim(1, 3), read_npz(folder, name, observed))
    state = torch.from_numpy(read_npz(folder, "robot_obs", observed))
    assert_same(window["state_info"]["robot_obs"], state)
    assert_same(window["robot_obs"], state[:, [*range(7), 14]].float())
    assert_same(window["actions"], torch.from_numpy(read_npz(folder, "rel_actions", acted)).float())


@pytest.mark.parametrize("observed", [1, 2])
def test_flower_sees_some_frames_and_the_actions_from_the_last_of_them(npz, shards, observed):
    dataset = instance(FLOWER, shards / "training", obs_seq_len=observed)
    assert dataset.episode_lookup[:56].tolist() == [*range(5210, 5265), 1002]
    for idx in (0, 54, 55):
        start, window = dataset.episode_lookup[idx], dataset[idx]
        now = start + observed - 1
        assert_holds(window, npz / "training", range(start, now + 1), range(now, now + 10))
        assert window["lang_text"] == dataset.lang_text[dataset.lang_lookup[idx]]
        assert "future_frame_diff" not in window


def test_flowers_augmentations_draw_window_by_window(shards):
    dataset = instance(FLOWER, shards / "training")
    dataset.transforms = dict.fromkeys(CAMERAS, lambda frames: torch.rand(len(frames)))
    torch.manual_seed(0)
    drawn = [window["rgb_obs"][name].item() for window in dataset.__getitems__([0, 1]) for name in CAMERAS]
    torch.manual_seed(0)
    assert drawn == [torch.rand(1).item() for _ in range(4)]


def test_mdt_adds_a_goal_and_future_images(npz, shards):
    folder, dataset = npz / "validation", instance(MDT, shards / "validation", key="vis")
    dataset.transforms = {"gen_gripper": lambda frames: frames.float()}
    for idx, cap in ((0, 50), (7, 50), (569, 21)):
        start, window = 5200 + idx, dataset[idx]
        goal = min(start + 10 + 21 + fnv1_32(str(idx)) % (cap - 20), 5790)
        assert_holds(window, folder, [start, goal], range(start, start + 10))
        assert np.array_equal(
            window["depth_obs"]["depth_static"], read_npz(folder, "depth_static", [start, goal])
        )
        future = {
            name: torch.from_numpy(read_npz(folder, name, [start + 3])).movedim(3, 1) for name in CAMERAS
        }
        assert_same(window["rgb_obs"]["gen_static"], future["rgb_static"])
        assert_same(window["rgb_obs"]["gen_gripper"], future["rgb_gripper"].float())
        assert window["future_frame_diff"] == 3


@pytest.mark.parametrize("decoded_bytes", [None, 1 << 20])
def test_mdts_draws_under_the_fast_loader(npz, shards, decoded_bytes):
    changes = {
        "key": "vis",
        "img_gen_frame_diff": -1,
        "frames": [(5200, 5790)],
        "decoded_bytes": decoded_bytes,
    }
    (batch,) = WindowLoader(WindowStream(instance(MDT, shards / "training", **changes)), 600)
    sizes, diffs = batch["window_size"][batch["idx"] < 540].numpy(), batch["future_frame_diff"]
    assert sizes.mean() == pytest.approx(np.average(np.arange(21, 51), weights=0.9 ** np.arange(30)), abs=1)
    assert set(diffs.tolist()) == set(range(10))
    stored = read_npz(npz / "training", "rgb_static", (5200 + batch["idx"] + diffs)[:8, None])
    assert np.array_equal(batch["rgb_obs"]["gen_static"][:8].movedim(2, 4), stored)


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"obs_seq_len": 1, "action_seq_len": 10}, "pad=False"),
        ({"obs_seq_len": 1, "pad": False}, "action_seq_len"),
        ({"window_sampling_strategy": "poisson"}, "window_sampling_strategy"),
        ({"decoded_bytes": 10}, "decoded_bytes=10 must be at least"),
        ({"decoded_bytes": 1 << 60}, "would do"),
    ],
)
def test_refusals(shards, keywords, message):
    with pytest.raises((TypeError, ValueError), match=message):
        ShardDataset(shards / "training", **keywords)


@pytest.mark.slow
def test_workers_fill_one_cache_of_decoded_frames(source, tmp_path, command):
    command("convert", source, tmp_path / "out")
    plain = ShardDataset(tmp_path / "out", validation=True, resident_bytes=0, frame_cache_bytes=0)
    cached = ShardDataset(tmp_path / "out", validation=True, resident_bytes=0)
    expected = list(DataLoader(plain, 16))
    assert_same(list(DataLoader(cached, 16, num_workers=2, multiprocessing_context="fork")), expected)
    assert_same(list(DataLoader(pickle.loads(pickle.dumps(cached)), 16)), expected)
    (shard,) = (tmp_path / "out").glob("*.tar")
    with shard.open("r+b") as file:
        file.write(bytes(shard.stat().st_size))
    assert_same(list(DataLoader(cached, 16)), expected)
    with pytest.raises(ShardError):
        plain[0]
