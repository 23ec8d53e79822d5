"""Tests of the scores on held-out cohorts and of their ground truth."""

import random
from copy import deepcopy
from dataclasses import replace

import numpy as np
import pytest
import torch
from files import build_test_store, create_textured_image, save_image
from light_learner import LightModel

from pathal.benchmark.engine.random_state import seed_global_generators
from pathal.benchmark.engine.tasks import MaskOracle


def test_evaluator_also_scores_test_cohort_with_merged_classes(create_context):
    seed_context = create_context().get_seed_context(0)
    labels = seed_context.evaluator.ground_truth["test"]
    evaluator = replace(
        seed_context.evaluator,
        ground_truth={"test": labels, "other": labels},
        merges={"other": {"tissue": ["tumor", "stroma"]}},
    )
    rows, _ = evaluator.evaluate_model(seed_context.trainer.fit(labels, 1))  # predicts only tumor
    dice = {row[0]: row[3] for row in rows if row[1:3] == ("all", "dice")}
    _, tumor_count, stroma_count = labels.counts.sum(0)
    expected_dice = tumor_count / (2 * tumor_count + stroma_count)
    assert dice == pytest.approx({"test": expected_dice, "other": 1, "test as other": 1})


def test_evaluator_scores_each_test_patient(create_context):
    context = create_context()
    seed_context, store = context.get_seed_context(100), context.data.store
    labels = seed_context.evaluator.ground_truth["test"]
    model = seed_context.trainer.fit(labels, 1)  # predicts only tumor
    model.batch_size = 3  # so that patients span batches
    _, patient_scores = seed_context.evaluator.evaluate_model(model)
    patients = store.tiles.patient.to_numpy()[labels.tiles]
    assert patient_scores.keys() == {"test"} and patient_scores["test"].keys() == set(patients)
    for patient, scores in patient_scores["test"].items():
        _, tumor_count, stroma_count = labels.counts[patients == patient].sum(0)
        dice = 2 * tumor_count / (2 * tumor_count + stroma_count)
        assert scores == pytest.approx({"tumor": dice, "stroma": 0, "all": dice / 2}, abs=1e-6)
    assert len({scores["all"] for scores in patient_scores["test"].values()}) > 1


def test_mask_oracle_labels_glass_as_background_for_training_only(tmp_path):
    image, mask = create_textured_image(128, 64, 0), np.ones((64, 128), np.uint8)
    image[:, 96:], mask[:, 96:] = 250, 0
    save_image(tmp_path / "a.png", image)
    save_image(tmp_path / "a_mask.png", mask)
    store = build_test_store(tmp_path, "image,annotation\na.png,a_mask.png")
    oracle, tiles = MaskOracle(store, "ignore"), np.arange(2)
    assert oracle.get_ground_truth(tiles).counts.sum(0).tolist() == [0, 96 * 64, 0]
    assert 16 * 64 <= oracle.get_training_labels(tiles).counts[:, 0].sum() <= 32 * 64


class StatefulModel(LightModel):
    """A model with batch norm that advances every global RNG, even in eval mode."""

    def __init__(self, images):
        super().__init__(images, 3)
        self.norm, self.frozen_norm = torch.nn.BatchNorm2d(3), torch.nn.BatchNorm2d(3)

    def forward(self, batch):
        draw_global_numbers()
        return self.head(self.frozen_norm(self.norm(batch)))


def draw_global_numbers():
    return random.random(), np.random.rand(), torch.rand(1).item()  # noqa: NPY002


def test_validate_changes_neither_model_nor_random_state(create_context):
    trainer = create_context().get_seed_context(0).trainer
    seed_global_generators(100)
    model = StatefulModel(trainer.inputs.images)
    expected_score, expected_state = trainer.validate(model.eval()), deepcopy(model.state_dict())
    model.train().frozen_norm.eval()
    seed_global_generators(100)
    expected_numbers = draw_global_numbers()
    seed_global_generators(100)
    assert [trainer.validate(model) for _ in range(3)] == [expected_score] * 3
    torch.testing.assert_close(model.state_dict(), expected_state, rtol=0, atol=0)
    assert (model.training, model.norm.training, model.frozen_norm.training) == (True, True, False)
    assert draw_global_numbers() == expected_numbers
