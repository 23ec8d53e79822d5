"""Scores a model on the held-out cohorts, from one confusion matrix per patient."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from pathal.benchmark.engine.random_state import preserve_random_state
from pathal.benchmark.engine.tasks import Score, Task
from pathal.benchmark.learners.contract import Model
from pathal.benchmark.learners.labels import Labels
from pathal.common.study_format import MERGED_TEST_PREFIX, PatientScores
from pathal.common.types import FloatArray, UInt8Array

ScoreRow = tuple[str, str, str, float]  # cohort, class, metric, value
ClassGroups = Mapping[str, list[str]]  # merged class -> the model's classes that it comprises


@dataclass(frozen=True)
class Evaluator:
    """Computes the metrics of `task` on the held-out cohorts of one seed."""

    task: Task
    classes: tuple[str, ...]
    ground_truth: Mapping[str, Labels]  # by cohort
    merges: Mapping[str, ClassGroups]  # by cohort
    patient_of_tile: NDArray[np.object_] | None  # None if no patient's scores are recorded

    @property
    def can_validate(self) -> bool:
        """Whether the validation cohort has labelled tiles."""
        return bool(self.ground_truth.get("validation"))

    def compute_validation_score(self, model: Model) -> float:
        """Return the task's primary metric on the validation cohort, or 0 if it is undefined.

        `model` is scored in eval mode. Its modes and the global random state are restored.
        """
        modes = {module: module.training for module in model.modules()}
        with preserve_random_state():
            matrix = compute_confusion_matrix(model.eval(), self.ground_truth["validation"])
        for module, is_training in modes.items():
            module.training = is_training
        scores = {(name, metric): value for name, metric, value in self._compute_scores(matrix, {})}
        return scores.get(("all", self.task.primary_metric), 0.0)

    def evaluate_model(
        self, model: Model, cohorts: Collection[str] | None = None
    ) -> tuple[list[ScoreRow], PatientScores]:
        """Score `model` on `cohorts`, by default on all held-out cohorts.

        For each cohort that merges classes, the test cohort is also scored with that merge, under
        the name `test as COHORT`.

        Returns:
            The cohorts' scores, and the primary metric of each test and external patient.
        """
        patient_matrices = {
            cohort: _compute_patient_matrices(model, labels, self.patient_of_tile)
            for cohort, labels in self.ground_truth.items()
            if cohorts is None or cohort in cohorts
        }
        matrices = {name: np.sum([*group.values()], 0) for name, group in patient_matrices.items()}
        scores = {
            cohort: self._compute_scores(matrix, self.merges.get(cohort, {}))
            for cohort, matrix in matrices.items()
        }
        for cohort, groups in self.merges.items():
            if groups and "test" in matrices:
                scores[MERGED_TEST_PREFIX + cohort] = self._compute_scores(matrices["test"], groups)
        patient_scores = {
            cohort: {name: self._score_patient(group[name], cohort) for name in sorted(group)}
            for cohort, group in patient_matrices.items()
            if cohort != "validation" and self.patient_of_tile is not None
        }
        return [(cohort, *score) for cohort in scores for score in scores[cohort]], patient_scores

    def _score_patient(self, matrix: FloatArray, cohort: str) -> dict[str, float]:
        scores = self._compute_scores(matrix, self.merges.get(cohort, {}))
        primary_metric = self.task.primary_metric
        return {name: round(float(x), 6) for name, metric, x in scores if metric == primary_metric}

    def _compute_scores(self, matrix: FloatArray, groups: ClassGroups) -> list[Score]:
        if not matrix.any():
            return []
        return list(self.task.compute_scores(*merge_classes(matrix, self.classes, groups)))


def compute_confusion_matrix(model: Model, ground_truth: Labels) -> FloatArray:
    """Return the (true, predicted) confusion matrix of `model` on `ground_truth`.

    It counts labelled pixels at the masks' resolution, or patches.
    """
    return _compute_patient_matrices(model, ground_truth, None)[""]


def _compute_patient_matrices(
    model: Model, labels: Labels, patient_of_tile: NDArray[np.object_] | None
) -> dict[str, FloatArray]:
    """Return the confusion matrix of `model` on `labels`, by patient name.

    If `patient_of_tile` is None, the result has one matrix, with the empty string as its key.
    """
    matrices: dict[str, FloatArray] = defaultdict(lambda: np.zeros((labels.class_count,) * 2))
    start = 0
    for tiles, logits in model.predict_logits(labels.tiles):
        predicted = _compute_argmax(logits)
        names = np.full(len(tiles), "") if patient_of_tile is None else patient_of_tile[tiles]
        for name in np.unique(names).tolist():
            indices = np.flatnonzero(names == name)
            matrices[name] += labels.compute_confusion_matrix(start + indices, predicted[indices])
        start += len(tiles)
    return matrices


def merge_classes(
    matrix: FloatArray, classes: Sequence[str], groups: ClassGroups
) -> tuple[FloatArray, list[str]]:
    """Return `matrix` and `classes` with the members of each of `groups` merged into one class."""
    group_names = {member: name for name, members in groups.items() for member in members}
    renamed_classes = [group_names.get(name, name) for name in classes]
    merged_classes = list(dict.fromkeys(renamed_classes))
    membership = np.equal.outer(renamed_classes, merged_classes).astype(float)
    return membership.T @ matrix @ membership, merged_classes


def _compute_argmax(logits: Tensor) -> UInt8Array:
    """Return `logits.argmax(1)` as uint8, computed on their device to minimize the transfer."""
    if not logits.is_cpu:
        return logits.argmax(1).byte().cpu().numpy()
    # On a CPU, comparing whole maps is several times faster than `argmax`.
    values, last_class = logits.numpy(), logits.shape[1] - 1
    is_maximum = values == values.max(1, keepdims=True)
    reversed_classes = np.arange(last_class, -1, -1, dtype=np.uint8)[:, None, None]
    return np.asarray(last_class - (is_maximum * reversed_classes).max(1))
