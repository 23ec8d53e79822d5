"""Corrects the class areas of a model that is trained on points, and estimates their errors.

Training oversamples rare classes, and strategies select unrepresentative points, so the model's
areas are biased. Cross-validated logits are calibrated on all labelled points, and their mean over
unlabelled pixels estimates each class's fraction with a low variance. Adding the mean residual of
the random sample makes that estimate unbiased (the difference estimator of survey sampling).
"""

from dataclasses import dataclass, field

import numpy as np
from scipy.optimize import minimize
from scipy.special import log_softmax, logsumexp, softmax

from pathal.benchmark.engine.queries.glass import PixelSubset
from pathal.benchmark.learners.contract import Model
from pathal.benchmark.learners.labels import Points
from pathal.campaign.annotations import Annotations
from pathal.campaign.confidence_intervals import compute_proportion_bounds
from pathal.campaign.evaluation import POINTS_PER_TILE, get_fold_count
from pathal.campaign.state import Interval
from pathal.campaign.trainer import CampaignTrainer
from pathal.common.parallel import track_progress
from pathal.common.rng import create_rng
from pathal.common.types import BoolArray, FloatArray, IndexArray

_MIN_RANDOM_POINT_COUNT, _MIN_RANDOM_POINTS_PER_CLASS = 50, 5
_PIXEL_SAMPLE_SIZE = 20_000
# The calibrated mean has the lower variance, and the difference estimator has no bias.
_RESIDUAL_WEIGHT = 0.5
_OFFSET_L2_FOR_ONE_POINT = 4.0
_ARGMAX_TEMPERATURE = 0.1


@dataclass(frozen=True)
class AreaCorrection:
    """A model's logit offsets and area errors; both are empty with too few random points."""

    logit_offsets: tuple[float, ...] = ()  # for each class; empty if the model needs none
    # The corrected model's predicted area / true area - 1; None if a class has too few labels.
    errors: dict[str, Interval | None] = field(default_factory=dict)


@dataclass(frozen=True)
class FractionEstimate:
    """The calibrated and the unbiased estimate of each class's tissue fraction."""

    calibrated: FloatArray
    unbiased: FloatArray
    variances: FloatArray  # of `unbiased`


def fit_area_correction(
    model: Model,
    trainer: CampaignTrainer,
    training: Annotations,
    scorable: Annotations,
    random_sample: Annotations,
    tiles: IndexArray,
) -> AreaCorrection:
    """Fit the logit offsets of `model`, and estimate the area errors that remain.

    Args:
        model: The model trained on `training`.
        trainer: Trains the cross-validation models.
        training: All training labels.
        scorable: The part of `training` whose annotators were offered every class.
        random_sample: The part of `scorable` that was drawn at random.
        tiles: A uniform sample of the tiles that `random_sample` was drawn from.
    """
    store, points = trainer.store, scorable.points
    if len(random_sample.points) < _MIN_RANDOM_POINT_COUNT or len(training.tiles) < 2:
        return AreaCorrection()
    tissue = PixelSubset(store, store.images.extract_tiles(tiles), is_glass=False)
    if not tissue.areas.any():
        return AreaCorrection()
    rng = create_rng(trainer.trainer.seed, "areas")
    pixels = tissue.get_flat_points(np.sort(rng.choice(tissue.areas.sum(), _PIXEL_SAMPLE_SIZE)))
    point_logits, pixel_logits = _cross_validate_logits(trainer, training, [points, pixels], rng)
    random_indices = random_sample.points.to_flat_indices(store.tile_size)
    is_random = np.isin(points.to_flat_indices(store.tile_size), random_indices)
    estimate = estimate_fractions(point_logits, scorable.point_classes, is_random, pixel_logits)

    logits = _predict_point_logits(model, pixels, store.tile_size)
    offsets: FloatArray = np.zeros(len(trainer.classes))
    if len(points) > POINTS_PER_TILE * len(training.mask_tiles):  # masks give unbiased areas
        target = estimate.calibrated + _RESIDUAL_WEIGHT * (estimate.unbiased - estimate.calibrated)
        offsets = fit_logit_offsets(logits, target, _OFFSET_L2_FOR_ONE_POINT / len(points))
    fractions = np.bincount((logits + offsets).argmax(1), minlength=len(offsets)) / len(logits)
    label_counts = np.bincount(random_sample.point_classes, minlength=len(offsets))
    errors = compute_area_errors(fractions, estimate, label_counts)
    return AreaCorrection(
        tuple(offsets.tolist()) if offsets.any() else (),
        dict(zip(trainer.classes[1:], errors[1:], strict=True)),
    )


def _cross_validate_logits(
    trainer: CampaignTrainer,
    training: Annotations,
    point_sets: list[Points],
    rng: np.random.Generator,
) -> list[FloatArray]:
    """Return the logits of each point, from a model trained without the labels of its tile."""
    fold_count = get_fold_count(trainer, len(training.tiles))
    tile_folds = rng.integers(fold_count, size=len(trainer.store.tiles))
    tile_folds[rng.permutation(training.tiles)] = np.arange(len(training.tiles)) % fold_count
    results: list[FloatArray] = [
        np.zeros((len(points), len(trainer.classes))) for points in point_sets
    ]
    for fold in track_progress(range(fold_count), "Calibrating areas", transient=True):
        model = trainer.train_model(training.select_tiles(tile_folds != fold), from_scratch=True)
        for points, logits in zip(point_sets, results, strict=True):
            if (is_held_out := tile_folds[points.tiles] == fold).any():
                held_out, tile_size = points[is_held_out], trainer.store.tile_size
                logits[is_held_out] = _predict_point_logits(model, held_out, tile_size)
    return results


def _predict_point_logits(model: Model, points: Points, tile_size: int) -> FloatArray:
    return model.predict_points(points, tile_size)[0].double().numpy()


def estimate_fractions(
    point_logits: FloatArray, classes: IndexArray, is_random: BoolArray, pixel_logits: FloatArray
) -> FractionEstimate:
    """Estimate the class fractions of a population.

    Args:
        point_logits: The held-out logits of the labelled points, of shape (point, class).
        classes: The label of each point.
        is_random: Whether each point was drawn uniformly from the population.
        pixel_logits: The logits of a large uniform sample, of shape (pixel, class).
    """
    targets = np.eye(point_logits.shape[1])[classes]
    scale, biases = _fit_calibration(point_logits, targets)
    probabilities = softmax(scale * pixel_logits + biases, 1)
    residuals = (targets - softmax(scale * point_logits + biases, 1))[is_random]
    # A small sample can miss the errors of a rare class, which the calibration still expects.
    variances = np.maximum(residuals.var(0, ddof=1), (probabilities * (1 - probabilities)).mean(0))
    calibrated = probabilities.mean(0)
    return FractionEstimate(calibrated, calibrated + residuals.mean(0), variances / len(residuals))


def _fit_calibration(logits: FloatArray, targets: FloatArray) -> tuple[float, FloatArray]:
    """Fit a scale and class biases of `logits`, with standard normal priors about 1 and 0."""
    prior_mean = np.eye(1 + logits.shape[1])[0]

    def compute_loss_and_gradient(parameters: FloatArray) -> tuple[float, FloatArray]:
        log_probabilities = log_softmax(parameters[0] * logits + parameters[1:], 1)
        residuals, deviations = np.exp(log_probabilities) - targets, parameters - prior_mean
        loss = deviations @ deviations / 2 - (log_probabilities * targets).sum()
        return loss, deviations + np.append((residuals * logits).sum(), residuals.sum(0))

    parameters = minimize(compute_loss_and_gradient, prior_mean, method="L-BFGS-B", jac=True).x
    return parameters[0], parameters[1:]


def fit_logit_offsets(logits: FloatArray, fractions: FloatArray, l2: float) -> FloatArray:
    """Fit class offsets that match argmax frequencies of `logits` (pixel, class) to `fractions`.

    The loss is convex, and its gradient is the error of the fractions. The penalty `l2` mostly
    shrinks the offsets of rare classes, whose `fractions` have the largest relative errors.
    """

    def compute_loss_and_gradient(offsets: FloatArray) -> tuple[float, FloatArray]:
        scaled = (logits + offsets) / _ARGMAX_TEMPERATURE
        maxima = _ARGMAX_TEMPERATURE * logsumexp(scaled, 1)
        loss = maxima.mean() - fractions @ offsets + l2 * offsets @ offsets / 2
        return loss, softmax(scaled, 1).mean(0) - fractions + l2 * offsets

    initial = np.zeros(len(fractions))
    return np.asarray(minimize(compute_loss_and_gradient, initial, method="L-BFGS-B", jac=True).x)


def compute_area_errors(
    predicted: FloatArray, estimate: FractionEstimate, label_counts: IndexArray
) -> list[Interval | None]:
    """Return the relative error of each `predicted` fraction, given the random `label_counts`."""
    margin = 1 / label_counts.sum()
    fractions = estimate.unbiased.clip(margin, 1 - margin)
    effective_sizes = fractions * (1 - fractions) / estimate.variances.clip(1e-9)
    lows, highs = compute_proportion_bounds(fractions, effective_sizes)
    errors = predicted / np.array([fractions, highs, lows]).clip(1e-9) - 1
    return [
        Interval(value=value, low=low, high=high) if count >= _MIN_RANDOM_POINTS_PER_CLASS else None
        for (value, low, high), count in zip(errors.T, label_counts, strict=True)
    ]
