"""Detection of tiles that are out of distribution for a model's training tiles.

A tile's score is the distance from its normalized embedding to the nearest training embedding. The
limit is an upper prediction bound for the median distance of a slide from a new patient. It is
estimated by comparing each training slide with the tiles of the other patients.
"""

from collections.abc import Mapping

import numpy as np
import pandas as pd
import torch
from torch import Tensor
from torch.nn import functional
lazy from scipy import stats

from pathal.benchmark.learners.sources import FeatureSource

# "embeddings", of shape (tile, channel), and the scalar "max_distance"; empty if there is none.
NoveltyReference = Mapping[str, Tensor]

_MAX_TILE_COUNT = 1024
_MIN_GROUP_COUNT = 3
_COVERAGE = 0.975


def fit_novelty_reference(features: FeatureSource, tiles: pd.DataFrame) -> NoveltyReference:
    """Fit the reference to `tiles`, the rows of `TileStore.tiles` that have training labels.

    Distances are measured between patients. With fewer than three patients, they are measured
    between slides, and with fewer than three slides, between tiles.
    """
    tiles = tiles.iloc[:: 1 + (len(tiles) - 1) // _MAX_TILE_COUNT].reset_index(names="tile")
    keys = [key for key in ("patient", "slide", "tile") if tiles[key].nunique() >= _MIN_GROUP_COUNT]
    if not keys:
        return {}
    embeddings = _normalize_embeddings(
        features.load("pooled", tiles.tile.to_numpy(np.intp, copy=True))
    ).half()
    groups = torch.tensor(tiles[keys[0]].factorize()[0])
    pair_distances = torch.cdist(embeddings.float(), embeddings.float())
    distances = pair_distances.masked_fill(groups[:, None] == groups, torch.inf).amin(1)
    units = tiles.slide if "slide" in keys else tiles.tile
    medians = pd.Series(distances.numpy()).groupby(units).median()
    count = tiles[keys[0]].nunique()
    margin = stats.t.ppf(_COVERAGE, count - 1) * medians.std() * (1 + 1 / count) ** 0.5
    return {"embeddings": embeddings, "max_distance": torch.tensor(float(medians.mean() + margin))}


def detect_novel_tiles(pooled: Tensor, reference: NoveltyReference) -> Tensor:
    """Return whether each row of `pooled`, of shape (tile, channel), exceeds the distance limit."""
    distances = torch.cdist(_normalize_embeddings(pooled), reference["embeddings"].float()).amin(1)
    return torch.gt(distances, reference["max_distance"])


def _normalize_embeddings(embeddings: Tensor) -> Tensor:
    return functional.normalize(embeddings.float(), dim=1)
