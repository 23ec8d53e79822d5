"""Measures the default probe under color changes and on other cohorts, paired with a baseline.

Usage: python evidence/stain_robustness.py DATA [DATASET...] > OUT.csv

DATA holds tnbc, wsss4luad, ebhi-seg, kather2016, monuseg and consep; the last two are `folder`
datasets. The baseline is the probe of version 0.3, which has the whole encoder and no stain copies.
Each seed tests on 30% of the patients, half of whom are the same in all seeds. A fixed sample of
their tiles is also scored under each color change: at most 40 tiles for tnbc, 48 for wsss4luad and
72 for kather2016, and none for other datasets. The rows go to stdout, and their means to stderr.
"""

import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any
from unittest.mock import patch

import cv2
import numpy as np
import pandas as pd

from pathal.benchmark.config.factories import create_dataset
from pathal.benchmark.config.schema import Config, validate_config
from pathal.benchmark.engine.tasks import TASKS, MaskOracle, Oracle, PatchOracle
from pathal.benchmark.engine.training import Trainer
from pathal.benchmark.learners.config import EncoderConfig, Runtime
from pathal.benchmark.learners.contract import Inputs, Model
from pathal.benchmark.learners.device import configure_runtime, resolve_runtime
from pathal.benchmark.learners.labels import Labels, PixelLabels, Points
from pathal.benchmark.learners.probe import pixel_head
from pathal.benchmark.learners.probe.learner import Probe
from pathal.common.hashing import hash_values
from pathal.common.types import FloatArray, IndexArray, UInt8Array
from pathal.datasets.tile_store import TileImages, TileStore, build_store

SEEDS = range(2000, 2010)
DATASETS = (
    "tnbc",
    "wsss4luad",
    "kather2016",
    "ebhi-seg",
    "tnbc@512",
)  # @tile size
MAX_IMAGE_COUNTS = {"ebhi-seg": 480, "kather2016": 480, "consep": 140}
MAX_RECOLORED_TILE_COUNTS = {"tnbc": 40, "wsss4luad": 48, "kather2016": 72}
SMALL_POOL_PATIENT_COUNTS = {"tnbc": 1, "wsss4luad": 3}
EXTERNAL_TILE_COUNT, POINT_COUNT, PATCH_COUNT = 64, 400, 64
MIN_COMMON_FRACTION = 0.1  # of the true and of the predicted area; a nucleus always counts
SYSTEMS = {"baseline": (False, Probe(stain_copies=0)), "default": (True, Probe())}  # encoder.fast
# The baseline also had these constants: it never weakened the context.
BASELINE_CONSTANTS = {"_MAX_LABELS_PER_TILE": 20, "compute_context_weight": lambda counts: 1}
RUNTIME = resolve_runtime(Runtime(), False, on_slurm=False, slurm_has_gpu=False)


def shift_hue(image: FloatArray) -> FloatArray:
    """Rotate the hue by -12° and scale the saturation by 0.85."""
    hsv = cv2.cvtColor(image.astype(np.float32), cv2.COLOR_RGB2HSV)
    hsv[..., 0], hsv[..., 1] = (hsv[..., 0] - 12) % 360, hsv[..., 1] * 0.85
    return np.asarray(cv2.cvtColor(hsv, cv2.COLOR_HSV2RGB))


# Functions of RGB in [0, 1]. The training draws neither a hue rotation nor an offset.
COLOR_CHANGES: dict[str, Callable[[FloatArray], FloatArray]] = {
    "pale": lambda image: image**0.7,
    "dark": lambda image: image**1.3 * np.array([1, 0.96, 0.98]),
    "hue": shift_hue,
    "contrast": lambda image: 0.85 * image + 0.1,
}


@dataclass(frozen=True)
class ChangedImages(TileImages):
    change: str

    def __getitem__(self, tile: int) -> UInt8Array:
        image = COLOR_CHANGES[self.change](super().__getitem__(tile) / 255)
        return np.asarray((image * 255).round().clip(0, 255), np.uint8)


def change_colors(images: TileImages, change: str) -> TileImages:
    hashes = [hash_values(change, key) for key in images.hashes]
    return ChangedImages(**vars(images) | {"hashes": hashes}, change=change)


@cache
def load_dataset(directory: Path, name: str) -> tuple[TileStore, Oracle]:
    name, _, tile_size = name.partition("@")
    settings = {"dataset": "folder" if name in ("consep", "monuseg") else name}
    dataset = create_dataset(validate_config(Config, settings | {"data": directory / name}))
    catalog = dataset.catalog()
    order = np.random.default_rng(100).permutation(len(catalog.entries))
    entries = [catalog.entries[index] for index in sorted(order[: MAX_IMAGE_COUNTS.get(name)])]
    tiling = catalog.tiling.model_copy(update={"tile_size": int(tile_size)} if tile_size else {})
    store = build_store(replace(catalog, entries=entries, tiling=tiling), dataset.task)
    if store.task == "openset":
        return store, PatchOracle(store, store.classes)
    return store, MaskOracle(store, "background")


def sample_tiles(store: TileStore, is_candidate: Any, count: int) -> IndexArray:
    """Sample up to `count` tiles that `is_candidate` selects and that are over 30% unpadded."""
    tiles = np.flatnonzero(is_candidate & (store.images.valid_fractions.prod(1) > 0.3))
    return np.sort(np.random.default_rng(SEEDS[0]).permutation(tiles)[:count])


def sample_answers(
    store: TileStore, oracle: Oracle, pool: IndexArray, rng: np.random.Generator
) -> Labels:
    """Return the labels of `POINT_COUNT` points or `PATCH_COUNT` patches sampled from `pool`."""
    if store.task == "openset":
        return oracle.get_training_labels(np.sort(rng.choice(pool, PATCH_COUNT, replace=False)))
    masks, extents = oracle.get_training_labels(pool), store.images.valid_fractions[pool]
    assert isinstance(masks, PixelLabels)
    indices = rng.choice(len(pool), POINT_COUNT, p=extents.prod(1) / extents.prod(1).sum())
    pixels = (rng.random((POINT_COUNT, 2)) * extents[indices] * store.tile_size).astype(np.intp)
    classes = [masks.mask(index)[y, x] for index, (y, x) in zip(indices, pixels, strict=True)]
    no_masks = masks.select_tiles(np.zeros(len(pool), bool))
    return no_masks.replace_points(Points(pool[indices], *pixels.T), np.array(classes, np.intp))


def compute_matrix(model: Model, rows: IndexArray, truth: Labels) -> FloatArray:
    predicted = [logits.argmax(1).byte().cpu().numpy() for _, logits in model.predict_logits(rows)]
    return truth.compute_confusion_matrix(np.arange(len(rows)), np.concatenate(predicted))


def compute_score(store: TileStore, matrix: FloatArray) -> float:
    task = TASKS[store.task]
    scores = {(name, key): value for name, key, value in task.compute_scores(matrix, store.classes)}
    return scores["all", task.primary_metric]


def compute_area_change(store: TileStore, before: FloatArray, after: FloatArray) -> float:
    """Return the largest relative change of a common class's predicted area, or patch count."""
    is_common = np.minimum(before.sum(0), before.sum(1)) >= MIN_COMMON_FRACTION * before.sum()
    if store.task == "segmentation":
        is_common[0], is_common[1] = False, is_common[1] or len(is_common) == 2
    return float(np.abs(after.sum(0) / before.sum(0).clip(1) - 1)[is_common].max(initial=0))


def measure_system(directory: Path, name: str, system: str) -> Iterator[tuple[Any, ...]]:
    """Yield rows of (labels, seed, test set, score, change of score, change of area)."""
    store, oracle = load_dataset(directory, name)
    is_fast, probe = SYSTEMS[system]
    units = store.tiles.unit
    order = np.random.default_rng(SEEDS[0]).permutation(units.unique())
    fixed_units, other_units = np.split(order, [round(0.15 * len(order))])
    encoder = EncoderConfig(fast=is_fast, size=224 if store.task == "openset" else None)
    is_fixed = units.isin(fixed_units).to_numpy()
    inputs = Inputs(store.task, store.images, np.flatnonzero(~is_fixed), encoder, RUNTIME)

    def create_inputs(images: TileImages) -> Inputs:
        return replace(inputs, stored_images=images, reduction=inputs.features.reduction)

    def compute_other_matrix(model: Model, other_inputs: Inputs, truth: Labels) -> FloatArray:
        other_model = probe.build(other_inputs, len(store.classes))
        other_model.load_state_dict(model.state_dict())
        return compute_matrix(other_model, np.arange(len(truth)), truth)

    fixed_tiles = sample_tiles(store, is_fixed, MAX_RECOLORED_TILE_COUNTS.get(name, 0))
    fixed_images = store.images.select_tiles(fixed_tiles)
    changes = COLOR_CHANGES if len(fixed_tiles) else {}
    changed_inputs = {key: create_inputs(change_colors(fixed_images, key)) for key in changes}
    cohorts = {}
    for cohort in ("monuseg", "consep") if name == "tnbc" else ():
        other_store, other_oracle = load_dataset(directory, cohort)
        tiles = sample_tiles(other_store, True, EXTERNAL_TILE_COUNT)
        images = other_store.images.select_tiles(tiles)
        cohorts[cohort] = create_inputs(images), other_oracle.get_ground_truth(tiles)

    for seed in SEEDS:
        rng, trainer = np.random.default_rng(seed), Trainer(probe, inputs, seed)
        pool_units = rng.permutation(other_units)[len(fixed_units) :]
        pool = np.flatnonzero(units.isin(pool_units))
        test_truth = oracle.get_ground_truth(np.flatnonzero(~units.isin(pool_units)))
        models = {
            "whole pool": trainer.fit_to_convergence(oracle.get_training_labels(pool)),
            "answers": trainer.fit(sample_answers(store, oracle, pool, rng), 1),
        }
        if count := SMALL_POOL_PATIENT_COUNTS.get(name):
            tiles = np.flatnonzero(units.isin(pool_units[:count]))
            models["small pool"] = trainer.fit(oracle.get_training_labels(tiles), 1)
        for labels, model in models.items():
            matrix = compute_matrix(model, test_truth.tiles, test_truth)
            yield labels, seed, "unchanged", compute_score(store, matrix), None, None
            truth = oracle.get_ground_truth(fixed_tiles)
            before = compute_matrix(model, fixed_tiles, truth) if changes else matrix
            for change, other_inputs in changed_inputs.items():
                after = compute_other_matrix(model, other_inputs, truth)
                score = compute_score(store, after)
                difference = score - compute_score(store, before)
                yield (
                    labels,
                    seed,
                    change,
                    score,
                    difference,
                    compute_area_change(store, before, after),
                )
            for cohort, (other_inputs, truth) in cohorts.items():
                matrix = compute_other_matrix(model, other_inputs, truth)
                dice = 2 * matrix[1:, 1].sum() / (matrix[1:].sum() + matrix[:, 1].sum())
                yield labels, seed, cohort, dice, None, None


def main(directory: Path, names: list[str]) -> None:
    configure_runtime(RUNTIME)
    keys, values = ["dataset", "labels", "test"], ["score", "score_change", "area_change"]
    for index, name in enumerate(names):
        with patch.multiple(pixel_head, **BASELINE_CONSTANTS):
            rows = [(name, "baseline", *row) for row in measure_system(directory, name, "baseline")]
        rows += [(name, "default", *row) for row in measure_system(directory, name, "default")]
        table = pd.DataFrame(rows, columns=["dataset", "system", "labels", "seed", "test", *values])
        table.round(5).to_csv(sys.stdout, header=not index, index=False)
        sys.stdout.flush()
        paired = table.pivot_table(values, [*keys, "seed"], "system", sort=False)
        gains = (paired["score", "default"] - paired["score", "baseline"]).groupby(keys)
        means = paired.groupby(keys).mean()
        means["gain", "mean"], means["gain", "standard_error"] = gains.mean(), gains.sem()
        print(means.round(3).to_string(), file=sys.stderr)


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2:] or list(DATASETS))
