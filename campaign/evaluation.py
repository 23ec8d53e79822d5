"""Evaluation of a campaign's model on labels that no strategy selected."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pandas as pd

from pathal.benchmark.engine.evaluation import compute_confusion_matrix
from pathal.benchmark.learners.contract import Model
from pathal.campaign.annotations import Annotations
from pathal.campaign.confidence_intervals import (
    Metric,
    compute_gain_interval,
    compute_score_intervals,
    find_tested_classes,
)
from pathal.campaign.coordinates import INVALID_INDEX, CoordinateMapper
from pathal.campaign.state import Batch, Interval, Location, Quality
from pathal.campaign.trainer import CampaignTrainer
from pathal.campaign.units import UNIT_TYPES
from pathal.common.parallel import track_progress
from pathal.common.types import BoolArray, FloatArray, IndexArray
from pathal.datasets.tile_store import TileStore

_MIN_RANDOM_LABEL_COUNT = 8  # points, patches or tiles; a score on fewer is misleading
_MIN_PATIENT_COUNT = 3  # with fewer patients, the clusters are blocks of adjacent tiles
_BLOCK_COUNT = 20
_FOLD_COUNT, _EXCLUSIVE_DEVICE_FOLD_COUNT = 5, 3
POINTS_PER_TILE = 4  # maximum effective sample size of the pixels of one tile's mask
# The earlier model has at most this fraction of the labels; a smaller difference hides real gains.
_MAX_EARLIER_FRACTION = 0.7
# A test set replaces the random sample only if an error-free model gets a narrower interval on it.
_MAX_TEST_INTERVAL_WIDTH = 0.4


@dataclass(frozen=True)
class Evaluation:
    """A model's scores, and its gain in mean score over a model trained on fewer labels."""

    quality: Quality
    gain: Interval | None = None
    gain_since: str = ""  # description of the earlier model's training labels
    earlier_mean: Interval | None = None  # the earlier model's score on the same labels
    test_quality: Quality | None = None  # on a test set too small to replace the random sample


@dataclass(frozen=True)
class EvaluationSet:
    """The labels that a model is scored on, grouped into clusters for the jackknife."""

    annotations: Annotations
    weights: FloatArray  # per tile of the store: the number of tiles that its mask represents
    clusters: IndexArray  # per tile of the store
    has_patient_clusters: bool  # otherwise the clusters are blocks of adjacent tiles
    is_random_sample: bool  # of the training labels; otherwise these are the test patients' labels

    @classmethod
    def from_annotations(
        cls,
        annotations: Annotations,
        weights: FloatArray,
        patients: pd.Series[str],
        is_random_sample: bool,
    ) -> EvaluationSet:
        clusters, tiles = pd.factorize(patients, sort=True)[0], annotations.tiles
        has_patient_clusters = len(np.unique(clusters[tiles])) >= _MIN_PATIENT_COUNT
        if not has_patient_clusters:
            starts = [block[0] for block in np.array_split(tiles, _BLOCK_COUNT) if len(block)]
            clusters = np.searchsorted(starts, np.arange(len(patients)), side="right")
        return cls(annotations, weights, clusters, has_patient_clusters, is_random_sample)

    @property
    def labelled_clusters(self) -> IndexArray:
        return np.unique(self.clusters[self.annotations.tiles])

    @property
    def is_scorable(self) -> bool:
        """Whether the labels span at least two tiles, and a random sample has its minimum size."""
        min_count = _MIN_RANDOM_LABEL_COUNT if self.is_random_sample else 0
        return len(self.annotations.tiles) > 1 and len(self.annotations) >= min_count


def build_test_set(
    test: Annotations, batches: Sequence[Batch], tiles: pd.DataFrame, mapper: CoordinateMapper
) -> EvaluationSet:
    """Return the `test` annotations that no strategy selected while they were in the pool."""
    points = [item for item in _list_selected_locations(batches) if not item.side]
    indices = test.points.to_flat_indices(mapper.tile_size)
    is_unbiased = _find_unbiased_tiles(batches, tiles, mapper)
    test = test.select_items(
        is_unbiased[test.mask_tiles], ~np.isin(indices, mapper.find_point_indices(points))
    )
    return EvaluationSet.from_annotations(test, np.ones(len(tiles)), tiles.patient, False)


def build_random_set(
    training: Annotations, batches: Sequence[Batch], tiles: pd.DataFrame, mapper: CoordinateMapper
) -> EvaluationSet:
    """Return the subset of the `training` annotations that `batches` sampled at random."""
    weights = _compute_patient_weights(batches, tiles, mapper)
    rois = [roi for batch in batches if batch.unit == "tile" for roi in batch.sample]
    tile_indices = mapper.find_tile_indices(rois)
    weights[tile_indices[tile_indices != INVALID_INDEX]] = 1
    points = [p for batch in batches if not UNIT_TYPES[batch.unit].has_rois for p in batch.sample]
    training_indices = training.points.to_flat_indices(mapper.tile_size)
    is_sampled = np.isin(training_indices, mapper.find_point_indices(points))
    sample = training.select_items(weights[training.mask_tiles] > 0, is_sampled)
    return EvaluationSet.from_annotations(sample, weights, tiles.patient, is_random_sample=True)


def _list_selected_locations(batches: Sequence[Batch]) -> list[Location]:
    """Return the points, patches and ROIs of `batches` that were not drawn at random."""
    locations = []
    for batch in batches:
        sample, patients = set(batch.sample), {p.patient for p in batch.sample if not p.slide}
        locations += [p for p in batch.asked if p not in sample and p.patient not in patients]
    return locations


def _find_unbiased_tiles(
    batches: Sequence[Batch], tiles: pd.DataFrame, mapper: CoordinateMapper
) -> BoolArray:
    """Return a mask of the tiles that no strategy selected, or whose patient is fully annotated."""
    rois = [location for location in _list_selected_locations(batches) if location.side]
    is_selected = np.isin(np.arange(len(tiles)), mapper.find_overlapping_tiles(rois))
    return tiles.done.groupby(tiles.patient).transform("all").to_numpy(bool) | ~is_selected


def _compute_patient_weights(
    batches: Sequence[Batch], tiles: pd.DataFrame, mapper: CoordinateMapper
) -> FloatArray:
    """Return inverse-fraction weights for the completed, unbiased tiles of sampled patients."""
    patients = {p.patient for b in batches if UNIT_TYPES[b.unit].is_patient for p in b.sample}
    if not patients:
        return np.zeros(len(tiles))
    is_unbiased = _find_unbiased_tiles(batches, tiles, mapper)
    is_usable = tiles.patient.isin(patients) & tiles.done & is_unbiased
    usable_fraction = is_usable.groupby(tiles.patient).transform("mean")
    return np.array(is_usable / usable_fraction.clip(lower=1e-9), float)


def is_test_set_sufficient(
    test_set: EvaluationSet,
    random_set: EvaluationSet,
    trainer: CampaignTrainer,
    training: Annotations,
) -> bool:
    """Return whether the interval of `test_set` is narrow, and no wider than for `random_set`.

    The intervals assume an error-free model, so the choice cannot favour the higher score.
    """

    def compute_interval_width(evaluation_set: EvaluationSet) -> float:
        if not evaluation_set.is_scorable or not evaluation_set.has_patient_clusters:
            return 1
        counts = _count_cluster_labels(trainer, evaluation_set)
        scores = _compute_scores(counts[:, None] * np.eye(counts.shape[1]), trainer, training)
        return scores.mean.high - scores.mean.low if scores else 1

    width = compute_interval_width(test_set)
    return width < _MAX_TEST_INTERVAL_WIDTH and width <= compute_interval_width(random_set)


def _count_cluster_labels(trainer: CampaignTrainer, evaluation_set: EvaluationSet) -> FloatArray:
    """Return the label counts of `evaluation_set` with shape (cluster, class), in points."""
    annotations, clusters = evaluation_set.annotations, evaluation_set.labelled_clusters
    rows, tiles = np.searchsorted(clusters, evaluation_set.clusters), annotations.mask_tiles
    counts = np.zeros((len(clusters), len(trainer.classes)))
    np.add.at(counts, (rows[annotations.points.tiles], annotations.point_classes), 1)
    if len(tiles):
        weights = evaluation_set.weights[tiles] * POINTS_PER_TILE / trainer.store.tile_size**2
        pixel_counts = trainer.store.counts[tiles, : counts.shape[1]]
        np.add.at(counts, rows[tiles], pixel_counts * weights[:, None])
    return counts


def get_earlier_annotation(
    training: Annotations, batches: Sequence[Batch], tiles: pd.DataFrame, mapper: CoordinateMapper
) -> Annotations | None:
    """Remove the last batches from `training` until at most `_MAX_EARLIER_FRACTION` remains.

    Return None if that leaves no labels, or if removing all `batches` leaves too many.
    """
    earlier = training
    for batch in reversed(batches):
        earlier = earlier.exclude_batch(batch, tiles, mapper)
        if len(earlier) <= _MAX_EARLIER_FRACTION * len(training):
            return earlier or None
    return None


def evaluate_model(
    trainer: CampaignTrainer,
    training: Annotations,
    earlier: Annotations | None,
    evaluation_set: EvaluationSet,
    get_model: Callable[[], Model],
) -> Evaluation | None:
    """Evaluate the model trained on `training`, and compare it with one trained on `earlier`.

    Args:
        trainer: Trains the cross-validation models and the earlier model.
        training: The current training labels.
        earlier: A subset of `training`, or None to skip the comparison.
        evaluation_set: The labels to score on. A random sample is scored by cross-validation.
        get_model: Returns the model trained on `training`. It is called only if needed.

    Returns:
        The evaluation, or None if there are too few labels.
    """
    if not training or not evaluation_set.is_scorable:
        return None

    def compute_matrices(annotations: Annotations, get_model: Callable[[], Model]) -> FloatArray:
        if evaluation_set.is_random_sample:
            return _cross_validate_model(trainer, annotations, evaluation_set)
        clusters = evaluation_set.labelled_clusters
        return _compute_cluster_matrices(get_model(), trainer, evaluation_set, clusters)

    matrices = compute_matrices(training, get_model)
    if not (scores := _compute_scores(matrices, trainer, training)):
        return None
    is_patch_task = trainer.store.task == "openset"
    quality = Quality(
        metric=scores.metric,
        mean=scores.mean,
        by_class=scores.by_class,
        learned_from=training.format_counts(is_patch_task),
        scored_on=_describe_evaluation_set(evaluation_set, trainer.store),
    )
    if not earlier:
        return Evaluation(quality)
    earlier_matrices = compute_matrices(earlier, lambda: trainer.train_model(earlier))
    gain = compute_gain_interval(earlier_matrices, matrices, scores.metric, scores.tested_classes)
    earlier_scores = _compute_scores(earlier_matrices, trainer, training)
    assert earlier_scores  # both models are scored on the same labels
    return Evaluation(quality, gain, earlier.format_counts(is_patch_task), earlier_scores.mean)


class _Scores(NamedTuple):
    metric: Metric
    mean: Interval
    by_class: dict[str, Interval | None]
    tested_classes: IndexArray


def _compute_scores(
    matrices: FloatArray, trainer: CampaignTrainer, training: Annotations
) -> _Scores | None:
    """Return the scores of the confusion `matrices`, or None if no scored class has a label."""
    is_patch_task = trainer.store.task == "openset"
    metric: Metric = "accuracy" if is_patch_task else "Dice"
    classes = np.arange(0 if is_patch_task else 1, len(trainer.classes))  # excludes background
    tested_classes = find_tested_classes(matrices, classes)
    if not len(tested_classes):
        return None
    trained_classes = np.flatnonzero(trainer.build_labels(training).counts.sum(0))
    untested_count = len(np.setdiff1d(np.intersect1d(trained_classes, classes), tested_classes))
    mean, intervals = compute_score_intervals(matrices, metric, tested_classes, untested_count)
    by_index = dict(zip(tested_classes.tolist(), intervals, strict=True))
    by_class = {trainer.classes[index]: by_index.get(index) for index in classes.tolist()}
    return _Scores(metric, mean, by_class, tested_classes)


def _describe_evaluation_set(evaluation_set: EvaluationSet, store: TileStore) -> str:
    """Describe the size and origin of `evaluation_set`, for `Quality.scored_on`."""
    is_patch_task = store.task == "openset"
    labels = evaluation_set.annotations.format_counts(is_patch_task)
    count = len(evaluation_set.labelled_clusters)
    if not evaluation_set.has_patient_clusters:
        source = "drawn at random" if evaluation_set.is_random_sample else "of the test patients"
        return f"{labels} {source}; with so few patients, this holds only for their own slides"
    if not evaluation_set.is_random_sample:
        return f"{labels} of {count} test patients"
    if is_patch_task and store.tiles.patient.is_unique:
        return (
            f"{labels} drawn at random; this holds only for the other patches in this directory, "
            "and not for new patients, as no options.patient_pattern identifies the patients"
        )
    return f"{labels} drawn at random from {count} patients, each by a model that had not seen them"


def get_fold_count(trainer: CampaignTrainer, cluster_count: int) -> int:
    """Return the fold count: 5, or 3 with `needs_exclusive_device`; at most `cluster_count`."""
    is_expensive = trainer.trainer.learner.needs_exclusive_device
    return min(_EXCLUSIVE_DEVICE_FOLD_COUNT if is_expensive else _FOLD_COUNT, cluster_count)


def _cross_validate_model(
    trainer: CampaignTrainer, training: Annotations, evaluation_set: EvaluationSet
) -> FloatArray:
    """Return each cluster's confusion matrix, from a model trained without that cluster."""
    clusters, class_count = evaluation_set.labelled_clusters, len(trainer.classes)
    fold_count = get_fold_count(trainer, len(clusters))
    matrices = np.zeros((len(clusters), class_count, class_count))
    for fold in track_progress(range(fold_count), "Cross-validating", transient=True):
        held_out = clusters[fold::fold_count]
        fold_training = training.select_tiles(~np.isin(evaluation_set.clusters, held_out))
        model = trainer.train_model(fold_training, from_scratch=True)
        fold_matrices = _compute_cluster_matrices(model, trainer, evaluation_set, held_out)
        matrices[fold::fold_count] = fold_matrices
    return matrices


def _compute_cluster_matrices(
    model: Model, trainer: CampaignTrainer, evaluation_set: EvaluationSet, clusters: IndexArray
) -> FloatArray:
    """Return a confusion matrix, in units of points, for each of the sorted `clusters`."""
    tile_clusters = evaluation_set.clusters
    annotations = evaluation_set.annotations.select_tiles(np.isin(tile_clusters, clusters))
    tile_size, class_count = trainer.trainer.inputs.images.size, len(trainer.classes)
    matrices = np.zeros((len(clusters), class_count, class_count))
    if annotations.points:
        predicted = model.predict_points(annotations.points, tile_size)[0].argmax(1).numpy()
        rows = np.searchsorted(clusters, tile_clusters[annotations.points.tiles])
        np.add.at(matrices, (rows, annotations.point_classes, predicted), 1)
    tiles = annotations.mask_tiles
    rows, weights = np.searchsorted(clusters, tile_clusters[tiles]), evaluation_set.weights[tiles]
    for row, weight in sorted(set(zip(rows.tolist(), weights.tolist(), strict=True))):
        labels = trainer.oracle.get_ground_truth(tiles[(rows == row) & (weights == weight)])
        pixel_matrix = compute_confusion_matrix(model, labels)
        matrices[row] += pixel_matrix * weight * POINTS_PER_TILE / tile_size**2
    return matrices
