"""Tests of the PCA, against scikit-learn and on degenerate input."""

import numpy as np
import pytest
import torch
from sklearn.decomposition import PCA

from pathal.benchmark.learners.encoders.pca import apply_pca, fit_pca


def project_samples(samples, component_count, standardize):
    return apply_pca("tokens", samples, fit_pca("tokens", samples, component_count, standardize))


@pytest.mark.parametrize("shape", [(200, 12), (12, 200)])
def test_pca_matches_scikit_learn(shape):
    samples = np.random.default_rng(100).normal(size=shape) * np.linspace(1, 5, shape[1])
    actual = project_samples(torch.from_numpy(samples), 4, standardize=False).numpy()
    expected = PCA(4, svd_solver="full").fit_transform(samples)
    assert np.allclose(abs(actual), abs(expected) / np.sqrt(np.mean(expected**2)), atol=1e-4)


@pytest.mark.parametrize("row_count", [1, 30, 3000])
def test_pca_is_finite_for_nearly_constant_features(row_count):
    samples = torch.ones(row_count, 640)
    assert not project_samples(samples, 64, standardize=True).any()
    samples[::2, :3] = 2
    projected = project_samples(samples, 64, standardize=False)
    assert projected.isfinite().all() and not projected[:, 1:].any()
    assert row_count == 1 or projected[0, 0] == pytest.approx(-projected[1, 0]) != 0
