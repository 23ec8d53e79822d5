"""Tests of the contract that every registered strategy must satisfy."""

import numpy as np
import pytest
from pools import QUERIES, create_named_strategy, create_pool, select_indices

from pathal.benchmark.config import registry
from pathal.benchmark.engine.selection import select_units
from pathal.strategies import Ranking, Strategy, StrategyError
from pathal.strategies.cover import Cover
from pathal.strategies.detector import Detector
from pathal.strategies.lfosa import Lfosa
from pathal.strategies.openal import OpenAl
from pathal.strategies.representative_annotation import RepresentativeAnnotation

STRATEGIES = {
    name: create_named_strategy(name) for name in registry.get_registered_classes("strategy")
}
TASK_BY_QUERY = {query: task for task, queries in QUERIES.items() for query in queries}
CASES = [
    (name, query)
    for name, strategy in STRATEGIES.items()
    for query in strategy.queries
    if TASK_BY_QUERY[query] in strategy.tasks
]
parametrize_cases = pytest.mark.parametrize(("name", "query"), CASES)


def create_query_pool(query, **overrides):
    return create_pool(TASK_BY_QUERY[query], query=query, **overrides)


def test_strategies_declare_supported_queries():
    supported = {
        query: {name for name, case_query in CASES if case_query == query}
        for query in TASK_BY_QUERY
    }
    assert set().union(*supported.values()) == set(STRATEGIES)
    assert supported["point"] >= {"random", "entropy", "margin", "coreset", "cover", "badge"}
    assert supported["patient"] - supported["tile"] == {"largest"}


@parametrize_cases
def test_strategy_exhausts_budget_on_candidates_deterministically(name, query):
    cost_options = {"cost_per_tile": True, "budget": 90} if query == "patient" else {}
    for options in [{"seed": 0}, {"seed": 1} | cost_options, {"seed": 2} | cost_options]:
        pool, identical_pool = (
            create_query_pool(query, **options),
            create_query_pool(query, **options),
        )
        selected, ranking = select_units(STRATEGIES[name], pool)
        remaining_budget = pool.budget - pool.costs[selected].sum()
        assert not pool.labelled[selected].any() and len(set(selected)) == len(selected)
        assert 0 <= remaining_budget < pool.costs[np.setdiff1d(pool.candidates, selected)].min()
        assert np.isfinite(ranking.scores[selected]).all()
        assert all(part.shape == pool.costs.shape for part in ranking.parts.values())
        assert np.array_equal(pool.evidence.features(), identical_pool.evidence.features())
        assert select_indices(STRATEGIES[name], identical_pool) == selected


@parametrize_cases
def test_strategy_selects_all_candidates_when_budget_exceeds_pool(name, query):
    assert sorted(
        select_indices(STRATEGIES[name], create_query_pool(query, labelled_count=57))
    ) == [57, 58, 59]
    assert select_indices(STRATEGIES[name], create_query_pool(query, labelled_count=59)) == [59]
    assert select_indices(STRATEGIES[name], create_query_pool(query, labelled_count=60)) == []


@parametrize_cases
@pytest.mark.filterwarnings("ignore:Number of distinct clusters")
def test_strategy_exhausts_budget_with_identical_features(name, query):
    identical_features = np.full((len(create_query_pool(query).unit_of_tile), 16), 0.25, np.float32)
    pool = create_query_pool(
        query,
        features=identical_features,
        context=identical_features,
        embeddings=identical_features,
    )
    assert len(select_indices(STRATEGIES[name], pool)) == 10


@pytest.mark.parametrize("name", [name for name, query in CASES if query == "patch"])
@pytest.mark.parametrize(
    "initial_classes", [[0, 0, 1, 3], [0, 1, 2, 2], [3, 4, 3, 4], [0], [3], [0, 0, 1, 1, 2, 2]]
)
def test_strategy_returns_finite_scores_for_degenerate_initial_sets(name, initial_classes):
    pool = create_pool(
        "openset",
        labelled_count=len(initial_classes),
        unit_classes=[*initial_classes, *np.arange(60 - len(initial_classes)) % 5],
    )
    selected, ranking = select_units(STRATEGIES[name], pool)
    assert len(selected) == 10 and np.isfinite(ranking.scores[selected]).all()
    assert all(np.isfinite(part).all() for part in ranking.parts.values())


@pytest.mark.parametrize(
    ("name", "query"), [case for case in CASES if not STRATEGIES[case[0]].needs_labels]
)
def test_label_free_strategy_selects_from_unlabelled_pool(name, query):
    pool = create_query_pool(query, labelled_count=0, uncertainty=None)
    assert len(select_indices(STRATEGIES[name], pool)) == 10


@pytest.mark.parametrize(
    ("order", "message"), [([20, 20], "twice"), ([0], "not a candidate"), ([20], "too few")]
)
def test_select_units_raises_on_invalid_ranking(order, message):
    class InvalidStrategy(Strategy):
        def rank(self, pool):
            return Ranking(np.array(order), np.zeros(60))

    with pytest.raises(StrategyError, match=message):
        select_units(InvalidStrategy(), create_pool("openset"))


@pytest.mark.parametrize("strategy", [OpenAl(), Lfosa(), Detector(), Cover()])
def test_open_set_strategy_selects_only_separable_targets(strategy):
    classes = np.arange(300) % 5
    selected, _ = select_units(
        strategy,
        create_pool("openset", unit_count=300, labelled_count=60, unit_classes=classes, budget=20),
    )
    assert (classes[selected] < 3).all()


@pytest.mark.parametrize("strategy", [RepresentativeAnnotation(), Cover()])
def test_coverage_strategy_selects_every_cluster_without_labels(strategy):
    classes = np.arange(300) % 5
    selected, _ = select_units(
        strategy,
        create_pool("openset", unit_count=300, labelled_count=0, unit_classes=classes, budget=5),
    )
    assert sorted(classes[selected]) == [0, 1, 2, 3, 4]
