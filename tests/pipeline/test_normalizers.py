"""Normalisers and their inverses, and colour jitter."""

import colorsys
import pickle

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

import playshards
from playshards import WindowDataset, WindowLoader, WindowStream
from playshards import transforms as t
from playshards.pipeline.transforms.base import Randomness
from tests.datasets import OBS_SPACE, STATE_ONLY, assert_same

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
    dataset = WindowDataset(
        shards / "training", obs_space, transforms={"state_obs": kind(), "actions": kind()}
    )
    ids = [i for first, last in dataset.split.episodes for i in range(first, last + 1)]
    for key, field in (("robot_obs",) * 2, ("scene_obs",) * 2, ("actions", "rel_actions")):
        values = dataset.transforms[key](torch.from_numpy(dataset.split.read(field, ids))).numpy()
        assert np.abs(np.transpose(summary(values)) - expected).max() < 0.02


@pytest.mark.parametrize("kind", KINDS)
def test_the_inverse_gives_the_stored_units_and_padding_holds_still(shards, kind):
    config = {"actions": [kind()], "robot_obs": [{"_target_": kind.__name__}]}
    built = t.build_transforms(config, shards / "training")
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
    built = t.build_transforms({"actions": [t.NormalizeMinMax()]}, short_shards)
    assert (
        WindowDataset(shards / "validation", transforms=training.transforms).transforms is training.transforms
    )
    refitted = WindowDataset(shards / "validation", transforms=built).transforms["actions"]
    assert refitted.transforms == [training.transforms["actions"]]
    with pytest.warns(UserWarning, match="statistics of the validation split"):
        WindowDataset(shards / "validation", transforms={"actions": t.NormalizeMinMax()})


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
    relative = t.Compose([t.RelativeActions(1, 1), t.NormalizeVector()])
    with pytest.warns(UserWarning, match="RelativeActions"):
        WindowDataset(shards / "training", transforms={"actions": relative})


def test_each_step_of_colour_jitter():
    frames = torch.rand(2, 3, 4, 5, generator=torch.Generator().manual_seed(0))
    grey = torch.einsum("tchw,c->thw", frames, torch.tensor([0.2989, 0.587, 0.114]))[:, None]
    pixels = (colorsys.rgb_to_hsv(*pixel) for pixel in frames.movedim(1, 3).reshape(-1, 3).tolist())
    turned = torch.tensor([colorsys.hsv_to_rgb((h - 0.3) % 1, s, v) for h, s, v in pixels])
    for name, amount, expected in (
        ("brightness", 1.5, (frames * 1.5).clamp(max=1)),
        ("contrast", 0.5, (frames + grey.mean((2, 3), keepdim=True)) / 2),
        ("saturation", 0, grey.expand_as(frames)),
        ("hue", -0.3, turned.view(2, 4, 5, 3).movedim(3, 1)),
    ):
        torch.testing.assert_close(t.ColorJitter(**{name: (amount, amount)})(frames), expected)


def test_colour_jitter_draws_uniformly_for_each_window():
    torch.manual_seed(0)
    frames = torch.full((2, 1, 1, 1), 100, dtype=torch.uint8)
    drawn = torch.stack([t.ColorJitter(0.5)(frames) for _ in range(400)]).flatten(1)
    assert drawn.dtype == torch.uint8
    assert torch.equal(drawn[:, 0], drawn[:, 1])
    assert np.quantile(drawn, [0, 0.25, 0.5, 0.75, 1]) == pytest.approx([50, 75, 100, 125, 150], abs=6)


def test_colour_jitter_refuses_what_it_would_ruin():
    for keywords in ({"brightness": -1}, {"hue": 0.6}, {"contrast": (2, 1)}):
        with pytest.raises(ValueError, match=next(iter(keywords))):
            t.ColorJitter(**keywords)
    with pytest.raises(ValueError, match=r"floats in 0\.\.1"):
        t.Compose([t.RandomShiftsAug(1), t.ColorJitter(0.1)])(torch.full((1, 3, 4, 4), 200))


@pytest.mark.slow
def test_windows_and_whole_batches_agree_on_any_device(shards):
    jitter = {
        "_target_": "torchvision.transforms.ColorJitter",
        "brightness": 0.4,
        "contrast": [0.5, 1.5],
        "hue": 0.2,
    }
    transforms = t.build_transforms({"rgb_obs": [jitter], "actions": [t.NormalizeMinMax()]})
    stream = WindowStream(WindowDataset(shards / "training", OBS_SPACE, transforms=transforms))
    expected = next(iter(DataLoader(stream, 8)))
    assert_same(next(iter(WindowLoader(stream, 8))), expected)
    elsewhere = next(iter(WindowLoader(stream, 8, device="meta")))
    assert elsewhere["actions"].is_meta
    assert elsewhere["rgb_obs"]["rgb_static"].is_meta
    frames, keys = expected["rgb_obs"]["rgb_static"], np.arange(8, dtype=np.uint64)
    randomness = Randomness(keys, np.tile(np.arange(32), (8, 1)))
    alone = [transforms["rgb_obs"].on_batch(frames[n : n + 1], randomness.window(n)) for n in range(8)]
    assert (transforms["rgb_obs"].on_batch(frames, randomness).int() - torch.cat(alone)).abs().max() <= 1


def test_the_process_functions_take_tensors_on_a_device():
    shapes = {"rgb_static": (8, 9, 3), "rgb_gripper": (5, 5, 3), "depth_static": (8, 9), "robot_obs": (15,)}
    episode = {
        name: torch.empty(4, *shape, device="meta")
        for name, shape in (shapes | {"rel_actions": (7,)}).items()
    }
    transforms = {
        "rgb_obs": t.Resize(4),
        "robot_obs": t.NormalizeMinMax(0, 2),
        "actions": t.NormalizeVector(1, 2),
    }
    found = [
        playshards.process_rgb(episode, OBS_SPACE, transforms)["rgb_obs"]["rgb_static"],
        playshards.process_depth(episode, OBS_SPACE, transforms)["depth_obs"]["depth_static"],
        playshards.process_state(episode, OBS_SPACE, transforms, {"keep_indices": [[0, 7]]})["robot_obs"],
        playshards.process_actions(episode, OBS_SPACE, transforms)["actions"],
    ]
    assert [tuple(x.shape) for x in found if x.is_meta] == [(4, 3, 4, 4), (4, 8, 9), (4, 7), (4, 7)]
