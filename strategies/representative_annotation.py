"""The Representative Annotation strategy (Zheng et al., 2019): clustering and coverage."""

import numpy as np
from pydantic import Field
from sklearn.cluster import AgglomerativeClustering

from pathal.common.types import FloatArray, IndexArray
from pathal.strategies.base import Pool, Ranking, Strategy
from pathal.strategies.geometry import (
    FacilityLocation,
    compute_min_squared_distances,
    create_pool_coverage,
    sample_reference_indices,
)


class RepresentativeAnnotation(Strategy):
    """Finds representatives of each cluster, then selects those that best cover the pool.

    Attributes:
        clusters: The number of agglomerative clusters.
        enough: The mean cosine similarity that a cluster must reach to its representatives.
    """

    tasks = ("openset",)
    queries = ("patch",)
    needs_labels = False
    uses_features = True

    clusters: int = Field(3, ge=1)
    enough: float = Field(0.9, gt=0, le=1)

    def rank(self, pool: Pool) -> Ranking:
        features = pool.evidence.features()
        vectors = pool.unit_sum(features)
        cluster_labels = _assign_clusters(vectors[pool.candidates], self.clusters, pool.rng)
        is_representative = np.zeros(len(vectors), bool)
        for label in np.unique(cluster_labels):
            members = pool.candidates[cluster_labels == label]
            indices = _select_representatives(vectors[members], self.enough, pool.rng)
            is_representative[members[indices]] = True

        coverage = create_pool_coverage(
            pool, features, np.ones(len(features)), _apply_cosine_kernel
        )
        representatives = np.flatnonzero(is_representative)
        selected = dict(coverage.select_greedily(representatives, pool.costs, pool.budget))
        if remaining_budget := pool.budget - len(selected):
            other_candidates = np.flatnonzero(~is_representative & ~pool.labelled)
            selected |= coverage.select_greedily(other_candidates, pool.costs, remaining_budget)
        return Ranking.of_picks(pool, selected)


def _assign_clusters(
    vectors: FloatArray, cluster_count: int, rng: np.random.Generator
) -> IndexArray:
    """Cluster a sample of `vectors`, and assign each other vector to the nearest centroid."""
    if len(vectors) <= cluster_count:
        return np.arange(len(vectors))
    sample = sample_reference_indices(np.arange(len(vectors)), rng)
    sample_labels = AgglomerativeClustering(cluster_count).fit_predict(vectors[sample])
    centroids = [
        vectors[sample[sample_labels == label]].mean(0, keepdims=True)
        for label in range(cluster_count)
    ]
    distances = [compute_min_squared_distances(vectors, centroid) for centroid in centroids]
    labels = np.argmin(distances, 0)
    labels[sample] = sample_labels
    return np.asarray(labels)


def _select_representatives(
    vectors: FloatArray, min_similarity: float, rng: np.random.Generator
) -> IndexArray:
    """Greedily select indices of `vectors` until their coverage reaches `min_similarity`.

    The coverage is the mean cosine similarity to the nearest selected vector.
    """
    indices = np.arange(len(vectors))
    reference = vectors[sample_reference_indices(indices, rng)]
    weights = np.ones(len(reference))
    coverage = FacilityLocation(vectors, indices, reference, weights, _apply_cosine_kernel)
    representatives = []
    for index, _ in coverage.select_greedily(indices, np.ones_like(indices), len(vectors)):
        representatives.append(index)
        if coverage.max_similarities.mean() >= min_similarity:
            break
    return np.array(representatives)


def _apply_cosine_kernel(cosines: FloatArray) -> FloatArray:
    return cosines
