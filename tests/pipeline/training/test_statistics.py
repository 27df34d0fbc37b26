"""A LeRobot dataset's own statistics serve only if all of it is used and they describe it."""

import json

import numpy as np
import pytest
import torch

from playshards import ShardError, convert
from playshards.lerobot import make_loader
from tests.pipeline.training.arms import (
    DATA,
    STATE,
    TOP,
    V2,
    V3,
    change_json,
    following,
    joined,
    mixture,
    poses,
    summary,
    write_arm,
)

ACTIONS = np.concatenate([poses(episode) + 0.5 for episode in range(3)])


def assert_describe(stats, values):
    for kind in ("mean", "std", "min", "max"):
        assert np.allclose(stats[kind], getattr(np.asarray(values, float), kind)(0), atol=1e-4), kind


@pytest.mark.parametrize("as_shards", [False, True])
def test_a_whole_dataset_keeps_its_own(as_shards, tmp_path, capsys):
    source = V3
    if as_shards:
        convert(V3, source := tmp_path)
    ours = make_loader(source, drop_n_last_frames=2).meta.stats
    for key, stats in json.loads((V3 / "meta/stats.json").read_text()).items():
        assert {kind: values.tolist() for kind, values in ours[key].items()} == stats
    assert "measured" not in capsys.readouterr().err


def test_version_2_gains_quantiles():
    stats = make_loader(V2).meta.stats["action"]
    values = np.load(DATA / "lerobot-v2.1.npz")["action"]
    assert_describe(stats, values)
    assert stats["count"] == [26] and np.allclose(stats["q50"], np.median(values, 0))


def test_an_episode_that_is_left_out_does_not_count(tmp_path, capsys):
    source = write_arm(tmp_path / "arm", lambda episode: following(episode, scale=1e4 ** (episode == 3)), 4)
    stats = make_loader(source, episodes=[0, 1, 2]).meta.stats
    assert_describe(stats["action"], ACTIONS)
    assert np.allclose(stats[TOP]["mean"], (60 + 140 / 12) / 255, atol=0.01)
    assert "since not every episode is trained on" in capsys.readouterr().err


@pytest.mark.parametrize(
    "wrong",
    [
        summary(np.radians(ACTIONS)),
        summary(ACTIONS[:5]),
        summary(ACTIONS[:, :2]),
        summary(ACTIONS) | {"std": [float("nan")] * 3},
        summary(ACTIONS) | {"q01": [1e3] * 3},
        summary(ACTIONS) | {"mean": "unknown"},
        {"mean": [0, 0, 0]},
    ],
    ids=["other unit", "stale", "narrower", "NaN", "quantiles", "text", "incomplete"],
)
def test_those_that_do_not_describe_the_data_are_measured_anew(tmp_path, capsys, wrong):
    source = write_arm(tmp_path / "arm", camera=None)
    change_json(source / "meta/stats.json", lambda stats: stats.update(action=wrong))
    assert_describe(make_loader(source).meta.stats["action"], ACTIONS)
    assert "do not describe action, so" in capsys.readouterr().err


def test_placeholders_on_the_last_step_do_not_count(tmp_path):
    for episode in range(3):
        actions = np.r_[poses(episode) + 0.5, np.full((1, 3), np.nan)]
        np.savez(
            tmp_path / f"{episode}a.npz", action=actions, state=np.ones((31, 3)), unused=actions * np.nan
        )
    loader = make_loader(tmp_path, shuffle=False)
    assert np.allclose(joined(loader)["action"], ACTIONS)
    assert_describe(loader.meta.stats["action"], ACTIONS)


@pytest.mark.parametrize("episodes", [None, [0, 2]])
def test_relative_actions_have_the_statistics_of_relative_chunks(tmp_path, episodes):
    chunk = {"action": np.arange(5) / 10}
    source = write_arm(tmp_path / "arm", camera=None)
    loader = make_loader(source, 16, chunk, episodes=episodes, use_relative_actions=True)
    got = joined(loader)
    relative = got["action"] - got[STATE][:, None] * torch.tensor([1, 1, 0])  # the gripper stays absolute
    assert_describe(loader.meta.stats["action"], relative[~got["action_is_pad"]])


def test_a_feature_of_nan_that_no_policy_reads_does_not_end_the_run(tmp_path, capsys):
    source = write_arm(
        tmp_path / "arm", lambda n: following(n) | {"observation.effort": poses(n) * np.nan}, camera=None
    )
    assert make_loader(source).meta.stats["observation.effort"]["std"].tolist() == [1, 1, 1]
    assert "observation.effort is left unnormalised" in capsys.readouterr().err


def test_nan_in_the_action_is_refused_with_its_episode(tmp_path):
    source = write_arm(tmp_path / "arm", lambda n: following(n, scale=[1, np.nan, 1][n]), camera=None)
    with pytest.raises(ShardError, match="episode 1"):
        make_loader(source).meta.stats  # noqa: B018


@pytest.mark.parametrize("width", [3, 3000])
def test_fields_that_are_renamed_to_one_key_are_pooled(tmp_path, width):
    entries = []
    for name, value in (("a", 1), ("b", 5)):
        more = {name: np.full((30, width), value, "f4")}
        write_arm(tmp_path / name, lambda n, more=more: following(n) | more, 1, camera=None)
        entries.append({"root": name, "rename": {name: "cloud"}, "weight": value})
    assert np.allclose(make_loader(mixture(tmp_path, *entries)).meta.stats["cloud"]["mean"], (1 + 5 * 5) / 6)
