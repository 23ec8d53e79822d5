"""Tests of metrics and budget schedules, against independent implementations and worked values."""

import numpy as np
import pytest
import torch
from files import build_test_store, write_dataset
from torchmetrics.functional.classification import multiclass_f1_score, multiclass_jaccard_index
from torchmetrics.functional.segmentation import dice_score

from pathal.benchmark.config.schema import BudgetConfig
from pathal.benchmark.engine.evaluation import compute_confusion_matrix, merge_classes
from pathal.benchmark.engine.selection import compute_budget_schedule, select_within_budget
from pathal.benchmark.engine.tasks import MaskOracle, SegmentationTask, compute_yield_scores
from pathal.benchmark.learners.contract import Model
from pathal.benchmark.learners.labels import NO_LABEL


class FixedLogitsModel(Model):
    def __init__(self, logits):
        super().__init__()
        self.logits = logits

    def load(self, tiles):
        return tiles

    def forward(self, batch):
        return self.logits[batch]

    embed = forward


def index_scores(scores):
    return {(class_name, metric): value for class_name, metric, value in scores}


@pytest.mark.parametrize("size", [4, 5, 64, 96])
@pytest.mark.parametrize("unannotated", ["ignore", "background"])
def test_segmentation_scores_match_torchmetrics(tmp_path, size, unannotated):
    store = build_test_store(write_dataset(tmp_path, 3))
    labels = MaskOracle(store, unannotated).get_ground_truth(np.arange(len(store.tiles)))
    logits = torch.randn(len(labels), 3, size, size, generator=torch.Generator().manual_seed(size))
    matrix = compute_confusion_matrix(FixedLogitsModel(logits), labels)
    scores = index_scores(SegmentationTask().compute_scores(matrix, store.classes))

    masks = torch.tensor(np.array([labels.mask(i) for i in range(len(labels))])).long()
    predicted = torch.nn.functional.interpolate(logits, 64, mode="nearest-exact").argmax(1)
    has_label = masks != NO_LABEL
    assert has_label.all() == (unannotated == "background")
    pair = predicted[has_label], masks[has_label]
    mean_dice = dice_score(
        *(classes[None, None] for classes in pair),
        3,
        include_background=False,
        average="macro",
        input_format="index",
    )
    stroma_dice = multiclass_f1_score(*pair, 3, None)[2]
    mean_iou = multiclass_jaccard_index(*pair, 3, None)[1:].mean()
    assert scores["all", "dice"] == pytest.approx(mean_dice.item(), abs=1e-6)
    assert scores["stroma", "dice"] == pytest.approx(stroma_dice.item(), abs=1e-6)
    assert scores["all", "iou"] == pytest.approx(mean_iou.item(), abs=1e-6)


def test_segmentation_scores_skip_absent_classes_and_combine_merged_classes():
    matrix, classes = np.array([[5.0, 0, 0], [0, 6, 2], [0, 0, 0]]), ["background", "a", "b"]
    assert ("all", "dice", 12 / 14) in SegmentationTask().compute_scores(matrix, classes)
    merged = merge_classes(matrix, classes, {"gland": ["a", "b"]})
    assert ("gland", "dice", 1) in SegmentationTask().compute_scores(*merged)


def test_compute_yield_scores_matches_worked_values():
    one_hot = np.eye(3)[[0, 0, 0, 1, 1, 2, 2, 2, 2, 2], :2]
    scores = index_scores(compute_yield_scores(one_hot, [[0, 5], [3, 6]], ["a", "b"]))
    assert scores["all", "precision"] == 0.5
    assert scores["all", "recall"] == 0.4
    assert scores["b", "share"] == 0.5
    assert scores["all", "recall_ceiling"] == 0.6


def test_compute_budget_schedule_matches_worked_values():
    assert compute_budget_schedule(BudgetConfig(), 190) == [10, 30, 50, 70, 90, 110]
    assert compute_budget_schedule(BudgetConfig(), 45) == [10, 30, 45]
    percentages = BudgetConfig(initial="1%", step=["4%", "5%"], rounds=3)
    assert compute_budget_schedule(percentages, 1000) == [10, 50, 100]


def test_select_within_budget_skips_units_that_exceed_the_budget():
    assert select_within_budget(np.array([2, 0, 1]), np.array([5, 3, 6]), 10) == [2, 1]
