"""Tests of uncertainty statistics against SciPy, and of the exclusion of padding from evidence."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from files import build_test_store, create_textured_image, save_image
from pools import create_uncertainty
from scipy import special, stats
from skactiveml.pool import uncertainty_scores

from pathal.benchmark.engine.queries.evidence import TileEvidence
from pathal.benchmark.learners.contract import Model
from pathal.benchmark.learners.uncertainty import compute_pixel_means

PROBABILITIES = np.array([0.2, 0.5, 0.3])
# An image of 80 x 96 pixels has four tiles of 64. These are their unpadded parts on an 8 x 8 grid.
VALID_SHAPES = [(8, 8), (8, 2), (4, 8), (4, 2)]
VALID_AREA_FRACTIONS = np.array([1, 1 / 4, 1 / 2, 1 / 8])


@pytest.mark.parametrize("std", [0.1, 3, 200])
def test_entropy_and_bald_match_scipy(std):
    logits = np.random.default_rng(0).normal(0, std, (6, 10, 5, 40))
    samples = special.softmax(logits, 2)
    mean = samples.mean(1)
    entropy, foreground = stats.entropy(mean, axis=1), 1 - mean[:, 0]
    # BALD equals the mean KL divergence of the passes from their mean.
    bald = special.rel_entr(samples, mean[:, None]).sum(2).mean(1)
    actual = create_uncertainty(logits)
    assert actual.entropy == pytest.approx(entropy.mean(1), abs=1e-5)
    assert actual.bald == pytest.approx(bald.mean(1), abs=1e-5)
    assert actual.foreground_entropy == pytest.approx((foreground * entropy).mean(1), abs=1e-5)
    assert actual.foreground_bald == pytest.approx((foreground * bald).mean(1), abs=1e-5)
    assert actual.class_entropy == pytest.approx((mean * entropy[:, None]).mean(2), abs=1e-5)
    skactiveml_entropy = uncertainty_scores(mean[0].T, method="entropy").mean()
    assert actual.entropy[0] == pytest.approx(skactiveml_entropy, abs=1e-5)


def test_compute_pixel_means_is_independent_of_chunking():
    logits = torch.randn(2, 3, 4, 50, generator=torch.Generator().manual_seed(0))
    chunked = compute_pixel_means(logits.clone().split(7, 3))
    assert torch.allclose(chunked, compute_pixel_means([logits]), atol=1e-6)


class ConstantModel(Model):
    def load(self, tiles):
        return torch.tensor(PROBABILITIES).float().log()[:, None, None].repeat(len(tiles), 1, 8, 8)

    def forward(self, batch):
        return batch

    def embed(self, batch):
        return torch.ones(len(batch), 1)

    def sample(self, batch, passes, seed):
        yield from batch.flatten(2)[:, None].repeat(1, passes, 1, 1).split(24, 3)


@pytest.fixture(params=[1, 4], ids="batch_size={}".format)
def evidence(tmp_path, request):
    save_image(tmp_path / "a.png", create_textured_image(80, 96, 0))
    dataset_toml = "tile_size = 64\nmin_tissue = 0\n[classes]\na = [1]\nb = [2]\n"
    store, model = build_test_store(tmp_path, "image\na.png", dataset_toml), ConstantModel()
    model.batch_size = request.param
    lazy_model = SimpleNamespace(
        model=model,
        round=1,
        trainer=SimpleNamespace(seed=0, inputs=SimpleNamespace(stored_images=store.images)),
        cache=SimpleNamespace(get_or_compute=lambda name, compute: compute()),
    )
    return TileEvidence(np.arange(4), np.zeros(4, bool), lazy_model, 2, 2)


def test_tile_uncertainty_excludes_padding(evidence):
    actual = evidence.uncertainty()
    entropy = VALID_AREA_FRACTIONS * -(PROBABILITIES * np.log(PROBABILITIES)).sum()
    assert actual.entropy == pytest.approx(entropy, abs=1e-5)
    assert actual.foreground_entropy == pytest.approx(entropy * 0.8, abs=1e-5)
    assert actual.class_share[:, 1] == pytest.approx(VALID_AREA_FRACTIONS * 0.5, abs=1e-5)


def test_tile_gradients_exclude_padding(evidence):
    expected = VALID_AREA_FRACTIONS[:, None] * [0.2, -0.5, 0.3]
    assert evidence.gradients()[..., 0] == pytest.approx(expected, abs=1e-5)


def test_tile_probabilities_are_background_in_padding(evidence):
    probabilities = np.concatenate([batch for _, batch in evidence.probabilities()])
    for background, (rows, columns) in zip(probabilities[:, 0], VALID_SHAPES, strict=True):
        expected = np.ones((8, 8))
        expected[:rows, :columns] = 0.2
        assert background == pytest.approx(expected, abs=1e-6)
