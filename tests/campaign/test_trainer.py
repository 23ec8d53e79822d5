"""Tests of campaign training: equivalence with a study, warm starts and resumption."""

import pytest
import torch

from pathal.benchmark.engine.context import ExperimentContext
from pathal.benchmark.engine.model_cache import ModelCache
from pathal.benchmark.learners.probe.learner import Probe
from pathal.campaign.train import train_campaign
from pathal.common.cache import get_cache_directory


def annotate_batches(lab, batch_count, **settings):
    """Suggest and annotate `batch_count` batches of two patients; return the IDs per batch."""
    batches = []
    for _ in range(batch_count):
        batches.append(lab.suggest_patients(2, **settings))
        lab.annotate_patients(batches[-1])
    return batches


@pytest.mark.parametrize("warm_start", [False, True])
def test_campaign_and_study_train_same_model_on_same_labels(lab, tmp_path_factory, warm_start):
    first_patients, second_patients = annotate_batches(lab, 2, training={"warm_start": warm_start})
    result = train_campaign(lab.directory, {"runtime": lab.settings["runtime"]})

    lab.annotate_patients([f"p{number:02}" for number in range(14)])
    seed_context = ExperimentContext(result.config).get_seed_context(result.config.first_seed)
    rounds = [first_patients, second_patients] if warm_start else [first_patients + second_patients]
    history = [seed_context.query_space.get_unit_indices(patients) for patients in rounds]
    cache = ModelCache(tmp_path_factory.mktemp("models"))
    study_model = seed_context.create_lazy_model(history, cache).model
    torch.testing.assert_close(result.model.state_dict(), study_model.state_dict(), rtol=0, atol=0)


def test_warm_start_trains_only_new_round(lab, monkeypatch):
    annotate_batches(lab, 3, training={"warm_start": True})
    tile_counts, fit = [], Probe.fit

    def record_fit(learner, model, training):
        tile_counts.append(len(training.labels))
        fit(learner, model, training)

    monkeypatch.setattr(Probe, "fit", record_fit)
    result = train_campaign(lab.directory, {"runtime": lab.settings["runtime"]})
    assert tile_counts == [len(result.labels.drop_unlabelled_tiles())]


def test_train_campaign_resumes_from_checkpoint_and_then_deletes_it(lab, monkeypatch):
    lab.annotate_patients(["p01"])
    checkpoints, cache_directory = [], get_cache_directory("campaigns")

    def fit_until_interrupted(learner, model, training):
        checkpoints.append(training.snapshots.last())
        if len(checkpoints) == 1:
            training.snapshots.save(b"step 1")
            raise KeyboardInterrupt

    monkeypatch.setattr(Probe, "fit", fit_until_interrupted)
    with pytest.raises(KeyboardInterrupt):
        train_campaign(lab.directory, lab.settings)
    cache = train_campaign(lab.directory, lab.settings).project.trainer.cache
    assert checkpoints == [None, b"step 1"]
    assert cache.directory.parent == cache_directory and not list(cache.directory.iterdir())
