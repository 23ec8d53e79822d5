"""Times the selection algorithms in isolation, on generated features."""

import numpy as np
from inputs import generate_features
from timing import Comparison, create_tolerance_check, measure_time

SELECTION_COUNT = 200


def _create_k_center_inputs():
    """Return feature vectors in float64, the dtype of pathal's k-center, and a labelled mask."""
    return generate_features(80_000)[0].astype(np.float64), np.arange(80_000) < 100


def measure_pathal_k_center(_):
    from pathal.strategies.coreset import select_k_centers

    points, is_labelled = _create_k_center_inputs()
    seconds, selected_indices = measure_time(
        lambda: select_k_centers(points, is_labelled, np.ones(len(points), int), SELECTION_COUNT),
        1,
        2,
    )
    return seconds, list(selected_indices)


def measure_skactiveml_k_center(_):
    from skactiveml.pool import k_greedy_center

    points, is_labelled = _create_k_center_inputs()
    labels = np.where(is_labelled, 0, np.nan)
    seconds, result = measure_time(
        lambda: k_greedy_center(points, labels, SELECTION_COUNT, random_state=0), 1, 2
    )
    return seconds, result[0].tolist()


def create_open_set_pool(budget=5000, labelled=6000, dtype=np.float32):
    """Create a pool of 100,000 patches, three target classes of nine, and simulated logits."""
    from types import SimpleNamespace

    from pathal.strategies import Pool, Uncertainty
    from pathal.strategies.base import normalize_rows

    vectors, classes = generate_features(100_000)
    vectors = vectors.astype(dtype)
    is_labelled, indices = np.arange(len(vectors)) < labelled, np.arange(len(vectors))
    logits = 30 * vectors @ np.array([vectors[classes == c].mean(0) for c in range(4)]).T
    p = np.exp(logits[:, :3] - logits[:, :3].max(1, keepdims=True))
    p /= p.sum(1, keepdims=True)
    entropy = -(p * np.log(p)).sum(1)
    residual = p - (p == p.max(1, keepdims=True))
    uncertainty = Uncertainty(entropy, entropy, entropy, entropy, p, p * entropy[:, None], residual)
    evidence = SimpleNamespace(
        features=lambda: vectors,
        context=lambda: normalize_rows((vectors - vectors.mean(0))[:, :48]),
        embeddings=lambda model=None: vectors,
        train_model=lambda **_: None,
        map_batches=lambda _: logits[:, :3],
        uncertainty=lambda: uncertainty,
        probabilities=lambda: [(indices[~is_labelled], p[~is_labelled, :, None, None])],
        gradients=lambda: residual[:, :, None] * vectors[:, None],
        detector_logits=lambda _: logits,
    )
    labels = (is_labelled[:, None] & (classes[:, None] == np.arange(3))).astype(np.float32)
    names, rng = ("a", "b", "c"), np.random.default_rng(0)
    return Pool(
        "openset",
        names,
        names,
        indices,
        np.ones_like(indices),
        is_labelled,
        labels,
        budget,
        2,
        8,
        rng,
        evidence,
    )


def measure_pathal_openal(_):
    """Time an OpenAL query with the target term only, in float64 like scikit-learn."""
    from pathal.strategies.openal import OpenAl

    pool, strategy = create_open_set_pool(dtype=np.float64), OpenAl(non_target_term=False)
    seconds, ranking = measure_time(lambda: strategy.rank(pool), repeats=2)
    return seconds, ranking.parts["s_t"][6000::50].tolist()


def measure_sklearn_mahalanobis(_):
    """Time the Mahalanobis distances to the three target classes."""
    from sklearn.covariance import LedoitWolf

    pool = create_open_set_pool(dtype=np.float64)
    vectors = pool.evidence.features()

    def compute_min_distances():
        estimators = [LedoitWolf().fit(vectors[column > 0]) for column in pool.labels.T]
        return np.min(
            [estimator.mahalanobis(vectors[pool.candidates]) for estimator in estimators], 0
        )

    seconds, distances = measure_time(compute_min_distances, repeats=1)
    return seconds, ((distances - distances.min()) / np.ptp(distances))[::50].tolist()


COMPARISONS = [
    Comparison(
        "k-centre",
        f"k-centre, {SELECTION_COUNT} selections",
        measure_pathal_k_center,
        "scikit-activeml",
        measure_skactiveml_k_center,
        10,
        create_tolerance_check(),
    ),
    Comparison(
        "openal",
        "OpenAL, three classes",
        measure_pathal_openal,
        "scikit-learn",
        measure_sklearn_mahalanobis,
        15,
        create_tolerance_check(0, 1e-4),
    ),
]
