"""Uncertainty sampling by entropy, BALD and margin."""

from abc import abstractmethod
from dataclasses import replace
from typing import Any, ClassVar

import numpy as np
from pydantic import Field

from pathal.common.errors import StrategyError
from pathal.common.types import FloatArray
from pathal.strategies.base import Pool, Ranking, Strategy, Uncertainty

_BALD_TOLERANCE = 1e-6  # smaller values are rounding errors


class TopKTileStrategy(Strategy):
    """A strategy that scores each unit by the mean of its `top_k` highest tile scores."""

    search: ClassVar[dict[str, Any]] = {"top_k": (1, 100)}

    top_k: int = Field(20, ge=1)

    @abstractmethod
    def score_tiles(self, pool: Pool) -> FloatArray:
        """Return the score of each tile of `pool`, shape (T,)."""

    def rank(self, pool: Pool) -> Ranking:
        scores = self.score_tiles(pool)
        return Ranking.by_score(pool, pool.top_mean(scores, self.top_k), tile_scores=scores)


class Entropy(TopKTileStrategy):
    """Selects the highest predictive entropy (OpenAL's "uncertainty" baseline)."""

    def score_tiles(self, pool: Pool) -> FloatArray:
        return pool.evidence.uncertainty().entropy


class Certainty(TopKTileStrategy):
    """Selects the lowest predictive entropy."""

    tasks = ("openset",)
    queries = ("patch",)

    def score_tiles(self, pool: Pool) -> FloatArray:
        return -pool.evidence.uncertainty().entropy


class Bald(TopKTileStrategy):
    """Selects the highest mutual information under MC dropout (Gal et al., 2017)."""

    tasks = ("segmentation",)
    queries = ("patient", "tile")  # points are predicted without dropout
    needs_dropout = True

    def score_tiles(self, pool: Pool) -> FloatArray:
        uncertainty = pool.evidence.uncertainty()
        check_nonzero_bald(uncertainty)
        return uncertainty.bald


class Margin(TopKTileStrategy):
    """Selects the smallest margin between the two most probable classes.

    For points, this is PixelPick (Shin et al., 2021).

    Attributes:
        shortlist: The top fraction of the candidate points that is shuffled, because the points
            with the smallest margins resemble each other.
    """

    shortlist: float = Field(0.05, ge=0, le=1)

    def score_tiles(self, pool: Pool) -> FloatArray:
        scores = np.zeros(len(pool.unit_of_tile))
        for tiles, probabilities in pool.evidence.probabilities():
            scores[tiles] = 1 - _compute_margins(probabilities).mean((1, 2))
        return scores

    def rank(self, pool: Pool) -> Ranking:
        ranking = super().rank(pool)
        if pool.query != "point":
            return ranking
        shortlist, remainder = np.split(ranking.order, [round(self.shortlist * len(ranking.order))])
        return replace(ranking, order=np.concatenate([pool.rng.permutation(shortlist), remainder]))


def check_nonzero_bald(uncertainty: Uncertainty) -> None:
    """Raise `StrategyError` if `uncertainty.bald` is zero for every tile."""
    if uncertainty.bald.max() < _BALD_TOLERANCE:
        raise StrategyError(
            "the dropout passes are identical, so BALD is zero for every tile; "
            "the learner's model needs a sample() method whose passes differ"
        )


def _compute_margins(probabilities: FloatArray) -> FloatArray:
    """Return the top-1 minus the top-2 of `probabilities` (N, C, H, W), shape (N, H, W)."""
    top1 = top2 = np.zeros_like(probabilities[:, 0])
    for class_probabilities in probabilities.swapaxes(0, 1):
        top2 = np.maximum(top2, np.minimum(top1, class_probabilities))
        top1 = np.maximum(top1, class_probabilities)
    return top1 - top2
