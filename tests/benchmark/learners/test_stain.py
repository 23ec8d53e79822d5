"""Tests of the stain and scanner augmentation."""

import numpy as np
import pytest
import torch
from tiny_encoders import DEVICES

from pathal.benchmark.learners.stain import apply_stain_augmentation


class ConstantGenerator:
    """Stub RNG: returns 1 for gains and saturations, and `log_density` for the global density."""

    def __init__(self, log_density):
        self.log_density = log_density

    def uniform(self, low, high, shape):
        return np.full(shape, 1.0 if low > 0 else self.log_density * (shape[1:] == (1, 1)))


@pytest.mark.parametrize(("factor", "expected"), [(1, [255, 204, 51]), (2, [255, 163.2, 10.2])])
def test_stain_augmentation_follows_beer_lambert_law(factor, expected):
    image = torch.tensor([255, 204, 51], dtype=torch.uint8).view(1, 3, 1, 1)
    actual = apply_stain_augmentation(image, ConstantGenerator(np.log(factor)))
    np.testing.assert_allclose(actual.flatten(), expected, rtol=1e-5)


@pytest.mark.parametrize("device", DEVICES)
def test_stain_augmentation_varies_tissue_and_preserves_glass(device):
    colors = torch.tensor([[255, 255, 255], [150, 80, 170]], dtype=torch.uint8)
    images = colors.expand(200, 2, 2, 3).contiguous().permute(0, 3, 1, 2)
    expected = apply_stain_augmentation(images, np.random.default_rng(100))
    actual = apply_stain_augmentation(images.to(device), np.random.default_rng(100))
    assert actual.is_contiguous(memory_format=torch.channels_last)
    torch.testing.assert_close(actual.cpu(), expected, atol=0.01, rtol=0)
    glass, tissue = expected[:, :, 0].unbind(2)
    assert glass.min() > 230 and glass.max() <= 255
    assert (tissue.std(0) > 15).all() and (tissue.mean(0) - colors[1]).abs().max() < 10
