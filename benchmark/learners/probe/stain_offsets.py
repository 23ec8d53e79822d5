"""Computes the feature offsets between tiles and their stain-augmented copies.

Only a bounded number of the labelled tiles is copied, so the cost does not grow with the pool. An
example from another tile takes the offset of a copied example of the same class.
"""

import numpy as np
import torch
from torch import Tensor

from pathal.benchmark.learners.contract import Inputs
from pathal.benchmark.learners.encoders.features import Features
from pathal.common.types import BoolArray, IndexArray

OFFSET_PROBABILITY = 0.5  # that a training example has its offset added


def load_recolored_copies(
    inputs: Inputs, tiles: IndexArray, max_count: int
) -> tuple[IndexArray, Features]:
    """Return a sorted sample of at most `max_count` of `tiles`, and the features of their copies.

    The sample has the lowest content hashes, so most of it is cached from earlier trainings.
    """
    hashes = [inputs.stored_images.hashes[tile] for tile in tiles]
    sample = np.sort(tiles[np.argsort(hashes, kind="stable")[:max_count]])
    return sample, inputs.load_recolored_features(sample)


def assign_offsets(
    offsets: Tensor, has_copy: BoolArray, classes: IndexArray, rng: np.random.Generator
) -> Tensor:
    """Return an offset for each example, given the `offsets` of those for which `has_copy` holds.

    A class without any copied example takes the offsets of all classes.
    """
    if not len(offsets):
        return offsets.new_zeros(len(classes), offsets.shape[1])
    rows = np.cumsum(has_copy) - 1
    for class_id in np.unique(classes[~has_copy]):
        sources = np.flatnonzero(classes[has_copy] == class_id)
        targets = np.flatnonzero((classes == class_id) & ~has_copy)
        rows[targets] = rng.choice(sources if len(sources) else len(offsets), len(targets))
    return offsets[torch.from_numpy(rows)]
