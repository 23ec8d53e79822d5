from collections import Counter

import pytest
from pools import create_named_strategy, create_small_pool, select_indices


def test_random_selects_candidates_uniformly():
    pools = (
        create_small_pool("openset", 5, labelled_classes=[0], seed=seed) for seed in range(200)
    )
    counts = Counter(select_indices(create_named_strategy("random"), pool)[0] for pool in pools)
    assert [counts[unit] for unit in range(1, 5)] == pytest.approx([50] * 4, abs=18)


def test_largest_selects_patients_with_most_tiles():
    pool = create_small_pool("segmentation", 3, budget=2, unit_of_tile=[0, 0, 1, 2, 2, 2])
    assert select_indices(create_named_strategy("largest"), pool) == [2, 0]
