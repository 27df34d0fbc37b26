"""Normalisers that are fitted to windows, and the files that they are saved in."""

import copy
import json

import numpy as np
import pytest
import torch

from playshards import ShardError, WindowDataset, WindowLoader, WindowStream
from playshards import transforms as t
from playshards.pipeline.transforms import summaries, window_values
from playshards.pipeline.transforms.window_statistics import measure
from playshards.shard_tools.format.field_reader import FieldReader
from tests.datasets import OBS_SPACE, assert_same

JOINTS = t.RelativeToState(["shoulder", "elbow"])
SUMMARIES = {
    t.NormalizeVector: lambda x: [np.nanmean(x, 0), np.nanstd(x, 0)],
    t.NormalizeMinMax: lambda x: [np.nanmin(x, 0), np.nanmax(x, 0)],
    t.NormalizeQuantiles: lambda x: np.nanquantile(x, [0.01, 0.99], axis=0),
}


def chunks(folder, transforms, steps=range(8), **keywords):
    sizes = {"min_window_size": 1, "max_window_size": 1, "include_last_frame": True}
    return WindowDataset(
        folder, offsets={"state_obs": [0], "actions": steps}, transforms=transforms, **sizes, **keywords
    )


def relative_chunks(episodes):
    """(windows, 8, 3), with NaN for padding."""
    found = []
    for episode in episodes:
        padded = np.vstack([episode["action"], np.full((8, 3), np.nan)])
        found += [padded[n : n + 8] - [s[0], s[2], 0] for n, s in enumerate(episode["observation.state"])]
    return np.array(found)


def statistics(transform):
    step = getattr(transform, "transforms", [transform])[-1]
    return np.array([getattr(step, name) for name in step.STATISTICS])


@pytest.mark.parametrize("kind", SUMMARIES)
@pytest.mark.parametrize("per_step", [False, True])
@pytest.mark.parametrize("first", [[], [lambda pair: pair[0]]])
def test_a_normaliser_is_fitted_to_what_it_receives(arm, arm_episodes, kind, per_step, first, monkeypatch):
    monkeypatch.setattr(window_values, "_VALUES_AT_ONCE", 500)
    actions = t.Compose([*first, JOINTS, kind(per_step=per_step)])
    fitted = chunks(arm, {"actions": actions, "state_obs": kind()}, episodes=[0, 1, 2]).transforms
    received = relative_chunks(arm_episodes[:3])
    expected = SUMMARIES[kind](received if per_step else received.reshape(-1, 3))
    assert statistics(fitted["actions"]) == pytest.approx(np.array(expected), abs=2e-6)
    states = np.vstack([episode["observation.state"] for episode in arm_episodes[:3]]).astype(float)
    assert statistics(fitted["state_obs"]) == pytest.approx(np.array(SUMMARIES[kind](states)), abs=2e-6)
    assert fitted["observation.state"] is fitted["state_obs"]
    assert actions.transforms[-1].lacks_statistics
    assert chunks(arm, fitted, episodes=[3]).transforms == fitted


@pytest.mark.parametrize("kind", SUMMARIES)
def test_windows_count_by_their_weights(arm, arm_episodes, kind):
    weights = np.repeat([1, 5, 2, 0], [90, 40, 6, 60])
    dataset = chunks(arm, {"actions": t.Compose([JOINTS, kind()])}, weights=weights)
    expected = SUMMARIES[kind](relative_chunks(arm_episodes).repeat(weights, axis=0).reshape(-1, 3))
    assert statistics(dataset.transforms["actions"]) == pytest.approx(np.array(expected), abs=2e-6)


def test_a_sample_is_the_same_in_every_process_and_bounds_are_exact(arm, arm_episodes, monkeypatch):
    monkeypatch.setattr(window_values, "MOST_WINDOWS", 100)
    steps = [JOINTS, t.NormalizeMinMax(), t.NormalizeVector()]
    found = []
    for seed in range(2):
        np.random.seed(seed)
        torch.manual_seed(seed)
        found.append(chunks(arm, {"actions": t.Compose(steps)}).transforms["actions"].transforms)
    assert found[0] == found[1]
    low, high = SUMMARIES[t.NormalizeMinMax](received := relative_chunks(arm_episodes).reshape(-1, 3))
    assert statistics(found[0][1]) == pytest.approx(np.array([low, high]), abs=1e-5)
    assert found[0][2].std == pytest.approx(np.nanstd(2 * received / (high - low), 0), rel=0.15)


def test_steps_that_are_always_padding_take_the_last_real_ones(arm):
    dataset = chunks(arm, {"actions": t.NormalizeVector(per_step=True)}, episodes=[2])
    mean = dataset.transforms["actions"].mean
    assert mean[4] != mean[5] == mean[6] == mean[7]


@pytest.mark.parametrize("pad", [False, True])
def test_windows_of_any_size_are_fitted_without_their_cameras(shards, pad, monkeypatch):
    read, request = set(), FieldReader.request
    monkeypatch.setattr(
        FieldReader, "request", lambda own, *rest: read.add(own.field.name) or request(own, *rest)
    )
    transforms = {"actions": t.NormalizeVector(per_step=True)}
    dataset = WindowDataset(shards / "training", OBS_SPACE, transforms=transforms, pad=pad)
    assert read == {"rel_actions"}
    found, plain = dataset[0, 20]["actions"], WindowDataset(shards / "training", pad=pad)[0, 20]["actions"]
    torch.testing.assert_close(dataset.transforms["actions"].inverse(found), plain)


@pytest.mark.parametrize(("field", "column"), [("action", 1), ("observation.state", 2)])
def test_nan_is_refused_where_a_window_holds_it(make_arm, arm_episodes, field, column):
    episodes = copy.deepcopy(arm_episodes)
    episodes[1][field][7, column] = np.nan
    folder, transforms = (
        make_arm(episodes),
        {"actions": t.Compose([JOINTS, t.NormalizeQuantiles()])},
    )
    with pytest.raises(ShardError, match=f"'{field}' is nan in column {column} of episode 1"):
        chunks(folder, transforms)
    assert np.isfinite(statistics(chunks(folder, transforms, episodes=[0, 2]).transforms["actions"])).all()


def test_what_cannot_be_fitted_is_refused(arm, shards):
    per_step = {"actions": t.NormalizeVector(per_step=True)}
    with pytest.raises(ValueError, match="not a grid"):
        chunks(arm, per_step, [[0, 1], [1, 2]])
    with pytest.raises(ValueError, match="column 0 of action NaN"):
        chunks(arm, {"action": t.Compose([lambda x: x / 0, t.NormalizeMinMax()])})
    with pytest.raises(ValueError, match="only vectors have statistics"):
        WindowDataset(shards / "training", transforms={"rgb_obs": t.NormalizeMinMax()})
    with pytest.raises(ValueError, match="has no statistics"):
        per_step["actions"](torch.ones(8, 3))
    for keywords in ({"fit": "split"}, {"min": 0, "max": 1, "fit": "windows"}):
        with pytest.raises(ValueError, match="fit="):
            t.NormalizeMinMax(**keywords)
    with pytest.raises(ValueError, match="a row for each step"):
        t.NormalizeMinMax(0, 1, per_step=True)


@pytest.mark.parametrize(
    ("transforms", "key"),
    [
        ({"actions": t.Compose([JOINTS, t.NormalizeVector()])}, "actions"),
        (
            {"actions": lambda pair: 2 * pair[0], "action": t.Compose([torch.sin, t.NormalizeVector()])},
            "actions",
        ),
        ({"state_obs": t.Compose([lambda state: state[:, :2].sin(), t.NormalizeVector()])}, "robot_obs"),
        (t.build_transforms({"action": [JOINTS, {"_target_": "NormalizeVector"}]}), "actions"),
    ],
)
def test_what_training_sees_is_standardised(arm, transforms, key):
    dataset = chunks(arm, transforms, episodes=[0, 1])
    batch = next(iter(WindowLoader(WindowStream(dataset), len(dataset))))
    values = batch[key][batch["mask"][key]]
    assert values.mean(0).abs().max() < 1e-4
    assert values.std(0, unbiased=False) == pytest.approx(1, abs=1e-4)


def test_sizes_that_vary_count_as_often_as_they_are_drawn(arm, arm_episodes):
    sizes = {"min_window_size": 4, "max_window_size": 24, "include_last_frame": True}
    dataset = WindowDataset(arm, episodes=[0], **sizes)
    actions = arm_episodes[0]["action"]
    counts = np.zeros(90)
    for start in range(87):
        possible = range(4, min(24, 90 - start) + 1)
        for size in possible:
            counts[start : start + size] += 1 / len(possible)
    found = measure(dataset, "actions")
    assert found["mean"] == pytest.approx(
        np.average(actions, 0, counts), abs=0.02 * float(actions.std(0).min())
    )
    assert found["max"].tolist() == actions.max(0).tolist()


@pytest.mark.parametrize("per_step", [False, True])
@pytest.mark.parametrize("after", [[], [JOINTS]])
def test_several_datasets_are_measured_by_their_weights(arm, arm_episodes, after, per_step):
    datasets = [chunks(arm, None, episodes=[0]), chunks(arm, None, episodes=[1])]
    kinds = ["mean", "std", "min", "max", "q10", "q50", "q995"]
    found = measure(datasets, "actions", kinds, weights=[90, 120], after=after, per_step=per_step)
    episodes = [arm_episodes[0], *[arm_episodes[1]] * 3]
    if not after:
        episodes = [episode | {"observation.state": 0 * episode["observation.state"]} for episode in episodes]
    values = relative_chunks(episodes)
    if not per_step:
        values = values.reshape(-1, 3)
    expected = [summary(values, axis=0) for summary in (np.nanmean, np.nanstd, np.nanmin, np.nanmax)]
    expected += list(np.nanquantile(values, [0.1, 0.5, 0.995], axis=0))
    assert np.array([found[kind] for kind in kinds]) == pytest.approx(np.array(expected), abs=2e-6)
    assert found["count"] == [130]


def test_measuring_names_what_it_does_not_know(arm):
    with pytest.raises(ValueError, match=r"no vector 'state'. They have: observation\.state, robot_obs"):
        measure(chunks(arm, None), "state")
    with pytest.raises(ValueError, match="'median' is no statistic"):
        measure(chunks(arm, None), "actions", ["median"])


def test_quantiles_of_many_weighted_values_are_close_in_rank(monkeypatch):
    monkeypatch.setattr(summaries, "_SORTED_VALUES", 20_000)
    random = np.random.default_rng(0)
    values = random.normal(size=50_000)
    weights = 1 + 9.0 * (values > 0)
    sample = summaries.Sample(["x"], [values[None]], [weights], 1.0)
    quantiles = summaries.summarised([sample], ["q01", "q50", "q99"])["x"][:, 0]
    ranks = [weights[values < quantile].sum() / weights.sum() for quantile in quantiles]
    assert ranks == pytest.approx([0.01, 0.5, 0.99], abs=0.005)


def test_saved_transforms_give_the_same_batches(shards, tmp_path):
    config = {
        "rgb_obs": [t.Letterbox((6, 6)), t.Compose([t.ColorJitter((0.5, 1)), t.RandomShiftsAug(1)])],
        "state_obs": [{"_target_": "NormalizeMinMax"}],
        "actions": [
            {"_target_": "RelativeToState", "columns": list(range(6)), "rotation": "euler_xyz"},
            t.NormalizeQuantiles(per_step=True, clip=True),
        ],
    }
    space = {**OBS_SPACE, "state_obs": ["robot_obs", "scene_obs"], "actions": ["actions"]}
    given = t.build_transforms(config, shards / "training")
    dataset = WindowDataset(shards / "training", space, transforms=given)
    t.save_transforms(dataset.transforms, tmp_path / "t.json")
    again = WindowDataset(
        shards / "training", space, transforms=t.load_transforms(tmp_path / "t.json"), fraction=1
    )
    assert_same(*(next(iter(WindowLoader(WindowStream(d), 4))) for d in (dataset, again)))
    with pytest.raises(ValueError, match=r"dataset\.transforms"):
        t.save_transforms(given, tmp_path / "t.json")
    with pytest.raises(TypeError, match="cannot be saved"):
        t.save_transforms({"actions": torch.sin}, tmp_path / "t.json")
    for text in ("[]", "{", '{"actions": {"_target_": "os.system"}}'):
        (tmp_path / "t.json").write_text(text)
        with pytest.raises(ValueError, match=r"t\.json"):
            t.load_transforms(tmp_path / "t.json")


@pytest.mark.parametrize("kind", [t.NormalizeVector, t.NormalizeQuantiles])
@pytest.mark.parametrize("epsilon", [0, 1e-6])
def test_openpis_formulas_give_our_batches_from_norm_stats(arm, arm_episodes, tmp_path, kind, epsilon):
    step = kind(fit="windows", epsilon=epsilon)
    dataset = chunks(arm, {"actions": t.Compose([JOINTS, step]), "state_obs": step}, episodes=[0])
    t.save_norm_stats(dataset, tmp_path / "assets/norm_stats.json")
    saved = json.loads((tmp_path / "assets/norm_stats.json").read_text())["norm_stats"]
    given = {"state": arm_episodes[0]["observation.state"][9:10], "actions": relative_chunks(arm_episodes)[9]}
    for (name, x), key in zip(given.items(), ("robot_obs", "actions")):
        mean, std, q01, q99 = (np.array(saved[name][part]) for part in ("mean", "std", "q01", "q99"))
        expected = (
            (x - mean) / (std + 1e-6) if kind is t.NormalizeVector else (x - q01) / (q99 - q01 + 1e-6) * 2 - 1
        )
        assert dataset[9][key].numpy() == pytest.approx(expected, abs=3e-6)
    with pytest.raises(ValueError, match=r"openpi needs observation\.state"):
        t.save_norm_stats(chunks(arm, {"actions": step}), tmp_path / "other.json")
