"""Tests of out-of-distribution detection for tiles."""

from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch

from pathal.inference.novelty import detect_novel_tiles, fit_novelty_reference


def fit_reference(embeddings, patients, slides):
    features = SimpleNamespace(load=lambda name, tiles: embeddings[tiles])
    return fit_novelty_reference(features, pd.DataFrame({"patient": patients, "slide": slides}))


def test_novelty_limit_matches_worked_prediction_bound():
    angles = torch.tensor([0.0, 0, 60, 180]).deg2rad()
    reference = fit_reference(torch.stack([angles.cos(), angles.sin()], 1), [*"aabc"], [*"aabc"])
    # The slides' distances to other patients are 1, 1 and √3, and t(0.975, 2) is 4.303.
    assert reference["max_distance"] == pytest.approx(1.244 + 4.303 * 0.488, abs=0.003)


def test_detect_novel_tiles_flags_shifted_features_with_low_false_positive_rate():
    generator = torch.Generator().manual_seed(100)

    def sample_patients(center, count):
        patients = center + 0.3 * torch.randn(count, 1, 32, generator=generator)
        return (patients + 0.1 * torch.randn(count, 5, 32, generator=generator)).flatten(0, 1)

    center, other_center = torch.randn(2, 32, generator=generator)
    patients = np.arange(20).repeat(5)
    references = [fit_reference(sample_patients(center, 20), patients, patients) for _ in range(40)]
    is_novel = torch.cat([detect_novel_tiles(sample_patients(center, 50), x) for x in references])
    assert 0 < (is_novel.view(-1, 5).sum(1) > 2).float().mean() <= 0.05
    assert detect_novel_tiles(sample_patients(other_center, 20), references[0]).all()


@pytest.mark.parametrize(("tile_count", "stored_count"), [(2, 0), (3, 3), (3000, 1000)])
def test_novelty_reference_size_is_bounded_for_single_slide(tile_count, stored_count):
    reference = fit_reference(torch.randn(tile_count, 4), ["a"] * tile_count, "a")
    assert len(reference.get("embeddings", ())) == stored_count
    assert all(tensor.isfinite().all() for tensor in reference.values())
