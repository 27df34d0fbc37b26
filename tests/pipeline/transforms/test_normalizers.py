"""Normalisers and their inverses."""

import pickle

import numpy as np
import pytest
import torch

from playshards import ShardDataset, ShardWriter, WindowDataset, WindowLoader, WindowStream
from playshards import transforms as t
from playshards.shard_tools.editing.exclusions import exclude
from playshards.shard_tools.format.exclusion_table import Exclusion
from tests.datasets import STATE_ONLY

KINDS = [t.NormalizeVector, t.NormalizeMinMax, t.NormalizeQuantiles]


@pytest.mark.parametrize(
    ("kind", "summary", "expected"),
    [
        (t.NormalizeVector, lambda x: [x.mean(0), x.std(0)], [0, 1]),
        (t.NormalizeMinMax, lambda x: [x.min(0), x.max(0)], [-1, 1]),
        (t.NormalizeQuantiles, lambda x: np.quantile(x, [0.01, 0.99], axis=0), [-1, 1]),
    ],
)
def test_each_field_gets_its_own_statistics(shards, kind, summary, expected):
    obs_space = {**STATE_ONLY, "state_obs": ["robot_obs", "scene_obs"]}
    transforms = {"robot_obs": kind(), "state_obs": kind(), "actions": kind()}
    sizes = {"min_window_size": 3, "max_window_size": 3}
    dataset = WindowDataset(shards / "training", obs_space, transforms=transforms, **sizes)
    batches = list(WindowLoader(WindowStream(dataset), 512))
    for key in ("robot_obs", "actions"):
        values = torch.cat([batch[key] for batch in batches]).flatten(0, 1).double().numpy()
        assert np.abs(np.transpose(summary(values)) - expected).max() < 1e-5


@pytest.mark.parametrize("kind", KINDS)
def test_the_inverse_gives_the_stored_units_and_padding_holds_still(shards, kind):
    config = {"actions": [kind()], "robot_obs": [{"_target_": kind.__name__}]}
    built = t.build_transforms(config, shards / "training")
    built = t.build_transforms(config, WindowDataset(shards / "training", STATE_ONLY, transforms=built))
    dataset = pickle.loads(pickle.dumps(WindowDataset(shards / "validation", STATE_ONLY, transforms=built)))
    found, plain = (
        next(iter(WindowLoader(WindowStream(d))))
        for d in (dataset, WindowDataset(shards / "validation", STATE_ONLY))
    )
    assert plain["window_size"].min() < 32
    for key in ("actions", "robot_obs"):
        assert [type(step) for step in dataset.transforms[key].transforms] == [kind]
        assert not torch.allclose(found[key], plain[key], atol=0.01)
        torch.testing.assert_close(dataset.transforms[key].inverse(found[key]), plain[key])
    one = dataset.transforms["actions"].inverse(found["actions"][0, 0].numpy())
    assert isinstance(one, np.ndarray)
    assert one == pytest.approx(plain["actions"][0, 0].numpy(), abs=1e-5)


def test_clipping_leaves_the_padding_at_rest(shards):
    clipped = t.NormalizeQuantiles(0.5, 1.5, clip=True)
    actions = WindowDataset(shards / "training", STATE_ONLY, transforms={"rel_actions": clipped})[0, 20][
        "actions"
    ]
    assert (actions[:20].min(), actions[:20].max()) == (-1, 1)
    assert not clipped.inverse(actions[20:, :6]).any()


def test_validation_takes_the_statistics_of_training(shards, short_shards):
    training = WindowDataset(short_shards, transforms={"actions": t.NormalizeMinMax()})
    built = t.build_transforms({"actions": [t.NormalizeMinMax()]}, training)
    assert (
        WindowDataset(shards / "validation", transforms=training.transforms).transforms is training.transforms
    )
    refitted = WindowDataset(shards / "validation", transforms=built).transforms["actions"]
    assert refitted.transforms == [training.transforms["actions"]]


def test_constant_columns_and_refusals(shards):
    assert t.NormalizeMinMax([3, 0], [3, 2])(torch.tensor([[3.0, 2.0]])).tolist() == [[0, 1]]
    with pytest.raises(ValueError, match="both q01 and q99"):
        t.NormalizeQuantiles(q01=0)
    with pytest.raises(ValueError, match="has no statistics"):
        t.NormalizeMinMax().inverse(torch.ones(2))
    with pytest.raises(TypeError, match="has no inverse"):
        t.Compose([t.ScaleImageTensor()]).inverse(torch.ones(2))
    with pytest.raises(ValueError, match="only vectors have statistics"):
        WindowDataset(shards / "training", transforms={"rgb_obs": t.NormalizeMinMax()})
    with pytest.raises(ValueError, match="NormalizeVector has no statistics"):
        t.NormalizeVector()(torch.ones(1, 2))
    with pytest.raises(ValueError, match=r"'action', which is no field or group.*rel_actions"):
        WindowDataset(shards / "training", transforms={"action": t.NormalizeVector()})


@pytest.fixture
def splits(tmp_path):
    """Each has three episodes, of which the last holds an outlier."""
    random = np.random.default_rng(0)
    for name in ("train", "val", "test"):
        with ShardWriter(tmp_path / name) as writer:
            for number in range(3):
                state = random.normal(5, 2, (30, 2)).astype(np.float32)
                state[10] += 1e5 * (number == 2)
                writer.add_episode({"state": state, "action": state + 1, "grid": state.reshape(30, 1, 2)})
    return tmp_path


def frames_of(folder, transforms, **keywords):
    space = {"state_obs": ["state"], "actions": ["action"], "extra": ["grid"]}
    return WindowDataset(
        folder, space, transforms=transforms, min_window_size=1, max_window_size=1, **keywords
    )


@pytest.mark.parametrize("way", ["episodes", "weights", "exclusion"])
def test_an_outlier_that_is_left_out_sets_no_statistic(splits, way):
    keywords = {
        "episodes": {"episodes": [0, 1]},
        "weights": {"weights": np.arange(90) != 70},
        "exclusion": {},
    }
    if way == "exclusion":
        exclude(splits / "train", [Exclusion(None, 70, 70)])
    transforms = {
        "state": t.NormalizeVector(),
        "actions": t.NormalizeMinMax(),
        "grid": t.Compose([lambda grid: grid[:, 0, :], t.NormalizeVector()]),
    }
    dataset = frames_of(splits / "train", transforms, **keywords[way])
    batch = next(iter(WindowLoader(dataset, 90)))
    for values in (batch["robot_obs"], batch["extra"]["grid"]):
        assert values[:, 0].numpy().std(axis=0) == pytest.approx(1, abs=1e-5)
    assert batch["actions"][:, 0].numpy().min(axis=0) == pytest.approx(-1, abs=1e-5)
    assert batch["actions"][:, 0].numpy().max(axis=0) == pytest.approx(1, abs=1e-5)


@pytest.mark.parametrize(
    ("name", "keywords"), [("val", {}), ("test", {}), ("train", {"holdout": 0.34, "validation": True})]
)
def test_held_out_windows_are_never_fitted_to(splits, name, keywords):
    bare = {"state_obs": t.NormalizeVector()}
    for transforms in (bare, t.build_transforms({"state": [t.NormalizeVector()]}, splits / "train")):
        with pytest.raises(ValueError, match=r"held out.*transforms=training\.transforms"):
            frames_of(splits / name, transforms, **keywords)
    training = frames_of(splits / "train", bare, episodes=[0])
    assert frames_of(splits / name, training.transforms, **keywords).transforms is training.transforms


def test_only_calvins_drop_in_leaves_a_state_as_it_is(shards):
    def state(kind, normalizer):
        return kind(shards / "training", STATE_ONLY, transforms={"robot_obs": normalizer})[0, 16]["robot_obs"]

    stored = state(WindowDataset, None)
    assert torch.equal(state(ShardDataset, t.NormalizeVector()), stored)
    assert not torch.equal(state(ShardDataset, t.NormalizeVector(fit="windows")), stored)
    assert not torch.equal(state(WindowDataset, t.NormalizeVector()), stored)


def test_resampled_deltas_are_measured_as_they_are_given(arm, arm_episodes):
    keywords = {
        "fps": 5,
        "relative_actions": True,
        "episodes": [0],
        "offsets": {"state_obs": [0], "actions": range(3)},
    }
    dataset = WindowDataset(arm, transforms={"actions": t.NormalizeVector()}, **keywords)
    batch = next(iter(WindowLoader(dataset, 90)))
    values = batch["actions"][batch["mask"]["actions"]].numpy()
    assert np.array([values.mean(0), values.std(0)]) == pytest.approx(np.array([[0] * 3, [1] * 3]), abs=1e-5)
    assert dataset.transforms["actions"].mean[0] == pytest.approx(
        2 * arm_episodes[0]["action"][:, 0].mean(), rel=0.05
    )
