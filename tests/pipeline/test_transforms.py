import shutil

import numpy as np
import pytest
import torch
from omegaconf import OmegaConf
from PIL import Image
from torch.utils.data import DataLoader, default_collate

from pipeline import WindowDataset, WindowLoader, WindowStream
from pipeline import transforms as t
from shard_tools import ShardError, convert
from tests.datasets import OBS_SPACE, assert_same

CALVIN = "calvin_agent.utils.transforms"
DETERMINISTIC = {
    "rgb_static": [t.Resize(6), t.ScaleImageTensor(), t.Normalize([0.5, 0.4, 0.3], [0.2])],
    "rgb_gripper": [t.Resize([9, 7], "bicubic")],
    "depth_static": [t.Resize(12), t.Normalize([0.1], [0.2])],
    "robot_obs": [t.NormalizeVector(list(range(15)), [2.0] * 15)],
    "actions": [t.RelativeActions(0.5, 0.7)],
}
RANDOM = {
    "rgb_static": [t.RandomShiftsAug(3), t.ScaleImageTensor(), t.AddGaussianNoise([0.0], [0.1])],
    "rgb_gripper": [t.RandomCrop(3), lambda x: x + 1, t.RandomShiftsAug(1)],
    "depth_static": [t.AddDepthNoise([100.0], [100.0]), t.RandomShiftsAug(1, per_window=True)],
    "robot_obs": [t.AddGaussianNoise()],
    "language": [t.AddGaussianNoise()],
}


def open_with(shards, config, **keywords):
    return WindowDataset(
        shards / "training", OBS_SPACE, key="lang", transforms=t.build_transforms(config), **keywords
    )


def test_values():
    assert t.ScaleImageTensor()(torch.tensor([[51]], dtype=torch.uint8)) == torch.tensor(51.0) / 255
    assert t.NormalizeVector([1, 2], [2, 0])(torch.tensor([[5.0, 5.0]])).tolist() == [[2, 3]]
    assert t.Normalize([1, 2], [2, 4])(torch.full((1, 2, 1, 1), 6.0)).flatten().tolist() == [2.5, 1]
    target, pose = np.array([[0.01, 1, 0, -3.13, 0, 0, -1]]), np.array([[0, 0, 0.005, 3.13, 1, 0, 9]])
    wrapped = (2 * np.pi - 6.26) / 0.05
    assert t.RelativeActions(0.02, 0.05)((target, pose))[0] == pytest.approx(
        [0.5, 1, -0.25, wrapped, -1, 0, -1]
    )


def test_resize_filters_as_pillow_does_and_keeps_the_aspect():
    image = np.random.default_rng(0).integers(256, size=(40, 30, 3), dtype=np.uint8)
    found = t.Resize(16)(torch.from_numpy(image).movedim(2, 0)[None])[0].movedim(0, 2)
    expected = np.asarray(Image.fromarray(image).resize((16, 21), Image.BILINEAR))
    assert found.dtype == torch.uint8
    assert np.abs(found.numpy().astype(int) - expected).max() <= 1


@pytest.mark.slow
def test_deterministic_transforms_agree_per_window_and_per_batch(shards):
    dataset = open_with(shards, DETERMINISTIC)
    opaque = {name: lambda x, steps=steps: steps(x) for name, steps in dataset.transforms.items()}
    per_window = WindowDataset(shards / "training", OBS_SPACE, key="lang", transforms=opaque)
    for batch in WindowLoader(WindowStream(dataset), 64, device="cpu"):
        del batch["is_repeat"]
        assert_same(
            batch, default_collate([per_window[key] for key in zip(batch["idx"], batch["window_size"])])
        )


@pytest.mark.slow
@pytest.mark.parametrize("config", [DETERMINISTIC, RANDOM])
def test_the_whole_batch_path_of_a_gpu_equals_the_stream(shards, config):
    stream = WindowStream(open_with(shards, config))
    expected = list(DataLoader(stream, 64))
    for as_if_elsewhere in (False, True):
        loader = WindowLoader(stream, 64)
        loader._device.is_cpu = not as_if_elsewhere
        assert_same(list(loader), expected)


def test_every_tensor_reaches_the_device(shards):
    config = {**DETERMINISTIC, "rgb_gripper": RANDOM["rgb_gripper"], "depth_static": RANDOM["depth_static"]}
    batch = next(iter(WindowLoader(WindowStream(open_with(shards, config, offsets={})), device="meta")))
    values = [
        leaf for value in batch.values() for leaf in (value.values() if isinstance(value, dict) else [value])
    ]
    assert {value.device.type for value in values if not isinstance(value, list)} == {"meta"}


def test_cuda_equals_the_cpu(shards):
    if not torch.cuda.is_available():
        pytest.skip("no CUDA device")
    stream = WindowStream(open_with(shards, {**DETERMINISTIC, "rgb_gripper": [t.RandomShiftsAug(2)]}))
    for found, expected in zip(WindowLoader(stream, device="cuda"), WindowLoader(stream), strict=True):
        for key in ("rgb_obs", "depth_obs", "robot_obs", "actions", "idx"):
            torch.testing.assert_close(found[key], expected[key], check_device=False, atol=0.02, rtol=0)


@pytest.mark.slow
def test_padding_survives_augmentation_and_epochs_differ(shards):
    loader = WindowLoader(WindowStream(open_with(shards, RANDOM, validation=True), None), 64)
    batch, next_epoch = next(iter(loader)), next(iter(loader))
    for frames in (*batch["rgb_obs"].values(), batch["depth_obs"]["depth_static"], batch["robot_obs"]):
        for window, size in zip(frames, batch["window_size"]):
            assert torch.equal(window[size:], window[size - 1].expand_as(window[size:]))
    assert not torch.equal(batch["robot_obs"], next_epoch["robot_obs"])


@pytest.mark.slow
@pytest.mark.parametrize("per_window", [False, True])
def test_shifts_are_uniform_whole_pixels_with_repeated_edges(per_window):
    torch.manual_seed(0)
    image = torch.arange(2 * 7 * 9, dtype=torch.uint8).view(2, 7, 9)
    padded = np.pad(image, ((0, 0), (2, 2), (2, 2)), "edge")
    options = {padded[:, y : y + 7, x : x + 9].tobytes(): 5 * y + x for y in range(5) for x in range(5)}
    shift = t.RandomShiftsAug(2, per_window)
    drawn = np.array(
        [
            [options[f.byte().numpy().tobytes()] for f in shift(image.expand(2, -1, -1, -1))]
            for _ in range(2500)
        ]
    )
    assert np.bincount(drawn[:, 0], minlength=25).min() > 65
    assert np.mean(drawn[:, 0] == drawn[:, 1]) == pytest.approx(1 if per_window else 1 / 25, abs=0.02)


def test_a_crop_is_uniform_and_the_same_for_a_whole_window():
    torch.manual_seed(0)
    frames = torch.arange(20).view(1, 1, 4, 5).expand(3, 1, 4, 5)
    crops = torch.stack([t.RandomCrop(3)(frames) for _ in range(600)])
    assert torch.equal(crops - crops[:, :1, :, :1, :1], frames[:, :, :3, :3].expand_as(crops))
    corners, counts = crops[:, 0, 0, 0, 0].unique(return_counts=True)
    assert corners.tolist() == [0, 1, 2, 5, 6, 7]
    assert counts.min() > 70


@pytest.mark.slow
def test_noise_distributions():
    torch.manual_seed(0)
    noise = t.AddGaussianNoise([1.0], [0.5])(torch.zeros(4, 20_000))
    assert (noise.mean(), noise.std()) == pytest.approx((1, 0.5), abs=0.01)
    assert (torch.corrcoef(noise) - torch.eye(4)).abs().max() < 0.03
    factors = torch.stack([t.AddDepthNoise([8.0], [4.0])(torch.ones(3, 2, 2)) for _ in range(3000)]).flatten(
        1
    )
    assert torch.equal(factors, factors[:, :1].expand_as(factors))
    assert (factors[:, 0].mean(), factors[:, 0].var()) == pytest.approx((2, 0.5), abs=0.06)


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
