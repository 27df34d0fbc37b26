import pickle

import numpy as np
import pytest
import torch
from PIL import Image

from playshards import transforms as t
from playshards.pipeline.transforms.base import WindowContext, on_images
from playshards.pipeline.transforms.geometry import split_fixed


def test_resize_filters_as_pillow_does_and_keeps_the_aspect():
    image = np.random.default_rng(0).integers(256, size=(40, 30, 3), dtype=np.uint8)
    found = t.Resize(16)(torch.from_numpy(image).movedim(2, 0)[None])[0].movedim(0, 2)
    expected = np.asarray(Image.fromarray(image).resize((16, 21), Image.BILINEAR))
    assert found.dtype == torch.uint8
    assert np.abs(found.numpy().astype(int) - expected).max() <= 1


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


def pictures(*shape):
    """Noise, half of it only black and white, which is the hardest on rounding."""
    frames = np.random.default_rng(0).integers(256, size=shape, dtype=np.uint8)
    frames[::2] = (frames[::2] > 127) * 255
    return frames


@pytest.mark.parametrize("stored", [(48, 64), (64, 48), (45, 131), (10, 7), (24, 32), (24, 30)])
def test_letterbox_is_pillows_picture_centred_on_black(stored):
    frames = pictures(2, *stored, 3)
    ratio = max(stored[0] / 24, stored[1] / 32)
    height, width = int(stored[0] / ratio), int(stored[1] / ratio)
    expected = []
    for frame in frames:
        box = Image.new("RGB", (32, 24))
        box.paste(
            Image.fromarray(frame).resize((width, height), Image.BILINEAR),
            ((32 - width) // 2, (24 - height) // 2),
        )
        expected.append(np.asarray(box, int))
    given = torch.from_numpy(frames).movedim(3, 1)
    for dtype in (torch.uint8, torch.float32):
        found = t.Letterbox((24, 32))(given.to(dtype))
        assert found.dtype == dtype
        assert np.abs(found.movedim(1, 3).numpy().round() - expected).max() <= 1


@pytest.mark.parametrize(
    "arguments", [(16,), ((90, 7),), (16, "bilinear", False), (16, "bicubic"), (70, "nearest")]
)
def test_resized_bytes_are_within_a_level_of_resized_floats(arguments):
    frames, resize = torch.from_numpy(pictures(2, 3, 37, 50)), t.Resize(*arguments)
    assert (resize(frames) - resize(frames.float()).clamp(0, 255).round()).abs().max() <= 1
    assert torch.equal(resize(frames[0, 0]), resize(frames)[0, 0])
    assert torch.equal(resize(frames[:, 1]), resize(frames)[:, 1])


@pytest.mark.parametrize("step", [t.RandomShiftsAug(3), t.RandomShiftsAug(20), t.RandomCrop((4, 9))])
@pytest.mark.parametrize("channels", [1, 3])
def test_bytes_are_cut_as_floats_are(step, channels):
    frames = torch.from_numpy(pictures(9, 4, 7, 11, channels)).movedim(4, 2)
    context = WindowContext(np.arange(9, dtype=np.uint64), np.tile(np.arange(4), (9, 1)))
    assert torch.equal(step.on_batch(frames, context).float(), step.on_batch(frames.float(), context))


@pytest.mark.parametrize("channels", [1, 3, 4])
@pytest.mark.parametrize(
    "head", [t.Resize(20), t.Letterbox(24), t.Compose([t.Resize([30, 50], "bicubic"), t.Letterbox((16, 24))])]
)
def test_the_fixed_steps_and_the_rest_give_what_the_whole_transform_does(head, channels):
    whole = t.Compose([t.Compose([head, t.RandomCrop(12)]), t.RandomShiftsAug(2), t.Resize(9)])
    stored = pictures(6, 40, 56, channels)[:, ::-1]
    stored.flags.writeable = False
    fixed, rest = pickle.loads(pickle.dumps(split_fixed(whole)))
    assert {fixed} == {split_fixed(head)[0]}
    assert split_fixed(head)[1] is None
    small = np.empty((6, *fixed.size(40, 56), channels), np.uint8)
    fixed.apply(stored, small)
    context = WindowContext(np.arange(3, dtype=np.uint64), np.tile(np.arange(2), (3, 1)))
    batch, resized = (torch.tensor(x.copy()).movedim(3, 1).unflatten(0, (3, 2)) for x in (stored, small))
    assert torch.equal(resized, head(batch.contiguous()))
    assert torch.equal(on_images(rest, resized, context), on_images(whole, batch, context))


def test_only_our_leading_steps_are_fixed():
    class Mirrored(t.Resize):
        def __call__(self, frames):
            return super().__call__(frames).flip(-1)

    for transform in (
        None,
        Mirrored(4),
        t.Compose([torch.abs, t.Resize(4)]),
        t.Compose([t.RandomCrop(5), t.Resize(4)]),
    ):
        assert split_fixed(transform) == (None, transform)
    frames = torch.from_numpy(pictures(1, 2, 3, 8, 8))
    assert torch.equal(on_images(Mirrored(4), frames, WindowContext.fresh(2)), t.Resize(4)(frames).flip(-1))


def rectangles_of(crop, height, width, count):
    """Top, left, height and width of each window's cut, read from pictures of their own coordinates."""
    coordinates = torch.stack(torch.meshgrid(torch.arange(height), torch.arange(width), indexing="ij"))
    frames = coordinates.byte().expand(count, 2, -1, -1, -1)
    context = WindowContext(np.arange(count, dtype=np.uint64), np.tile(np.arange(2), (count, 1)))
    found = crop.on_batch(frames, context)
    assert torch.equal(found[:, 0], found[:, 1])
    corner = found[:, 0, :, 0, 0]
    return torch.cat([corner, found[:, 0, :, -1, -1] - corner + 1], dim=1).double().numpy().T


def test_random_resized_crops_have_the_areas_and_ratios_that_were_asked_for():
    crop = t.RandomResizedCrop(64, scale=(0.2, 0.5), ratio=(0.5, 2), interpolation="nearest")
    tops, lefts, heights, widths = rectangles_of(crop, 60, 60, 400)
    levels = [0, 0.25, 0.5, 0.75, 1]
    assert np.quantile(heights * widths / 3600, levels) == pytest.approx(np.linspace(0.2, 0.5, 5), abs=0.025)
    assert np.quantile(np.log2(widths / heights), levels) == pytest.approx(np.linspace(-1, 1, 5), abs=0.15)
    assert [tops.min(), lefts.min(), (tops + heights).max(), (lefts + widths).max()] == [0, 0, 60, 60]


def test_a_resized_crop_that_never_fits_takes_the_centre():
    crop = t.RandomResizedCrop(64, scale=(1, 1), ratio=(1, 1), interpolation="nearest")
    assert rectangles_of(crop, 20, 50, 1).ravel().tolist() == [0, 15, 20, 20]
    with pytest.raises(ValueError, match=r"scale=\(1, 0.5\)"):
        t.RandomResizedCrop(8, scale=(1, 0.5))


def test_letterbox_enlarges_within_one_level_of_pillow():
    noise = np.random.default_rng(0).integers(0, 256, (4, 128, 128, 3), np.uint8)
    expected = np.stack([Image.fromarray(frame).resize((224, 224), Image.BILINEAR) for frame in noise])
    found = t.Letterbox(224)(torch.from_numpy(noise).permute(0, 3, 1, 2)).permute(0, 2, 3, 1).numpy()
    assert np.abs(found.astype(int) - expected).max() <= 1
