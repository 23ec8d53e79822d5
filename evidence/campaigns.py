"""Compares point campaigns that sample a fifth of the tiles with those that see them all.

Each campaign runs `suggest` for four batches of 100 points, which the dataset's masks answer. The
two campaigns of a seed share their test patients and their first batch.
"""

import argparse
import time
from collections import Counter
from dataclasses import replace
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import patch

import numpy as np
import pandas as pd
from scipy import stats

from pathal.benchmark.engine.context import ExperimentContext
from pathal.benchmark.engine.evaluation import compute_confusion_matrix
from pathal.benchmark.learners.device import configure_runtime
from pathal.benchmark.learners.labels import NO_LABEL, Points
from pathal.benchmark.settings import resolve
from pathal.campaign import suggest, tile_sample, train
from pathal.campaign.coordinates import CoordinateMapper
from pathal.common.csv_io import format_csv
from pathal.datasets import Dataset

BATCH_COUNT, BATCH_SIZE, RANDOM_SHARE, SAMPLED_FRACTION = 4, 100, 0.2, 0.2
RUNTIME = {"precision": "fp32"}


@cache
def load_study(dataset, data):
    """Return the context of a study that has all masks, with 30% of its patients for testing."""
    split = {"per_seed": True, "validation": 0, "test": 0.3}
    config = resolve(dataset=dataset, data=data, split=split, runtime=RUNTIME)
    configure_runtime(config.runtime)
    return ExperimentContext(config)


class UnlabelledPool(Dataset):
    """A built-in dataset in which only the test patients of `seed` have masks."""

    dataset: str
    directory: str
    seed: int

    def catalog(self):
        study = load_study(self.dataset, Path(self.directory))
        slides = study.data.store.tiles.slide
        pool = set(slides.iloc[study.get_seed_context(self.seed).split.pool])
        test = set(slides) - pool
        entries = [
            replace(entry, split="test")
            if entry.slide in test
            else replace(entry, split="pool", annotation=None, additional_annotations=())
            for entry in study.data.catalog.entries
            if entry.slide in pool or entry.slide in test
        ]
        return replace(study.data.catalog, entries=entries)


def format_answers(study, locations):
    """Return an answers file with the class of each of `locations` in the masks of `study`."""
    store, oracle = study.data.store, study.data.oracle
    mapper = CoordinateMapper(store.tiles, store.tile_size, lambda *_: True)
    points = Points.from_flat_indices(mapper.find_point_indices(locations), store.tile_size)
    labels, rows = oracle.get_training_labels(points.tiles), []
    names = dict(enumerate(oracle.classes)) | {NO_LABEL: "cannot tell"}
    for index, location in enumerate(locations):
        class_id = labels.mask(index)[points.rows[index], points.columns[index]]
        rows.append([location.slide, location.x, location.y, names[class_id]])
    return format_csv(["slide", "x", "y", "class"], rows)


def simulate_campaign(directory, dataset, data, seed, sample_size=None):
    """Run a campaign in the empty `directory`, and return the settings for `train_campaign`."""
    settings = {
        "dataset": f"{__file__}:UnlabelledPool",
        "options": {"dataset": dataset, "directory": str(data), "seed": seed},
        "budget": {"query": "point"},
        "first_seed": seed,
        "runtime": RUNTIME,
    }
    request = suggest.SuggestRequest(
        BATCH_SIZE, [], [], random_share=RANDOM_SHARE, sample_size=sample_size
    )
    (directory / "answers").mkdir()
    for number in range(BATCH_COUNT):
        # Neither the scores nor the page influence the selection.
        with (
            patch.object(suggest, "evaluate_project", return_value=None),
            patch.object(suggest, "build_batch_files", return_value={}),
        ):
            paths = directory / "batch", directory / "campaign.json"
            batch = suggest.suggest_batch(directory, request, settings, *paths).batch
        answers = format_answers(load_study(dataset, data), batch.asked)
        (directory / f"answers/{number}.csv").write_text(answers, encoding="utf-8")
    return settings


def score_campaign(dataset, data, seed, fraction, whole_pca):
    """Return the test Dice and the rarest class's point count of one campaign.

    Each batch samples `fraction` of the pool as candidates. The PCA is fitted to a sample of the
    same size, or to the entire pool if `whole_pca` is true.
    """
    study = load_study(dataset, data)
    pool = study.get_seed_context(seed).split.pool
    size = round(fraction * len(pool))
    sizes = {"_SAMPLE_PIXEL_COUNT": 0, "_MIN_SAMPLE_SIZE": len(pool) if whole_pca else size}
    with TemporaryDirectory() as directory, patch.multiple(tile_sample, **sizes):
        settings = simulate_campaign(Path(directory), dataset, data, seed, sample_size=size)
        with patch.object(train, "evaluate_project", return_value=None):
            result = train.train_campaign(Path(directory), settings)
        project = result.project
        truth = project.trainer.oracle.get_ground_truth(project.test_annotation.mask_tiles)
        matrix = compute_confusion_matrix(result.model, truth)
    scores = study.data.task.compute_scores(matrix, result.classes)
    dice = {name: value for name, metric, value in scores if metric == "dice"}
    rare_class = 1 + np.argmin(study.data.store.counts[:, 1 : len(result.classes)].sum(0))
    return {
        "dice": dice["all"],
        "rare_dice": dice.get(result.classes[rare_class], np.nan),
        "rare_points": Counter(project.training_annotation.point_classes.tolist())[rare_class],
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="contains a directory for each dataset")
    parser.add_argument("--datasets", nargs="+", default=["ebhi-seg", "wsss4luad"])
    parser.add_argument("--first-seed", type=int, default=4000)
    parser.add_argument("--seeds", type=int, default=10)
    parser.add_argument("--whole-pca", action="store_true", help="fit the PCA to the whole pool")
    options = parser.parse_args()
    for dataset in options.datasets:
        data, rows = options.data / dataset, {1: [], SAMPLED_FRACTION: []}
        _ = load_study(dataset, data).inputs.features  # caches the tokens for every seed's PCA
        for seed in range(options.first_seed, options.first_seed + options.seeds):
            for fraction, results in rows.items():
                results.append(score_campaign(dataset, data, seed, fraction, options.whole_pca))
                print(dataset, seed, fraction, results[-1], time.process_time(), flush=True)
        full_scores, sampled_scores = map(pd.DataFrame, rows.values())
        for name, differences in (sampled_scores - full_scores).items():
            low, high = stats.ttest_1samp(differences.dropna(), 0).confidence_interval()
            print(
                f"{dataset} {name}: {full_scores[name].mean():.3f} with all tiles, "
                f"{sampled_scores[name].mean():.3f} with a sample; "
                f"difference {differences.mean():+.3f} "
                f"(95% interval {low:+.3f} to {high:+.3f})"
            )


if __name__ == "__main__":
    main()
