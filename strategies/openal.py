"""OpenAL (Qu et al., 2023).

Feature-based target sample selection (FTSS) shortlists candidates, and model-based informative
sample selection (MISS) ranks the shortlist by entropy.
"""

from collections.abc import Sequence
from typing import Any, ClassVar, Literal

import numpy as np
from pydantic import Field
from sklearn.cluster import KMeans
from sklearn.covariance import empirical_covariance, ledoit_wolf
from threadpoolctl import threadpool_limits

from pathal.common.types import FloatArray
from pathal.strategies.base import Pool, Ranking, Strategy

CovarianceEstimator = Literal["ledoit-wolf", "pseudo-inverse"]
_BLOCK_SIZE = 2048
_MIN_POINTS_PER_CLUSTER = 5  # on average


class OpenAl(Strategy):
    """Shortlists patches near the targets and far from the non-targets, then selects by entropy.

    Attributes:
        clusters: W, the maximum number of k-means clusters of the labelled non-targets.
        candidates: The size of the shortlist, as a multiple of the budget.
        covariance: The covariance estimator of the Mahalanobis distances.
        target_term: Whether FTSS uses s_t, the distance to the nearest target class.
        non_target_term: Whether FTSS uses s_w, the distance to the nearest non-target cluster.
    """

    tasks = ("openset",)
    queries = ("patch",)
    uses_features = True
    search: ClassVar[dict[str, Any]] = {"candidates": (1.0, 5.0), "clusters": (1, 20)}

    clusters: int = Field(9, ge=1)
    candidates: float = Field(2.0, ge=1)
    covariance: CovarianceEstimator = "ledoit-wolf"
    target_term: bool = True
    non_target_term: bool = True

    def rank(self, pool: Pool) -> Ranking:
        features, labels = pool.unit_sum(pool.evidence.features()), pool.unit_sum(pool.labels)
        candidate_features = features[pool.candidates]
        variance = float(candidate_features[:_BLOCK_SIZE].var(0).mean())

        def compute_distance_term(groups: Sequence[FloatArray]) -> FloatArray:
            """Return Nom(min D), the min-max scaled distance to the nearest of `groups`, or 0."""
            distances = [
                compute_squared_mahalanobis(candidate_features, members, self.covariance, variance)
                for members in groups
                if len(members)
            ]
            term = np.zeros(len(features))
            if distances:
                nearest = np.min(distances, 0)
                term[pool.candidates] = (nearest - nearest.min()) / (np.ptp(nearest) or 1)
            return term

        target_groups = [features[column > 0] for column in labels.T] if self.target_term else []
        non_targets = features[pool.labelled & ~labels.any(1)]
        clusters = self._cluster_points(non_targets, pool.rng) if self.non_target_term else []
        s_t, s_w = compute_distance_term(target_groups), compute_distance_term(clusters)
        # FTSS shortlists the lowest s = s_t - s_w. Without either term, MISS ranks the whole pool.
        multiple = self.candidates if s_t.any() or s_w.any() else len(features)
        return rank_shortlist_by_entropy(pool, s_w - s_t, multiple, s_t=s_t, s_w=s_w)

    def _cluster_points(self, points: FloatArray, rng: np.random.Generator) -> list[FloatArray]:
        cluster_count = min(self.clusters, len(points) // _MIN_POINTS_PER_CLUSTER)
        if cluster_count < 2:
            return [points]
        with threadpool_limits(1, "openmp"):  # multithreaded k-means is nondeterministic
            labels = KMeans(cluster_count, random_state=rng.integers(2**31)).fit_predict(points)
        return [points[labels == label] for label in range(cluster_count)]


def compute_squared_mahalanobis(
    points: FloatArray,
    members: FloatArray,
    estimator: CovarianceEstimator,
    fallback_variance: float,
) -> FloatArray:
    """Return the squared Mahalanobis distance from each of `points` to the Gaussian of `members`.

    With fewer than three distinct `members`, the covariance is isotropic with `fallback_variance`.
    """
    members = members.astype(np.float64)
    if len(np.unique(members @ np.arange(members.shape[1]))) < 3:
        covariance = np.eye(members.shape[1]) * max(fallback_variance, 1e-12)
    elif estimator == "ledoit-wolf":
        covariance = ledoit_wolf(members)[0]
    else:
        covariance = empirical_covariance(members)
    eigenvalues, eigenvectors = np.linalg.eigh(covariance)
    is_nonzero = eigenvalues > eigenvalues.max() * 1e-10
    whitening = (eigenvectors[:, is_nonzero] / np.sqrt(eigenvalues[is_nonzero])).astype(
        points.dtype
    )
    mean = members.mean(0).astype(points.dtype)
    blocks = (
        (points[start : start + _BLOCK_SIZE] - mean) @ whitening
        for start in range(0, len(points), _BLOCK_SIZE)
    )
    return np.concatenate([np.einsum("ij,ij->i", block, block) for block in blocks])


def rank_shortlist_by_entropy(
    pool: Pool, prefilter_scores: FloatArray, budget_multiple: float, **parts: FloatArray
) -> Ranking:
    """Rank by entropy the `budget_multiple` × budget units with the highest `prefilter_scores`."""
    entropy = pool.unit_sum(pool.evidence.uncertainty().entropy)
    prefilter_order = Ranking.by_score(pool, prefilter_scores).order
    shortlist, remainder = np.split(prefilter_order, [round(budget_multiple * pool.budget)])
    order = np.concatenate([shortlist[np.argsort(-entropy[shortlist], kind="stable")], remainder])
    return Ranking(order, entropy, parts | {"entropy": entropy})
