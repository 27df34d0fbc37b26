"""Datasets assembled from public files, which are not part of the project."""

import json
import shutil

import numpy as np
import pytest

from playshards import Split, annotate, convert, verify
from playshards.pipeline import WindowDataset, WindowLoader
from playshards.pipeline.transforms import build_transforms
from playshards.shard_tools.sources.npz.npy_format import load_npy


@pytest.mark.slow
@pytest.mark.parametrize("profile", ["fast", "small"])
def test_calvin_with_all_ten_fields(samples, tmp_path, profile):
    real, source = samples / "real/calvin", tmp_path / "training"
    files = sorted(real.glob("episode_*.npz"))
    shutil.copytree(real / ".hydra", source / ".hydra", copy_function=shutil.copyfile)
    shutil.copyfile(real / "statistics.yaml", source / "statistics.yaml")
    for number in range(100):
        (source / f"episode_{number:07d}.npz").symlink_to(files[number % 3 // 2])
    np.save(source / "ep_start_end_ids.npy", [[0, 99]])
    convert(source, tmp_path / "out", profile=profile)

    split = Split(tmp_path / "out")
    assert len(split.fields) == 10
    for frame_id, file in zip((1, 2), files):
        for name, array in np.load(file).items():
            assert split.read(name, frame_id).tobytes() == array.tobytes()
    pickled = real / "annotations_numpy1.npy"
    content = load_npy(pickled.read_bytes(), str(pickled))
    language = content["language"]
    assert np.array_equal(language["emb"], np.load(pickled, allow_pickle=True).item()["language"]["emb"])
    annotate(
        tmp_path / "out",
        content["info"]["indx"][:2],
        language["ann"][:2],
        language["task"][:2],
        language["emb"][:2],
    )
    transforms = build_transforms({"robot_obs": []}, split)
    assert transforms["robot_obs"].transforms[0].mean[0] == 0.039233
    by_default = WindowDataset(tmp_path / "out").observation_space
    assert sorted(by_default["rgb_obs"]) == ["rgb_gripper", "rgb_static"]
    space = {"rgb_obs": ["rgb_tactile"], "depth_obs": ["depth_tactile"], "actions": ["rel_actions"]}
    windows = WindowDataset(
        tmp_path / "out", {**space, "state_obs": ["robot_obs"]}, key="lang", transforms=transforms
    )
    batch = next(iter(WindowLoader(windows, 4)))
    assert batch["depth_obs"]["depth_tactile"].shape == (4, 32, 2, 160, 120)
    assert batch["rgb_obs"]["rgb_tactile"].shape == (4, 32, 6, 160, 120)
    assert batch["task"] == ["open_drawer"] * 4


@pytest.mark.slow
def test_taco(samples, tmp_path):
    real = samples / "real/taco"
    (source := tmp_path / "taco").mkdir()
    for path in real.iterdir():
        shutil.copyfile(path, source / path.name)
    splits = {
        name: [[a, a + 20] for a, _ in rows[:2]]
        for name, rows in json.loads((real / "split.json").read_text()).items()
    }
    (source / "split.json").write_text(json.dumps(splits))
    for first, last in splits["training"] + splits["validation"]:
        for number in range(first, last + 1):
            (source / f"episode_{number:06d}.npz").symlink_to(real / "hulc_2_episode.npz")
    convert(source, tmp_path / "out")
    assert verify(tmp_path / "out", source) == []
    space = {"rgb_obs": ["rgb_static"], "state_obs": ["robot_obs"], "actions": ["rel_actions_world"]}
    dataset = WindowDataset(tmp_path / "out/validation", space, relative_actions=True)
    assert dataset.validation
    assert np.array_equal(
        dataset[0]["rgb_obs"]["rgb_static"][5].movedim(0, 2),
        np.load(real / "hulc_2_episode.npz")["rgb_static"],
    )
    assert not dataset[0]["actions"][-1, :6].any()


def test_drq(samples, tmp_path):
    convert(samples / "real/drq", tmp_path)
    space = {"rgb_obs": ["observation"], "state_obs": ["reward", "discount"], "actions": ["action"]}
    dataset = WindowDataset(tmp_path, space, min_window_size=5, max_window_size=5, include_last_frame=True)
    episode = np.load(max((samples / "real/drq").iterdir()))
    assert len(dataset) == 3 * 97
    assert np.array_equal(dataset[-1]["rgb_obs"]["observation"], episode["observation"][-5:])
    assert np.array_equal(dataset[-1]["actions"], episode["action"][-5:])


@pytest.mark.slow
def test_the_simulators_zip(samples, tmp_path):
    convert(samples / "calvin_sim.zip", tmp_path)
    assert verify(tmp_path, samples / "calvin_sim.zip") == []
    assert WindowDataset(tmp_path / "training")[0]["scene"] == "calvin_scene_D"


def test_a_lone_episode_loads_with_no_flags(samples, tmp_path):
    path = max((samples / "real/drq").iterdir())
    convert(path, tmp_path)
    window, episode = WindowDataset(tmp_path)[3, 16], np.load(path)
    assert np.array_equal(window["rgb_obs"]["observation"][:16], episode["observation"][3:19])
    assert np.array_equal(window["actions"][:16], episode["action"][3:19])
