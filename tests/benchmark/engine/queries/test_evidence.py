"""Tests of the `Evidence` methods that run a strategy's custom functions and models."""

import numpy as np
import pytest
import torch
from light_learner import Light
from light_study import LIGHT_SETTINGS
from scipy.special import entr

from pathal.benchmark.engine.model_cache import ModelCache
from pathal.benchmark.engine.training import Trainer
from pathal.strategies import StrategyError


@pytest.fixture
def create_evidence(create_context, tmp_path):
    def create_for_query(query):
        context = create_context(**LIGHT_SETTINGS, budget={"query": query, "candidates": 50})
        seed_context = context.get_seed_context(100)
        space, rng = seed_context.query_space, np.random.default_rng(100)
        labelled_units = space.create_view([], 6, rng).units[:6].tolist()
        view = space.create_view(labelled_units, 4, rng)
        lazy_model = seed_context.create_lazy_model([labelled_units], ModelCache(tmp_path))
        return view.create_evidence(lazy_model, 4, 4), view.is_labelled[view.unit_of_row]

    return create_for_query


@pytest.mark.parametrize("query", ["tile", "point"])
def test_map_batches_returns_rows_in_pool_order(create_evidence, query):
    evidence, is_labelled = create_evidence(query)

    def predict_batch(model, batch):
        assert not model.training and not torch.is_grad_enabled()
        return model(batch).softmax(1)

    member = evidence.train_model(member_index=1)
    for model in (None, member.train()):
        values = evidence.map_batches(predict_batch, model)
        assert len(values) == len(is_labelled) and not values[is_labelled].any()
        for rows, probabilities in evidence.probabilities(model):
            assert values[rows].ravel() == pytest.approx(probabilities.ravel(), abs=1e-6)
    assert not np.allclose(values, evidence.map_batches(predict_batch))
    with pytest.raises(StrategyError, match="one row for each"):
        evidence.map_batches(lambda model, batch: model(batch).mean())


def test_evidence_batches_do_not_leak_file_order(create_evidence):
    """Check that batches use the shuffled pool order, because file order can leak the class."""
    evidence, is_labelled = create_evidence("tile")
    rows = np.concatenate([rows for rows, _ in evidence.probabilities()])
    assert rows.tolist() == np.flatnonzero(~is_labelled).tolist()


def test_map_batches_requires_maps_for_points(create_evidence):
    with pytest.raises(StrategyError, match="square maps"):
        create_evidence("point")[0].map_batches(lambda model, batch: model.embed(batch))


def test_sample_probabilities_reproduces_bald(create_evidence):
    evidence, is_labelled = create_evidence("tile")
    bald = np.zeros(len(is_labelled))
    for rows, samples in evidence.sample_probabilities():
        assert samples.shape[1:] == (4, 3, 8, 8)
        bald[rows] = (entr(samples.mean(1)) - entr(samples).mean(1)).sum(1).mean((1, 2))
    assert bald.max() > 1e-3 and bald == pytest.approx(evidence.uncertainty().bald, abs=1e-5)
    [(rows, samples)] = create_evidence("point")[0].sample_probabilities()
    assert samples.shape == (len(rows), 4, 3, 1, 1)


def test_train_model_is_seeded_and_cached_by_learner_and_member(create_evidence, monkeypatch):
    evidence, _ = create_evidence("tile")
    arguments = [(None, 0), (None, 1), (None, 2), (Light(steps=3), 1), (Light(steps=4), 1)]

    def train_member_models(evidence):
        torch.manual_seed(100)
        weights = [evidence.train_model(*values).head.weight.sum().item() for values in arguments]
        return weights, torch.rand(1).item()

    expected = train_member_models(evidence)
    assert len(set(expected[0])) == len(arguments)
    with monkeypatch.context() as patch:
        patch.setattr(Trainer, "fit", lambda *_, **__: pytest.fail("trained again"))
        assert train_member_models(create_evidence("tile")[0]) == expected
    evidence._lazy_model.cache.discard()
    assert train_member_models(create_evidence("tile")[0]) == expected


def test_train_model_rejects_invalid_arguments(create_evidence):
    class LocalLearner(Light):
        pass

    evidence, _ = create_evidence("tile")
    for arguments, message in [
        ({"learner": Light}, "an instance of Learner"),
        ({"learner": LocalLearner()}, "top level"),
        ({"non_target_class": True}, "open set"),
    ]:
        with pytest.raises(StrategyError, match=message):
            evidence.train_model(**arguments)
