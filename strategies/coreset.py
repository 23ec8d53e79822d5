"""Core-set selection (Sener and Savarese, 2018)."""

import numpy as np

from pathal.common.types import BoolArray, FloatArray, IndexArray
from pathal.strategies.base import Pool, Ranking, Strategy, normalize_rows
from pathal.strategies.geometry import compute_min_squared_distances

_SHORTLIST_SIZE = 1024


class Coreset(Strategy):
    """Selects by greedy k-center on each unit's L2-normalized mean embedding."""

    def rank(self, pool: Pool) -> Ranking:
        embeddings = normalize_rows(pool.unit_sum(pool.evidence.embeddings()))
        selected = select_k_centers(embeddings, pool.labelled, pool.costs, pool.budget)
        return Ranking.of_picks(pool, selected)


def select_k_centers(
    points: FloatArray, is_center: BoolArray, costs: IndexArray, budget: int
) -> dict[int, float]:
    """Repeatedly select the point farthest from all centers, until `budget` is exhausted.

    Distances never increase, so selecting from a shortlist of the farthest points is exact while
    its maximum exceeds every other distance. All distances are updated once per shortlist.

    Returns:
        The distance to the nearest center (NaN if there is none) by index, in selection order.
    """
    points = points.astype(np.float64)
    distances = compute_min_squared_distances(points, points[is_center])
    distances[is_center | (costs > budget)] = -1  # marks the points that are not candidates
    selected: dict[int, float] = {}
    while len(candidates := np.flatnonzero(distances >= 0)):
        ranked = candidates[np.argsort(-distances[candidates], kind="stable")]
        threshold = distances[ranked[_SHORTLIST_SIZE:]].max(initial=0)
        shortlist = np.sort(ranked[:_SHORTLIST_SIZE])
        vectors, shortlist_distances, new_centers = points[shortlist], distances[shortlist], []
        squared_norms = np.einsum("ij,ij->i", vectors, vectors)
        while (max_distance := shortlist_distances.max()) >= threshold:
            best = shortlist_distances.argmax()
            center = int(shortlist[best])
            new_centers.append(center)
            selected[center] = float(np.sqrt(max_distance)) if max_distance < np.inf else np.nan
            budget -= costs[center]
            center_distances = squared_norms + squared_norms[best] - 2 * (vectors @ vectors[best])
            shortlist_distances = np.minimum(shortlist_distances, center_distances.clip(0))
            shortlist_distances[best] = shortlist_distances[costs[shortlist] > budget] = -1
        distances[new_centers] = distances[costs > budget] = -1
        if (distances >= 0).any():
            new_distances = compute_min_squared_distances(points, points[new_centers])
            distances = np.minimum(distances, new_distances)
    return selected
