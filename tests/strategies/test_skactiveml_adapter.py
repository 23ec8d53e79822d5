"""Tests of the adapter against direct calls of scikit-activeml."""

import numpy as np
import pytest
import skactiveml.pool
from pools import (
    create_pixel_uncertainty,
    create_pool,
    create_small_pool,
    create_unit_vectors,
    select_indices,
)

from pathal.strategies import StrategyError, skactiveml_registry
from pathal.strategies.skactiveml_adapter import PrecomputedClassifier
from pathal.strategies.skactiveml_registry import SUMMARIES, load_strategy_class

pytestmark = pytest.mark.filterwarnings("ignore:The maximum purity")


@pytest.mark.parametrize("name", SUMMARIES)
@pytest.mark.parametrize(
    ("task", "options"),
    [
        ("openset", {"budget": 4}),
        ("segmentation", {"cost_per_tile": True}),
        ("segmentation", {"query": "point", "budget": 4}),
    ],
)
def test_adapter_exhausts_budget_deterministically(name, task, options):
    pool, identical_pool = (
        create_pool(task, unit_count=30, labelled_count=6, **options) for _ in range(2)
    )
    selected = select_indices(load_strategy_class(name)(), pool)  # raises on unspent budget
    assert selected and pool.costs[selected].sum() <= pool.budget
    assert select_indices(load_strategy_class(name)(), identical_pool) == selected


@pytest.mark.parametrize("name", ["TypiClust", "ProbCover", "MaxHerding"])
def test_label_free_adapter_selects_initial_set(name):
    strategy = load_strategy_class(name)()
    assert not strategy.needs_labels
    pool = create_pool("openset", labelled_count=0, uncertainty=None)
    assert len(select_indices(strategy, pool)) == 10


def test_adapter_matches_library_on_context_features():
    pool = create_pool("openset", features=None, embeddings=None)
    classes = np.where(pool.labelled, 0, np.nan)  # non-targets are labelled too
    features = pool.unit_sum(pool.evidence.context())
    expected = skactiveml.pool.CoreSet(random_state=0).query(features, classes, batch_size=10)
    assert select_indices(load_strategy_class("CoreSet")(), pool) == expected.tolist()


def test_adapter_forwards_model_predictions_and_parameters():
    # No linear model of these features could give such predictions.
    uncertainty = create_pixel_uncertainty(
        [1, 0, 0], [0.5, 0.5, 0], [1, 0, 0], [0.55, 0.25, 0.2], [1, 0, 0]
    )
    pool = create_small_pool(
        "openset", 5, [0], context=create_unit_vectors(0, 1, 2, 3, 4), uncertainty=uncertainty
    )
    strategy_class = load_strategy_class("UncertaintySampling")
    assert select_indices(strategy_class(method="margin_sampling"), pool) == [1]
    assert select_indices(strategy_class(method="entropy"), pool) == [3]


@pytest.mark.parametrize("name", ["QueryByCommittee", "GreedyBALD", "BatchBALD"])
def test_committee_adapter_selects_unit_on_which_members_disagree(name):
    pool = create_small_pool("openset", 4, [0], context=create_unit_vectors(0, 1, 2, 3))
    agreed = [[0.4, 0.3, 0.3], [0.9, 0.05, 0.05]]
    members = np.array([[*agreed, [0.9, 0.05, 0.05]], [*agreed, [0.05, 0.9, 0.05]]])
    pool.evidence.probabilities = lambda model: [([1, 2, 3], members[model][..., None, None])]
    assert select_indices(load_strategy_class(name)(members=2), pool) == [3]


def test_precomputed_classifier_uses_linear_surrogate_for_unseen_vectors():
    rng = np.random.default_rng(0)
    features, weights = rng.normal(size=(50, 4)), rng.normal(size=(4, 3))

    def compute_probabilities(vectors):
        odds = np.exp(vectors @ weights)
        return odds / odds.sum(1, keepdims=True)

    dropped = features * [1, 0, 0, 1]
    probabilities = PrecomputedClassifier(features, compute_probabilities(features)).predict_proba(
        dropped
    )
    assert probabilities == pytest.approx(compute_probabilities(dropped), abs=1e-3)


def test_adapter_derives_seed_from_pool_rng():
    pools = [create_pool("openset", rng=np.random.default_rng(seed)) for seed in range(2)]
    first, second = (select_indices(load_strategy_class("Falcun")(), pool) for pool in pools)
    assert first != second


def test_adapter_samples_max_candidates_from_large_pool(monkeypatch):
    sizes = []

    def record_query(self, X, y, batch_size):
        sizes.append(np.isnan(y).sum())
        return np.flatnonzero(np.isnan(y))[:batch_size]

    strategy = load_strategy_class("CoreSet")(max_candidates=25)
    monkeypatch.setattr(skactiveml.pool.CoreSet, "query", record_query)
    assert len(select_indices(strategy, create_pool("openset"))) == 10 and sizes == [25]


def test_adapter_raises_on_invalid_name_parameter_or_missing_extra(monkeypatch):
    with pytest.raises(StrategyError, match=r"choose from TypiClust"):
        load_strategy_class("MonteCarloEER")
    with pytest.raises(StrategyError, match=r"TypiClust failed.*k"):
        select_indices(load_strategy_class("TypiClust")(k=0), create_pool("openset"))
    load_strategy_class.cache_clear()
    monkeypatch.setattr(skactiveml_registry, "find_spec", lambda _: None)
    with pytest.raises(StrategyError, match=r"install .*\[rivals\]"):
        load_strategy_class("Clue")
