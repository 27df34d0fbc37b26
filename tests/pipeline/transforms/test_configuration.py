import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from omegaconf import OmegaConf

from playshards import ShardError, ShardWriter, WindowDataset, convert
from playshards import transforms as t

CALVIN = "calvin_agent.utils.transforms"


def test_statistics_replace_or_are_appended(shards):
    noise = {"_target_": f"{CALVIN}.AddGaussianNoise", "mean": [0.0], "std": [0.01]}
    recorded = t.NormalizeVector([0.5] * 15, [2.0] * 14 + [0.0])

    def built(*entries):
        return t.build_transforms(OmegaConf.create({"robot_obs": list(entries)}), shards / "training")[
            "robot_obs"
        ].transforms

    assert built({"_target_": f"{CALVIN}.NormalizeVector"}, noise) == [
        recorded,
        t.AddGaussianNoise([0.0], [0.01]),
    ]
    assert built(noise) == [t.AddGaussianNoise([0.0], [0.01]), recorded]


def test_without_a_statistics_file_the_training_windows_are_measured(tmp_path):
    with ShardWriter(tmp_path) as writer:
        for values in ([1, 3] * 5, [1000] * 10):
            column = np.array(values, np.float32)[:, None]
            writer.add_episode({"robot_obs": column, "scene_obs": 2 * column, "actions": column})
    normalizer = [{"_target_": f"{CALVIN}.NormalizeVector"}]
    config = {"robot_obs": normalizer, "scene_obs": normalizer}
    keywords = {"min_window_size": 1, "max_window_size": 1, "include_last_frame": True}
    built = t.build_transforms(config, tmp_path)
    training = WindowDataset(tmp_path, episodes=[0], transforms=built, **keywords)
    assert list(training.transforms) == ["robot_obs"]  # scene_obs is not loaded
    assert training.transforms["robot_obs"].transforms == [t.NormalizeVector([2], [1])]

    built = t.build_transforms(
        {"state_obs": [{"_target_": "AddGaussianNoise", "std": 0}, *normalizer]}, training
    )
    other = WindowDataset(tmp_path, episodes=[1], transforms=built, **keywords)
    assert other[0]["robot_obs"].item() == 998
    with pytest.raises(ValueError, match="robot_obs has no NormalizeMinMax in training"):
        t.build_transforms({"robot_obs": [t.NormalizeMinMax()]}, training)


def test_calvins_own_normaliser_changes_no_state_without_statistics():
    built = t.build_transforms({"robot_obs": [{"_target_": f"{CALVIN}.NormalizeVector"}]})
    assert built["robot_obs"](torch.tensor([[3.0, 4.0]])).tolist() == [[3, 4]]
    ours = t.build_transforms({"robot_obs": [{"_target_": "playshards.transforms.NormalizeVector"}]})
    assert ours["robot_obs"].transforms[0].lacks_statistics


def test_transforms_that_release_1_saved_give_the_same_windows(tmp_path):
    steps = np.arange(40, dtype=np.float32)[:, None]
    state = steps * [1, 2]
    with ShardWriter(tmp_path) as writer:
        writer.add_episode(
            {"state": state, "grip": steps % 2, "kept": steps + 5, "action": state + [1, 3] + steps % 3}
        )
    saved = t.load_transforms(Path(__file__).parents[2] / "data/transforms_1.json")
    space = {"state_obs": ["state", "grip", "kept"], "actions": ["action"]}
    window = WindowDataset(tmp_path, space, transforms=saved, min_window_size=2, max_window_size=2)[7]
    expected = [[-1.093170, -1.093170, 1, 12], [-1.002073, -1.002073, -1, 13]]  # as that release gave it
    assert window["robot_obs"].numpy() == pytest.approx(np.array(expected), abs=1e-5)
    assert window["actions"].tolist() == [[0, 0], [1, 1]]
    assert saved["rgb_obs"].transforms == [t.Letterbox(4), t.ScaleImageTensor()]


PLAIN = (
    "robot_obs:\n- _target_: a.NormalizeVector\n  mean: [1e-3, 010]\n  std: [1, 1]\naction_min_bound: [0]\n"
)


@pytest.mark.slow
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_statistics_as_editors_save_them(source, tmp_path, encoding):
    (source / "statistics.yaml").write_text(PLAIN, encoding, newline="\r\n")
    convert(source, tmp_path / "out")
    assert t.build_transforms({"robot_obs": []}, tmp_path / "out")["robot_obs"].transforms[0].mean == [
        0.001,
        10,
    ]


@pytest.mark.slow
@pytest.mark.parametrize(
    "text",
    [
        "robot_obs:\n- _target_: os.mkdir\n  path: sprung",
        "robot_obs: !!python/object/apply:os.mkdir [sprung]",
        "robot_obs:\n- _target_: NormalizeVector\n  mean: {_target_: os.mkdir, path: sprung}",
        "robot_obs:\n- _target_: NormalizeVector\n  mean: ${oc.env:HOME}",
        "robot_obs: NormalizeVector",
        "a0: &a0 [1, 1]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(40)),
        "robot_obs: [",
    ],
)
def test_a_datasets_yaml_names_only_known_transforms(source, tmp_path, monkeypatch, text):
    monkeypatch.chdir(tmp_path)
    (source / "statistics.yaml").write_text(text)
    convert(source, "out")
    shutil.rmtree(source)
    with pytest.raises(ShardError, match=r"statistics\.yaml"):
        t.build_transforms({"robot_obs": []}, "out")
    assert not (tmp_path / "sprung").exists()
