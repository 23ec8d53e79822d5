from collections import Counter

import numpy as np
import pytest
import torch
from pools import (
    NEAR_UNIFORM,
    ONE_HOT,
    SKEWED,
    TIED,
    create_named_strategy,
    create_pixel_uncertainty,
    create_small_pool,
    create_unit_vectors,
    select_indices,
)
from torch import nn

from pathal.benchmark.learners.contract import Model
from pathal.strategies.badge import select_kmeans_plus_plus


class SingleLayerModel(Model):
    def __init__(self, images):
        super().__init__()
        self.images, self.layer = images, nn.Conv2d(images.shape[1], 3, 1)

    def load(self, tiles):
        return self.images[tiles]

    def forward(self, batch):
        return self.layer(batch)

    def embed(self, batch):
        return batch.mean((2, 3))

    def last_layer(self, batch):
        return self(batch), batch


def test_kmeans_plus_plus_samples_proportionally_to_squared_distance():
    points, rng = np.array([[10.0], [0], [1], [6]]), np.random.default_rng(0)
    draws = Counter(
        tuple(select_kmeans_plus_plus(points, np.ones(4, int), 3, rng)) for _ in range(600)
    )
    # Squared distances of 0, 1, 6 to center 10: 100, 81, 16; of 1, 6 to centers 10 and 0: 1, 16.
    assert draws[0, 1, 3] / 600 == pytest.approx(100 / 197 * 16 / 17, abs=0.06)
    assert draws[0, 1, 2] / 600 == pytest.approx(100 / 197 * 1 / 17, abs=0.025)


@pytest.mark.parametrize("size", [1, 4])
def test_gradient_embeddings_match_autograd(size):
    torch.manual_seed(0)
    model = SingleLayerModel(torch.randn(2, 5, size, size))
    for tile, gradient in enumerate(model.compute_gradient_embeddings(np.arange(2))):
        logits = model(model.load([tile]))
        loss = nn.functional.cross_entropy(logits, logits.argmax(1))
        (expected,) = torch.autograd.grad(loss, model.layer.weight)
        assert gradient == pytest.approx(expected.squeeze().numpy(), abs=1e-6)


def test_badge_selects_largest_gradient_and_skips_duplicate():
    # Tiles 1 and 2 are duplicates. Tile 0 has the longest embedding, but a zero residual.
    uncertainty = create_pixel_uncertainty(ONE_HOT, NEAR_UNIFORM, NEAR_UNIFORM, SKEWED)
    embeddings = create_unit_vectors(180, 0, 0, 90) * np.float32([[10], [1], [1], [1]])
    for seed in range(5):
        options = {"uncertainty": uncertainty, "embeddings": embeddings, "seed": seed}
        first, *rest = select_indices(
            create_named_strategy("badge"), create_small_pool("openset", 4, budget=3, **options)
        )
        assert first == 1 and sorted(rest) == [0, 3]


def test_badge_selects_tile_with_zero_mean_residual():
    # Tile 1 has one pixel predicted as each class. Their mean residual is 0, but their inputs differ.
    residuals = np.array([[[-0.1, 0.1], [-0.1, 0.1]], [[-0.4, 0.4], [0.4, -0.4]]])
    inputs = np.array([[[1, 0], [1, 0]], [[1, 0], [0, 1]]])
    gradients = np.einsum("tpc,tpd->tcd", residuals, inputs) / 2
    uncertainty = create_pixel_uncertainty([0.9, 0.1, 0], TIED)
    pool = create_small_pool(
        "segmentation", 2, query="tile", gradients=gradients, uncertainty=uncertainty
    )
    assert select_indices(create_named_strategy("badge"), pool) == [1]


def test_badge_divides_gradient_by_cost():
    options = {"unit_of_tile": [0, 0, 0, 1], "costs": np.array([3, 1]), "budget": 4}
    gradients = np.reshape([1.0, 1, 1, 2], (4, 1, 1))
    pool = create_small_pool("segmentation", 2, gradients=gradients, **options)
    assert select_indices(create_named_strategy("badge"), pool) == [1, 0]
    assert select_indices(create_named_strategy("badge", cost_power=0), pool) == [0, 1]
