"""Measures how often `predict` flags held-out images of the training dataset, and other organs.

Usage: python evidence/novel_slides.py DATA

Each seed trains on 70% of the patients of one dataset, as sampled by stain_robustness.py.
"""

import sys
from pathlib import Path

import numpy as np
import pandas as pd
from stain_robustness import RUNTIME, SEEDS, load_dataset

from pathal.benchmark.learners.config import EncoderConfig
from pathal.benchmark.learners.contract import Inputs
from pathal.inference.novelty import detect_novel_tiles, fit_novelty_reference

DATASETS = ("tnbc", "wsss4luad", "ebhi-seg")


def main(directory: Path) -> None:
    datasets, rows = {}, []
    for name in DATASETS:
        store, _ = load_dataset(directory, name)
        pool = np.arange(len(store.tiles))
        inputs = Inputs(store.task, store.images, pool, EncoderConfig(), RUNTIME)
        datasets[name] = store.tiles, inputs.features
    for name, (tiles, features) in datasets.items():
        for seed in SEEDS:
            patients = np.random.default_rng(seed).permutation(tiles.patient.unique())
            is_training = tiles.patient.isin(patients[: round(0.7 * len(patients))])
            reference = fit_novelty_reference(features, tiles[is_training])
            for test_name, (test_tiles, test_features) in datasets.items():
                test = test_tiles[~is_training] if test_name == name else test_tiles
                pooled = test_features.load("pooled", test.index.to_numpy(copy=True))
                novel_tissue = test.tissue * detect_novel_tiles(pooled, reference).numpy()
                sums = test.assign(novel=novel_tissue).groupby("slide")[["novel", "tissue"]].sum()
                rows.append((name, test_name, (sums.novel > sums.tissue / 2).mean()))
    table = pd.DataFrame(rows, columns=["training", "test", "flagged"])
    print(table.pivot_table("flagged", "training", "test", sort=False).round(3))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
