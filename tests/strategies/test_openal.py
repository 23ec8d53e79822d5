import numpy as np
import pytest
from pools import (
    NEAR_UNIFORM,
    ONE_HOT,
    SKEWED,
    TIED,
    create_named_strategy,
    create_pixel_uncertainty,
    create_pool,
    create_small_pool,
    select_indices,
)
from sklearn.covariance import EmpiricalCovariance, LedoitWolf

from pathal.benchmark.engine.selection import select_units
from pathal.strategies.openal import OpenAl, compute_squared_mahalanobis


@pytest.mark.parametrize("member_count", [8, 200])
@pytest.mark.parametrize(
    ("name", "oracle"), [("ledoit-wolf", LedoitWolf), ("pseudo-inverse", EmpiricalCovariance)]
)
def test_squared_mahalanobis_matches_scikit_learn(member_count, name, oracle):
    points = np.random.default_rng(0).normal(size=(3000, 20)) * np.linspace(0.2, 3, 20)
    expected = oracle().fit(points[:member_count]).mahalanobis(points)
    assert compute_squared_mahalanobis(points, points[:member_count], name, 1) == pytest.approx(
        expected
    )
    assert compute_squared_mahalanobis(
        points.astype(np.float32), points[:member_count], name, 1
    ) == pytest.approx(expected, rel=1e-3)


def test_squared_mahalanobis_is_isotropic_for_single_member():
    assert compute_squared_mahalanobis(
        np.array([[3.0, 4.0]]), np.zeros((1, 2)), "ledoit-wolf", 5
    ) == pytest.approx([5])


def test_openal_selects_highest_entropy_from_shortlist_of_twice_the_budget():
    pool = create_pool("openset", unit_count=300, labelled_count=60)
    selected, ranking = select_units(OpenAl(), pool)
    score, entropy = ranking.parts["s_t"] - ranking.parts["s_w"], ranking.parts["entropy"]
    shortlist = sorted(pool.candidates, key=score.__getitem__)[:20]
    assert selected == sorted(shortlist, key=lambda unit: -entropy[unit])[:10]


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("openal", 3),
        ("openal-no-miss", 2),
        ("openal-no-sw", 4),
        ("openal-no-st", 5),
        ("openal-only-miss", 6),
    ],
)
def test_openal_ablations_select_different_patches(name, expected):
    # Unit 0 is a target at the origin, and unit 1 a non-target at (4, 0).
    coordinates = [[0, 0], [4, 0], [-2, 0], [-2, 3], [1, 0], [-1, 7], [4, 1]]
    # The shortlist of two is 2 and 3 by both terms, 2 and 4 by distance to the target, and 5
    # and 3 by distance from the non-target. Entropy increases with the unit index.
    uncertainty = create_pixel_uncertainty(
        ONE_HOT, ONE_HOT, ONE_HOT, [0.9, 0.1, 0], SKEWED, TIED, NEAR_UNIFORM
    )
    pool = create_small_pool(
        "openset",
        7,
        labelled_classes=[0, 3],
        features=np.float32(coordinates),
        uncertainty=uncertainty,
    )
    assert select_indices(create_named_strategy(name), pool) == [expected]


def test_openal_selects_patch_between_non_target_clusters():
    blob = np.array([[0, 0], [1, 0], [-1, 0], [0, 1], [0, -1]])
    left, right, midpoint, outlier = blob - [10, 0], blob + np.array([10, 0]), [0, 0], [10, 3]
    coordinates = np.float32([*left, *right, midpoint, outlier])
    pool = create_small_pool("openset", 12, labelled_classes=[3] * 10, features=coordinates)
    assert select_indices(create_named_strategy("openal", candidates=1), pool) == [10]
    assert select_indices(create_named_strategy("openal", candidates=1, clusters=1), pool) == [11]
