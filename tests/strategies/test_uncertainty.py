import numpy as np
import pytest
from pools import (
    NEAR_UNIFORM,
    ONE_HOT,
    SKEWED,
    TIED,
    create_named_strategy,
    create_pixel_uncertainty,
    create_small_pool,
    select_indices,
)


@pytest.mark.parametrize(
    ("name", "order"),
    [("entropy", [2, 3, 0, 1]), ("openal-only-miss", [2, 3, 0, 1]), ("certainty", [1, 0, 3, 2])],
)
def test_entropy_strategies_rank_by_entropy(name, order):
    pool = create_small_pool(
        "openset",
        4,
        budget=4,
        uncertainty=create_pixel_uncertainty(SKEWED, ONE_HOT, NEAR_UNIFORM, TIED),
    )
    assert select_indices(create_named_strategy(name), pool) == order


def test_entropy_scores_patient_by_top_k_tiles():
    uncertainty = create_pixel_uncertainty(NEAR_UNIFORM, ONE_HOT, ONE_HOT, TIED)
    pool = create_small_pool("segmentation", 2, unit_of_tile=[0, 0, 0, 1], uncertainty=uncertainty)
    assert select_indices(create_named_strategy("entropy", top_k=1), pool) == [0]
    assert select_indices(create_named_strategy("entropy"), pool) == [1]


def test_bald_ranks_mc_disagreement_above_high_entropy():
    uncertainty = create_pixel_uncertainty(
        [NEAR_UNIFORM, NEAR_UNIFORM], [[1, 0, 0], [0, 1, 0]], [ONE_HOT, SKEWED]
    )
    pool = create_small_pool("segmentation", 3, budget=3, uncertainty=uncertainty)
    assert select_indices(create_named_strategy("bald"), pool) == [1, 2, 0]


def test_margin_uses_only_top_two_classes():
    # Both entropy and least confidence would rank NEAR_UNIFORM first.
    uncertainty = create_pixel_uncertainty(
        ONE_HOT, NEAR_UNIFORM, [0.1, 0.1, 0.8], [0, 0.5, 0.5], SKEWED
    )
    pool = create_small_pool("openset", 5, labelled_classes=[0], budget=4, uncertainty=uncertainty)
    assert select_indices(create_named_strategy("margin"), pool) == [3, 1, 4, 2]


def test_margin_averages_per_pixel_margins():
    one_hot_mixture, skewed = [[1, 0, 0], [0, 1, 0]], [SKEWED, SKEWED]
    maps = np.array([one_hot_mixture, skewed]).transpose(0, 2, 1)[:, :, None]
    pool = create_small_pool("segmentation", 2, query="tile", probabilities=[([0, 1], maps)])
    assert create_named_strategy("margin").rank(pool).scores == pytest.approx([0, 0.4])


def test_margin_samples_points_from_top_five_percent():
    uncertainty = create_pixel_uncertainty(
        *([0.5 + margin / 2, 0.5 - margin / 2, 0] for margin in np.linspace(0, 1, 100))
    )

    def collect_selected_units(query, budget):
        options = {"query": query, "budget": budget, "uncertainty": uncertainty}
        pools = (create_small_pool("segmentation", 100, seed=seed, **options) for seed in range(20))
        return {
            unit for pool in pools for unit in select_indices(create_named_strategy("margin"), pool)
        }

    assert collect_selected_units("point", budget=2) == set(range(5))
    assert collect_selected_units("point", budget=8) == set(range(8))
    assert collect_selected_units("tile", budget=2) == {0, 1}
