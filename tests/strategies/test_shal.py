from dataclasses import replace

import numpy as np
import pytest
from pools import (
    create_named_strategy,
    create_pixel_uncertainty,
    create_pool,
    create_small_pool,
    create_uncertainty,
    select_indices,
)

from pathal.strategies import StrategyError
from pathal.strategies.shal import Shal, find_rarest_classes
from pathal.strategies.uncertainty import Bald

LN2 = np.log(2)
# Three tiles of one pixel, two MC samples, and the classes (background, a, b).
MC_SAMPLES = [
    [[0, 1, 0], [0, 0, 1]],  # p = (0, ½, ½): H = ln 2, BALD = ln 2, w = 1, f_b = ½
    [[0.5, 0.5, 0], [0.5, 0.5, 0]],  # H = ln 2, BALD = 0, w = ½, f_b = 0
    [[1, 0, 0], [0, 0, 1]],  # p = (½, 0, ½): H = ln 2, BALD = ln 2, w = ½, f_b = ½
]


def create_worked_pool(mc_samples=MC_SAMPLES):
    uncertainty = create_uncertainty(np.log(np.array(mc_samples) + 1e-20)[..., None])
    return create_pool(
        "segmentation",
        unit_count=2,
        labelled_count=0,
        uncertainty=uncertainty,
        unit_of_tile=np.array([0, 0, 1]),
        round=2,
        targets=("b",),
    )


@pytest.mark.parametrize(
    ("name", "expected"),
    [("shal", 0), ("shal-no-fg", 1), ("shal-no-stage", 2), ("shal-no-class", 3)],
)
def test_shal_ablations_select_different_tiles(name, expected):
    # The classes are (background, a, b), b is the target, and λ is 0 in the first round.
    uncertainty = create_pixel_uncertainty(
        [[0.05, 0.35, 0.6]] * 2,  # uncertain foreground, mostly the target
        [[0.3, 0.2, 0.5]] * 2,  # the highest entropy, but partly background
        [[0, 1, 0], [0, 0, 1]],  # the MC samples disagree
        [[0.1, 0.6, 0.3]] * 2,  # higher entropy than tile 0, with a lower target probability
    )
    pool = create_small_pool("segmentation", 4, uncertainty=uncertainty, round=1, targets=("b",))
    assert select_indices(create_named_strategy(name), pool) == [expected]


@pytest.mark.parametrize(
    ("strategy", "tiles", "patients"),
    [
        # λ = 1/5. Tile 0: (0.8 + 0.2)·1.5; tile 1: 0.8·½; tile 2: (0.4 + 0.1)·1.5
        (Shal(), [1.5, 0.4, 0.75], [0.95, 0.75]),
        (Shal(top_k=1), [1.5, 0.4, 0.75], [1.5, 0.75]),
        (Shal(foreground=False), [1.5, 0.8, 1.5], [1.15, 1.5]),
        (Shal(blend=0.5), [1.5, 0.25, 0.75], [0.875, 0.75]),
        (Shal(alpha=0), [1, 0.4, 0.5], [0.7, 0.5]),
    ],
)
def test_shal_matches_worked_example(strategy, tiles, patients):
    ranking = strategy.rank(create_worked_pool())
    assert ranking.tile_scores / LN2 == pytest.approx(tiles, abs=1e-5)
    assert ranking.scores / LN2 == pytest.approx(patients, abs=1e-5)
    assert ranking.order[0] == np.argmax(patients)


def test_shal_averages_score_components_over_top_k_tiles():
    parts = Shal().rank(create_worked_pool()).parts
    values = [parts[name][0] for name in ("entropy", "bald", "target", "lambda")]
    assert values == pytest.approx([0.75 * LN2, 0.5 * LN2, 0.25, 0.2], abs=1e-5)


def test_find_rarest_classes_skips_background_and_absent_classes():
    labels = np.array([[0.01, 0.5, 0, 0.1, 0.3]])
    assert find_rarest_classes(
        replace(create_worked_pool(), labels=labels, classes=tuple("_abcd"))
    ) == ("c", "d")


@pytest.mark.parametrize("strategy", [Shal(), Bald()])
def test_bald_strategies_raise_on_identical_mc_samples(strategy):
    with pytest.raises(StrategyError, match="identical"):
        strategy.rank(create_worked_pool([[[0.2, 0.3, 0.5]] * 2] * 3))
