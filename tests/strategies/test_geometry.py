import numpy as np
import pytest
from pools import create_named_strategy, create_small_pool, create_unit_vectors, select_indices

from pathal.strategies import geometry
from pathal.strategies.base import normalize_rows

# One tile at 0 degrees, a large cluster around it, and a small cluster around 90 degrees.
CLUSTERED_FEATURES = create_unit_vectors(0, -10, -5, 1, 5, 10, 85, 90, 95)


@pytest.mark.parametrize("max_cached", [0, 1 << 25])
@pytest.mark.parametrize("seed", range(3))
def test_lazy_greedy_matches_naive_greedy(seed, max_cached, monkeypatch):
    monkeypatch.setattr(geometry, "_MAX_CACHED_SIMILARITIES", max_cached)
    monkeypatch.setattr(geometry, "_GAINS_PER_UPDATE", 2)
    rng = np.random.default_rng(seed)
    vectors, weights = normalize_rows(rng.normal(size=(200, 6)).astype(np.float32)), rng.random(200)
    units, costs = rng.permutation(200) % 50, rng.integers(1, 4, 50)
    similarities = np.exp(-((vectors[:, None] - vectors) ** 2).sum(2) / 0.7**2)

    def compute_objective(selected):
        return similarities[np.isin(units, selected)].max(0, initial=0) @ weights

    expected, remaining_budget = [], 25
    while candidates := [
        u for u in range(50) if u not in expected and costs[u] <= remaining_budget
    ]:
        expected.append(
            max(
                candidates,
                key=lambda u: (
                    (compute_objective([*expected, u]) - compute_objective(expected)) / costs[u]
                ),
            )
        )
        remaining_budget -= costs[expected[-1]]
    objective = geometry.FacilityLocation(
        vectors, units, vectors, weights, geometry.create_gaussian_kernel(0.7)
    )
    assert [unit for unit, _ in objective.select_greedily(np.arange(50), costs, 25)] == expected


@pytest.mark.parametrize(("name", "evidence_name"), [("maxherding", "context"), ("ra", "features")])
def test_coverage_selects_center_of_largest_unlabelled_cluster(name, evidence_name):
    strategy = create_named_strategy(name, **({"clusters": 2} if name == "ra" else {"width": 0.5}))
    first, second = select_indices(
        strategy, create_small_pool("openset", 9, budget=2, **{evidence_name: CLUSTERED_FEATURES})
    )
    assert first in (0, 3) and second == 7
    assert select_indices(
        strategy,
        create_small_pool(
            "openset", 9, labelled_classes=[0], **{evidence_name: CLUSTERED_FEATURES}
        ),
    ) == [7]
