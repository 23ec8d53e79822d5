"""Nearest-neighbor distances and greedy facility location on feature vectors."""

import math
from collections.abc import Callable, Iterator

import numpy as np

from pathal.common.types import FloatArray, IndexArray
from pathal.strategies.base import Pool

Kernel = Callable[[FloatArray], FloatArray]  # maps cosines to similarities, possibly in place

_MAX_REFERENCE_COUNT = 10_000
_MAX_CACHED_SIMILARITIES = 1 << 25
_GAINS_PER_UPDATE = 32
_SIMILARITY_BLOCK_SIZE = 512
_DISTANCE_BLOCK_SIZE = 1024


class FacilityLocation:
    """The coverage objective F(S) = Σ_x weight(x) · max_{s ∈ S} similarity(s, x).

    S contains the tiles of the units added so far, and x ranges over the reference vectors.

    Args:
        vectors: The L2-normalized features of the tiles, shape (T, D).
        unit_of_tile: The unit index of each tile, shape (T,).
        reference: The L2-normalized vectors to cover, shape (R, D).
        weights: The weight of each reference vector, shape (R,).
        kernel: The similarity as a function of the cosine.

    Attributes:
        max_similarities: The similarity of each reference vector to its nearest tile in S.
    """

    def __init__(
        self,
        vectors: FloatArray,
        unit_of_tile: IndexArray,
        reference: FloatArray,
        weights: FloatArray,
        kernel: Kernel,
    ) -> None:
        self._vectors, self._reference, self._kernel = vectors, reference, kernel
        self._weights = weights.astype(np.float32)
        self._unit_sizes = np.bincount(unit_of_tile)
        self._unit_ends = self._unit_sizes.cumsum()
        self._sorted_tiles = np.argsort(unit_of_tile, kind="stable")
        self.max_similarities = np.zeros(len(reference), np.float32)
        self._cached_similarities: FloatArray | None = None
        if len(self._unit_sizes) * len(reference) <= _MAX_CACHED_SIMILARITIES:
            blocks = self._iterate_similarities(np.arange(len(self._unit_sizes)))
            self._cached_similarities = np.vstack(list(blocks))

    def add_units(self, units: IndexArray) -> None:
        """Add the tiles of `units` to S."""
        for similarities in self._iterate_similarities(units):
            np.maximum(self.max_similarities, similarities.max(0), out=self.max_similarities)

    def select_greedily(
        self,
        candidates: IndexArray,
        costs: IndexArray,
        budget: int,
        gain_weights: FloatArray | float = 1.0,
    ) -> Iterator[tuple[int, float]]:
        """Add and yield (unit, gain · gain weight / cost), best first, until `budget` is exhausted.

        This is the lazy greedy algorithm: F is submodular, so a stale gain is an upper bound, and
        only the highest bounds are recomputed. `costs` and `gain_weights` are indexed by unit.
        """
        scales, costs = (gain_weights / costs)[candidates], costs[candidates]
        bounds = np.where(costs <= budget, self._compute_gains(candidates) * scales, -1)
        is_current = np.ones(len(candidates), bool)
        while len(bounds) and bounds[best := bounds.argmax()] >= 0:
            if is_current[best]:
                self.add_units(candidates[best : best + 1])
                yield int(candidates[best]), float(bounds[best])
                budget -= costs[best]
                bounds[best] = bounds[costs > budget] = -1
                is_current = bounds <= 0
            else:
                stale = np.flatnonzero(~is_current)
                update_count = min(_GAINS_PER_UPDATE, len(stale))
                top = stale[np.argpartition(-bounds[stale], update_count - 1)[:update_count]]
                bounds[top] = self._compute_gains(candidates[top]) * scales[top]
                is_current[top] = True

    def _compute_gains(self, units: IndexArray) -> FloatArray:
        gains = (
            np.maximum(similarities - self.max_similarities, 0) @ self._weights
            for similarities in self._iterate_similarities(units)
        )
        return np.concatenate([np.zeros(0), *gains])

    def _iterate_similarities(self, units: IndexArray) -> Iterator[FloatArray]:
        """Yield blocks (units, R) of the maximum similarity over each unit's tiles."""
        for start in range(0, len(units), _SIMILARITY_BLOCK_SIZE):
            block = units[start : start + _SIMILARITY_BLOCK_SIZE]
            if self._cached_similarities is not None:
                yield self._cached_similarities[block]
            elif len(self._sorted_tiles) == len(self._unit_sizes):
                yield self._kernel(self._vectors[self._sorted_tiles[block]] @ self._reference.T)
            else:
                yield self._kernel(np.stack([self._compute_max_cosines(unit) for unit in block]))

    def _compute_max_cosines(self, unit: int) -> FloatArray:
        end = self._unit_ends[unit]
        tiles = self._sorted_tiles[end - self._unit_sizes[unit] : end]
        blocks = np.array_split(tiles, math.ceil(len(tiles) / _SIMILARITY_BLOCK_SIZE))
        maxima = [(self._vectors[block] @ self._reference.T).max(0) for block in blocks]
        return np.asarray(np.max(maxima, 0))


def create_pool_coverage(
    pool: Pool, vectors: FloatArray, weights: FloatArray, kernel: Kernel
) -> FacilityLocation:
    """Create the coverage objective of the unlabelled tiles, with the labelled units added."""
    indices = sample_reference_indices(np.flatnonzero(~pool.labelled_tiles), pool.rng)
    reference = vectors[indices]
    coverage = FacilityLocation(vectors, pool.unit_of_tile, reference, weights[indices], kernel)
    coverage.add_units(np.flatnonzero(pool.labelled))
    return coverage


def create_gaussian_kernel(width: float) -> Kernel:
    """Create the kernel exp(-|a - b|² / `width`²) for unit vectors a and b."""

    def apply_kernel(cosines: FloatArray) -> FloatArray:
        cosines -= 1
        cosines *= 2 / width**2
        return np.exp(cosines.clip(-30, 0, out=cosines), out=cosines)

    return apply_kernel


def sample_reference_indices(indices: IndexArray, rng: np.random.Generator) -> IndexArray:
    """Return `indices`, or a sorted sample of `_MAX_REFERENCE_COUNT` if there are more."""
    if len(indices) <= _MAX_REFERENCE_COUNT:
        return indices
    return np.sort(rng.choice(indices, _MAX_REFERENCE_COUNT, replace=False))


def compute_min_squared_distances(points: FloatArray, centers: FloatArray) -> FloatArray:
    """Return each point's squared distance to the nearest of `centers`, or inf if there is none.

    The computation is blockwise, so the full distance matrix is never allocated.
    """
    minima = np.full(len(points), np.inf, points.dtype)  # of |center|² - 2 center · point
    for center_start in range(0, len(centers), _DISTANCE_BLOCK_SIZE):
        block = centers[center_start : center_start + _DISTANCE_BLOCK_SIZE]
        squared_norms, scaled_block = np.einsum("ij,ij->i", block, block)[:, None], -2 * block
        for point_start in range(0, len(points), _DISTANCE_BLOCK_SIZE):
            rows = slice(point_start, point_start + _DISTANCE_BLOCK_SIZE)
            partial_distances = scaled_block @ points[rows].T
            partial_distances += squared_norms
            np.minimum(minima[rows], partial_distances.min(0), out=minima[rows])
    return np.asarray((minima + np.einsum("ij,ij->i", points, points)).clip(0))
