from functools import partial

import pytest
import torch
from torch.utils.data import DataLoader, default_collate

import playshards
from playshards import WindowDataset, WindowLoader, WindowStream
from playshards import transforms as t
from tests.datasets import OBS_SPACE, assert_same

DETERMINISTIC = {
    "rgb_static": [t.Resize(6), t.ScaleImageTensor(), t.Normalize([0.5, 0.4, 0.3], [0.2])],
    "rgb_gripper": [t.Resize([9, 7], "bicubic")],
    "depth_static": [t.Resize(12), t.Normalize([0.1], [0.2])],
    "robot_obs": [t.NormalizeVector(list(range(15)), [2.0] * 15)],
    "actions": [t.RelativeActions(0.5, 0.7)],
}
RANDOM = {
    "rgb_static": [t.RandomShiftsAug(3), t.ScaleImageTensor(), t.AddGaussianNoise([0.0], [0.1])],
    "rgb_gripper": [t.RandomCrop(3), lambda x: x + 1, t.RandomShiftsAug(1), t.RandomResizedCrop(4)],
    "depth_static": [t.AddDepthNoise([100.0], [100.0]), t.RandomShiftsAug(1, per_window=True)],
    "robot_obs": [t.AddGaussianNoise()],
    "language": [t.AddGaussianNoise()],
}


def open_with(shards, config, **keywords):
    return WindowDataset(
        shards / "training", OBS_SPACE, key="lang", transforms=t.build_transforms(config), **keywords
    )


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


def test_every_tensor_reaches_the_device(shards, first_batch_on_meta):
    config = {**DETERMINISTIC, "rgb_gripper": RANDOM["rgb_gripper"], "depth_static": RANDOM["depth_static"]}
    batch = first_batch_on_meta(open_with(shards, config, offsets={}))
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


class Dimmer(torch.nn.Module):
    def forward(self, frames, generator=None):
        return frames * torch.rand(1, generator=generator)


def shaken(frames, generator):
    return frames + torch.rand(frames.shape[1:], generator=generator)


def test_a_callable_that_takes_a_generator_resumes_exactly(shards):
    transforms = {"rgb_static": t.Compose([t.Resize(4), Dimmer()]), "robot_obs": shaken}
    dataset = WindowDataset(shards / "training", OBS_SPACE, transforms=transforms)
    loader = WindowLoader(WindowStream(dataset), 4)
    batches = iter(loader)
    next(batches)
    state = loader.state_dict()
    expected = next(batches)
    resumed = WindowLoader(WindowStream(dataset), 4)
    resumed.load_state_dict(state)
    assert_same(next(iter(resumed)), expected)
    noise = expected["robot_obs"] - expected["state_info"]["robot_obs"]
    assert len(noise[:, 0, 0].unique()) == 4


def test_outside_a_loader_the_generator_follows_torchs_own():
    drawn = []
    for seed in (0, 0, 1):
        torch.manual_seed(seed)
        drawn.append(t.Compose([shaken])(torch.zeros(1, 1)).item())
    assert drawn[0] == drawn[1] != drawn[2]
    own = partial(shaken, generator=torch.Generator().manual_seed(5))
    assert t.Compose([own])(torch.zeros(1, 1)) == torch.rand(1, generator=torch.Generator().manual_seed(5))
