"""Images are transformed in pieces, which changes nothing but the memory that it takes."""

import tracemalloc

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from playshards import transforms as t
from playshards.pipeline.transforms import pieces
from playshards.pipeline.transforms.base import WindowContext, on_images

SCALE = t.ScaleImageTensor()
STEPS = [
    [t.Resize(224)],
    [t.Letterbox(224)],
    [t.ColorJitter(0.3, 0.4, 0.5, 0.1)],
    [t.RandomCrop(200)],
    [t.RandomShiftsAug(4), SCALE, t.Resize(64)],
]


def context_of(frames):
    return WindowContext(
        np.arange(len(frames), dtype=np.uint64), np.tile(np.arange(frames.shape[1]), (len(frames), 1))
    )


class Allocations(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.sizes = []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **kwargs or {})
        if isinstance(result, torch.Tensor) and not operation._schema.returns[0].alias_info:
            self.sizes.append(result.numel() * result.element_size())
        return result


@pytest.mark.slow
@pytest.mark.parametrize("steps", STEPS)
def test_a_device_holds_little_more_than_the_result(steps):
    frames = torch.empty(2, 16, 3, 480, 640, dtype=torch.uint8, device="meta")
    with Allocations() as made:
        found = on_images(t.Compose(steps), frames, context_of(frames))
    made.sizes.remove(found.numel() * found.element_size())
    assert max(made.sizes) <= 16 << 20


@pytest.mark.parametrize("steps", STEPS[:4])
def test_so_does_the_cpu_when_a_step_is_called_directly(steps):
    frames = torch.zeros(16, 3, 480, 640, dtype=torch.uint8)
    tracemalloc.start()
    with Allocations() as made:
        found = steps[0](frames)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert max(*made.sizes, peak - found.numel()) < 10 << 20


@pytest.mark.parametrize(
    "steps",
    [
        [t.Resize(9), t.RandomShiftsAug(2), SCALE, t.Normalize([0.5], [0.5])],
        [t.RandomCrop(8), SCALE, t.Normalize([0.5, 0.4, 0.3], [0.2, 0.3, 0.7])],
        [t.ColorJitter(0.3, 0.4, 0.5), t.Letterbox(8), SCALE, t.Normalize([0.5, 0.4, 0.3], 0.25)],
        [t.RandomShiftsAug(2), t.Resize(8), t.AddDepthNoise()],
        [SCALE, t.AddGaussianNoise(), t.RandomCrop(5)],
        [t.RandomResizedCrop((7, 6)), SCALE],
    ],
)
@pytest.mark.parametrize("channels_last", [False, True])
def test_pieces_and_fusing_change_no_bit(steps, channels_last, monkeypatch):
    held = np.minimum(np.arange(5), [[4], [2], [0]])
    frames = torch.randint(256, (3, 5, 12, 10, 3), dtype=torch.uint8)[np.arange(3)[:, None], held].movedim(
        4, 2
    )
    frames = frames if channels_last else frames.contiguous()
    context, before, lent = WindowContext(np.arange(3, dtype=np.uint64), held), frames.clone(), []
    one_by_one = t.Compose(steps).on_batch(frames, context)

    def lend(shape, dtype):
        lent.append(np.empty(shape, dtype))
        return lent[-1]

    monkeypatch.setattr(pieces, "_CPU_VALUES", 800)
    found = on_images(t.Compose(steps), frames, context, lend)
    assert torch.equal(found, one_by_one)
    assert torch.equal(frames, before)
    assert [buffer.ctypes.data for buffer in lent] == [found.data_ptr()]


def test_a_device_divides_by_a_number_of_its_own():
    """CUDA multiplies by the reciprocal of one that lies on the host."""

    class Divisors(TorchDispatchMode):
        def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
            if "div" in str(operation):
                places.append(args[1].device.type)
            return operation(*args, **kwargs or {})

    places = []
    with Divisors():
        t.Compose([SCALE, t.Normalize(0.5, 0.3)])(torch.empty(1, 3, 2, 2, dtype=torch.uint8, device="meta"))
    assert places == ["meta", "meta"]
