"""Losses on logits and one-hot targets of shape (tile, class, ...).

A pixel whose target is zero for every class is ignored.
"""

import numpy as np
import torch
from torch import Tensor

from pathal.common.types import FloatArray


def compute_effective_number_weights(counts: FloatArray, beta: float = 0.999) -> Tensor:
    """Return the class weights (1 - β) / (1 - βⁿ) of Cui et al. (2019), scaled to a mean of 1.

    `counts` has shape (tile, class), and n is the number of tiles that contain the class.
    """
    tile_counts = (counts > 0).sum(0)
    weights = np.where(tile_counts, (1 - beta) / (1 - beta ** tile_counts.clip(1)), 0)
    return torch.tensor(weights / weights[tile_counts > 0].mean(), dtype=torch.float32)


def compute_dice_focal_loss(
    logits: Tensor, targets: Tensor, weights: Tensor, gamma: float = 2
) -> Tensor:
    """Return the soft Dice loss of the classes in `targets`, plus a class-weighted focal loss."""
    axes = [0, *range(2, logits.dim())]
    log_probabilities = logits.float().log_softmax(1)
    probabilities, target_areas = log_probabilities.exp(), targets.sum(axes)
    focal_sums = -(targets * (1 - probabilities) ** gamma * log_probabilities).sum(axes)
    focal_loss = focal_sums @ weights / (target_areas @ weights).clamp(1e-6)
    predicted_areas = (probabilities * targets.sum(1, keepdim=True)).sum(axes)
    intersections = (probabilities * targets).sum(axes)
    dice_losses = 1 - 2 * intersections / (predicted_areas + target_areas).clamp(1e-6)
    is_present = target_areas > 0
    return focal_loss + (dice_losses * is_present).sum() / is_present.sum().clamp(1)


def compute_cross_entropy(logits: Tensor, targets: Tensor, weights: Tensor) -> Tensor:
    """Return the mean cross-entropy, with class `weights` of shape (class,)."""
    axes = [0, *range(2, logits.dim())]
    log_likelihood = (targets * logits.float().log_softmax(1)).sum(axes) @ weights
    return -log_likelihood / (targets.sum(axes) @ weights).clamp(1e-6)
