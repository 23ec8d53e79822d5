"""Tests of validation, warm starts, the fully supervised baseline and the model cache."""

from dataclasses import replace

import numpy as np
import pytest
from studies import run_small_study

from pathal.benchmark.engine.model_cache import ModelCache
from pathal.common.errors import StudyError


def test_trainer_validates_on_validation_tiles_only(create_context, tmp_path):
    context = create_context()
    seed_context, cache = context.get_seed_context(0), ModelCache(tmp_path)
    for lazy_model in (
        seed_context.create_lazy_model([[0, 1]], cache),
        seed_context.create_fully_supervised_model(context.create_full_query_space(0), cache),
    ):
        assert set(lazy_model.model.loaded_tiles) == set(seed_context.split.held_out["validation"])


@pytest.mark.parametrize(("warm_start", "expected_effort"), [(True, 3), (False, 1)])
def test_lazy_model_continues_from_previous_round_only_with_warm_start(
    create_context, tmp_path, warm_start, expected_effort
):
    seed_context = create_context(training={"warm_start": warm_start}).get_seed_context(0)
    lazy_model = seed_context.create_lazy_model([[0], [1], [2]], ModelCache(tmp_path))
    assert lazy_model.model.total_effort == expected_effort


def test_warm_start_uses_unedited_weights_from_memory(create_context, tmp_path):
    seed_context = create_context(training={"warm_start": True}).get_seed_context(0)
    first_round = seed_context.create_lazy_model([[0]], ModelCache(tmp_path))
    first_round.model.total_effort.data += 10
    first_round.cache.discard()
    assert seed_context.create_lazy_model([[0], [1]], ModelCache(tmp_path)).model.total_effort == 2
    assert not first_round.cache.directory.exists()


def test_lazy_models_share_cache_entry_only_for_equal_selections(create_context, tmp_path):
    seed_context, cache = create_context().get_seed_context(0), ModelCache(tmp_path)
    entry, reordered_entry, other_entry = (
        seed_context.create_lazy_model([units], cache).cache for units in ([0, 1], [1, 0], [0, 2])
    )
    assert entry == reordered_entry != other_entry


@pytest.mark.parametrize(
    ("scores", "expected_effort"),
    [([0.5, 0.4], 1), ([0.5, 0.6, 0.6], 3), ([0.5, 0.6, 0.7], 9), (None, 3)],
)
def test_fit_to_convergence_trains_longer_while_validation_improves(
    create_context, scores, expected_effort
):
    context = create_context()
    validate = scores and (lambda model: scores[[1, 3, 9].index(model.total_effort)])
    trainer = replace(context.get_seed_context(0).trainer, validate=validate)
    labels = context.data.oracle.get_training_labels(np.arange(3))
    assert trainer.fit_to_convergence(labels).total_effort == expected_effort


def test_run_study_raises_on_non_finite_weights(base_settings, tmp_path):
    with pytest.raises(StudyError, match="diverged"):
        run_small_study(tmp_path, "lab", **base_settings, training={"diverges": True})
