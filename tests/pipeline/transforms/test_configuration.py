import shutil

import pytest
import torch
from omegaconf import OmegaConf

from playshards import ShardError, WindowDataset, convert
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


def test_computed_statistics_stand_in_for_a_missing_file(short_shards):
    transforms = t.build_transforms({"robot_obs": [{"_target_": "NormalizeVector"}]}, short_shards)
    split = WindowDataset(short_shards).split
    values = split.read("robot_obs", [i for a, b in split.episodes for i in range(a, b + 1)])
    normalised = transforms["robot_obs"](torch.from_numpy(values).float())
    assert normalised.mean(0).abs().max() < 1e-5
    assert normalised.std(0, correction=0) == pytest.approx(1, abs=1e-5)


PLAIN = "robot_obs:\n- _target_: a.NormalizeVector\n  mean: [1e-3, 2]\n  std: [1, 1]\naction_min_bound: [0]\n"


@pytest.mark.slow
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_statistics_as_editors_save_them(source, tmp_path, encoding):
    (source / "statistics.yaml").write_text(PLAIN, encoding, newline="\r\n")
    convert(source, tmp_path / "out")
    assert t.build_transforms({"robot_obs": []}, tmp_path / "out")["robot_obs"].transforms[0].mean == [
        0.001,
        2,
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
        "a: &a [[1], [1]]\nb: [*a, *a]",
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
