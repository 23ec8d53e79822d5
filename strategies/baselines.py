"""Baselines that use neither a model nor features."""

from pathal.strategies.base import Pool, Ranking, Strategy


class Random(Strategy):
    """Selects units uniformly at random."""

    needs_labels = False

    def rank(self, pool: Pool) -> Ranking:
        return Ranking.by_score(pool, pool.rng.random(len(pool.costs)))


class Largest(Strategy):
    """Selects the patients with the most tiles."""

    tasks = ("segmentation",)
    queries = ("patient",)
    needs_labels = False

    def rank(self, pool: Pool) -> Ranking:
        return Ranking.by_score(pool, pool.sizes.astype(float))
