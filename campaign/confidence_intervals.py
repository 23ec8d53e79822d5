"""Confidence intervals for scores computed on clustered labels, such as one patient's points.

`matrices` holds one confusion matrix per cluster, with shape (cluster, true class, predicted
class). Each class's score is a function of one proportion, whose variance is estimated by the
leave-one-cluster-out jackknife. Its interval is the Clopper-Pearson interval at the effective
sample size (Korn and Graubard, 1998). The interval of the mean is combined from the per-class
intervals by variance recovery (Zou and Donner, 2008), so its width is positive even with no errors.
"""

from typing import Literal, NamedTuple

import numpy as np
from scipy.special import betaincinv, ndtri, stdtrit

from pathal.campaign.state import Interval
from pathal.common.types import FloatArray, IndexArray

Metric = Literal["Dice", "accuracy"]

_TAIL_PROBABILITY = 0.025


class _Proportions(NamedTuple):
    estimates: FloatArray  # (class,), over all clusters
    replicates: FloatArray  # (cluster, class), with that cluster left out
    trial_counts: FloatArray  # (cluster, class)


def find_tested_classes(matrices: FloatArray, classes: IndexArray) -> IndexArray:
    """Return the `classes` that occur as a true class in `matrices`."""
    return np.intersect1d(classes, np.flatnonzero(matrices.sum((0, 2))))


def compute_score_intervals(
    matrices: FloatArray, metric: Metric, classes: IndexArray, untested_count: int = 0
) -> tuple[Interval, list[Interval]]:
    """Return the 95% confidence intervals of the mean `metric` and of each of `classes`.

    The mean's interval allows any score from 0 to 1 for `untested_count` further classes.
    """
    proportions, replicates, trial_counts = _compute_proportions(matrices, metric, classes)
    covariance = _compute_jackknife_covariance(replicates)
    variances = np.diag(covariance)
    effective_sizes = np.where(
        variances > 1e-12, proportions * (1 - proportions) / variances.clip(1e-12), np.inf
    )
    effective_sizes = np.minimum(effective_sizes, trial_counts.sum(0))
    t_quantiles = _compute_t_quantile((trial_counts > 0).sum(0))
    effective_sizes *= (ndtri(1 - _TAIL_PROBABILITY) / t_quantiles) ** 2
    lows, highs = compute_proportion_bounds(proportions, effective_sizes)
    scores, lows, highs = (_to_score(values, metric) for values in (proportions, lows, highs))

    stds = np.sqrt(variances).clip(1e-9)
    correlation = (covariance / np.outer(stds, stds)).clip(0, 1)
    np.fill_diagonal(correlation, 1)
    mean, class_count = float(scores.mean()), len(classes) + untested_count

    def combine_margins(margins: FloatArray, untested_margin: float) -> float:
        variance = margins @ correlation @ margins + untested_count * untested_margin**2
        return float(np.sqrt(variance) / class_count)

    mean_interval = Interval(
        value=mean,
        low=mean - combine_margins(scores - lows, mean),
        high=mean + combine_margins(highs - scores, 1 - mean),
    )
    bounds = zip(scores, lows, highs, strict=True)
    return mean_interval, [Interval(value=score, low=low, high=high) for score, low, high in bounds]


def compute_proportion_bounds(
    proportions: FloatArray, sample_sizes: FloatArray
) -> tuple[FloatArray, FloatArray]:
    """Return the 95% Clopper-Pearson bounds (lower, upper) of `proportions` at `sample_sizes`."""
    hits, misses = proportions * sample_sizes, (1 - proportions) * sample_sizes
    lows = np.where(hits > 0, betaincinv(hits.clip(1e-9), misses + 1, _TAIL_PROBABILITY), 0)
    highs = np.where(misses > 0, betaincinv(hits + 1, misses.clip(1e-9), 1 - _TAIL_PROBABILITY), 1)
    return lows, highs


def compute_gain_interval(
    before: FloatArray, after: FloatArray, metric: Metric, classes: IndexArray
) -> Interval:
    """Return the 95% interval of the paired change in mean score from `before` to `after`."""
    old, new = (_compute_proportions(matrices, metric, classes) for matrices in (before, after))
    gain = float(np.mean(_to_score(new.estimates, metric) - _to_score(old.estimates, metric)))
    differences = _to_score(new.replicates, metric) - _to_score(old.replicates, metric)
    variance = _compute_jackknife_covariance(differences.mean(1, keepdims=True))[0, 0]
    margin = float(_compute_t_quantile(np.array(len(after))) * np.sqrt(variance))
    return Interval(value=gain, low=gain - margin, high=gain + margin)


def _compute_proportions(matrices: FloatArray, metric: Metric, classes: IndexArray) -> _Proportions:
    """Compute the recall of each of `classes`, or its IoU if `metric` is "Dice"."""
    hits, trials = np.diagonal(matrices, axis1=1, axis2=2), matrices.sum(2)
    if metric == "Dice":
        trials = trials + matrices.sum(1) - hits
    hits, trials = hits[:, classes], trials[:, classes]
    estimates, remaining = hits.sum(0) / trials.sum(0), trials.sum(0) - trials
    replicates = np.where(remaining > 1e-9, (hits.sum(0) - hits) / remaining.clip(1e-9), estimates)
    return _Proportions(estimates, replicates, trials)


def _to_score(proportions: FloatArray, metric: Metric) -> FloatArray:
    return 2 * proportions / (1 + proportions) if metric == "Dice" else proportions


def _compute_jackknife_covariance(replicates: FloatArray) -> FloatArray:
    deviations = replicates - replicates.mean(0)
    return np.asarray(deviations.T @ deviations * (len(replicates) - 1) / len(replicates))


def _compute_t_quantile(cluster_counts: IndexArray) -> FloatArray:
    return np.asarray(stdtrit(np.maximum(cluster_counts - 1, 1), 1 - _TAIL_PROBABILITY))
