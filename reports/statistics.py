"""Paired tests, areas under learning curves and bootstrap cost estimates, over seeds."""

from dataclasses import dataclass
from functools import cache

import numpy as np
from numpy.typing import ArrayLike
from scipy import optimize, special

from pathal.common.types import FloatArray

SIGNIFICANCE_LEVEL = 0.05
MAX_REQUIRED_SEEDS = 1000
_TARGET_POWER = 0.8
_MIN_BOOTSTRAP_SEEDS = 4  # Fewer seeds have too few distinct resamples for an interval.
_RESAMPLE_COUNT = 2000
_SCORE_TOLERANCE = 1e-9


@dataclass(frozen=True)
class MeanEstimate:
    """A sample mean with its 95% t interval.

    Attributes:
        mean: The sample mean; NaN for an empty sample.
        margin: The half-width of the interval. Like `p_value` and `std`, NaN if `count` < 2.
        p_value: The two-sided p-value of the t test against a mean of 0.
        std: The sample standard deviation.
        count: The sample size.
    """

    mean: float
    margin: float
    p_value: float
    std: float
    count: int

    def get_error(self, errorbar: str) -> float:
        """Return `margin` if `errorbar` is "ci", `std` if it is "sd", and otherwise NaN."""
        return {"ci": self.margin, "sd": self.std}.get(errorbar, np.nan)


@dataclass(frozen=True)
class CensoredSamples:
    """Lower and upper bounds of a cost, or of a cost ratio, in each bootstrap resample.

    The bounds are equal unless the sample is censored, that is, unless the target score is
    reached before the first round or after the last. Index 0 holds the observed sample.
    """

    lower: FloatArray
    upper: FloatArray
    seed_count: int

    def __truediv__(self, other: CensoredSamples) -> CensoredSamples:
        """Return the bounds of the ratio. Both operands must have the same seeds, in order."""
        with np.errstate(divide="ignore", invalid="ignore"):
            lower, upper = self.lower / other.upper, self.upper / other.lower
        lower = np.where(np.isnan(lower), 0, lower)
        return CensoredSamples(lower, np.where(np.isnan(upper), np.inf, upper), self.seed_count)

    @property
    def value(self) -> float:
        """The observed value, or NaN if it is censored."""
        return float(self.lower[0]) if self.lower[0] == self.upper[0] else np.nan

    @property
    def is_unbounded(self) -> bool:
        """Whether the observed value has neither a positive lower nor a finite upper bound."""
        return bool(self.lower[0] == 0 and self.upper[0] == np.inf)

    def compute_interval(self) -> tuple[float, float]:
        """Return the 95% expanded percentile interval, or NaNs for fewer than four seeds."""
        if self.seed_count < _MIN_BOOTSTRAP_SEEDS:
            return np.nan, np.nan
        # The expansion widens the tails for a small sample, as a t interval does.
        degrees_of_freedom = self.seed_count - 1
        t_quantile = special.stdtrit(degrees_of_freedom, SIGNIFICANCE_LEVEL / 2)
        tail = special.ndtr(np.sqrt(self.seed_count / degrees_of_freedom) * t_quantile)
        low = np.quantile(self.lower, tail, method="lower")
        return float(low), float(np.quantile(self.upper, 1 - tail, method="higher"))


@dataclass(frozen=True)
class CostRatio:
    """The costs of a strategy and of the control at the highest score that both reach."""

    score: float
    cost: float
    control_cost: float
    ratio: CensoredSamples  # control_cost / cost


def estimate_mean(values: ArrayLike) -> MeanEstimate:
    """Compute the mean of the non-NaN `values`, with its t interval and t test against 0."""
    sample = np.asarray(values, float)
    sample = sample[~np.isnan(sample)]
    count = len(sample)
    if count < 2:
        return MeanEstimate(sample[0] if count else np.nan, np.nan, np.nan, np.nan, count)
    mean, std = sample.mean(), sample.std(ddof=1)
    standard_error = std / np.sqrt(count)
    t_statistic = abs(mean) / max(standard_error, 1e-12)
    p_value = 2 * special.stdtr(count - 1, -t_statistic) if abs(mean) > 1e-12 else 1.0
    margin = special.stdtrit(count - 1, 1 - SIGNIFICANCE_LEVEL / 2) * standard_error
    return MeanEstimate(mean, margin, p_value, std, count)


def compute_aulc(curves: ArrayLike, budgets: ArrayLike) -> FloatArray:
    """Compute the area under each learning curve (AULC), divided by the range of `budgets`.

    Args:
        curves: Scores of shape (..., rounds).
        budgets: The budget of each round, of shape (rounds,).

    Returns:
        The normalized trapezoidal areas, of shape (...). With one round, the scores.
    """
    y, x = np.asarray(curves, float), np.asarray(budgets, float)
    return np.asarray(np.trapezoid(y, x) / np.ptp(x) if len(x) > 1 else y[..., 0])


def apply_holm_correction(p_values: ArrayLike) -> FloatArray:
    """Return the Holm-adjusted `p_values`. A NaN stays NaN and does not count as a test."""
    p_values = np.asarray(p_values, float)
    order = np.argsort(p_values)[: (~np.isnan(p_values)).sum()]
    adjusted = np.full_like(p_values, np.nan)
    adjusted[order] = np.maximum.accumulate(p_values[order] * np.arange(len(order), 0, -1))
    return adjusted.clip(max=1)


def estimate_required_seeds(difference: MeanEstimate, test_count: int) -> int | None:
    """Estimate the seed count for 80% power, assuming that the observed effect is the true one.

    Args:
        difference: The observed paired difference.
        test_count: The size of the test family, which sets the strictest Holm level.

    Returns:
        The seed count, or None if it exceeds `MAX_REQUIRED_SEEDS` or the variance is zero.
    """
    if not difference.std > 0:
        return None
    counts = np.arange(difference.count + 1, MAX_REQUIRED_SEEDS + 1)
    critical_values = special.stdtrit(counts - 1, 1 - SIGNIFICANCE_LEVEL / 2 / test_count)
    noncentrality = abs(difference.mean) / difference.std * np.sqrt(counts)
    has_power = ~(special.nctdtr(counts - 1, noncentrality, critical_values) > 1 - _TARGET_POWER)
    return int(counts[has_power.argmax()]) if has_power.any() else None


def compute_cost_to_target(
    curves: ArrayLike, costs: ArrayLike, target_scores: ArrayLike
) -> CensoredSamples:
    """Bootstrap the cost at which the mean learning curve reaches the mean target score.

    Args:
        curves: Scores of shape (seeds, rounds).
        costs: Cumulative costs of shape (seeds, rounds).
        target_scores: The target of each seed, of shape (seeds,).

    Returns:
        The cost in each resample, censored where the target is outside the curve's range.
    """
    fitted_curves = fit_isotonic(_resample_means(curves))
    targets = _resample_means(target_scores)
    cost = _interpolate_cost(fitted_curves, _resample_means(costs), targets)
    lower = np.where(fitted_curves[:, 0] > targets + _SCORE_TOLERANCE, 0, cost)
    upper = np.where(fitted_curves[:, -1] < targets - _SCORE_TOLERANCE, np.inf, cost)
    return CensoredSamples(lower, upper, len(np.asarray(curves)))


def compute_cost_ratio(
    curves: ArrayLike, control_curves: ArrayLike, budgets: ArrayLike
) -> CostRatio:
    """Bootstrap the ratio of the control's cost to the strategy's at their highest shared score.

    The estimator is symmetric: swapping the curves inverts the ratio, so noise favours neither.

    Args:
        curves: The strategy's scores, of shape (seeds, rounds).
        control_curves: The control's scores on the same seeds, of shape (seeds, rounds).
        budgets: The budget of each round, of shape (rounds,).

    Returns:
        The observed score and costs, and the ratio in each resample.
    """
    fitted_curves = fit_isotonic(_resample_means(curves))
    fitted_control = fit_isotonic(_resample_means(control_curves))
    score = np.minimum(fitted_curves[:, -1], fitted_control[:, -1])
    costs = np.broadcast_to(np.asarray(budgets, float), fitted_curves.shape)
    cost = _interpolate_cost(fitted_curves, costs, score)
    control_cost = _interpolate_cost(fitted_control, costs, score)
    ratio = control_cost / cost
    samples = CensoredSamples(ratio, ratio, len(np.asarray(curves)))
    return CostRatio(score[0], cost[0], control_cost[0], samples)


def _resample_means(values_by_seed: ArrayLike) -> FloatArray:
    """Return the mean of `values_by_seed` in each bootstrap resample.

    Inputs of equal length use the same resamples, so their results are paired.
    """
    values = np.asarray(values_by_seed, float)
    return np.asarray(_sample_bootstrap_weights(len(values)) @ values)


@cache
def _sample_bootstrap_weights(seed_count: int) -> FloatArray:
    probabilities = np.full(seed_count, 1 / seed_count)
    counts = np.random.default_rng(0).multinomial(seed_count, probabilities, _RESAMPLE_COUNT)
    counts[0] = 1  # The first resample is the observed sample.
    return counts / seed_count


def fit_isotonic(curves: FloatArray) -> FloatArray:
    """Fit a non-decreasing curve to each row of `curves` by isotonic regression.

    This limits the effect of a single outlier round on the cost to reach a target score.
    """
    # With each row offset above the previous one, one regression fits all rows independently.
    offsets = np.arange(len(curves))[:, None] * (np.ptp(curves) + 1)
    fitted_values = optimize.isotonic_regression((curves + offsets).ravel()).x
    return np.asarray(fitted_values.reshape(curves.shape) - offsets)


def _interpolate_cost(curves: FloatArray, costs: FloatArray, scores: FloatArray) -> FloatArray:
    """Linearly interpolate `costs` at `scores` along each non-decreasing row of `curves`.

    A score outside a row's range gives that row's first or last cost.
    """
    rows = np.arange(len(curves))
    right = (curves < scores[:, None] - _SCORE_TOLERANCE).sum(1)
    left, right = (right - 1).clip(0), right.clip(max=curves.shape[1] - 1)
    score_step = (curves[rows, right] - curves[rows, left]).clip(_SCORE_TOLERANCE)
    fraction = ((scores - curves[rows, left]) / score_step).clip(0, 1)
    return np.asarray(costs[rows, left] + fraction * (costs[rows, right] - costs[rows, left]))
