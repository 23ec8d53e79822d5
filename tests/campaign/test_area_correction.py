"""Tests of the area correction, on logits with known class fractions and in a small campaign."""

import numpy as np
import pytest
from PIL import Image
from scipy.special import softmax
from scipy.stats import binomtest, norm

from pathal.campaign import train
from pathal.campaign.area_correction import (
    FractionEstimate,
    compute_area_errors,
    estimate_fractions,
    fit_logit_offsets,
)
from pathal.cli.messages import format_train_result


def test_fit_logit_offsets_shifts_threshold_to_normal_quantile():
    margins = norm.ppf((np.arange(2000) + 0.5) / 2000, scale=3)
    logits = np.stack([np.zeros(2000), margins], 1)
    offsets = fit_logit_offsets(logits, np.array([0.8, 0.2]), l2=1e-6)
    assert offsets[1] - offsets[0] == pytest.approx(norm.ppf(0.2, scale=3), abs=0.02)


def test_fit_logit_offsets_stays_finite_for_negative_fraction():
    logits = np.random.default_rng(100).normal(size=(500, 3))
    offsets = fit_logit_offsets(logits, np.array([0.6, 0.41, -0.01]), l2=0.01)
    assert np.abs(offsets).max() < 3


def test_compute_area_errors_matches_binomial_interval_without_model():
    fractions = np.array([0.73, 0.25, 0.02])
    estimate = FractionEstimate(fractions, fractions, fractions * (1 - fractions) / 200)
    _, error, rare = compute_area_errors(np.array([0.6, 0.3, 0.1]), estimate, fractions * 200)
    low, high = binomtest(50, 200).proportion_ci()
    assert [error.value, error.low, error.high] == pytest.approx(
        [0.2, 0.3 / high - 1, 0.3 / low - 1]
    )
    assert rare is None


def test_estimate_fractions_is_unbiased_with_valid_coverage_under_selection_bias():
    rng = np.random.default_rng(100)
    true_logits = 3 * rng.normal(size=(4000, 3)) + [2, 0, -1]
    classes = (softmax(true_logits, 1).cumsum(1) < rng.random((4000, 1))).sum(1)
    fractions, logits = np.bincount(classes) / 4000, true_logits / 2 + [0, 0.5, 1]
    selection_weights = np.array([1, 2, 3])[classes] / np.array([1, 2, 3])[classes].sum()
    estimates, hits = [], []
    for _ in range(100):
        points = np.append(rng.choice(4000, 160), rng.choice(4000, 240, p=selection_weights))
        estimate = estimate_fractions(logits[points], classes[points], np.arange(400) < 160, logits)
        errors = compute_area_errors(fractions, estimate, np.bincount(classes[points[:160]]))
        estimates.append(estimate.unbiased)
        hits += [error.low <= 0 <= error.high for error in errors]
    assert np.mean(estimates, 0) == pytest.approx(fractions, abs=0.008)
    assert (np.std(estimates, 0) < 0.9 * np.sqrt(fractions * (1 - fractions) / 160)).all()
    assert 0.93 <= np.mean(hits) < 1


def test_train_campaign_corrects_area_estimates_of_biased_model(lab, monkeypatch):
    lab.answer_points(lab.run_suggest(200, "point"))
    fit_correction, bias = train.fit_area_correction, np.array([0, 0, 6])

    def fit_correction_of_biased_model(model, *arguments):
        model.network.bias.data += model.network.bias.new_tensor(bias)
        return fit_correction(model, *arguments)

    monkeypatch.setattr(train, "fit_area_correction", fit_correction_of_biased_model)
    monkeypatch.setattr(train, "evaluate_project", lambda *_: None)
    result = train.train_campaign(lab.directory, lab.settings)

    pool = np.flatnonzero(result.project.pool_mask)
    logits = np.concatenate([x for _, x in result.model.predict_logits(pool)]).transpose(0, 2, 3, 1)
    slides = result.project.store.tiles.slide.iloc[pool].unique()
    masks = [np.array(Image.open(lab.directory / f"later/{slide}.png")) for slide in slides]
    true_fraction, correction = np.mean(np.hstack(masks) == 2), result.area_correction
    raw_error, error = (
        np.mean((logits + offsets).argmax(3) == 2) / true_fraction - 1
        for offsets in (0, np.array(correction.logit_offsets))
    )
    assert raw_error > 0.5
    assert abs(error) < 0.15
    stated = correction.errors["stroma"]
    assert stated.low < error < stated.high
    assert result.quality["area_errors"]["stroma"] == stated.model_dump()
    assert f"stroma  {stated.value:+.0%}  ({stated.low:+.0%} to" in format_train_result(result)


def test_train_campaign_skips_area_correction_with_few_random_points(lab):
    lab.answer_points(lab.run_suggest(49, "point"))
    result = train.train_campaign(lab.directory, lab.settings)
    assert not result.area_correction.logit_offsets
    assert "area" not in format_train_result(result)
