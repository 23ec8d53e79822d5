"""The BADGE strategy (Ash et al., 2020): k-means++ seeding on gradient embeddings."""

import numpy as np
from pydantic import Field

from pathal.common.types import FloatArray, IndexArray
from pathal.strategies.base import Pool, Ranking, Strategy
from pathal.strategies.geometry import compute_min_squared_distances

_PROPOSALS_PER_UPDATE = 256


class Badge(Strategy):
    """Selects by k-means++ seeding on the last layer's gradient embeddings.

    Attributes:
        cost_power: A unit's summed gradient is divided by its cost to this power.
    """

    cost_power: float = Field(1.0, ge=0)

    def rank(self, pool: Pool) -> Ranking:
        tile_gradients = pool.evidence.gradients().reshape(len(pool.unit_of_tile), -1)
        costs = pool.costs[pool.candidates]
        gradients = pool.unit_sum(tile_gradients)[pool.candidates]
        gradients /= costs[:, None] ** self.cost_power
        selected = select_kmeans_plus_plus(gradients, costs, pool.budget, pool.rng)
        return Ranking.of_picks(pool, {pool.candidates[i]: score for i, score in selected.items()})


def select_kmeans_plus_plus(
    points: FloatArray, costs: IndexArray, budget: int, rng: np.random.Generator
) -> dict[int, float]:
    """Select `points` within `budget` by k-means++ seeding, starting at the largest norm.

    Proposals are drawn from stale distances and accepted with probability current / stale. This
    rejection sampling is exact, and updates all distances once for many selections.

    Returns:
        The squared distance to the nearest earlier selection by index, in selection order. For
        the first selection it is the squared norm.
    """
    selected: dict[int, float] = {}
    distances = np.full(len(points), np.inf)
    is_candidate = costs <= budget
    accepted: list[int] = []
    while is_candidate.any():
        distances = np.minimum(distances, compute_min_squared_distances(points, points[accepted]))
        accepted = []
        if selected:
            weights = (distances + 1e-30) * is_candidate
            proposals = rng.choice(len(points), _PROPOSALS_PER_UPDATE, p=weights / weights.sum())
        else:
            proposals = np.argmax(np.where(is_candidate, (points**2).sum(1), -1), keepdims=True)
        for index in map(int, proposals):
            if index in selected or costs[index] > budget:
                continue
            stale_distance = distances[index]
            new_distances = ((points[accepted] - points[index]) ** 2).sum(1)
            distance = min(stale_distance, new_distances.min(initial=np.inf))
            if rng.random() * stale_distance <= distance:
                selected[index] = float(distance if selected else (points[index] ** 2).sum())
                budget -= costs[index]
                accepted.append(index)
        is_candidate[accepted] = False
        is_candidate &= costs <= budget
    return selected
