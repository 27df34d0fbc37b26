import numpy as np
import pytest
import torch
from PIL import Image

from playshards import transforms as t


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
