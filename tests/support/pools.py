"""Pools with synthetic evidence, for testing strategies without training a model."""

from types import SimpleNamespace

import numpy as np
import torch

from pathal.benchmark.config.factories import create_strategy
from pathal.benchmark.config.schema import Config
from pathal.benchmark.engine.selection import select_units
from pathal.benchmark.learners.uncertainty import compute_pixel_means
from pathal.strategies import Pool, Uncertainty
from pathal.strategies.base import normalize_rows

QUERIES = {"segmentation": ("patient", "tile", "point"), "openset": ("patch",)}
# Class probabilities, in order of increasing entropy
ONE_HOT, SKEWED, TIED, NEAR_UNIFORM = [1, 0, 0], [0.8, 0.2, 0], [0.5, 0.5, 0], [0.4, 0.3, 0.3]


def create_uncertainty(logits):
    """Create an `Uncertainty` from `logits` of shape (tile, MC sample, class, pixel)."""
    means = compute_pixel_means([torch.tensor(logits, dtype=torch.float32)]).numpy()
    return Uncertainty(*means[:, :4].T, *np.split(means[:, 4:], 3, axis=1))


def create_pixel_uncertainty(*tiles):
    """Create an `Uncertainty` of one-pixel `tiles`, each of shape ([MC sample,] class)."""
    probabilities = np.array([np.atleast_2d(tile) for tile in tiles])
    return create_uncertainty(np.log(probabilities + 1e-20)[..., None])


def create_unit_vectors(*degrees):
    """Create 2D unit vectors at the angles `degrees`."""
    angles = np.radians(degrees)
    return np.column_stack([np.cos(angles), np.sin(angles)]).astype(np.float32)


def create_pool(
    task,
    seed=0,
    unit_count=60,
    labelled_count=12,
    budget=10,
    cost_per_tile=False,
    unit_classes=None,
    **overrides,
):
    """Create a random pool; an open set has five clusters, and the first three are targets.

    `overrides` replace fields of `Pool` and return values of `Evidence` methods.
    """
    rng = np.random.default_rng(seed)
    query = overrides.pop("query", QUERIES[task][0])
    sizes = rng.integers(1, 30, unit_count) if query == "patient" else np.ones(unit_count, int)
    unit_of_tile = rng.permutation(np.repeat(np.arange(unit_count), sizes))
    tile_count = len(unit_of_tile)
    labelled = np.arange(unit_count) < labelled_count
    tile_classes = rng.integers(3 if task == "segmentation" else 5, size=tile_count)
    if unit_classes is not None:
        tile_classes = np.asarray(unit_classes)[unit_of_tile]
    features = np.eye(16)[tile_classes] + rng.normal(0, 0.1, (tile_count, 16))
    features = normalize_rows(features.astype(np.float32))
    mc_sample_count = 4 if task == "segmentation" else 1
    pixel_count = 5 if query in ("patient", "tile") else 1
    noise = rng.normal(0, 1, (tile_count, mc_sample_count, 3, pixel_count))
    uncertainty = create_uncertainty(2 * features[:, None, :3, None] + noise)
    uncertainty = overrides.pop("uncertainty", uncertainty)
    embeddings = overrides.pop("embeddings", features)
    detector_logits = 5 * np.column_stack([features[:, :3], features[:, 3:5].max(1)])
    unlabelled = np.flatnonzero(~labelled[overrides.get("unit_of_tile", unit_of_tile)])
    evidence = {
        "features": lambda: features,
        "context": lambda: features,
        "embeddings": lambda model=None: embeddings,
        "uncertainty": lambda: uncertainty,
        "train_model": lambda member_index=0, **_: member_index,
        "probabilities": lambda model=0: [
            (unlabelled, np.roll(uncertainty.class_share[unlabelled, :, None, None], model, 0))
        ],
        "map_batches": lambda _: np.log(uncertainty.class_share),  # the logits of patches
        "gradients": lambda: uncertainty.residual[:, :, None] * embeddings[:, None],
        "detector_logits": lambda _: detector_logits,
    }
    fields = {
        "task": task,
        "query": query,
        "classes": ("background", "a", "b") if task == "segmentation" else ("a", "b", "c"),
        "targets": (),
        "unit_of_tile": unit_of_tile,
        "costs": sizes if cost_per_tile else np.ones(unit_count, int),
        "labelled": labelled,
        "labels": _encode_one_hot(tile_classes) * labelled[unit_of_tile, None],
        "budget": budget,
        "round": 2 if labelled_count else 0,
        "rounds": 6,
        "rng": np.random.default_rng(seed),
    }
    for name in overrides.keys() & evidence.keys():
        evidence[name] = lambda *_, value=overrides.pop(name): value  # noqa: B008
    return Pool(**fields | overrides, evidence=SimpleNamespace(**evidence))


def create_small_pool(task, unit_count, labelled_classes=(), budget=1, **overrides):
    """Create a pool whose first units have `labelled_classes`; class 3 is a non-target.

    Unit i is tile i, unless `overrides` contains `unit_of_tile`.
    """
    unit_of_tile = np.asarray(overrides.pop("unit_of_tile", range(unit_count)))
    labelled_count = len(labelled_classes)
    unit_classes = np.array([*labelled_classes, *[-1] * (unit_count - labelled_count)])
    labels = _encode_one_hot(unit_classes[unit_of_tile])
    overrides = {"unit_of_tile": unit_of_tile, "labels": labels, "round": 2} | overrides
    return create_pool(
        task, unit_count=unit_count, labelled_count=labelled_count, budget=budget, **overrides
    )


def create_named_strategy(name, **parameters):
    return create_strategy(Config(strategy={name: parameters}), name)


def select_indices(strategy, pool):
    return select_units(strategy, pool)[0]


def _encode_one_hot(classes):
    return (classes[:, None] == np.arange(3)).astype(np.float32)
