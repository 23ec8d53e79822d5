import numpy as np
import pytest
from pools import create_named_strategy, create_small_pool, create_unit_vectors, select_indices
from skactiveml.pool import k_greedy_center

from pathal.strategies import coreset


@pytest.mark.parametrize("seed", range(4))
def test_select_k_centers_matches_scikit_activeml(seed, monkeypatch):
    monkeypatch.setattr(coreset, "_SHORTLIST_SIZE", 16)
    points, is_center = np.random.default_rng(seed).normal(size=(500, 12)), np.arange(500) < 5
    expected, _ = k_greedy_center(points, np.where(is_center, 0, np.nan), 120, random_state=0)
    assert (
        list(coreset.select_k_centers(points, is_center, np.ones(500, int), 120))
        == expected.tolist()
    )


def test_coreset_selects_farthest_from_labelled_and_selected_units():
    angles = create_unit_vectors(0, 10, 170, 180, 80)
    angles[1] *= 100  # the norm is ignored
    pool = create_small_pool(
        "openset", 5, labelled_classes=[0], budget=2, embeddings=angles, features=None
    )
    assert select_indices(create_named_strategy("coreset"), pool) == [3, 4]
