"""Tests of the training batches, against NumPy's flips and rotations of each tile."""

from collections import Counter

import numpy as np
import pytest
from tiny_encoders import DEVICES

from pathal.benchmark.learners.config import Runtime
from pathal.benchmark.learners.networks import data


class RandomLabels:
    def __init__(self, rng):
        self.tiles, self.masks = rng.permutation(20)[:9], rng.integers(256, size=(9, 6, 6))
        self.read_counts = Counter()

    def mask(self, index, side):
        self.read_counts[index] += 1
        return self.masks[index].astype(np.uint8)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("max_tile_count", [1, 6, 9])
def test_generate_batches_matches_numpy_within_memory_limit(monkeypatch, device, max_tile_count):
    rng, runtime = np.random.default_rng(100), Runtime(device=device, threads=2)
    images, labels = rng.integers(256, size=(20, 6, 6, 3), dtype=np.uint8), RandomLabels(rng)
    monkeypatch.setitem(data._MAX_RESIDENT_PIXELS, runtime.device_kind, max_tile_count * 36)
    resident_counts, gather = [], data._gather_transformed_images
    monkeypatch.setattr(
        data,
        "_gather_transformed_images",
        lambda x, *y: resident_counts.append(len(x)) or gather(x, *y),
    )
    steps = data.plan_steps(rng, 9, 30, 3)
    batches = list(data.generate_batches(steps, images, labels, 6, runtime))

    def transform_image(image, transform_id):
        return np.rot90(image[::-1] if transform_id >= 4 else image, transform_id % 4)

    assert [step.number for step, _, _ in batches] == list(range(1, 31))
    for step, pixels, masks in batches:
        for actual, source in (
            (pixels.permute(0, 2, 3, 1), images[labels.tiles]),
            (masks, labels.masks),
        ):
            expected = list(
                map(transform_image, source[step.indices], step.transform_ids, strict=True)
            )
            np.testing.assert_array_equal(actual.cpu(), expected)
    assert max(resident_counts) == max(max_tile_count, 3)
    assert (set(labels.read_counts.values()) == {1}) == (max_tile_count == 9)
