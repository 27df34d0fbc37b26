"""Normalisers and their inverses."""

import pickle

import numpy as np
import pytest
import torch

from playshards import WindowDataset, WindowLoader, WindowStream
from playshards import transforms as t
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
