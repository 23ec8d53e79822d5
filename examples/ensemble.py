"""pathal run --strategy random,examples/ensemble.py:Ensemble"""

import numpy as np

from pathal.strategies import Ranking, Strategy


class Ensemble(Strategy):
    """The variance of the predictions of models that were trained with different seeds."""

    members: int = 3

    def rank(self, pool):
        models = [pool.evidence.train_model(member_index=i) for i in range(self.members)]
        variance = np.zeros(len(pool.unit_of_tile))
        for batches in zip(*map(pool.evidence.probabilities, models), strict=True):
            tiles, probabilities = zip(*batches, strict=True)
            variance[tiles[0]] = np.var(probabilities, axis=0).mean((1, 2, 3))
        return Ranking.by_score(pool, pool.top_mean(variance, 20))
