"""Tests of the labels and models that a campaign's quality estimate uses."""

import numpy as np
import pytest
from labs import load_campaign

from pathal.campaign import evaluation
from pathal.campaign.selection import draw_random_units
from pathal.campaign.train import build_evaluation_sets, train_campaign
from pathal.campaign.trainer import CampaignTrainer
from pathal.cli.messages import format_train_result


def test_draw_random_units_is_independent_of_strategy_selection():
    names = [f"patch {index}" for index in range(2000)]
    is_candidate = np.arange(2000) >= 1000  # a strategy has selected the first half
    is_sampled, costs = np.zeros(2000, bool), np.ones(2000, int)
    drawn = is_candidate[draw_random_units(names, is_sampled, is_candidate, costs, 200, 100)]
    assert drawn.sum() == 200 and drawn.mean() == pytest.approx(0.5, abs=0.08)


def test_cross_validation_scores_only_random_points_of_held_out_patients(lab, monkeypatch):
    for count in (30, 30):
        lab.answer_points(lab.run_suggest(count, "point", random_share=None))
    training_sets, scored_counts = [], []
    train_model, compute_matrices = (
        CampaignTrainer.train_model,
        evaluation._compute_cluster_matrices,
    )

    def record_training_set(trainer, annotations, **options):
        training_sets.append(annotations)
        return train_model(trainer, annotations, **options)

    def check_clusters_held_out(model, trainer, evaluation_set, clusters):
        assert evaluation_set.has_patient_clusters
        assert not set(evaluation_set.clusters[training_sets[-1].tiles]) & set(clusters)
        matrices = compute_matrices(model, trainer, evaluation_set, clusters)
        scored_counts.append(matrices.sum())
        return matrices

    monkeypatch.setattr(CampaignTrainer, "train_model", record_training_set)
    monkeypatch.setattr(evaluation, "_compute_cluster_matrices", check_clusters_held_out)
    result = train_campaign(lab.directory, {})
    text = format_train_result(result)
    assert sum(scored_counts) == 2 * 36  # for the current model and the first-batch model
    assert "36 points drawn at random" in text and "since the model of 30 points" in text
    assert "same labels, by training labels:\n  30 points" in text
    scores = result.evaluation
    assert scores.quality.mean.value - scores.earlier_mean.value == pytest.approx(scores.gain.value)


def test_evaluation_scores_test_patients_and_excludes_them_from_training(lab):
    manifest = lab.directory / "manifest.csv"
    for slide in ("p01-0", "p02-0"):
        manifest.write_text(manifest.read_text().replace(f"{slide}.png,", f"{slide}.png,test"))
    lab.annotate_patients(["p00", "p01", "p02", "p03"])
    assert set(lab.run_suggest(5, random_share=None).chosen_by) == {"cover"}
    batch = lab.batches[-1]
    assert batch.trained_on == ["p03"] and batch.quality.scored_on.endswith("of 3 test patients")
    assert list(batch.quality.by_class) == ["tumor", "stroma"]


def test_evaluation_keeps_random_sample_if_test_set_is_small(lab):
    lab.answer_points(lab.run_suggest(30, "point", random_share=None))
    lab.write_answers("test.csv", "slide,x,y,class", "p00-0,20,5,tumor", "p00-1,20,60,stroma")
    assert "random share" in set(lab.run_suggest(10, "point", random_share=None).chosen_by)
    assert "30 points drawn at random" in lab.batches[-1].quality.scored_on
    assert "on 2 points of the test patients" in lab.output_text


def test_evaluation_excludes_selected_points_of_patients_moved_to_test(lab):
    random_points = lab.run_suggest(30, "point")
    lab.answer_points(random_points)
    selected_points = lab.run_suggest(30, "point")
    lab.answer_points(selected_points)
    patients = selected_points.patient.value_counts().index[:4]
    manifest = lab.directory / "manifest.csv"
    for patient in patients:
        manifest.write_text(
            manifest.read_text().replace(f"{patient}-0.png,", f"{patient}-0.png,test")
        )
    project = load_campaign(lab)
    test_set = build_evaluation_sets(project, lab.batches)[-1]
    assert len(test_set.annotations) == random_points.patient.isin(patients).sum()
    assert len(test_set.annotations) < len(project.test_annotation)
