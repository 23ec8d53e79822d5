"""Tests of the color features, against worked values."""

import numpy as np
import pytest

from pathal.benchmark.learners.encoders.color_features import compute_color_features


@pytest.mark.parametrize("size", [16, 50])
def test_color_features_of_uniform_image_equal_its_optical_density(size):
    fine, coarse = compute_color_features(np.full((size, size, 3), [89, 255, 0], np.uint8), 3)
    # The unit is a hundredth of -ln((value + 8) / 263), clipped to 255.
    assert (fine == [100, 95, 100, 0, 255, 100, 100, 0]).all()
    assert (coarse == [100, 0, 255, 100, 0, 255, 0]).all()
