import pickle
import shutil

import numpy as np
import pytest
import torch
from omegaconf import OmegaConf

from playshards import (
    Goal,
    ShardError,
    ShardWriter,
    WindowDataset,
    WindowLoader,
    WindowStream,
    convert,
    pipeline,
)
from tests import datasets
from tests.datasets import OBS_SPACE, STATE_ONLY, assert_same, read_npz


@pytest.mark.parametrize("resident_bytes", [0, 1 << 20])
def test_windows_across_clips_and_shards_equal_the_npz_files(npz, shards, resident_bytes):
    dataset = WindowDataset(shards / "training", OBS_SPACE, resident_bytes=resident_bytes)
    for idx in range(224, 258, 3):
        window = dataset[idx]
        ids = 5200 + idx + np.minimum(np.arange(32), window["window_size"] - 1)
        assert np.array_equal(
            window["rgb_obs"]["rgb_static"].movedim(1, 3), read_npz(npz / "training", "rgb_static", ids)
        )
        assert np.array_equal(window["state_info"]["scene_obs"], read_npz(npz / "training", "scene_obs", ids))


def test_training_sizes_are_uniform_and_follow_numpys_seed(shards):
    dataset = WindowDataset(shards / "training", STATE_ONLY)

    def sizes(count):
        np.random.seed(0)
        return [dataset[0]["window_size"] for _ in range(count)]

    counts = np.bincount(sizes(1700), minlength=33)
    assert counts[:16].sum() == 0
    assert counts[16:].min() > 60
    assert sizes(20) == sizes(20)


def test_defaults_labels_and_attributes(shards):
    dataset = WindowDataset(shards / "training", key="lang")
    window = dataset[np.int32(50), np.int64(17)]
    assert (window["idx"], window["window_size"], window["scene"]) == (50, 17, "scene_A")
    assert (window["lang_text"], window["task"]) == ("do thing 1", "task_1")
    assert (list(window["rgb_obs"]), list(window["depth_obs"])) == (
        ["rgb_gripper", "rgb_static"],
        ["depth_static"],
    )
    assert window["robot_obs"].shape == (32, 15)
    assert (dataset.abs_datasets_dir, dataset.with_lang, dataset.relative_actions) == (
        shards / "training",
        True,
        True,
    )
    assert dataset[-1]["idx"] == len(dataset) - 1
    assert_same(pickle.loads(pickle.dumps(dataset))[50, 17], window)


def test_omegaconf_settings_equal_plain_ones(shards):
    proprio = {
        "keep_indices": [[0, 7], [14, 20]],
        "robot_orientation_idx": [3, 6],
        "normalize_robot_orientation": False,
    }
    windows = [
        WindowDataset(
            shards / "validation",
            wrap(OBS_SPACE),
            wrap(proprio),
            transforms={"robot_obs": lambda x: x.mul_(2)},
        )[3]
        for wrap in (dict, OmegaConf.create)
    ]
    assert_same(*windows)
    stored = windows[0]["state_info"]["robot_obs"].float()
    assert torch.equal(windows[0]["robot_obs"][:, 2:4], stored[:, 2:4] * torch.tensor([2, 1]))


def test_a_window_never_runs_past_its_range(tmp_path):
    # CALVIN lets the first range's last windows borrow from the next, which follows on at once.
    convert(datasets.write_split(tmp_path / "npz", [(0, 40)], [(0, 10), (7, 20)]), tmp_path / "out")
    dataset = WindowDataset(tmp_path / "out", key="lang", min_window_size=4, max_window_size=8)
    assert dataset.batch_spec().spec.table.caps[:8].tolist() == [8, 8, 8, 7, 6, 5, 4, 8]


def test_the_manifest_or_the_keyword_decides_validation(shards, tmp_path):
    assert not WindowDataset(shutil.copytree(shards / "training", tmp_path / "validation/x")).validation
    assert WindowDataset(shutil.copytree(shards / "validation", tmp_path / "renamed")).validation
    assert WindowDataset(shards / "training", validation=True).validation


def test_low_ids_tactile_depth_and_no_scene_obs(tmp_path):
    tactile = np.random.default_rng(0).random((20, 16, 12, 2), dtype=np.float32)
    ShardWriter(tmp_path).add_episode(
        {"depth_tactile": d, "robot_obs": np.zeros(3), "actions": np.ones(2)} for d in tactile
    )
    window = WindowDataset(tmp_path, max_window_size=16)[1]
    assert np.array_equal(window["depth_obs"]["depth_tactile"], tactile[1:17].transpose(0, 3, 1, 2))
    assert list(window["state_info"]) == ["robot_obs"]


def test_any_action_field_can_be_declared_relative(shards):
    space = {**STATE_ONLY, "actions": ["actions"]}
    held, zeroed = (
        WindowDataset(shards / "training", space, relative_actions=x)[0, 20]["actions"] for x in (None, True)
    )
    assert torch.equal(held[20:], held[19].expand(12, 7))
    assert torch.equal(zeroed[:, 6], held[:, 6])
    assert torch.equal(zeroed[:20], held[:20])
    assert not zeroed[20:, :6].any()


@pytest.mark.parametrize("shuffle", ["global", "streaming"])
def test_whole_episodes_channels_first_with_the_last_frame(tmp_path, shuffle):
    random = np.random.default_rng(0)
    episode = {
        "pixels": random.integers(256, size=(9, 9, 10, 12), dtype=np.uint8),
        "act": random.normal(size=(8, 4)).astype(np.float32),
        "reward": random.normal(size=9),
    }
    (tmp_path / "eps").mkdir()
    for number in range(2):
        np.savez(tmp_path / f"eps/{number}.npz", **episode)
    convert(tmp_path / "eps", tmp_path / "out")
    space = {"rgb_obs": ["pixels"], "state_obs": ["reward"], "actions": ["act"]}
    keywords = {"min_window_size": 4, "max_window_size": 4, "offsets": {}}
    assert len(WindowDataset(tmp_path / "out", space, include_last_frame=False, **keywords)) == 10
    dataset = WindowDataset(tmp_path / "out", space, **keywords)
    (batch,) = WindowLoader(WindowStream(dataset, shuffle))
    row = batch["idx"].tolist().index(5)
    assert len(dataset) == 12
    assert np.array_equal(batch["rgb_obs"]["pixels"][row], episode["pixels"][5:])
    assert np.array_equal(batch["robot_obs"][row], episode["reward"][5:, None].astype(np.float32))
    assert np.array_equal(batch["actions"][row], episode["act"][[5, 6, 7, 7]])
    assert batch["mask"]["actions"][row].tolist() == [True, True, True, False]


def test_a_language_only_conversion_gives_the_same_language_windows(npz, shards, tmp_path):
    (report,) = convert(npz / "validation", tmp_path, language_only=True)
    assert report.frames == len(set(datasets.ids_of(datasets.ANNOTATIONS)))
    assert_same(
        *(
            list(WindowLoader(WindowStream(WindowDataset(f, key="lang"))))
            for f in (tmp_path, shards / "validation")
        )
    )
    for keywords in ({}, {"key": "lang", "offsets": {"rgb_obs": [Goal(1, 99)]}}):
        with pytest.raises(ShardError, match="only annotated frames"):
            WindowDataset(tmp_path, **keywords)
    with pytest.raises(ValueError, match="leave the annotated frames"):
        WindowDataset(tmp_path, key="lang")[48, 32]


def test_the_process_functions_equal_the_dataset_on_episodes_slices_and_frames(npz, shards):
    transforms = {name: lambda x: x * 2 for name in ("rgb_static", "depth_static", "robot_obs", "language")}
    transforms["actions"] = lambda pair: pair[0] + pair[1][:, :7]
    proprio = {"keep_indices": [[0, 7], [14, 15]]}
    window = WindowDataset(shards / "training", OBS_SPACE, proprio, "lang", transforms=transforms, pad=False)[
        0, 20
    ]
    episode = {name: read_npz(npz / "training", name, range(5210, 5230)) for name in datasets.frame(0)}
    episode["language"] = datasets.annotation_dict(datasets.ANNOTATIONS)["language"]["emb"][0, 0]

    def observations(episode, *cut):
        return {
            **pipeline.process_state(episode, OBS_SPACE, transforms, proprio, *cut),
            **pipeline.process_rgb(episode, OBS_SPACE, transforms, *cut),
            **pipeline.process_depth(episode, OBS_SPACE, transforms, *cut),
        }

    found = observations(episode) | pipeline.process_actions(episode, OBS_SPACE, transforms)
    found |= pipeline.process_language(episode, transforms, True) | pipeline.get_state_info_dict(episode)
    assert_same(found, {key: window[key] for key in found})
    assert_same(
        observations({name: array[3] for name, array in episode.items()}), observations(episode, 3, 1)
    )
    untransformed = pipeline.process_actions(episode, OBS_SPACE, transforms, 3, 5)["actions"]
    assert np.array_equal(untransformed, episode["rel_actions"][3:8].astype(np.float32))


@pytest.mark.parametrize(
    ("keywords", "error", "message"),
    [
        ({"min_window_size": 33}, ValueError, "max_window_size=32 must be at least 33"),
        ({"min_window_size": 1.5}, TypeError, "must be an integer"),
        ({"key": "language"}, ValueError, "key='language'"),
        ({"key": "lang", "lang_folder": "x"}, ShardError, "It has: lang_annotations, lang_other"),
        ({"obs_space": {**STATE_ONLY, "rgb_obs": ["rgb"]}}, ShardError, "no field 'rgb'. It has: actions"),
        ({"obs_space": {**STATE_ONLY, "rgb_obs": ["actions"]}}, ShardError, "is not an image"),
        ({"obs_space": {**STATE_ONLY, "rgb_obs": "rgb_static"}}, ValueError, "must be a list"),
        ({"obs_space": {**STATE_ONLY, "rgb": ["rgb_static"]}}, ValueError, "obs_space has 'rgb'"),
        ({"obs_space": {"actions": ["actions", "rel_actions"]}}, ValueError, "exactly one"),
        ({"offsets": {"rgb": [0]}}, ValueError, "offsets has 'rgb'"),
        ({"offsets": {"actions": [[0, 1], [2]]}}, ValueError, "full grid"),
        ({"offsets": {"actions": [0.5]}}, ValueError, "integers"),
        ({"tasks": ["x"]}, ShardError, "It has: task_0"),
        ({"scenes": ["x"]}, ShardError, "It has: scene_A"),
        ({"fraction": 10}, ValueError, "at most 1"),
    ],
)
def test_bad_keywords(shards, keywords, error, message):
    with pytest.raises(error, match=message):
        WindowDataset(shards / "training", **keywords)


def test_bad_indices_and_folders(shards):
    dataset = WindowDataset(shards / "training")
    with pytest.raises(IndexError):
        dataset[len(dataset)]
    with pytest.raises(ValueError, match="max_window_size=32"):
        dataset[0, 33]
    assert dataset[574, 17]["window_size"] == 17
    with pytest.raises(ValueError, match="leave the episode"):
        dataset[574, 18]
    with pytest.raises(ShardError, match="such as shards/training"):
        WindowDataset(shards)
    with pytest.raises(ValueError, match="has no windows"):
        WindowStream(WindowDataset(shards / "training", frames=[(0, 5)]))


def frames_read(dataset):
    table = dataset.batch_spec().spec.table
    return {
        i for start, cap in zip(table.starts.tolist(), table.caps.tolist()) for i in range(start, start + cap)
    }


def test_subsets_of_episodes(shards):
    def subset(**keywords):
        return WindowDataset(shards / "training", STATE_ONLY, **keywords)

    assert subset(scenes=["scene_A"]).episode_lookup.tolist() == [*range(1000, 1054), *range(1082, 1135)]
    assert frames_read(subset(frames=[(5300, 5340), (1100, 2000)])) == {
        *range(5300, 5340),
        *range(1100, 1150),
    }
    assert frames_read(subset(tasks=["task_2"])) == {*range(5430, 5490), *range(5726, 5790)}
    play = frames_read(subset(unannotated=True))
    assert {5275, 5428, 1041} <= play
    assert not play & set(datasets.ids_of(datasets.ANNOTATIONS))
    assert len(subset(fraction=0.25)) == round(len(subset()) / 4)


@pytest.mark.parametrize(
    ("keywords", "rows"),
    [
        ({"tasks": ["task_1"]}, {1, 4}),
        ({"scenes": ["scene_A"]}, {1, 3}),
        ({"frames": [(5200, 5480)]}, {0, 4}),
        ({"tasks": ["task_0"], "scenes": ["scene_B"]}, {0}),
        ({"fraction": 0.5}, None),
    ],
)
def test_a_subset_keeps_each_windows_sentence(shards, keywords, rows):
    dataset = WindowDataset(shards / "training", STATE_ONLY, key="lang", **keywords)
    language = datasets.annotation_dict(datasets.ANNOTATIONS)["language"]
    assert set(dataset.lang_lookup) == rows if rows else len(set(dataset.lang_lookup)) == 3
    for idx, row in enumerate(dataset.lang_lookup):
        window, (first, last) = dataset[idx], datasets.ANNOTATIONS[row]
        assert first <= dataset.episode_lookup[idx] <= last - window["window_size"]
        assert window["lang_text"] == language["ann"][row]
        assert np.array_equal(window["lang"], language["emb"][row, 0])


def test_any_annotation_set_can_be_chosen(shards):
    window = WindowDataset(shards / "training", key="lang", lang_folder="lang_other")[0]
    assert (window["lang_text"], window["lang"].shape) == ("other thing 0", (4,))
