import numpy as np
import pandas as pd
import pytest
from scipy import stats
from sklearn.isotonic import IsotonicRegression
from synthetic_results import BUDGETS, create_rows

from pathal.reports.comparison import StrategyComparison
from pathal.reports.options import ReportOptions
from pathal.reports.results import StudyResults
from pathal.reports.statistics import (
    apply_holm_correction,
    compute_cost_ratio,
    compute_cost_to_target,
    estimate_mean,
    estimate_required_seeds,
)

INCREASING_CURVE = np.array([0.5, 0.62, 0.69, 0.73, 0.76, 0.78])
SATURATING_CURVE = np.array([0.5, 0.76, 0.78, 0.78, 0.78, 0.78])


def sample_curves(rng, curve, seed_count, strategy_count=2):
    """Add an offset per seed, and independent noise per strategy after the shared first round."""
    noise = rng.normal(0, 0.015, (strategy_count, seed_count, len(curve)))
    noise[..., 0] = 0
    return curve + rng.normal(0, 0.02, (seed_count, 1)) + noise


def test_estimate_mean_matches_scipy_t_test():
    values = np.random.default_rng(100).normal(0.3, 1, 9)
    estimate, expected = estimate_mean(values), stats.ttest_1samp(values, 0)
    assert (estimate.p_value, estimate.mean + estimate.margin) == pytest.approx(
        (expected.pvalue, expected.confidence_interval().high)
    )


def test_holm_correction_matches_worked_example_with_nan():
    adjusted = apply_holm_correction([0.04, np.nan, 0.01, 0.03])
    assert adjusted == pytest.approx([0.06, np.nan, 0.03, 0.06], nan_ok=True)


def test_estimate_required_seeds_matches_textbook_sample_size():
    # An effect of half a standard deviation needs 34 pairs.
    assert estimate_required_seeds(estimate_mean([-0.5, 0.5, 1.5]), 1) == 34


@pytest.mark.parametrize("seed_count", [4, 20])
def test_control_differences_limit_family_wise_error_rate(seed_count):
    rng, names = np.random.default_rng(100 + seed_count), ["random", *"abcdefgh"]
    runs = [create_rows(name, [0] * 3, seed) for name in names for seed in range(seed_count)]
    rows, has_false_positive = pd.DataFrame([row for run in runs for row in run]), []
    for _ in range(100):
        scores = sample_curves(rng, INCREASING_CURVE[:3], seed_count, len(names)).ravel()
        results = StudyResults(None, rows.assign(value=scores))
        differences = StrategyComparison(results, "test", ReportOptions()).control_differences
        has_false_positive.append(any(difference.sign > 0 for difference in differences.values()))
    assert np.mean(has_false_positive) <= 0.05


def test_compute_cost_ratio_matches_worked_examples():
    result = compute_cost_ratio([[0.2, 0.6, 0.7]], [[0.2, 0.4, 0.5]], [10, 30, 50])
    assert (result.cost, result.control_cost, result.ratio.value) == pytest.approx((25, 50, 2))
    # Isotonic regression pools 0.6 and 0.2 to 0.4, which is below the target of 0.5.
    result = compute_cost_ratio([[0.2, 0.6, 0.2, 0.6]], [[0.2, 0.3, 0.4, 0.5]], [10, 20, 30, 40])
    assert result.cost == pytest.approx(35)


def test_cost_ratio_is_one_for_equal_curves_and_inverts_when_swapped():
    first, second = sample_curves(np.random.default_rng(100), SATURATING_CURVE, 6)
    assert compute_cost_ratio(first, first, BUDGETS).ratio.compute_interval() == (1, 1)
    ratio = compute_cost_ratio(first, second, BUDGETS).ratio.value
    swapped_ratio = compute_cost_ratio(second, first, BUDGETS).ratio.value
    assert ratio != 1 and ratio * swapped_ratio == pytest.approx(1)


@pytest.mark.parametrize("seed_count", [4, 20])
@pytest.mark.parametrize("curve", [INCREASING_CURVE, SATURATING_CURVE])
def test_cost_ratio_is_unbiased_under_null_hypothesis(curve, seed_count):
    rng = np.random.default_rng(100 + seed_count)
    ratios = [
        compute_cost_ratio(*sample_curves(rng, curve, seed_count), BUDGETS).ratio
        for _ in range(200)
    ]
    assert stats.ttest_1samp(np.log([ratio.value for ratio in ratios]), 0).pvalue > 0.01
    assert np.mean([ratio.compute_interval()[0] > 1 for ratio in ratios]) <= 0.05


def test_cost_to_target_matches_sklearn_isotonic_regression():
    rng = np.random.default_rng(100)
    for _ in range(20):
        curves = rng.random((3, 6)) / 3 + INCREASING_CURVE
        costs = rng.integers(1, 99, (3, 6)).cumsum(1)
        fitted_curve = IsotonicRegression().fit_transform(np.arange(6), curves.mean(0))
        target = rng.uniform(fitted_curve[0], fitted_curve[-1])
        expected = np.interp(target, fitted_curve, costs.mean(0))
        assert compute_cost_to_target(curves, costs, [target] * 3).value == pytest.approx(expected)


def test_cost_to_target_interval_covers_true_cost():
    rng, costs, is_covered = np.random.default_rng(100), np.tile(BUDGETS, (10, 1)), []
    for _ in range(200):
        curves = sample_curves(rng, INCREASING_CURVE, 10)[0]
        low, high = compute_cost_to_target(curves, costs, [0.71] * 10).compute_interval()
        is_covered.append(low <= 60 <= high)
    assert 0.9 <= np.mean(is_covered) < 1


def test_cost_to_target_is_censored_outside_curve_range():
    below, within, above = (
        compute_cost_to_target([[0.4, 0.6]], [[10, 30]], [target]) for target in (0.3, 0.5, 0.7)
    )
    samples = below, above, above / within, within / above
    assert np.array([(sample.lower[0], sample.upper[0]) for sample in samples]) == pytest.approx(
        np.array([(0, 10), (30, np.inf), (1.5, np.inf), (0, 2 / 3)])
    )
    assert np.isnan((above / above).value) and np.isnan(within.compute_interval()).all()
    assert (above / above).is_unbounded and not any(sample.is_unbounded for sample in samples)
