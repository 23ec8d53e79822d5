"""Times an open-set study on Kather 2016, with cached features and one thread."""

import os
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from timing import Comparison, DataUnavailableError, measure_time

STRATEGIES, SEEDS = ["random", "entropy", "margin", "coreset", "badge"], 4
NON_TARGET = -1


def _resolve_config():
    from pathal.benchmark.settings import resolve

    data = Path(os.environ.get("PATHAL_REAL_DATA", "")) / "kather2016"
    if not data.is_dir():
        raise DataUnavailableError("PATHAL_REAL_DATA must name a directory that holds kather2016")
    return resolve(
        dataset="kather2016",
        data=data,
        strategies=STRATEGIES,
        seeds=SEEDS,
        first_seed=100,
        workers=1,
        ceiling=False,
        tracking={"enabled": False},
    )


def measure_pathal_study(_):
    """Time a study from cached features to its result tables."""
    import pandas as pd

    from pathal.benchmark.run import run_study

    config = _resolve_config()
    with TemporaryDirectory() as output_directory:
        seconds, _ = measure_time(
            lambda: run_study(config, output_directory, report=False), repeats=1
        )
        results = pd.read_csv(Path(output_directory) / "results.csv")
    rows = results.query("cohort == 'test' and `class` == 'all' and metric == 'accuracy'")
    return seconds, rows.value.tolist()


def measure_skactiveml_study(_):
    """Time scikit-activeml on the probe's features and pathal's split and budgets, in memory."""
    from skactiveml import pool as strategies

    from pathal.benchmark.engine.context import ExperimentContext
    from pathal.benchmark.learners.device import configure_runtime
    from pathal.benchmark.learners.labels import NO_LABEL

    context = ExperimentContext(_resolve_config())
    configure_runtime(context.config.runtime)
    tile_indices = np.arange(len(context.data.store.tiles))
    probe = context.learner.build(context.inputs, len(context.data.oracle.classes))
    features = probe.compute_embeddings(tile_indices)
    class_ids = context.data.oracle.get_training_labels(tile_indices).class_ids
    ground_truth = np.where(class_ids == NO_LABEL, NON_TARGET, class_ids)
    seed_contexts = {seed: context.get_seed_context(seed) for seed in context.config.seed_range}

    def run_all_strategies():
        accuracies = []
        for seed, seed_context in seed_contexts.items():
            for strategy in (
                strategies.RandomSampling(random_state=seed),
                strategies.UncertaintySampling("entropy", random_state=seed),
                strategies.UncertaintySampling("margin_sampling", random_state=seed),
                strategies.CoreSet(random_state=seed),
                strategies.Badge(random_state=seed),
            ):
                accuracies += _run_active_learning(
                    strategy, features, ground_truth, seed_context, seed
                )
        return accuracies

    return measure_time(run_all_strategies, repeats=1)


def _run_active_learning(strategy, features, ground_truth, seed_context, seed):
    """Run an active learning loop with `strategy`, and return each round's test accuracy."""
    from skactiveml.classifier import SklearnClassifier
    from skactiveml.utils import call_func
    from sklearn.linear_model import LogisticRegression

    pool, test = seed_context.split.pool, seed_context.split.held_out["test"]
    vectors, labels = features[pool], np.full(len(pool), np.nan)
    model = SklearnClassifier(
        LogisticRegression(max_iter=1000), classes=range(ground_truth.max() + 1)
    )
    accuracies = []
    for count in np.diff([0, *seed_context.budget_schedule]).tolist():
        if accuracies:
            query_arguments = {"X": vectors, "y": labels, "clf": model, "fit_clf": False}
            selected_indices = call_func(strategy.query, batch_size=count, **query_arguments)
        else:
            selected_indices = np.random.default_rng(seed).choice(len(pool), count, replace=False)
        labels[selected_indices] = ground_truth[pool[selected_indices]]
        model.fit(vectors[labels >= 0], labels[labels >= 0])
        accuracies.append(model.score(features[test], ground_truth[test]))
    return accuracies


def is_no_less_accurate(actual, expected):
    means = f"{np.mean(actual):.4f} for pathal, {np.mean(expected):.4f} for scikit-activeml"
    print(f"Mean test accuracy of all rounds: {means}", file=sys.stderr)
    return len(actual) == len(expected) and np.mean(actual) >= np.mean(expected)


COMPARISONS = [
    Comparison(
        "open-set",
        "A study on Kather 2016",
        measure_pathal_study,
        "a scikit-activeml loop",
        measure_skactiveml_study,
        3,
        is_no_less_accurate,
        measure_pathal_study,  # caches the features of the patches and their recolored copies
    )
]
