import colorsys

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

from playshards import WindowDataset, WindowLoader, WindowStream
from playshards import transforms as t
from playshards.pipeline.transforms.base import WindowContext, on_images
from tests.datasets import OBS_SPACE, assert_same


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
def test_windows_and_whole_batches_agree_on_any_device(shards, first_batch_on_meta):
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
    elsewhere = first_batch_on_meta(stream)
    assert elsewhere["actions"].is_meta
    assert elsewhere["rgb_obs"]["rgb_static"].is_meta
    frames, keys = expected["rgb_obs"]["rgb_static"], np.arange(8, dtype=np.uint64)
    context = WindowContext(keys, np.tile(np.arange(32), (8, 1)))
    alone = [transforms["rgb_obs"].on_batch(frames[n : n + 1], context.window(n)) for n in range(8)]
    assert (transforms["rgb_obs"].on_batch(frames, context).int() - torch.cat(alone)).abs().max() <= 1


@pytest.mark.parametrize("jitter", [t.ColorJitter(0.3, 0.4, 0.5), t.ColorJitter(1, 2, 3, 0.5)])
@pytest.mark.parametrize("channels", [1, 3])
def test_jittered_bytes_are_jittered_floats_rounded_once(jitter, channels):
    frames = torch.randint(256, (40, 2, channels, 9, 7), generator=torch.Generator().manual_seed(0)).byte()
    context = WindowContext(np.arange(40, dtype=np.uint64), np.tile(np.arange(2), (40, 1)))
    assert (
        jitter.on_batch(frames, context) - 255 * jitter.on_batch(frames / 255, context)
    ).abs().max() < 0.51


@pytest.mark.parametrize("size", [(224, 224), (251, 300), (1080, 1920), (2, 40_000)])
def test_large_frames_are_jittered_as_exactly_as_small_ones(size):
    """A bright, even picture is the hardest to average in float32."""
    frames = torch.randint(250, 254, (2, 1, 3, *size), generator=torch.Generator().manual_seed(0)).byte()
    frames[..., 0, :, :] -= 99
    pixels = frames.double()
    weights = torch.tensor([0.2989, 0.587, 0.114], dtype=torch.float64)[:, None, None]
    grey = (pixels * weights).sum(dim=2, keepdim=True)
    mean = grey.mean(dim=(3, 4), keepdim=True)
    expected = 0.25 * (0.5 * pixels + 0.5 * grey) + 0.75 * mean
    context = WindowContext(np.arange(2, dtype=np.uint64), np.zeros((2, 1), int))
    jittered = t.ColorJitter(contrast=(0.25, 0.25), saturation=(0.5, 0.5)).on_batch(frames, context)
    assert (jittered - expected).abs().max() < 0.55


def test_steps_after_colour_jitter_get_its_bytes():
    frames = torch.randint(256, (5, 2, 3, 9, 9), generator=torch.Generator().manual_seed(0)).byte()
    context = WindowContext(np.arange(5, dtype=np.uint64), np.tile(np.arange(2), (5, 1)))
    jitter = t.ColorJitter(0.3, 0.4, 0.5)
    alone = on_images(t.Compose([jitter]), frames, context)
    assert torch.equal(on_images(t.Compose([jitter, t.RandomCrop(9)]), frames, context), alone)
    assert torch.equal(on_images(t.Compose([jitter, t.ScaleImageTensor()]), frames, context), alone / 255)
