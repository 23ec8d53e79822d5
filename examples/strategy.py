"""pathal run --strategy random,examples/strategy.py:Margin"""

import numpy as np

from pathal.strategies import Pool, Ranking, Strategy


class Margin(Strategy):
    """The patients whose tiles have the smallest margin between their two likeliest classes."""

    top_k: int = 20  # a parameter: --set strategy.Margin.top_k=5

    def rank(self, pool: Pool) -> Ranking:
        uncertainty = np.zeros(len(pool.unit_of_tile))
        for tiles, probabilities in pool.evidence.probabilities():
            second, first = np.sort(probabilities, axis=1)[:, -2:].swapaxes(0, 1)
            uncertainty[tiles] = 1 - (first - second).mean((1, 2))
        scores = pool.top_mean(uncertainty, self.top_k)
        return Ranking.by_score(pool, scores, tile_scores=uncertainty)
