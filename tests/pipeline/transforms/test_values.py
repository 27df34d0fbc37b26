import numpy as np
import pytest
import torch

from playshards import transforms as t


def test_values():
    assert t.ScaleImageTensor()(torch.tensor([[51]], dtype=torch.uint8)) == torch.tensor(51.0) / 255
    assert t.NormalizeVector([1, 2], [2, 0])(torch.tensor([[5.0, 5.0]])).tolist() == [[2, 3]]
    assert t.Normalize([1, 2], [2, 4])(torch.full((1, 2, 1, 1), 6.0)).flatten().tolist() == [2.5, 1]
    target, pose = np.array([[0.01, 1, 0, -3.13, 0, 0, -1]]), np.array([[0, 0, 0.005, 3.13, 1, 0, 9]])
    wrapped = (2 * np.pi - 6.26) / 0.05
    assert t.RelativeActions(0.02, 0.05)((target, pose))[0] == pytest.approx(
        [0.5, 1, -0.25, wrapped, -1, 0, -1]
    )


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
