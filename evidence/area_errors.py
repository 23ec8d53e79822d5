"""Measures the area errors of campaigns of 400 points, with and without `train`'s correction.

A class is common if it covers a tenth of the campaign's slides. The stated intervals refer to
those slides. Dice and a second area error are measured on the test patients.
"""

import argparse
import shutil
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import patch

import numpy as np
import pandas as pd
import torch
from campaigns import load_study, simulate_campaign

from pathal.benchmark.config.factories import create_dataset
from pathal.benchmark.engine.evaluation import compute_confusion_matrix
from pathal.benchmark.learners.encoders.recolored_images import RecoloredImages
from pathal.benchmark.settings import resolve
from pathal.campaign import train

MIN_COMMON_FRACTION = 0.1
MAX_IMAGE_COUNT = 480


def copy_image_sample(dataset, data, directory):
    """Copy at most `MAX_IMAGE_COUNT` random images of `data` and their masks to `directory`."""
    entries = create_dataset(resolve(dataset=dataset, data=data)).catalog().entries
    for index in np.random.default_rng(100).permutation(len(entries))[:MAX_IMAGE_COUNT]:
        for path in filter(None, [entries[index].image, entries[index].annotation]):
            target = directory / path.relative_to(data)
            target.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(path, target)


def cache_raw_features(study):
    """Cache the encoder outputs of `study`'s tiles and recolored copies, for reuse across seeds."""
    inputs = study.inputs
    copies = RecoloredImages.from_tiles(inputs.stored_images, np.arange(len(inputs.images)))
    _ = inputs.features, replace(inputs, stored_images=copies).features


def measure_campaign(dataset, data, seed):
    """Simulate a campaign with `seed`, and return each foreground class's area errors and Dice."""
    with TemporaryDirectory() as directory:
        settings = simulate_campaign(Path(directory), dataset, data, seed)
        with patch.object(train, "evaluate_project", return_value=None):
            result = train.train_campaign(Path(directory), settings)
    study, model, correction = load_study(dataset, data), result.model, result.area_correction
    assert list(result.project.store.tiles.slide) == list(study.data.store.tiles.slide)
    split, table = study.get_seed_context(seed).split, pd.DataFrame({"class": result.classes})
    offsets = torch.tensor(correction.logit_offsets)[:, None, None]
    for variant in ("raw", "corrected"):
        if variant == "corrected":
            model.register_forward_hook(lambda _model, _batch, logits: logits + offsets)
        pool, test = (
            compute_confusion_matrix(model, study.data.oracle.get_ground_truth(tiles))
            for tiles in (split.pool, split.held_out["test"])
        )
        test_areas = np.where(test.sum(1) > 0, test.sum(1), np.nan)
        table[f"{variant}_error"] = pool.sum(0) / pool.sum(1) - 1
        table[f"{variant}_test_error"] = test.sum(0) / test_areas - 1
        table[f"{variant}_dice"] = 2 * test.diagonal() / (test.sum(0) + test_areas)
    intervals = [correction.errors.get(name) for name in result.classes]
    table[["low", "high"]] = [(i.low, i.high) if i else (np.nan, np.nan) for i in intervals]
    return table.assign(dataset=dataset, seed=seed, fraction=pool.sum(1) / pool.sum())[1:]


def summarize_campaigns(table):
    """Return summary statistics of the area errors, interval coverage and Dice in `table`."""
    fractions = table.groupby(["dataset", "class"]).fraction.transform("mean")
    common, stated = table[fractions >= MIN_COMMON_FRACTION], table.dropna(subset="low")
    dice = table.groupby(["dataset", "seed"])[["raw_dice", "corrected_dice"]].mean()
    changes = dice.corrected_dice - dice.raw_dice
    return pd.Series(
        {
            **common.filter(like="error").abs().median().add_prefix("median_absolute_"),
            **common[["raw_error", "corrected_error"]].mean().add_prefix("mean_"),
            "interval_count": len(stated),
            "covering_count": stated.corrected_error.between(stated.low, stated.high).sum(),
            "median_interval_width": (common.high - common.low).median(),
            **dice.mean(),
            "dice_change": changes.mean(),
            "dice_change_standard_error": changes.sem(),
        }
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="contains a directory for each dataset")
    parser.add_argument("--datasets", nargs="+", default=["tnbc", "wsss4luad", "ebhi-seg"])
    parser.add_argument("--first-seed", type=int, default=2000)
    parser.add_argument("--seeds", type=int, default=10)
    options = parser.parse_args()
    tables = []
    for dataset in options.datasets:
        with TemporaryDirectory() as directory:
            data = Path(directory)
            copy_image_sample(dataset, options.data.resolve() / dataset, data)
            cache_raw_features(load_study(dataset, data))
            for seed in range(options.first_seed, options.first_seed + options.seeds):
                tables.append(measure_campaign(dataset, data, seed))
                print(tables[-1].round(4).to_csv(index=False, header=len(tables) == 1), end="")
    table = pd.concat(tables, ignore_index=True)
    groups = {**dict(list(table.groupby("dataset"))), "all": table}
    print(pd.DataFrame({name: summarize_campaigns(g) for name, g in groups.items()}).round(4))


if __name__ == "__main__":
    main()
