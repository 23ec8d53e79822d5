"""Tests of the losses and class weights, against worked values."""

import numpy as np
import pytest
import torch

from pathal.benchmark.learners.losses import (
    compute_dice_focal_loss,
    compute_effective_number_weights,
)

LOGITS = torch.tensor([[[0.0, 9.0], [0.0, -9.0]]])
TARGETS = torch.tensor([[[1.0, 0.0], [0.0, 0.0]]])  # the second pixel is ignored


def test_dice_focal_loss_matches_worked_value():
    expected = 0.25 * np.log(2) + (1 - 2 * 0.5 / 1.5)
    assert compute_dice_focal_loss(LOGITS, TARGETS, torch.ones(2)).item() == pytest.approx(expected)


def test_dice_focal_loss_is_zero_with_finite_gradients_if_all_pixels_are_ignored():
    logits = LOGITS.clone().requires_grad_()
    loss = compute_dice_focal_loss(logits, TARGETS * 0, torch.ones(2))
    loss.backward()
    assert loss == 0 and logits.grad.isfinite().all()


def test_effective_number_weights_match_worked_values():
    weights = compute_effective_number_weights(np.array([[9, 1, 0], [9, 0, 0]]))
    assert (weights / weights[0]).tolist() == pytest.approx([1, 1.999, 0])
