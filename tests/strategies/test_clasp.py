import numpy as np
from pools import (
    SKEWED,
    TIED,
    create_named_strategy,
    create_pixel_uncertainty,
    create_pool,
    create_small_pool,
    create_uncertainty,
    select_indices,
)

from pathal.benchmark.engine.selection import select_units
from pathal.strategies.clasp import Clasp


def test_clasp_divides_stratified_budget_equally_among_classes():
    # Class b is predicted for five units only, and with less entropy than any of a's.
    logits = np.tile([0.0, 1, -9], (60, 1))
    logits[55:] = [0, -9, 4]
    pool = create_pool(
        "segmentation",
        unit_of_tile=np.arange(60),
        uncertainty=create_uncertainty(logits[:, None, :, None]),
        budget=9,
        round=5,
    )
    assert sum(unit >= 55 for unit in select_units(Clasp(), pool)[0]) == 3


def test_clasp_selects_per_class_before_unstratified_entropy():
    uncertainty = create_pixel_uncertainty(
        [0.5, 0.5, 0],  # the highest entropy
        [0.3, 0.7, 0],  # the highest p(a) * entropy
        [0.05, 0, 0.95],  # the only tile of b
        [0.35, 0.65, 0],  # the next best for a
    )
    for seed in range(6):  # the class order is random
        pool = create_small_pool(
            "segmentation", 4, budget=3, uncertainty=uncertainty, round=5, seed=seed
        )
        selected = select_indices(create_named_strategy("clasp", last_beta=1e6), pool)
        assert sorted(selected[:2]) == [1, 2] and selected[2] == 0


def test_clasp_sums_tile_entropy_per_cost():
    uncertainty = create_pixel_uncertainty(SKEWED, SKEWED, SKEWED, SKEWED, TIED)
    pool = create_small_pool(
        "segmentation", 2, unit_of_tile=[0, 0, 0, 0, 1], uncertainty=uncertainty, round=5
    )
    assert select_indices(create_named_strategy("clasp", stratified=0), pool) == [0]
    assert select_indices(create_named_strategy("clasp", stratified=0, per_cost=False), pool) == [1]


def test_clasp_noise_decays_over_rounds():
    def collect_first_selections(round):
        uncertainty = create_pixel_uncertainty([0.2, 0.4, 0.4], [0.8, 0.1, 0.1])
        pools = (
            create_small_pool("segmentation", 2, uncertainty=uncertainty, round=round, seed=seed)
            for seed in range(30)
        )
        return {select_indices(create_named_strategy("clasp"), pool)[0] for pool in pools}

    assert collect_first_selections(round=1) == {0, 1} and collect_first_selections(round=5) == {0}
