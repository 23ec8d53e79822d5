"""Tests of the confidence intervals for clustered labels."""

import numpy as np
import pytest
from scipy.stats import binomtest
from sklearn.metrics import f1_score

from pathal.campaign.confidence_intervals import (
    compute_gain_interval,
    compute_score_intervals,
    find_tested_classes,
)

FOREGROUND = np.array([1, 2, 3])


def sample_patient_distributions(rng, patient_count, mean_accuracy):
    """Return (patient, true, predicted) probabilities; class mix and accuracy vary by patient."""
    fractions = rng.dirichlet([1, 2, 2, 0.5], patient_count)
    accuracy = rng.beta(6 * mean_accuracy, 6 * (1 - mean_accuracy), (patient_count, 1, 1))
    return fractions[:, :, None] * (accuracy * np.eye(4) + (1 - accuracy) * (1 - np.eye(4)) / 3)


def compute_dice(matrix):
    return (2 * np.diag(matrix) / (matrix.sum(0) + matrix.sum(1)))[FOREGROUND]


@pytest.mark.parametrize("accuracy", [0.6, 0.95])
@pytest.mark.parametrize(
    ("patient_count", "point_count"), [(4, 400), (10, 40), (10, 1000), (60, 200)]
)
def test_score_intervals_cover_true_score_of_clustered_points(accuracy, patient_count, point_count):
    rng = np.random.default_rng(100)
    true_scores = compute_dice(sample_patient_distributions(rng, 20_000, accuracy).sum(0))
    covers_mean, covers_class, widths = [], [], []
    for _ in range(150):
        probabilities = sample_patient_distributions(rng, patient_count, accuracy) / patient_count
        matrices = rng.multinomial(point_count, probabilities.ravel()).reshape(-1, 4, 4)
        classes = find_tested_classes(matrices, FOREGROUND)
        mean, intervals = compute_score_intervals(
            matrices.astype(float), "Dice", classes, 3 - len(classes)
        )
        covers_mean.append(mean.low <= true_scores.mean() <= mean.high)
        for class_id, interval in zip(classes, intervals, strict=True):
            covers_class.append(interval.low <= true_scores[class_id - 1] <= interval.high)
        widths.append(mean.high - mean.low)
    assert np.mean(covers_mean) >= 0.9 and np.mean(covers_class) >= 0.9
    assert patient_count < 60 or np.mean(widths) < 0.25  # the coverage is not due to width alone


def test_score_intervals_match_reference_values_for_independent_labels():
    rng = np.random.default_rng(100)
    true = rng.integers(4, size=2000)
    predicted = np.where(rng.random(2000) < 0.7, true, rng.integers(4, size=2000))
    matrices = np.zeros((2000, 4, 4))
    matrices[np.arange(2000), true, predicted] = 1
    mean, _ = compute_score_intervals(matrices, "Dice", FOREGROUND)
    assert mean.value == pytest.approx(f1_score(true, predicted, labels=[1, 2, 3], average="macro"))
    [recall] = compute_score_intervals(matrices, "accuracy", np.array([1]))[1]
    hit_count, trial_count = int((predicted[true == 1] == 1).sum()), int((true == 1).sum())
    expected = binomtest(hit_count, trial_count).proportion_ci()
    assert (recall.low, recall.high) == pytest.approx(expected, abs=0.001)
    perfect = np.zeros((2000, 4, 4))
    perfect[np.arange(2000), true, true] = 1
    gain = compute_gain_interval(matrices, perfect, "Dice", FOREGROUND)
    assert gain.low < gain.value == pytest.approx(1 - mean.value)
    assert gain.high - gain.low == pytest.approx(mean.high - mean.low, rel=0.2)
