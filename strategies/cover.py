"""Cover: facility location with tiles weighted by uncertainty and predicted class rarity."""

from typing import Any, ClassVar

import numpy as np
from pydantic import Field

from pathal.common.types import FloatArray
from pathal.strategies.base import Pool, Ranking, Strategy
from pathal.strategies.geometry import create_gaussian_kernel, create_pool_coverage
lazy from pathal.strategies.detector import predict_target_probabilities


class Cover(Strategy):
    """Maximizes the coverage of uncertain tiles of rare classes per cost, greedily.

    Attributes:
        width: The width of the Gaussian kernel. At 0, a tile covers only itself.
        uncertainty: Whether tiles are weighted by their entropy.
        rarity: Whether tiles are weighted by the inverse size of their predicted classes.
        caution: In an open set, a patch's gain is multiplied by P(target) to this power.
    """

    needs_labels = False
    uses_features = True
    search: ClassVar[dict[str, Any]] = {"width": (0.3, 2.0), "caution": (0.0, 10.0)}

    width: float = Field(1.0, ge=0)
    uncertainty: bool = True
    rarity: bool = True
    caution: float = Field(6.0, ge=0)

    def rank(self, pool: Pool) -> Ranking:
        factors = self._compute_factors(pool) if pool.round else {}
        sample_weights = np.prod([np.ones(len(pool.unit_of_tile)), *factors.values()], 0)
        unit_means = {name: pool.unit_sum(factor) / pool.sizes for name, factor in factors.items()}
        details = {"parts": unit_means, "tile_scores": sample_weights if factors else None}
        gain_weights = unit_means.get("target", np.ones(1)) ** self.caution
        if not self.width:
            scores = pool.unit_sum(sample_weights) * gain_weights / pool.costs
            return Ranking.by_score(pool, scores, **details)
        kernel = create_gaussian_kernel(self.width)
        coverage = create_pool_coverage(pool, pool.evidence.context(), sample_weights, kernel)
        selected = coverage.select_greedily(pool.candidates, pool.costs, pool.budget, gain_weights)
        return Ranking.of_picks(pool, dict(selected), **details)

    def _compute_factors(self, pool: Pool) -> dict[str, FloatArray]:
        """Return the enabled factors of the tile weights; uncertainty and rarity have mean 1."""
        factors = _FACTOR_FUNCTIONS[pool.query](pool)
        for name, is_enabled in (("uncertainty", self.uncertainty), ("rarity", self.rarity)):
            if is_enabled:
                unlabelled_mean = factors[name][~pool.labelled_tiles].mean()
                factors[name] = factors[name] / unlabelled_mean.clip(1e-30)
            else:
                del factors[name]
        return factors


def compute_class_rarity(
    class_fractions: FloatArray, target_probabilities: FloatArray, labels: FloatArray
) -> FloatArray:
    """Return each tile's inverse class frequency, averaged over its `class_fractions`."""
    class_fractions = class_fractions / class_fractions.sum(1, keepdims=True).clip(1e-9)
    class_sizes = target_probabilities @ class_fractions + (labels > 0).sum(0) + 1
    return np.asarray(class_fractions @ (1 / class_sizes))


def _compute_tile_factors(pool: Pool) -> dict[str, FloatArray]:
    uncertainty = pool.evidence.uncertainty()
    foreground_fractions, labels = uncertainty.class_share[:, 1:], pool.labels[:, 1:]
    rarity = compute_class_rarity(foreground_fractions, np.ones(len(labels)), labels)
    return {"uncertainty": uncertainty.foreground_entropy, "rarity": rarity}


def _compute_point_factors(pool: Pool) -> dict[str, FloatArray]:
    """Return the uncertainty and rarity factors of the points in `pool`.

    They include the background class, which is learned only from background points.
    """
    uncertainty = pool.evidence.uncertainty()
    class_sizes = uncertainty.class_share.sum(0) + 1
    class_sizes[0] = class_sizes.max()  # background never counts as rare
    rarity = uncertainty.class_share @ (1 / class_sizes)
    return {"uncertainty": uncertainty.entropy**2, "rarity": rarity}


def _compute_patch_factors(pool: Pool) -> dict[str, FloatArray]:
    uncertainty = pool.evidence.uncertainty()
    target_probabilities = predict_target_probabilities(pool)
    rarity = compute_class_rarity(uncertainty.class_share, target_probabilities, pool.labels)
    return {"uncertainty": uncertainty.entropy, "rarity": rarity, "target": target_probabilities}


_FACTOR_FUNCTIONS = {
    "patient": _compute_tile_factors,
    "tile": _compute_tile_factors,
    "point": _compute_point_factors,
    "patch": _compute_patch_factors,
}
