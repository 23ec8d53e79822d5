"""A campaign's model inputs: features that are computed on demand, with a frozen PCA."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from threading import Lock
from typing import Any, Self

import numpy as np
import safetensors
import safetensors.torch
from numpy.typing import NDArray

from pathal.benchmark.engine.context import ExperimentContext
from pathal.benchmark.learners.contract import Inputs
from pathal.benchmark.learners.encoders.features import Features
from pathal.benchmark.learners.encoders.pca import PcaProjection
from pathal.benchmark.learners.sources import FeatureName
from pathal.campaign.tile_sample import get_default_sample_size, sample_tiles
from pathal.common.array_cache import RowArray
from pathal.common.atomic_io import write_atomically
from pathal.common.hashing import hash_bytes
from pathal.common.types import IndexArray

_MIN_FROZEN_PCA_TILE_COUNT = 1000  # the PCA of a smaller pool is refitted when the pool doubles


@dataclass(frozen=True, kw_only=True)
class CampaignInputs(Inputs):
    """`Inputs` that encode a tile when it is first read. `pool` is a sample of a large pool.

    Attributes:
        full_pool: The tiles of which `pool` is a sample.
        pca_path: The file that stores the PCA, so that new slides do not change any features.
    """

    full_pool: IndexArray
    pca_path: Path
    _expected_tiles: set[int] = field(default_factory=set)

    def expect_tiles(self, tiles: IndexArray) -> None:
        """Queue `tiles` for batched encoding at the next cache miss. Results are unaffected."""
        self._expected_tiles.update(tiles.tolist())

    def encode_tiles(self, tiles: IndexArray) -> None:
        """Cache all features of `tiles`."""
        name: FeatureName = "fine_colors" if self.task == "segmentation" else "pooled"
        self.expect_tiles(tiles)
        self.features.load(name, tiles, np.zeros((len(tiles), 1), np.intp))

    @cached_property
    def features(self) -> Features:
        """The features of every tile. The first access encodes `pool`, and fits a missing PCA."""
        features = self._load_features(self.pool, self.reduction)
        pca = features.reduction
        if self.reduction is None:
            tile_count = str(len(self.full_pool))
            metadata = {"key": self.reduction_key, "tiles": tile_count, "digest": hash_pca(pca)}
            with write_atomically(self.pca_path) as temporary_path:
                temporary_path.write_bytes(safetensors.torch.save(dict(pca), metadata))
        loader = _FeatureLoader(
            self.pool, features, self._expected_tiles, lambda tiles: self._load_features(tiles, pca)
        )

        def create_array(name: FeatureName) -> RowArray:
            shape = len(self.stored_images), *features.get_array(name).shape[1:]
            return _LazyRowArray(loader, name, shape)

        def create_color_arrays(_: int) -> Mapping[str, RowArray]:
            names: list[FeatureName] = ["fine_colors", "coarse_colors"]
            return {name: create_array(name) for name in names}

        tokens = features.tokens and create_array("tokens")
        return Features(
            create_array("pooled"), create_array("context"), tokens, pca, create_color_arrays
        )

    def _load_features(self, tiles: IndexArray, pca: PcaProjection | None) -> Features:
        self.stored_images.extract_tiles(tiles)
        images, rows = self.stored_images.select_tiles(tiles), np.arange(len(tiles))
        return Inputs(self.task, images, rows, self.encoder, self.runtime, pca).features


@dataclass
class _FeatureLoader:
    """Holds the `features` of the sorted `tiles`, and loads more features on demand."""

    tiles: IndexArray
    features: Features
    expected_tiles: set[int]
    load_features: Callable[[IndexArray], Features]
    _lock: Lock = field(default_factory=Lock)

    def load_rows(self, name: FeatureName, tiles: IndexArray) -> tuple[RowArray, IndexArray]:
        """Return an array of feature `name` that includes `tiles`, and their rows in it."""
        with self._lock:
            if not np.isin(tiles, self.tiles).all():
                all_tiles = np.union1d(self.tiles, [*tiles, *self.expected_tiles])
                self.features, self.tiles = self.load_features(all_tiles), all_tiles
            return self.features.get_array(name), np.searchsorted(self.tiles, tiles)


class _LazyRowArray(RowArray):
    def __init__(self, loader: _FeatureLoader, name: FeatureName, shape: tuple[int, ...]) -> None:
        self._loader, self.shape = loader, shape
        self._name: FeatureName = name

    def take(self, rows: IndexArray, columns: IndexArray | None = None) -> NDArray[Any]:
        array, loaded_rows = self._loader.load_rows(self._name, rows)
        return array.take(loaded_rows, columns)

    def __deepcopy__(self, memo: object) -> Self:
        return self


def create_campaign_inputs(context: ExperimentContext, state_path: Path) -> CampaignInputs:
    """Return lazy inputs for `context`, whose PCA is stored next to `state_path`."""
    inputs, store = context.inputs, context.data.store
    is_in_pool = np.isin(np.arange(len(store.tiles)), inputs.pool)
    size = get_default_sample_size(store.tile_size)
    pool = sample_tiles(store.tiles, is_in_pool, size, context.config.first_seed).tiles
    path, pca = state_path.with_name(f".{state_path.name}.reduction"), None
    if context.uses_features:
        pca = _read_frozen_pca(path, inputs.reduction_key, len(inputs.pool))
    return CampaignInputs(
        **vars(replace(inputs, pool=pool, reduction=pca)), full_pool=inputs.pool, pca_path=path
    )


def hash_pca(pca: PcaProjection) -> str:
    """Return the SHA-256 of the means and axes of `pca`."""
    return hash_bytes(safetensors.torch.save(dict(pca)))


def _read_frozen_pca(path: Path, key: str, pool_size: int) -> PcaProjection | None:
    """Read the PCA at `path`; return None if it is missing, corrupt or outdated.

    It is outdated if its key differs from `key`, or if it was fitted to a small pool and
    `pool_size` is more than twice that pool's size.
    """
    try:
        with safetensors.safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
        pca = safetensors.torch.load(path.read_bytes())
    except FileNotFoundError, safetensors.SafetensorError:
        return None
    if metadata.get("key") != key or metadata.get("digest") != hash_pca(pca):
        return None
    tile_count = int(metadata["tiles"])
    return None if tile_count < _MIN_FROZEN_PCA_TILE_COUNT and pool_size > 2 * tile_count else pca
